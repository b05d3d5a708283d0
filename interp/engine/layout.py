"""Many cells laid out as one flat list of rows, each joining where its first edit is.

A cell has a row for each token from its first edit to its last read. Earlier tokens and lower layers
come from its cached pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.attention import TreeAttention
from interp.backend.sites import SITES
from interp.backend.stack import Stack
from interp.engine.cells import Cell, Edit, Pass, TapLists, write

ORDER = {site: rank for rank, site in enumerate(SITES)}
# A cell that joins inside a branch also needs the stream that bypasses it: (the tap, the cached site).
BYPASSES = {
    "head": ("around_attn", "resid_pre"),
    "attn_out": ("around_attn", "resid_pre"),
    "neuron": ("around_mlp", "resid_mid"),
    "mlp_out": ("around_mlp", "resid_mid"),
}


def stays_at_its_token(site: str, layer: int, n_layers: int) -> bool:
    """Whether no attention is left to carry an edit here to later tokens."""
    return layer == n_layers - 1 and site not in ("resid_pre", "k", "v")


@dataclass(frozen=True, slots=True)
class Plan:
    """What a cell needs run: these `edits`, on these `nodes`, from `site` of `layer` on."""

    index: int
    cell: Cell
    edits: list[Edit]
    layer: int
    site: str
    nodes: Sequence[int]


def plan(index: int, cell: Cell, n_layers: int) -> Plan | None:
    """None where no edit can reach the metric."""
    reads = cell.metric.reads
    edits = []
    for edit in cell.edits:
        reaching = reads if stays_at_its_token(edit.site, edit.layer, n_layers) else range(reads[-1] + 1)
        kept = [entry for entry, node in enumerate(edit.nodes) if node in reaching]
        if len(kept) == len(edit.nodes) > 0:
            edits.append(edit)
        elif kept:
            edits.append(replace(edit, nodes=[edit.nodes[entry] for entry in kept], values=edit.values[kept]))
    if not edits:
        return None
    layer, rank = min((edit.layer, ORDER[edit.site]) for edit in edits)
    site = SITES[rank] if rank >= ORDER["head"] else "resid_pre"
    if stays_at_its_token(site, layer, n_layers):
        return Plan(index, cell, edits, layer, site, reads)
    start = min(reads[0], *(min(edit.nodes) for edit in edits))
    return Plan(index, cell, edits, layer, site, range(start, reads[-1] + 1))


def run_plans(stack: Stack, plans: Sequence[Plan]) -> Float[Tensor, "read d_model"]:
    """The final norm's output at each plan's reads, in order. `plans` are sorted by where they join."""
    sample = plans[0].cell.base.final
    last = len(stack.blocks) - 1
    firsts = np.cumsum([0, *(len(p.nodes) for p in plans)]).tolist()
    positions = [p.cell.base.tree.positions[node] for p in plans for node in p.nodes]
    reads = [first + p.nodes.index(n) for p, first in zip(plans, firsts, strict=False) for n in p.cell.metric.reads]
    attention = _attention(plans, last, sample.device)

    taps = _joins(plans)
    groups = defaultdict(list)
    for p, first in zip(plans, firsts, strict=False):
        for turn, edit in enumerate(p.edits):
            rows = [first + p.nodes.index(node) for node in edit.nodes]
            # Edits of one place keep their order within a cell, as in a list of hooks.
            earlier = sum((e.site, e.layer) == (edit.site, edit.layer) for e in p.edits[:turn])
            groups[earlier, edit.site, edit.layer, edit.unit is None, edit.add].append((edit, rows))
    for (_, site, layer, _, add), members in sorted(groups.items(), key=lambda group: group[0]):
        narrowed = layer == last and ORDER[site] > ORDER["head"]
        index, values = _gathered(members, positions, attention)
        if narrowed:
            index[0] = np.searchsorted(reads, index[0])
        on_device = tuple(torch.as_tensor(part, device=sample.device) for part in index)
        taps[site, layer].append(partial(write, index=on_device, values=values, add=add))

    # After the last attention, only the rows that are read still matter.
    kept = torch.tensor(reads, device=sample.device)
    for site in ("head", "around_attn"):
        taps[site, last].append(lambda x: x[kept[: np.searchsorted(reads, len(x))]])
    no_rows = sample[:0]
    return stack.forward(no_rows, torch.tensor(positions, device=sample.device), attention, taps, plans[0].layer)


def _joins(plans: Sequence[Plan]) -> TapLists:
    def join(x: Tensor, joiners: list[Plan], site: str) -> Tensor:
        return torch.cat([x, *(_rows(p.cell.base[site, p.layer], p.nodes) for p in joiners)])

    taps: TapLists = defaultdict(list)
    for (layer, site), group in groupby(plans, lambda p: (p.layer, p.site)):
        joiners = list(group)
        taps[site, layer].append(partial(join, joiners=joiners, site=site))
        if site in BYPASSES:
            bypass, stream = BYPASSES[site]
            taps[bypass, layer].append(partial(join, joiners=joiners, site=stream))
    return taps


def _rows(activation: Tensor, nodes: Sequence[int]) -> Tensor:
    return activation[nodes.start : nodes.stop] if isinstance(nodes, range) else activation[list(nodes)]


def _attention(plans: Sequence[Plan], last: int, device: torch.device) -> TreeAttention:
    attending = [p for p in plans if not stays_at_its_token(p.site, p.layer, last + 1)]
    shared: dict[Pass, int] = defaultdict(int)
    for p in attending:
        shared[p.cell.base] = max(shared[p.cell.base], p.nodes[0])
    parents: list[int] = []
    offsets = {}
    for base, length in shared.items():
        offsets[base] = offset = len(parents)
        parents += [parent if parent < 0 else parent + offset for parent in base.tree.parents[:length]]
    for p in attending:
        start, past, own = p.nodes[0], offsets[p.cell.base], len(parents) - p.nodes[0]
        parents += [
            parent if parent < 0 else parent + (past if parent < start else own)
            for parent in p.cell.base.tree.parents[start : p.nodes[-1] + 1]
        ]
    pasts = [(base.activations["keys"], base.activations["values"], length) for base, length in shared.items()]
    return TreeAttention(np.array(parents or [-1]), pasts, device)


def _gathered(
    members: list[tuple[Edit, list[int]]], positions: list[int], attention: TreeAttention
) -> tuple[list[np.ndarray], Tensor]:
    """One index and one tensor of values for many edits of the same place."""
    if members[0][0].site != "pattern":
        index = [np.array([row for _, rows in members for row in rows])]
        if members[0][0].unit is not None:
            index.append(np.array([edit.unit for edit, rows in members for _ in rows]))
        return index, torch.cat([edit.values for edit, _ in members])
    parts, values = [], []
    for edit, rows in members:
        back = np.array([positions[row] for row in rows])[:, None] - np.array(edit.keys)
        entry, key = np.nonzero(back >= 0)
        row = np.array(rows)[entry]
        parts.append(np.stack([row, np.full_like(row, edit.unit), attention.columns[row, back[entry, key]]]))
        values.append(edit.values[entry, key])
    return list(np.concatenate(parts, axis=1)), torch.cat(values)
