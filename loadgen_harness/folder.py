"""The run folder: the names of its files, and how to claim, find and read one."""

import fcntl
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from loadgen_harness.benchmarks import COMPLIANCE_TESTS
from loadgen_harness.client_events import is_client_run
from loadgen_harness.curve import Curve
from loadgen_harness.errors import SetupError
from loadgen_harness.experiment import Experiment
from loadgen_harness.mlperf_files import (
    ACCURACY_TXT,
    AUDIT_CONFIG,
    DETAIL_LOG,
    LOADGEN_LOGS,
    USER_CONF,
)
from loadgen_harness.result import MODES, Mode, RequestRecord, RunResult, StoredChunks, StoredReply
from loadgen_harness.series import Peak, SeriesRecord, Sweep
from loadgen_harness.stored import read_json, read_lines

R = TypeVar("R", bound=SeriesRecord)

RESULT = "result.json"
REQUESTS = "requests.jsonl"
RESPONSES = "responses.jsonl"
SAMPLES = "samples.jsonl"
SCORES = "scores.json"
SAMPLE_SCORES = "scores.jsonl"
CONFIG = "config.toml"
REPORT = "report.html"
RESUME = "resume.json"
SUBMIT = "submit.json"
SERVER_LOG = "server.log"
LOCK = ".lock"
REPLIES = "replies.json"

_NEVER_OVERWRITTEN = (
    *(RESULT, REQUESTS, SAMPLES, USER_CONF, ACCURACY_TXT, SCORES, SAMPLE_SCORES, LOADGEN_LOGS),
    *(AUDIT_CONFIG, *COMPLIANCE_TESTS, RESPONSES),
    *(Peak.FILE, Sweep.FILE, Experiment.FILE, Curve.FILE),
)
_PARTS = ("performance", "performance/run_1", "accuracy")
"""The runs within the folder of `--mode both`, or of a submission's result."""


def read_result(folder: Path) -> RunResult:
    return read_json(folder / RESULT, RunResult)


def read_requests(folder: Path) -> list[RequestRecord]:
    records = read_lines(folder / REQUESTS, RequestRecord)
    if not (folder / RESULT).is_file() or not (window := read_result(folder).window):
        return list(records)
    return [r if window.holds(r.scheduled_s) else replace(r, measured=False) for r in records]


def read_chunks(folder: Path) -> Iterator[StoredChunks]:
    """Read the chunks of each request, in the order of `read_requests`."""
    return read_lines(folder / REQUESTS, StoredChunks)


def read_replies(folder: Path) -> Iterator[StoredReply]:
    """Read the replies of an accuracy run's requests that did not fail."""
    return read_lines(folder / REQUESTS, StoredReply, where=lambda row: row.get("error") is None)


def read_series(folder: Path) -> Peak | Sweep:
    if is_experiment(folder):
        raise SetupError(f"{folder}: holds an experiment, not one sweep. {name_a_run(folder)}")
    if (folder / Peak.FILE).is_file():
        return _read_record(folder, Peak)
    return _read_record(folder, Sweep)


def read_experiment(folder: Path) -> Experiment:
    return _read_record(folder, Experiment)


def _read_record(folder: Path, kind: type[R]) -> R:
    if not (folder / kind.FILE).stat().st_size:
        raise SetupError(f"{folder}: nothing has been measured yet. --resume continues it.")
    return read_json(folder / kind.FILE, kind)


def is_run(folder: Path) -> bool:
    """Whether one of our runs wrote the folder, even if it was killed."""
    return (folder / RESULT).is_file() or (folder / REQUESTS).is_file()


def is_series(folder: Path) -> bool:
    """Whether `find-peak` or `sweep` wrote the folder. Its runs are the folders within."""
    return any((folder / kind.FILE).is_file() for kind in (Peak, Sweep, Experiment))


def is_experiment(folder: Path) -> bool:
    """Whether a sweep with --vary or --repeats wrote the folder. It holds plain sweeps."""
    return (folder / Experiment.FILE).is_file()


def repeat_folder(variant: Path, repeat: int) -> Path:
    return variant / f"repeat-{repeat}"


def find_repeats(variant: Path) -> dict[int, Path]:
    """Find the sweeps of one combination of an experiment, by the number of the repeat."""
    files = (file for file in variant.glob(f"repeat-*/{Sweep.FILE}") if file.stat().st_size)
    found = {file.parent.name.removeprefix("repeat-"): file.parent for file in files}
    return dict(sorted((int(key), path) for key, path in found.items() if key.isdecimal()))


def is_curve(folder: Path) -> bool:
    """Whether `pareto` wrote the folder. Its runs are the folders within."""
    return (folder / Curve.FILE).is_file()


