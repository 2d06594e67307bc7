"""Start a backend and find its tokenizer, once for any number of runs."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from backends import Backend, BackendInfo
from dataset import (
    DatasetError,
    LengthBudget,
    Prepared,
    Tokenizer,
    length_statistics,
    load_tokenizer,
)
from dataset.tokenize.budget import CONTEXT_FLAG
from dataset.tokenize.tokenizer import tokenizer_commit
from harness.config.data import Data, name_or_folder
from harness.config.plan import RunPlan
from harness.execution.launch import LaunchedServer, launch
from harness.load.client import Client, Guard
from harness.load.loadgen_settings import MIN_REPLY_TOKENS
from harness.load.reply import ReplyTokenizer
from harness.load.workload import Workload
from harness.results.system import release_free_memory
from harness.tasks import cancel_all, guarded, in_thread
from loadgen_harness.console import say, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.folder import SERVER_LOG

UNCOUNTED_MEDIA = "The server counts prompts with images or audio, so their length is not checked"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_Named = tuple[str, "Tokenizer"] | None


@dataclass(slots=True)
class Session:
    backend: Backend
    info: BackendInfo
    client: Client
    model: str
    tokenizer_name: str | None
    tokenizer: "Tokenizer | None"
    _prepared: list[tuple[Data, Prepared]] = field(default_factory=list)

    def adopt(self, plan: RunPlan) -> RunPlan:
        """Put the model and the tokenizer that the backend turned out to have into a plan."""
        data = replace(plan.data, tokenizer=self.tokenizer_name)
        return replace(plan, model=self.model, data=data)

    async def workload(self, plan: RunPlan, min_reply_tokens: int = MIN_REPLY_TOKENS) -> Workload:
        """Tokenize the plan's data within the length budget. The same data is tokenized once."""
        data, info = plan.data, self.info
        if plan.load.is_short_audit and self.tokenizer is None:
            raise SetupError(
                f"{plan.spec.compliance} verifies token ids, so it needs the tokenizer of "
                f"{info.model}. Give --tokenizer."
            )
        prepared = next((made for source, made in self._prepared if source == data), None)

        def build() -> Workload:
            made = prepared or data.build(self.tokenizer, self.budget(data))
            return Workload(
                made,
                self.tokenizer,
                info,
                sampling=plan.sampling,
                max_new_tokens=data.max_new_tokens,
                min_reply_tokens=min_reply_tokens,
                seed=plan.spec.seed,
                ignore_eos=plan.spec.ignore_eos,
            )

        workload = await guarded(in_thread(build), self.client.watch())
        if prepared is None:
            self._prepared.append((data, workload.prepared))
            self._describe(workload)
        return workload

    def budget(self, data: Data) -> LengthBudget:
        info = self.info
        return data.budget(
            info.context_length, info.reserved_slots, info.context_flag, info.min_free_slots
        )

    def _describe(self, workload: Workload) -> None:
        if workload.has_media:
            say(UNCOUNTED_MEDIA)
            return
        if has_ids := bool(workload.samples[0].input_ids):
            say(str(length_statistics(workload.samples)))
        if workload.prompt_form != "messages" and any(each.tools for each in workload.samples):
            warn(
                "only a server's chat API parses tool calls, so these stay text, which a scorer "
                "may not read. To score them, give the --url of a server such as `serve`"
            )
        self.warn_of_unchecked_lengths(has_ids, workload.prepared.context_needed)

    def warn_of_unchecked_lengths(self, has_ids: bool, needed: int | None = None) -> None:
        if not has_ids:
            warn(
                f"no tokenizer is known for {self.info.model}, so the server counts the tokens and "
                "the length budget is not checked. --tokenizer names one"
            )
        elif self.info.context_length is None:
            needs = f", and this run needs {needed}" if needed else ""
            warn(
                f"the backend does not tell its context length{needs}. "
                "Give --context-length to have it checked"
            )


