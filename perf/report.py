"""Time `report` and `compare` on long runs, and measure their pages' size.

python -m perf.report [--requests 100000]

A short run of the real model is extended to that many requests, with random times.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from loadgen_harness.flags import whole
from loadgen_harness.folder import REPORT, REQUESTS, RESULT, SAMPLE_SCORES, SAMPLES

_SEED_RUNS = {
    "performance": "--scenario=Server --target-qps=20 --min-duration=0 --min-queries=8",
    "accuracy": "--accuracy",
}
_SEED_SAMPLES = 8
_QPS = 150
_LONG_REPLY = 1000
_COST_AFTER_A_RUN = """
import sys, time, pathlib, harness.execution.execute, harness.report.writing as writing
start = time.process_time()
writing.write_report(pathlib.Path(sys.argv[1]))
print(time.process_time() - start)
"""


def harness(*argv: object) -> float:
    """Return a command's wall seconds, start-up included."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "harness", *map(str, argv)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > (argv[0] == "run"):  # So short a run is not valid.
        sys.exit(done.stderr)
    return time.perf_counter() - start


def lengthen(folder: Path, count: int) -> None:
    """Rewrite the files that grow with a run, and the token count in result.json."""
    luck, now, tokens = random.Random(0), 0.0, 0
    for name in (REQUESTS, SAMPLES, SAMPLE_SCORES):
        if not (path := folder / name).exists():
            continue
        rows = list(map(json.loads, path.read_text().splitlines()))
        with path.open("w") as file:
            for index in range(count):
                row = rows[index % len(rows)] | {"sample": index}
                if name == REQUESTS:
                    now += luck.expovariate(_QPS)
                    sent = now + luck.expovariate(2000)
                    first = sent + luck.lognormvariate(-2, 0.6)
                    done = first + row["output_tokens"] * luck.lognormvariate(-4, 0.3)
                    times = {"scheduled": now, "sent": sent, "first_token": first, "done": done}
                    row |= {f"{key}_s": round(value, 6) for key, value in times.items()}
                    gaps = row["chunk_gaps_ms"]
                    row["chunk_gaps_ms"] = [round(luck.lognormvariate(3, 0.3), 3) for _ in gaps]
                    if "text" in row:
                        row["text"] = (f"{row['text']} " * _LONG_REPLY)[:_LONG_REPLY]
                    tokens += row["output_tokens"]
                print(json.dumps(row), file=file)
    result = json.loads((folder / RESULT).read_text())
    result["tokens"]["output"] = tokens
    (folder / RESULT).write_text(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=whole(1), default=100_000, metavar="N")
    parser.add_argument("--rounds", type=whole(1), default=3, metavar="N", help="for their median")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        for mode, flags in _SEED_RUNS.items():
            folder, both = Path(scratch, mode), Path(scratch, "both.html")
            small = f"--samples={_SEED_SAMPLES} --max-new-tokens=8 --threads=1"
            harness("run", *flags.split(), *small.split(), f"--output-dir={folder}")
            cost = float(subprocess.check_output([sys.executable, "-c", _COST_AFTER_A_RUN, folder]))
            print(f"{mode}: the report after a short run takes {cost:.2f} s of CPU")
            lengthen(folder, args.requests)
            for page, argv in (
                (folder / REPORT, ["report", folder]),
                (both, ["compare", folder, folder, f"--html={both}"]),
            ):
                seconds = median(harness(*argv) for _ in range(args.rounds))
                size = f"{page.stat().st_size / 1e6:.1f} MB"
                print(f"{mode}: {argv[0]}, {args.requests:,} requests: {seconds:.1f} s, {size}")


if __name__ == "__main__":
    main()
