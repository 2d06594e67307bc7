"""OpenVINO GenAI, run by the Python of its own environment. Each line in and out is JSON."""

import json
import sys
import time
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

if find_spec("openvino_telemetry"):
    sys.exit("error: uninstall openvino-telemetry from OpenVINO's environment")

import openvino
import openvino_genai

FOLDER, THREADS, STEP_TOKENS, DRAFTS = sys.argv[1], *map(int, sys.argv[2:])
# With int8 weights, groups of 64 inputs beat its default of 32, and larger ones gain no more.
PROPERTIES = {"INFERENCE_NUM_THREADS": THREADS, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}


@cache
def pipeline() -> Any:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size = False, 1
    scheduler.max_num_batched_tokens = STEP_TOKENS
    properties = PROPERTIES | ({"prompt_lookup": True} if DRAFTS else {})
    return openvino_genai.ContinuousBatchingPipeline(FOLDER, scheduler, "CPU", properties)


def generate(jobs: list[tuple[list[int], int]]) -> list[float]:
    """Return the seconds to the first job's first token, and from there to the end."""
    engine, handles = pipeline(), []
    started, first = time.perf_counter(), None
    for number, (prompt, new_tokens) in enumerate(jobs):
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        if DRAFTS:
            config.num_assistant_tokens, config.max_ngram_size = DRAFTS, 3
        ids = openvino.Tensor(np.array([prompt], np.int64))
        handles.append(engine.add_request(number, ids, config))
    while engine.has_non_finished_requests():
        engine.step()
        if first is None and handles[0].can_read():
            first = time.perf_counter()
    ended = time.perf_counter()
    lengths = [len(handle.read_all()[0].generated_ids) for handle in handles]
    if first is None or lengths != [new_tokens for _, new_tokens in jobs]:
        sys.exit(f"error: OpenVINO's replies have other lengths than were asked for: {lengths}")
    return [first - started, ended - first]


@cache
def bare_model() -> Any:
    model = openvino.compile_model(f"{FOLDER}/openvino_model.xml", "CPU", PROPERTIES)
    return model.create_infer_request()


def logits(tokens: list[int], outputs: int, path: str) -> None:
    """Save the last logits of one pass. The pipeline gives none, so this runs its model bare."""
    model, ids = bare_model(), np.array([tokens], np.int64)
    model.reset_state()
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    inputs |= {"position_ids": np.arange(len(tokens))[None], "beam_idx": np.zeros(1, np.int32)}
    np.save(path, model.infer(inputs)["logits"][0, -outputs:])


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        function: Any = {"generate": generate, "logits": logits}[name]
        print(json.dumps(function(*arguments)), flush=True)
