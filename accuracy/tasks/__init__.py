"""The scorers, by task. Each module here lists its own in `SCORERS`, and is found unaided."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from accuracy.scorer import Scorer


@cache
def scorers() -> Mapping[str, Scorer]:
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    modules.append("accuracy.code.scorers")
    return {scorer.task: scorer for name in modules for scorer in import_module(name).SCORERS}
