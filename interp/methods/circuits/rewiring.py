"""Running a clean text with some edges cut, to measure a circuit or to score every edge.

A cut edge carries its sender's output from the corrupt run. So each receiver reads a residual stream of its own:

    the stream - the sum over its cut edges of (the sender's output - the sender's corrupt output)

Only the *tail* of the text is run. That is all that follows the start which both texts share, where no edge matters.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.taps import Taps
from interp.edits.alignment import Aligned
from interp.edits.patching import Patching, Target
from interp.engine.batching import a_few_at_a_time, batches
from interp.engine.cells import TapLists
from interp.engine.route import Tail
from interp.methods.circuits.graph import SENDER_SITES, Graph, KeptEdges
from interp.methods.patching.estimators import Estimator

# The senders' outputs in one batch take at most this much memory.
BATCH_BYTES = 192 << 20
Key = TypeVar("Key")


class PreparedPair:
    """All that is needed to run a pair with edges cut, for each token of the clean text's tail.

    A token that has no partner in the corrupt text keeps its clean values.
    """

    @torch.no_grad()
    def __init__(self, graph: Graph, target: Target, with_logprobs: bool = True) -> None:
        clean, metric = target.base, target.metrics["clean"]
        start = min(target.item.shared, metric.reads[0])
        partners = target.item.partners("all", "clean")
        # A circuit holds at every token, but in a dialogue or a sentence "all" leaves out the scored ones.
        if len(metric.reads) == len(target.metrics["corrupt"].reads):
            partners = partners | dict(zip(metric.reads, target.metrics["corrupt"].reads, strict=True))
        tokens = range(start, len(clean.tree))
        corrupt = graph.sender_outputs(target.passes["corrupt"], [partners.get(token, 0) for token in tokens])
        logits = graph.runner.logits(clean, metric.reads) if with_logprobs else corrupt.new_zeros(0, 1)
        self.tail = Tail.of(clean, start, metric)
        self.corrupt_outputs: Float[Tensor, "token sender d_model"] = corrupt
        self.has_partner = corrupt.new_tensor([token in partners for token in tokens])[:, None, None]
        self.places = graph.token_places(target.item, len(clean.tree))[start:]
        self.clean_logprobs: Float[Tensor, "read vocab"] = logits.log_softmax(-1)
        self.nbytes = corrupt.nbytes + logits.nbytes + self.tail.nbytes


def prepare_pairs(graph: Graph, patching: Patching, items: Sequence[Aligned]) -> Iterator[tuple[Target, PreparedPair]]:
    for batch in a_few_at_a_time(items):
        for target in patching.targets(graph.runner, batch, SENDER_SITES):
            yield target, PreparedPair(graph, target)


def in_batches(graph: Graph, pairs: Sequence[PreparedPair], work: Callable[[range], Tensor]) -> Iterator[Tensor]:
    """Call `work` with the indices into `pairs` of one batch at a time, and refuse an answer that is not finite."""
    outputs_that_fit = BATCH_BYTES // (4 * len(graph.senders) * graph.network.d_model)
    # A run has a matrix of edges for each token, and one for each place.
    sizes = [max(len(pair.tail), len(graph.places)) for pair in pairs]

    def cut(most_rows: int, lanes: int) -> list[range]:
        return batches(range(len(pairs)), sizes, max(min(most_rows, outputs_that_fit), 1), lanes)

    # A metric of the whole vocabulary may be the user's function.
    for answer in graph.runner.route.in_batches(work, cut, in_lanes=pairs[0].tail.metric.needs != "vocabulary"):
        graph.runner.require_finite(answer)
        yield answer


@torch.no_grad()
def measure_circuits(
    graph: Graph, pair: PreparedPair, circuits: Sequence[Key], edges_of: Callable[[Key], KeptEdges]
) -> Float[np.ndarray, "2 circuit"]:
    """Give one pair's metric under each circuit, and its KL divergence from the clean run.

    The edges of all the circuits would not fit in memory, so `edges_of` makes them when their batch is run.
    """

    def measure(batch: range) -> Tensor:
        kept = np.stack([edges_of(circuits[index]) for index in batch])
        return run_circuits(graph, [pair] * len(batch), torch.as_tensor(kept))

    return torch.cat(list(in_batches(graph, [pair] * len(circuits), measure)), dim=1).cpu().numpy().astype(float)


def run_circuits(
    graph: Graph, pairs: Sequence[PreparedPair], kept: Float[Tensor, "circuit place sender receiver"]
) -> Float[Tensor, "2 pair"]:
    """Run one batch, and give each pair's metric and its KL divergence from the clean run.

    `kept` is 1 for an edge that is kept and 0 for one that is cut. It has one circuit for all pairs, or one for each.
    """
    rows = _Rows(graph, pairs)
    corrupt = rows.by_token(lambda pair: pair.corrupt_outputs)
    has_partner = rows.by_token(lambda pair: pair.has_partner)
    cut = (1 - kept.to(corrupt)).flatten(0, 1)
    matrix_of_row = rows.pair % len(kept) * len(graph.places) + rows.place

    def make_taps(chosen: Int[np.ndarray, " row"]) -> Taps:
        tokens, matrices = rows.tensor(rows.token[chosen]), rows.tensor(matrix_of_row[chosen])
        changes = Ledger(corrupt.new_empty(len(chosen), *corrupt.shape[1:]))

        def record(outputs: Float[Tensor, "row sender d_model"]) -> None:
            senders = slice(changes.count, changes.count + outputs.shape[1])
            changes.append((outputs - corrupt[tokens, senders]) * has_partner[tokens])

        def offsets(senders: slice, receivers: slice) -> Tensor:
            return -changes.weighted_sums(cut[:, senders, receivers][matrices].mT)

        return _rewiring_taps(graph, offsets, record)

    metrics, logits = graph.runner.route.measure_tails([pair.tail for pair in pairs], make_taps, with_logits=True)
    divergences = [
        (pair.clean_logprobs.exp() * (pair.clean_logprobs - pair_logits.log_softmax(-1))).sum(-1).mean()
        for pair, pair_logits in zip(pairs, logits, strict=True)
    ]
    return torch.stack([metrics, torch.stack(divergences).to(metrics.device)])


@torch.enable_grad()
def edge_scores(
    graph: Graph, targets: Sequence[Target], weights: Sequence[float], estimator: Estimator
) -> Float[np.ndarray, "place sender receiver"]:
    """Estimate every edge's effect, in a weighted sum over the pairs.

    The estimate is the sender's clean minus corrupt output, times the metric's gradient at the receiver. That gradient
    is taken in the clean run. If the estimator follows a path, it is instead the mean over some runs whose embeddings
    lie on the way from the clean text's to the corrupt text's.
    """
    steps = estimator.steps if estimator.follows_path else 1
    changes = {}
    for target in targets:
        pair = PreparedPair(graph, target, with_logprobs=False)
        clean_outputs = graph.sender_outputs(target.base, list(range(pair.tail.start, len(pair.tail.tree))))
        changes[pair] = (clean_outputs - pair.corrupt_outputs) * pair.has_partner
    runs = [pair for pair in changes for _ in range(steps)]
    run_weights = np.repeat(weights, steps) / steps
    toward_corrupt = np.tile((np.arange(steps) + 0.5) / steps if estimator.follows_path else 0.0, len(targets))
    shape = (len(graph.places), *graph.edges.shape)

    def score(batch: range) -> Tensor:
        pairs = [runs[index] for index in batch]
        rows = _Rows(graph, pairs)
        batch_changes = rows.by_token(lambda pair: changes[pair])
        # Each receiver gets `extra` times its sender's change. That is zero, and its gradient is the edge's score.
        extra = torch.zeros(shape, device=batch_changes.device, requires_grad=True)

        def make_taps(chosen: Int[np.ndarray, " row"]) -> Taps:
            change = batch_changes[rows.tensor(rows.token[chosen])].float()
            places = rows.tensor(rows.place[chosen])
            shift = -change[:, 0] * change.new_tensor(toward_corrupt[batch][rows.pair[chosen]].tolist())[:, None]

            def offsets(senders: slice, receivers: slice) -> Tensor:
                return extra[:, senders, receivers][places].mT @ change[:, senders]

            taps = _rewiring_taps(graph, offsets, record=None)
            taps["resid_pre", 0].insert(0, lambda embeddings: embeddings + shift.to(embeddings))
            return taps

        with graph.runner.relevance(estimator.uses_relevance):
            metrics, _ = graph.runner.route.measure_tails([pair.tail for pair in pairs], make_taps, with_logits=False)
        return torch.autograd.grad(metrics @ metrics.new_tensor(run_weights[batch].tolist()), extra)[0]

    return sum((scores.cpu().numpy() for scores in in_batches(graph, runs, score)), np.zeros(shape))


class _Rows:
    """The tails of a batch's pairs, end to end. For each row there is its `pair`, its `place` and its `token`.

    A pair's values are held once, however often it is in the batch. With the pairs A, B, A, of two tokens each, `pair`
    is 0 0 1 1 2 2 and `token` is 0 1 2 3 0 1. Each array ends with an entry for the row -1, which is how a route that
    runs whole texts numbers the tokens before a tail. Its values are zeros, so nothing changes those tokens.
    """

    def __init__(self, graph: Graph, pairs: Sequence[PreparedPair]) -> None:
        self._tokens: dict[PreparedPair, range] = {}
        count = 0
        for pair in dict.fromkeys(pairs):
            self._tokens[pair] = range(count, count + len(pair.tail))
            count += len(pair.tail)
        self.token = np.concatenate([*(self._tokens[pair] for pair in pairs), [-1]])
        self.pair = np.append(np.repeat(range(len(pairs)), [len(pair.tail) for pair in pairs]), 0)
        self.place = np.concatenate([*(pair.places for pair in pairs), [0]])
        self.tensor = partial(torch.as_tensor, device=graph.network.device)

    def by_token(self, values_of: Callable[[PreparedPair], Tensor]) -> Float[Tensor, "token ..."]:
        """Join the distinct pairs' values, with zeros for the row -1."""
        values = list(map(values_of, self._tokens))
        return torch.cat([*values, torch.zeros_like(values[0][:1])])


