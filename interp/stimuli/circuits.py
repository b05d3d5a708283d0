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
from interp.stimuli.mib import ModelShape

# A node may also be called by its site.
_NODE_OF_SITE = {"mlp_out": "mlp", "attn_out": "head"}
_SITE_OR_EDGE = re.compile(r"[a-z_]+\.\d+(\.\d+)?(@.+)?|.*(->|→).*")
_SHAPE_WORDS = {
    "layers": "number of layers",
    "heads": "number of heads",
    "d_model": "width",
    "parallel": "parallel_attn_mlp",
}


@dataclass(frozen=True, eq=False)
class Circuit:
    """A set of nodes or edges, which are its members.

    Attributes:
        members: a table with the column `sender`, for edges also `receiver`, and with `places` also `at`.
        ranking: all members that were scored, by the size of their scores.
        by_sign: the same ones, the most helpful first and the most harmful last.
        places: the spans or positions that the tokens were divided among, if a member may be in only some of them.
        shape: that of the model that it is for, as far as it is known.
    """

    members: pd.DataFrame
    ranking: pd.DataFrame | None = None
    by_sign: pd.DataFrame | None = None
    places: Sequence[str | int] = ()
    shape: ModelShape = field(default_factory=dict)

    def top(self, size: int | None) -> "Circuit":
        if size is None:
            return self
        if self.ranking is None:
            raise InputError("size= takes the best members of a circuit that has scores, and this one has none.")
        require_count("size", size, most=len(self.ranking))
        return replace(self, members=self.ranking[:size])

    def require_shape(self, shape: ModelShape) -> None:
        for key, word in _SHAPE_WORDS.items():
            saved, actual = self.shape.get(key), shape.get(key)
            if None not in (saved, actual) and saved != actual:
                raise InputError(f"The circuit is for a model of another shape: its {word} is {saved}, not {actual}.")


def as_circuit(source: Any, shape: ModelShape, size: int | None = None) -> Circuit:
    """Read a circuit for a model of this shape; with `size`, only so many of its best members."""
    if isinstance(source, PathLike) or (isinstance(source, str) and not _SITE_OR_EDGE.fullmatch(source)):
        circuit = _from_file(source, shape)
    elif isinstance(source, Mapping):
        circuit = _from_json(source, "The circuit", shape)
    elif isinstance(source, pd.DataFrame):
        circuit = Circuit(_members(source.to_dict("records"), shape), places=source.attrs.get("places", ()))
    else:
        is_list = isinstance(source, Iterable) and not isinstance(source, str)
        circuit = Circuit(_members(source if is_list else [source], shape))
    circuit.require_shape(shape)
    return circuit.top(size)


def _from_file(file: str | PathLike[str], shape: ModelShape) -> Circuit:
    path = formats.existing_file(file)
    values = [value for _, value in formats.json_values(path.name, formats.read_text(path, "utf-8"))]
    if len(values) != 1 or not isinstance(values[0], dict | list):
        raise InputError(f"{path.name} holds no circuit. Give the JSON file of EAP-IG, of MIB or of to_json.")
    if isinstance(values[0], dict):
        return _from_json(values[0], path.name, shape)
    return Circuit(_members(values[0], shape))


def _from_json(document: Mapping[str, Any], name: str, shape: ModelShape) -> Circuit:
    try:
        if "cfg" not in document:
            sizes = document.get("shape", {})
            saved_shape = {key: int(size) if isinstance(size, str) else size for key, size in sizes.items()}
            members = _members(document["edges" if document.get("level", "edge") == "edge" else "nodes"], shape)
            return Circuit(members, places=document.get("places", ()), shape=saved_shape)
        saved_shape = mib.shape_in(document)
        # The shape is checked first, since a wrong one would otherwise be reported as a fault of some member.
        Circuit(pd.DataFrame(), shape=saved_shape).require_shape(shape)
        return Circuit(*mib.members_and_rankings(document, shape), shape=saved_shape)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "a value is not of its kind"
        raise InputError(f"{name} is not a circuit of EAP-IG, of MIB or of to_json: {cause}.") from None


def _members(entries: Iterable[Any], shape: ModelShape) -> pd.DataFrame:
    rows = [row for entry in islice(entries, formats.MAX_ROWS + 1) for row in _member_rows(entry, shape)]
    formats.require_within("The circuit", len(rows), formats.MAX_ROWS, "members")
    if len({bool(receiver) for _, receiver, _ in rows}) > 1:
        raise InputError("The circuit has both sites and edges. Give only sites, or only edges.")
    table = pd.DataFrame(rows, columns=["sender", "receiver", "at"], dtype="str").drop_duplicates(ignore_index=True)
    return table.drop(columns=[name for name in ("receiver", "at") if not (table[name] != "").any()])


def _member_rows(entry: Any, shape: ModelShape) -> list[tuple[str, str, str]]:
    """Read a dict, a tuple or a text such as "head.9.9->logits@last" as rows of a sender, a receiver and a place."""
    if isinstance(entry, Mapping):
        parts = [entry.get("sender", entry.get("node")), entry.get("receiver", ""), entry.get("at", "")]
    elif isinstance(entry, list | tuple):
        parts = [*entry, ""][:3] if len(entry) in (2, 3) else [None]
    else:
        ends, _, at = str(entry).partition("@")
        sender, *receivers = re.split("->|→", ends, maxsplit=1)
        parts = [sender, "".join(receivers), at]
    if not parts[0] or getattr(entry, "basis", None) is not None:
        raise InputError(
            f'{entry!r:.60} is no member of a circuit. Write "head.9.9", or ("head.9.9", "logits") for an edge.'
        )
    sender, receiver, at = ("" if pd.isna(part) is True else str(part).strip() for part in parts)
    kind, dot, numbers = mib.our_name(sender).partition(".")
    sender = _NODE_OF_SITE.get(kind, kind) + dot + numbers
    if not receiver and sender in ("embed", "logits"):
        # A circuit of nodes always has these two, so they are not listed.
        return []
    if re.fullmatch(r"head\.\d+", sender) and shape.get("heads"):
        return [(f"{sender}.{head}", mib.our_name(receiver), at) for head in range(shape["heads"])]
    return [(sender, mib.our_name(receiver), at)]
