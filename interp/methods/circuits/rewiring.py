"""Clean texts run with some edges carrying the corrupt run's values: measuring circuits, and scoring edges."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backend.lanes import side_by_side
from interp.backend.taps import Taps
from interp.edits.alignment import Aligned
from interp.edits.patching import Patching, Target
from interp.engine.batching import a_few_at_a_time, batches, texts_that_fit
from interp.engine.cells import Tail
from interp.engine.replay import ATTENDED
from interp.methods.circuits.graph import SITES, Graph
from interp.methods.circuits.ledger import Ledger

# Of what the senders write in one batch.
BATCH_BYTES = 192 << 20


@dataclass(frozen=True, eq=False)
class Wired:
    """One pair, ready to be run with some of its edges cut.

    Only the tail of its clean text is held, as no edge changes the start that both texts share.

    `corrupt` is what the senders wrote in the corrupt run, at the nodes that are `partnered` there.
    """

    tail: Tail
    corrupt: Float[Tensor, "node sender d_model"]
    partnered: Float[Tensor, "node 1 1"]
    places: Int[np.ndarray, " node"]
    logprobs: Float[Tensor, "read vocab"]

    @classmethod
    @torch.no_grad()
    def of(cls, graph: Graph, target: Target, with_logprobs: bool = True) -> "Wired":
        base, metric = target.base, target.metrics["clean"]
        start = min(target.item.prefix, metric.reads[0])
        partners = target.item.partners("all", "clean")
        # A circuit holds at every token. In a dialogue or a sentence, "all" leaves out the scored ones.
        if len(metric.reads) == len(target.metrics["corrupt"].reads):
            partners = partners | dict(zip(metric.reads, target.metrics["corrupt"].reads, strict=True))
        nodes = range(start, len(base.tree))
        corrupt = graph.written(target.passes["corrupt"], [partners.get(node, 0) for node in nodes])
        partnered = corrupt.new_tensor([node in partners for node in nodes])[:, None, None]
        past = {
            site: {layer: x[:start].clone() for layer, x in base.activations.get(site, {}).items()} for site in ATTENDED
        }
        logits = graph.runner.logits(base, metric.reads) if with_logprobs else corrupt.new_zeros(0, 1)
        places = graph.places_of(target.item, len(base.tree))[start:]
        return cls(Tail(base.tree, start, past, metric), corrupt, partnered, places, logits.log_softmax(-1))

    @property
    def nbytes(self) -> int:
        past = (x for layers in self.tail.past.values() for x in layers.values())
        return sum(x.numel() * x.element_size() for x in (self.corrupt, self.logprobs, *past))


def each_wired(graph: Graph, patching: Patching, items: Sequence[Aligned]) -> Iterator[tuple[Target, Wired]]:
    for some in a_few_at_a_time(items):
        for target in patching.targets(graph.runner, some, SITES):
            yield target, Wired.of(graph, target)


def rows_at_once(graph: Graph) -> int:
    """Say how many rows a batch may hold, which is fewer with gradients."""
    fitting = BATCH_BYTES // (4 * len(graph.senders) * graph.network.d_model)
    return max(min(fitting, texts_that_fit(graph.runner.route.rows)), 1)


class _Rows:
    """The tails of several runs, end to end. The row -1 is for a token before its tail, which is left as it is."""

    def __init__(self, graph: Graph, runs: Sequence[Wired]) -> None:
        self.distinct = list(dict.fromkeys(runs))
        firsts = dict(zip(self.distinct, np.cumsum([0, *(len(own.places) for own in self.distinct)]), strict=False))
        # For each row: its node among the distinct pairs', its run and its place.
        self.nodes = np.concatenate([*(firsts[own] + np.arange(len(own.places)) for own in runs), [-1]])
        self.runs = np.append(np.repeat(range(len(runs)), [len(own.places) for own in runs]), 0)
        self.places = np.concatenate([*(own.places for own in runs), [0]])
        self.index = partial(torch.as_tensor, device=graph.network.device)

    @staticmethod
    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts, torch.zeros_like(parts[0][:1])])


def rewired(
    graph: Graph, runs: Sequence[Wired], kept: Float[Tensor, "circuit place sender receiver"]
) -> Float[Tensor, "run 2"]:
    """Each run's metric, and its divergence from the clean run. There is one circuit for all, or one for each."""
    rows = _Rows(graph, runs)
    corrupt, partnered = (
        rows.joined([getattr(own, name) for own in rows.distinct]) for name in ("corrupt", "partnered")
    )
    cut = (1 - kept.to(corrupt)).flatten(0, 1)
    groups = rows.runs % len(kept) * kept.shape[1] + rows.places

    def taps(chosen: Int[np.ndarray, " row"]) -> Taps:
        nodes, own = rows.index(rows.nodes[chosen]), rows.index(groups[chosen])
        ledger = Ledger(corrupt.new_empty(len(chosen), *corrupt.shape[1:]))

        def outputs(written: Tensor) -> None:
            ledger.enter((written - corrupt[nodes, ledger.count : ledger.count + written.shape[1]]) * partnered[nodes])

        return graph.taps(lambda seen, receivers: -ledger.mixed(cut[:, :seen, receivers][own].mT), outputs)

    values, logits = graph.runner.route.measure_tails([own.tail for own in runs], taps, with_logits=True)
    divergences = [
        (own.logprobs.exp() * (own.logprobs - found.log_softmax(-1))).sum(-1).mean()
        for own, found in zip(runs, logits, strict=True)
    ]
    return torch.stack([values, torch.stack(divergences).to(values.device)], dim=1)


