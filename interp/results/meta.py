"""Writing `meta`, the record of how a result was made, and telling whether two such records are of the same call."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from numbers import Integral, Real
from types import CellType
from typing import Any, Protocol

import pandas as pd

from interp.results.files import FORMAT_REVISION, FORMAT_VERSION

LIBRARIES = ("interp", "torch", "transformer-lens", "transformers", "numpy", "scipy", "pandas")
# The entries that may differ between two runs of the same call, as long as their rows come out the same.
FREE = (
    *("complete", "versions", "tables", "files", "format_revision", "upgraded_from", "shown", "columns"),
    *("seed", "items", "revision", "model", "kinds", "engine", "date", "setting", "variance_explained", "unmeasured"),
)
# What a message calls the entries whose values are digests, which would tell a reader nothing.
NAMES = {
    "input_hash": "the input",
    "weights": "the model's weights",
    "weights_checksum": "the model's weights",
    "vector": "the edit's vector",
    "function": "the function",
    "edits": "the model's edits",
    "source": "the source",
    "source_checksum": "the source",
    "source_hooks": "the source",
    "bases": "the basis",
}


class Recorded(Protocol):
    """An item of any kind. It is `numbered` if its id is only its row's number."""

    @property
    def id(self) -> str: ...
    @property
    def numbered(self) -> bool: ...
    @property
    def read_as(self) -> Mapping[str, str]: ...
    @property
    def unused(self) -> Sequence[str] | None: ...
    @property
    def extra(self) -> Mapping[str, str]: ...
    def record(self) -> dict[str, Any]: ...


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def item_table(items: Sequence[Recorded]) -> pd.DataFrame:
    """Make the table "items" that every result has, with each item as JSON."""
    records = [json.dumps(item.record(), ensure_ascii=False) for item in items]
    return pd.DataFrame(
        {"id": [item.id for item in items], "record": records, "numbered": [item.numbered for item in items]}
    )


def columns_of(items: Sequence[Recorded]) -> dict[str, Any]:
    """Say which of the input's columns were read in which role, and which were only carried along."""
    read: dict[str, str] = {}
    carried: dict[str, None] = {}
    for item in items:
        read |= item.read_as
        # An item that came from no table has no headers, but may have columns of its own.
        carried |= dict.fromkeys(item.extra if item.unused is None else item.unused)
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
    """Turn an argument into what JSON can hold."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if callable(value):
        return _function(value)
    return [_plain(entry) for entry in value] if isinstance(value, Iterable) else str(value)


def _function(function: Any) -> str:
    """Name a function, with a digest of its own code and simple values, so that two lambdas can be told apart.

    Equal names prove nothing. `jobs/users_code.py` has the digest of all that a function refers to.
    """
    contents: list[object] = []
    while isinstance(function, partial):
        contents += [*function.args, *function.keywords.values()]
        function = function.func
    if code := getattr(function, "__code__", None):
        contents += [code.co_code, *code.co_names, *code.co_consts, *(function.__defaults__ or ())]
        # A name that is not bound yet has an empty cell.
        contents += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        contents += [function.__globals__.get(name) for name in code.co_names]
    simple = [value for value in contents if isinstance(value, str | bytes | Real)]
    return f"{getattr(function, '__qualname__', type(function).__qualname__)}:{digest(repr(simple))}"


def differences(saved: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    """Say in what two records of a call differ, if that could change the numbers."""
    if saved["probe"] != asked["probe"]:
        return [f"the probe was {saved['probe']}, not {asked['probe']}"]
    old, new = _entries_that_must_agree(saved), _entries_that_must_agree(asked)
    if old.get("weights") != new.get("weights") and saved["model"] != asked["model"]:
        return [f"the model was {saved['model']}, not {asked['model']}"]
    if "weights_checksum" not in old or "weights_checksum" not in new:
        # Only a call with `out=` pays for the checksum.
        old["weights_checksum"] = new["weights_checksum"] = None
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    phrases = [
        f"{NAMES[key]} changed" if key in NAMES else f"{key} was {old.get(key)!r}, not {new.get(key)!r}"
        for key in changed
    ]
    return list(dict.fromkeys(phrases))


def _entries_that_must_agree(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in meta.items() if key not in (*FREE, "arguments")} | meta["arguments"]
