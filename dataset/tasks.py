"""Tell a row's task from its shape, and ask for the answer in the form that its scorer reads."""

import re
from dataclasses import dataclass, field
from typing import Any

from dataset import names
from dataset.choices import read_choices
from dataset.columns import Columns
from dataset.formats.records import fold

_GSM8K_ANSWER = re.compile(r"^#### *(-?[\d,]*\.?\d+)\s*\Z", re.MULTILINE)
_ASK_FOR_NUMBER = 'Work step by step, and end with "The answer is N", where N is a number.'
_ASK_FOR_BOX = "Work step by step, and put the final answer in \\boxed{}."
_ASK_FOR_LETTER = 'End your reply with "Answer: X", where X is the letter of the right option.'
_ASK_FOR_SUMMARY = "Summarize the text above."
_ASK_FOR_SENTENCE = "Summarize the text above in one sentence."


@dataclass(frozen=True, slots=True)
class Task:
    name: str | None
    reference: str | None
    instruction: str = ""
    """What follows the row's own text in the prompt."""
    extra: dict[str, Any] = field(default_factory=dict)


def find_task(
    columns: Columns, prompt_column: str, reference_column: str | None, reference: str | None
) -> Task:
    prompt, answer = fold(prompt_column), fold(reference_column or "")
    if len(columns.filled(("prompt", "entry_point", "test"))) == 3:
        return Task("humaneval", reference, extra={"prompt": columns.text("prompt")})
    if prompt in map(fold, names.TOKEN_IDS) or (prompt, answer) == ("prompt", "reference"):
        return Task(None, reference)
    if choices := read_choices(columns, reference_column):
        instruction = f"{choices.listing}\n\n{_ASK_FOR_LETTER}"
        return Task(choices.task, choices.letter, instruction, {"choices": choices.options})
    if reference and (number := _GSM8K_ANSWER.search(reference)):
        # Spec-Bench's prompts are left as its published figures had them.
        return Task(
            "gsm8k", number[1].replace(",", ""), "" if prompt == "turns" else _ASK_FOR_NUMBER
        )
    if (prompt, answer) == ("problem", "answer"):
        return Task("math500", reference, _ASK_FOR_BOX)
    if (prompt, answer) == ("source", "target") and isinstance(columns.nested("source"), list):
        return Task("rouge", reference, _ASK_FOR_SENTENCE)
    if answer in names.SUMMARIES and prompt in (*names.ARTICLES, "text"):
        return Task("rouge", reference, _ASK_FOR_SUMMARY)
    return Task(None, reference)
