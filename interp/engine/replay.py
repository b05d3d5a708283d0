"""The replay path: only what an edit can change is computed, for many cells at once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.attention import TreeAttention
from interp.backend.lanes import lanes_on, side_by_side
from interp.backend.network import Network
from interp.backend.sites import Taps
from interp.backend.stack import Stack
from interp.engine.batching import batches, keep_freed_memory, rows_that_fit
from interp.engine.cells import Activations, Cell, Edit, Pass, path_taps
from interp.engine.decoders import CachedDecoder
from interp.engine.measuring import measure
from interp.engine.plain import Plain
from interp.engine.trees import Tree, merged, overlaps

# What later tokens need of a pass, and what a replay does.
ATTENDED = ("keys", "values")
REPLAYED = ("resid_post", *ATTENDED)

Done = TypeVar("Done")


class Replay:
    name = "replay"

    def __init__(self, network: Network) -> None:
        self.network = network
        self.stack = Stack(network)
        self.rows = rows_that_fit(network)
        keep_freed_memory()

    @property
    def lanes(self) -> int:
        return lanes_on(self.network.device)

    def _tensor(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.network.device)

    def _forward(self, tree: Tree, taps: Taps) -> Float[Tensor, "node d_model"]:
        positions = self._tensor(tree.positions)
        attention = TreeAttention(np.array(tree.parents), (), self.network.device)
        return self.stack.forward(self.stack.embed(self._tensor(tree.tokens), positions), positions, attention, taps)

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

    def _record(
        self, tree: Tree, members: Sequence[Sequence[int]], sites: Collection[str], edits: Sequence[Edit] = ()
    ) -> list[Activations]:
        """Run `tree`, and keep for each member a copy of its own nodes, so that each can be freed alone."""
        wanted = set(sites) - {"resid_pre", "pattern"}
        if wanted & {"neuron", "mlp_out"}:
            wanted.add("resid_mid")
        kept: list[Activations] = [defaultdict(dict) for _ in members]
        indices = [self._tensor(nodes) for nodes in members]

        def record(activation: Tensor, site: str, layer: int) -> Tensor:
            for own, nodes in zip(kept, indices, strict=True):
                own[site][layer] = activation.index_select(0, nodes)
            return activation

        layers = range(self.network.n_layers)
        taps = path_taps(edits, range(len(tree)))
        for site, layer in [("resid_pre", 0), *((site, layer) for site in wanted for layer in layers)]:
            taps[site, layer].append(partial(record, site=site, layer=layer))
        record(self._forward(tree, taps), "final", 0)
        for own in kept if "resid_post" in wanted else ():
            own["resid_pre"] |= {layer: own["resid_post"][layer - 1] for layer in layers[1:]}
        return [dict(own) for own in kept]

    def passes(self, trees: Sequence[Tree], sites: Collection[str]) -> list[Pass]:
        found = list(map(Pass, trees, self.excerpts(trees, [range(len(tree)) for tree in trees], [*sites, *REPLAYED])))
        for run in found if "pattern" in sites else ():
            # Fused attention never forms the patterns.
            whole = Plain(self.network).edited_pass(run.tree, ["pattern"], ())
            run.activations["pattern"] = whole.activations["pattern"]
        return found

    def excerpts(
        self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]], sites: Collection[str] = ("resid_post",)
    ) -> list[Activations]:
        """Some sites at some nodes of each tree, and nothing more: by default, the stream."""

        def run(tree: Tree, members: dict[int, list[int]]) -> list[Activations]:
            return self._record(tree, [[own[node] for node in nodes[index]] for index, own in members.items()], sites)

        return self._each_tree(trees, run)

    def edited_pass(self, tree: Tree, sites: Collection[str], edits: Sequence[Edit]) -> Pass:
        return Pass(tree, self._record(tree, [range(len(tree))], [*sites, *REPLAYED], edits)[0], edits)

    def logprobs(self, texts: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Float[Tensor, " token"]]:
        """For each text, the log-probability of every token from its start on. Nothing is cached."""
        last = self.network.n_layers - 1

        def run(tree: Tree, members: dict[int, list[int]]) -> Sequence[Tensor]:
            reads = [nodes[starts[index] - 1 : len(texts[index]) - 1] for index, nodes in members.items()]
            needed, rows = self._tensor([node for nodes in reads for node in nodes]).unique(return_inverse=True)
            narrow = [partial(torch.index_select, dim=0, index=needed)]
            final = self._forward(tree, {("head", last): narrow, ("around_attn", last): narrow})
            tokens = self._tensor([token for index in members for token in texts[index][starts[index] :]])
            return self.stack.unembed.pick_logprobs(final, rows, tokens).split([len(nodes) for nodes in reads])

        # A text's last token predicts nothing, so it is never run.
        return self._each_tree([Tree.line(text[:-1] or text) for text in texts], run)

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

    def measure(self, cells: Sequence[Cell]) -> Iterator[tuple[list[int], Float[Tensor, " cell"]]]:
        return measure(self.stack, cells, self.rows, self.lanes)

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit] = (),
        step_edits: Sequence[Edit] = (),
    ) -> CachedDecoder:
        trees = [Tree.line(prompt) for prompt in prompts]
        if edits:
            passes = [self.edited_pass(tree, (), edits) for tree in trees]
        else:
            passes = list(map(Pass, trees, self.excerpts(trees, [range(len(tree)) for tree in trees], ATTENDED)))
        return CachedDecoder(self.stack, passes, owners, most_steps, step_edits)
