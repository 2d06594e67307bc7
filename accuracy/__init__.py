"""Score the replies of an accuracy run. No imports: `-m` runs this before Ctrl-C is handled."""
