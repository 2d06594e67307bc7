"""The target model on the CPU, and its set-up."""

from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from mtp_engine import host, speculation, tree, worker
from mtp_engine.checkpoint import Tensors
from mtp_engine.costs import measure_costs
from mtp_engine.cpu.buffers import activations
from mtp_engine.cpu.calibration import calibrate
from mtp_engine.cpu.delta import state_sizes
from mtp_engine.cpu.head import CpuHead
from mtp_engine.cpu.kernels.attention import PAGE_SIZE
from mtp_engine.cpu.kernels.dot import best_dot
from mtp_engine.cpu.kernels.memory import FLOAT
from mtp_engine.cpu.kernels.simd import FEATURES
from mtp_engine.cpu.kernels.tile import BF16_PAIRS, DOTS, INT8, TILE_ROWS, W8A8
from mtp_engine.cpu.layer import CpuBatch, Energies, Layer, Workspace, page_bytes, scratch_floats
from mtp_engine.cpu.program import Program, Team
from mtp_engine.cpu.rounded import RoundedFile
from mtp_engine.cpu.weights import Packer, int8_bytes, pack
from mtp_engine.heads import HeadCheckpoint
from mtp_engine.model_config import (
    ModelConfig,
    Outline,
    read_model_config,
    read_norm,
    read_tables,
    text_tensors,
)
from mtp_engine.runner import MOST_RESIDENT_BYTES, Capacity, ForwardOutput, PassCosts, Span, Traits
from mtp_engine.types import EngineConfig, Floats
from mtp_engine.work import Launched, Work, Worker

_STORAGE = {"bfloat16": BF16_PAIRS, "int8": INT8, "w8a8": W8A8}
_EIGHT_BITS = (INT8, W8A8)


def suits_w8a8(features: Set[str]) -> bool:
    return best_dot(DOTS[W8A8], features).name in ("vpdpbusd", "sdot")


def faster_modes(features: Set[str]) -> str:
    """Name the flags that beat exact arithmetic on a CPU."""
    flags = [] if best_dot(DOTS[BF16_PAIRS], features).name == "portable" else ["--dtype bfloat16"]
    if suits_w8a8(features):
        flags.append("--quantization w8a8")
    if not flags:
        return "--quantization int8 speeds up decoding at small batches, but changes replies"
    return f"{' or '.join(flags)} suits this CPU, but changes replies"


class CpuRunner:
    cheap_rows = 2 * TILE_ROWS
    costs: PassCosts | None = None

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        head: HeadCheckpoint | None,
        capacity: Capacity,
        threads: int,
        storage: int | None,
    ) -> None:
        self.capacity, self._threads = capacity, threads
        self._batch = batch = CpuBatch(capacity)
        on_disk = RoundedFile(tensors, storage) if storage in _EIGHT_BITS else None
        ready = on_disk.read() if on_disk else []
        self._space = space = Workspace(config, capacity, batch, Packer(storage, ready))
        self._program = program = Program()
        size = config.hidden_size

        embedding, output = read_tables(config, tensors)
        self._embedding = pack(space.arena, embedding) if on_disk else space.pack(embedding)
        energies, energy = [Energies()] * config.layers, None
        if on_disk and not ready:
            energies, energy = calibrate(config, tensors, self._embedding, threads)
        is_shared = output is embedding and not on_disk
        lm_head = self._embedding if is_shared else space.pack(output, energy=energy)
        del embedding, output
        self._hidden = activations(capacity.rows, size)
        self._logits = activations(capacity.outputs, config.vocab_size)
        taps = head.eagle3.taps if head and head.eagle3 else ()
        self._features = activations(capacity.rows, len(taps) * size) if taps else self._hidden

        def tap(entering: int) -> None:
            for slot in (slot for slot, layer in enumerate(taps) if layer == entering):
                program.copy(batch.rows, space.residual, self._features[:, slot * size :])

        for index in range(config.layers):
            tap(index)
            own = tensors.under(f"model.layers.{index}.")
            layer = Layer(space, own, index, energies=energies[index])
            layer.write_cache(program)
            layer.update_residual(program)
        tap(config.layers)
        norm = read_norm(config, tensors, "model.norm")
        program.norm(batch.rows, space.residual, norm, config.norm_eps, self._hidden)
        program.copy(batch.output_count, self._hidden, space.normed, batch.output_rows)
        program.linear(batch.output_count, space.normed, lm_head, self._logits)
        if on_disk and not ready:
            on_disk.write(space.pack.packed)

        shapes = [config, head.config] if head else [config]
        scratch = max(map(scratch_floats, shapes))
        self._team = Team(threads, scratch)
        self.head = CpuHead(head, space, self._embedding, lm_head, self._team) if head else None

    def launch(self, plan: list[Work], look_up: bool, depth: int) -> Launched:
        if delta := self._space.delta:
            delta.seq_slots = {work.pages[0]: work.track.seq_slot for work in plan}
        if self.costs is None:
            return worker.launch(self, plan, partial(speculation.propose, look_up=look_up))
        propose = partial(tree.propose, look_up=look_up, most_depth=depth, costs=self.costs)
        return worker.launch(self, plan, propose)

    def forward(self, spans: Sequence[Span]) -> ForwardOutput[Floats]:
        rows, outputs = self._batch.load(spans)
        if self._space.delta:
            self._space.delta.load(spans)
        self._space.residual[:rows] = self._embedding.rows(self._batch.tokens[:rows])
        self._team.run(self._program)
        return ForwardOutput(self._logits[:outputs], self._hidden[:rows], self._features[:rows])

    def keep(self, rows: Sequence[int]) -> None:
        self._batch.select(rows)
        self._team.run(self._space.moves)

    def make_resident(self, pages: int) -> None:
        caches = self._space.caches
        pages = min(pages, MOST_RESIDENT_BYTES // sum(cache[:, 0].nbytes for cache in caches))
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(lambda cache: cache[:, :pages].fill(0), caches))
            if delta := self._space.delta:
                slots = MOST_RESIDENT_BYTES // sum(store[0].nbytes for store in delta.stores)
                list(pool.map(lambda store: store[:slots].fill(0), delta.stores))

    def close(self) -> None:
        self._team.close()


