"""Learn how large each matrix's inputs are, by running the exact model one layer at a time.

A few inputs are far larger than the rest whatever the text, above all at the first position. So
random tokens serve, and no data set is needed.
"""

import random
from contextlib import closing

import numpy as np

from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.kernels.attention import PAGE_SIZE
from mtp_engine.cpu.layer import CpuBatch, Energies, Layer, Workspace, scratch_floats
from mtp_engine.cpu.program import Program, Team
from mtp_engine.cpu.weights import Matrix
from mtp_engine.model_config import ModelConfig, read_norm
from mtp_engine.runner import Capacity, Span
from mtp_engine.types import Floats

_TOKENS = 256
_SEED = 0
_CAPACITY = Capacity(
    context_length=_TOKENS, pages=_TOKENS // PAGE_SIZE, page_size=PAGE_SIZE, rows=_TOKENS, outputs=0
)


def calibrate(
    config: ModelConfig, tensors: Tensors, embedding: Matrix, threads: int
) -> tuple[list[Energies], Floats]:
    """Return the mean square inputs of each layer, and those of the output layer."""
    draw, batch = random.Random(_SEED).random, CpuBatch(_CAPACITY)
    # Low ids are the common tokens, and are drawn more often.
    tokens = [int(config.vocab_size * draw() ** 4) for _ in range(_TOKENS)]
    spans = [Span(tokens, 0, range(_CAPACITY.pages), 0)]
    batch.load(spans)
    residual, layers = embedding.rows(batch.tokens), []
    with closing(Team(threads, scratch_floats(config))) as team:
        for index in range(config.layers):
            space = Workspace(config, _CAPACITY, batch)  # frees the previous layer's weights
            space.residual[:] = residual
            if space.delta:
                space.delta.load(spans)
            layer = Layer(space, tensors.under(f"model.layers.{index}."), index)
            layers.append(_run_layer(layer, space, team))
            residual = space.residual
        program, norm = Program(), read_norm(config, tensors, "model.norm")
        program.norm(batch.rows, residual, norm, config.norm_eps, residual)
        team.run(program)
    return layers, _energy(residual)


def _run_layer(layer: Layer, space: Workspace, team: Team) -> Energies:
    first, second = Program(), Program()
    layer.write_cache(first)
    layer.update_residual(second)
    team.run(first)
    qkv = _energy(space.normed)  # before the second half overwrites it
    team.run(second)
    return Energies(qkv, *map(_energy, (layer.mixer.mixed, space.normed, space.gated)))


def _energy(rows: Floats) -> Floats:
    return np.asarray(np.square(rows).mean(axis=0))