def _rewiring_taps(
    graph: Graph,
    offsets: Callable[[slice, slice], Float[Tensor, "row receiver d_model"]],
    record: Callable[[Float[Tensor, "row sender d_model"]], None] | None,
) -> TapLists:
    """Make the taps of one forward pass, in which every receiver reads a residual stream of its own.

    Args:
        offsets: given the senders that some receivers read, and those receivers, what to add to the stream for each.
        record: is told the senders' outputs, in order, as they are computed.
    """
    # The activations of the layer that is being computed.
    current: dict[str, Tensor] = {}

    def keep(activation: Tensor, site: str, layer: int) -> Tensor:
        if site == "resid_pre":
            current.clear()
        current[site] = activation.to(graph.network.device)
        if record and site == "attn_out":
            record(graph.attention_outputs(layer, current.get("head"), current[site]))
        elif record and (site == "mlp_out" or (site, layer) == ("resid_pre", 0)):
            record(current[site][:, None])
        return activation

    def streams_for(receivers: slice, stream: Tensor) -> Float[Tensor, "row receiver d_model"]:
        senders = slice(graph.senders_read[receivers.start])
        return (stream[:, None] + offsets(senders, receivers)).to(stream)

    def feed_heads(activation: Tensor, site: str, layer: int) -> Tensor:
        # A layer's queries, keys and values read the same senders, so their streams are computed at once.
        first, receivers = graph.receivers_at["q", layer].start, graph.receivers_at[site, layer]
        if "qkv" not in current:
            current["qkv"] = streams_for(slice(first, graph.receivers_at["v", layer].stop), current["resid_pre"])
        streams = current["qkv"][:, receivers.start - first : receivers.stop - first]
        return graph.wiring.layers[layer].project_each(site, streams).to(activation)

    def feed_sublayer(activation: Tensor, site: str, layer: int) -> Tensor:
        wires, stream = graph.wiring.layers[layer], current["resid_pre"]
        if site == "mlp_in" and wires.mlp_reads_attention:
            stream = stream + current["attn_out"]
        norm = wires.before_mlp if site == "mlp_in" and wires.before_mlp else wires.before_attention
        return norm(streams_for(graph.receivers_at[site, layer], stream)[:, 0]).to(activation)

    def feed_logits(stream: Tensor) -> Tensor:
        return stream + offsets(slice(len(graph.senders)), slice(-1, None))[:, 0].to(stream)

    taps: TapLists = defaultdict(list)
    for site in SENDER_SITES:
        for layer in graph.network.layers_with(site):
            taps[site, layer].append(partial(keep, site=site, layer=layer))
    for site, layer in graph.receivers_at:
        feed = feed_heads if site in ("q", "k", "v") else feed_sublayer
        taps[site, layer].append(partial(feed, site=site, layer=layer))
    taps["resid_post", graph.network.n_layers - 1].append(feed_logits)
    return taps


