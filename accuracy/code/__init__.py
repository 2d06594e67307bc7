"""Score generated code by running it. No imports: the warden of each program loads this."""
