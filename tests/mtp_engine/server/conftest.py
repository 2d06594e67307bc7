import functools
import warnings
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.mtp_engine import tiny
from tests.mtp_engine.server.serving import BATCH, KEY, MODEL, QUEUE, SPECULATING, Server

HIDDEN = "--enable-return-hidden-states"


class Servers:
    """A start is dear, so a server lives on until a test takes it to put an end to it."""

    def __init__(self, stack, **recipes):
        self._stack, self._recipes, self._running = stack, recipes, {}

    def borrow(self, name):
        if name not in self._running:
            self._running[name] = self._stack.enter_context(self._recipes[name]())
        return self._running[name]

    def take(self, name):
        self.borrow(name)
        return self._running.pop(name)


@pytest.fixture(autouse=True)
def quiet_completions():
    """The client marks /v1/completions as deprecated."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def servers(tiny_model):
    plain = "--speculative-steps=0", "--no-delayed-sampling", f"--max-batch-size={BATCH}"
    limits = f"--max-batch-size={BATCH}", f"--max-queue-length={QUEUE}", "--drain-timeout=0"
    reusing = "--prompt-lookup", "--prefix-cache"
    long_name = f"{tiny_model}{'/.' * 1500}"
    with ExitStack() as stack:
        yield Servers(
            stack,
            fast=lambda: Server(*SPECULATING, HIDDEN, api_key=KEY),
            plain=lambda: Server(*plain, HIDDEN, "--drain-timeout=600", program="harness serve"),
            tiny=lambda: Server(*limits, *reusing, model=long_name, api_key="sesame"),
        )


@pytest.fixture(scope="module")
def fast(servers):
    return servers.borrow("fast")


@pytest.fixture(scope="module")
def plain(servers):
    return servers.borrow("plain")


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
