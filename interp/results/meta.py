"""The record of how a result was made."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from numbers import Integral, Real
from typing import Any

import pandas as pd

from interp.results.files import FORMAT_VERSION

LIBRARIES = ("interp", "torch", "transformer-lens", "transformers", "numpy", "scipy", "pandas")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def item_table(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {"id": [r["id"] for r in records], "record": [json.dumps(r, ensure_ascii=False) for r in records]}
    )


def describe(probe: str, model: Mapping[str, Any], arguments: Mapping[str, Any], items: pd.DataFrame) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "probe": probe,
        "complete": True,
        **model,
        "arguments": {name: _plain(value) for name, value in arguments.items()},
        "seed": _plain(arguments.get("seed")),
        "items": len(items),
        "input_hash": digest("\n".join(items["record"])),
        "versions": dict(_versions()),
    }


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def _plain(value: object) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if callable(value):
        return _function(value)
    return [_plain(entry) for entry in value] if isinstance(value, Iterable) else str(value)


def _function(function: Callable[..., object]) -> str:
    """A name, and a digest of the code and of the simple values that it holds, to tell two metrics apart."""
    held: list[object] = []
    while isinstance(function, partial):
        held += [*function.args, *function.keywords.values()]
        function = function.func
    if code := getattr(function, "__code__", None):
        held += [code.co_code, *code.co_names, *code.co_consts, *(function.__defaults__ or ())]
        held += [cell.cell_contents for cell in function.__closure__ or ()]
        held += [function.__globals__.get(name) for name in code.co_names]
    simple = [value for value in held if isinstance(value, str | bytes | Real)]
    return f"{getattr(function, '__qualname__', type(function).__qualname__)}:{digest(repr(simple))}"
