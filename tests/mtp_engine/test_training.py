import random

import numpy as np
import pytest
import torch

from mtp_engine import SamplingParams
from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.kernels.tile import GROUP
from mtp_engine.heads import fingerprint, read_head
from mtp_engine.model_config import read_model_config
from mtp_engine.runner import Span
from mtp_engine.training.corpus import Example, collate, one_pass
from mtp_engine.training.distill import Distiller, _orthogonalize
from mtp_engine.training.network import export
from mtp_engine.training.replies import replies
from tests.mtp_engine import tiny


@pytest.fixture
def target(tiny_folder):
    return read_model_config(tiny_folder / "model"), Tensors.open(tiny_folder / "model")


@pytest.fixture
def runner():
    return "cpu"


@pytest.fixture
def examples(tiny_engine):
    prompts = (tiny.prompt(5 + seed, seed) for seed in range(12))
    return list(filter(None, replies(tiny_engine(), prompts, random.Random(0))))


def save(layer, target, folder):
    provenance = {"target_fingerprint": fingerprint(*target)}
    export(layer, torch.arange(tiny.VOCAB), target[1].folder, provenance, folder)
    return str(folder)


def test_the_engine_runs_the_layer_as_training_unrolls_it(target, examples, tiny_engine, tmp_path):
    distiller = Distiller(*target, examples)
    layer, batch, unrolled = tiny.randomize(distiller.layer), collate(examples), []
    layer.whitener.copy_(torch.eye(120).roll(1, 0))
    for parameter in layer.parameters():
        parameter.copy_(parameter.bfloat16())
    for matrix in layer.matrices.values():  # values that the engine's int8 holds exactly
        matrix.mul_(256).round_().clamp_(-127, 127)
        matrix[:, ::GROUP] = -127
        matrix.div_(2 ** torch.randint(8, 10, (len(matrix), 1)))

    def follow_row_4(step, rows, states):
        column = 0 if step else 4
        unrolled.append(states[0, column])
        return torch.full((len(rows), 1), column) if step < 2 else None

    layer.unroll(batch, distiller._embedding, follow_row_4)

    head = tiny_engine(draft_head=save(layer, target, tmp_path), speculative_steps=3)._runner.head
    tokens, rows = examples[0].tokens.tolist(), examples[0].prompt_length + 4
    states, pages = batch.states[0][batch.present[0]][:rows].numpy(), [0, 1, 2]
    _, state = head.draft([Span(tokens[1 : rows + 1], 0, pages, 1)], states)
    for position, expected in enumerate(unrolled, start=rows):
        np.testing.assert_allclose(state[0], expected, atol=2e-3)  # inputs are int16
        logits = (distiller._lm_head @ expected).numpy()
        np.testing.assert_allclose(head.logits[0], logits, atol=0.05 * logits.std())
        _, state = head.chain([Span([tokens[position + 1]], position, pages, 1)], state.copy())


def test_training_can_start_from_a_saved_head(target, examples, tmp_path):
    first, second = Distiller(*target, examples).layer, Distiller(*target, examples[:6]).layer
    save(tiny.randomize(first), target, tmp_path)
    second.start_from(read_head(tmp_path, *target).layer)
    assert not torch.allclose(first.whitener, second.whitener)
    torch.testing.assert_close(
        second.checkpoint_tensors(), first.checkpoint_tensors(), rtol=0.01, atol=1e-3
    )


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def each_precision(request, monkeypatch):
    monkeypatch.setattr("mtp_engine.training.distill.MIXED_PRECISION", request.param)


def test_training_raises_acceptance(target, examples, tiny_engine, tmp_path, each_precision):
    torch.manual_seed(0)
    distiller, batch = Distiller(*target, examples), collate(examples)

    def accepted():
        head = save(distiller.layer, target, tmp_path)
        engine = tiny_engine(draft_head=head, speculative_steps=3, prompt_lookup=False)
        prompts = [example.tokens[: example.prompt_length] for example in examples]
        return sum(sum(end.accepted) for end in engine.generate(prompts, SamplingParams()))

    before = accepted()
    for step in range(60):
        distiller.step(batch, step / 60)
    assert accepted() > 1.3 * before


def test_long_prompts_with_short_replies_make_small_batches():
    example = Example(np.zeros(1004, np.int32), np.zeros((1003, 2), np.uint16), 1000)
    sizes = [len(batch.tokens) for batch in one_pass([example] * 400, 1536, random.Random(0))]
    assert (sum(sizes), max(sizes)) == (400, 10)


def test_muon_brings_singular_values_near_one(each_precision):
    matrix = torch.randn(32, 96, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(_orthogonalize(matrix * torch.logspace(0, -1.5, 32)[:, None]))
    assert 0.5 < values.min() < values.max() < 1.3
