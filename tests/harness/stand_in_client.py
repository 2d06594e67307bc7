"""Stands in for MLCommons' reference client, and writes its run folder in simulated time.

It sends nothing. Its server has 8 slots and replies of 11 tokens: one after 1 s, and the others
0.1 s apart. For the first 20 s of a closed loop, replies take twice as long. A data set has as many
rows as its file has lines, and an agentic one has two turns for each.
"""

import argparse
import heapq
import json
import os
import sys
from pathlib import Path

import yaml

SLOTS, TOKENS, TTFT_S, TPOT_S, SLOW_START_S = 8, 11, 1, 0.1, 20
WORD = " w20"
ROUGE = {"rouge1": "38.8", "rouge2": "15.9", "rougeL": "24.5", "rougeLsum": "35.8"}


def simulate(count, users, turns):
    """Yield each request's conversation, turn, and times of issue, first token and end."""
    slots, started = [0.0] * SLOTS, min(users, count)
    due = [(0.0, number, 0) for number in range(started)]
    while due:
        issued, number, turn = heapq.heappop(due)
        start = max(issued, heapq.heappop(slots))
        pace = 2 if start < SLOW_START_S and users < count else 1
        done = start + pace * (TTFT_S + (TOKENS - 1) * TPOT_S)
        heapq.heappush(slots, done)
        yield number, turn, issued, start + pace * TTFT_S, done
        if turn + 1 < turns:
            heapq.heappush(due, (done, number, turn + 1))
        elif started < count:
            heapq.heappush(due, (done, started, 0))
            started += 1


def stats(values):
    ordered = sorted(values)
    ranks = {f"{rank}.0": ordered[len(ordered) * rank // 100] for rank in (50, 90, 99)}
    total = sum(ordered)
    summary = {"total": total, "avg": total / len(ordered), "percentiles": ranks}
    return summary | {"early_stopping_percentiles": ranks}


def write_run(config, mode):
    folder, settings = Path(config["report_dir"].replace("$$", "$")), config["settings"]
    timed, *scored = config["datasets"]
    rows = len(Path(timed["path"].replace("$$", "$")).read_text().splitlines())
    agentic = timed.get("agentic_inference")
    count = settings["runtime"]["n_samples_to_issue"]
    count = (agentic["num_trajectories_to_issue"] if agentic else count) or rows
    users, turns = settings["load_pattern"].get("target_concurrency", count), 2 if agentic else 1
    requests = list(simulate(count, users, turns))

    events, indices = [{"event_type": "session.start_performance_tracking", "at": 0}], {}
    reply = ["TextModelOutput", [WORD, WORD * (TOKENS - 1)]]
    for number, turn, issued, first, done in requests:
        lap, row = divmod(number, rows)
        indices[uuid := f"{number}-{turn}"] = row * turns + turn
        name = f"c{row}" + f"__repeat_{lap + 1}" * bool(lap) if agentic else ""
        own = {"sample_uuid": uuid, "conversation_id": name}
        events += [
            own | {"event_type": "sample.issued", "at": issued, "data": ["PromptData", "w10"]},
            own | {"event_type": "sample.recv_first", "at": first},
            own | {"event_type": "sample.complete", "at": done, "data": reply},
        ]
    for event in events:
        event["timestamp_ns"] = round(1e9 * (1000 + event.pop("at")))
    events.sort(key=lambda event: event["timestamp_ns"])

    duration_s = max(done for *_, done in requests)
    summary = {
        "n_samples_issued": len(requests),
        "n_samples_completed": len(requests),
        "n_samples_failed": 0,
        "duration_ns": round(1e9 * duration_s),
        "complete": True,
        "tps": TOKENS * len(requests) / duration_s,
        "ttft": stats(1e9 * (first - issued) for *_, issued, first, _ in requests),
        "tpot": stats(1e9 * (done - first) / (TOKENS - 1) for *_, first, done in requests),
        "latency": stats(1e9 * (done - issued) for *_, issued, _, done in requests),
        "output_sequence_lengths": stats([TOKENS] * len(requests)),
    }
    files = {
        "config.yaml": yaml.safe_dump(config),
        "events.jsonl": "".join(f"{json.dumps(event)}\n" for event in events),
        "sample_idx_map.json": json.dumps({"performance": indices}),
        "performance/result_summary.json": json.dumps(summary),
    }
    scores = [{"dataset_type": "performance", "score": 0.6}] if agentic else []
    if mode == "both":
        size = {"unit_samples": 13368, "total_samples": 13368, "num_repeats": 1}
        score = {"dataset_type": "accuracy", "score": ROUGE | {"gen_len": 8167644}}
        scores += [{"dataset_name": each["name"]} | size | score for each in scored]
    if scores:
        files["accuracy/accuracy_results.json"] = json.dumps({"accuracy_scores": scores})
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["benchmark"])
    parser.add_argument("source", choices=["from-config"])
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--mode", choices=["perf", "both"], required=True)
    args = parser.parse_args()
    config = yaml.safe_load(args.config.read_text())
    if config["name"] == os.environ.get("STAND_IN_FAILS_AT"):
        sys.exit("injected fault")
    write_run(config, args.mode)


if __name__ == "__main__":
    main()
