"""Which runner a model gets."""

import json
import subprocess
import sys

import pytest
import torch

from mtp_engine import Engine, EngineConfig, ModelError, host
from mtp_engine.choice import choose_runner
from mtp_engine.torch.device import Device
from tests.mtp_engine import tiny


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(gpu=False, config=(), **options):
        monkeypatch.setattr(host, "has_gpu_driver", lambda: gpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        settings = tiny.SHAPE | {"model_type": "llama"} | dict(config)
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return choose_runner(tmp_path, EngineConfig(**options))

    return choose


NEEDS_TORCH = [
    {"config": {"model_type": "deepseek_v3"}},
    {"config": {"hidden_act": "gelu"}},
    {"config": {"partial_rotary_factor": 0.5}},
    {"runner": "torch"},
    {"device": "cuda"},
    {"dtype": "float16"},
    {"dtype": "bfloat16", "config": {"hidden_act": "gelu"}},
]


@pytest.mark.parametrize(
    "case", [*NEEDS_TORCH, {"gpu": True}, {"gpu": True, "dtype": "bfloat16"}], ids=str
)
def test_the_choice_of_the_other_runner(choose, case):
    assert choose(**case) == "torch"


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"dtype": "float32"},
        {"dtype": "bfloat16"},
        {"gpu": True, "device": "cpu"},
        {"gpu": True, "runner": "cpu"},
    ],
    ids=str,
)
def test_the_choice_of_the_cpu_runner(choose, case):
    assert choose(**case) == "cpu"


@pytest.mark.parametrize("case", NEEDS_TORCH, ids=str)
def test_a_base_install_gives_the_command_that_it_lacks(choose, case, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert choose(gpu=True) == "cpu"
    with pytest.raises(ModelError, match="pip install torch"):
        choose(**case)


def test_options_that_cannot_be_met_are_refused(choose, tmp_path):
    with pytest.raises(ValueError, match="--device cuda needs the torch runner"):
        choose(runner="cpu", device="cuda")
    with pytest.raises(ValueError, match="finds no cuda device"):
        Engine(str(tmp_path), EngineConfig(device="cuda", threads=1))


@pytest.mark.parametrize(("has_it", "chosen"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_chosen_only_on_a_gpu_that_has_it(monkeypatch, has_it, chosen):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_it or including_emulation
    )
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: has_it)
    for name in ("cuda", "mps"):
        assert Device(name).default_dtype("bfloat16") == chosen
        assert Device(name).default_dtype("float16") == "float16"
    assert {Device("cpu").default_dtype(each) for each in ("bfloat16", "float16")} == {"float32"}


def test_a_model_too_large_for_the_cpu_runner_is_refused_without_its_weights(choose, tmp_path):
    choose(config={"hidden_size": 60_000, "intermediate_size": 10**7})
    with pytest.raises(ModelError, match=r"GiB or more, .* vLLM or SGLang"):
        Engine(str(tmp_path), EngineConfig(runner="cpu"))


@pytest.mark.skipif(host.has_gpu_driver(), reason="only torch can tell whether that GPU works")
def test_choosing_imports_nothing_heavy_without_a_gpu(choose, tmp_path):
    choose()
    program = f"""
import pathlib, sys
from mtp_engine import EngineConfig, choice
assert choice.choose_runner(pathlib.Path({str(tmp_path)!r}), EngineConfig()) == "cpu"
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
