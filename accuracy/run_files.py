"""The files of a run folder that scoring reads or writes."""

RESULT = "result.json"
REQUESTS = "requests.jsonl"
SAMPLES = "samples.jsonl"
ACCURACY_LOG = "mlperf_log_accuracy.json"
ACCURACY_TXT = "accuracy.txt"
SCORES = "scores.json"
SAMPLE_SCORES = "scores.jsonl"
