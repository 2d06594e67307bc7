"""Train the layer to predict what the target predicts, one token further on."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.kernels.simd import FEATURES
from mtp_engine.model_config import ModelConfig, read_tables
from mtp_engine.training.corpus import Example, TrainingBatch, collate, reply_only
from mtp_engine.training.network import MtpLayer, take

BATCH_ROWS = 1536
MIXED_PRECISION = "+avx512bf16" in FEATURES
"""Whether matrix products are in bfloat16. Other CPUs would have to emulate that."""
_MATRIX_RATE, _NORM_RATE, _WEIGHT_DECAY = 0.02, 0.005, 0.02
_WARM_UP_STEPS, _DECAYING_SHARE = 10, 0.8
_CHAINED_SHARES = 0.35, 0.6
"""The share of rows that go on to the second and third step: first those that drafted right."""
_TEACHER_TEMPERATURE = 0.7
"""Acceptance depends on the likeliest token, so the teacher's distribution is sharpened."""
_STATE_WEIGHT = 1.0
_COMMON_TOKENS, _RANDOM_TOKENS, _RANDOM_AMONG = 1536, 768, 16384
"""A step's softmax covers the commonest tokens, those in the batch, and a few more at random."""
_VOCABULARY_MULTIPLE = 128
"""bfloat16 products are much faster when a step's vocabulary size is a multiple of this."""


def tokens_by_frequency(examples: Sequence[Example], vocab_size: int) -> Tensor:
    """Sort tokens by frequency in replies. Ties go to the lower id, as in BPE's order."""
    replies = np.concatenate([example.tokens[example.prompt_length :] for example in examples])
    return torch.from_numpy(np.argsort(-np.bincount(replies, minlength=vocab_size), kind="stable"))