@torch.no_grad()
def measured(
    graph: Graph,
    pair: Wired,
    circuits: Sequence[Any],
    edges: Callable[[Any], Bool[np.ndarray, "place sender receiver"]],
) -> Float[np.ndarray, "circuit 2"]:
    """Measure one pair as `rewired` does, under many circuits.

    The `edges` of each are made only when its batch is run.
    """

    def run(some: Sequence[Any]) -> Tensor:
        return rewired(graph, [pair] * len(some), torch.as_tensor(np.stack(list(map(edges, some)))))

    # A user's metric stays on the user's thread.
    lanes = 1 if pair.tail.metric.needs == "vocabulary" else graph.runner.route.lanes
    parts = batches(circuits, [max(len(pair.places), len(graph.places))] * len(circuits), rows_at_once(graph), lanes)
    graph.runner.require_finite(found := torch.cat(side_by_side(run, parts, lanes)).cpu())
    return found.numpy().astype(float)


@torch.enable_grad()
def edge_scores(
    graph: Graph, targets: Sequence[Target], weights: Sequence[float], steps: int
) -> Float[np.ndarray, "place sender receiver"]:
    """Each sender's clean-minus-corrupt output times the gradient at each receiver, in a weighted sum over pairs.

    The gradient is the mean over `steps` runs whose embeddings lie between the corrupt and the clean.
    """
    changes, runs = {}, []
    for target, weight in zip(targets, weights, strict=True):
        pair = Wired.of(graph, target, with_logprobs=False)
        changes[pair] = (
            graph.written(target.base, range(pair.tail.start, len(pair.tail.tree))) - pair.corrupt
        ) * pair.partnered
        runs += [(pair, weight / steps, (step + 0.5) / steps) for step in range(steps)]
    total = np.zeros((len(graph.places), *graph.edges.shape))
    for batch in batches(runs, [len(pair.places) for pair, _, _ in runs], rows_at_once(graph)):
        graph.runner.require_finite(scores := _scores(graph, changes, *zip(*batch, strict=True)))
        total += scores.cpu().numpy()
    return total


def _scores(
    graph: Graph, changes: dict[Wired, Tensor], runs: Sequence[Wired], weights: Sequence[float], shares: Sequence[float]
) -> Float[Tensor, "place sender receiver"]:
    """The gradient at more of each edge's change, with the embeddings moved these shares of the way to corrupt."""
    rows = _Rows(graph, runs)
    change = rows.joined([changes[own] for own in rows.distinct])
    more = torch.zeros(len(graph.places), *graph.edges.shape, device=change.device, requires_grad=True)

    def taps(chosen: Int[np.ndarray, " row"]) -> Taps:
        own, places = change[rows.index(rows.nodes[chosen])].float(), rows.index(rows.places[chosen])
        shift = -own[:, 0] * own.new_tensor(np.array(shares)[rows.runs[chosen]].tolist())[:, None]
        return graph.taps(lambda seen, receivers: more[:, :seen, receivers][places].mT @ own[:, :seen], shift=shift)

    values, _ = graph.runner.route.measure_tails([own.tail for own in runs], taps, with_logits=False)
    return torch.autograd.grad(values @ values.new_tensor(weights), more)[0]
