"""Run MLCommons' reference client at one point of a curve."""

import copy
import json
import math
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dataset import Tokenizer
from harness.pareto.plan import PlannedPoint
from harness.pareto.record import CurveFolder, failed_point, longer_run, point_of
from harness.report.writing import report_after_run
from harness.results.client_run import read_client_run
from loadgen_harness.client_events import (
    AGENTIC,
    TOKEN_COUNTS,
    is_client_run,
    read_events,
    read_sample_indices,
)
from loadgen_harness.console import say
from loadgen_harness.errors import Error
from loadgen_harness.files import write_lines
from loadgen_harness.findings import Finding
from loadgen_harness.result import RunResult

_MOST_ATTEMPTS = 3
_SPARE = 1.1
_STOP_S = 30


def is_timed(dataset: Any) -> bool:
    return isinstance(dataset, dict) and dataset.get("type", "performance") == "performance"


@dataclass(frozen=True, slots=True)
class PassSize:
    requests: int
    conversations: int
    """As many as the requests, unless it is an agentic replay."""

    @classmethod
    def of(cls, run: Path) -> "PassSize":
        requests = len(set(read_sample_indices(run).values()))
        names = {each.conversation.partition("__repeat_")[0] for each, *_ in read_events(run)}
        return cls(requests, len(names - {""}) or requests)


