"""The length rule, for every backend."""

from dataclasses import KW_ONLY, dataclass, replace

CONTEXT_FLAG = "--context-length"
_FEWEST_NEW_TOKENS = 2  # LoadGen times the tokens after the first


@dataclass(frozen=True, slots=True)
class LengthBudget:
    """templated prompt + max new tokens + the backend's reserved slots <= context length"""

    max_input_tokens: int
    max_new_tokens: int
    context_length: int | None = None
    reserved_slots: int = 0
    _: KW_ONLY
    caps_rows: bool = False
    """Whether `max_new_tokens` also binds a row that states a limit of its own."""
    model_context_length: int | None = None
    """The most that `context_length` can be raised to."""
    context_flag: str = CONTEXT_FLAG
    """What the user raises it with."""

    def __post_init__(self) -> None:
        has_no_context = self.context_length is not None and self.context_length < 1
        if self.max_input_tokens < 1 or has_no_context:
            raise ValueError(f"the input limit and context length must be 1 or more: {self}")
        if self.max_new_tokens < 0 or self.reserved_slots < 0:
            raise ValueError(f"new tokens and reserved slots must be 0 or more: {self}")

    def for_row(self, max_new_tokens: int | None) -> "LengthBudget":
        """The budget of a row that may state its own limit on new tokens."""
        if max_new_tokens is None:
            return self
        own = max(max_new_tokens, _FEWEST_NEW_TOKENS)
        return replace(
            self, max_new_tokens=min(own, self.max_new_tokens) if self.caps_rows else own
        )

    def context_needed(self, prompt_tokens: int) -> int:
        return prompt_tokens + self.max_new_tokens + self.reserved_slots

    @property
    def prompt_limit(self) -> int:
        """The most tokens that a templated prompt may have."""
        if self.context_length is None:
            return self.max_input_tokens
        room = self.context_length - self.context_needed(0)
        return max(min(self.max_input_tokens, room), 0)
