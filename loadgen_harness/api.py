"""Run benchmarks from Python, and load their results.

A run has a process of its own. So it needs neither the caller's event loop nor its main thread,
and changes none of its signal handlers, modules or environment.
"""

import inspect
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from msgspec import structs

from loadgen_harness import processes
from loadgen_harness.config import make_spec
from loadgen_harness.errors import Error, SetupError
from loadgen_harness.experiment import Experiment
from loadgen_harness.findings import Finding
from loadgen_harness.flags import Spec, convert_keys
from loadgen_harness.folder import (
    RESULT,
    find_runs,
    is_experiment,
    is_series,
    read_experiment,
    read_replies,
    read_requests,
    read_result,
    read_series,
)
from loadgen_harness.imports import ROOT
from loadgen_harness.result import (
    REQUEST_METRICS,
    STATISTICS,
    LatencyStats,
    RequestRecord,
    RunResult,
    Status,
)
from loadgen_harness.series import Peak, Point, Sweep
from loadgen_harness.spec import BenchSpec, RunSpec, SweepSpec

if TYPE_CHECKING:
    from pandas import DataFrame

F = TypeVar("F", bound=Callable[..., object])
_File = str | os.PathLike[str]
# PYTHONPATH would do the same, but a server that the run launches would inherit it.
_CHILD = """
import sys
sys.path.insert(0, sys.argv[1])
from loadgen_harness.__main__ import main
del sys.path[0]
sys.exit(main(channel=int(sys.argv[2])))
"""


class Result(RunResult, frozen=True, kw_only=True):
    """A run's result.json, with its `requests` counts as `request_counts`.

    After `mode="both"` it is the performance run, with the other's `accuracy` and findings added
    and the worse of the two statuses.
    """

    folder: Path
    accuracy_run: "Result | None" = None

    @property
    def requests(self) -> "DataFrame":
        """Read one row for each request. A failed request has no `ttft_ms`, `tpot_ms` and so on."""
        import pandas as pd

        folder = find_runs(self.folder)[0]
        records = read_requests(folder)
        columns: dict[str, Any] = {
            each.name: [getattr(record, each.name) for record in records]
            for each in fields(RequestRecord)
        }
        if self.mode == "accuracy":
            replies = {reply.sample: reply for reply in read_replies(folder)}
            for name in ("text", "reasoning"):
                columns[name] = [getattr(replies.get(r.sample), name, None) for r in records]
        for name, values in columns.items():  # pandas refuses half a surrogate pair.
            columns[name] = [
                each.encode(errors="replace").decode() if isinstance(each, str) else each
                for each in values
            ]
        for name in REQUEST_METRICS:
            values = [getattr(record, name) if record.completed else None for record in records]
            columns[name] = pd.Series(values, dtype=float)
        return pd.DataFrame(columns)

    def __repr__(self) -> str:
        shown = ("status", "scenario", "mode", "tokens_per_s", "ttft_ms", "accuracy", "reasons")
        parts = (f"{name}={value!r}" for name in shown if (value := getattr(self, name)))
        return f"Result({', '.join(parts)}, folder={str(self.folder)!r})"


@dataclass(kw_only=True)
class SweepResult(Sweep):
    """A sweep.json. `load(result.folder / point.folder)` is the run of one of its `points`."""

    folder: Path

    @property
    def levels(self) -> "DataFrame":
        """Make one row for each level, with columns such as `tokens_per_s` and `ttft_ms_p99`."""
        import pandas as pd

        columns = {}
        for each in sorted(fields(Point), key=lambda each: each.name != "concurrency"):
            values = [getattr(point, each.name) for point in self.points]
            if LatencyStats not in get_args(each.type):
                columns[each.name] = values
                continue
            for rank in STATISTICS:
                columns[f"{each.name}_{rank}"] = [v and getattr(v, rank) for v in values]
        return pd.DataFrame(columns)


@dataclass(kw_only=True)
class PeakResult(Peak):
    """A peak.json. `load(result.folder / probe.folder)` is the run of one of its `probes`."""

    folder: Path


@dataclass(kw_only=True)
class ExperimentResult(Experiment):
    """An experiment.json. `load(result.folder / variant.name / "repeat-1")` is one sweep."""

    folder: Path

    @property
    def levels(self) -> "DataFrame":
        """Make one row for each variant and level, with its values and its means over repeats."""
        import pandas as pd

        return pd.DataFrame(
            {"variant": variant.name, **variant.values, "concurrency": level.concurrency}
            | {"repeats": len(level.runs), "tokens_per_step": level.tokens_per_step}
            | {name: figure.mean for name, figure in level.figures.items()}
            for variant in self.variants
            for level in variant.levels
        )

    @property
    def ratios(self) -> "DataFrame":
        """Make one row for each variant, level and metric, with its ratio to the baseline's."""
        import pandas as pd

        return pd.DataFrame(
            {"variant": variant.name, "concurrency": level.concurrency, "metric": name}
            | asdict(ratio)
            for variant in self.variants
            for level in variant.levels
            for name, ratio in level.ratios.items()
        )


