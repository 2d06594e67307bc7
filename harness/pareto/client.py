"""Make a curve's runs with MLCommons' reference client, unmodified, and read what it wrote."""

import hashlib
import json
import re
import shlex
import shutil
import signal
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from dataset import load_tokenizer
from harness.config.backend import BackendMaker
from harness.config.bench import BenchPlan, resolve_bench
from harness.config.deviations import deviations
from harness.execution.session import open_session
from harness.interrupts import stop_signals
from harness.pareto.bundle import check_bundle_of, read_system, write_bundle
from harness.pareto.client_runs import ClientRunner, PassSize, is_timed, literal
from harness.pareto.plan import plan_curve
from harness.pareto.record import claimed, recording
from harness.results.client_run import CLIENT
from harness.tasks import run_interruptibly
from loadgen_harness.benchmarks import load_benchmark
from loadgen_harness.client_events import (
    AGENTIC,
    nested,
    read_yaml_object,
)
from loadgen_harness.config import write_config
from loadgen_harness.console import say, show, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.files import write_lines
from loadgen_harness.flags import spelled
from loadgen_harness.spec import BenchSpec, ParetoSpec

_NUMBER = re.compile(r"\s*-?[\d.]+\s*")
_ALWAYS_USED = {"benchmark", "url", "tokenizer", "output_dir", "title", "duration", "concurrency"}
_ALWAYS_USED |= {"max_concurrency"}
_USED_FOR_OUR_SAMPLES = {
    *("model", "api_model_name", "dataset", "prompt_column", "reference_column", "samples"),
    *("skip_samples", "max_input_tokens", "max_new_tokens", "overlong", "chat_template_kwargs"),
    *("temperature", "top_p", "top_k", "context_length", "backend", "ready_timeout"),
}


def drive_client(spec: ParetoSpec, make_backend: BackendMaker) -> tuple[bool, Path | None]:
    """Return whether every run is valid and the bundle passes, and the curve's folder."""
    command, system = _check_flags(spec), read_system(spec.system) if spec.system else None
    bench, base = None, {}
    if spec.client_config:
        base = _read_config(spec.client_config)
        samples = next(each for each in base["datasets"] if is_timed(each)).get("samples")
    elif (bench := resolve_bench(spec.point(1))).workload:
        raise SetupError("the client must read conversations itself. Give --client-config.")
    else:
        samples = len(bench.run.data.rows)
    is_agentic = nested(base, "settings", "load_pattern", "type") == AGENTIC
    can_score = bool(bench) or not all(map(is_timed, base["datasets"]))
    plan = plan_curve(
        spec, samples, is_agentic=is_agentic, has_accuracy=bool(spec.accuracy) and can_score
    )
    (show if spec.dry_run else say)(str(plan))
    name = load_benchmark(spec.benchmark).name
    if system is None:
        warn("without --system there is no bundle. It can be added later, with --resume")
    elif name not in plan.rules.models:
        models = ", ".join(plan.rules.models)
        warn(f"the bundle is named for --benchmark {name}, and Endpoints accepts only {models}")
    if spec.dry_run:
        return True, None
    with claimed(plan, name) as path:
        rows: list[str] = []
        if bench:
            making = _config_of_our_samples(bench, make_backend, path, bool(spec.accuracy))
            base, rows = run_interruptibly(making)
            for signum in stop_signals():  # The event loop has reset them.
                signal.signal(signum, signal.default_int_handler)
        params = base["model_params"]
        params["tokenizer_name"] = spec.tokenizer or params.get("tokenizer_name") or params["name"]
        tokenizer = load_tokenizer(params["tokenizer_name"])
        settings = yaml.safe_dump(params if rows else base | {"endpoint_config": None})
        digest = hashlib.sha256("".join([settings, *rows]).encode()).hexdigest()[:16]
        work = {"client's settings and data": digest, "--accuracy": bool(spec.accuracy)}
        with recording(
            plan,
            path,
            work,
            benchmark=name,
            backend=CLIENT,
            model=params["name"],
            deviations=deviations(bench.run) if bench else (),
        ) as at:
            write_config(spec, path, replace=spec.resume)
            if rows:
                write_lines(rows, path / "samples.jsonl")
            size = PassSize(len(rows), len(rows)) if rows else None
            runner = ClientRunner(at, command, base, tokenizer, size)
            for planned in plan.points:
                if not runner.measure(planned):
                    break
            at.judge()
            if system is not None and at.record.status != "failed":
                at.record.bundle = str(write_bundle(at, system).relative_to(path))
        has_passed = not at.record.bundle or check_bundle_of(at)
        return at.record.status == "valid" and has_passed, path


