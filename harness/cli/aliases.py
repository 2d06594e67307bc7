"""The flags of MLPerf's references, `vllm bench serve` and aiperf, so that commands carry over."""

import argparse
from collections.abc import Mapping
from typing import Any, NoReturn

from loadgen_harness.console import warn
from loadgen_harness.flags import Positive, PositiveOrZero, argument_type

_ALIASES = {
    "benchmark": ["--lg-model-name"],
    "model": ["--model-path"],
    "dataset": ["--dataset-path", "--input-file"],
    "samples": ["--total-sample-count", "--num-samples", "--max-samples"],
    "output_dir": ["--output-log-dir", "--log-dir"],
    "max_batch_size": ["--batch-size"],
    "url": ["--server-url"],
}
_WITHOUT_EFFECT = {
    "--tensor-parallel-size": "it is a setting of the server",
    "--num-workers": "requests need no workers; --max-concurrency limits them",
    "--timeout": "see --stall-timeout",
    "--mlperf-conf": "--benchmark and --round stand for that file",
    "--output-file": "the replies are in requests.jsonl of an accuracy run",
}
_SWITCHES_WITHOUT_EFFECT = {
    "--vllm": "to measure vLLM, give the --url of its server",
    "--enable-log-trace": "requests.jsonl has the times of every request",
}
# To go on without these would measure something else than was asked for.
_REFUSED = {
    "--audit-conf": "name the test with --compliance, which has its settings",
    "--generation-config": "give --max-new-tokens, or set [sampling] in a --benchmark file",
}

# The rest are those of `vllm bench serve` and aiperf, which `bench` and `sweep` take.
_PEERS_ALIASES = {
    "url": ["--base-url", "-u"],
    "model": ["-m", "--model-names"],
    "api_model_name": ["--served-model-name"],
    "seed": ["--random-seed"],
    "output_dir": ["--result-dir", "--artifact-dir", "--output-artifact-dir"],
    "requests": ["--num-prompts", "--request-count", "--conversation-num", "--num-sessions"],
    "duration": ["--benchmark-duration"],
    "warmup": ["--warmup-duration"],
    "ramp": ["--concurrency-ramp-duration", "--request-rate-ramp-duration"],
    "burstiness": ["--arrival-smoothness", "--vllm-burstiness"],
    "replay": ["--fixed-schedule"],
    "speedup": ["--synthesis-speedup-ratio"],
    "block_size": ["--isl-block-size", "--timed-trace-chunk-hash-size"],
    "input_len": ["--random-input-len", "--synthetic-input-tokens-mean"],
    "output_len": ["--random-output-len", "--output-tokens-mean"],
    "shared_prefix_len": ["--random-prefix-len", "--prefix-prompt-length"],
    "prefix_groups": ["--num-prefix-prompts"],
    "turns": ["--conversation-turn-mean"],
}
_PEERS_WITHOUT_EFFECT = {
    "--dataset-name": "--dataset is recognised by its content, and --isl makes random prompts",
    "--custom-dataset-type": "--dataset is recognised by its content",
    "--percentile-metrics": "every metric is reported",
    "--metric-percentiles": "p50, p90, p95 and p99 are reported, and requests.jsonl has the rest",
    "--result-filename": "`export --format vllm` writes that file",
}
_PEERS_SWITCHES_WITHOUT_EFFECT = {
    "--streaming": "replies are always streamed",
    "--save-result": "every run is saved, and `export --format vllm` writes vLLM's file",
    "--save-detailed": "requests.jsonl has the times of every request",
    "--disable-tqdm": "the progress bar is shown only on a terminal",
}
_PEERS_REFUSED = {
    "--random-range-ratio": "vLLM and SGLang read it differently; give a range, as --isl 512-1536",
    "--isl-stddev": "give it after the mean, as --isl 1024~200",
    "--osl-stddev": "give it after the mean, as --osl 128~20",
    "--num-warmups": "give --warmup in seconds",
    "--warmup-request-count": "give --warmup in seconds",
    "--host": "give the server's --url",
    "--port": "give the server's --url",
}
_GOODPUT_KEYS = {
    **dict.fromkeys(("ttft", "time_to_first_token"), "ttft_limit_ms"),
    **dict.fromkeys(("tpot", "inter_token_latency"), "tpot_limit_ms"),  # aiperf's ITL is our TPOT.
    **dict.fromkeys(("e2el", "request_latency"), "latency_limit_ms"),
}
_APIS = {"chat": "chat", "/v1/chat/completions": "chat", "/v1/completions": "completions"}


class _Goodput(argparse.Action):
    def __call__(self, _: object, given: argparse.Namespace, values: Any, *__: object) -> None:
        for name, _, limit in (pair.partition(":") for pair in " ".join(values).split()):
            try:
                setattr(given, _GOODPUT_KEYS[name], argument_type(Positive)(limit))
            except (KeyError, argparse.ArgumentTypeError):
                raise argparse.ArgumentError(
                    self, "needs limits in ms, such as ttft:500 tpot:50 e2el:9000"
                ) from None


class _WithoutEffect(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        warn(f"{self.option_strings[0]} has no effect: {self.const}")


class _Refused(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.error(f"{self.option_strings[0]} is not supported: {self.const}")


def add_aliases(parser: argparse.ArgumentParser, actions: Mapping[str, argparse.Action]) -> None:
    """Add hidden spellings for those of the `actions` that have any."""
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    is_bench = "request_rate" in actions
    for aliases in (_ALIASES, _PEERS_ALIASES) if is_bench else (_ALIASES,):
        for key in aliases.keys() & actions.keys():
            own = actions[key]
            typed: dict[str, Any] = {} if own.nargs == 0 else {"type": own.type or str}
            for spelling in aliases[key]:
                parser.add_argument(spelling, dest=key, action=type(own), **typed, **hidden)
    if "url" not in actions:
        return
    parser.add_argument("--api-key", type=_refuse_key, **hidden)
    others = [_WITHOUT_EFFECT, _SWITCHES_WITHOUT_EFFECT, _REFUSED]
    if is_bench:
        peers = (_PEERS_WITHOUT_EFFECT, _PEERS_SWITCHES_WITHOUT_EFFECT, _PEERS_REFUSED)
        others = [own | more for own, more in zip(others, peers, strict=True)]
        _add_converted(parser, actions, hidden)
    elif "scenario" in actions:
        reason = "`loadgen-harness bench` has a closed loop and arrival rates, without LoadGen"
        others[2] = _REFUSED | dict.fromkeys(("--concurrency", "--request-rate"), reason)
    kinds = ((_WithoutEffect, 1), (_WithoutEffect, 0), (_Refused, 1))
    for reasons, (action, nargs) in zip(others, kinds, strict=True):
        for flag, reason in reasons.items():
            parser.add_argument(flag, action=action, nargs=nargs, const=reason, **hidden)


def _add_converted(
    parser: argparse.ArgumentParser, actions: Mapping[str, Any], hidden: Mapping[str, Any]
) -> None:
    """Add the peers' flags whose values we write in another way."""

    def seconds(ms: str) -> float:
        return float(argument_type(PositiveOrZero)(ms) / 1000)

    def api(text: str) -> object:
        return actions["api"].type(_APIS.get(text, text))

    parser.add_argument("--goodput", action=_Goodput, nargs="+", **hidden)
    parser.add_argument("--conversation-turn-delay-mean", dest="think_time", type=seconds, **hidden)
    parser.add_argument("--endpoint", "--endpoint-type", dest="api", type=api, **hidden)


def _refuse_key(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError("a command line is no place for a key; set OPENAI_API_KEY")
