"""Backends by name: ours, and those that other packages add through an entry point."""

from importlib import metadata

from backends.base import Backend, BackendError, BackendOptions
from backends.http.dialects import DIALECTS

GROUP = "loadgen_harness.backends"
BUILT_IN = ("local", *DIALECTS)


def backend_names() -> list[str]:
    return [*BUILT_IN, *sorted(metadata.entry_points(group=GROUP).names - set(BUILT_IN))]


def make_plug_in(name: str, options: BackendOptions) -> Backend:
    entry = metadata.entry_points(group=GROUP)[name]
    try:
        backend: Backend = entry.load()(options)
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(
            f"cannot make the backend `{name}` from {entry.value}: {type(error).__name__}: {error}"
        ) from error
    return backend
