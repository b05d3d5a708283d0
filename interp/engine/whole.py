"""Whole passes of a decoder: its ordinary forward pass, for every text and every cell.

This route serves decoders that cannot be replayed, and replay is checked against it. Texts of one length
share a batch. Nothing is padded, so a user's hook finds each token at its own position, counted from either end.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.network import Network
from interp.backend.taps import FINAL, PassStopped, Taps, stopping_after
from interp.backend.unembedding import NoUnembedding
from interp.engine.batching import batches
from interp.engine.cells import Edit
from interp.engine.decoding.decoders import Decoder, Prompts, WholeDecoder, logits_agree
from interp.engine.plan import NEVER, CellNumbers, Measured, Plan
from interp.engine.route import Batch, Placement, Route, RowNumbers, RunRequest
from interp.engine.trees import Tree


class Whole(Route):
    name = "plain"
    unembedding = NoUnembedding()

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._forward = network.forward_pass()
        self.new_call()

    def new_call(self) -> None:
        """Forget what is known of the user's hooks, which may be written for one text, or for a text all at once."""
        # Whether texts may share a batch. None means that this has to be tried.
        self._batching: bool | None = None if self.network.is_hooked else True
        # Whether decoding may use transformers' key-value cache.
        self.can_cache = True

    @property
    def lanes(self) -> int:
        # All threads would share the bridge's hooks.
        return 1

    def lay_out(self, requests: Sequence[RunRequest], most_rows: int, lanes: int) -> list[Batch]:
        """Each path through a tree is run as a text of its own."""
        paths_by_length = defaultdict(list)
        for number, request in enumerate(requests):
            for path, reads in request.tree.paths_to(request.reads):
                paths_by_length[len(path)].append((number, path, reads))
        laid_out = []
        for length, paths in paths_by_length.items():
            texts = np.stack([np.take(requests[number].tree.tokens, path) for number, path, _ in paths])
            if self._batching is None and len(texts) > 1:
                self._batching = self._hooks_take_batches(texts[[0, -1]])
            for members in batches(range(len(paths)), [length] * len(paths), most_rows if self._batching else 1):
                placements = []
                for text, member in enumerate(members):
                    number, path, reads = paths[member]
                    rows = np.full(len(requests[number].tree), -1)
                    rows[path] = text * length + np.arange(length)
                    placements.append(Placement(number, rows, reads))
                laid_out.append(Batch(placements, len(members) * length, partial(self._run_rows, texts[members])))
        return laid_out

    def _run_rows(
        self, texts: Int[np.ndarray, "text token"], taps: Taps, reads: RowNumbers, with_outputs: bool
    ) -> Tensor | None:
        # A user's hook may be waiting for the later layers.
        if not with_outputs and not self.network.is_hooked and taps and FINAL not in taps:
            taps = stopping_after(taps)
        with suppress(PassStopped):
            return self._forward(texts, taps, reads if with_outputs else reads[:0])
        return None

    @torch.no_grad()
    def _hooks_take_batches(self, texts: Int[np.ndarray, "text token"]) -> bool:
        alone = torch.cat([self._forward(text[None], {}, np.arange(len(text))) for text in texts])
        with suppress(RuntimeError, IndexError, ValueError, AssertionError):
            return logits_agree(self.network, self._forward(texts, {}, np.arange(texts.size)), alone)
        return False

    def measure(self, plan: Plan) -> Iterator[Measured]:
        # The cells of a set have one value, so only its first is run. An edited cell is a set by itself.
        cell_sets = [*plan.unchanged(), *np.flatnonzero(plan.joins != NEVER)[:, None]]
        cell_sets.sort(key=lambda cells: len(plan.group_of(cells[0]).base.tree))
        longest = max((len(group.base.tree) for group in plan.groups), default=1)

        def measure_batch(batch: Sequence[CellNumbers]) -> Measured:
            first_cells = [cells[0] for cells in batch]
            groups = list(map(plan.group_of, first_cells))
            requests = [
                RunRequest(group.base.tree, group.metric.reads, [*group.base.edits, *edits])
                for group, edits in zip(groups, plan.edits_by_cell(first_cells), strict=True)
            ]
            values = [
                group.metric.of_logits(logits[None]).expand(len(cells))
                for group, logits, cells in zip(
                    groups, self.outputs_for(groups[0].metric, requests), batch, strict=True
                )
            ]
            return np.concatenate(batch), torch.cat(values)

        return self.in_batches(measure_batch, partial(batches, cell_sets, [longest] * len(cell_sets)), in_lanes=False)

    def decoder(self, prompts: Prompts) -> Decoder:
        def last_logits(texts: Sequence[Sequence[int]], edits: Sequence[Sequence[Edit]]) -> Float[Tensor, "text vocab"]:
            edited_texts = zip(texts, edits, strict=True)
            return torch.cat(
                self.run([RunRequest(Tree.line(text), [len(text) - 1], each) for text, each in edited_texts])
            )

        # With a cache, a pattern's hook would get only the newest query.
        step_sites = {edit.site for edits in prompts.edits for edit in edits.at_new_tokens}
        use_cache = self.can_cache and "pattern" not in step_sites
        return WholeDecoder(self.network, last_logits, prompts, use_cache)