class Ledger:
    """The senders' outputs during one forward pass, of which each receiver takes a weighted sum.

    It computes `weights @ torch.cat(outputs_so_far)`. Written that way, the backward pass would keep a copy of all
    earlier outputs for every layer. So the outputs go into one buffer, and their gradients into another.
    """

    def __init__(self, buffer: Float[Tensor, "row sender d_model"]) -> None:
        self.count = 0
        self._outputs = buffer
        self._gradient = torch.zeros_like(buffer) if torch.is_grad_enabled() else buffer[:0]
        # Autograd cannot see into the buffers, so this scalar links each sum to the outputs before it. An output then
        # gets its gradient only after every sum that reads it has added to that.
        self._link = buffer.new_zeros(())

    def append(self, outputs: Float[Tensor, "row sender d_model"]) -> None:
        senders = slice(self.count, self.count + outputs.shape[1])
        self._link = _Append.apply(self._link, outputs, self._outputs[:, senders].data, self._gradient[:, senders])
        self.count = senders.stop

    def weighted_sums(self, weights: Float[Tensor, "row receiver sender"]) -> Float[Tensor, "row receiver d_model"]:
        """Sum the outputs of the first senders, as many as `weights` has columns for."""
        senders = slice(weights.shape[2])
        return _WeightedSums.apply(self._link, weights, self._outputs[:, senders], self._gradient[:, senders])


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, link: Tensor, outputs: Tensor, buffer: Tensor, gradient: Tensor) -> Tensor:
        buffer.copy_(outputs)
        context.gradient = gradient
        return link.clone()

    @staticmethod
    def backward(context: Any, link_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return link_gradient, context.gradient.clone(), None, None


class _WeightedSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, link: Tensor, weights: Tensor, outputs: Tensor, gradient: Tensor) -> Tensor:
        context.weights, context.outputs, context.gradient = weights.detach(), outputs, gradient
        return weights @ outputs

    @staticmethod
    def backward(context: Any, sums_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        if context.needs_input_grad[0]:
            context.gradient.baddbmm_(context.weights.mT, sums_gradient)
        return sums_gradient.new_zeros(()), sums_gradient @ context.outputs.mT, None, None
