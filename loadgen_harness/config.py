"""Config files: read the one that --config names, and write the one that repeats a run."""

import argparse
import json
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from loadgen_harness import arguments
from loadgen_harness.console import warn
from loadgen_harness.errors import SetupError
from loadgen_harness.files import read_toml, write_lines
from loadgen_harness.flags import Spec, convert_keys, flags_of, spelled
from loadgen_harness.folder import CONFIG
from loadgen_harness.secrets import (
    HIDDEN,
    hide,
    hide_in_command,
    hide_in_header,
    hide_in_url,
    without_secrets,
)
from loadgen_harness.varied import join_vary, split_vary

S = TypeVar("S", bound=Spec)

FORMAT = 1
_SECOND_NAME = "config.run.toml"
"""The file to write if the folder already has a config.toml of the user's."""
_NOT_REPEATED = ("output_dir", "runs_dir", "resume", "retry_invalid")
"""A run never overwrites another, so its repetition needs a folder of its own."""


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=arguments.path,
        metavar="FILE.toml",
        help="flags from a file, with underscores in their names; a flag given here beats it",
    )


def make_spec(kind: type[S], given: Mapping[str, Any], config: Path | None) -> S:
    """Make a spec of converted flags or keywords, and of the config file that they beat."""
    names = {each.name for each in fields(kind)}
    given = {key: value for key, value in given.items() if key in names}
    if config is None:
        return kind.of(given)
    table = read_toml(config)
    if (found := table.pop("format", FORMAT)) != FORMAT:
        raise SetupError(f"{config}: has format {found!r}; this version reads only {FORMAT}.")
    values = convert_keys(kind, table, str(config))
    values = _with_paths_from(config.parent, kind, values, values | given)
    kept = {key: _usable(config, kind, key, v) for key, v in values.items() if key not in given}
    return kind.of(kept, given)


def _usable(config: Path, kind: type, key: str, value: Any) -> Any:
    """Refuse a value that has *** in place of a secret. Such a header is only left out."""
    if not flags_of(kind)[key][1].secret or HIDDEN not in str(value):
        return value
    if key != "header":
        raise SetupError(
            f"{config}: `{key}` has {HIDDEN} in place of a secret. Give {spelled(key)} in full."
        )
    for name in (text.partition("=")[0] for text in value if HIDDEN in text):
        warn(f"{config} lacks the value of the header {name}, so it is not sent. Give --header")
    return tuple(text for text in value if HIDDEN not in text)


def _with_paths_from(
    folder: Path, kind: type, values: Mapping[str, Any], merged: Mapping[str, Any]
) -> dict[str, Any]:
    """Make each relative path in `values` start at `folder`. `merged` has all the flags."""
    is_served_name = (merged.get("url") or merged.get("launch")) and not merged.get(
        "api_model_name"
    )

    def moved(key: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(moved(key, item) for item in value)
        if isinstance(value, Path):
            return folder / value
        if key == "vary":
            name, texts = split_vary(value)
            if (key := name.replace("-", "_")) not in flags_of(kind) or key == "vary":
                return value
            return join_vary(name, [text and moved(key, text) for text in texts])
        if (is_path := flags_of(kind)[key][1].is_path) is None:
            return value
        if key == "model" and is_served_name:
            return value
        # A Hugging Face name has a slash too, and a benchmark's may have a dot.
        looks_so = r"\.\.?(/|$)" if is_path is Path.is_dir else r".*(/|\.[a-zA-Z]+$)"
        path = moved(key, Path(value))
        is_there = os.path.exists(path) and is_path(path)  # noqa: PTH110  # Path's own may raise.
        return str(path.absolute()) if re.match(looks_so, value) or is_there else value

    return {key: moved(key, value) for key, value in values.items()}


def write_config(spec: Spec, folder: Path, *, replace: bool = False) -> None:
    """Write the config that repeats `spec` from any working folder, without its secrets."""
    import tomli_w

    values = {
        each.name: value
        for each in fields(spec)
        if each.name not in _NOT_REPEATED
        and ((value := getattr(spec, each.name)) != each.default or each.name == "benchmark")
    }
    values = _with_paths_from(Path.cwd(), type(spec), values, values)
    table = {key: _stored(key, values[key]) for key in sorted(values)}
    header = f"# To repeat this: loadgen-harness {spec.COMMAND} --config FILE\n"
    path = folder / CONFIG
    if path.exists() and not (replace and path.read_bytes().startswith(header.encode())):
        path = folder / _SECOND_NAME
    text = header + tomli_w.dumps({"format": FORMAT, **table})
    write_lines([text.rstrip("\n").encode(errors="replace").decode()], path)


def _stored(key: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return [_stored(key, item) for item in value]
    match key:
        case "header":
            return hide_in_header(value)
        case "url":
            return hide_in_url(value)
        case "vary":
            return hide(value)
        case "launch":
            return hide_in_command(value)
        case "extra_body" | "chat_template_kwargs":
            value = without_secrets(value)
    if isinstance(value, dict):
        return json.dumps(value)  # TOML has no null.
    return str(value) if isinstance(value, Path) else value
