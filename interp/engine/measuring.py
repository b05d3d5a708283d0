"""Cells' metrics by replay: which cells share a batch, and reading each one's metric."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.lanes import side_by_side
from interp.backend.stack import Stack
from interp.backend.unembedding import Unembedding
from interp.engine.batching import FEWEST_LANE_ROWS, batches, dealt, texts_that_fit
from interp.engine.cells import Metric
from interp.engine.layout import run_cells
from interp.engine.plan import NEVER, STAGES, CellNumbers, Plan

MOST_VOCABULARY_ROWS = 256
# Some cells, and their metrics.
Measured = tuple[CellNumbers, Float[Tensor, " cell"]]


def measure(stack: Stack, plan: Plan, rows: int, lanes: int) -> Iterator[Measured]:
    """A batch of at most `rows` at a time."""
    unchanged = [(plan.groups[plan.group[cells[0]]], cells) for cells in plan.unchanged()]
    for some in batches(unchanged, [len(group.metric.reads) for group, _ in unchanged], rows):
        final = torch.cat([group.base.final[list(group.metric.reads)] for group, _ in some])
        values = read(stack.unembed, final, [(group.metric, 1) for group, _ in some])
        owners = np.repeat(np.arange(len(some)), [len(cells) for _, cells in some])
        yield np.concatenate([cells for _, cells in some]), values[torch.as_tensor(owners, device=values.device)]

    def run(cells: CellNumbers) -> Measured:
        metrics = [(group.metric, own.stop - own.start) for group, own in plan.stretches(cells)]
        return cells, read(stack.unembed, run_cells(stack, plan, cells), metrics)

    n_layers = stack.network.n_layers
    if torch.is_grad_enabled():
        # A backward pass keeps every layer's activations, so it is done before the next batch starts.
        yield from map(run, _batches(plan, n_layers, texts_that_fit(rows), lanes=1))
    else:
        lanes = 1 if plan.calls_users_code else lanes
        yield from side_by_side(run, _batches(plan, n_layers, rows, lanes), lanes)


def _batches(plan: Plan, n_layers: int, rows: int, lanes: int) -> list[CellNumbers]:
    """The lanes get equal work, and the longest batches go first, so that the lanes end together."""
    cells = np.argsort(plan.joins, kind="stable")[: np.count_nonzero(plan.joins != NEVER)]
    sizes = plan.stop - plan.start
    costs = sizes * (n_layers - np.minimum(plan.joins // STAGES, n_layers))
    shares = [cells]
    if lanes > 1 and len(cells) > 1:
        # Neighbours share their cached tokens, so they are dealt out in stretches.
        stretches = np.array_split(cells, min(len(cells), 64 * lanes))
        dealings = [np.concatenate(own) for own in dealt(stretches, [costs[own].sum() for own in stretches], lanes)]
        shares = dealings if min(sizes[own].sum() for own in dealings) >= FEWEST_LANE_ROWS else shares
    found = [np.asarray(batch) for share in shares for batch in batches(share, sizes[share], rows)]
    return sorted(found, key=lambda batch: costs[batch].sum(), reverse=True)


def read(
    unembed: Unembedding, final: Float[Tensor, "read d_model"], metrics: Sequence[tuple[Metric, int]]
) -> Float[Tensor, " cell"]:
    """`final` holds the reads of so many cells of each metric in turn. All those of a kind share one unembedding."""
    found: dict[Metric, list[np.ndarray]] = defaultdict(list)
    cell = row = 0
    for metric, count in metrics:
        found[metric].append(np.array([cell + np.arange(count), row + len(metric.reads) * np.arange(count)]))
        cell, row = cell + count, row + count * len(metric.reads)
    # By metric: its cells, and the row of each one's first read.
    members = {metric: np.hstack(own) for metric, own in found.items()}
    cells, values = [], []
    for needs, pick in (("logits", unembed.pick_logits), ("logprobs", unembed.pick_logprobs)):
        if kind := [metric for metric in members if metric.needs == needs]:
            rows = [(members[metric][1, :, None] + np.array(metric.rows)).ravel() for metric in kind]
            tokens = [np.tile(metric.tokens, members[metric].shape[1]) for metric in kind]
            picked = pick(final, *(torch.as_tensor(np.concatenate(x), device=final.device) for x in (rows, tokens)))
            for metric, part in zip(kind, picked.split([len(own) for own in rows]), strict=True):
                cells.append(members[metric][0])
                values.append(metric.combine(part.view(len(cells[-1]), -1)).float())
    for metric, (own, firsts) in members.items():
        if metric.needs == "vocabulary":
            cells.append(own)
            reads = torch.as_tensor(firsts[:, None] + np.arange(len(metric.reads)), device=final.device)
            for some in reads.split(MOST_VOCABULARY_ROWS // len(metric.reads) or 1):
                values.append(metric.combine(unembed.logits(final[some])).float())
    return torch.cat(values)[torch.as_tensor(np.argsort(np.concatenate(cells)), device=final.device)]
