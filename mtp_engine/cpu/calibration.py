"""Learn how large each matrix's inputs are, by running the exact model one layer at a time.

A few inputs are far larger than the rest whatever the text, above all at the first position. So
random tokens serve, and a model is rounded the same way for everyone, with no data set.
"""

import random

import numpy as np

from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.batch import Batch
from mtp_engine.cpu.kernels.attention import PAGE_SIZE
from mtp_engine.cpu.layer import Energies, Layer, Workspace
from mtp_engine.cpu.program import Program
from mtp_engine.cpu.team import Team
from mtp_engine.cpu.weights import Matrix
from mtp_engine.model_config import ModelConfig
from mtp_engine.runner import Capacity, Span
from mtp_engine.types import Floats

TOKENS = 256
_CAPACITY = Capacity(
    context_length=TOKENS, pages=TOKENS // PAGE_SIZE, page_size=PAGE_SIZE, rows=TOKENS, outputs=0
)


class Calibration:
    def __init__(self, config: ModelConfig, embedding: Matrix, team: Team) -> None:
        self._config, self._team, self._batch = config, team, Batch(_CAPACITY)
        draw = random.Random(0).random
        # Low ids are the common tokens, and are drawn more often.
        tokens = [int(config.vocab_size * draw() ** 4) for _ in range(TOKENS)]
        self._batch.load([Span(tokens, 0, range(_CAPACITY.pages), 0)])
        self._residual = embedding.rows(self._batch.tokens).astype(np.float32)

    def next_layer(self, tensors: Tensors, window: int | None) -> Energies:
        """Pass the tokens through a layer. Its exact weights are not kept."""
        space = Workspace(self._config, _CAPACITY, self._batch)
        layer, first, second = Layer(space, tensors, window), Program(), Program()
        layer.write_cache(first)
        layer.update_residual(second)
        space.residual[:] = self._residual
        self._team.run(first)
        qkv = _energy(space.normed)
        self._team.run(second)
        self._residual = space.residual
        return Energies(qkv, *map(_energy, (space.attended, space.normed, space.gated)))

    def output(self, norm: Floats) -> Floats:
        """The output layer's, after the last layer."""
        program, x = Program(), self._residual
        program.norm(self._batch.rows, x, norm, self._config.norm_eps, x)
        self._team.run(program)
        return _energy(x)


def _energy(rows: Floats) -> Floats:
    return np.asarray(np.square(rows).mean(axis=0))
