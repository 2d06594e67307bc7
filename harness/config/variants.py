"""Turn --vary into one sweep's spec for each combination of values."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from harness.config.backend import resolve_serving, secrets_of
from harness.config.plan import RunPlan
from loadgen_harness.console import say
from loadgen_harness.errors import SetupError, did_you_mean
from loadgen_harness.flags import convert, flags_of, spelled
from loadgen_harness.secrets import hide, protect
from loadgen_harness.spec import LimitSpec, SweepSpec
from loadgen_harness.varied import split_vary

_DRAFTING = ("speculative_steps", "draft_head", "draft_layers", "draft_vocab_size", "draft_tree")
_MAY_SWITCH_SPECULATION = (*_DRAFTING, "prompt_lookup", "url", "launch", "backend", "extra_body")
# fmt: off
_NOT_VARIABLE = {
    "vary", "repeats", "lossless_prompts", "output_dir", "title", "resume", "scenario", "mode",
    "round", "user_conf", "target_qps", "ready_timeout", "stall_timeout", "reference_column",
    *(each.name for each in fields(LimitSpec)),
}
# fmt: on
_MOST_VARIANTS = 256
_LONGEST_LABEL = 24
_SECOND_SHELL = re.compile(r"\$\(|`|<<|(^|\s)#|\b(eval|ssh)\s|sh\s+(-\w+\s+)*-\w*c\s")
"""What makes a shell read a value again, or by other rules than those that `_filled` follows."""


@dataclass(frozen=True, slots=True)
class VariedFlag:
    name: str
    key: str | None
    """The field of the spec. None for a placeholder in --launch."""
    texts: Sequence[str]

    @property
    def may_switch_speculation(self) -> bool:
        return self.key is None or self.key in _MAY_SWITCH_SPECULATION

    def label(self, index: int) -> str:
        shown = list(map(hide, self.texts))
        if len(shown[index]) > _LONGEST_LABEL or shown.count(shown[index]) > 1:
            return f"{self.name} #{index + 1}"
        return f"{self.name}={shown[index] or '(none)'}"

    def folder(self, index: int) -> str:
        """Name a folder by the value, or by its place if any value is unfit for a name."""
        is_fit = all(re.fullmatch(r"[\w.~-]{1,24}", hide(text), re.ASCII) for text in self.texts)
        return f"{self.name}-{self.texts[index] if is_fit else index + 1}"


@dataclass(frozen=True, slots=True)
class Combination:
    name: str
    label: str
    values: dict[str, str]
    """As they may be shown, without secrets."""
    varied: Sequence[VariedFlag]
    choice: tuple[int, ...]
    """The index of its value of each varied flag."""
    spec: SweepSpec

    @property
    def keys(self) -> set[str | None]:
        return {each.key for each in self.varied}

    def differences(self, other: "Combination") -> list[VariedFlag]:
        choices = zip(self.varied, self.choice, other.choice, strict=True)
        return [each for each, own, theirs in choices if own != theirs]


def read_varied(spec: SweepSpec) -> list[VariedFlag]:
    flags, varied = flags_of(SweepSpec), list[VariedFlag]()
    keys = {alias: key for key, (_, each) in flags.items() for alias in (key, *each.aliases)}
    for name, texts in map(split_vary, spec.vary):
        is_placeholder = bool(_placeholder([name]).search(spec.launch or ""))
        key = None if is_placeholder else keys.get(name.replace("-", "_"))
        if not is_placeholder:
            _check_variable(spec, name, key, [alias.replace("_", "-") for alias in keys])
        if any(each.name == name or (key and each.key == key) for each in varied):
            raise SetupError(f"--vary names {name} twice. List all its values in one.")
        values = [_converted(key, text) if key else text for text in texts]
        if any(value in values[:index] for index, value in enumerate(values)):
            raise SetupError(f"--vary {name} has a value twice. --repeats repeats a measurement.")
        varied.append(VariedFlag(name, key, texts))
    if (count := math.prod(len(each.texts) for each in varied)) > _MOST_VARIANTS:
        raise SetupError(f"--vary makes {count:,} combinations, and the most is {_MOST_VARIANTS}.")
    return varied


def _check_variable(spec: SweepSpec, name: str, key: str | None, names: Sequence[str]) -> None:
    if key is None:
        advice = did_you_mean(name, names) or f"a server's own flag needs {{{name}}} in --launch."
        raise SetupError(f"--vary {name}: is neither a flag of sweep nor a placeholder; {advice}")
    if key in ("concurrency", "max_concurrency"):
        raise SetupError(f"--vary {name}: a sweep varies that itself. Give --concurrency N,N,...")
    if key in _NOT_VARIABLE:
        raise SetupError(f"--vary {name}: that flag must be the same for the whole experiment.")
    if getattr(spec, key) != getattr(SweepSpec, key):
        raise SetupError(f"{spelled(key)} is both given and varied. Keep one.")


def _converted(key: str, text: str) -> Any:
    """Read a value as the command line would. A switch takes true or false, and a list JSON."""
    hint, flag = flags_of(SweepSpec)[key]
    value: Any = text
    if hint in (bool, bool | None):
        value = {"true": True, "on": True, "false": False, "off": False}.get(text.lower(), text)
    elif text.startswith("[") and "tuple" in str(hint):
        with suppress(ValueError):
            value = json.loads(text)
    try:
        return convert(hint, flag, value, is_text=not text.startswith("~/"))
    except ValueError as error:
        raise SetupError(f"--vary: a value of {spelled(key)} {error}.") from None


def combine(spec: SweepSpec, varied: Sequence[VariedFlag]) -> list[Combination]:
    """Make every combination, with the first flag changing fastest. Protect their secrets."""
    plain = replace(spec, vary=(), repeats=None, lossless_prompts=None)
    ranges = (range(len(each.texts)) for each in reversed(varied))
    choices = [choice[::-1] for choice in itertools.product(*ranges)]
    specs = [_spec_of(plain, varied, choice) for choice in choices]
    protect(secret for each in (spec, *specs) for secret in secrets_of(each))
    drafting = any(each.key in _DRAFTING for each in varied)
    if drafting and all(_leaves_lookup_to_the_engine(each) for each in specs):
        say(
            "Prompt lookup is off, so that only the draft head is measured. --prompt-lookup adds it"
        )
        specs = [replace(each, prompt_lookup=False) for each in specs]
    combinations = []
    for choice, own in zip(choices, specs, strict=True):
        chosen = list(zip(varied, choice, strict=True))
        name = "_".join(each.folder(index) for each, index in chosen) or "."
        label = ", ".join(each.label(index) for each, index in chosen)
        values = {each.name: hide(each.texts[index]) for each, index in chosen}
        combinations.append(Combination(name, label, values, varied, choice, own))
    return combinations


def _leaves_lookup_to_the_engine(spec: SweepSpec) -> bool:
    return spec.prompt_lookup is None and resolve_serving(spec).backend == "local"


def _spec_of(spec: SweepSpec, varied: Sequence[VariedFlag], choice: Sequence[int]) -> SweepSpec:
    chosen = [(each, each.texts[index]) for each, index in zip(varied, choice, strict=True)]
    changes = {each.key: _converted(each.key, text) for each, text in chosen if each.key}
    if texts := {each.name: text for each, text in chosen if each.key is None}:
        changes["launch"] = _filled(spec.launch or "", texts)
    return replace(spec, **changes)


def _placeholder(names: Sequence[str]) -> re.Pattern[str]:
    either = "|".join(name.replace("-", "[-_]") for name in names)
    return re.compile(rf"(?<![$\\])\{{({either})\}}")


def _filled(command: str, texts: Mapping[str, str]) -> str:
    """Put each value in, quoted for where it stands, so that the shell takes it as text."""

    def fill(found: re.Match[str]) -> str:
        name = found[1].replace("_", "-")
        text, quote = texts[name], _open_quote(command[: found.start()])
        if "\0" in text:
            raise SetupError(f"--vary {name}: a value holds a NUL character.")
        if not text or shlex.quote(text) == text:
            return text
        if second := _SECOND_SHELL.search(command):
            raise SetupError(
                f"--vary {name}: a value has spaces or punctuation, which the shell could take "
                f"for code, since --launch has {second[0].strip()!r}. Move that into a script, "
                f"and pass {{{name}}} as its argument."
            )
        return quote + shlex.quote(text) + quote

    return _placeholder(list(texts)).sub(fill, command)


def _open_quote(start: str) -> str:
    """Return the quote that is open after the start of a command, if one is."""
    return re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*"|(['"]).*|.""", r"\1", start, flags=re.DOTALL)


def check_effect(varied: Sequence[VariedFlag], plans: Sequence[RunPlan]) -> None:
    """Refuse a flag that changes nothing in any combination: its ratios would be noise."""
    for each in varied:
        whys = [next(_why_idle(each.key, plan), None) if each.key else None for plan in plans]
        if all(whys):
            advice = f" To vary a server's flag, put {{{each.name}}} in --launch."
            is_server = plans[0].serving.urls
            raise SetupError(f"--vary {each.name}: {whys[0]}.{advice if is_server else ''}")


def _why_idle(key: str, plan: RunPlan) -> Iterator[str]:
    if key in ("speculative_steps", "context_length") and plan.serving.urls:
        yield f"{spelled(key)} only declares a server's setting, and does not change it"
    yield from (text for text in plan.warnings if text.startswith(f"{spelled(key)} "))