def find_runs(path: Path, *, recursive: bool = False) -> list[Path]:
    """Find the runs that a user means by `path`: the folder itself, or its parts.

    A series, or a folder of LoadGen's logs, counts as a run. `recursive` finds every folder at or
    below `path` that has a result.json instead.
    """
    try:
        if path.is_file() and path.name in (RESULT, REQUESTS, DETAIL_LOG):
            path = path.parent
        if not path.is_dir():
            raise SetupError(f"{path}: is not a folder. Name the folder of a run.")
        if recursive:
            found = sorted(file.parent for file in path.rglob(RESULT))
        else:
            found = _runs_among([path]) or _runs_among([path / part for part in _PARTS])
    except OSError as error:
        raise SetupError(f"{path}: cannot be read: {error.strerror}.") from error
    if not found:
        lacks = " in it or below it" if recursive else f" and no {DETAIL_LOG}"
        raise SetupError(f"{path}: holds no {RESULT}{lacks}. {name_a_run(path)}")
    return found


def _runs_among(folders: Sequence[Path]) -> list[Path]:
    kinds = (is_series, is_curve, is_run, is_client_run, lambda f: (f / DETAIL_LOG).is_file())
    return [folder for folder in folders if any(is_kind(folder) for is_kind in kinds)]


def name_a_run(folder: Path) -> str:
    """Advise the user to name a run's folder, with an example from within this one."""
    depths = ("*", "*/*", "*/repeat-*/*")
    patterns = (f"{depth}/{name}" for depth in depths for name in (DETAIL_LOG, RESULT))
    found = (path.parent for pattern in patterns for path in folder.glob(pattern))
    example = min(found, default=None)
    return f"Name the folder of a run{f', such as {example}' if example else ''}."


class OutputDir:
    """Claims a folder for each mode by creating an empty `marker`, so two runs cannot share one.

    The first mode's is claimed at once. With no `path`, a new folder is made under results/.
    """

    def __init__(
        self,
        path: Path | None,
        label: str,
        modes: Sequence[Mode],
        *,
        resuming: bool = False,
        marker: str = REQUESTS,
    ) -> None:
        self._marker = marker
        self._made: list[Path] = []
        if resuming and path:
            self.path, self.folders = path, {modes[0]: path}
            return
        try:
            self.path = self._make_fresh(label) if path is None else _check_unused(path)
            self.folders = {m: self.path / m if len(modes) > 1 else self.path for m in modes}
            self.claim(modes[0])
        except OSError as error:
            raise SetupError(
                f"cannot write to {error.filename}: {error.strerror}. Choose another --output-dir."
            ) from error

    def claim(self, mode: Mode) -> None:
        folder = self.folders[mode]
        self._made += [path for path in reversed((folder, *folder.parents)) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / self._marker).touch(exist_ok=False)
        self._made.append(folder / self._marker)

    def release(self) -> None:
        """Undo the claim of a run that could not start, so that the same command can run again."""
        for path in reversed(self._made):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()

    def _make_fresh(self, label: str) -> Path:
        stem = re.sub(r"[^\w.-]", "_", f"{label}-{time.strftime('%Y%m%d-%H%M%S')}").lower()
        results = Path("results")
        if not results.exists():
            self._made.append(results)
        results.mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = results / (stem if number == 1 else f"{stem}-{number}")
            with suppress(FileExistsError):
                path.mkdir()
                break
        self._made.append(path)
        return path


def _check_unused(path: Path) -> Path:
    for folder in (path, *(path / name for name in MODES)):
        if folder.exists() and not folder.is_dir():
            raise SetupError(f"{folder} is a file, not a folder. Choose another --output-dir.")
        for found in itertools.chain.from_iterable(map(folder.glob, _NEVER_OVERWRITTEN)):
            resumes = (folder / RESUME).exists() or is_series(folder)
            raise SetupError(
                f"{found} already exists, and a run never overwrites. "
                "Choose another --output-dir, or leave it out for a fresh one."
                + (" --resume continues an unfinished one." if resumes else "")
            )
    return path


@contextmanager
def locked(folder: Path, name: str = RESUME) -> Iterator[None]:
    """Lock a file in the folder, so that --resume cannot join a run that is still going."""
    with (folder / name).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"{folder} is in use by a run that is still going.") from None
        except OSError:
            pass  # A file system without locks.
        yield


def clear_outcome(folder: Path) -> None:
    """Delete the result, scores and logs of an unfinished run that is about to continue."""
    for pattern in (RESULT, REPORT, SCORES, SAMPLE_SCORES, LOADGEN_LOGS):
        for path in folder.glob(pattern):
            path.unlink()
