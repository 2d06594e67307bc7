import contextlib

import pytest

from mtp_engine import Engine, EngineConfig
from tests.mtp_engine import tiny


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny Llama in `model`, and an MTP head for it in `head`."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_mtp_head(folder / "head", tiny.save_model(folder / "model"))
    return folder


@pytest.fixture(scope="module", params=tiny.RUNNERS)
def runner(request):
    """Whatever opens an engine runs on both."""
    return request.param


@pytest.fixture
def open_engine(runner, monkeypatch):
    tiny.fix_costs(monkeypatch)
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(
            Engine(str(model), EngineConfig(**tiny.RUNNERS[runner] | options))
        )


@pytest.fixture
def tiny_engine(tiny_folder, open_engine):
    def open_tiny(**options):
        return open_engine(
            tiny_folder / "model",
            **{"draft_head": str(tiny_folder / "head"), "speculative_steps": 0} | options,
        )

    return open_tiny
