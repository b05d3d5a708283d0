"""A circuit as it is given: a list of sites or edges, or a file of ours, of EAP-IG or of MIB (Mueller et al. 2025).

EAP-IG and MIB share one format, whose "a9.h6<k>" is our "k.9.6". There every head has a key and a value of its own,
even in a model where a *group* of heads shares them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InputError, require_count
from interp.stimuli import formats

# A model's "layers", "heads", "key_heads" and "d_model", and whether attention and the MLP are "parallel".
ModelShape = Mapping[str, Any]
_CONFIG_KEYS = {"n_layers": "layers", "n_heads": "heads", "parallel_attn_mlp": "parallel", "d_model": "d_model"}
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
    name = "The circuit"
    if isinstance(source, PathLike) or (isinstance(source, str) and not _SITE_OR_EDGE.fullmatch(source)):
        path = formats.existing_file(source)
        values = [value for _, value in formats.json_values(path.name, formats.read_text(path, "utf-8"))]
        if len(values) != 1 or not isinstance(values[0], dict | list):
            raise InputError(f"{path.name} holds no circuit. Give the JSON file of EAP-IG, of MIB or of to_json.")
        name, source = path.name, values[0]
    if isinstance(source, Mapping):
        circuit = _from_json(source, name, shape)
    elif isinstance(source, pd.DataFrame):
        circuit = Circuit(_members(source.to_dict("records"), shape), places=source.attrs.get("places", ()))
    else:
        is_list = isinstance(source, Iterable) and not isinstance(source, str)
        circuit = Circuit(_members(source if is_list else [source], shape))
    circuit.require_shape(shape)
    return circuit.top(size)


def _from_json(document: Mapping[str, Any], name: str, shape: ModelShape) -> Circuit:
    try:
        if "cfg" not in document:
            sizes = document.get("shape", {})
            saved_shape = {key: int(size) if isinstance(size, str) else size for key, size in sizes.items()}
            members = _members(document["edges" if document.get("level", "edge") == "edge" else "nodes"], shape)
            return Circuit(members, places=document.get("places", ()), shape=saved_shape)
        config = document["cfg"]
        sizes = ["n_layers", "n_heads"] if config.get("d_model") is None else ["n_layers", "n_heads", "d_model"]
        saved_shape = {_CONFIG_KEYS[key]: int(float(config[key])) for key in sizes}
        saved_shape["parallel"] = config.get("parallel_attn_mlp")
        # The shape is checked first, since a wrong one would otherwise be reported as a fault of some member.
        Circuit(pd.DataFrame(), shape=saved_shape).require_shape(shape)
        return replace(_from_mib(document, shape), shape=saved_shape)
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
    kind, dot, numbers = _our_name(sender).partition(".")
    sender = _NODE_OF_SITE.get(kind, kind) + dot + numbers
    if not receiver and sender in ("embed", "logits"):
        # A circuit of nodes always has these two, so they are not listed.
        return []
    if re.fullmatch(r"head\.\d+", sender) and shape.get("heads"):
        return [(f"{sender}.{head}", _our_name(receiver), at) for head in range(shape["heads"])]
    return [(sender, _our_name(receiver), at)]


def _our_name(name: str, group_size: int = 1) -> str:
    """Translate one of MIB's names. Any other name stays as it is."""
    if match := re.fullmatch(r"a(\d+)\.h(\d{1,9})(?:<([qkv])>)?", name):
        layer, head, part = match[1], int(match[2]), match[3] or "head"
        return f"{part}.{layer}.{head // group_size if part in ('k', 'v') else head}"
    if re.fullmatch(r"m\d+", name):
        return f"mlp.{name[1:]}"
    return "embed" if name == "input" else name


def _mib_names(name: str, group_size: int = 1) -> list[str]:
    match name.split("."):
        case [("k" | "v") as part, layer, group]:
            return [f"a{layer}.h{int(group) * group_size + index}<{part}>" for index in range(group_size)]
        case ["q", layer, head]:
            return [f"a{layer}.h{head}<q>"]
        case ["head", layer, head]:
            return [f"a{layer}.h{head}"]
        case ["mlp", layer]:
            return [f"m{layer}"]
        case ["attn", *_]:
            raise InputError("MIB's format has only heads and MLPs, and this model has layers that are neither.")
    return ["input" if name == "embed" else name]


