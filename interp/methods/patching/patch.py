"""What do these sites carry together?"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.effects import joint_effects
from interp.edits.interventions import as_intervention
from interp.edits.options import At
from interp.edits.patching import Patching, Target, activations_to_keep, at_each_scale, distinct_ats
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.inputs import pairs_of, prepare, with_columns
from interp.methods.marking import Shown, mark_edit
from interp.methods.patching.grid_stage import patching_chunks
from interp.methods.patching.options import Patch
from interp.results.files import Tables
from interp.stimuli.pairs import SIDES

RUNS = ("clean", "corrupt", "patched")


class PatchJob(Job):
    other_tables = ("features", "next_tokens")

    def __init__(self, options: Patch) -> None:
        runner, self.items = prepare(options.model, options.pairs)
        super().__init__(runner, pairs_of(self.items))
        self.sites = as_sites(runner, options.sites, options.basis)
        self.at = as_at(options.at)
        if "each" in distinct_ats(self.sites, self.at):
            raise InputError('A joint patch is one cell, so it has no at="each". Use "all", or sweep.')
        replacement = as_intervention(runner, options.replace_with, options.source, options.seed)
        self.patching = Patching(options.direction, replacement, options.metric, options.seed)
        self.patching.check(runner, self.items, self.sites, self.at)
        self.next_tokens = options.next_tokens

    def stages(self) -> Stages:
        patching = self.patching.prepared(self.runner, self.items, self.sites, self.at)
        task = partial(_patch, patching=patching, sites=self.sites, at=self.at, next_tokens=self.next_tokens)
        tables = yield Stage("table", task, patching_chunks(self.items, lambda item: 1))
        return tables | describe_features(self.runner, encoded_texts(self.items), self.sites)

    def count_cells(self) -> int:
        return len(self.items) * (len(self.patching.by_scale) or 1)

    def arguments(self) -> dict[str, Any]:
        return {"sites": self.sites, "at": self.at} | self.patching.arguments

    def facts(self) -> dict[str, Any]:
        return basis_facts(self.runner, encoded_texts(self.items), self.sites)

    def marked_item(self) -> Shown:
        return mark_edit(self.runner, self.items[0], self.patching, self.sites, self.at)


def _patch(
    runner: Runner, items: Sequence[Aligned], patching: Patching, sites: list[Site], at: At, next_tokens: int
) -> Tables:
    targets = patching.targets(runner, items, activations_to_keep(sites))

    def effects(targets: Sequence[Target]) -> pd.DataFrame:
        return joint_effects(runner, targets, sites, lambda target, chosen: target.patched(chosen, at))

    def likeliest(targets: Sequence[Target]) -> pd.DataFrame:
        rows = [
            (index, run, *entry)
            for index, target in enumerate(targets)
            for run, side, cell in zip(
                RUNS, [*SIDES, patching.into], [*target.baselines(), target.patched(sites, at)], strict=True
            )
            for entry in _likeliest(runner, cell, target.item.last(side), next_tokens)
        ]
        return pd.DataFrame(rows, columns=["index", "run", "rank", "token", "probability"])

    tables = {"table": at_each_scale(targets, effects)}
    if next_tokens:
        tables["next_tokens"] = at_each_scale(targets, likeliest)
    return {name: with_columns(table, [item.pair for item in items]) for name, table in tables.items()}


def _likeliest(runner: Runner, cell: Cells, node: int, count: int) -> list[tuple[int, str, float]]:
    """List the likeliest tokens after this node of the cell's run."""
    probabilities = runner.logits(cell.base, [node], cell.edits)[0].softmax(-1)
    values, tokens = (part.tolist() for part in probabilities.topk(min(count, len(probabilities))))
    return list(zip(range(1, count + 1), map(runner.tokenizer.label, tokens), values, strict=False))
