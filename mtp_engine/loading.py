"""Set-up: turn a model's name and the options into a runner that is ready to step."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from loadgen_harness.processes import usable_cpus
from mtp_engine import host
from mtp_engine.checkpoint import Tensors, commit_of, fetch_stop_tokens, locate
from mtp_engine.choice import choose_runner
from mtp_engine.heads import HeadCheckpoint, choose_head, unused_layers
from mtp_engine.model_config import RECIPES, Outline
from mtp_engine.runner import Capacity, Runner, Traits
from mtp_engine.speculation import DEFAULT_STEPS
from mtp_engine.tree import DEFAULT_NODES
from mtp_engine.types import EngineConfig, ModelError
from mtp_engine.work import Worker

_GIB = 2**30


class Loader(Protocol):
    """One runner's part in the set-up. It is made from config.json alone."""

    traits: Traits
    free_memory: int
    """The device's free bytes, before anything was loaded."""
    weight_bytes: int
    """The size of the weights: a lower bound before `load`, and exact after it."""

    def outline(self, folder: Path) -> Outline: ...

    def load(self, tensors: Tensors, head: HeadCheckpoint | None) -> int:
        """Return the bytes of one page of the cache."""

    def state_bytes(self, drafts: int) -> int:
        """Return the size of one sequence's recurrent state, which is 0 for most models."""

    def start(self, capacity: Capacity, config: EngineConfig) -> tuple[Runner, Worker]: ...


@dataclass(frozen=True, slots=True)
class Loaded:
    runner: Runner
    worker: Worker
    model: Outline
    head: HeadCheckpoint | None
    gpu: str | None
    config: EngineConfig
    """The options with defaults filled in. `speculative_steps` stays None if it adapts."""
    warnings: list[str]
    faster: str | None