def _with_flags_of(kind: type[Spec]) -> Callable[[F], F]:
    """List the flags in a function's signature, for `help` and a notebook's completion."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        flags = inspect.signature(kind).parameters.values()
        *own, _ = signature.parameters.values()
        listed = [*own, *(each.replace(annotation=each.empty) for each in flags)]
        vars(function)["__signature__"] = signature.replace(parameters=listed)
        return function

    return decorate


@_with_flags_of(RunSpec)
def run(*, config: _File | None = None, quiet: bool = False, **flags: Any) -> Result:
    """Do what `loadgen-harness run` does. The keywords are its flags, with underscores.

    A run that cannot start raises `Error`; one that is invalid or failed is a result. What the
    command would print goes to standard error, unless `quiet`.
    """
    return _load_runs(_call(RunSpec, flags, config, quiet))


@_with_flags_of(BenchSpec)
def bench(*, config: _File | None = None, quiet: bool = False, **flags: Any) -> Result:
    """Do what `loadgen-harness bench` does. The arguments and errors are those of `run`."""
    return _load_runs(_call(BenchSpec, flags, config, quiet))


@_with_flags_of(SweepSpec)
def sweep(
    *, config: _File | None = None, quiet: bool = False, **flags: Any
) -> SweepResult | ExperimentResult:
    """Do what `loadgen-harness sweep` does. The arguments and errors are those of `run`.

    With `repeats` or `vary`, such as `{"speculative_steps": [0, 3]}`, it is an experiment.
    """
    folder = _call(SweepSpec, flags, config, quiet)
    if is_experiment(folder):
        return ExperimentResult(**vars(read_experiment(folder)), folder=folder)
    return SweepResult(**vars(read_series(folder)), folder=folder)


def load(folder: _File) -> Result | SweepResult | PeakResult | ExperimentResult:
    """Read the folder of a run, a sweep, an experiment or a peak search, of any release."""
    path = _path(folder).absolute()
    path = path if os.path.isdir(path) else find_runs(path)[0]  # noqa: PTH112  # It never raises.
    if not is_series(path):
        return _load_runs(path)
    if is_experiment(path):
        return ExperimentResult(**vars(read_experiment(path)), folder=path)
    record = read_series(path)
    return (PeakResult if isinstance(record, Peak) else SweepResult)(**vars(record), folder=path)


def _path(file: _File) -> Path:
    return Path(os.path.expanduser(file))  # noqa: PTH111  # Path's own may raise.


def _load_runs(folder: Path) -> Result:
    first, *others = map(_load_run, find_runs(folder))
    if not others:
        return structs.replace(first, folder=folder)
    last = others[-1]

    def joined(name: str) -> list[Finding]:
        return list(dict.fromkeys(getattr(first, name) + getattr(last, name)))

    return structs.replace(
        first,
        folder=folder,
        status=max(first.status, last.status, key=get_args(Status).index),
        accuracy=last.accuracy,
        accuracy_run=last,
        **{name: joined(name) for name in ("reasons", "deviations", "warnings")},
    )


def _load_run(folder: Path) -> Result:
    if not (folder / RESULT).is_file():
        raise SetupError(
            f"{folder}: holds no {RESULT}: the run was killed, is still going, or is another "
            "harness's. `loadgen-harness report` shows what there is."
        )
    return Result(**structs.asdict(read_result(folder)), folder=folder)


def _call(kind: type[Spec], flags: dict[str, Any], config: _File | None, quiet: bool) -> Path:
    """Run a spec in a child process, and return its folder."""
    spec = make_spec(
        kind, convert_keys(kind, flags, f"{kind.COMMAND}()"), _path(config) if config else None
    )
    last_lines: deque[str] = deque(maxlen=20)
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, ROOT, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the run through us.
        )

    def relay() -> None:
        for line in child.stdout or ():
            last_lines.append(line)
            if not quiet:
                print(line, end="", file=sys.stderr)

    with child, ours, ours.makefile("rb") as answers:
        try:
            with suppress(ConnectionError):
                ours.sendall(processes.encode(spec))
            relay()
        except BaseException:
            ours.shutdown(socket.SHUT_WR)  # The run stops, and saves what it has.
            relay()
            raise
        try:
            answer: Path | Error = processes.read(answers)
        except (EOFError, ConnectionError):
            said = "".join(last_lines)
            answer = Error(f"the run's process ended with status {child.wait()}.\n{said}".strip())
    if isinstance(answer, Error):
        raise answer
    return answer
