"""The workloads of `bench`: synthetic prompts, conversations and timed traces."""
