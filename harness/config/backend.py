"""Work out which backend a spec asks for, and make it."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from backends import Backend, BackendOptions
from backends.http.dialects import dialect_names
from backends.registry import backend_names, built_in_names, is_file_name, make_plug_in
from loadgen_harness.benchmarks import SCENARIOS
from loadgen_harness.console import say
from loadgen_harness.errors import SetupError
from loadgen_harness.findings import Code
from loadgen_harness.flags import spelled
from loadgen_harness.result import MODES, Status
from loadgen_harness.secrets import (
    is_secret_name,
    secrets_in,
    secrets_of_command,
    secrets_of_request,
)
from loadgen_harness.spec import SessionSpec

if TYPE_CHECKING:
    from harness.config.plan import RunPlan

BackendMaker = Callable[["RunPlan"], Backend]

_CLIENT_FLAGS = ("ready_timeout", "workers")
_SERVER_FLAGS = ("url", "api", "header", "extra_body", "launch", *_CLIENT_FLAGS)
_LAUNCH_TIMEOUT_S = 3600.0
_LONGEST_HOLD_S = 0.5


@dataclass(frozen=True, slots=True)
class Serving:
    """What serves a run, as far as the flags say."""

    backend: str | None
    """None is for the server to tell."""
    urls: tuple[str, ...]
    tokenizer: str | None
    """One that the user named."""


def is_plug_in(backend: str | None) -> bool:
    return backend is not None and backend not in built_in_names()


def resolve_serving(spec: SessionSpec) -> Serving:
    if spec.backend and is_plug_in(spec.backend):
        _check_plug_in(spec.backend)
    urls = spec.url
    if not urls and spec.launch:
        urls = (_launched_url(spec.launch),)
    if not urls and spec.backend == "openai" and (base := os.environ.get("OPENAI_BASE_URL")):
        urls = (base,)
    if not urls and spec.backend in dialect_names():
        raise SetupError(f"--backend {spec.backend} needs --url, or --launch")
    backend = spec.backend or (None if urls else "local")
    if backend == "local" and (given := _given(spec, _SERVER_FLAGS)):
        raise SetupError(f"{given[0]} is for a server: give --url, and not --backend local")
    return Serving(backend, urls, spec.tokenizer or (spec.model if spec.api_model_name else None))


def secrets_of(spec: SessionSpec) -> Iterator[str]:
    """Yield all that the user gave which may be a key."""
    headers = dict(header.split("=", 1) for header in spec.header)
    yield from secrets_in({**(spec.extra_body or {}), "": spec.chat_template_kwargs})
    yield from secrets_of_command(spec.launch) if spec.launch else ()
    yield from (os.environ.get(name, "").strip() for name in ("OPENAI_API_KEY", "HF_TOKEN"))
    yield from secrets_of_request("", {k: v for k, v in headers.items() if is_secret_name(k)})
    # Another header may only repeat the model's name, say, or a word that our files need.
    public = (spec.model, spec.api_model_name, spec.benchmark, spec.dataset, spec.output_dir)
    words = {*map(str, public), *SCENARIOS, *MODES, *get_args(Status), *get_args(Code)}
    for url in (*spec.url, os.environ.get("OPENAI_BASE_URL", "")):
        yield from set(secrets_of_request(url, headers)) - words


def flags_without_effect(spec: SessionSpec, serving: Serving) -> Iterator[str]:
    if serving.backend != "local":
        used = ["context_length", *([] if is_plug_in(serving.backend) else ["speculative_steps"])]
        for flag in (spelled(key) for key in spec.engine_options() if key not in used):
            yield f"{flag} has no effect: it is for the local engine, and a server has its own"
    if is_plug_in(serving.backend):
        for flag in _given(spec, _CLIENT_FLAGS):
            yield f"{flag} has no effect: it is for our HTTP client, which a plug-in replaces"


def make_backend(plan: "RunPlan") -> Backend:
    spec, serving = plan.spec, plan.serving
    if serving.backend == "local":
        from backends.local import LocalBackend

        cache = {"prefix_cache": True} if plan.prefix_cache else {}
        return LocalBackend(plan.model, **spec.engine_options() | cache)
    options = BackendOptions(
        model=spec.api_model_name or spec.model or (None if serving.urls else plan.model),
        urls=serving.urls,
        api=spec.api,
        headers=dict(header.split("=", 1) for header in spec.header),
        extra_body=spec.extra_body or {},
        chat_template_kwargs=spec.chat_template_kwargs or {},
        prefix_cache=plan.prefix_cache,
    )
    if serving.backend and is_plug_in(serving.backend):
        return make_plug_in(serving.backend, options)
    from backends.http.server import ServerBackend

    is_patient = spec.launch and spec.ready_timeout is None
    return ServerBackend(
        options,
        dialect=serving.backend,
        workers=spec.workers,
        ready_timeout_s=_LAUNCH_TIMEOUT_S if is_patient else spec.ready_timeout,
        declared_steps=spec.speculative_steps,
        hold_s=min(_LONGEST_HOLD_S, spec.stall_timeout / 4),
        say=say,
    )


def _check_plug_in(name: str) -> None:
    if is_file_name(name):
        if not Path(name).is_file():
            raise SetupError(f"--backend: there is no file {name!r}")
    elif name not in (names := backend_names()):
        raise SetupError(f"--backend: invalid choice {name!r}; there are {', '.join(names)}")


def _launched_url(command: str) -> str:
    if not (port := re.search(r"""--port[= ]+["']?(\d+)""", command)):
        raise SetupError("--launch needs --url, or a --port in its command, to find the server")
    found = re.search(r"""--host[= ]+["']?([^\s"';]+)""", command)
    host = found[1] if found else "0.0.0.0"
    if not re.fullmatch(r"[\w.:-]+", host):
        raise SetupError("--launch needs --url, since only the shell knows its command's --host")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port[1]}"


def _given(spec: SessionSpec, keys: tuple[str, ...]) -> list[str]:
    return [spelled(key) for key in keys if getattr(spec, key) not in (None, ())]
