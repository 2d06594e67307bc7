"""The cpu runner's attention gives the same bits for any threads, chunks and shape of tree."""

import random
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
import torch
from numba import njit

from loadgen_harness.spec import MOST_DRAFT_NODES
from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.kernels.attention import PAGE_SIZE, SEGMENT
from mtp_engine.cpu.kernels.simd import LANES, load, store_fp16
from mtp_engine.cpu.kernels.tile import BF16_PAIRS, W8A8
from mtp_engine.cpu.runner import CpuRunner
from mtp_engine.model_config import read_model_config
from mtp_engine.runner import Capacity, Span
from tests.mtp_engine import tiny

CONTEXT = 5 * SEGMENT
TEXT = tiny.prompt(CONTEXT)
PAGES = random.Random(0).sample(range(CONTEXT // PAGE_SIZE), CONTEXT // PAGE_SIZE)


@pytest.fixture(scope="module", params=[None, 5, SEGMENT + 20], ids="window={}".format)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    shape = {"sliding_window": request.param, "max_position_embeddings": CONTEXT}
    return folder, tiny.save_model(folder, "mistral", **shape)


def open_runner(folder, threads, storage=None):
    sizes = {"context_length": CONTEXT, "rows": CONTEXT, "outputs": CONTEXT, "seq_slots": 50}
    capacity = Capacity(pages=len(PAGES), page_size=PAGE_SIZE, **sizes)
    config, tensors = read_model_config(folder), Tensors.open(folder)
    return closing(CpuRunner(config, tensors, None, capacity, threads, storage))


def logits(runner, tokens, start, masks=()):
    return runner.forward([Span(tokens, start, PAGES, len(tokens), masks)]).logits.copy()


@pytest.mark.parametrize("threads", [1, 3])
def test_segments_give_transformers_logits_however_they_are_shared_out(saved, threads):
    folder, model = saved
    with open_runner(folder, 1) as runner:
        whole = logits(runner, TEXT, 0)
    with torch.no_grad():
        np.testing.assert_allclose(whole, model(torch.tensor([TEXT])).logits[0], atol=2e-3)
    draw, start = random.Random(threads), 0
    with open_runner(folder, threads) as runner:
        while start < CONTEXT:
            end = start + draw.choice([1, 1, 3, 9, 32, 33])
            np.testing.assert_array_equal(logits(runner, TEXT[start:end], start), whole[start:end])
            start = end


@pytest.mark.parametrize("storage", [None, BF16_PAIRS, W8A8])
def test_sharing_out_by_rows_or_by_sequences_changes_no_bit(saved, storage):
    starts = range(0, CONTEXT, 13)
    with open_runner(saved[0], 1, storage) as one, open_runner(saved[0], 3, storage) as three:
        whole = logits(one, TEXT, 0)
        for start, end in pairwise([0, 96, 193, 400, CONTEXT]):
            np.testing.assert_array_equal(logits(three, TEXT[start:end], start), whole[start:end])
        decodes = [Span([TEXT[start]], start, PAGES, 1) for start in starts]
        np.testing.assert_array_equal(three.forward(decodes).logits, whole[starts])


def test_a_cached_number_is_the_nearest_finite_float16():
    @njit
    def convert(source, out, count):
        for i in range(0, count, LANES):
            store_fp16(out + 2 * i, load(source + 4 * i))

    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    extremes = np.resize(np.float32([1e-40, 1e5, 3e38, np.inf, np.nan]), LANES)
    sizes = np.concatenate([halves, ties, *(np.nextafter(ties, to) for to in (0, 1e9)), extremes])
    values = np.concatenate([sizes, -sizes])
    found = np.empty(len(values), np.float16)
    convert(values.ctypes.data, found.ctypes.data, len(values))
    np.testing.assert_array_equal(found, values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize(("threads", "storage"), [(1, None), (3, None), (3, BF16_PAIRS)])
def test_a_node_of_a_tree_gets_the_logits_of_its_chain_and_can_be_kept(saved, threads, storage):
    draw = random.Random(threads)
    with (
        open_runner(saved[0], threads, storage) as tree,
        open_runner(saved[0], 1, storage) as chain,
    ):
        for _ in range(25):
            nodes = draw.choice([2, 7, 20, MOST_DRAFT_NODES])
            start = draw.choice([PAGE_SIZE, SEGMENT, 3 * SEGMENT]) - draw.randint(0, min(nodes, 15))
            paths = [[0]]
            for node in range(1, nodes + 1):
                paths.append([*draw.choice(paths[-draw.choice([1, 3, nodes]) :]), node])
            tokens = [draw.randrange(tiny.VOCAB) for _ in paths]
            masks = [
                sum(1 << (node - 1 - other) for other in range(node) if other not in path)
                for node, path in enumerate(paths)
            ]
            for runner in (tree, chain):
                logits(runner, TEXT[:start], 0)
            found = logits(tree, tokens, start, masks)
            for path in [*paths, kept := draw.choice(paths)]:
                expected = logits(chain, [tokens[node] for node in path], start)
                np.testing.assert_array_equal(found[path], expected)
            tree.keep(kept)
            following = [logits(runner, [7], start + len(kept)) for runner in (tree, chain)]
            np.testing.assert_array_equal(*following)
