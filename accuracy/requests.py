"""The replies in a run's requests.jsonl, which has their text and says why each ended."""

import json
from collections.abc import Iterator
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.replies import Reply


def read_requests(path: Path, *, with_reasoning: bool = False) -> Iterator[Reply]:
    """Those that succeeded. The last line may be cut short, if the run was killed."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    reply = _reply(line, with_reasoning) if line.strip() else None
                except (ValueError, RecursionError) as error:
                    if not line.endswith(b"\n"):
                        return
                    raise ScoringError(f"{path}:{number}: is damaged: {error}") from error
                if reply:
                    yield reply
    except OSError as error:
        raise ScoringError(f"{path}: cannot be read: {error.strerror}") from error


def _reply(line: bytes, with_reasoning: bool) -> Reply | None:
    match row := json.loads(line):
        case {"error": str()}:
            return None
        case {"sample": int(sample), "text": str(text), "output_tokens": int(tokens)}:
            if with_reasoning and row.get("reasoning"):
                text = f"{row['reasoning']}\n{text}"
            return Reply(sample, text, tokens, cut_off=row.get("finish_reason") == "length")
    raise ValueError("it lacks `sample`, `text` or `output_tokens`")
