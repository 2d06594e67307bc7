"""Write finished runs, descriptions and READMEs into the official tree. Runs are only read."""

import json
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accuracy.scripts import script_of
from harness.report.text import markdown_text
from harness.submit.repeat import write_test01
from harness.submit.saved import SubmissionRun
from harness.submit.submission import NOT_STATED, Submission
from loadgen_harness.benchmarks import COMPLIANCE_TESTS
from loadgen_harness.files import write_lines
from loadgen_harness.imports import PACKAGES, ROOT
from loadgen_harness.mlperf_files import (
    ACCURACY_LOG,
    ACCURACY_TXT,
    DETAIL_LOG,
    SUMMARY_LOG,
    USER_CONF,
)
from submission_checker.accuracy import write_truncated
from submission_checker.descriptions import MEASUREMENT_FIELDS
from submission_checker.layout import README, ResultPaths

_MARK = "Written by `loadgen-harness submit`, which replaces this result when it is run again."
_JSON_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>`"}
"""These keep a name from ending its code fence or opening a tag, in any renderer."""
_HARNESS_FOLDER = "loadgen-harness"
_SOURCE_README = (
    f"The harness is in `../{_HARNESS_FOLDER}`. The README of each result has the settings and "
    "the software versions of its runs."
)
_DOCUMENTATION = (
    "# Documentation\n\n"
    "The runs were made and packaged with loadgen-harness. Each accuracy log is truncated, and "
    "the `accuracy.txt` beside it has the SHA-256 of the whole log, which the submitter keeps."
)


def tree_problems(
    submission: Submission, scenarios: Iterable[str], runs: Iterable[Path]
) -> Iterator[str]:
    """Yield the reasons why the tree cannot be written."""
    root = submission.paths.root
    if not (existing := next(path for path in (root, *root.parents) if path.exists())).is_dir():
        yield f"{existing} is a file, not a folder. Choose another --output-dir."
    for folder in runs:
        if folder.resolve().is_relative_to(root.resolve()):
            yield f"the runs in {folder} must lie outside the tree, {root}. Change one of the two."
    for paths in map(submission.result, scenarios):
        readme = paths.measurements / README
        is_ours = readme.is_file() and _MARK.encode() in readme.read_bytes()
        if not is_ours and any(path.is_file() for path in paths.folder.rglob("*")):
            yield (
                f"{paths.folder} holds a result that `submit` did not write. "
                "Move it away, or choose another --output-dir."
            )


def write_tree(submission: Submission, runs: Sequence[SubmissionRun]) -> None:
    """Write the runs into the tree, leaving its other results as they are."""
    paths, name = submission.paths, submission.benchmark.name
    _write_json(_system_description(submission, runs[0]), paths.system_json(submission.system))
    _write_once(_DOCUMENTATION, paths.documentation / README)
    _write_once(f"# {markdown_text(name)}\n\n{_SOURCE_README}", paths.source / name / README)
    _copy_source(paths.source / _HARNESS_FOLDER)
    if submission.definition:
        paths.definition(name).write_bytes(submission.definition.read_bytes())
    for scenario in dict.fromkeys(run.result.scenario for run in runs):
        its_runs = [run for run in runs if run.result.scenario == scenario]
        _write_result(submission, submission.result(scenario), its_runs)


def measurements_of(submission: Submission, run: SubmissionRun) -> dict[str, Any]:
    return measurements(submission, run.result.model, run.result.backend, run.backend_settings)


def _write_result(
    submission: Submission, paths: ResultPaths, runs: Sequence[SubmissionRun]
) -> None:
    # The README comes first, since it marks the result as ours.
    write_lines([_result_readme(submission, runs)], paths.measurements / README)
    _write_json(measurements_of(submission, runs[0]), paths.measurements_json)
    for folder in (paths.performance, paths.accuracy, *map(paths.compliance, COMPLIANCE_TESTS)):
        if folder.exists():
            shutil.rmtree(folder)
    for run in runs:
        if run.kind == "performance":
            _copy(run.folder, (DETAIL_LOG, SUMMARY_LOG), paths.performance)
            _copy(run.folder, (USER_CONF,), paths.measurements)
        elif run.kind == "accuracy":
            _copy(run.folder, (DETAIL_LOG, SUMMARY_LOG), paths.accuracy)
            if not run.lacks_scores and (run.folder / ACCURACY_LOG).is_file():
                scores = (run.folder / ACCURACY_TXT).read_text("utf-8", errors="replace")
                write_truncated(run.folder / ACCURACY_LOG, scores, paths.accuracy)
        elif run.kind == "TEST01":
            write_test01(run, runs, paths.compliance(run.kind))
        elif (run.folder / run.kind).is_dir():
            shutil.copytree(run.folder / run.kind, paths.compliance(run.kind))


def _copy(source: Path, names: Iterable[str], folder: Path) -> None:
    """Copy the files that exist. The checker reports a missing one."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def _copy_source(folder: Path) -> None:
    for package in PACKAGES:
        for pattern in ("*.py", "*.toml"):
            for path in list((ROOT / package).rglob(pattern)):
                _copy(path.parent, (path.name,), folder / path.parent.relative_to(ROOT))


def _write_json(values: Mapping[str, Any], path: Path) -> None:
    write_lines([json.dumps(values, indent=4)], path)


def _write_once(text: str, path: Path) -> None:
    """Write a file unless it exists, since the submitter may have added to it."""
    if not path.exists():
        write_lines([text], path)


def _system_description(submission: Submission, run: SubmissionRun) -> dict[str, Any]:
    backend, listed = run.result.backend, run.result.system.get("packages") or {}
    packages = {name: str(version) for name, version in listed.items() if version}
    versions = sorted({str(each["version"]) for each in run.endpoints if each.get("version")})
    if backend == "local":
        backend, versions = "mtp_engine of loadgen-harness", [packages.get("loadgen-harness", "")]
    stack = [f"Python {run.result.system.get('python')}", *map(" ".join, packages.items())]
    software = {
        "framework": f"{backend} {', '.join(versions)}".strip(),
        "other_software_stack": ", ".join(stack),
    }
    return dict(sorted((software | submission.fields).items()))


def measurements(
    submission: Submission, model: str, backend: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Fill in measurements.json. The weights' type is known only for the local engine."""
    fields = dict.fromkeys(MEASUREMENT_FIELDS, NOT_STATED)
    fields["starting_weights_filename"] = model
    if script_of(submission.benchmark.accuracy.scorer).log_holds == "ids":  # Not images or audio.
        fields["input_data_types"] = "int32"
    if backend == "local":
        types, transformation = "as in the checkpoint", "none"
        dtype = options.get("dtype")
        if options.get("quantization") not in (None, "none"):
            types, transformation = options["quantization"], "quantization"
        elif dtype and (options.get("runner") == "torch" or dtype != "float32"):
            types, transformation = dtype, f"loaded as {dtype}"
        fields |= {"weight_data_types": types, "weight_transformations": transformation}
        if model == submission.benchmark.model:
            fields["retraining"] = "no"
    return {name: submission.given.get(name, value) for name, value in fields.items()}


def _result_readme(submission: Submission, runs: Sequence[SubmissionRun]) -> str:
    title = f"{submission.benchmark.name} {runs[0].result.scenario} on {submission.system}"
    return "\n\n".join(
        [
            f"# {markdown_text(title)}",
            _MARK,
            *(part for run in runs for part in _run_section(submission, run)),
        ]
    )


def _run_section(submission: Submission, run: SubmissionRun) -> Iterator[str]:
    result = run.result
    benchmark = submission.benchmark.name
    if submission.definition:
        benchmark = str(submission.paths.definition(benchmark).relative_to(submission.paths.folder))
    command = ["loadgen-harness", "run", "--benchmark", benchmark]
    command += ["--round", submission.paths.round.name, "--scenario", result.scenario]
    command += ["--compliance" if result.compliance else "--mode", run.kind]
    yield f"## {markdown_text(run.kind)}: {result.status}"
    notes = [f"- Cause: {text}" for text in result.reasons]
    notes += [f"- Deviation: {text}" for text in result.deviations]
    notes += [f"- Warning: {text}" for text in result.warnings]
    yield "\n".join(map(markdown_text, notes)) or "It follows the benchmark's rules."
    yield "To repeat it, give this command the backend, the data and the load below."
    yield f"    {shlex.join(command)}"
    settings = {"backend_name": result.backend, "model": result.model, **result.settings}
    text = json.dumps(settings | {"system": result.system}, indent=2)
    yield f"```json\n{text.translate(_JSON_ESCAPES)}\n```"
