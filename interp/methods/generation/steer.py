"""The job of `steer`: measuring what steering does to the tokens that are scored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.edits.coders import describe_features, encoded_texts
from interp.edits.patching import Target, activations_to_keep, at_each_scale, joint_effects
from interp.edits.tokenising import tokenise
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.jobs.job import Stage, Stages
from interp.methods.generation.options import Steer
from interp.methods.generation.steering import Steering, SteeringJob
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, with_columns
from interp.methods.patching.grid_job import patching_chunks
from interp.results.files import ARRAYS, Tables


class SteerJob(SteeringJob):
    other_tables = (ARRAYS, "features")

    def __init__(self, options: Steer) -> None:
        runner, sources = runner_and_items(options.model, options.pairs)
        items = sources if options.on is None else tokenise(runner, as_pairs(options.on))
        if options.on is not None and not any(map(_is_sentence_pair, items)):
            # These sentences only give the shift. Nothing in them is scored, so they are read to their end.
            sources = [replace(item, open_ended=True) if _is_sentence_pair(item) else item for item in sources]
        super().__init__(runner, sources, items, options)

    def stages(self) -> Stages:
        task = partial(_measure, steering=self.prepare_steering())
        tables = yield Stage("table", task, patching_chunks(self.items, lambda item: 1))
        return tables | describe_features(self.runner, encoded_texts(self.items), self.steering.sites)


def _is_sentence_pair(item: Aligned) -> bool:
    return item.pair.kind == "sentence" and not item.pair.single


def _measure(runner: Runner, items: Sequence[Aligned], steering: Steering) -> Tables:
    def steered_cell(target: Target, sites: Sequence[Site]) -> Cells:
        edits, repeating = steering.edits(target, sites)
        scored = target.item.later_nodes(target.into)
        repeats = [edit.repeated([node for node in scored if node not in edit.nodes]) for edit in repeating]
        return target.cells(edits + repeats)

    effects = partial(joint_effects, runner, sites=steering.sites, cell=steered_cell)
    targets = steering.patching.targets(runner, items, activations_to_keep(steering.sites))
    return {"table": with_columns(at_each_scale(targets, effects), pairs_of(items))}
