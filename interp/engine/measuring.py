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
from interp.engine.batching import FEWEST_LANE_ROWS, batches, dealt
from interp.engine.cells import Cell, Metric
from interp.engine.layout import ORDER, Plan, plan, run_plans

MOST_VOCABULARY_ROWS = 256
# The indices of some cells, and their metrics.
Measured = tuple[list[int], Float[Tensor, " cell"]]


def measure(stack: Stack, cells: Sequence[Cell], rows: int, lanes: int) -> Iterator[Measured]:
    """A batch of at most `rows` at a time."""
    n_layers = len(stack.blocks)
    plans, unchanged = [], defaultdict(list)
    for index, cell in enumerate(cells):
        if planned := plan(index, cell, n_layers):
            plans.append(planned)
        else:
            unchanged[cell.base, cell.metric].append(index)
    for group in batches(list(unchanged), [len(metric.reads) for _, metric in unchanged], rows):
        final = torch.cat([base.final[list(metric.reads)] for base, metric in group])
        values = _read(stack.unembed, final, [metric for _, metric in group])
        owners = [entry for entry, key in enumerate(group) for _ in unchanged[key]]
        yield [index for key in group for index in unchanged[key]], values[owners]

    def run(batch: Sequence[Plan]) -> Measured:
        return [p.index for p in batch], _read(stack.unembed, run_plans(stack, batch), [p.cell.metric for p in batch])

    plans.sort(key=lambda p: (p.layer, ORDER[p.site]))
    if torch.is_grad_enabled():
        # A backward pass keeps every layer's activations, so it is done before the next batch starts.
        yield from map(run, _batches(plans, n_layers, max(rows // 4, 1), lanes=1))
    else:
        # A metric of the whole vocabulary may be the user's own function, which stays on the user's thread.
        lanes = 1 if any(p.cell.metric.needs == "vocabulary" for p in plans) else lanes
        yield from side_by_side(run, _batches(plans, n_layers, rows, lanes), lanes)


def _batches(plans: list[Plan], n_layers: int, rows: int, lanes: int) -> list[Sequence[Plan]]:
    """The lanes get equal work, and the longest batches go first, so that the lanes end together."""

    def cost(p: Plan) -> int:
        return len(p.nodes) * (n_layers - p.layer)

    shares = dealt(plans, map(cost, plans), lanes)
    if min(sum(len(p.nodes) for p in share) for share in shares) < FEWEST_LANE_ROWS:
        shares = [plans]
    found = [batch for share in shares for batch in batches(share, [len(p.nodes) for p in share], rows)]
    return sorted(found, key=lambda batch: sum(map(cost, batch)), reverse=True)


def _read(unembed: Unembedding, final: Float[Tensor, "read d_model"], metrics: list[Metric]) -> Float[Tensor, " cell"]:
    """`final` holds each cell's reads in turn. All the metrics of a kind share one unembedding."""
    firsts = np.cumsum([0, *(len(metric.reads) for metric in metrics)])
    members = defaultdict(list)
    for index, metric in enumerate(metrics):
        members[metric].append(index)
    values = final.new_zeros(len(metrics), dtype=torch.float32)
    for needs, pick in (("logits", unembed.pick_logits), ("logprobs", unembed.pick_logprobs)):
        if group := [metric for metric in members if metric.needs == needs]:
            rows = [(firsts[members[metric], None] + np.array(metric.rows)).ravel() for metric in group]
            tokens = [np.tile(metric.tokens, len(members[metric])) for metric in group]
            picked = pick(final, *(torch.as_tensor(np.concatenate(x), device=final.device) for x in (rows, tokens)))
            for metric, part in zip(group, picked.split([len(r) for r in rows]), strict=True):
                values[members[metric]] = metric.combine(part.view(len(members[metric]), -1)).float()
    for metric, cells in members.items():
        if metric.needs == "vocabulary":
            for some in batches(cells, [len(metric.reads)] * len(cells), MOST_VOCABULARY_ROWS):
                reads = torch.as_tensor(firsts[some, None] + np.arange(len(metric.reads)))
                values[some] = metric.combine(unembed.logits(final[reads])).float()
    return values
