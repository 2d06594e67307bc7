"""A run's reasons, deviations and warnings: sentences for people, with codes for programs."""

from typing import Literal, Self

# fmt: off
Code = Literal[
    # Why a run is not valid.
    "request_failed", "aborted", "interrupted", "stopped_early", "no_result",
    "loadgen_error", "loadgen_invalid", "over_limit", "too_short", "too_few_requests",
    "compliance_failed", "no_valid_rate", "error_rate", "lossy",
    "not_scored", "scoring_failed", "missing_replies", "accuracy_target",
    # How it deviates from its benchmark.
    "model", "tokenizer", "round", "scenario", "scorer", "data", "sampling", "ignore_eos",
    "overlong", "closed_loop", "load", "speculation", "chat_template", "prefix_cache", "backend",
    "refused_field",
    # Warnings.
    "prompt_length", "ignored_eos", "cut_short", "stop_sequence", "token_count", "not_streamed",
    "hidden_reasoning", "wrong_tokenizer", "recounted", "retokenized", "schedule",
    "client_stall",
    "client_bottleneck", "connection_limit", "lost_requests", "low_concurrency", "ttft_growth",
    "narrow_margin", "imprecise_peak", "no_effect", "late_usage", "revised_count",
    "conversation_cut", "mixed_releases",
    "unused_column", "skipped_rows", "suspect_row", "block_size",
    "not_steady", "offline_point",
    "telemetry",
    "lossless_unproven", "prompt_lookup",
    # Stored by a release that had no codes.
    "unknown",
]
# fmt: on

OF_THE_DATA: tuple[Code, ...] = ("unused_column", "skipped_rows", "suspect_row", "block_size")
"""The warnings about the data file, which hold for every run on it."""
OF_SCORING: tuple[Code, ...] = (
    "not_scored",
    "scoring_failed",
    "missing_replies",
    "accuracy_target",
)
"""The reasons that scoring a run again replaces."""


class Finding(str):
    """A message with a `code`. The wording may change between releases, and the code does not."""

    code: Code

    def __new__(cls, code: Code, text: str) -> Self:
        finding = super().__new__(cls, text)
        finding.code = code
        return finding

    def __getnewargs__(self) -> tuple[Code, str]:  # type: ignore[override]
        return self.code, str(self)

    def prefixed(self, prefix: str) -> "Finding":
        return Finding(self.code, prefix + self)


NOT_SCORED = Finding(
    "not_scored", "the replies have not been scored; `loadgen-harness score` does that"
)