class CpuLoader:
    traits = Traits(
        runner="cpu",
        device="cpu",
        dtype="float32",
        page_size=PAGE_SIZE,
        prefill_chunk=192,
        delayed_sampling=False,  # planning a step takes a core from the kernels, and hides nothing
        cache_share=0.5,
    )

    def __init__(self, folder: Path, options: EngineConfig, threads: int) -> None:
        dtype = options.dtype or "float32"
        self._threads = threads
        self._storage = _STORAGE.get(options.quantization) or _STORAGE.get(dtype)
        faster = None if self._storage else faster_modes(FEATURES)
        self.traits = replace(self.traits, dtype=dtype, faster=faster)
        self._model = read_model_config(folder)
        self.weight_bytes = self._loaded_bytes(2 * self._model.least_parameters)
        self.free_memory = host.free_memory()

    def _loaded_bytes(self, stored: int) -> int:
        """Size the weights. In int8 the embedding stays as stored, and a tied output is a copy."""
        model = self._model
        if self._storage == BF16_PAIRS:
            return 2 * model.least_parameters
        if self._storage is None:
            return stored
        table = model.vocab_size * model.hidden_size
        rounded = model.least_parameters - (0 if model.tied_embeddings else table)
        return int8_bytes(rounded) + stored * table // model.least_parameters

    def outline(self, folder: Path) -> Outline:
        """Read the config again, since generation_config.json is downloaded with the weights."""
        self._model = read_model_config(folder)
        return self._model

    def load(self, tensors: Tensors, head: HeadCheckpoint | None) -> int:
        self._tensors, self._head = text_tensors(tensors), head
        self.weight_bytes = self._loaded_bytes(tensors.file_bytes())
        target = self._model.attention_layers * page_bytes(self._model, self._storage)
        return target + (page_bytes(head.config, None) if head else 0)

    def state_bytes(self, drafts: int) -> int:
        if (shape := self._model.delta) is None:
            return 0
        floats = sum(state_sizes(shape, drafts).values())
        return len(shape.layers) * shape.key_heads * floats * FLOAT

    def start(self, capacity: Capacity, config: EngineConfig) -> tuple[CpuRunner, Worker]:
        runner = CpuRunner(
            self._model, self._tensors, self._head, capacity, self._threads, self._storage
        )
        if config.draft_tree:
            runner.costs = measure_costs(runner)
        depth = config.speculative_steps or capacity.drafts
        return runner, partial(runner.launch, look_up=bool(config.prompt_lookup), depth=depth)
