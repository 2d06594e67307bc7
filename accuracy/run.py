"""Score a run from its folder alone."""

from collections.abc import Collection
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.formats import format_official
from accuracy.log import read_log
from accuracy.metrics import Reply, decode_reply, measure
from accuracy.run_record import RunRecord, read_run_record
from accuracy.score import Score, missed_targets
from dataset import DatasetError, Sample, Tokenizer, load_tokenizer, read_samples

_UNFINISHED = {
    "failed": "the run failed, so these scores are not the model's; result.json says why",
    "interrupted": "the run was interrupted, so these scores cover only a part of it",
}
_SAMPLES_NAMED = 5


def score_run(run_dir: Path) -> Score:
    """Score LoadGen's accuracy log, and write accuracy.txt beside it if the run is whole."""
    record = read_run_record(run_dir)
    try:
        samples = read_samples(record.folder / "samples.jsonl")
        tokenizer = load_tokenizer(record.tokenizer)
    except DatasetError as error:
        raise ScoringError(str(error)) from error
    replies, repeated = _first_replies(record, samples, tokenizer)
    metrics = measure(list(replies.values()))
    missing = set(range(len(samples))) - replies.keys()
    # The file has no room for a warning, and the scores of a part could pass for the whole.
    if not missing and record.status not in _UNFINISHED:
        _write(format_official(metrics), record.folder / "accuracy.txt")
    unreferenced = [samples[index] for index in replies if samples[index].reference is None]
    return Score(
        metrics=metrics,
        targets=record.targets,
        problems=[
            *([_UNFINISHED[record.status]] if record.status in _UNFINISHED else []),
            *_name_samples(missing, "no reply in the log"),
            *_name_samples(repeated, "more than one reply in the log; the first counts"),
            *missed_targets(metrics, record.targets),
        ],
        samples=len(samples),
        without_reference=len(unreferenced),
        unscored=sum(sample.key_phrase is None for sample in unreferenced),
    )


def _first_replies(
    record: RunRecord, samples: list[Sample], tokenizer: Tokenizer
) -> tuple[dict[int, Reply], set[int]]:
    """The first reply to each sample, by index, and the indices that have more."""
    path = record.folder / "mlperf_log_accuracy.json"
    replies: dict[int, Reply] = {}
    repeated: set[int] = set()
    if record.status in _UNFINISHED and not path.exists():
        return replies, repeated
    for entry in read_log(path):
        index = entry.qsl_idx
        if not 0 <= index < len(samples):
            raise ScoringError(
                f"{path}: has a reply to sample {index}, but samples.jsonl holds "
                f"{len(samples):,}; the two files are not from the same run"
            )
        if not entry.token_ids:
            continue  # This is how a failed request is logged.
        if index in replies:
            repeated.add(index)
        else:
            replies[index] = decode_reply(samples[index], entry.token_ids, tokenizer)
    return replies, repeated


def _name_samples(indices: Collection[int], fault: str) -> list[str]:
    if not indices:
        return []
    named = ", ".join(map(str, sorted(indices)[:_SAMPLES_NAMED]))
    more = ", ..." if len(indices) > _SAMPLES_NAMED else ""
    subject = "1 sample has" if len(indices) == 1 else f"{len(indices):,} samples have"
    return [f"{subject} {fault} (qsl_idx {named}{more})"]


def _write(text: str, path: Path) -> None:
    try:
        # Writing the same scores again would drop the `hash=` line that a submission appends.
        if not (path.is_file() and path.read_bytes().startswith(text.encode())):
            path.write_bytes(text.encode())
    except OSError as error:
        raise ScoringError(f"{path}: cannot be written: {error.strerror}") from error
