"""Learning a circuit: a mask over the members is trained by gradient descent, starting from their scores."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.edits.alignment import Aligned
from interp.edits.patching import Patching
from interp.methods.circuits.graph import Graph, Members
from interp.methods.circuits.rewiring import PreparedPair, in_batches, measure_circuits, prepare_pairs, run_circuits
from interp.methods.circuits.searches import PAIRS_PER_UPDATE
from interp.seeds import stream

LEARNING_RATE = 0.15
# The metric's squared error counts this much beside the divergence. Each is divided by the empty circuit's.
METRIC_WEIGHT = 2.0
# The expected size starts at SURPLUS times the circuit's, and shrinks to it over this share of the updates.
SURPLUS, SHRINKING_SHARE = 8, 0.6
# The first log-odds are this times the log of a member's absolute score.
STEEPNESS = 2.0
# Prepared pairs are kept between updates, up to this much memory.
CACHE_BYTES = 1 << 30
MemberOrder = Int[np.ndarray, " member"]


class MaskLearner:
    """Chooses a circuit's members by gradient descent, starting from their scores.

    Each member has the log-odds of being kept. An update draws one mask from them, by the hard concrete distribution
    (Louizos et al. 2018), and lowers the masked model's divergence from the clean run and its metric's squared error.
    """

    def __init__(self, graph: Graph, members: Members, patching: Patching, items: Sequence[Aligned]) -> None:
        self.graph, self.members = graph, members
        self._batches = _endless_batches(graph, patching, items)
        self._random = stream(patching.seed, "masks")
        gaps, divergences = [], []
        for pair, clean_metric in next(self._batches):
            metric, divergence = measure_circuits(graph, pair, [np.arange(0)], members.edges)[:, 0]
            gaps.append(metric - clean_metric)
            divergences.append(divergence)
        self._empty_error = max(float(np.square(gaps).mean()), 1e-12)
        self._empty_divergence = max(float(np.mean(divergences)), 1e-6)

    def order(self, scores: Float[np.ndarray, " member"], sizes: Sequence[int], updates: int) -> MemberOrder:
        """Order all members so that, for each size, the first so many are the circuit of that size.

        The largest circuit is learned first, and each smaller one is chosen among the members of the one before.
        """
        order = np.argsort(-np.abs(scores), kind="stable")
        log_odds = STEEPNESS * np.log(np.maximum(np.abs(scores), 1e-30))
        # A member whose score is exactly zero lies where the texts do not differ, or where nothing is read.
        count = int(np.count_nonzero(scores))
        sizes = sorted((size for size in sizes if 0 < size < count), reverse=True)
        for size in sizes:
            candidates = order[:count]
            log_odds[candidates] = self._train(candidates, log_odds[candidates], size, math.ceil(updates / len(sizes)))
            order[:count] = self._replace_dead_ends(candidates[np.argsort(-log_odds[candidates], kind="stable")], size)
            count = size
        return order

    def _replace_dead_ends(self, order: MemberOrder, size: int) -> MemberOrder:
        """Of the first `size` members, replace each that has no path to the logits by the next best that has one."""
        kept = self.members.reach_logits(self.graph, order[:size])
        for candidate in order:
            if kept.sum() == size:
                break
            if not kept[candidate]:
                kept[candidate] = True
                kept[candidate] = self.members.reach_logits(self.graph, kept)[candidate]
        return order[np.argsort(~kept[order], kind="stable")]

    @torch.enable_grad()
    def _train(
        self, candidates: MemberOrder, start: Float[np.ndarray, " member"], size: int, updates: int
    ) -> Float[np.ndarray, " member"]:
        """Give the candidates' log-odds after training them for a circuit of `size` members."""
        log_odds = torch.tensor(start, dtype=torch.float32, device="cpu", requires_grad=True)
        optimiser = torch.optim.Adam([log_odds], LEARNING_RATE, betas=(0.9, 0.99), eps=1e-12)
        first_size = min(SURPLUS * size, (len(candidates) + size) / 2)
        member_of_edge = torch.as_tensor(self.members.member_of_edge, dtype=torch.long, device="cpu")
        for update in range(updates):
            expected_size = size * (first_size / size) ** max(1 - update / (SHRINKING_SHARE * updates), 0)
            noise = torch.tensor(self._random.logistic(size=len(candidates)), dtype=torch.float32, device="cpu")
            # A noisy sigmoid is stretched to (-0.1, 1.1) and clipped, so that many gates are exactly 0 or 1.
            gates = (torch.sigmoid((_shift_to_size(log_odds, expected_size) + noise) * 1.5) * 1.2 - 0.1).clamp(0, 1)
            # Two more entries, a 0 and a 1, are for the edges whose member is OUTSIDE (-2) or ALWAYS (-1).
            all_gates = torch.cat([gates.new_zeros(len(self.members) + 1), gates.new_ones(1)])
            kept = all_gates.index_put((torch.as_tensor(candidates, device="cpu"),), gates)[member_of_edge]
            optimiser.zero_grad()
            kept.backward(self._loss_gradient(kept.detach()))
            optimiser.step()
        return _shift_to_size(log_odds, size).detach().numpy()

    def _loss_gradient(self, kept: Float[Tensor, "place sender receiver"]) -> Float[Tensor, "place sender receiver"]:
        pairs, clean_metrics = zip(*next(self._batches), strict=True)
        kept = kept.to(self.graph.network.device).requires_grad_()

        def run(batch: range) -> Tensor:
            metrics, divergences = run_circuits(self.graph, [pairs[index] for index in batch], kept[None])
            errors = (metrics - metrics.new_tensor([clean_metrics[index] for index in batch])).square()
            return METRIC_WEIGHT * (errors / self._empty_error) + divergences / self._empty_divergence

        for losses in in_batches(self.graph, pairs, run):
            (losses.sum() / len(pairs)).backward(inputs=[kept])
        return torch.zeros_like(kept, device="cpu") if kept.grad is None else kept.grad.cpu()


