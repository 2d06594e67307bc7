import functools
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.mtp_engine import tiny
from tests.mtp_engine.server.serving import MODEL, Server

HIDDEN = "--enable-return-hidden-states", "--max-batch-size=8"


@pytest.fixture(autouse=True)
def quiet_completions():
    """The client marks /v1/completions as deprecated."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def fast():
    with Server("--speculative-steps=3", "--delayed-sampling", *HIDDEN) as server:
        yield server


@pytest.fixture(scope="package")
def plain():
    with Server("--speculative-steps=0", "--no-delayed-sampling", *HIDDEN) as server:
        yield server


@pytest.fixture(scope="package")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="package")
def oracle():
    """transformers' final hidden state and log probabilities after each token."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @functools.cache
    @torch.no_grad()
    def read(tokens):
        states = model.model(torch.tensor([tokens])).last_hidden_state[0]
        return states.numpy(), model.lm_head(states).log_softmax(-1).numpy()

    return lambda tokens: read(tuple(tokens))


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory, tokenizer):
    """Random and quick, with the real tokenizer and a context that no test can exhaust."""
    folder = tmp_path_factory.mktemp("served")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2**17}
    tiny.save_model(folder, dtype=torch.bfloat16, **sizes)
    tokenizer.save_pretrained(folder)
    return folder
