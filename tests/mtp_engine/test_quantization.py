import hashlib
import json
import shutil
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from mtp_engine import Engine, EngineConfig, ModelError, SamplingParams, host
from mtp_engine.cpu import runner
from mtp_engine.cpu.buffers import Arena, activations
from mtp_engine.cpu.kernels.tile import GROUP, INT8, W8A8
from mtp_engine.cpu.layer import Energies
from mtp_engine.cpu.program import Program, Team
from mtp_engine.cpu.weights import pack, pack_bfloat16, pack_int8
from perf.quantization import log_probabilities
from perf.workload import BENCHMARK, load_prompts
from tests.mtp_engine import tiny

MODES = {
    "int8": {"quantization": "int8"},
    "w8a8": {"quantization": "w8a8"},
    "bfloat16": {"dtype": "bfloat16", "runner": "cpu"},
}
PACKERS = {
    "int8": pack_int8,
    "w8a8": lambda arena, weight: pack_int8(arena, weight, storage=W8A8),
    "bfloat16": pack_bfloat16,
}


def multiply(x, matrix, outputs):
    inputs, out, program = activations(*x.shape), activations(len(x), outputs), Program()
    inputs[:] = x
    program.linear(np.array([len(x)]), inputs, matrix, out)
    Team(threads=1, scratch_floats=1).run(program)
    return out


def largest(rows):
    return np.abs(rows).max(axis=1, keepdims=True)


@pytest.mark.parametrize(("outputs", "depth"), [(5, 3), (32, 64), (150, 201)])
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(("storage", "levels"), [(INT8, 65000), (W8A8, 253)])
def test_a_product_is_that_of_the_rounded_weights(outputs, depth, guided, storage, levels):
    random = np.random.default_rng(0)
    weight = random.normal(size=(outputs, depth)) * random.lognormal(size=depth)
    bias, x = random.normal(size=outputs), random.normal(size=(27, depth))
    weight[0], x[0], x[1] = 0, 0, 1e6 * x[1]
    energy = random.lognormal(size=depth) if guided else None
    matrix = pack_int8(Arena(), weight, bias, energy, storage)

    rounded = matrix.rows(np.arange(outputs))
    gains = matrix.gains[:depth]
    assert (np.abs(rounded - weight) / gains <= largest(weight / gains) / 239).all()
    error = np.abs(multiply(x, matrix, outputs) - (x @ rounded.T + bias))
    half_a_level = largest(x * gains) / levels
    assert (error <= half_a_level * np.abs(rounded / gains).sum(axis=1) + 1e-5).all()


def test_knowing_the_large_inputs_shrinks_the_error():
    random = np.random.default_rng(0)
    weight, x = random.normal(size=(64, 256)), random.normal(size=(50, 256))
    x[:, ::70] *= 40
    plain, guided = (
        np.linalg.norm(multiply(x, pack_int8(Arena(), weight, None, energy), 64) - x @ weight.T)
        for energy in (None, np.square(x).mean(axis=0))
    )
    assert guided < plain / 2


@pytest.mark.parametrize("energy", [0.0, 1e30])
def test_dead_or_huge_inputs_and_weights_still_round(energy):
    weight = np.zeros((3, 64))
    weight[0, :2] = 1, 1e-20
    matrix = pack_int8(Arena(), weight, None, np.array([energy] + [0] * 63, np.float32))
    np.testing.assert_allclose(multiply(np.ones((1, 64)), matrix, 3), [[1, 0, 0]], rtol=0.01)


def test_a_large_input_costs_only_its_own_group_precision():
    weight, x = np.ones((1, 2 * GROUP)), np.full((1, 2 * GROUP), 0.001)
    x[0, :2] = 1000, -1000
    assert multiply(x, PACKERS["w8a8"](Arena(), weight), 1) == pytest.approx(0.001 * GROUP, 1e-3)


