"""Estimates of many patches' effects from a few backward passes."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import WITH_UNITS
from interp.engine.patching import Swap, Target
from interp.engine.runner import Runner


@torch.enable_grad()
def estimated_changes(
    runner: Runner, targets: Sequence[Target], swaps: Sequence[Sequence[Swap]], steps: int | None
) -> list[list[Float[Tensor, "node unit"]]]:
    """For each target's each swap, how far patching one node and unit alone would move the metric.

    The estimate is the change of the activation times the metric's gradient. Without `steps`, one
    backward pass gives the gradient at all the swaps. With `steps`, each swap is made by degrees, by
    itself, and its gradient is the mean over the midpoints of that many equal stretches.
    """
    cells, leaves, found = [], [], []
    for target, own in zip(targets, swaps, strict=True):
        changes = [(swap.values - swap.current(target.base)).float() for swap in own]
        nudges = [torch.zeros_like(change, requires_grad=True) for change in changes]
        found.append(list(zip(own, changes, nudges, strict=True)))
        if steps is None:
            nudged = (swap._replace(values=nudge) for swap, _, nudge in found[-1])
            cells.append(target.cell([edit for swap in nudged for edit in swap.edits(add=True)]))
            leaves.append(nudges)
            continue
        for swap, change, nudge in found[-1]:
            for step in range(steps):
                partway = swap._replace(values=change * (step + 0.5) / steps + nudge)
                cells.append(target.cell(partway.edits(add=True)))
                leaves.append([nudge])
    runner.backpropagate(cells, leaves)
    return [[_total(swap, change, nudge.grad) / (steps or 1) for swap, change, nudge in own] for own in found]


def _total(swap: Swap, change: Tensor, gradient: Tensor | None) -> Float[Tensor, "node unit"]:
    products = torch.zeros_like(change) if gradient is None else change * gradient
    if swap.site not in WITH_UNITS:
        products = products[:, None]
    return products.sum(-1) if products.ndim == 3 else products