def _group_size(shape: ModelShape) -> int:
    heads = shape.get("heads") or 1
    return heads // (shape.get("key_heads") or heads)


def _from_mib(document: Mapping[str, Any], shape: ModelShape) -> Circuit:
    """Read a file's members and scores. The circuit is of nodes if it has no edges, or if only nodes have scores."""
    nodes, edges = document.get("nodes") or {}, document.get("edges") or {}
    for node in nodes.values():
        if "neurons" in node and 0 < sum(map(_is_true, node["neurons"])) < len(node["neurons"]):
            raise InputError("it keeps only some neurons of a node. Circuits here are of edges or of whole nodes.")
    names, entries = ["sender", "receiver"], edges
    if not edges or (not _has_scores(edges) and _has_scores(nodes)):
        names, entries = ["sender"], {name: node for name, node in nodes.items() if name not in ("input", "logits")}
    rows = []
    for name, entry in entries.items():
        ends = [_our_name(end, _group_size(shape)) for end in name.split("->")]
        rows.append((*ends, float(entry.get("score") or 0), _is_true(entry["in_graph"])))
    table = pd.DataFrame(rows, columns=[*names, "score", "kept"])
    # The heads of a group have come to the same name for their key or value, so their rows are merged.
    merged = table.groupby(names, sort=False).agg(score=("score", "sum"), kept=("kept", "mean")).reset_index()
    partly_kept = merged[~merged["kept"].isin([0, 1])]
    if len(partly_kept):
        member = " → ".join(partly_kept.iloc[0][names])
        raise InputError(f"it keeps {member} for only some of the heads that share it in this model.")
    ranked = merged.iloc[np.lexsort([-merged["kept"], -merged["score"].abs()])].reset_index(drop=True)
    kept = ranked[ranked["kept"] == 1][names].reset_index(drop=True)
    if not _has_scores(entries):
        return Circuit(kept)
    by_sign = ranked.sort_values("score", ascending=False, kind="stable", ignore_index=True)
    return Circuit(kept, ranked[names], by_sign[names])


def _has_scores(entries: Mapping[str, Any]) -> bool:
    return any(float(entry.get("score") or 0) for entry in entries.values())


def _is_true(value: object) -> bool:
    return bool(value) if value in (True, False) else bool(float(str(value)))


def as_mib_document(edges: pd.DataFrame, nodes: pd.DataFrame | None, shape: ModelShape) -> dict[str, Any]:
    """Write a circuit as MIB's JSON.

    `edges` has every edge of the model, and for a circuit of nodes, `nodes` has every node. Each has a `score` and
    says whether it is `kept`.
    """
    mib_edges = {}
    for edge in edges.itertuples():
        [sender] = _mib_names(edge.sender)
        receivers = _mib_names(edge.receiver, _group_size(shape))
        for receiver in receivers:
            mib_edges[f"{sender}->{receiver}"] = {"score": edge.score / len(receivers), "in_graph": bool(edge.kept)}
    names = ["input"]
    for layer in range(shape["layers"]):
        names += [*(f"a{layer}.h{head}" for head in range(shape["heads"])), f"m{layer}"]
    connected = {node for name, edge in mib_edges.items() if edge["in_graph"] for node in _ends_of(name)}
    mib_nodes: dict[str, dict[str, Any]] = {name: {"in_graph": name in connected} for name in (*names, "logits")}
    if nodes is not None:
        mib_nodes |= {name: {"in_graph": True} for name in ("input", "logits")}
        for node in nodes.itertuples():
            mib_nodes[_mib_names(node.sender)[0]] = {"in_graph": bool(node.kept), "score": node.score}
        for name, edge in mib_edges.items():
            edge["in_graph"] = all(mib_nodes[node]["in_graph"] for node in _ends_of(name))
    return {"cfg": {key: shape[name] for key, name in _CONFIG_KEYS.items()}, "nodes": mib_nodes, "edges": mib_edges}


def _ends_of(edge: str) -> list[str]:
    """Give the two nodes of an edge: "m0" and "a1.h2" for "m0->a1.h2<q>"."""
    return [end.partition("<")[0] for end in edge.split("->")]
