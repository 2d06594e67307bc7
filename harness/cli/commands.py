"""Execute a command. Each imports what it needs only when it runs."""

import argparse
import os
import resource
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.cli.parser import build_parser
from harness.config.backend import is_plug_in, make_backend, secrets_of
from loadgen_harness import processes
from loadgen_harness.config import make_spec
from loadgen_harness.console import say
from loadgen_harness.errors import Error, Exit, SaveError, SetupError
from loadgen_harness.flags import Spec
from loadgen_harness.imports import skip_torch
from loadgen_harness.secrets import hide, protect
from loadgen_harness.spec import (
    BenchSpec,
    ParetoSpec,
    PeakSpec,
    PrepareSpec,
    RunSpec,
    SessionSpec,
    SubmitSpec,
    SweepSpec,
    TrainSpec,
)

_FEWEST_FILES = 32


def execute(argv: Sequence[str] | None, *, own_process: bool = False) -> int:
    """Return the exit status. In its `own_process`, a command may keep torch from loading."""
    try:
        args: argparse.Namespace = build_parser().parse_args(argv)
        spec = make_spec(args.spec, vars(args), args.config) if "spec" in args else None
        _check_file_limit()
        if own_process and not _may_need_torch(spec):
            skip_torch()
        return int(_execute_spec(spec)[0] if spec else args.command(args))
    except (SaveError, OSError) as error:
        say(f"error: {error}")
        return Exit.NOT_VALID
    except Error as error:
        say(f"error: {error}")
        return Exit.COULD_NOT_START
    except KeyboardInterrupt:
        return Exit.INTERRUPTED


def answer_call(channel: int) -> int:
    """Execute the spec that `loadgen_harness.api` sends, and answer with a folder or an error."""
    caller = socket.socket(fileno=channel)
    caller.set_inheritable(False)

    def stop_with_caller() -> None:
        with suppress(OSError):
            caller.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    answer: Path | Error | None
    try:
        spec = processes.read(caller.makefile("rb"))
        threading.Thread(target=stop_with_caller, daemon=True).start()
        _check_file_limit()
        if not _may_need_torch(spec):
            skip_torch()
        status, folder = _execute_spec(spec)
        answer = folder and folder.absolute()
    except (Error, OSError) as error:
        status, answer = Exit.COULD_NOT_START, Error(hide(str(error)))
    except (KeyboardInterrupt, EOFError):
        return Exit.INTERRUPTED
    with suppress(OSError):
        caller.sendall(processes.encode(answer))
    return status


def _check_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < _FEWEST_FILES:
        raise SetupError(
            f"only {hard} files may be open, and this needs {_FEWEST_FILES}. Raise `ulimit -n`."
        )
    if 0 <= soft < _FEWEST_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_FEWEST_FILES, hard))


def _may_need_torch(spec: Spec | None) -> bool:
    return isinstance(spec, TrainSpec) or (
        isinstance(spec, SessionSpec) and is_plug_in(spec.backend)
    )


def _execute_spec(spec: Spec) -> tuple[Exit, Path | None]:
    """Return the exit status, and the folder of a run, a search or a sweep."""
    is_valid, folder = True, None
    protect(secrets_of(spec) if isinstance(spec, SessionSpec) else ())
    match spec:
        case RunSpec():
            from harness.execution.command import run

            is_valid, folder = run(spec, make_backend)
        case ParetoSpec(client=None):
            from harness.pareto.rehearsal import rehearse

            is_valid, folder = rehearse(spec, make_backend)
        case ParetoSpec():
            from harness.pareto.client import drive_client

            is_valid, folder = drive_client(spec, make_backend)
        case BenchSpec():
            from harness.execution.bench import bench

            is_valid, folder = bench(spec, make_backend)
        case SweepSpec() if spec.vary or spec.repeats:
            from harness.search.experiment import run_experiment

            is_valid, folder = run_experiment(spec, make_backend)
        case SweepSpec():
            from harness.search.sweep import sweep

            is_valid, folder = sweep(spec, make_backend)
        case PeakSpec():
            from harness.search.peak import find_peak

            is_valid, folder = find_peak(spec, make_backend)
        case SubmitSpec():
            from harness.submit.command import submit

            is_valid = submit(spec, make_backend)
        case PrepareSpec():
            from harness.cli.prepare import prepare

            prepare(spec)
        case TrainSpec():
            from harness.cli.train_head import train_head

            train_head(spec)
    return Exit.VALID if is_valid else Exit.NOT_VALID, folder