def load(name: str, options: EngineConfig) -> Loaded:
    threads = options.threads or host.usable_cores()
    if threads > usable_cpus():
        raise ValueError(
            f"{threads} threads were asked for, but this process may use "
            f"{usable_cpus()} CPUs. Lower --threads."
        )
    folder = locate(name, options.revision, config_only=True)
    loader, commit = _loader(folder, options, threads), commit_of(name, folder)
    _spare_memory(name, loader, at_least=0)  # before the weights are even downloaded
    folder, traits = locate(name, commit), loader.traits
    warnings = fetch_stop_tokens(name, folder)
    model, tensors = loader.outline(folder), Tensors.open(folder)
    head = choose_head(options, model, tensors, on_cpu=traits.device == "cpu")
    warnings += unused_layers(options, model, tensors, head)
    page_bytes = loader.load(tensors, head)

    look_up = options.prompt_lookup
    if look_up is None:
        look_up = head is not None and head.self_trained
    steps = options.speculative_steps if head or look_up else 0
    nodes = _tree_nodes(options, loader, warnings) if steps != 0 else 0
    drafts = nodes or (DEFAULT_STEPS if steps is None else steps)
    state_bytes = loader.state_bytes(drafts)
    spare = _spare_memory(name, loader, at_least=2 * (page_bytes + state_bytes))
    budget = int(spare * traits.cache_share)
    options = replace(options, prefill_chunk=options.prefill_chunk or traits.prefill_chunk)
    if state_bytes:
        options = _fit_recurrent_state(options, max(budget // 2 // state_bytes, 1), warnings)
    pages = (budget - options.max_batch_size * state_bytes) // page_bytes
    capacity = _capacity(options, model, traits.page_size, pages, drafts)
    delayed = options.delayed_sampling
    config = replace(
        options,
        revision=commit,
        runner=traits.runner,
        device=traits.device,
        dtype=traits.dtype,
        context_length=capacity.context_length,
        cache_tokens=capacity.pages * capacity.page_size,
        threads=threads,
        speculative_steps=steps,
        draft_tree=nodes,
        draft_head=_name_of(head, options, name, folder) if head else None,
        draft_layers=(head.eagle3.taps or None) if head and head.eagle3 else None,
        draft_vocab_size=head.tokens if head and head.is_reduced else None,
        prompt_lookup=look_up and steps != 0,
        delayed_sampling=traits.delayed_sampling if delayed is None else delayed,
    )
    runner, worker = loader.start(capacity, config)
    return Loaded(runner, worker, model, head, traits.gpu, config, warnings, traits.faster)


def _tree_nodes(options: EngineConfig, loader: Loader, warnings: list[str]) -> int:
    """Return the most drafts in a tree, or 0 for a chain."""
    if loader.state_bytes(0):
        if options.draft_tree:
            warnings.append(
                "--draft-tree is off and the drafts form a chain, since this model's recurrent "
                "layers would need a state for each branch"
            )
        return 0
    if options.draft_tree is not None:
        return options.draft_tree
    return DEFAULT_NODES if loader.traits.runner == "cpu" and not options.speculative_steps else 0


def _fit_recurrent_state(options: EngineConfig, most: int, warnings: list[str]) -> EngineConfig:
    """Limit the batch to `most` requests, and turn the prefix cache off. Warn of each change."""
    if options.prefix_cache:
        warnings.append(
            "the prefix cache is off, since it cannot hold this model's recurrent state"
        )
    if options.max_batch_size > most:
        warnings.append(
            f"--max-batch-size is lowered from {options.max_batch_size} to {most}, since memory "
            "holds the recurrent state of no more requests"
        )
    return replace(options, max_batch_size=min(options.max_batch_size, most), prefix_cache=False)


def _loader(folder: Path, options: EngineConfig, threads: int) -> Loader:
    """Import only the chosen runner, since each takes seconds to import."""
    if choose_runner(folder, options) == "torch":
        if options.draft_tree:
            raise ValueError(
                "--draft-tree needs the cpu runner, and the torch runner was chosen, which drafts "
                "only chains. Leave the flag out, or use --runner cpu if the model runs there."
            )
        from mtp_engine.torch.loader import TorchLoader

        return TorchLoader(folder, options, threads)
    from mtp_engine.cpu.runner import CpuLoader

    return CpuLoader(folder, options, threads)


def _spare_memory(name: str, loader: Loader, at_least: int) -> int:
    spare = loader.free_memory - loader.weight_bytes
    if spare < at_least:
        elsewhere = "" if loader.traits.device == "cpu" else ", or --device cpu"
        raise ModelError(
            f"{name} takes {loader.weight_bytes / _GIB:,.1f} GiB or more, and "
            f"{loader.free_memory / _GIB:,.1f} GiB of memory is free on the {loader.traits.device} "
            f"device. Use a smaller model{elsewhere}. {RECIPES}"
        )
    return spare


def _name_of(head: HeadCheckpoint, options: EngineConfig, model: str, folder: Path) -> str:
    """Name the head as the rules and the user do: a folder in the hub's cache is only a hash."""
    is_own = head.tensors.folder == folder
    return options.draft_head or (model if is_own else str(head.tensors.folder))


def _capacity(
    options: EngineConfig, model: Outline, page_size: int, affordable_pages: int, drafts: int
) -> Capacity:
    context = options.context_length or model.max_positions
    if context > model.max_positions:
        raise ValueError(
            f"a context of {context} tokens was asked for, but the model has "
            f"{model.max_positions} positions. Lower --context-length."
        )
    if options.cache_tokens is None:
        pages = min(options.max_batch_size * -(-context // page_size), affordable_pages)
    else:
        pages = -(-options.cache_tokens // page_size)
    if options.context_length and context > pages * page_size:
        raise ValueError(
            f"a context of {context} tokens was asked for, but the KV cache holds "
            f"{pages * page_size}. Lower --context-length."
        )
    context = min(context, pages * page_size)
    seq_slots, drafts = min(options.max_batch_size, pages), min(drafts, context)
    outputs = seq_slots * (1 + drafts)
    assert options.prefill_chunk is not None
    return Capacity(
        context_length=context,
        pages=pages,
        page_size=page_size,
        rows=outputs + options.prefill_chunk,
        outputs=outputs,
        seq_slots=seq_slots,
        drafts=drafts,
    )
