"""Circuits whose members are chosen by descent, starting from their attribution scores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.edits.alignment import Aligned
from interp.edits.patching import Patching
from interp.engine.batching import batches
from interp.methods.circuits.graph import Graph
from interp.methods.circuits.members import Members
from interp.methods.circuits.rewiring import Wired, each_wired, measured, rewired, rows_at_once
from interp.seeds import stream

BATCH, RATE = 16, 0.15
# Of the squared error of the metric, as a share of the gap, beside the divergence as a share of the empty circuit's.
METRIC_WEIGHT = 2.0
# The expected size starts at so many times the one that is wanted, and gets there after this share of the updates.
SURPLUS, SHRINKING = 8, 0.6
# How steeply the first log-odds rise with the log of a member's score.
STEEPNESS = 2.0
HELD_BYTES = 1 << 30
Order = Int[np.ndarray, " member"]


class _Pairs:
    """The training pairs, of which as many are kept ready as fit."""

    def __init__(self, graph: Graph, patching: Patching, items: Sequence[Aligned]) -> None:
        self.graph, self.patching, self.items = graph, patching, items
        self._held: dict[Aligned, tuple[Wired, float]] = {}
        self._room = HELD_BYTES

    def take(self, items: Sequence[Aligned]) -> list[tuple[Wired, float]]:
        """Each with its clean run's metric."""
        found = {item: self._held[item] for item in items if item in self._held}
        for target, pair in each_wired(self.graph, self.patching, [item for item in items if item not in found]):
            found[target.item] = pair, self.graph.runner.measure(target.baselines()[:1]).item()
            if pair.nbytes <= self._room:
                self._held[target.item], self._room = found[target.item], self._room - pair.nbytes
        return [found[item] for item in items]

    def batches(self) -> Iterator[list[tuple[Wired, float]]]:
        random = stream(self.patching.seed, "learning")
        while True:
            for some in np.array_split(random.permutation(len(self.items)), math.ceil(len(self.items) / BATCH)):
                yield self.take([self.items[index] for index in some])


@dataclass
class Learning:
    graph: Graph
    members: Members
    patching: Patching
    items: Sequence[Aligned]

    def __post_init__(self) -> None:
        self._batches = _Pairs(self.graph, self.patching, self.items).batches()
        self._random = stream(self.patching.seed, "masks")
        empty = [
            measured(self.graph, pair, [np.arange(0)], self.members.alone)[0] - (clean, 0)
            for pair, clean in next(self._batches)
        ]
        gaps, divergences = np.transpose(empty)
        self._scales = max(float(np.square(gaps).mean()), 1e-12), max(float(divergences.mean()), 1e-6)

    def order(self, scores: Float[np.ndarray, " member"], sizes: Sequence[int], updates: int) -> Order:
        """All members, such that for each size the first so many are its circuit. Each is learned within the next."""
        order = np.argsort(-np.abs(scores), kind="stable")
        odds = STEEPNESS * np.log(np.maximum(np.abs(scores), 1e-30))
        # One whose score is exactly zero lies where nothing differs, or where nothing is read.
        count = int(np.count_nonzero(scores))
        stages = sorted((size for size in sizes if 0 < size < count), reverse=True)
        for size in stages:
            open_ = order[:count]
            odds[open_] = self._trained(open_, odds[open_], size, math.ceil(updates / len(stages)))
            order[:count], count = self._without_dead_ends(open_[np.argsort(-odds[open_], kind="stable")], size), size
        return order

    def _without_dead_ends(self, order: Order, size: int) -> Order:
        """The first `size` all lead to the logits, if there are so many that do. The others follow in their order."""
        kept = self.members.leading_somewhere(self.graph, self.members.only(order[:size]))
        for candidate in order:
            if kept.sum() == size:
                break
            if not kept[candidate]:
                kept[candidate] = True
                kept[candidate] = self.members.leading_somewhere(self.graph, kept)[candidate]
        return order[np.argsort(~kept[order], kind="stable")]

    @torch.enable_grad()
    def _trained(self, open_: Order, start: np.ndarray, size: int, updates: int) -> np.ndarray:
        """The log-odds of the members that are still open. Each update draws one mask, from the hard concrete."""
        odds = torch.tensor(start, dtype=torch.float32, device="cpu", requires_grad=True)
        optimiser = torch.optim.Adam([odds], RATE, betas=(0.9, 0.99), eps=1e-12)
        first = min(SURPLUS * size, (len(open_) + size) / 2)
        owners = torch.as_tensor(self.members.owners, dtype=torch.long, device="cpu")
        for update in range(updates):
            wanted = size * (first / size) ** max(1 - update / (SHRINKING * updates), 0)
            noise = torch.tensor(self._random.logistic(size=len(open_)), dtype=torch.float32, device="cpu")
            gates = (torch.sigmoid((_centred(odds, wanted) + noise) * 1.5) * 1.2 - 0.1).clamp(0, 1)
            values = torch.cat([gates.new_zeros(len(self.members) + 1), gates.new_ones(1)])
            kept = values.index_put((torch.as_tensor(open_, device="cpu"),), gates)[owners]
            optimiser.zero_grad()
            kept.backward(self._gradient(kept.detach()))
            optimiser.step()
        return _centred(odds, size).detach().numpy()

    def _gradient(self, kept: Float[Tensor, "place sender receiver"]) -> Tensor:
        batch, kept = next(self._batches), kept.to(self.graph.network.device).requires_grad_()
        for some in batches(batch, [len(pair.places) for pair, _ in batch], rows_at_once(self.graph)):
            pairs, clean = zip(*some, strict=True)
            self.graph.runner.require_finite(found := rewired(self.graph, pairs, kept[None]))
            errors = (found[:, 0] - found.new_tensor(clean)).square() / self._scales[0]
            ((METRIC_WEIGHT * errors + found[:, 1] / self._scales[1]).sum() / len(batch)).backward(inputs=[kept])
        return torch.zeros_like(kept, device="cpu") if kept.grad is None else kept.grad.cpu()


def _centred(odds: Float[Tensor, " member"], size: float) -> Float[Tensor, " member"]:
    """Shifted so that `size` members are expected. Raising one then lowers the others, in the gradient too."""
    with torch.no_grad():
        low, high = odds.min() - 30, odds.max() + 30
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if torch.sigmoid(odds - middle).sum() > size else (low, middle)
        slopes = torch.sigmoid(odds - middle) * torch.sigmoid(middle - odds) + 1e-20
    moved = (odds - odds.detach()) @ slopes / slopes.sum()
    return odds - middle - moved
