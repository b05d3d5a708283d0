"""The circuit format of EAP-IG and MIB (Mueller et al. 2025), to our names and from them.

There every head has a key and a value of its own, also where the model's heads share them.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InputError

Shape = Mapping[str, Any]
CONFIG = {"n_layers": "layers", "n_heads": "heads", "parallel_attn_mlp": "parallel", "d_model": "d_model"}


def our_name(name: str, group: int = 1) -> str:
    """`group` heads share a key. A name that is not one of theirs stays."""
    if head := re.fullmatch(r"a(\d+)\.h(\d{1,9})(?:<([qkv])>)?", name):
        return f"{head[3] or 'head'}.{head[1]}.{int(head[2]) // (group if head[3] in ('k', 'v') else 1)}"
    return f"mlp.{name[1:]}" if re.fullmatch(r"m\d+", name) else {"input": "embed"}.get(name, name)


def _their_names(name: str, group: int) -> list[str]:
    kind, *numbers = name.split(".")
    if kind in ("k", "v"):
        return [f"a{numbers[0]}.h{int(numbers[1]) * group + own}<{kind}>" for own in range(group)]
    if kind in ("head", "q"):
        return [f"a{numbers[0]}.h{numbers[1]}" + "<q>" * (kind == "q")]
    if kind == "attn":
        raise InputError("MIB's format has only heads and MLPs, and this model has layers that are neither.")
    return [f"m{numbers[0]}" if kind == "mlp" else {"embed": "input"}.get(name, name)]


def _group(shape: Shape) -> int:
    return (shape.get("heads") or 1) // (shape.get("key_heads") or shape.get("heads") or 1)


def shape_in(held: Mapping[str, Any]) -> dict[str, Any]:
    config = held["cfg"]
    sizes = {"layers": int(float(config["n_layers"])), "heads": int(float(config["n_heads"]))}
    width = {} if config.get("d_model") is None else {"d_model": int(float(config["d_model"]))}
    return sizes | width | {"parallel": config.get("parallel_attn_mlp")}


def members_and_rankings(
    held: Mapping[str, Any], shape: Shape
) -> tuple[pd.DataFrame, pd.DataFrame | None, pd.DataFrame | None]:
    """Give the members that a file keeps. If it has scores, also give all members by size and by signed score.

    The circuit is of nodes if it has no edges, or if only its nodes have scores.
    """
    nodes, edges = held.get("nodes") or {}, held.get("edges") or {}
    if any("neurons" in own and 0 < sum(map(_is_in, own["neurons"])) < len(own["neurons"]) for own in nodes.values()):
        raise InputError("it keeps only some neurons of a node. Circuits here are of edges or of whole nodes.")
    if not edges or (not _has_scores(edges) and _has_scores(nodes)):
        names, entries = ["sender"], {name: own for name, own in nodes.items() if name not in ("input", "logits")}
    else:
        names, entries = ["sender", "receiver"], edges
    rows = [
        (
            *(our_name(end, _group(shape)) for end in name.split("->")),
            float(own.get("score") or 0),
            _is_in(own["in_graph"]),
        )
        for name, own in entries.items()
    ]
    table = pd.DataFrame(rows, columns=[*names, "score", "kept"])
    shared = table.groupby(names, sort=False).agg(score=("score", "sum"), kept=("kept", "mean")).reset_index()
    if len(split := shared[~shared["kept"].isin([0, 1])]):
        raise InputError(
            f"it keeps {' → '.join(split.iloc[0][names])} for only some of the heads that share it in this model."
        )
    ranked = shared.iloc[np.lexsort([-shared["kept"], -shared["score"].abs()])].reset_index(drop=True)
    kept = ranked[ranked["kept"] == 1][names].reset_index(drop=True)
    if not _has_scores(entries):
        return kept, None, None
    return kept, ranked[names], ranked.sort_values("score", ascending=False, kind="stable", ignore_index=True)[names]


def _has_scores(entries: Mapping[str, Any]) -> bool:
    return any(float(own.get("score") or 0) for own in entries.values())


def _is_in(value: object) -> bool:
    if value in (True, False):
        return bool(value)
    return bool(float(str(value)))


def as_document(edges: pd.DataFrame, nodes: pd.DataFrame | None, shape: Shape) -> dict[str, Any]:
    """Every edge of the model, and for a circuit of nodes every node, has a `score` and says whether it is `kept`."""
    found = {}
    for edge in edges.itertuples():
        (sender,), receivers = _their_names(edge.sender, 1), _their_names(edge.receiver, _group(shape))
        for receiver in receivers:
            found[f"{sender}->{receiver}"] = {"score": edge.score / len(receivers), "in_graph": bool(edge.kept)}
    layers = (
        [*(f"a{layer}.h{head}" for head in range(shape["heads"])), f"m{layer}"] for layer in range(shape["layers"])
    )
    used = {end.partition("<")[0] for name, own in found.items() if own["in_graph"] for end in name.split("->")}
    names = ["input", *(name for layer in layers for name in layer), "logits"]
    every: dict[str, dict[str, Any]] = {name: {"in_graph": name in used} for name in names}
    if nodes is not None:
        every |= {name: {"in_graph": True} for name in ("input", "logits")}
        every |= {
            _their_names(own.sender, 1)[0]: {"in_graph": bool(own.kept), "score": own.score}
            for own in nodes.itertuples()
        }
        for name, own in found.items():
            own["in_graph"] = all(every[end.partition("<")[0]]["in_graph"] for end in name.split("->"))
    return {"cfg": {theirs: shape[ours] for theirs, ours in CONFIG.items()}, "nodes": every, "edges": found}
