"""Where do a layer's heads look?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

from interp.arguments import checked, listed
from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.edits.options import At
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.jobs.old import JobOptions, run_job
from interp.methods.inputs import SIDE_IDLE, one_position, one_text, pairs_of, with_columns
from interp.methods.marking import mark_one_token
from interp.methods.reading.attention_result import AttentionResult
from interp.methods.reading.patterns import pattern_rows
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.stimuli.pairs import Pair


@checked(side=SIDE_IDLE)
def attention(
    model: Model,
    text: str | Pair,
    layer: int,
    heads: int | Iterable[int] | None = None,
    *,
    side: str = "clean",
    at: At | None = None,
    **job: Unpack[JobOptions],
) -> AttentionResult:
    """The attention patterns of a layer's heads: by default, of all.

    The summary and the finding are of the query `at`: by default, the text's last token.
    """
    runner = runner_of(model)
    item = one_text(runner, text, side)
    as_sites(runner, Site("pattern", layer))
    units: list[int] = listed("heads", range(runner.network.units("pattern", layer) or 0) if heads is None else heads)
    as_sites(runner, [Site("pattern", layer, unit) for unit in units])
    cells = len(units) * len(item.texts[side].ids) ** 2 // 2
    task = partial(_patterns, layer=layer, heads=units, side=side)
    position = one_position(item, at, side)
    arguments = {"layer": layer, "heads": units, "side": side, "at": position}
    shown = mark_one_token(runner, item, side, position)
    return run_job(
        AttentionResult,
        "attention",
        runner,
        pairs_of([item]),
        arguments,
        cells,
        lambda job: job.map("table", task, [[item]]),
        job,
        shown=shown,
    )


def _patterns(runner: Runner, items: Sequence[Aligned], layer: int, heads: list[int], side: str) -> Tables:
    table = pattern_rows(runner, items[0], side, {layer: heads}).assign(index=0)
    return {"table": with_columns(table, [items[0].pair])}
