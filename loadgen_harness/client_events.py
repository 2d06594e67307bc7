"""Read the events in a run folder of MLCommons' reference client, `inference-endpoint`.

The checker uses this too, so it needs only the standard library, and PyYAML for a YAML file.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadgen_harness.errors import FileError
from loadgen_harness.files import open_text, read_text

EVENTS = "events.jsonl"
SUMMARY = Path("performance", "result_summary.json")
ACCURACY_RESULTS = Path("accuracy", "accuracy_results.json")
CLIENT_CONFIG = "config.yaml"
SAMPLE_MAP = "sample_idx_map.json"
AGENTIC = "agentic_inference"
"""The load pattern of an agentic replay."""
TOKEN_COUNTS = "token_counts.json"
"""Ours, since the events hold only text: each reply's tokens, and those after its first chunk."""
_BFCL = {"bfcl_overall": "overall_accuracy", "bfcl_normalized": "normalized_single_turn_score"}
_AS_WRITTEN = "Use the file as the client wrote it"


@dataclass(slots=True, kw_only=True)
class ClientRequest:
    """A request of the performance phase. Times are seconds from the start of that."""

    uuid: str
    scheduled_s: float
    conversation: str = ""
    input_tokens: int = 0
    first_token_s: float | None = None
    done_s: float = 0.0
    error: str | None = "it never completed"
    length: float = 0
    """Of the reply: in tokens where those were counted, and otherwise in characters."""
    later_length: float = 0
    """Of the reply after its first chunk."""

    @property
    def ttft_ms(self) -> float | None:
        first_s = self.first_token_s
        return None if first_s is None else 1000 * (first_s - self.scheduled_s)

    @property
    def tpot_ms(self) -> float | None:
        if self.first_token_s is None or not self.later_length:
            return None
        return 1000 * (self.done_s - self.first_token_s) / self.later_length


def is_client_run(folder: Path) -> bool:
    return (folder / SUMMARY).is_file() and (folder / EVENTS).is_file()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: is not valid JSON ({error}). Fix the file.") from error
    if not isinstance(value, dict):
        raise FileError(f"{path}: is not a JSON object. Fix the file.")
    return value


def read_yaml_object(path: Path) -> dict[str, Any]:
    import yaml

    try:
        value = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise FileError(f"{path}: is not valid YAML ({cause}). Fix the file.") from error
    if not isinstance(value, dict):
        raise FileError(f"{path}: is not a YAML mapping. Fix the file.")
    return value


def nested(value: Any, *keys: str) -> Any:
    """Look up a path of keys, and return None where it ends early."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def read_events(folder: Path) -> Iterator[tuple[ClientRequest, str, str]]:
    """Yield each request, with the first chunk of its reply and the rest."""
    path, waiting = folder / EVENTS, dict[str, ClientRequest]()
    errors: dict[str, str] = {}
    start_ns, is_tracking = 0, False
    with open_text(path, errors="replace") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                event = json.loads(line)
                kind, uuid, data = event["event_type"], event.get("sample_uuid"), event.get("data")
                at_s = (event["timestamp_ns"] - start_ns) / 1e9
                if kind.endswith("_performance_tracking"):
                    is_tracking = kind == "session.start_performance_tracking"
                    start_ns = start_ns or event["timestamp_ns"]
                elif kind == "sample.issued" and is_tracking:
                    ids = data[2] if data and data[2:] else None
                    waiting[uuid] = ClientRequest(
                        uuid=uuid,
                        scheduled_s=at_s,
                        conversation=str(event.get("conversation_id") or ""),
                        done_s=at_s,
                        input_tokens=len(ids or ()),
                    )
                elif (request := waiting.get(uuid)) is None:
                    continue
                elif kind == "sample.recv_first":
                    request.first_token_s = at_s
                elif kind.startswith("error."):
                    errors[uuid] = ": ".join(map(str, data[1:])) if data else kind
                elif kind == "sample.complete":
                    first, *others = _chunks(data) or [""]
                    rest = "".join(others)
                    request.done_s, request.error = at_s, errors.pop(uuid, None)
                    request.length, request.later_length = len(first + rest), len(rest)
                    yield waiting.pop(uuid), first, rest
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise FileError(
                    f"{path}:{number}: is damaged ({error!r}). {_AS_WRITTEN}."
                ) from error
    yield from ((request, "", "") for request in waiting.values())


def _chunks(data: Any) -> list[str]:
    """List a reply's reasoning, text and tool calls. The client leaves out trailing defaults."""
    if not data or data[0] != "TextModelOutput":
        return []
    text, reasoning, calls = (*data[1:], None, None, None)[:3]
    chunks = [part or [] for part in (reasoning, text)]
    texts = [each for part in chunks for each in ([part] if isinstance(part, str) else part)]
    for chunk in calls or ():
        functions = [
            call.get("function") or {} for call in (chunk if isinstance(chunk, list) else [chunk])
        ]
        texts.append("".join((f.get("name") or "") + (f.get("arguments") or "") for f in functions))
    return texts


def read_client_requests(folder: Path) -> list[ClientRequest]:
    """Read the requests in the order of issue, with their token counts where those were kept."""
    requests = sorted((each for each, *_ in read_events(folder)), key=lambda r: r.scheduled_s)
    if (path := folder / TOKEN_COUNTS).is_file():
        counts = read_json_object(path)
        try:
            for request in requests:
                request.length, request.later_length = map(int, counts[request.uuid])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise FileError(f"{path}: is not that of {EVENTS} ({error!r}). Delete it.") from error
    return requests


def read_sample_indices(folder: Path) -> dict[str, int]:
    """Map the id of each request in the performance phase to its row of the data."""
    indices = read_json_object(path := folder / SAMPLE_MAP).get("performance")
    if not isinstance(indices, dict) or not all(isinstance(i, int) for i in indices.values()):
        raise FileError(f"{path}: lists no performance samples. {_AS_WRITTEN}.")
    return indices


def read_scores(path: Path) -> dict[str, float]:
    """Read an accuracy_results.json as a mean for each metric, weighed by the sets' samples."""
    totals: dict[str, tuple[float, float]] = {}
    try:
        for entry in read_json_object(path)["accuracy_scores"]:
            weight = entry.get("unit_samples") or 1
            for name, value in _metrics(entry).items():
                if value is not None:
                    total, weights = totals.get(name, (0, 0))
                    totals[name] = total + float(value) * weight, weights + weight
        scores = {name: total / weights for name, (total, weights) in totals.items()}
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise FileError(f"{path}: is damaged ({error!r}). {_AS_WRITTEN}.") from error
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def _metrics(entry: dict[str, Any]) -> dict[str, Any]:
    """Name one data set's scores as we do. A single one is `score`, and a share becomes percent."""
    score, breakdown = entry["score"], entry.get("breakdown") or {}
    if _BFCL["bfcl_normalized"] in breakdown:
        return {name: breakdown[key] for name, key in _BFCL.items()}
    if not isinstance(score, dict):
        name = "inline_accuracy" if entry.get("dataset_type") == "performance" else "score"
        score = {name: 100 * score if score and score <= 1 else score}
    return {**score, "tokens_per_sample": nested(entry, "output_sequence_lengths", "avg")}