@asynccontextmanager
async def open_session(
    plan: RunPlan, backend: Backend, folder: Path, launched: LaunchedServer | None = None
) -> AsyncIterator[Session]:
    """Start the backend, and close it at the end. A launched server's log goes to `folder`.

    `launched` is the plan's server, if the caller has launched it.
    """
    serving = plan.serving
    async with AsyncExitStack() as stack:
        guards: list[Guard] = [launched.watch] if launched else []
        if plan.spec.launch and not launched:
            server = launch(plan.spec.launch, serving.urls, folder / SERVER_LOG)
            guards.append((await stack.enter_async_context(server)).watch)
        stack.push_async_callback(backend.close)
        start = _start_server if serving.urls else _start_engine
        info, named = await start(plan, backend, guards)
        release_free_memory()
        info = _within(info, plan.spec.context_length)
        for text in info.warnings:
            warn(text)
        name, tokenizer = named or (None, None)
        if name and (commit := tokenizer_commit(name, _revision(plan, name))):
            info = replace(info, settings={**info.settings, "tokenizer_revision": commit})
        guards.append(backend.watch)
        client = Client(backend, ReplyTokenizer(tokenizer), plan.spec.stall_timeout, guards)
        expected = name_or_folder(plan.benchmark.model)
        model = model_name(info, expected) if serving.urls else plan.model
        yield Session(backend, info, client, model, name, tokenizer)


def _revision(plan: RunPlan, tokenizer: str) -> str | None:
    """Return --revision if it applies: to the local engine's model, and its own tokenizer."""
    is_own = plan.serving.backend == "local" and tokenizer == plan.model
    return plan.spec.revision if is_own else None


def _within(info: BackendInfo, context_length: int | None) -> BackendInfo:
    if context_length and (info.context_length is None or context_length < info.context_length):
        return replace(info, context_length=context_length, context_flag=CONTEXT_FLAG)
    return info


async def _start_engine(
    plan: RunPlan, backend: Backend, guards: Sequence[Guard]
) -> tuple[BackendInfo, _Named]:
    kind = plan.serving.backend
    say(f"Loading {plan.model}" if kind == "local" else f"Starting {kind}")
    name = plan.data.tokenizer or plan.model
    # With a bad --model both fail, and the backend's account is the one that helps.
    return await _start_with(plan, name, backend, guards, backend_first=name == plan.model)


async def _start_server(
    plan: RunPlan, backend: Backend, guards: Sequence[Guard]
) -> tuple[BackendInfo, _Named]:
    if given := plan.serving.tokenizer:
        info, named = await _start_with(
            plan, name_or_folder(given), backend, guards, backend_first=False
        )
    else:
        info = await guarded(backend.start(), *(guard() for guard in guards))
        expected = name_or_folder(plan.benchmark.model)
        named = await in_thread(lambda: find_tokenizer(info, expected))
    count = len(plan.serving.urls)
    say(f"Found {info.model} on {info.name}{f', at {count} endpoints' if count > 1 else ''}")
    return info, named


async def _start_with(
    plan: RunPlan, tokenizer: str, backend: Backend, guards: Sequence[Guard], *, backend_first: bool
) -> tuple[BackendInfo, _Named]:
    starting = asyncio.create_task(guarded(backend.start(), *(guard() for guard in guards)))
    revision = _revision(plan, tokenizer)
    loading = asyncio.create_task(in_thread(lambda: load_tokenizer(tokenizer, revision)))
    try:
        if not backend_first:
            await asyncio.gather(starting, loading)
        info = await starting
        return info, (tokenizer, await guarded(asyncio.wait_for(loading, None), backend.watch()))
    finally:
        await cancel_all(starting, loading)


def model_name(info: BackendInfo, expected: str) -> str:
    """Return `expected` if the server has it under its own name in any folder or format."""
    names = filter(None, (info.model, info.model_source))
    return expected if _stem(expected) in map(_stem, names) else info.model


def find_tokenizer(info: BackendInfo, expected: str) -> tuple[str, Tokenizer] | None:
    """Load the served model's tokenizer. Never guess: wrong ids would be noise, and no error."""
    for name in dict.fromkeys(_candidates(info, expected)):
        try:
            return name, load_tokenizer(name)
        except DatasetError:
            continue
    return None


def _candidates(info: BackendInfo, expected: str) -> Iterator[str]:
    if model_name(info, expected) == expected:
        yield expected
    for name in filter(None, (info.model_source, info.model)):
        is_hub_name = _HUB_NAME.fullmatch(name) and not name.endswith(".gguf")
        if is_hub_name or (name.startswith("/") and Path(name).is_dir()):
            yield name_or_folder(name)


def _stem(name: str) -> str:
    return PurePosixPath(name.lower()).name.removesuffix(".gguf").removesuffix(":latest")
