"""Read and write the value of --vary: a name, `=`, and values between commas."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)
_QUOTE_IT = 'Write a value with commas, quotes or odd brackets as a JSON string: "a,b"'


def parse_vary(given: Any) -> list[str]:
    """Read NAME=A,B, a list of those, or a table of lists."""
    if isinstance(given, Mapping):
        if not all(isinstance(values, list | tuple | range) for values in given.values()):
            raise ValueError("needs a list of values for each name")
        given = [join_vary(name, list(map(_text, values))) for name, values in given.items()]
    return [join_vary(*split_vary(str(t))) for t in (given if isinstance(given, list) else [given])]


def split_vary(text: str) -> tuple[str, list[str]]:
    """Return the name and the values. A comma within brackets or double quotes does not split."""
    if not (found := re.fullmatch(r"-*([A-Za-z][\w-]*) *=(.*)", text, re.ASCII | re.DOTALL)):
        raise ValueError("needs FLAG=A,B,..., such as speculative-steps=0,1,3")
    name, values, depth = found[1].replace("_", "-"), [""], 0
    for piece in _PIECE.findall(found[2]):
        depth += (piece in "[{") - (piece in "]}")
        if depth < 0 or piece == '"':
            raise ValueError(f"has a stray {piece} in {name}. {_QUOTE_IT}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    if depth:
        raise ValueError(f"has an unclosed bracket in {name}. {_QUOTE_IT}")
    if len(values) < 2:
        raise ValueError(f"needs two or more values of {name}, with commas between them")
    try:
        return name, [json.loads(v) if v.startswith('"') else v for v in map(str.strip, values)]
    except ValueError:
        raise ValueError(f"has a badly quoted value of {name}. {_QUOTE_IT}") from None


def join_vary(name: str, values: Sequence[str]) -> str:
    """Write what `split_vary` reads back."""
    plain = r'[^\s,"{}\[\]]*'
    quoted = (v if re.fullmatch(plain, v) else json.dumps(v, ensure_ascii=False) for v in values)
    return f"{name}={','.join(quoted)}"


def _text(value: object) -> str:
    if isinstance(value, bool | dict | list | tuple):
        return json.dumps(value, default=str)
    return "" if value is None else str(value)