def _check_flags(spec: ParetoSpec) -> list[str]:
    """Refuse the flags that the client would not follow, and return its command."""
    used = _ALWAYS_USED | (set() if spec.client_config else _USED_FOR_OUR_SAMPLES)
    ours = {each.name for each in fields(BenchSpec)} | {"scorer", "livecodebench_tests"}
    for each in fields(spec):
        if each.name in ours - used and getattr(spec, each.name) != each.default:
            raise SetupError(
                f"the reference client does not follow {spelled(each.name)}. Leave it out, and "
                "put the client's own setting in --client-config."
            )
    if not spec.url:
        raise SetupError("--client needs the server's --url. `loadgen-harness serve` starts one.")
    try:
        command = shlex.split(spec.client or "")
    except ValueError as error:
        raise SetupError(f"--client is not a command: {error}.") from error
    if not (command and shutil.which(command[0])):
        raise SetupError(
            f"--client {spec.client!r} is not a program. Install mlcommons/endpoints in an "
            "environment of its own, and name its bin/inference-endpoint."
        )
    return command


def _read_config(path: Path) -> dict[str, Any]:
    config = read_yaml_object(path)
    datasets = config.get("datasets")
    timed = list(filter(is_timed, datasets)) if isinstance(datasets, list) else []
    if len(timed) != 1 or not isinstance(timed[0].get("samples") or 0, int):
        raise SetupError(f"{path}: needs one entry of type performance under `datasets`.")
    if not isinstance(nested(config, "model_params", "name"), str):
        raise SetupError(f"{path}: needs the served model's name as `model_params.name`.")
    settings = config.get("settings", {})
    parts = (settings, nested(settings, "runtime") or {}, config.get("endpoint_config", {}))
    if not all(isinstance(part, dict) for part in parts):
        raise SetupError(
            f"{path}: `settings`, its `runtime` and `endpoint_config` must be mappings."
        )
    is_agentic = nested(settings, "load_pattern", "type") == AGENTIC
    if is_agentic != isinstance(timed[0].get(AGENTIC), dict):
        raise SetupError(f"{path}: needs {AGENTIC} as its load pattern and in its data set, both.")
    if (key := nested(config, "endpoint_config", "api_key")) and not str(key).startswith("$"):
        raise SetupError(f"{path}: holds an api_key. Take it out, and set OPENAI_API_KEY.")
    if nested(settings, "warmup", "enabled"):
        raise SetupError(
            f"{path}: has a warm-up, which a bundle would have to declare. Take `settings.warmup` "
            "out: the steady window leaves out a slow start."
        )
    return config


async def _config_of_our_samples(
    bench: BenchPlan, make_backend: BackendMaker, path: Path, is_scored: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return settings that send the benchmark's samples as token ids, and their file's rows."""
    async with open_session(bench.run, make_backend(bench.run), path) as session:
        if session.tokenizer is None:
            raise SetupError(
                f"the client needs the tokenizer of {session.model}. Give --tokenizer."
            )
        run = session.adopt(bench.run)
        samples = (await session.workload(run)).samples
    warn(
        "without --client-config, the client scores replies by exact match with the reference, "
        "which is not the scorer of any MLPerf benchmark"
    )
    if is_scored and all(_NUMBER.fullmatch(each.reference or "") for each in samples):
        raise SetupError(
            "the client cannot score references that are all numbers by exact match. Give "
            "--no-accuracy, or a scorer of its own in --client-config."
        )
    rows = [{"input_tokens": each.input_ids, "reference": each.reference or ""} for each in samples]
    data, sampling = {"path": literal(str(path.absolute() / "samples.jsonl"))}, run.sampling
    scoring = {"eval_method": "string_match", "ground_truth": "reference"}
    config = {
        "model_params": {
            "name": session.info.model,
            "tokenizer_name": session.tokenizer_name,
            "max_new_tokens": run.data.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or None,
        },
        "datasets": [
            {"name": run.benchmark.name, "type": "performance", **data},
            {"name": f"{run.benchmark.name}-accuracy", "type": "accuracy", **data}
            | {"accuracy_config": scoring | {"extractor": "identity_extractor"}},
        ],
        "endpoint_config": {"api_type": "openai_completions"},
    }
    return config, list(map(json.dumps, rows))
