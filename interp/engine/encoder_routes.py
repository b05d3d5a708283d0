"""The two routes of a masked model or an encoder-decoder: whole passes, and a replay that spares layers.

In an encoder every token sees all others, so an edit spares the layers below it, but no tokens. Texts of one length
share a batch. A tree stands for one of three things:

    a masked model's text     a path for each copy of the text, of which a blank of several tokens needs several
    an encoder's input        one path. Only the encoder runs
    a decoder's texts         a path for each answer and foil, with the encoder's input as the tree's `source`

Shorter paths of a decoder are filled up at their ends, which no earlier token can see.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.encoders.network import EncoderNetwork, Tower
from interp.backend.encoders.passes import unembedding_of
from interp.backend.lanes import lanes_on
from interp.backend.sites import in_encoder, is_pattern
from interp.backend.taps import FINAL, Location, PassStopped, Tap, Taps, chained, stopping_after
from interp.backend.unembedding import NoUnembedding, Unembedding
from interp.engine.batching import batches
from interp.engine.cells import Edit, Pass, Wanted
from interp.engine.decoding.decoders import Decoder, Prompts
from interp.engine.decoding.with_encoder import DecoderWithEncoder
from interp.engine.plan import NEVER, CellNumbers, Measured, Plan
from interp.engine.route import Batch, Placement, Route, RowNumbers, RunRequest, read_metrics
from interp.engine.trees import Tree


class Join(NamedTuple):
    """Where a text enters a tower: at the embeddings, or at the residual stream before or after a block."""

    layer: int
    is_after: bool = False

    def location(self, tower: Tower) -> Location:
        return tower.prefix + ("resid_post" if self.is_after else "resid_pre"), self.layer


AT_EMBEDDINGS = Join(-1)


@dataclass(frozen=True)
class _Text:
    """One path of request number `number`, with its reads, and where it joins each tower.

    Its `twins` are the same text in other requests, which take their values from its rows.
    """

    number: int
    path: Sequence[int]
    reads: Sequence[int]
    joins: tuple[Join, ...]
    twins: list["_Text"] = field(default_factory=list)


class EncoderPasses(Route):
    """Every text runs through the model's own modules, from its embeddings on. Replay is checked against this."""

    network: EncoderNetwork
    unembedding: Unembedding | NoUnembedding = NoUnembedding()

    def __init__(self, network: EncoderNetwork, fast: bool = False) -> None:
        super().__init__(network)
        self.name = network.kind
        self.forward = network.forward_pass(fast)

    @property
    def lanes(self) -> int:
        is_ours = self.forward.is_thread_safe and not any(edit.is_users_code for edit in self.network.standing)
        return lanes_on(self.network.device) if is_ours else 1

    def n_keys(self, site: str, tree: Tree) -> int:
        if not tree.source:
            return len(tree)
        return super().n_keys(site, tree) if site == "pattern" else len(tree.source)

    def _joins(self, request: RunRequest) -> tuple[Join, ...]:
        """Say where the request joins each tower that it runs through."""
        return (AT_EMBEDDINGS,) * (2 if request.tree.source else 1)

    def lay_out(self, requests: Sequence[RunRequest], most_rows: int, lanes: int) -> list[Batch]:
        # By the length of what the encoder reads: groups of texts that share one run of the encoder.
        by_length: dict[tuple[int, bool], list[list[_Text]]] = defaultdict(list)
        first_with: dict[Tree, _Text] = {}
        for number, request in enumerate(requests):
            tree, joins = request.tree, self._joins(request)
            texts = [_Text(number, path, reads, joins) for path, reads in tree.paths_to(request.reads)]
            if tree.source:
                by_length[len(tree.source), True].append(texts)
                continue
            # Two sentences are often the same text, once the word in which they differ is masked.
            may_share = self.forward.is_fast and request.can_share_rows and len(tree.paths) == 1
            for text in texts:
                if may_share and first_with.setdefault(tree, text) is not text:
                    first_with[tree].twins.append(text)
                else:
                    by_length[len(text.path), False].append([text])
        laid_out = []
        for (length, has_decoder), groups in by_length.items():
            groups.sort(key=lambda texts: texts[0].joins)
            sizes = [_count_rows(requests[texts[0].number]) if has_decoder else length for texts in groups]
            # A user's hook may be written for one text.
            for members in batches(groups, sizes, 1 if self.network.is_hooked else most_rows, lanes):
                laid_out.append(self._batch(requests, members))
        return laid_out

    def _batch(self, requests: Sequence[RunRequest], groups: Sequence[Sequence[_Text]]) -> Batch:
        width = max(len(text.path) for texts in groups for text in texts)
        placements: list[Placement] = []
        first_row = 0
        for group_number, texts in enumerate(groups):
            tree = requests[texts[0].number].tree
            source_rows = np.arange(len(tree.source)) + group_number * len(tree.source) if tree.source else None
            for text in texts:
                rows = np.full(len(tree), -1)
                rows[text.path] = first_row + np.arange(len(text.path))
                placements += [Placement(each.number, rows, each.reads, source_rows) for each in (text, *text.twins)]
                first_row += width
                # The encoder runs once for all of a request's paths, so only the first has its rows.
                source_rows = None if source_rows is None else np.full_like(source_rows, -1)
        return Batch(placements, first_row, partial(self._run_batch, requests, groups, width))

    def _run_batch(
        self,
        requests: Sequence[RunRequest],
        groups: Sequence[Sequence[_Text]],
        width: int,
        taps: Taps,
        reads: RowNumbers,
        with_outputs: bool,
    ) -> Tensor | None:
        network, forward = self.network, self.forward
        texts = [text for group in groups for text in group]
        # The last node fills up a path that is too short.
        nodes = np.array([[*text.path, *[text.path[-1]] * (width - len(text.path))] for text in texts])
        tokens = np.stack(
            [np.take(requests[text.number].tree.tokens, row) for text, row in zip(texts, nodes, strict=True)]
        )
        # A user's hook may be waiting for the later layers.
        if not with_outputs and not network.is_hooked and taps and FINAL not in taps:
            taps = stopping_after(taps)

        with suppress(PassStopped):
            if requests[texts[0].number].tree.source:
                firsts = [group[0] for group in groups]
                sources = np.array([requests[text.number].tree.source for text in firsts])
                source_nodes = np.broadcast_to(np.arange(sources.shape[1]), sources.shape)
                joining, embedded = self._joining(0, requests, firsts, source_nodes)
                in_encoder_taps = {location: taps[location] for location in taps if location != FINAL}
                encoded = forward.encode(sources, chained(joining, in_encoder_taps), embedded)
                if len(texts) > len(groups):
                    encoded = encoded[np.repeat(np.arange(len(groups)), list(map(len, groups))).tolist()]
                joining, embedded = self._joining(1, requests, texts, nodes)
                return forward.decode(tokens, encoded, chained(joining, taps), reads, embedded)

            joining, embedded = self._joining(0, requests, texts, nodes)
            taps = chained(joining, _with_keys_as_nodes(taps, nodes[:, 0], width))
            # A joint edit looks at all its tokens, whether or not they are read.
            is_joint = any(edit.is_joint for text in texts for edit in requests[text.number].edits)
            needed = None if is_joint else reads
            if with_outputs:
                return forward.fill(tokens, taps, reads, embedded, needed)
            forward.encode(tokens, taps, embedded, needed)
        return None

    def _joining(
        self, tower_number: int, requests: Sequence[RunRequest], texts: Sequence[_Text], nodes: Int[np.ndarray, "t n"]
    ) -> tuple[Taps, int]:
        """Make the taps that add the texts to a tower's stream, and count those that start from their embeddings."""
        tower = self.network.towers[tower_number]
        streams: dict[Location, list[Tensor]] = defaultdict(list)
        for text, text_nodes in zip(texts, nodes, strict=True):
            join, past = text.joins[tower_number], requests[text.number].past
            if join != AT_EMBEDDINGS and past is not None:
                cached = past[join.location(tower)]
                is_all_of_it = np.array_equal(text_nodes, np.arange(len(cached)))
                streams[join.location(tower)].append(cached if is_all_of_it else cached[text_nodes.tolist()])
        taps = {location: [partial(_add_texts, parts)] for location, parts in streams.items()}
        return taps, len(texts) - sum(map(len, streams.values()))

    def _request(self, base: Pass, reads: Sequence[int], edits: Sequence[Edit]) -> RunRequest:
        return RunRequest(base.tree, reads, [*base.edits, *edits])

    def measure(self, plan: Plan) -> Iterator[Measured]:
        # The cells of a set have one value, so only its first is run. An edited cell is a set by itself.
        cell_sets = [*plan.unchanged(), *np.flatnonzero(plan.joins != NEVER)[:, None]]
        requests = []
        for cells, edits in zip(cell_sets, plan.edits_by_cell([cells[0] for cells in cell_sets]), strict=True):
            group = plan.group_of(cells[0])
            requests.append(self._request(group.base, group.metric.reads, edits))
        joins = list(map(self._joins, requests))
        # In this order, the cells of a batch have few lengths, and join at few places.
        order = sorted(range(len(requests)), key=lambda n: (_shape(requests[n].tree), joins[n]))
        sizes = [_count_rows(requests[number]) for number in order]

        def measure_batch(numbers: Sequence[int]) -> Measured:
            sets: list[CellNumbers] = [cell_sets[number] for number in numbers]
            metrics = [plan.group_of(cells[0]).metric for cells in sets]
            outputs = self.outputs_for(metrics[0], [requests[number] for number in numbers])
            values = read_metrics(self.unembedding, torch.cat(outputs), [(metric, 1) for metric in metrics])
            set_of_cell = np.repeat(np.arange(len(sets)), list(map(len, sets)))
            return np.concatenate(sets), values[torch.as_tensor(set_of_cell, device=values.device)]

        return self.in_batches(measure_batch, partial(batches, order, sizes), in_lanes=not plan.calls_users_code)

    def decoder(self, prompts: Prompts) -> Decoder:
        return DecoderWithEncoder(self.forward, self.unembedding, prompts)


