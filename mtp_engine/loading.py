"""Set-up: turn a model's name and the options into a runner that is ready to step."""

from dataclasses import dataclass, replace

from mtp_engine import host
from mtp_engine.checkpoint import Tensors, locate
from mtp_engine.heads import HeadCheckpoint, choose_head
from mtp_engine.model_config import ModelConfig, read_model_config
from mtp_engine.runner import Capacity, Runner
from mtp_engine.speculation import DEFAULT_STEPS
from mtp_engine.types import EngineConfig, ModelError

_GIB = 2**30


@dataclass(frozen=True, slots=True)
class Loaded:
    runner: Runner
    model: ModelConfig
    head: HeadCheckpoint | None
    config: EngineConfig
    """With the engine's choices filled in. `speculative_steps` stays None if it adapts."""


def load(name: str, options: EngineConfig) -> Loaded:
    threads = options.threads or host.usable_cores()
    if threads > host.usable_cpus():
        raise ValueError(
            f"{threads} threads were asked for, but this process may use "
            f"{host.usable_cpus()} CPUs. Lower --threads."
        )
    folder = locate(name)
    model, tensors = read_model_config(folder), Tensors.open(folder)
    head = choose_head(options, model, tensors)

    from mtp_engine.cpu.runner import CpuRunner  # Numba is slow to import, so fail before it

    page_bytes = CpuRunner.page_bytes(model, model.layers)
    page_bytes += CpuRunner.page_bytes(head.config, 1) if head else 0
    spare = host.free_memory() - tensors.file_bytes()
    if spare < 2 * page_bytes:
        raise ModelError(
            f"{name} takes {tensors.file_bytes() / _GIB:.1f} GiB, and "
            f"{host.free_memory() / _GIB:.1f} GiB of memory is free. Use a smaller model."
        )
    look_up = options.prompt_lookup
    if look_up is None:
        look_up = head is not None and head.self_trained
    steps = options.speculative_steps if head or look_up else 0
    capacity = _capacity(
        options,
        model,
        page_size=CpuRunner.page_size,
        affordable_pages=spare // 2 // page_bytes,
        drafts=DEFAULT_STEPS if steps is None else steps,
    )
    delayed = options.delayed_sampling
    config = replace(
        options,
        context_length=capacity.context_length,
        cache_tokens=capacity.pages * capacity.page_size,
        threads=threads,
        speculative_steps=steps,
        draft_head=str(head.tensors.folder) if head else None,
        prompt_lookup=look_up and steps != 0,
        delayed_sampling=CpuRunner.delayed_sampling if delayed is None else delayed,
    )
    return Loaded(CpuRunner(model, tensors, head, capacity, threads), model, head, config)


def _capacity(
    options: EngineConfig, model: ModelConfig, page_size: int, affordable_pages: int, drafts: int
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
    outputs = min(options.max_batch_size, pages) * (1 + min(drafts, context))
    return Capacity(
        context_length=context,
        pages=pages,
        page_size=page_size,
        rows=outputs + options.prefill_chunk,
        outputs=outputs,
    )
