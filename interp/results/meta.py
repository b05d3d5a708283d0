"""The record of how a result was made."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from numbers import Integral, Real
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

import pandas as pd

from interp.results.files import FORMAT_REVISION, FORMAT_VERSION

LIBRARIES = ("interp", "torch", "transformer-lens", "transformers", "numpy", "scipy", "pandas")
# How far into a function's closure its values are followed, and how many of them in each place.
DEEPEST, MOST_HELD = 4, 100_000


class Recorded(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def numbered(self) -> bool: ...
    def record(self) -> dict[str, Any]: ...


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def item_table(items: Sequence[Recorded]) -> pd.DataFrame:
    records = [json.dumps(item.record(), ensure_ascii=False) for item in items]
    return pd.DataFrame(
        {"id": [item.id for item in items], "record": records, "numbered": [item.numbered for item in items]}
    )


def columns_of(items: Sequence[Recorded]) -> dict[str, Any]:
    """Say which of the input's columns were read in which role, and which were only carried along."""
    read: dict[str, str] = {}
    carried: dict[str, None] = {}
    for item in items:
        read |= getattr(item, "read_as", {})
        unused = getattr(item, "unused", None)
        carried |= dict.fromkeys(getattr(item, "extra", {}) if unused is None else unused)
    return {"read": read, "unused": [name for name in carried if name not in read]}


def describe(probe: str, model: Mapping[str, Any], arguments: Mapping[str, Any], items: pd.DataFrame) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "format_revision": FORMAT_REVISION,
        "probe": probe,
        "complete": True,
        **_plain(model),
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
    inner, held = _held(function)
    simple = [value for value in held if isinstance(value, str | bytes | Real)]
    return f"{getattr(inner, '__qualname__', type(inner).__qualname__)}:{digest(repr(simple))}"


def _held(function: Any) -> tuple[object, list[object]]:
    held: list[object] = []
    while isinstance(function, partial):
        held += [*function.args, *function.keywords.values()]
        function = function.func
    if code := getattr(function, "__code__", None):
        held += [code.co_code, *code.co_names, *code.co_consts, *(function.__defaults__ or ())]
        # A name that is not bound yet has an empty cell.
        held += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        held += [function.__globals__.get(name) for name in code.co_names]
    return function, held


def all_held_by(function: Callable[..., object]) -> str:
    """A digest that also follows lists, dicts, arrays and other functions.

    These may change and leave the function's values alone, so a difference is only a reason to check.
    """
    seen: list[object] = []

    def follow(value: Any, depth: int) -> None:
        if len(seen) > MOST_HELD or isinstance(value, type | ModuleType):
            return
        if isinstance(value, str | bytes | Real):
            seen.append(value)
        elif hasattr(value, "tolist") and hasattr(value, "shape"):
            seen.append(value.tolist() if math.prod(value.shape) <= MOST_HELD else tuple(value.shape))
        elif depth < DEEPEST:
            for member in _members(value):
                follow(member, depth + 1)

    follow(function, 0)
    return digest(repr(seen))


def _members(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return value if isinstance(value, list | tuple) else sorted(value, key=repr)
    if isinstance(value, FunctionType | MethodType | partial):
        return [
            *_held(value)[1],
            getattr(value, "__self__", None),
            *(getattr(value, "__kwdefaults__", None) or {}).values(),
        ]
    return list(getattr(value, "__dict__", {}).values())
