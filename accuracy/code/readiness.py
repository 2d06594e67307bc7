"""Find out, before there is any answer to run, whether this machine could run it."""

from collections.abc import Iterable

from accuracy.code.languages import TOOLCHAINS, run_program
from accuracy.code.problem import PASSED
from accuracy.code.sandbox import Sandbox
from accuracy.errors import ScoringError


def check_toolchains(languages: Iterable[str], sandbox: Sandbox) -> None:
    """Run a correct program in each language, and name every one that fails."""
    if lacks := [lack for name in sorted(set(languages)) if (lack := _lack(name, sandbox))]:
        raise ScoringError("\n".join(lacks))


def _lack(language: str, sandbox: Sandbox) -> str | None:
    trial, remedy = "import numpy", "install loadgen-harness in a virtual environment"
    if toolchain := TOOLCHAINS.get(language):
        trial, remedy = toolchain.trial, toolchain.remedy
        if missing := toolchain.missing_commands():
            return f"{language} answers cannot be run without {' and '.join(missing)}: {remedy}"
    if (reason := run_program(sandbox, language, trial, seconds=20)) != PASSED:
        return f"{language} answers cannot be run, as a correct program fails ({reason}): {remedy}"
    return None
