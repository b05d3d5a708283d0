"""The job of `head_scores`. Each attention pattern is reduced as it is computed, so that none is kept."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backend.sites import as_at
from interp.backend.taps import Taps
from interp.edits.alignment import Aligned
from interp.edits.options import At
from interp.engine.route import Batch, RunRequest
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.methods.inputs import as_items, pairs_of, with_columns
from interp.methods.marking import mark_text, shown_as
from interp.methods.reading.head_scores_result import RULES
from interp.methods.reading.options import HeadScores
from interp.methods.reading.texts import report_left_out, selected_positions, tokenise_side
from interp.model import runner_of
from interp.results.files import Tables

CHUNK_TOKENS = 3072


class Selection(NamedTuple):
    """The queries and keys that a call asks for."""

    keys: At
    at: At
    side: str
    site: str

    def in_item(self, item: Aligned) -> tuple[list[int], Bool[np.ndarray, "query key"]]:
        """List the queries that have a key, and mark each one's keys."""
        ids = np.array(item.texts[self.side].ids)
        queries = np.array(selected_positions(item, self.at, self.side), dtype=int)[:, None]
        attended = item.keys_at_site(self.site)
        positions = np.arange(len(attended.texts[self.side].ids))
        if self.keys in RULES and attended is not item:
            raise InputError(
                f"keys=\"{self.keys}\" goes by the query's own text, but cross-attention's keys are in the input. "
                "Name a span or a position of the input."
            )
        if self.keys in RULES and self.keys in item.spans[self.side]:
            raise InputError(
                f'{item.where}: keys="{self.keys}" could be the span of that name, or {RULES[str(self.keys)]}. '
                "Rename the span."
            )
        if self.keys == "previous":
            is_key = positions == queries - 1
        elif self.keys in RULES:
            is_key = (ids == ids[queries]) & (positions < queries)
            if self.keys == "induction":
                # The last token is never an earlier copy, so no key rolls around to the start.
                is_key = np.roll(is_key, 1, axis=1)
        else:
            is_key = np.isin(positions, self._named_keys(attended)) & (
                (positions <= queries) | attended.sees_later_tokens
            )
        has_key = is_key.any(1)
        return queries[has_key, 0].tolist(), is_key[has_key]

    def _named_keys(self, item: Aligned) -> Sequence[int]:
        name = str(self.keys).partition(":")[0]
        if name in ("answer", "foil") and item.pair.kind == "prompt" and name not in item.spans[self.side]:
            raise InputError(f'No token of the prompt can see the {name}. With keys="{self.keys}", use at="{name}".')
        try:
            return selected_positions(item, self.keys, self.side)
        except InputError as error:
            raise InputError(f"{error} keys= also takes {', '.join(RULES)}.") from None


class HeadScoresJob(Job):
    def __init__(self, options: HeadScores) -> None:
        runner, side = runner_of(options.model), options.side
        selection = Selection(as_at(options.keys), as_at(options.at), side, options.site)
        layers = [site.layer for site in sites_in_layers(runner, options.site, options.layers)]
        items = tokenise_side(runner, as_items(options.items), selection.at, side, [options.site], closed=True)
        super().__init__(runner, pairs_of(items))
        self.items, left_out = [], []
        for item in items:
            queries, _ = selection.in_item(item)
            if queries:
                self.items.append(item)
            else:
                left_out.append(item.pair)
        repeats = selection.keys in ("duplicate", "induction")
        remedy = (
            "Give texts in which tokens repeat." if repeats else "A query sees only itself and the tokens before it."
        )
        report_left_out(left_out, len(items), f'no query has a key for keys="{selection.keys}"', remedy)
        self.task = partial(_scores, selection=selection, layers=layers)
        self.cells = len(self.items) * sum(runner.network.units(options.site, layer) or 0 for layer in layers)
        self.arguments = {"keys": selection.keys, "at": selection.at, "layers": layers}
        if options.site != "pattern":
            self.arguments["site"] = options.site
        # Only the last query is marked, since each has keys of its own.
        first = self.items[0]
        queries, is_key = selection.in_item(first)
        read = {"read": queries[-1:] if selection.keys in RULES else queries}
        keys, attended = {"key": np.flatnonzero(is_key[-1]).tolist()}, first.keys_at_site(options.site)
        own_marks, input_marks = (read | keys, {}) if attended is first else (read, keys)
        own_line = mark_text(runner, first.texts[side].encoded, own_marks)
        if first.typed is first:
            lines = {"text": own_line}
        else:
            lines = {"text": mark_text(runner, first.typed.texts[side].encoded, input_marks), "decoder": own_line}
        self.marked_item = shown_as(first.id, lines)
        self.chunks = chunked(self.items, (lambda item: len(item.texts[side].ids), CHUNK_TOKENS))

    def stages(self) -> Stages:
        return (yield Stage("table", self.task, self.chunks))


@torch.no_grad()
def _scores(runner: Runner, items: Sequence[Aligned], selection: Selection, layers: Sequence[int]) -> Tables:
    device = runner.network.device
    queries, key_marks = zip(*map(selection.in_item, items), strict=True)
    texts = [item.texts[selection.side].encoded for item in items]
    requests = [
        RunRequest(runner.line_to(text.ids, reads[-1], text.source), reads)
        for text, reads in zip(texts, queries, strict=True)
    ]
    # By item and layer.
    scores: dict[tuple[int, int], Float[Tensor, " head"]] = {}

    def taps_for(batch: Batch) -> Taps:
        # A pattern's last axis goes as far as the batch's longest text.
        n_keys = max(runner.route.n_keys(selection.site, requests[place.request].tree) for place in batch.placements)
        # Texts that start alike may share a row, but not its keys, so each read gets a row of marks.
        is_key = np.zeros((len(batch.read_rows), n_keys), dtype=bool)
        for placement, marks in zip(batch.placements, np.split(is_key, np.cumsum(batch.read_counts)), strict=False):
            item_marks = key_marks[placement.request][:, :n_keys]
            marks[:, : item_marks.shape[1]] = item_marks
        # These have an entry for each key of each read.
        reads, keys = torch.as_tensor(np.stack(np.nonzero(is_key)), device=device)
        rows = torch.as_tensor(batch.read_rows, device=device)[reads]

        def reduce(layer: int, pattern: Float[Tensor, "row head key"]) -> Tensor:
            weights = pattern[rows.to(pattern.device), :, keys.to(pattern.device)].float().to(device)
            by_read = weights.new_zeros(len(is_key), weights.shape[1]).index_add_(0, reads, weights)
            for placement, share in zip(batch.placements, by_read.split(batch.read_counts), strict=True):
                scores[placement.request, layer] = share.mean(0)
            return pattern

        return {(selection.site, layer): [partial(reduce, layer)] for layer in layers}

    runner.route.run(requests, taps_for, read=None)
    cells = sorted(scores)
    attention = torch.cat([scores[cell] for cell in cells])
    runner.require_finite(attention)
    rows = [(index, layer, unit) for index, layer in cells for unit in range(len(scores[index, layer]))]
    table = pd.DataFrame(rows, columns=["index", "layer", "unit"]).assign(
        attention=attention.cpu().numpy().astype(float)
    )
    return {"table": with_columns(table, pairs_of(items))}