@pytest.mark.parametrize(("outputs", "depth"), [(5, 3), (150, 201)])
def test_a_bfloat16_product_is_that_of_the_nearest_values(outputs, depth):
    random = np.random.default_rng(0)
    weight, x = (random.normal(size=(rows, depth)).astype(np.float32) for rows in (outputs, 27))
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    bias = random.normal(size=outputs)
    matrix = pack_bfloat16(Arena(), weight, bias)
    inputs, weights = (each.astype(bfloat16).astype(np.float64) for each in (x, weight))
    np.testing.assert_array_equal(matrix.rows(np.arange(outputs)).astype(np.float64), weights)
    np.testing.assert_allclose(multiply(x, matrix, outputs), inputs @ weights.T + bias, atol=3e-5)


@pytest.mark.parametrize(("weight", "x", "bias"), [(1e-20, 1, 0), (1, 1e-20, 0), (0, 0, 1e-20)])
def test_a_bfloat16_that_could_make_a_denormal_is_zero(weight, x, bias):
    matrix = pack_bfloat16(Arena(), np.full((1, 2), weight), np.array([bias]))
    assert multiply(np.full((1, 2), x), matrix, 1) == 0


@pytest.mark.parametrize("kind", [np.float16, bfloat16, "pairs"])
def test_a_lone_row_gives_what_it_gives_among_others(kind):
    """At a vector width of 8 it takes two panels at once."""
    random = np.random.default_rng(0)
    weight, bias, x = (random.normal(size=size) for size in ((200, 70), 200, (3, 70)))
    if kind == "pairs":
        matrix = pack_bfloat16(Arena(), weight, bias)
    else:
        matrix = pack(Arena(), weight.astype(kind), bias)
    np.testing.assert_array_equal(multiply(x[:1], matrix, 200), multiply(x, matrix, 200)[:1])


@pytest.mark.parametrize("mode", MODES)
def test_the_largest_values_do_not_overflow(mode):
    matrix = PACKERS[mode](Arena(), np.ones((1, 16384)))
    x = np.repeat([[1.0], [-1.0]], 16384, axis=1)
    np.testing.assert_allclose(multiply(x, matrix, 1), [[16384], [-16384]], rtol=1e-4)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_rounding_does_not_hide_a_damaged_weight(damage):
    with pytest.raises(ModelError, match="damaged"):
        pack_int8(Arena(), np.array([[1.0, damage]]))


def test_a_model_that_fits_only_in_int8_is_not_refused(tiny_folder, monkeypatch):
    model = tiny_folder / "model"
    monkeypatch.setattr(host, "free_memory", lambda: (model / "model.safetensors").stat().st_size)
    with pytest.raises(ModelError, match="GiB or more"):
        Engine(str(model), EngineConfig(runner="cpu", threads=1))
    with Engine(str(model), EngineConfig(quantization="int8", threads=1)) as engine:
        assert engine.generate([[5]], SamplingParams(max_new_tokens=1))[0].token_ids


@pytest.mark.parametrize("mode", MODES)
def test_an_input_that_is_not_finite_spoils_its_row_alone(mode):
    x = np.ones((3, 100))
    x[0, 3], x[1, 3] = np.nan, np.inf
    out = multiply(x, PACKERS[mode](Arena(), np.ones((1, 100))), 1)
    assert np.isfinite(out[:, 0]).tolist() == [False, False, True]


def generate(folder, params, mode="int8", **options):
    with Engine(str(folder / "model"), EngineConfig(**MODES[mode], **options)) as engine:
        return engine.generate([tiny.prompt(3 + 7 * seed, seed) for seed in range(9)], params)


@pytest.mark.parametrize("mode", MODES)
def test_states_are_close_to_transformers(tmp_path, mode):
    model = tiny.save_model(tmp_path / "model")
    end = generate(tmp_path, SamplingParams(max_new_tokens=1, return_hidden_states=True), mode)[-1]
    exact = model.model(torch.tensor([tiny.prompt(59, 8)])).last_hidden_state[0].numpy()
    assert 1e-4 < np.linalg.norm(end.hidden_states - exact) / np.linalg.norm(exact) < 0.05


