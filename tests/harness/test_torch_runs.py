"""`run` and `serve`, whose own processes forgo torch, on a tiny DeepSeek-V3 with its MTP layer."""

import json

import numpy as np
import pytest
import torch

from tests.harness.conftest import ROOT, write_tokenizer
from tests.mtp_engine import tiny
from tests.mtp_engine.server.serving import Server


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in") / "DeepSeek-R1"
    write_tokenizer(folder)
    sizes = {"vocab_size": 400, "max_position_embeddings": 32768}
    return folder, tiny.save_model_with_mtp_layer(folder, **tiny.DEEPSEEK | sizes)[0]


def test_deepseek_r1_interactive_runs_on_the_models_own_mtp_layer(deepseek, launch, tmp_path):
    rows = [{"text_input": f"w{n} w{n + 1}", "gt_output": "1"} for n in range(10, 14)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = (
        "--benchmark deepseek-r1 --scenario Interactive --dataset rows.jsonl --max-new-tokens 8 "
        "--ignore-eos --min-duration 0 --min-queries 4 --target-qps 4 --threads 1 --device cpu"
    )
    outcome = launch(ROOT / "run_harness.py", "--model", deepseek[0], *flags.split()).finish(600)
    assert outcome.status in (0, 1), outcome.err  # a loaded machine misses the latency limits

    result, settings = outcome.result, outcome.result["settings"]["backend"]
    assert result["requests"]["completed"] == result["requests"]["issued"] >= 4
    assert result["tokens"]["output"] == 8 * result["requests"]["completed"]
    assert [settings[key] for key in ("runner", "device", "dtype")] == ["torch", "cpu", "float32"]
    assert settings["draft_head"] == str(deepseek[0])
    assert len(result["speculation"]["acceptance_by_position"]) == 3
    assert not any("head" in deviation for deviation in result["deviations"])
    assert "transformers" not in outcome.err


def test_serve_gives_logprobs_and_states_and_holds_back_a_stop(deepseek):
    (folder, model), prompt = deepseek, [11, 12, 13]
    stop = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
    flags = "--runner=torch", "--dtype=fp32", "--delayed-sampling", "--enable-return-hidden-states"
    with Server(*flags, model=folder) as server:
        fields = {"prompt": prompt, "max_tokens": 6, "stop_token_ids": [stop]}
        assert server.one(**fields)["token_ids"] == [stop]
        choice = server.one(**fields, min_tokens=6, logprobs=1, return_hidden_states=True)

    reply = choice["token_ids"]
    states = model.model(torch.tensor([prompt + reply[:-1]])).last_hidden_state[0, -6:]
    logprobs = model.lm_head(states).log_softmax(-1)
    banned = torch.tensor([stop, tiny.EOS])
    assert reply == logprobs.index_fill(1, banned, -torch.inf).argmax(-1).tolist()
    ours = choice["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(ours, logprobs[range(6), reply], atol=2e-4)
    np.testing.assert_allclose(choice["hidden_states"], states[-1], atol=2e-4)
