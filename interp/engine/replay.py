"""Replay: only what an edit can change is computed, for many cells at once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.attention import TreeAttention
from interp.backend.lanes import lanes_on, side_by_side
from interp.backend.network import Network
from interp.backend.stack import Stack
from interp.backend.taps import Taps
from interp.engine.batching import batches, keep_freed_memory, rows_that_fit
from interp.engine.cells import Activations, Edit, Pass, Scored, Tail, Wanted, edit_taps
from interp.engine.decoding.decoders import Decoder, ReplayDecoder
from interp.engine.layout import only_reads
from interp.engine.measuring import Measured, measure, read
from interp.engine.plan import Plan
from interp.engine.route import locations_in
from interp.engine.trees import Tree, merged, overlaps
from interp.engine.whole import Whole

# What later tokens need of a pass. It stays on its layer's device.
ATTENDED = ("keys", "values", "mixed")

Done = TypeVar("Done")


class _Enough(Exception):
    """Ends a pass whose later layers are not wanted."""


def _enough(activation: Tensor) -> Tensor:
    raise _Enough


class Replay:
    name = "replay"

    def __init__(self, network: Network) -> None:
        self.network = network
        self.stack = Stack(network)
        self.rows = int(min(rows_that_fit(network), self.stack.longest))
        self._attended = {(site, layer) for site in ATTENDED for layer in range(network.n_layers)}
        # A recurrent mixer's state is known only to transformers' own cache.
        self._recurrent = Whole(network) if any(layer.mixers for layer in network.layers) else None
        keep_freed_memory()

    @property
    def lanes(self) -> int:
        # Quantised and offloaded layers keep state while they run.
        stateful = self.network.is_quantised or self.network.is_offloaded
        # So may a user's function, which stays on the user's thread.
        stateful |= any(own.is_users_code for own in self.network.standing)
        return 1 if stateful else lanes_on(self.network.device)

    def _tensor(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(np.asarray(numbers, dtype=int), device=self.network.device)

    def _forward(
        self, nodes: Int[np.ndarray, "3 node"], taps: Taps, reads: np.ndarray | None = None
    ) -> Float[Tensor, "node d_model"]:
        """`nodes` are tokens, positions and parents. With `reads`, the other rows of the answer mean nothing."""
        tokens, positions, parents = nodes
        attention = TreeAttention(parents, (), self.network.device.type == "cpu")
        needed = {} if reads is None else only_reads(self.stack, reads, len(tokens))
        return self.stack.forward(tokens, positions, attention, taps, needed, embedded=True)

    def _each_tree(
        self, trees: Sequence[Tree], run: Callable[[Tree, dict[int, list[int]]], Sequence[Done]]
    ) -> list[Done]:
        """`run` gets a batch as one tree, with the nodes in it of `trees[i]` by i, and answers for each i."""

        def run_merged(indices: Sequence[int]) -> dict[int, Done]:
            tree, nodes = merged(trees[index] for index in indices)
            return dict(zip(indices, run(tree, dict(zip(indices, nodes, strict=True))), strict=True))

        # Sorting puts texts that start alike in the same batch.
        order = sorted(range(len(trees)), key=lambda index: trees[index].tokens)
        ordered = [trees[index] for index in order]
        parts = batches(order, list(map(len, ordered)), self.rows, self.lanes, overlaps(ordered))
        found = {index: done for part in side_by_side(run_merged, parts, self.lanes) for index, done in part.items()}
        return [found[index] for index in range(len(trees))]

    def _kept(
        self,
        trees: Sequence[Tree],
        places: Collection[tuple[str, int]],
        edits: Sequence[Edit] = (),
    ) -> list[Activations]:
        """Each tree gets a copy of its own nodes, so that each can be freed alone."""

        def run(tree: Tree, members: dict[int, list[int]]) -> list[Activations]:
            kept: list[Activations] = [defaultdict(dict) for _ in members]
            rows, home = list(map(self._tensor, members.values())), self.network.device

            def record(activation: Tensor, site: str, layer: int) -> Tensor:
                for own, index, chosen in zip(kept, members, rows, strict=True):
                    whole = activation[..., : max(trees[index].positions) + 1] if site == "pattern" else activation
                    copy = whole.index_select(0, chosen.to(whole.device))
                    own[site][layer] = copy if site in ATTENDED else copy.to(home)
                return activation

            taps = edit_taps(edits)
            for site, layer in places:
                taps[site, layer].append(partial(record, site=site, layer=layer))
            record(self._forward(tree.as_array, taps), "final", 0)
            return [dict(own) for own in kept]

        return self._each_tree(trees, run)

    def passes(self, trees: Sequence[Tree], wanted: Wanted, edits: Sequence[Edit] = ()) -> list[Pass]:
        places = locations_in(self.network, [*wanted, "resid_post"])
        # A cell that joins in the MLP is spared attention, and takes its output from here.
        spared = {layer for site, layer in places if site in ("resid_mid", "router", "expert", "neuron", "mlp_out")}
        places |= {("attn_out", layer) for layer in spared.intersection(self.network.layers_with("attn_out"))}
        # A block's input is the output of the one before, unless it is edited.
        inputs = {0, *(own.site.layer for own in self.network.standing if own.site.name == "resid_pre")}
        places = {place for place in places if place[0] != "resid_pre"} | self._attended
        places |= {("resid_pre", layer) for layer in inputs}
        found = self._kept(trees, places, edits)
        for own in found:
            outputs = {layer: own["resid_post"][layer - 1] for layer in range(1, self.network.n_layers)}
            own["resid_pre"] = dict(sorted((outputs | own["resid_pre"]).items()))
        return [Pass(tree, own, edits) for tree, own in zip(trees, found, strict=True)]

    def excerpts(self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]], wanted: Wanted) -> list[Activations]:
        places = locations_in(self.network, wanted)
        deepest = self.network.n_layers if ("final", 0) in places else max(layer for _, layer in places)

        def run(tree: Tree, members: dict[int, list[int]]) -> list[Activations]:
            rows = np.array([own[node] for index, own in members.items() for node in nodes[index]])
            chosen, counts = self._tensor(rows), [len(nodes[index]) for index in members]
            kept: list[Activations] = [{site: {} for site, _ in places} for _ in members]

            def record(activation: Tensor, site: str, layer: int) -> Tensor:
                copy = activation.index_select(0, chosen.to(activation.device)).to(self.network.device)
                for own, part in zip(kept, copy.split(counts), strict=True):
                    own[site][layer] = part
                return activation

            taps = edit_taps(())
            for site, layer in places:
                taps[site, layer].append(partial(record, site=site, layer=layer))
            taps["resid_post", deepest].append(_enough)
            with suppress(_Enough):
                record(self._forward(tree.as_array, taps, np.unique(rows)), "final", 0)
            return kept

        return self._each_tree(trees, run)

    def logprobs(self, texts: Sequence[Scored], sets: Float[Tensor, "vocab set"] | None = None) -> list[Tensor]:
        def run(tree: Tree, members: dict[int, list[int]]) -> Sequence[Tensor]:
            reads = [nodes[texts[index].start - 1 : texts[index].stop - 1] for index, nodes in members.items()]
            needed, rows = np.unique(
                np.array([node for nodes in reads for node in nodes], dtype=int), return_inverse=True
            )
            final = self._forward(tree.as_array, {}, needed if len(needed) else None)[self._tensor(needed)]
            tokens = self._tensor([token for index in members for token in texts[index].tokens])
            found = self.stack.unembed.pick_logprobs(final, self._tensor(rows), tokens, sets)
            return found.split([len(own) for own in reads])

        # The last token that is scored predicts nothing, so it is never run.
        return self._each_tree([Tree.line(text.ids[: max(text.stop - 1, 1)]) for text in texts], run)

    def pick_logprobs(
        self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]
    ) -> list[Float[Tensor, " pick"]]:
        def run(some: Sequence[int]) -> Sequence[Tensor]:
            firsts = np.cumsum([0, *(len(passes[index].tree) for index in some)]).tolist()
            rows = [first + node for index, first in zip(some, firsts, strict=False) for node, _ in picks[index]]
            tokens = [token for index in some for _, token in picks[index]]
            final = torch.cat([passes[index].final for index in some])
            logprobs = self.stack.unembed.pick_logprobs(final, self._tensor(rows), self._tensor(tokens))
            return logprobs.split([len(picks[index]) for index in some])

        parts = batches(range(len(passes)), [len(p.tree) for p in passes], self.rows, self.lanes)
        return [logprobs for part in side_by_side(run, parts, self.lanes) for logprobs in part]

    def measure(self, plan: Plan) -> Iterator[Measured]:
        return measure(self.stack, plan, self.rows, self.lanes)

    def measure_tails(
        self, tails: Sequence[Tail], taps: Callable[[Int[np.ndarray, " row"]], Taps], with_logits: bool
    ) -> tuple[Float[Tensor, " tail"], Sequence[Float[Tensor, "read vocab"]]]:
        distinct = list(dict.fromkeys(tails))
        *starts, first_row = np.cumsum([0, *(own.start for own in distinct)])
        pasts, firsts = dict(zip(distinct, starts, strict=True)), np.cumsum([0, *map(len, tails)])
        # Attention's pool has each distinct tail's past, and then the rows.
        pool = [np.append(-1, pasts[own] + np.arange(own.start))[:-1] for own in distinct]
        for own, first in zip(tails, firsts, strict=False):
            entries = np.concatenate([pasts[own] + np.arange(own.start), first_row + first + np.arange(len(own)), [-1]])
            pool.append(entries[own.tree.as_array[2, own.start :]])
        on_cpu = self.network.device.type == "cpu"
        attention = TreeAttention(np.concatenate(pool), [(own.past, own.start) for own in distinct], on_cpu)
        tokens, positions, _ = np.hstack([own.tree.as_array[:, own.start :] for own in tails])
        reads = [first - own.start + np.array(own.metric.reads) for own, first in zip(tails, firsts, strict=False)]
        final = self.stack.forward(tokens, positions, attention, taps(np.arange(len(tokens))), {}, embedded=True)
        final = final[self._tensor(np.concatenate(reads))]
        logits = self.stack.unembed.logits(final).split(list(map(len, reads))) if with_logits else ()
        return read(self.stack.unembed, final, [(own.metric, 1) for own in tails]), logits

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit] = (),
        step_edits: Sequence[Edit] = (),
    ) -> Decoder:
        if self._recurrent:
            return self._recurrent.decoder(prompts, owners, most_steps, edits, step_edits)
        trees = [Tree.line(prompt) for prompt in prompts]
        kept = self._kept(trees, self._attended, edits)
        return ReplayDecoder(self.stack, list(map(Pass, trees, kept)), owners, most_steps, step_edits)