def test_calibration_brings_the_real_model_closer(monkeypatch, tmp_path):
    texts = load_prompts(BENCHMARK.dataset, None, 3)

    def predictions(quantization):
        options = {"threads": 1, "speculative_steps": 0, "max_batch_size": 256}
        config = EngineConfig(runner="cpu", quantization=quantization, **options)
        with Engine(BENCHMARK.model, config) as engine:
            return np.concatenate(
                [log_probabilities(engine._runner, t[:20], t[20:150]) for t in texts]
            )

    exact, calibrated = predictions("none"), predictions("int8")
    monkeypatch.setenv("MTP_ENGINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(runner, "calibrate", lambda model, *_: ([Energies()] * model.layers, None))
    near, far = (
        (np.exp(exact) * (exact - rounded)).sum(axis=1).mean()
        for rounded in (calibrated, predictions("int8"))
    )
    assert near < min(0.8 * far, 0.002)


@pytest.mark.parametrize("mode", MODES)
def test_nothing_depends_on_the_batch_or_on_speculation(tiny_folder, mode):
    params = SamplingParams(max_new_tokens=20, return_hidden_states=True)
    alone = generate(tiny_folder, params, mode, max_batch_size=1, threads=1)
    head = str(tiny_folder / "head")
    together = generate(
        tiny_folder, params, mode, draft_head=head, speculative_steps=3, prefill_chunk=13
    )
    for one, other in zip(alone, together, strict=True):
        assert one.token_ids == other.token_ids
        np.testing.assert_array_equal(one.hidden_states, other.hidden_states)


@pytest.mark.parametrize("mode", ["int8", "w8a8"])
def test_the_torch_runner_and_another_dtype_are_refused(tiny_folder, mode):
    with pytest.raises(
        ValueError, match=rf"{mode} is for the cpu runner\. Leave out --runner torch"
    ):
        generate(tiny_folder, SamplingParams(), mode, runner="torch")
    with pytest.raises(ValueError, match="Leave out --dtype bfloat16"):
        generate(tiny_folder, SamplingParams(), mode, dtype="bfloat16")


@pytest.fixture
def start(tiny_folder, tmp_path, monkeypatch):
    """Start a copy of the tiny model. Return some states, and whether it had to calibrate."""
    shutil.copytree(tiny_folder / "model", tmp_path / "model")
    monkeypatch.setenv("MTP_ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    calls, calibrate = [], runner.calibrate
    monkeypatch.setattr(runner, "calibrate", lambda *given: calls.append(1) or calibrate(*given))

    def start(mode="w8a8"):
        calls.clear()
        params = SamplingParams(max_new_tokens=2, return_hidden_states=True)
        return generate(tmp_path, params, mode, threads=1)[-1].hidden_states.tobytes(), bool(calls)

    return start


def test_a_second_start_reads_the_rounded_weights(start):
    first = {mode: start(mode) for mode in ("int8", "w8a8")}
    for mode, (states, calibrated) in first.items():
        assert calibrated
        assert start(mode) == (states, False)


def test_files_are_hashed_again_only_after_they_are_touched(start, tmp_path, monkeypatch):
    states, _ = start()
    (tmp_path / "model" / "model.safetensors").touch()
    assert start() == (states, False)
    monkeypatch.delattr(hashlib, "file_digest")
    assert start() == (states, False)


def test_changed_weights_are_rounded_again(start, tmp_path):
    before, _ = start()
    weights = tmp_path / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(3).tobytes())
    after, calibrated = start()
    assert calibrated
    assert after != before


@pytest.mark.parametrize("damage", ["empty", "cut", "one bit", "other code"])
def test_a_file_that_is_not_fit_to_use_is_replaced(start, tmp_path, damage):
    states, _ = start()
    (file,) = (tmp_path / "cache").glob("*.zip")
    file.with_name(f"{file.name}.unfinished").touch()
    with ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if damage == "other code":
        members["index.json"] = json.dumps(json.loads(members["index.json"]) | {"format": "0"})
        with ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        content = bytearray(file.read_bytes())
        content[content.index(members["2/1"])] ^= damage == "one bit"
        file.write_bytes(content[: {"empty": 0, "cut": len(content) // 2}.get(damage)])
    assert [start(), start()] == [(states, True), (states, False)]
    assert sorted(each.suffix for each in file.parent.iterdir()) == [".link", ".zip"]


def test_a_cache_that_cannot_be_written_is_done_without(start, tmp_path):
    (tmp_path / "cache").touch()  # unlike permissions, this also stops root
    states, _ = start()
    assert start() == (states, True)
