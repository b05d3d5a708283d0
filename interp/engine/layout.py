"""Cells laid out as one flat list of rows, each joining where its first edit is.

A cell has a row for each token from its first edit to its last read. Earlier tokens and lower layers
come from its cached pass.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.attention import TreeAttention
from interp.backend.stack import ATTENTION, STEPS, Needed, Stack
from interp.engine.cells import Edit, Pass, edit_taps
from interp.engine.plan import AFTER, RESTORED, STAGES, CellNumbers, Plan, ranges


def run_cells(stack: Stack, plan: Plan, cells: CellNumbers) -> Float[Tensor, "read d_model"]:
    """What the unembedding reads at each cell's reads, in order. `cells` are sorted by where they join."""
    starts, joins, sizes = plan.start[cells], plan.joins[cells], plan.stop[cells] - plan.start[cells]
    firsts = np.concatenate([[0], np.cumsum(sizes)])
    # From a cell's node to its row.
    shifts = firsts[:-1] - starts
    nodes, owners = ranges(starts, sizes), np.repeat(np.arange(len(cells)), sizes)
    stretches = plan.stretches(cells)
    numbers = {base: number for number, base in enumerate(dict.fromkeys(group.base for group, _ in stretches))}
    bases = list(numbers)
    base_of = np.repeat([numbers[group.base] for group, _ in stretches], [own.stop - own.start for _, own in stretches])
    reads = np.concatenate([(shifts[own, None] + np.array(group.metric.reads)).ravel() for group, own in stretches])

    trees = [base.tree.as_array for base in bases]
    tokens, positions, parents = np.hstack(trees)[
        :, np.cumsum([0, *(len(base.tree) for base in bases)])[base_of[owners]] + nodes
    ]
    attention = _attention(bases, base_of, starts, shifts, owners, parents, stack.network.device.type == "cpu")

    joining: dict[tuple[str, int], list[tuple[Tensor, np.ndarray]]] = {}
    restoring = []
    cuts = np.flatnonzero(np.diff(joins, prepend=-1) | np.diff(base_of, prepend=-1))
    for first, last in zip(cuts, [*cuts[1:], len(cells)], strict=True):
        (layer, stage), base, rows = (
            divmod(int(joins[first]), STAGES),
            bases[base_of[first]],
            np.arange(firsts[first], firsts[last]),
        )
        place = ("resid_post" if stage == AFTER else "resid_pre", layer)
        joining.setdefault(place, []).append((base[place], nodes[rows]))
        restoring += [
            Edit(site, layer, base[site, layer], owners[rows], rows, nodes[rows]) for site in RESTORED.get(stage, ())
        ]
    edits = [edit.moved(edit.cells, edit.nodes + shifts[edit.cells]) for edit in plan.edits_of(cells)]
    taps = edit_taps([*restoring, *edits])
    for place, parts in joining.items():
        taps[place].insert(0, partial(_join, parts=parts))
    seen = [edit.nodes for edit in edits if edit.is_joint and edit.layer == stack.network.n_layers - 1]
    needed = _needed(stack, joins, firsts, np.unique(np.concatenate([reads, *seen])))
    final = stack.forward(tokens, positions, attention, taps, needed)
    return final.index_select(0, torch.as_tensor(reads, device=final.device))


def only_reads(stack: Stack, reads: Int[np.ndarray, " read"], rows: int) -> dict[tuple[int, int], Tensor]:
    """After the last attention, only the rows that are read still matter."""
    last = stack.network.n_layers - 1
    return (
        {}
        if len(reads) == rows
        else dict.fromkeys(((last, step) for step in range(ATTENTION + 1, STEPS)), torch.as_tensor(reads))
    )


def _needed(stack: Stack, joins: CellNumbers, firsts: CellNumbers, reads: Int[np.ndarray, " read"]) -> Needed:
    needed: dict[tuple[int, int], int | Tensor] = {}
    for layer in np.unique(joins // STAGES).tolist():
        # A cell needs a step if it joins at that step's stage or before.
        *counts, running = firsts[np.searchsorted(joins, layer * STAGES + np.arange(1, STAGES))].tolist()
        needed |= {(layer, step): count for step, count in enumerate(counts) if count < running}
    running = firsts[np.searchsorted(joins, stack.network.n_layers * STAGES - 1)]
    for key, rows in only_reads(stack, reads[reads < running], running).items():
        own = rows[rows < needed.get(key, running)]
        needed[key] = own if len(own) else 0
    return needed


def _join(x: Tensor, parts: Sequence[tuple[Tensor, np.ndarray]]) -> Tensor:
    return torch.cat(
        [x, *(own.index_select(0, torch.as_tensor(nodes, device=own.device)).to(x.device) for own, nodes in parts)]
    )


def _attention(
    bases: Sequence[Pass],
    base_of: CellNumbers,
    starts: CellNumbers,
    shifts: CellNumbers,
    owners: Int[np.ndarray, " row"],
    parents: Int[np.ndarray, " row"],
    on_cpu: bool,
) -> TreeAttention:
    """The pool holds each pass as far as any of its cells starts, and then the rows. `parents` are nodes of trees."""
    lengths = np.zeros(len(bases), dtype=int)
    np.maximum.at(lengths, base_of, starts)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    cached = np.concatenate([base.tree.as_array[2, :length] for base, length in zip(bases, lengths, strict=True)])
    moves = np.where(parents < starts[owners], offsets[base_of[owners]], offsets[-1] + shifts[owners])
    in_trees, moves = np.concatenate([cached, parents]), np.concatenate([np.repeat(offsets[:-1], lengths), moves])
    pasts = [(base.activations, int(length)) for base, length in zip(bases, lengths, strict=True)]
    return TreeAttention(np.where(in_trees < 0, -1, in_trees + moves), pasts, on_cpu)