class Distiller:
    def __init__(self, config: ModelConfig, target: Tensors, examples: Sequence[Example]) -> None:
        tables = (table.astype(np.float32) for table in read_tables(config, target))
        self._embedding, self._lm_head = map(torch.from_numpy, tables)
        self._by_frequency = tokens_by_frequency(examples, config.vocab_size)
        self.layer = MtpLayer(config, max(len(example.tokens) for example in examples) * 2)
        final_norm = torch.from_numpy(target.vector("model.norm.weight", config.hidden_size))
        self._state_metric = self._initialise(
            collate([reply_only(example) for example in examples[:256]]), final_norm
        )
        self._optimizers: list[torch.optim.Optimizer] = [
            Muon(self.layer.matrices.values(), _MATRIX_RATE, _WEIGHT_DECAY),
            torch.optim.AdamW(self.layer.norms.values(), _NORM_RATE, (0.9, 0.95), weight_decay=0),
        ]
        self.steps = 0

    def step(self, batch: TrainingBatch, progress: float) -> float:
        """Make one update, at `progress` of the schedule. Return the first draft's accuracy."""
        self.steps += 1
        with torch.autocast("cpu", enabled=MIXED_PRECISION):
            loss, accuracy = self._loss(batch)
        loss.backward()  # type: ignore[no-untyped-call]
        scale = min(self.steps / _WARM_UP_STEPS, (1 - progress) / _DECAYING_SHARE, 1)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale
            optimizer.step()
            optimizer.zero_grad()
        return accuracy

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"layer": self.layer.state_dict(), "optimizers": optimizers, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layer.load_state_dict(state["layer"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.steps = state["steps"]

    @torch.no_grad()
    def _initialise(self, batch: TrainingBatch, final_norm: Tensor) -> Tensor:
        """Start from the best linear guess at the next state. Return the map under which the
        distance between two states is that between their logits, relative to the usual."""
        usable = batch.present[:, batch.start + 1 :]
        tokens, states = (
            part[:, batch.start : -1][usable] for part in (batch.tokens, batch.states)
        )
        following = batch.states[:, batch.start + 1 :][usable]
        inputs = self.layer.pair(self._embedding[tokens], states)
        whiteners = [_whitener(half) for half in inputs.chunk(2, -1)]
        self.layer.whitener.copy_(torch.block_diag(*whiteners))  # type: ignore[no-untyped-call]
        self.layer.norms["out"].copy_(final_norm)

        inputs = inputs @ self.layer.whitener.T
        wanted = functional.rms_norm((following / final_norm).nan_to_num(), final_norm.shape)
        ridge = inputs.T @ inputs + 0.05 * len(inputs) * torch.eye(inputs.shape[1])
        self.layer.matrices["eh_proj"].mul_(0.3).add_(
            torch.linalg.solve(ridge, inputs.T @ wanted).T
        )

        common = self._lm_head[self._by_frequency[:_RANDOM_AMONG]]
        values, vectors = torch.linalg.eigh(common.T.cov())
        metric: Tensor = vectors * values.clamp(min=0).sqrt()
        return metric / ((following - following.mean(0)) @ metric).square().sum(-1).mean().sqrt()

    def _vocabulary(self, batch: TrainingBatch) -> Tensor:
        """Choose the token ids that this step's softmax covers."""
        ranked = self._by_frequency[:_RANDOM_AMONG]
        needed = torch.cat([ranked[:_COMMON_TOKENS], batch.tokens.flatten()])
        needed = needed.unique()  # type: ignore[no-untyped-call]
        others = ranked[~torch.isin(ranked, needed)]
        count = _RANDOM_TOKENS - len(needed) % _VOCABULARY_MULTIPLE
        return torch.cat([needed, others[torch.randperm(len(others))[:count]]])

    def _loss(self, batch: TrainingBatch) -> tuple[Tensor, float]:
        lm_head = self._lm_head[self._vocabulary(batch)]
        lm_head -= lm_head.mean(0)  # keeps the softmax, and lowers the logits' rounding error
        states, present = batch.states[:, batch.start :], batch.present[:, batch.start :]
        teacher = functional.linear(states, lm_head / _TEACHER_TEMPERATURE).softmax(-1)
        best = teacher.argmax(-1)
        losses, accuracies = [], []

        def pick_rows(step: int, rows: Tensor, guessed: Tensor) -> Tensor | None:
            ahead = rows - batch.start + step + 1
            inside = ahead < present.shape[1]
            ahead = ahead * inside
            counted = take(present, ahead) & inside
            logits = functional.linear(guessed, lm_head)
            cross_entropy = -(take(teacher, ahead) * logits.log_softmax(-1)).sum(-1)
            error = ((guessed - take(states, ahead)) @ self._state_metric).square().sum(-1)
            losses.append(((cross_entropy + _STATE_WEIGHT * error) * counted).sum() / BATCH_ROWS)
            hit = (logits.argmax(-1) == take(best, ahead)) & counted
            accuracies.append(float(hit.sum() / counted.sum()))
            if step == len(_CHAINED_SHARES):
                return None
            going_on = max(1, round(rows.shape[1] * _CHAINED_SHARES[step]))
            return (hit + torch.rand(hit.shape) * counted).topk(going_on).indices

        self.layer.unroll(batch, self._embedding, pick_rows)
        return torch.stack(losses).sum(), accuracies[0]


def _whitener(rows: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
    whitener: Tensor = ((vectors * (values + 1e-3 * values.mean()).rsqrt()) @ vectors.T).float()
    return whitener / (rows @ whitener).square().mean().sqrt()


_MOMENTUM = 0.9
_QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 4


class Muon(torch.optim.Optimizer):
    """Momentum whose singular values are all brought near 1, so that no direction dominates.

    torch's own always works in bfloat16, which most CPUs can only emulate.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                state, (rows, columns) = self.state[matrix], matrix.shape
                momentum = state.setdefault("momentum", torch.zeros_like(matrix))
                direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
                tall = rows > columns
                update = _orthogonalize(direction.T).T if tall else _orthogonalize(direction)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def _orthogonalize(wide: Tensor) -> Tensor:
    """Orthogonalize by Newton-Schulz iteration.

    In float32 it iterates on the smaller Gram matrix, which is cheaper. That is unstable in
    bfloat16, where each iteration updates `wide` itself.
    """
    linear, cubic, quintic = _QUINTIC
    wide = wide / wide.norm().clamp(min=1e-20)
    if MIXED_PRECISION:
        wide = wide.bfloat16().contiguous()
        wide /= (wide @ wide.T).norm().clamp(min=1e-20).sqrt()
        for _ in range(_ITERATIONS):
            gram = wide @ wide.T
            odd = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
            wide = torch.addmm(wide, odd, wide, beta=linear)
        return wide.float()
    gram = wide @ wide.T
    bound = gram.norm().clamp(min=1e-20)  # no eigenvalue is larger
    gram /= bound
    product = None
    for remaining in reversed(range(_ITERATIONS)):
        step = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        step.diagonal().add_(linear)
        product = step if product is None else step @ product
        if remaining:
            gram = step @ gram @ step
    assert product is not None
    orthogonal: Tensor = product @ wide / bound.sqrt()
    return orthogonal
