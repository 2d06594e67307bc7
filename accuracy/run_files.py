"""The files of a run folder that scoring reads or writes."""

RESULT = "result.json"
REQUESTS = "requests.jsonl"
SAMPLES = "samples.jsonl"
ACCURACY_LOG = "mlperf_log_accuracy.json"
ACCURACY_TXT = "accuracy.txt"
SCORES = "scores.json"
SAMPLE_SCORES = "scores.jsonl"

RESULT_FORMAT = 1


def format_problem(found: object, known: int = RESULT_FORMAT) -> str | None:
    """Why a stored file cannot be read, if its version is why."""
    return None if found == known else f"has format {found!r}; this version reads only {known}"
