"""Score the replies of an accuracy run."""

from accuracy.errors import ScoringError
from accuracy.formats import format_score
from accuracy.run import score_run
from accuracy.score import Score

__all__ = ["Score", "ScoringError", "format_score", "score_run"]
