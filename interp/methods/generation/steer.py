"""What does steering these sites do to the model's scores?"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

import pandas as pd

from interp.arguments import checked
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned, tokenise
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.effects import joint_effects
from interp.edits.options import At, MetricChoice, Replacing
from interp.edits.patching import Target, activations_to_keep, at_each_scale
from interp.edits.source import Source
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.generation.steering import Steering
from interp.methods.inputs import (
    AT_IDLE,
    PATCHING_IDLE,
    PairSource,
    as_pairs,
    pairs_of,
    prepare,
    records,
    with_columns,
)
from interp.methods.marking import mark_steering
from interp.methods.patching.grid_stage import patching_chunks
from interp.methods.patching.patch_result import PatchResult
from interp.model import Model
from interp.results.files import ARRAYS, Tables
from interp.results.meta import digest


@checked(**PATCHING_IDLE, at=AT_IDLE)
def steer(
    model: Model,
    pairs: PairSource,
    sites: Site | str | Iterable[Site | str],
    *,
    on: PairSource | None = None,
    at: At = "last",
    direction: str = "sufficiency",
    replace_with: Literal["shift"] | Replacing = "shift",
    scale: float = 1.0,
    steps: str = "prompt",
    metric: MetricChoice = None,
    seed: int = 0,
    source: Source | None = None,
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> PatchResult:
    """Measure the pairs with `sites` shifted, patched or ablated.

    Args:
        on: other pairs to steer, with the shift that `pairs` give.
        replace_with: "shift" adds `scale` times the mean clean-minus-corrupt activation to the corrupt
            run, or for "necessity" takes it from the clean run. The others are those of `sweep`.
        steps: "prompt" edits the positions `at`; "every" also edits each scored token after them.
    """
    runner, sources = prepare(model, pairs)
    items = sources if on is None else tokenise(runner, as_pairs(on))
    if on is not None and not any(map(_is_sentence_pair, items)):
        # These sentences only give the shift. Nothing in them is scored, so they are read to their end.
        sources = [replace(item, open_ended=True) if _is_sentence_pair(item) else item for item in sources]
    chosen = as_sites(runner, sites, basis)
    steering = Steering.from_arguments(
        runner, chosen, as_at(at), direction, replace_with, source, scale, steps, metric, seed
    )
    steering.check(runner, sources, items)

    def work(job: Job) -> Tables:
        ready = steering.prepared(runner, sources)
        job.arrays = ready.vectors
        return job.map(
            "table", partial(_measure, steering=ready), patching_chunks(items, lambda item: 1)
        ) | describe_features(runner, encoded_texts(items), chosen)

    arguments = steering.arguments | {"pairs": digest(repr(records(sources)))}
    cells = len(items) * (len(steering.patching.by_scale) or 1)
    shown = mark_steering(runner, items, sources, steering)
    return run_job(
        PatchResult,
        "steer",
        runner,
        pairs_of(items),
        arguments,
        cells,
        work,
        job,
        [ARRAYS, "features"],
        shown=shown,
        **basis_facts(runner, encoded_texts(items), chosen),
    )


def _is_sentence_pair(item: Aligned) -> bool:
    return item.pair.kind == "sentence" and not item.pair.single


def _measure(runner: Runner, items: Sequence[Aligned], steering: Steering) -> Tables:
    targets = steering.patching.targets(runner, items, activations_to_keep(steering.sites))
    table = at_each_scale(targets, partial(_effects, runner, steering))
    return {"table": with_columns(table, pairs_of(items))}


def _effects(runner: Runner, steering: Steering, targets: Sequence[Target]) -> pd.DataFrame:
    def cell(target: Target, sites: Sequence[Site]) -> Cells:
        edits, repeating = steering.edits(target, sites)
        side = steering.patching.into
        # The lone space that "last" may stand on is a scored token too.
        start = min(target.item.last(side) + 1, len(target.item.texts[side].ids))
        later = range(start, len(target.base.tree))
        return target.cells(
            edits + [edit.repeated([node for node in later if node not in edit.nodes]) for edit in repeating]
        )

    return joint_effects(runner, targets, steering.sites, cell)
