"""Match a reply's calls against the expected ones, by the rules of BFCL's AST checker."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accuracy.bfcl.calls import FunctionCall
from accuracy.bfcl.languages import CallLanguage

_OPTIONAL = ""
"""Among a parameter's allowed values, it means that the parameter may be left out."""
_IGNORED = str.maketrans("'", '"', " ,./-_*^")


@dataclass(frozen=True, slots=True)
class ExpectedCall:
    name: str
    """The name as it was sent, with underscores for dots."""
    allowed: Mapping[str, list[Any]]
    """The right values of each parameter."""
    declared: Mapping[str, tuple[str, str]]
    """Each parameter's type, and that of its items if it is a list."""
    required: Sequence[str]


def mismatch(
    calls: Sequence[FunctionCall], expected: Sequence[ExpectedCall], language: CallLanguage
) -> str | None:
    """Say why the calls are wrong, or return None. Each expected call takes the first that fits."""
    if len(calls) != len(expected):
        return f"calls made: {len(calls)}, expected: {len(expected)}"
    left = list(calls)
    for wanted in expected:
        reasons = {
            at: _argument_mismatch(call.arguments, wanted, language)
            for at, call in enumerate(left)
            if call.name == wanted.name
        }
        fitting = [at for at, reason in reasons.items() if reason is None]
        if not fitting:
            return f"{wanted.name}: {next(iter(reasons.values()), 'is not called')}"
        del left[fitting[0]]
    return None


def _argument_mismatch(arguments: Any, wanted: ExpectedCall, language: CallLanguage) -> str | None:
    if not isinstance(arguments, dict):
        return "its arguments cannot be read as an object"
    needed = (name for name, allowed in wanted.allowed.items() if _OPTIONAL not in allowed)
    for name in (*wanted.required, *needed):
        if name not in arguments:
            return f"`{name}` is missing"
    for name, given in arguments.items():
        if name not in wanted.declared or name not in wanted.allowed:
            return f"`{name:.60}` is not expected"
        declared, of_items = wanted.declared[name]
        kind, value = language.types[declared], given
        if language.read:
            if not isinstance(given, str):
                return f"`{name}` must be source code in a string"
            value = language.read(given, declared, of_items)
        elif kind is float and type(given) is int:
            with suppress(OverflowError):
                value = float(given)
        if not _is_allowed(value, wanted.allowed[name], kind, language.types.get(of_items)):
            return f"`{name}` is {given!r:.80}, not one of {wanted.allowed[name]!r:.200}"
    return None


def _is_allowed(value: Any, allowed: list[Any], kind: type, item_kind: type | None) -> bool:
    if type(value) is not kind:
        return type(value) is _kind_of(allowed) and value in allowed
    if item_kind and not any(_has_items_of(item_kind, value, option) for option in allowed):
        return False
    if _kind_of(allowed) not in (kind, None):  # The answer is a variable's name, so it is exact.
        return value in allowed
    if isinstance(value, dict):
        return any(_is_allowed_object(value, option) for option in allowed)
    if not isinstance(value, list):
        return _is_among(value, allowed)
    # `_OPTIONAL` has no items, so it also allows an empty list.
    options = (each for each in allowed if isinstance(each, list | str) and len(each) == len(value))
    if item_kind is dict:
        return any(all(map(_is_allowed_object, value, option)) for option in options)
    return any(list(map(_folded, value)) == list(map(_folded, option)) for option in options)


def _kind_of(allowed: list[Any]) -> type | None:
    return next((type(option) for option in allowed if option != _OPTIONAL), None)


def _has_items_of(kind: type, items: Any, option: Any) -> bool:
    if not isinstance(option, list):
        return True
    return all(type(item) in (kind, _kind_of(option)) for item in items)


def _is_allowed_object(value: Any, option: Any) -> bool:
    """Compare an object with one that lists the allowed values of each key."""
    if not (isinstance(value, dict) and isinstance(option, dict)) or value.keys() - option.keys():
        return False
    return all(
        isinstance(allowed, list | str)
        and (_is_among(value[key], allowed) if key in value else _OPTIONAL in allowed)
        for key, allowed in option.items()
    )


def _is_among(value: Any, allowed: Sequence[Any]) -> bool:
    return _folded(value) in map(_folded, allowed)


def _folded(value: Any) -> Any:
    return value.translate(_IGNORED).lower() if isinstance(value, str) else value
