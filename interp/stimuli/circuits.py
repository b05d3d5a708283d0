"""A circuit as it is given: a list of sites or edges, or a file of ours, of EAP-IG or of MIB."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from typing import Any

import pandas as pd

from interp.errors import InputError, require_count
from interp.stimuli import formats, mib

Shape = Mapping[str, Any]
# What a node may be called besides: by its site.
NODES = {"mlp_out": "mlp", "attn_out": "head"}
SHAPE_WORDS = {
    "layers": "number of layers",
    "heads": "number of heads",
    "d_model": "width",
    "parallel": "parallel_attn_mlp",
}


@dataclass(frozen=True, eq=False)
class Circuit:
    """`members` have a `sender`, edges also a `receiver`, and where there are places an `at`.

    `ranking` has all that were scored, by the size of their scores. `by_sign` has the same ones, the most helpful
    first and the most harmful last. `places` are those that the tokens were divided among.
    """

    members: pd.DataFrame
    ranking: pd.DataFrame | None = None
    by_sign: pd.DataFrame | None = None
    places: Sequence[str | int] = ()
    shape: Shape = field(default_factory=dict)

    def top(self, size: int | None) -> "Circuit":
        if size is None:
            return self
        if self.ranking is None:
            raise InputError("size= takes the best members of a circuit that has scores, and this one has none.")
        require_count("size", size, most=len(self.ranking))
        return replace(self, members=self.ranking[:size])

    def require_shape(self, shape: Shape) -> None:
        for key, word in SHAPE_WORDS.items():
            if None not in (theirs := self.shape.get(key), ours := shape.get(key)) and theirs != ours:
                raise InputError(f"The circuit is for a model of another shape: its {word} is {theirs}, not {ours}.")


def as_circuit(given: Any, shape: Shape, size: int | None = None) -> Circuit:
    """Read a circuit for a model of this shape; with `size`, only so many of its best members."""
    if isinstance(given, PathLike) or (
        isinstance(given, str) and not re.fullmatch(r"[a-z_]+\.\d+(\.\d+)?(@.+)?|.*(->|→).*", given)
    ):
        circuit = _from_file(given, shape)
    elif isinstance(given, Mapping):
        circuit = _from_json(given, "The circuit", shape)
    elif isinstance(given, pd.DataFrame):
        circuit = Circuit(_members(given.to_dict("records"), shape), places=given.attrs.get("places", ()))
    else:
        circuit = Circuit(
            _members(given if isinstance(given, Iterable) and not isinstance(given, str) else [given], shape)
        )
    circuit.require_shape(shape)
    return circuit.top(size)


def _from_file(file: str | PathLike[str], shape: Shape) -> Circuit:
    path = formats.existing_file(file)
    values = [value for _, value in formats.json_values(path.name, formats.read_text(path, "utf-8"))]
    if len(values) != 1 or not isinstance(values[0], dict | list):
        raise InputError(f"{path.name} holds no circuit. Give the JSON file of EAP-IG, of MIB or of to_json.")
    return (
        _from_json(values[0], path.name, shape) if isinstance(values[0], dict) else Circuit(_members(values[0], shape))
    )


def _from_json(held: Mapping[str, Any], name: str, shape: Shape) -> Circuit:
    try:
        if "cfg" not in held:
            theirs = {key: int(size) if isinstance(size, str) else size for key, size in held.get("shape", {}).items()}
            members = _members(held["edges"] if held.get("level", "edge") == "edge" else held["nodes"], shape)
            return Circuit(members, places=held.get("places", ()), shape=theirs)
        theirs = mib.shape_in(held)
        Circuit(pd.DataFrame(), shape=theirs).require_shape(shape)
        return Circuit(*mib.members_and_rankings(held, shape), shape=theirs)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "a value is not of its kind"
        raise InputError(f"{name} is not a circuit of EAP-IG, of MIB or of to_json: {cause}.") from None


def _members(entries: Iterable[Any], shape: Shape) -> pd.DataFrame:
    rows = [row for entry in islice(entries, formats.MAX_ROWS + 1) for row in _rows(entry, shape)]
    formats.require_within("The circuit", len(rows), formats.MAX_ROWS, "members")
    if len({bool(receiver) for _, receiver, _ in rows}) > 1:
        raise InputError("The circuit has both sites and edges. Give only sites, or only edges.")
    table = pd.DataFrame(rows, columns=["sender", "receiver", "at"], dtype="str").drop_duplicates(ignore_index=True)
    return table.drop(columns=[name for name in ("receiver", "at") if not (table[name] != "").any()])


def _rows(entry: Any, shape: Shape) -> list[tuple[str, str, str]]:
    if isinstance(entry, Mapping):
        parts = [entry.get("sender", entry.get("node")), entry.get("receiver", ""), entry.get("at", "")]
    elif isinstance(entry, list | tuple):
        parts = [*entry, ""][:3] if len(entry) in (2, 3) else [None]
    else:
        ends, _, at = str(entry).partition("@")
        parts = [*[*re.split("->|→", ends, maxsplit=1), ""][:2], at]
    if not parts[0] or getattr(entry, "basis", None) is not None:
        raise InputError(
            f'{entry!r:.60} is no member of a circuit. Write "head.9.9", or ("head.9.9", "logits") for an edge.'
        )
    sender, receiver, at = ("" if pd.isna(own) is True else str(own).strip() for own in parts)
    kind, dot, numbers = (sender := mib.our_name(sender)).partition(".")
    sender = NODES.get(kind, kind) + dot + numbers
    senders = (
        [f"{sender}.{unit}" for unit in range(shape.get("heads") or 0)]
        if re.fullmatch(r"head\.\d+", sender)
        else [sender]
    )
    # A circuit of nodes always has these two.
    is_given = not receiver and sender in ("embed", "logits")
    return [(own, mib.our_name(receiver), at) for own in senders or [sender] if not is_given]
