"""Replay: the fast route, which computes only what an edit can change, for many cells at once.

It runs the model's own layers on a flat list of rows (`backend/stack.py`). Texts that start alike share their rows.
How cells are measured is in `replay_cells.py`.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.attention import ATTENDED
from interp.backend.lanes import lanes_on
from interp.backend.network import Network
from interp.backend.stack import Stack
from interp.backend.taps import FINAL, Taps, apply_taps, chained
from interp.engine.batching import batches
from interp.engine.cells import Edit, Pass, Wanted
from interp.engine.decoding.decoders import Decoder, ReplayDecoder
from interp.engine.plan import Measured, Plan
from interp.engine.replay_cells import RowLayout, lay_end_to_end, measure_cells, spare_unread_rows
from interp.engine.route import Batch, Placement, Route, Rows, RunRequest, locations_in
from interp.engine.trees import Tree, count_shared_nodes, merged
from interp.engine.whole import Whole

AFTER_ATTENTION = ("resid_mid", "router", "expert", "neuron", "mlp_out")


class Replay(Route):
    name = "replay"

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.stack = Stack(network)
        self.unembedding = self.stack.unembedding
        self.rows = int(min(self.rows, self.stack.longest))
        self._attended = {(site, layer) for site in ATTENDED for layer in range(network.n_layers)}
        # A recurrent mixer's state is known only to transformers' own cache, so such a model decodes by whole passes.
        self._decoding_route = Whole(network) if any(layer.mixers for layer in network.layers) else None

    @property
    def lanes(self) -> int:
        # Quantised and offloaded layers keep state while they run, and so may a user's function.
        network = self.network
        if network.is_quantised or network.is_offloaded or any(edit.is_users_code for edit in network.standing):
            return 1
        return lanes_on(network.device)

    def lay_out(self, requests: Sequence[RunRequest], most_rows: int, lanes: int) -> list[Batch]:
        numbers = range(len(requests))
        if not all(request.can_share_rows for request in requests):
            sizes = [len(request.tree) - request.start for request in requests]
            return [self._end_to_end(requests, members) for members in batches(numbers, sizes, most_rows)]
        # No node can change an earlier one, so a tree is run only as far as it is read.
        trees = [request.tree.up_to(max(request.reads, default=0)) for request in requests]
        # Sorting puts texts that start alike in the same batch.
        order = sorted(numbers, key=lambda number: trees[number].tokens)
        ordered = [trees[number] for number in order]
        laid_out = []
        for members in batches(order, list(map(len, ordered)), most_rows, lanes, count_shared_nodes(ordered)):
            tree, member_rows = merged(trees[number] for number in members)
            placements = [
                Placement(number, np.array(rows), requests[number].reads)
                for number, rows in zip(members, member_rows, strict=True)
            ]
            laid_out.append(Batch(placements, len(tree), partial(self._forward, RowLayout(*tree.as_array), True)))
        return laid_out

    def _end_to_end(self, requests: Sequence[RunRequest], members: Sequence[int]) -> Batch:
        chosen = [requests[number] for number in members]
        bases = [request.past or Pass(request.tree, {}) for request in chosen]
        starts, stops = np.array([(request.start, len(request.tree)) for request in chosen]).T
        layout, shifts = lay_end_to_end(bases, np.arange(len(bases)), starts, stops)
        placements = []
        for number, request, shift in zip(members, chosen, shifts, strict=True):
            nodes = np.arange(len(request.tree))
            placements.append(Placement(number, np.where(nodes < request.start, -1, nodes + shift), request.reads))
        return Batch(placements, len(layout.tokens), partial(self._forward, layout, False))

    def _forward(
        self, layout: RowLayout, can_spare: bool, taps: Taps, reads: Rows, with_outputs: bool
    ) -> Tensor | None:
        """With `can_spare`, no tap needs the rows that are not read, so the last layer's later steps leave them out."""
        if not with_outputs and FINAL not in taps:
            taps = chained(taps, {("resid_post", max(layer for _, layer in taps)): [_stop_the_pass]})
        needed = spare_unread_rows(self.stack, reads, len(layout.tokens)) if can_spare and len(reads) else {}
        with suppress(_PassStopped):
            final = self.stack.forward(layout.tokens, layout.positions, layout.attention(self.stack), taps, needed)
            final = apply_taps(taps, *FINAL, final)
            if with_outputs:
                return final[torch.as_tensor(reads, device=final.device)]
        return None

    def passes(self, trees: Sequence[Tree], wanted: Wanted, edits: Sequence[Edit] = ()) -> list[Pass]:
        network = self.network
        locations = locations_in(network, [*wanted, "resid_post", FINAL]) | self._attended
        # A cell whose first edit comes after attention takes attention's output from its pass.
        layers = {layer for site, layer in locations if site in AFTER_ATTENTION}
        locations |= {("attn_out", layer) for layer in layers.intersection(network.layers_with("attn_out"))}
        # A block's input is stored once, as the output of the block before, unless a standing edit changes it.
        layers = {0, *(edit.site.layer for edit in network.standing if edit.site.name == "resid_pre")}
        locations -= {("resid_pre", layer) for layer in range(network.n_layers)}
        locations |= {("resid_pre", layer) for layer in layers}
        passes = self._record_passes(trees, locations, edits)
        for run in passes:
            run.activations["resid_pre"] = {
                layer: run["resid_pre", layer] if layer in layers else run["resid_post", layer - 1]
                for layer in range(network.n_layers)
            }
        return passes

    def logprobs_in(
        self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]
    ) -> list[Float[Tensor, " pick"]]:
        """Return, for each pass, the log-probability of each (node, next token), without running any layer again."""

        def unembed(members: Sequence[int]) -> Sequence[Tensor]:
            rows, tokens, first_row = [], [], 0
            for number in members:
                rows += [first_row + node for node, _ in picks[number]]
                tokens += [token for _, token in picks[number]]
                first_row += len(passes[number].tree)
            final = torch.cat([passes[number].final for number in members])
            index = torch.tensor([rows, tokens], dtype=torch.long, device=final.device)
            return self.unembedding.pick_logprobs(final, *index).split([len(picks[number]) for number in members])

        cut = partial(batches, range(len(passes)), [len(run.tree) for run in passes])
        return [logprobs for part in self.in_batches(unembed, cut) for logprobs in part]

    def measure(self, plan: Plan) -> Iterator[Measured]:
        return measure_cells(self, self.stack, plan)

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        prompt_of_row: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit],
        step_edits: Sequence[Edit],
    ) -> Decoder:
        if self._decoding_route:
            return self._decoding_route.decoder(prompts, prompt_of_row, most_steps, edits, step_edits)
        passes = self._record_passes(list(map(Tree.line, prompts)), self._attended | {FINAL}, edits)
        return ReplayDecoder(self.stack, passes, prompt_of_row, most_steps, step_edits)


class _PassStopped(Exception):
    """Ends a pass whose later layers are not wanted."""


def _stop_the_pass(activation: Tensor) -> Tensor:
    raise _PassStopped
