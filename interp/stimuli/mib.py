"""The circuit format of EAP-IG and MIB (Mueller et al. 2025), to our names and from them.

Their "a9.h6<k>" is our "k.9.6". In that format every head has a key and a value of its own, even in a model where
a *group* of heads shares them.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InputError

# A model's "layers", "heads", "key_heads" and "d_model", and whether attention and the MLP are "parallel".
ModelShape = Mapping[str, Any]
_CONFIG_KEYS = {"n_layers": "layers", "n_heads": "heads", "parallel_attn_mlp": "parallel", "d_model": "d_model"}


def our_name(name: str, group_size: int = 1) -> str:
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


def shape_in(document: Mapping[str, Any]) -> dict[str, Any]:
    config = document["cfg"]
    sizes = {"layers": int(float(config["n_layers"])), "heads": int(float(config["n_heads"]))}
    width = {} if config.get("d_model") is None else {"d_model": int(float(config["d_model"]))}
    return sizes | width | {"parallel": config.get("parallel_attn_mlp")}


def members_and_rankings(
    document: Mapping[str, Any], shape: ModelShape
) -> tuple[pd.DataFrame, pd.DataFrame | None, pd.DataFrame | None]:
    """Give the members that a file keeps. If it has scores, also give all members by size and by signed score.

    The circuit is of nodes if it has no edges, or if only its nodes have scores.
    """
    nodes, edges = document.get("nodes") or {}, document.get("edges") or {}
    for node in nodes.values():
        if "neurons" in node and 0 < sum(map(_is_true, node["neurons"])) < len(node["neurons"]):
            raise InputError("it keeps only some neurons of a node. Circuits here are of edges or of whole nodes.")
    names, entries = ["sender", "receiver"], edges
    if not edges or (not _has_scores(edges) and _has_scores(nodes)):
        names, entries = ["sender"], {name: node for name, node in nodes.items() if name not in ("input", "logits")}
    rows = []
    for name, entry in entries.items():
        ends = [our_name(end, _group_size(shape)) for end in name.split("->")]
        rows.append((*ends, float(entry.get("score") or 0), _is_true(entry["in_graph"])))
    table = pd.DataFrame(rows, columns=[*names, "score", "kept"])
    # The heads of a group have come to the same name for their key or value, so their rows are merged.
    merged = table.groupby(names, sort=False).agg(score=("score", "sum"), kept=("kept", "mean")).reset_index()
    partly_kept = merged[~merged["kept"].isin([0, 1])]
    if len(partly_kept):
        raise InputError(
            f"it keeps {' → '.join(partly_kept.iloc[0][names])} for only some of the heads that share it in this model."
        )
    ranked = merged.iloc[np.lexsort([-merged["kept"], -merged["score"].abs()])].reset_index(drop=True)
    kept = ranked[ranked["kept"] == 1][names].reset_index(drop=True)
    if not _has_scores(entries):
        return kept, None, None
    return kept, ranked[names], ranked.sort_values("score", ascending=False, kind="stable", ignore_index=True)[names]


def _has_scores(entries: Mapping[str, Any]) -> bool:
    return any(float(entry.get("score") or 0) for entry in entries.values())


def _is_true(value: object) -> bool:
    return bool(value) if value in (True, False) else bool(float(str(value)))


def as_document(edges: pd.DataFrame, nodes: pd.DataFrame | None, shape: ModelShape) -> dict[str, Any]:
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
