"""Hold `pareto` to a paced server's true speed, and to MLPerf's reference client.

Alone, it rehearses a curve on a level server and on one with a slow start, and has `bench` meet a
drift. With --client, the rehearsal and the reference client each measure the level server.
It fails if two figures differ by more than 3%.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from loadgen_harness.arguments import path
from perf.paced import TOKENIZER, paced_server
from perf.runs import harness

SLOTS, TOKENS, HIGHEST, TOLERANCE = 32, 20, 40, 0.03
_SYSTEM = Path(__file__).parents[1] / "tests/harness/endpoints/system_desc.json"
_REPLIES_PER_POINT = 14

Curve = dict[int, dict[str, Any]]


def _server(step_s: float, **planted: float) -> Any:
    ms = 1000 * step_s
    return paced_server(ttft_ms=ms, tpot_ms=ms, tokens=TOKENS, slots=SLOTS, **planted)


def _rehearsal(step_s: float) -> tuple[str, str]:
    """A ramp keeps the users out of step, so that a busy machine delays their requests less."""
    return "--no-accuracy", f"--ramp={TOKENS * step_s}"


def _curve(url: str, folder: Path, duration_s: float, *flags: object) -> Curve:
    server = [f"--url={url}", f"--tokenizer={TOKENIZER}", f"--output-dir={folder}"]
    length = [f"--max-concurrency={HIGHEST}", f"--duration={duration_s}"]
    output = harness("pareto", *server, *length, *flags, allowed=(0, 1))
    (folder / "output.txt").write_text(output)
    curve = json.loads((folder / "pareto.json").read_text())
    if curve["status"] != "valid":
        sys.exit(output)
    return {point["concurrency"]: point for point in curve["points"]}


def _truth(curve: Curve, step_s: float) -> Curve:
    return {n: {"system_tps": min(n, SLOTS) / step_s, "tps_per_user": 1 / step_s} for n in curve}


def _compare(title: str, curve: Curve, expected: Curve) -> Iterator[str]:
    """Print a table, and yield what is out of tolerance."""
    print(f"\n{title}\n\n| Concurrency | system_tps | tps_per_user | Window starts |")
    print("|---|---|---|---|")
    for level, point in curve.items():
        cells = []
        for key in ("system_tps", "tps_per_user"):
            if key == "tps_per_user" and point["offline"] == "dedicated":
                cells.append("-")
                continue
            error = point[key] / expected[level][key] - 1
            cells.append(f"{point[key]:,.1f} ({error:+.1%})")
            if abs(error) > TOLERANCE:
                yield f"{title}: {key} at {level} is off by {error:+.1%}"
        start_s = _window_start_s(point)
        cells.append("-" if start_s is None else f"{start_s:.1f} s")
        print(f"| {level} | {' | '.join(cells)} |")


def _window_start_s(point: dict[str, Any]) -> float | None:
    steady = point["steady_state"]
    return steady["window"]["start_s"] if steady and steady["status"] == "windowable" else None


def against_the_truth(folder: Path, step_s: float) -> Iterator[str]:
    reply_s = TOKENS * step_s
    duration_s, slow_s = _REPLIES_PER_POINT * reply_s, 3 * reply_s
    with _server(step_s) as server:
        flags = (*_rehearsal(step_s), f"--samples={2 * SLOTS}")
        curve = _curve(server.url, folder / "level", duration_s, *flags)
    yield from _compare("A level server, against the truth", curve, _truth(curve, step_s))
    with _server(step_s, slow_start_s=slow_s) as server:
        flags = (*_rehearsal(step_s), "--offline=elected")
        curve = _curve(server.url, folder / "slow", duration_s + slow_s, *flags)
    yield from _compare(f"A slow start of {slow_s:g} s", curve, _truth(curve, step_s))
    for level, point in curve.items():
        if (_window_start_s(point) or 0) < slow_s - reply_s:
            yield f"the window at {level} does not leave out the slow start"
    with _server(step_s, drift=0.3 / duration_s) as server:
        load = ("--steady-state", "--concurrency=8", f"--duration={2 * duration_s}")
        output = f"--output-dir={folder / 'drift'}"
        harness("bench", f"--url={server.url}", f"--tokenizer={TOKENIZER}", *load, output)
    steady = json.loads((folder / "drift/result.json").read_text())["steady_state"]
    print(f"\nA drift: {steady['verdict']}")
    if steady["verdict"] != "drifting_up":
        yield "the drift was not flagged"


def _client_config(folder: Path) -> Path:
    """Write four prompts, and settings under which the client starts quickly on a small machine."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"prompt": f"Count to {n}.", "answer": "done"}) for n in range(4))
    (data := folder / "prompts.jsonl").write_text("\n".join(rows))
    scoring = {"eval_method": "string_match", "ground_truth": "answer"}
    scored = {"type": "accuracy", "accuracy_config": scoring | {"extractor": "identity_extractor"}}
    config = {
        "model_params": {"name": "paced", "max_new_tokens": TOKENS},
        "datasets": [
            {"name": "timed", "path": str(data)},
            {"name": "scored", "path": str(data)} | scored,
        ],
        "settings": {
            "client": {"num_workers": 1, "warmup_connections": 0},
            "service_ready_timeout_s": 300,
        },
        "enable_cpu_affinity": False,
    }
    (file := folder / "client.yaml").write_text(yaml.safe_dump(config))
    return file


def against_the_client(folder: Path, step_s: float, args: argparse.Namespace) -> Iterator[str]:
    duration_s = _REPLIES_PER_POINT * TOKENS * step_s
    driving = [f"--client={args.client}", f"--client-config={_client_config(folder)}"]
    driving += ["--benchmark=llama3.1-8b"]
    if args.endpoints_checker:
        driving += [f"--system={_SYSTEM}", f"--endpoints-checker={args.endpoints_checker}"]
    with _server(step_s) as server:
        flags = ("--samples=4", *_rehearsal(step_s))
        ours = _curve(server.url, folder / "rehearsal", duration_s, *flags)
        theirs = _curve(server.url, folder / "client", duration_s, *driving)
    yield from _compare("The reference client, against the truth", theirs, _truth(theirs, step_s))
    yield from _compare("The rehearsal, against the reference client", ours, theirs)
    if args.endpoints_checker:
        print((folder / "client/output.txt").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--client", metavar="COMMAND", help="the reference client's inference-endpoint")
    add("--endpoints-checker", metavar="COMMAND", help="also make its bundle, and check it")
    add("--step-ms", type=float, default=25, help="for each token. Raise it on a busy machine")
    add("--keep", type=path, metavar="DIR", help="leave the runs here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, step_s = args.keep or Path(scratch), args.step_ms / 1000
        if args.client:
            problems = list(against_the_client(folder, step_s, args))
        else:
            problems = list(against_the_truth(folder, step_s))
    print("", *problems or ["All within 3%."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    raise SystemExit(main())
