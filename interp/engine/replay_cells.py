"""How replay measures cells: many of them in one flat batch, each with only the rows and layers that it needs.

A cell has a row for each token from its first edit to its last read. It *joins* the batch at the layer of its first
edit, with the residual stream of its cached pass. Its earlier tokens are attended to in that pass. For example, with
five tokens of which the last is read:

    cell A edits token 3 in layer 0    rows 0, 1 are its tokens 3, 4, and run in every layer
    cell B edits token 2 in layer 6    rows 2, 3, 4 are its tokens 2, 3, 4, and are added to the batch at layer 6

The cells of a batch are sorted by where they join, so the rows that have joined are always the first ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.attention import Past, TreeAttention
from interp.backend.stack import ATTENTION, N_STEPS, NeededRows, Stack
from interp.backend.taps import Location, chained
from interp.engine.batching import FEWEST_LANE_ROWS, batches, share_among_lanes
from interp.engine.cells import Edit, Pass, edit_taps
from interp.engine.plan import AFTER_BLOCK, N_JOIN_POINTS, NEVER, RESTORED, CellNumbers, Measured, Plan, ranges
from interp.engine.route import Route, Rows, read_metrics


class RowLayout(NamedTuple):
    """The rows of a batch. `parents` and `pasts` say what each row attends to, as `TreeAttention` takes them."""

    tokens: Rows
    positions: Rows
    parents: Int[np.ndarray, " pool"]
    pasts: Sequence[Past] = ()

    def attention(self, stack: Stack) -> TreeAttention:
        return TreeAttention(self.parents, self.pasts, on_cpu=stack.network.device.type == "cpu")


def measure_cells(route: Route, stack: Stack, plan: Plan) -> Iterator[Measured]:
    # A cell that no edit reaches is read off its cached pass.
    cell_sets = plan.unchanged()
    for batch in batches(cell_sets, [len(plan.group_of(cells[0]).metric.reads) for cells in cell_sets], route.rows):
        groups = [plan.group_of(cells[0]) for cells in batch]
        final = torch.cat([group.base.final[list(group.metric.reads)] for group in groups])
        values = read_metrics(stack.unembedding, final, [(group.metric, 1) for group in groups])
        set_of_cell = np.repeat(np.arange(len(batch)), list(map(len, batch)))
        yield np.concatenate(batch), values[torch.as_tensor(set_of_cell, device=values.device)]

    def measure_batch(cells: CellNumbers) -> Measured:
        counts = [(group.metric, stretch.stop - stretch.start) for group, stretch in plan.stretches(cells)]
        return cells, read_metrics(stack.unembedding, _run_cells(stack, plan, cells), counts)

    cut = partial(_batch_cells, plan, stack.network.n_layers)
    yield from route.in_batches(measure_batch, cut, in_lanes=not plan.calls_users_code)


def _batch_cells(plan: Plan, n_layers: int, most_rows: int, lanes: int) -> list[CellNumbers]:
    """The lanes get equal work, and the longest batches go first, so that the lanes end together."""
    cells = np.argsort(plan.joins, kind="stable")[: np.count_nonzero(plan.joins != NEVER)]
    sizes = plan.stop - plan.start
    costs = sizes * (n_layers - np.minimum(plan.joins // N_JOIN_POINTS, n_layers))
    shares = [cells]
    if lanes > 1 and len(cells) > 1:
        # Neighbouring cells share their cached tokens, so they go to a lane together.
        neighbours = np.array_split(cells, min(len(cells), 64 * lanes))
        by_lane = share_among_lanes(neighbours, [costs[group].sum() for group in neighbours], lanes)
        lane_cells = list(map(np.concatenate, by_lane))
        if min(sizes[share].sum() for share in lane_cells) >= FEWEST_LANE_ROWS:
            shares = lane_cells
    cut = [np.asarray(batch) for share in shares for batch in batches(share, sizes[share], most_rows)]
    return sorted(cut, key=lambda batch: costs[batch].sum(), reverse=True)


def lay_end_to_end(
    bases: Sequence[Pass], base_of: CellNumbers, starts: CellNumbers, stops: CellNumbers
) -> tuple[RowLayout, CellNumbers]:
    """Give cell i a row for each node of `bases[base_of[i]]` from `starts[i]` to before `stops[i]`.

    Also return each cell's *shift*, which is added to one of its nodes to get that node's row.
    """
    number_of = {base: number for number, base in enumerate(dict.fromkeys(bases))}
    base_of = np.array([number_of[base] for base in bases])[base_of]
    trees = [base.tree.as_array for base in number_of]
    sizes = stops - starts
    shifts = np.cumsum(sizes) - sizes - starts
    cell_of_row = np.repeat(np.arange(len(sizes)), sizes)
    base_of_row = base_of[cell_of_row]
    first_nodes = np.cumsum([0, *(len(base.tree) for base in number_of)])
    tokens, positions, parents = np.hstack(trees)[:, first_nodes[base_of_row] + ranges(starts, sizes)]

    # Attention's pool holds each pass as far as any of its cells starts, and then the rows.
    past_lengths = np.zeros(len(trees), dtype=int)
    np.maximum.at(past_lengths, base_of, starts)
    past_starts = np.cumsum(past_lengths) - past_lengths
    past_parents = [tree[2, :length] for tree, length in zip(trees, past_lengths, strict=True)]
    # So far a parent is a node of its tree. It is moved to that node's entry in the pool.
    is_in_past = parents < starts[cell_of_row]
    row_moves = np.where(is_in_past, past_starts[base_of_row], past_lengths.sum() + shifts[cell_of_row])
    moves = np.concatenate([np.repeat(past_starts, past_lengths), row_moves])
    parents = np.concatenate([*past_parents, parents])
    pasts = [(base.activations, int(length)) for base, length in zip(number_of, past_lengths, strict=True) if length]
    return RowLayout(tokens, positions, np.where(parents < 0, -1, parents + moves), pasts), shifts


def _run_cells(stack: Stack, plan: Plan, cells: CellNumbers) -> Float[Tensor, "read d_model"]:
    """Return what the unembedding reads at each cell's reads, end to end."""
    starts, stops, joins = plan.start[cells], plan.stop[cells], plan.joins[cells]
    stretches = plan.stretches(cells)
    bases = [group.base for group, _ in stretches]
    base_of = np.repeat(np.arange(len(bases)), [stretch.stop - stretch.start for _, stretch in stretches])
    layout, shifts = lay_end_to_end(bases, base_of, starts, stops)
    first_rows = np.append(starts + shifts, len(layout.tokens))
    cell_of_row = np.repeat(np.arange(len(cells)), stops - starts)

    # Cells that have one pass and join at one point take their activations from that pass together.
    joining: dict[Location, list[tuple[Tensor, np.ndarray]]] = defaultdict(list)
    restoring = []
    starts_a_pass = [base is not before for before, base in pairwise([None, *bases])]
    cuts = np.flatnonzero(np.diff(joins, prepend=-1) | np.diff(np.cumsum(starts_a_pass)[base_of], prepend=-1))
    for first, stop in pairwise([*cuts, len(cells)]):
        layer, point = divmod(int(joins[first]), N_JOIN_POINTS)
        base = bases[base_of[first]]
        rows = np.arange(first_rows[first], first_rows[stop])
        nodes = rows - shifts[cell_of_row[rows]]
        stream = ("resid_post" if point == AFTER_BLOCK else "resid_pre", layer)
        joining[stream].append((base[stream], nodes))
        for site in RESTORED.get(point, ()):
            restoring.append(Edit(site, layer, base[site, layer], cell_of_row[rows], rows, nodes))
    edits = [edit.moved(edit.cells, edit.nodes + shifts[edit.cells]) for edit in plan.edits_of(cells)]
    joining_taps = {location: [partial(_add_rows, parts)] for location, parts in joining.items()}
    taps = chained(joining_taps, edit_taps([*restoring, *edits]))

    reads = np.concatenate([np.add.outer(shifts[stretch], group.metric.reads).ravel() for group, stretch in stretches])
    # A joint edit in the last layer looks at all its tokens, whether or not they are read.
    looked_at = [edit.nodes for edit in edits if edit.is_joint and edit.layer == stack.network.n_layers - 1]
    needed = _needed_rows(stack, joins, first_rows, np.unique(np.concatenate([reads, *looked_at])))
    final = stack.forward(layout.tokens, layout.positions, layout.attention(stack), taps, needed, start_empty=True)
    return final.index_select(0, torch.as_tensor(reads, device=final.device))