class EncoderReplay(EncoderPasses):
    """A cell joins at the block of its first edit, with its cached stream. One in a decoder reuses the encoder's pass.

    Raises NotImplementedError, with the reason, for a network that cannot be run so.
    """

    def __init__(self, network: EncoderNetwork) -> None:
        if not all(tower.blocks for tower in network.towers):
            raise NotImplementedError("its layers cannot be found")
        super().__init__(network, fast=True)
        self.unembedding = unembedding_of(network)

    def passes(self, trees: Sequence[Tree], wanted: Wanted, edits: Sequence[Edit] = ()) -> list[Pass]:
        streams = [tower.prefix + site for tower in self.network.towers for site in ("resid_pre", "resid_post")]
        return super().passes(trees, [*wanted, *streams], edits)

    def _request(self, base: Pass, reads: Sequence[int], edits: Sequence[Edit]) -> RunRequest:
        # The pass's own edits are in its cached stream already.
        return RunRequest(base.tree, reads, edits, past=base)

    def _joins(self, request: RunRequest) -> tuple[Join, ...]:
        # A circuit's tail has a past too, but no stream in it.
        if request.past is None or (f"{self.network.text_prefix}resid_post", 0) not in request.past:
            return super()._joins(request)
        towers = self.network.towers[: 2 if request.tree.source else 1]
        firsts = [Join(len(tower.blocks) - 1, is_after=True) for tower in towers]
        for edit in request.edits:
            number = 1 if request.tree.source and not in_encoder(edit.site) else 0
            join = AT_EMBEDDINGS if edit.site.endswith("embed") else Join(edit.layer, edit.site.endswith("resid_post"))
            firsts[number] = min(firsts[number], join)
            if number == 0 and request.tree.source:
                firsts[1] = AT_EMBEDDINGS
        return tuple(firsts)


