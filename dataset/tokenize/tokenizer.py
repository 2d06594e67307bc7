"""Load a model's tokenizer, and turn a prompt into the token ids that the model is sent."""

import copy
import inspect
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from dataset.types import DatasetError, ExplicitPrompt, Message
from loadgen_harness.token_limit import LONGEST_COUNTED, is_far_over

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

_WORDS_COMPARED = 20
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "merges.txt", "vocab.txt")


def load_tokenizer(name_or_dir: str, revision: str | None = None) -> Tokenizer:
    """Load from a folder or the Hugging Face hub. A cached tokenizer needs no network."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Its telemetry would wait for the hub even when every file is in the cache.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from transformers import AutoTokenizer

    options = {"revision": revision} if revision else {}
    try:
        _check_folder(name_or_dir)
        is_cached = _is_cached(name_or_dir, revision)
        with _only_errors_logged():
            tokenizer = AutoTokenizer.from_pretrained(
                name_or_dir, local_files_only=is_cached, trust_remote_code=False, **options
            )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise _cannot_load(name_or_dir, cause) from error
    # Given a config.json alone, transformers builds a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise _cannot_load(name_or_dir, "it has no vocabulary file")
    return cast(Tokenizer, tokenizer)


def tokenizer_commit(name_or_dir: str, revision: str | None = None) -> str | None:
    """Return the hub's commit from which a tokenizer was loaded, or None for a folder."""
    files = (_local_file(name_or_dir, name, revision) for name in _VOCABULARIES)
    return None if Path(name_or_dir).is_dir() else next((f.parent.name for f in files if f), None)


def model_context_length(tokenizer: Tokenizer) -> int | None:
    """Read the limit from the model's config.json, if on disk. The tokenizer's own is often low."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if config := _local_file(tokenizer.name_or_path, "config.json"):
            return int(json.loads(config.read_bytes())["max_position_embeddings"])
    return None


def _is_cached(name_or_dir: str, revision: str | None) -> bool:
    """Tell whether the vocabulary and the chat template, if the model has one, are on disk.

    Unless it is told so, transformers asks the hub about each file, and retries when offline.
    """
    from huggingface_hub import try_to_load_from_cache

    if Path(name_or_dir).is_dir():
        return True
    config = _local_file(name_or_dir, "tokenizer_config.json", revision)
    return any(_local_file(name_or_dir, name, revision) for name in _VOCABULARIES) and (
        (config is not None and b'"chat_template"' in config.read_bytes())
        # The cache also records that the hub has no such file.
        or try_to_load_from_cache(name_or_dir, "chat_template.jinja", revision=revision) is not None
    )


def _local_file(name_or_dir: str, name: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if Path(name_or_dir).is_dir():
        return Path(name_or_dir, name)
    cached = try_to_load_from_cache(name_or_dir, name, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _check_folder(name_or_dir: str) -> None:
    path = Path(name_or_dir)
    is_hub_name = name_or_dir.count("/") <= 1 and not name_or_dir.startswith((".", "/", "~"))
    if not path.is_dir() and (path.exists() or not is_hub_name):
        raise NotADirectoryError("there is no such folder")


def _cannot_load(name_or_dir: str, cause: str) -> DatasetError:
    return DatasetError(
        f"cannot load the tokenizer `{name_or_dir}`: {cause.rstrip('.')}. Give --tokenizer a "
        "Hugging Face name or a folder with tokenizer.json; a gated model needs HF_TOKEN"
    )


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("transformers", "huggingface_hub")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def with_template_kwargs(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Tokenizer:
    """Return a copy whose chat template always gets these variables."""
    own = inspect.signature(tokenizer.apply_chat_template).parameters.keys() | {"messages"}
    for name in variables.keys() & own - {"tools", "documents"}:
        raise DatasetError(f"--chat-template-kwargs cannot set `{name}`; leave it out")
    bound = copy.copy(tokenizer)
    bound.apply_chat_template = partial(tokenizer.apply_chat_template, **variables)  # type: ignore[method-assign]
    return bound


def template_uses(tokenizer: Tokenizer, variable: str) -> bool:
    return re.search(rf"\b{re.escape(variable)}\b", str(tokenizer.chat_template or "")) is not None


def encode_prompt(
    prompt: ExplicitPrompt, tokenizer: Tokenizer, *, chat_template: bool = True
) -> tuple[int, ...]:
    if isinstance(prompt, tuple):
        return _in_vocabulary(prompt, tokenizer)
    return _encode(tokenizer, *_full_text(prompt, tokenizer, chat_template))


def encode_within(
    prompt: str | list[Message], tokenizer: Tokenizer, limit: int, *, chat_template: bool = True
) -> tuple[int, ...] | None:
    """Encode a prompt, or return None if it has over `limit` tokens. The limit bounds the work."""
    text, adds_special = _full_text(prompt, tokenizer, chat_template)
    if is_far_over(text, limit, partial(_encode, tokenizer)):
        return None
    ids = _encode(tokenizer, text, adds_special)
    return ids if len(ids) <= limit else None


def count_tokens(
    prompt: str | list[Message], tokenizer: Tokenizer, *, chat_template: bool = True
) -> int | None:
    """Count a prompt's tokens for an error message. Return None if that would take too long."""
    text, adds_special = _full_text(prompt, tokenizer, chat_template)
    return len(_encode(tokenizer, text, adds_special)) if len(text) <= LONGEST_COUNTED else None


def _full_text(
    prompt: str | list[Message], tokenizer: Tokenizer, chat_template: bool
) -> tuple[str, bool]:
    """Return the text to encode, and whether the tokenizer should add its special tokens."""
    if tokenizer.chat_template and (chat_template or isinstance(prompt, list)):
        # The template writes the special tokens that it wants; adding them again doubles BOS.
        return _render(as_messages(prompt), tokenizer), False
    if isinstance(prompt, list):
        raise DatasetError(
            f"`{tokenizer.name_or_path}` has no chat template to format `messages` with; "
            "use a `prompt` column and no `system`, or the model's instruct version"
        )
    has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
    return prompt, not has_bos


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_ids_spell(ids: tuple[int, ...], column: str, text: str, tokenizer: Tokenizer) -> None:
    """Check that the ids decode to `text`. Another tokenizer's may be in range, yet nonsense."""
    decoded = str(tokenizer.decode(list(ids))) if max(ids) < len(tokenizer) else ""
    pairs = [f"{one}{other}" for one, other in pairwise(text.split()[:_WORDS_COMPARED])]
    joined = "".join(decoded.split())
    if not decoded or 2 * sum(pair in joined for pair in pairs) < len(pairs):
        raise DatasetError(
            f"its token ids are not those of `{tokenizer.name_or_path}` for its `{column}`; use "
            f"the model that they were made for, or send the text with --prompt-column {column}"
        )


def _render(messages: list[Message], tokenizer: Tokenizer) -> str:
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and can raise anything
        raise DatasetError(f"the model's chat template rejects this row: {error}") from error
    return str(text)


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> tuple[int, ...]:
    return tuple(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _in_vocabulary(ids: tuple[int, ...], tokenizer: Tokenizer) -> tuple[int, ...]:
    if max(ids) >= len(tokenizer):
        raise DatasetError(
            f"token id {max(ids)} is outside the {len(tokenizer):,} of `{tokenizer.name_or_path}`; "
            "prepare the file again with this model's tokenizer"
        )
    return ids