def _add_rows(parts: Sequence[tuple[Tensor, np.ndarray]], stream: Float[Tensor, "row d_model"]) -> Tensor:
    new_rows = (cached.index_select(0, torch.as_tensor(nodes, device=cached.device)) for cached, nodes in parts)
    return torch.cat([stream, *(rows.to(stream.device) for rows in new_rows)])


def spare_unread_rows(stack: Stack, reads: Rows, n_rows: int) -> dict[tuple[int, int], Tensor]:
    """After the last layer's attention, only the rows that are read still matter."""
    if len(reads) == n_rows:
        return {}
    return {(stack.network.n_layers - 1, step): torch.as_tensor(reads) for step in range(ATTENTION + 1, N_STEPS)}


def _needed_rows(stack: Stack, joins: CellNumbers, first_rows: CellNumbers, reads: Rows) -> NeededRows:
    """A cell needs the step of a block that has number n if it joins at that block's point n or earlier."""
    needed: dict[tuple[int, int], int | Tensor] = {}
    for layer in np.unique(joins // N_JOIN_POINTS).tolist():
        later_points = layer * N_JOIN_POINTS + np.arange(1, N_JOIN_POINTS)
        *rows_by_step, rows_in_block = first_rows[np.searchsorted(joins, later_points)].tolist()
        needed |= {(layer, step): count for step, count in enumerate(rows_by_step) if count < rows_in_block}
    rows_in_last = first_rows[np.searchsorted(joins, stack.network.n_layers * N_JOIN_POINTS - 1)]
    for step, rows in spare_unread_rows(stack, reads[reads < rows_in_last], rows_in_last).items():
        rows = rows[rows < needed.get(step, rows_in_last)]
        needed[step] = rows if len(rows) else 0
    return needed