def _endless_batches(
    graph: Graph, patching: Patching, items: Sequence[Aligned]
) -> Iterator[list[tuple[PreparedPair, float]]]:
    """Go through the pairs again and again in shuffled batches, each pair with its clean run's metric."""
    random = stream(patching.seed, "learning")
    cache: dict[Aligned, tuple[PreparedPair, float]] = {}
    room = CACHE_BYTES
    while True:
        for indices in np.array_split(random.permutation(len(items)), math.ceil(len(items) / PAIRS_PER_UPDATE)):
            batch = [items[index] for index in indices]
            prepared = {item: cache[item] for item in batch if item in cache}
            for target, pair in prepare_pairs(graph, patching, [item for item in batch if item not in cache]):
                clean_run, _ = target.baselines()
                prepared[target.item] = pair, graph.runner.measure([clean_run]).item()
                if pair.nbytes <= room:
                    cache[target.item] = prepared[target.item]
                    room -= pair.nbytes
            yield [prepared[item] for item in batch]


def _shift_to_size(log_odds: Float[Tensor, " member"], size: float) -> Float[Tensor, " member"]:
    """Subtract one number, found by bisection, from all the log-odds so that `size` members are expected."""
    with torch.no_grad():
        low, high = log_odds.min() - 30, log_odds.max() + 30
        for _ in range(40):
            shift = (low + high) / 2
            if torch.sigmoid(log_odds - shift).sum() > size:
                low = shift
            else:
                high = shift
        slopes = torch.sigmoid(log_odds - shift) * torch.sigmoid(shift - log_odds) + 1e-20
    # This is zero, but it has the shift's gradient: raising one member's log-odds lowers all the others'.
    shift_change = (log_odds - log_odds.detach()) @ slopes / slopes.sum()
    return log_odds - shift - shift_change
