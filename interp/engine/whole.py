"""Whole passes through TransformerLens, for every text and every cell. Texts of one length share a batch.

Nothing is padded, so that a user's hook finds each token at its own position, counted from either end.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.network import Network
from interp.backend.taps import Taps
from interp.backend.unembedding import described
from interp.backend.whole import whole_logits
from interp.engine.batching import rows_that_fit, texts_that_fit
from interp.engine.cells import Activations, Edit, Pass, Scored, Tail, Wanted, edit_taps, edits_on_path
from interp.engine.decoding.decoders import CachedDecoder, Decoder, UncachedDecoder, agree
from interp.engine.plan import NEVER, CellNumbers, Plan
from interp.engine.route import locations_in
from interp.engine.trees import Tree


@dataclass(frozen=True)
class _Text:
    """One path through a tree, and the `edits` and `reads` that lie on it, by their positions."""

    tokens: Int[np.ndarray, " token"]
    edits: Sequence[Edit]
    reads: Int[np.ndarray, " read"]

    @classmethod
    def of(cls, tree: Tree, path: Sequence[int], edits: Sequence[Edit], reads: Sequence[int]) -> "_Text":
        return cls(tree.as_array[0, path], edits_on_path(path, edits), np.flatnonzero(np.isin(path, reads)))


class Whole:
    name = "plain"
    lanes = 1

    def __init__(self, network: Network) -> None:
        self.network = network
        self.rows = rows_that_fit(network)
        self.new_call()

    def new_call(self) -> None:
        """A user's hook may be written for one text at a time, or for a text all at once. Each call finds out anew."""
        self._batching: bool | None = None if self.network.is_hooked else True
        self._caching = True

    def _batches(self, texts: Sequence[_Text]) -> Iterator[list[int]]:
        lengths = defaultdict(list)
        for index, text in enumerate(texts):
            lengths[len(text.tokens)].append(index)
        for length, own in lengths.items():
            if self._batching is None and len(own) > 1:
                self._batching = self._hooks_take_batches(texts[own[0]].tokens, texts[own[-1]].tokens)
            most = texts_that_fit(self.rows, length) if self._batching else 1
            yield from (own[start : start + most] for start in range(0, len(own), most))

    @torch.no_grad()
    def _hooks_take_batches(self, *texts: np.ndarray) -> bool:
        alone = torch.cat([whole_logits(self.network, text[None], {}) for text in texts])
        with suppress(RuntimeError, IndexError, ValueError, AssertionError):
            return agree(self.network, whole_logits(self.network, np.stack(texts), {}), alone)
        return False

    def _logits(self, texts: Sequence[_Text], taps: Taps | None = None) -> Sequence[Float[Tensor, "read vocab"]]:
        """Run texts of one length in one batch, and give the logits at their reads."""
        firsts = len(texts[0].tokens) * np.arange(len(texts))
        own = edit_taps(
            replace(edit, nodes=edit.nodes + first)
            for text, first in zip(texts, firsts, strict=True)
            for edit in text.edits
        )
        for place, more in (taps or {}).items():
            own[place] += more
        reads = np.concatenate([text.reads + first for text, first in zip(texts, firsts, strict=True)])
        logits = whole_logits(self.network, np.stack([text.tokens for text in texts]), own, reads)
        return logits.split([len(text.reads) for text in texts])

    def _each(self, texts: Sequence[_Text]) -> Iterator[tuple[int, Float[Tensor, "read vocab"]]]:
        for batch in self._batches(texts):
            yield from zip(batch, self._logits([texts[index] for index in batch]), strict=True)

    def passes(self, trees: Sequence[Tree], wanted: Wanted, edits: Sequence[Edit] = ()) -> list[Pass]:
        places = locations_in(self.network, [*wanted, ("resid_pre", 0), ("final", 0)])
        paths = [(number, path) for number, tree in enumerate(trees) for path in tree.paths]
        kept: list[Activations] = [{site: {} for site, _ in places} for _ in trees]

        def record(activation: Tensor, site: str, layer: int, batch: list[int]) -> Tensor:
            for index, own in zip(
                batch, activation.to(self.network.device).unflatten(0, (len(batch), -1)), strict=True
            ):
                number, path = paths[index]
                if layer not in kept[number][site]:
                    # A pattern's last axis is the key's position, so a shorter path fills only its start.
                    width = max(trees[number].positions) + 1 if site == "pattern" else own.shape[-1]
                    kept[number][site][layer] = own.new_zeros(len(trees[number]), *own.shape[1:-1], width)
                kept[number][site][layer][path, ..., : own.shape[-1]] = own
            return activation

        texts = [_Text.of(trees[number], path, edits, path[-1:]) for number, path in paths]
        for batch in self._batches(texts):
            taps = {place: [partial(record, site=place[0], layer=place[1], batch=batch)] for place in places}
            self._logits([texts[index] for index in batch], taps)
        return [Pass(tree, own, edits) for tree, own in zip(trees, kept, strict=True)]

    def excerpts(self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]], wanted: Wanted) -> list[Activations]:
        found: dict[int, Activations] = {}
        for batch in self._batches([_Text.of(tree, tree.paths[0], (), ()) for tree in trees]):
            for index, run in zip(batch, self.passes([trees[index] for index in batch], wanted), strict=True):
                own = list(nodes[index])
                found[index] = {
                    site: {layer: x[own] for layer, x in layers.items()} for site, layers in run.activations.items()
                }
        return [found[index] for index in range(len(trees))]

    def logprobs(self, texts: Sequence[Scored], sets: Float[Tensor, "vocab set"] | None = None) -> list[Tensor]:
        wanted = [_Text(np.array(text.ids), (), np.arange(text.start - 1, text.stop - 1)) for text in texts]
        found = {}
        for index, logits in self._each(wanted):
            picks = torch.tensor([range(len(logits)), texts[index].tokens], dtype=torch.long, device=logits.device)
            found[index] = described([logits - logits.amax(-1, keepdim=True)], picks[0], picks[1], sets)
        return [found[index] for index in range(len(texts))]

    def pick_logprobs(
        self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]
    ) -> list[Float[Tensor, " pick"]]:
        logits = (self._at_reads([(base.tree, base.edits, range(len(base.tree)))])[0] for base in passes)
        return [
            _picked(own, [node for node, _ in wanted], [token for _, token in wanted])
            for own, wanted in zip(logits, picks, strict=True)
        ]

    def _at_reads(
        self, cells: Sequence[tuple[Tree, Sequence[Edit], Sequence[int]]]
    ) -> list[Float[Tensor, "read vocab"]]:
        """Give each edited tree's logits at its reads, from the first path that each lies on."""
        paths = [
            (number, path, own) for number, (tree, _, reads) in enumerate(cells) for path, own in _covering(tree, reads)
        ]
        found = dict(
            self._each([_Text.of(cells[number][0], path, cells[number][1], reads) for number, path, reads in paths])
        )
        parts: list[list[tuple[list[int], Tensor]]] = [[] for _ in cells]
        for index, (number, _, reads) in enumerate(paths):
            parts[number].append((reads, found[index]))
        return list(map(_in_order, parts))

    def measure(self, plan: Plan) -> Iterator[tuple[CellNumbers, Float[Tensor, " cell"]]]:
        # Each is run as its first cell: a set of unchanged cells, or one cell that is edited.
        sets = [*plan.unchanged(), *np.flatnonzero(plan.joins != NEVER)[:, None]]
        sets.sort(key=lambda cells: len(plan.groups[plan.group[cells[0]]].base.tree))
        most = texts_that_fit(self.rows, max((len(group.base.tree) for group in plan.groups), default=1))
        for start in range(0, len(sets), most):
            some = sets[start : start + most]
            firsts = np.array([cells[0] for cells in some])
            groups = [plan.groups[number] for number in plan.group[firsts]]
            edits = [list(group.base.edits) for group in groups]
            for edit in plan.edits_of(firsts):
                for cell in np.unique(edit.cells):
                    edits[cell].append(edit.take(edit.cells == cell))
            logits = self._at_reads(
                [(group.base.tree, own, group.metric.reads) for group, own in zip(groups, edits, strict=True)]
            )
            values = [
                group.metric.of_logits(own[None]).expand(len(cells))
                for group, own, cells in zip(groups, logits, some, strict=True)
            ]
            yield np.concatenate(some), torch.cat(values)

    def measure_tails(
        self, tails: Sequence[Tail], taps: Callable[[Int[np.ndarray, " row"]], Taps], with_logits: bool
    ) -> tuple[Float[Tensor, " tail"], Sequence[Float[Tensor, "read vocab"]]]:
        logits: list[Tensor] = []
        first = 0
        for tail, alike in groupby(tails):
            firsts, parts = first + len(tail) * np.arange(len(list(alike)))[:, None], []
            for path, reads in _covering(tail.tree, tail.metric.reads):
                rows = np.where(np.array(path) < tail.start, -1, firsts + path - tail.start).ravel()
                found = self._logits([_Text.of(tail.tree, path, (), reads)] * len(firsts), taps(rows))
                parts.append((reads, torch.stack(list(found), dim=1)))
            logits += _in_order(parts).unbind(1)
            first += len(tail) * len(firsts)
        return torch.cat([tail.metric.of_logits(own[None]) for tail, own in zip(tails, logits, strict=True)]), logits

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit] = (),
        step_edits: Sequence[Edit] = (),
    ) -> Decoder:
        def last_logits(texts: Sequence[Sequence[int]], steps: int) -> Float[Tensor, "text vocab"]:
            new = ([edit.repeated(range(len(text) - steps, len(text))) for edit in step_edits] for text in texts)
            return torch.cat(
                self._at_reads(
                    [(Tree.line(text), [*edits, *own], [len(text) - 1]) for text, own in zip(texts, new, strict=True)]
                )
            )

        def give_up() -> None:
            self._caching = False

        uncached = UncachedDecoder(last_logits, [prompts[owner] for owner in owners])
        # With a cache, a pattern's hook has only the newest query.
        caching = self._caching and all(edit.site != "pattern" for edit in step_edits)
        return CachedDecoder(self.network, uncached, edits, step_edits, give_up) if caching else uncached


def _covering(tree: Tree, reads: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Paths that hold all the reads between them, and the reads that each is the first to hold."""
    left = set(reads)
    for path in tree.paths:
        if own := sorted(left.intersection(path)):
            left.difference_update(own)
            yield path, own


def _in_order(parts: Sequence[tuple[list[int], Tensor]]) -> Tensor:
    if len(parts) == 1:
        return parts[0][1]
    return torch.cat([logits for _, logits in parts])[
        np.argsort([node for reads, _ in parts for node in reads]).tolist()
    ]


def _picked(logits: Float[Tensor, "read vocab"], rows: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, " pick"]:
    return logits.log_softmax(-1)[list(rows), list(tokens)]
