"""The job of `patch`, which edits some sites together, in one cell for each item."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.interventions import as_intervention
from interp.edits.options import At
from interp.edits.patching import (
    Patching,
    Target,
    activations_to_keep,
    at_each_scale,
    distinct_ats,
    joint_effects,
)
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.loading import source_values
from interp.methods.inputs import pairs_of, runner_and_items, with_columns
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_job import patching_chunks
from interp.methods.patching.options import Patch
from interp.results.files import Tables


class PatchJob(Job):
    other_tables = ("features", "next_tokens")

    def __init__(self, options: Patch) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs, options.metric)
        super().__init__(runner, pairs_of(self.items))
        self.sites = as_sites(runner, options.sites, options.basis)
        self.at = as_at(options.at)
        if "each" in distinct_ats(self.sites, self.at):
            raise InputError('A joint patch is one cell, so it has no at="each". Use "all", or sweep.')
        intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
        self.patching = Patching(options.direction, intervention, options.metric, options.seed)
        self.patching.check(runner, self.items, self.sites, self.at)
        self.next_tokens = options.next_tokens
        self.cells = len(self.items) * (len(self.patching.by_scale) or 1)
        self.arguments = {"sites": self.sites, "at": self.at} | self.patching.arguments
        self.facts = basis_facts(runner, encoded_texts(self.items), self.sites)
        self.marked_item = mark_edit(runner, self.items[0], self.patching, self.sites, self.at)

    def stages(self) -> Stages:
        patching = self.patching.prepared(self.runner, self.items, self.sites, self.at)
        task = partial(_patch, patching=patching, sites=self.sites, at=self.at, next_tokens=self.next_tokens)
        tables = yield Stage("table", task, patching_chunks(self.items, lambda item: 1))
        return tables | describe_features(self.runner, encoded_texts(self.items), self.sites)


def _patch(
    runner: Runner, items: Sequence[Aligned], patching: Patching, sites: list[Site], at: At, next_tokens: int
) -> Tables:
    def effects(targets: Sequence[Target]) -> pd.DataFrame:
        return joint_effects(runner, targets, sites, lambda target, chosen: target.patched(chosen, at))

    def likeliest_tokens(targets: Sequence[Target]) -> pd.DataFrame:
        rows = []
        for index, target in enumerate(targets):
            clean, corrupt = target.baselines()
            runs = {"clean": clean, "corrupt": corrupt, "patched": target.patched(sites, at)}
            for run, cell in runs.items():
                last = target.item.last(patching.into if run == "patched" else run)
                probabilities = runner.logits(cell.base, [last], cell.edits)[0].softmax(-1)
                tokens = probabilities.topk(min(next_tokens, len(probabilities))).indices.tolist()
                for rank, token in enumerate(tokens, 1):
                    rows.append((index, run, rank, runner.tokenizer.label(token), probabilities[token].item()))
        return pd.DataFrame(rows, columns=["index", "run", "rank", "token", "probability"])

    targets = patching.targets(runner, items, activations_to_keep(sites))
    tables = {"table": at_each_scale(targets, effects)}
    if next_tokens:
        tables["next_tokens"] = at_each_scale(targets, likeliest_tokens)
    return {name: with_columns(table, pairs_of(items)) for name, table in tables.items()}
