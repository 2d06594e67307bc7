class ScoringError(Exception):
    """There is nothing that can be scored. The message says why, and what to do."""
