"""What does steering these sites do to the model's scores?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from interp.backend.sites import Site
from interp.edits.alignment import Aligned, tokenise
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.options import MetricChoice
from interp.edits.patching import Target, activations_to_keep, at_each_scale, joint_effects
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.jobs.job import Job, Stage, Stages
from interp.methods.generation.options import Generate, Steer
from interp.methods.generation.steering import Steering
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, with_columns
from interp.methods.marking import mark_steering
from interp.methods.patching.sweep import patching_chunks
from interp.results.files import ARRAYS, Tables
from interp.results.meta import digest


class SteeringJob(Job):
    """What `steer` and `generate` share. A shift comes from the pairs `sources`, and `items` are steered."""

    def __init__(
        self,
        runner: Runner,
        sources: Sequence[Aligned],
        items: Sequence[Aligned],
        options: Steer | Generate,
        metric: MetricChoice,
    ) -> None:
        super().__init__(runner, pairs_of(items))
        self.sources, self.items = sources, items
        self.sites = [] if options.sites is None else as_sites(runner, options.sites, options.basis)
        self.steering = Steering.from_options(runner, self.sites, options, metric)
        if self.sites:
            self.steering.check(runner, sources, items)

        self.cells = len(self.items) * (len(self.steering.patching.by_scale) or 1)
        self.arguments = self.steering.arguments | {
            "pairs": digest(repr([item.pair.record() for item in self.sources]))
        }
        self.facts = basis_facts(runner, encoded_texts(self.items), self.sites)
        self.marked_item = mark_steering(runner, self.items, self.sources, self.steering)

    def prepare_steering(self) -> Steering:
        """Work out the shift, and keep it for the result."""
        steering = self.steering.prepared(self.runner, self.sources) if self.sites else self.steering
        self.arrays = steering.vectors
        return steering


class SteerJob(SteeringJob):
    other_tables = (ARRAYS, "features")

    def __init__(self, options: Steer) -> None:
        runner, sources = runner_and_items(options.model, options.pairs)
        items = sources if options.on is None else tokenise(runner, as_pairs(options.on))
        if options.on is not None and not any(map(_is_sentence_pair, items)):
            # These sentences only give the shift. Nothing in them is scored, so they are read to their end.
            sources = [replace(item, open_ended=True) if _is_sentence_pair(item) else item for item in sources]
        super().__init__(runner, sources, items, options, options.metric)

    def stages(self) -> Stages:
        task = partial(_measure, steering=self.prepare_steering())
        tables = yield Stage("table", task, patching_chunks(self.items, lambda item: 1))
        return tables | describe_features(self.runner, encoded_texts(self.items), self.sites)


def _is_sentence_pair(item: Aligned) -> bool:
    return item.pair.kind == "sentence" and not item.pair.single


def _measure(runner: Runner, items: Sequence[Aligned], steering: Steering) -> Tables:
    def steered_cell(target: Target, sites: Sequence[Site]) -> Cells:
        edits, repeating = steering.edits(target, sites)
        # The lone space that "last" may stand on is a scored token too.
        first_scored = min(target.item.last(target.into) + 1, len(target.item.texts[target.into].ids))
        scored = range(first_scored, len(target.base.tree))
        repeats = [edit.repeated([node for node in scored if node not in edit.nodes]) for edit in repeating]
        return target.cells(edits + repeats)

    def effects(targets: Sequence[Target]) -> pd.DataFrame:
        return joint_effects(runner, targets, steering.sites, steered_cell)

    targets = steering.patching.targets(runner, items, activations_to_keep(steering.sites))
    return {"table": with_columns(at_each_scale(targets, effects), pairs_of(items))}
