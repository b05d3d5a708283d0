"""The jobs of `logit_lens` and `attention`, which look inside the model as it reads a single text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from interp.arguments import listed
from interp.backend.sites import Site, as_at
from interp.backend.unembedding import lens
from interp.edits.alignment import Aligned, naming
from interp.edits.options import At
from interp.edits.read_items import tokenise_to_read
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.inputs import pairs_of, text_as_pair, with_columns
from interp.methods.marking import mark_read
from interp.methods.reading.options import Attention, LogitLens
from interp.model import runner_of
from interp.results.files import Tables
from interp.stimuli.joins import doubtful_space
from interp.stimuli.pairs import Pair, trimmed


class OneTextJob(Job):
    def __init__(self, options: LogitLens | Attention, answer: str | None = None) -> None:
        runner = runner_of(options.model)
        self.item = _tokenise_one(runner, options.text, options.side, answer)
        super().__init__(runner, [self.item.pair])
        self.side = options.side
        self.n_tokens = len(self.item.texts[self.side].ids)
        self.position = None if options.at is None else _one_position(self.item, options.at, self.side)

        self.arguments = {"at": self.position}
        position = self.n_tokens - 1 if self.position is None else self.position
        self.marked_item = mark_read(runner, self.item, {self.side: [position]})


def _tokenise_one(runner: Runner, text: str | Pair, side: str, answer: str | None = None) -> Aligned:
    """Tokenise the one text or pair that a probe reads."""
    if isinstance(text, str) and text.strip():
        text = text_as_pair(text, "1", "The text")
    if not isinstance(text, Pair):
        raise InputError("Give a text that is not empty, or one pair, such as pairs[0].")
    if answer is not None:
        if not answer:
            raise InputError("The answer is empty. Give a text, or leave it out.")
        if text.kind == "dialogue":
            raise InputError("A dialogue has a follow-up, and takes no answer.")
        if "join" not in text.record() and doubtful_space([getattr(text, side)], [answer]):
            raise InputError(
                f'The answer "{answer}" could follow the text with a space or without one. For a space, write '
                f'answer=" {answer}". For none, give a pair that was read with join="".'
            )
        text = replace(text, kind="prompt", answers=(trimmed(answer) if text.join == " " else answer,))
    return tokenise_to_read(runner, [text], with_lone_space=True)[0]


def _one_position(item: Aligned, at: At, side: str) -> int:
    """Give the position of the token that the finding describes."""
    with naming(item.where):
        positions = item.positions(as_at(at), side)
        if len(positions) != 1:
            raise InputError(f'at="{at}" is {len(positions)} tokens. Name one, as "last" or "SPAN:last" does.')
    return positions[0]


class LogitLensJob(OneTextJob):
    def __init__(self, options: LogitLens) -> None:
        super().__init__(options, options.answer)

        self.cells = self.runner.network.n_layers * self.n_tokens

    def stages(self) -> Stages:
        return (yield Stage("table", partial(_lens, side=self.side), [[self.item]]))


class AttentionJob(OneTextJob):
    def __init__(self, options: Attention) -> None:
        super().__init__(options)
        self.layer = options.layer
        # `as_sites` refuses a layer or a head that the model does not have.
        as_sites(self.runner, Site("pattern", self.layer))
        all_heads = range(self.runner.network.units("pattern", self.layer) or 0)
        self.heads: list[int] = listed("heads", all_heads if options.heads is None else options.heads)
        as_sites(self.runner, [Site("pattern", self.layer, head) for head in self.heads])

        self.cells = len(self.heads) * self.n_tokens**2 // 2
        self.arguments["heads"] = self.heads

    def stages(self) -> Stages:
        return (
            yield Stage("table", partial(_attention, side=self.side, heads={self.layer: self.heads}), [[self.item]])
        )


def _lens(runner: Runner, items: Sequence[Aligned], side: str) -> Tables:
    text, n_layers = items[0].texts[side], runner.network.n_layers
    tree = items[0].tree(side)
    run = runner.passes([tree], ["resid_post"])[0]
    residuals = torch.stack([run["resid_post", layer][: len(text.ids)] for layer in range(n_layers)])
    answer_token = text.answers[0][0] if text.answers else None
    top_tokens, *values = (part.flatten().tolist() for part in lens(runner.network, residuals, answer_token))
    layer, position = np.indices(residuals.shape[:2]).reshape(2, -1)
    table = pd.DataFrame({"index": 0, "layer": layer, "position": position})
    table["token"] = runner.tokenizer.labels(text.encoded) * n_layers
    table["prediction"] = [runner.tokenizer.label(token) for token in top_tokens]
    # Without an answer there is only the first of these.
    for name, column in zip(("probability", "answer_probability", "answer_rank"), values, strict=False):
        table[name] = column
    return {"table": with_columns(table, pairs_of(items))}


def _attention(runner: Runner, items: Sequence[Aligned], side: str, heads: Mapping[int, Sequence[int]]) -> Tables:
    return {"table": with_columns(pattern_rows(runner, items[0], side, heads).assign(index=0), pairs_of(items))}


def pattern_rows(
    runner: Runner, item: Aligned, side: str, heads: Mapping[int, Sequence[int]], most: int | None = None
) -> pd.DataFrame:
    """Give a row for each head, query and key. `heads` goes by layer, and `most` keeps only so many last tokens."""
    labels = np.array(runner.tokenizer.labels(item.texts[side].encoded), dtype=object)
    tree, _ = item.tree(side), item.chains(side)
    run = runner.passes([tree], [("pattern", layer) for layer in heads])[0]
    n_kept = min(len(labels), most or len(labels))
    frames = []
    for layer, units in heads.items():
        query, key = np.tile(np.tril_indices(n_kept), len(units)) + len(labels) - n_kept
        unit = np.repeat(units, len(query) // len(units))
        weight = run["pattern", layer].float().cpu().numpy()[query, unit, key].astype(float)
        frame = pd.DataFrame({"layer": layer, "unit": unit, "query": query, "key": key})
        frames.append(frame.assign(query_token=labels[query], key_token=labels[key], weight=weight))
    return pd.concat(frames, ignore_index=True)
