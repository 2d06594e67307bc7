"""The Python API: `run`, `bench`, `sweep` and `load`. Its modules hold what all our packages share.

Every process of ours imports this package first, so the API is loaded only when it is used.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loadgen_harness.api import (
        ExperimentResult,
        PeakResult,
        Result,
        SweepResult,
        bench,
        load,
        run,
        sweep,
    )
    from loadgen_harness.errors import Error
    from loadgen_harness.findings import Finding
    from loadgen_harness.result import LatencyStats

__all__ = [
    "Error",
    "ExperimentResult",
    "Finding",
    "LatencyStats",
    "PeakResult",
    "Result",
    "SweepResult",
    "bench",
    "load",
    "run",
    "sweep",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("loadgen_harness.api"), name)


def __dir__() -> list[str]:
    return __all__