@dataclass(slots=True)
class ClientRunner:
    """The client runs for a count of samples and not for a time, so each run must be sized."""

    folder: CurveFolder
    command: list[str]
    base: dict[str, Any]
    tokenizer: Tokenizer
    size: PassSize | None = None
    """None until a run has shown it."""

    def measure(self, planned: PlannedPoint) -> bool:
        """Run a point unless --resume keeps it, and return whether the curve can go on."""
        plan, path = self.folder.plan, self.folder.path / planned.folder
        if self.folder.finished(planned):
            self.size = self.size or PassSize.of(path)
            return True
        try:
            result, passes = self._run_for(planned, self._expected_rate(planned.concurrency))
            if longer := longer_run(plan, planned, result, passes):
                result, _ = self._run_for(longer, result.requests_per_s or 0)
        except Error as error:
            self.folder.keep(failed_point(planned, Finding("aborted", str(error).rstrip("."))))
            return False
        self.folder.keep(point_of(plan, planned, result))
        report_after_run(path)
        return result.status != "failed"

    def _run_for(self, planned: PlannedPoint, rate: float) -> tuple[RunResult, int]:
        """Run whole passes, again if they end too soon. Return the result, and their number."""
        is_offline, size = planned.offline == "dedicated", self.size
        if is_offline and size and size.requests != planned.concurrency:
            raise Error(
                f"the data has {size.requests:,} samples, not {planned.concurrency:,}. "
                "Correct `samples` in --client-config."
            )
        for _ in range(_MOST_ATTEMPTS):
            path, passes = self.folder.fresh(planned.folder), self._passes(planned, rate)
            self._run(planned, path, passes)
            self._count_tokens(path)
            result, records = read_client_run(path, self.folder.plan.min_window_s)
            self.size = self.size or PassSize.of(path)
            took_s = (result.last_reply_s or 0) if is_offline else records[-1].scheduled_s
            if result.status == "failed" or took_s >= planned.needed_s:
                break
            say(f"It took {took_s:,.1f} s of the {planned.needed_s:,g} that it needs")
            rate = result.requests_per_s or 0
        return result, passes

    def _passes(self, planned: PlannedPoint, rate: float) -> int:
        if not self.size:
            return 1
        passes = _SPARE * rate * planned.run_s / self.size.requests
        if planned.offline != "dedicated":  # The load falls as the last conversations start.
            passes += planned.concurrency / self.size.conversations
        return max(math.ceil(passes), 1)

    def _expected_rate(self, concurrency: int) -> float:
        """Extend the last two points. Throughput levels off, so this errs towards a longer run."""
        points = (each for each in self.folder.record.points if each.concurrency < concurrency)
        known = [(each.concurrency, each.requests_per_s) for each in points if each.requests_per_s]
        if not known:
            return 0.0
        (level, rate), growth = known[-1], 1.0
        if known[1:]:
            growth = math.log(rate / known[-2][1]) / math.log(level / known[-2][0])
        gain = min(concurrency, 2 * self.folder.record.max_concurrency) / level
        return float(rate * max(gain, 1) ** min(max(growth, 0), 1))

    def _settings(self, planned: PlannedPoint, path: Path, passes: int) -> dict[str, Any]:
        """Make the client's YAML. With no count it makes one pass."""
        plan, config, size = self.folder.plan, copy.deepcopy(self.base), self.size
        seeds, is_offline = plan.rules.seeds, planned.offline == "dedicated"
        config |= {"name": planned.folder, "type": "offline" if is_offline else "online"}
        config |= {"report_dir": literal(str(path.absolute())), "timeout": None}
        config["model_params"] |= {"streaming": "on", "seed": int(seeds["model_seed"])}
        [timed] = filter(is_timed, config["datasets"])
        if not planned.has_accuracy:
            config["datasets"] = [timed]
        count = passes * size.requests if size and not plan.is_agentic else None
        if plan.is_agentic:
            timed[AGENTIC]["num_trajectories_to_issue"] = size and passes * size.conversations
        settings = config.setdefault("settings", {})
        settings["runtime"] = (settings.get("runtime") or {}) | {
            "min_duration_ms": round(1000 * planned.needed_s) if count or plan.is_agentic else 0,
            "max_duration_ms": 0,
            "n_samples_to_issue": count,
            "scheduler_random_seed": int(seeds["scheduler_rng_seed"]),
            "dataloader_random_seed": int(seeds["sample_index_rng_seed"]),
        }
        loop = AGENTIC if plan.is_agentic else "concurrency"
        closed = {"type": loop, "target_concurrency": planned.concurrency}
        settings["load_pattern"] = {"type": "max_throughput"} if is_offline else closed
        server = config.setdefault("endpoint_config", {})
        server["endpoints"] = [url.rstrip("/").removesuffix("/v1") for url in plan.spec.url]
        if os.environ.get("OPENAI_API_KEY"):
            server["api_key"] = "${OPENAI_API_KEY}"  # The client expands it, so no file holds it.
        return config

    def _run(self, planned: PlannedPoint, path: Path, passes: int) -> None:
        file, log = path / "given.yaml", path / "client.log"
        write_lines([yaml.safe_dump(self._settings(planned, path, passes), sort_keys=False)], file)
        mode = "both" if planned.has_accuracy else "perf"
        argv = [*self.command, "benchmark", "from-config", "--config", str(file), "--mode", mode]
        size = "one pass" if passes == 1 else f"{passes:,} passes"
        say(f"Concurrency {planned.concurrency:,}: {size}. The client's output goes to {log}")
        try:
            with log.open("wb") as output:
                client = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
                )
        except OSError as error:
            raise Error(f"cannot start --client: {error}.") from error
        try:
            status = client.wait()
        except KeyboardInterrupt:
            client.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                client.wait(_STOP_S)
            raise
        finally:
            with suppress(ProcessLookupError):  # Its workers can outlive it.
                os.killpg(client.pid, signal.SIGKILL)
        if status or not is_client_run(path):
            raise Error(f"the client ended with status {status} and no whole result. See {log}.")

    def _count_tokens(self, path: Path) -> None:
        def count(text: str) -> int:
            return len(self.tokenizer.encode(text, add_special_tokens=False))

        events = read_events(path)
        counts = {each.uuid: [count(first + rest), count(rest)] for each, first, rest in events}
        write_lines([json.dumps(counts)], path / TOKEN_COUNTS)


def literal(text: str) -> str:
    """Keep the client from reading a `$` in its YAML as a variable."""
    return text.replace("$", "$$")
