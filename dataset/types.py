"""A row of a data set before it is tokenized, and this package's error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadgen_harness.errors import Error
from loadgen_harness.media import Media, media_in

Message = dict[str, Any]
MOONCAKE_BLOCK = 512


@dataclass(frozen=True, slots=True)
class SyntheticPrompt:
    """A prompt of which only the length is known, chat template included."""

    tokens: int
    seed: str
    blocks: tuple[int, ...] = ()
    """A trace's hash id for each block of tokens. Equal ids give equal tokens."""
    block_tokens: int | None = None
    """The size of a block. None means Mooncake's."""


ExplicitPrompt = str | list[Message] | tuple[int, ...]
"""Text, a conversation, or token ids that are sent as they are."""
Prompt = ExplicitPrompt | SyntheticPrompt


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """One prompt as read from a file. `Sample` describes the fields that the two share."""

    prompt: Prompt
    chat_template: bool = True
    """False for text that is sent without the chat template."""
    tools: list[dict[str, Any]] | None = None
    """Tool definitions in OpenAI's form. Token ids are taken to include them."""
    closing: str = ""
    """The end of the text, such as an instruction, that truncation must keep."""
    text_of_ids: tuple[str, str] | None = None
    """The name and value of a text column, used to check which tokenizer made the ids."""
    reference: str | None = None
    key_phrase: str | None = None
    subset: str | None = None
    task: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    max_new_tokens: int | None = None
    ignore_eos: bool = False
    path: Path
    line: int
    """The row's line, or its number from 1 in a file without lines, such as Parquet."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def media(self) -> list[Media]:
        return media_in(self.prompt) if isinstance(self.prompt, list) else []


class DatasetError(Error):
    """The data or tokenizer cannot be used. The message says where, and what to do."""