def _shape(tree: Tree) -> tuple[int, ...]:
    return (len(tree.source),) if tree.source else tuple(map(len, tree.paths))


def _count_rows(request: RunRequest) -> int:
    """Count the rows that a request takes in a batch. An encoder's pass that is only attended to counts a quarter."""
    tree = request.tree
    if not tree.source:
        return len(tree)
    reuses_encoder = request.past is not None and not any(in_encoder(edit.site) for edit in request.edits)
    return len(tree.paths) * max(map(len, tree.paths)) + len(tree.source) // (4 if reuses_encoder else 1)


def _add_texts(parts: Sequence[Tensor], stream: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
    return torch.cat([stream, *(part.to(stream) for part in parts)])


def _with_keys_as_nodes(taps: Taps, first_nodes: Int[np.ndarray, " text"], width: int) -> Taps:
    """Let taps see a pattern's keys by their nodes, which in a later copy of a text are not their positions."""
    if not first_nodes.any():
        return taps
    nodes = torch.as_tensor(np.repeat(first_nodes, width)[:, None, None] + np.arange(width))

    def by_node(pattern_taps: Sequence[Tap], pattern: Float[Tensor, "row head position"]) -> Tensor:
        index = nodes[: len(pattern)].to(pattern.device).expand_as(pattern)
        spread = pattern.new_zeros(*pattern.shape[:2], int(first_nodes.max()) + width).scatter(2, index, pattern)
        for tap in pattern_taps:
            spread = tap(spread)
        return spread.gather(2, index)

    return {place: [partial(by_node, each)] if is_pattern(place[0]) else each for place, each in taps.items()}
