"""Turn a prompt into the very token ids that the model is sent."""

from itertools import pairwise

from dataset.errors import DatasetError
from dataset.row import Message, Written
from dataset.tokenizer import Tokenizer

_WORDS_COMPARED = 20


def encode_prompt(
    prompt: Written, tokenizer: Tokenizer, *, chat_template: bool = True
) -> tuple[int, ...]:
    if isinstance(prompt, tuple):
        return _in_vocabulary(prompt, tokenizer)
    if tokenizer.chat_template and (chat_template or isinstance(prompt, list)):
        # The template writes the special tokens that it wants; adding them again doubles BOS.
        text = _render(as_messages(prompt), tokenizer)
        return _encode(text, tokenizer, add_special_tokens=False)
    if isinstance(prompt, list):
        raise DatasetError(
            f"`{tokenizer.name_or_path}` has no chat template to lay out `messages` with; "
            "use a `prompt` column, or the model's instruct version"
        )
    has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
    return _encode(prompt, tokenizer, add_special_tokens=not has_bos)


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_ids_spell(ids: tuple[int, ...], column: str, text: str, tokenizer: Tokenizer) -> None:
    """Ids of another model's tokenizer can all be in the vocabulary, and spell nonsense."""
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


def _encode(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> tuple[int, ...]:
    return tuple(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _in_vocabulary(ids: tuple[int, ...], tokenizer: Tokenizer) -> tuple[int, ...]:
    if max(ids) >= len(tokenizer):
        raise DatasetError(
            f"token id {max(ids)} is outside the {len(tokenizer):,} of `{tokenizer.name_or_path}`; "
            "prepare the file again with this model's tokenizer"
        )
    return ids
