"""What do these sites do to what the model writes?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, Unpack

import pandas as pd

from interp.arguments import Idle, checked
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned, tokenise
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.options import At, Replacing
from interp.edits.patching import Target, activations_to_keep, at_each_scale
from interp.edits.source import Source
from interp.engine.cells import Edit
from interp.engine.decoding.draws import Decoding, Draw, sharing_a_prompt
from interp.engine.decoding.generate import continue_draws
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.chunks import chunked
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.generation.generate_result import GenerateResult
from interp.methods.generation.steering import Steering
from interp.methods.inputs import (
    AT_IDLE,
    GREEDY,
    PATCHING_IDLE,
    PairSource,
    as_pairs,
    pairs_of,
    records,
    text_as_pair,
    with_columns,
)
from interp.methods.marking import mark_steering
from interp.model import Model, runner_of
from interp.results.files import ARRAYS, Tables
from interp.results.meta import digest
from interp.seeds import stream
from interp.stimuli.formats import names_a_file
from interp.stimuli.pairs import Pair

UNSTEERED = Idle(lambda call: call["sites"] is None, "no site is steered")


@checked(
    direction=PATCHING_IDLE["direction"],
    at=Idle(lambda call: UNSTEERED.when(call) or AT_IDLE.when(call), "no site takes its positions from it"),
    steps=UNSTEERED,
    top_p=GREEDY,
    seed=Idle(lambda call: GREEDY.when(call) and PATCHING_IDLE["seed"].when(call), GREEDY.reason),
)
def generate(
    model: Model,
    pairs: PairSource,
    sites: Site | str | Iterable[Site | str] | None = None,
    *,
    on: PairSource | None = None,
    at: At = "last",
    direction: str = "sufficiency",
    replace_with: Literal["shift"] | Replacing = "shift",
    scale: float = 1.0,
    steps: str = "prompt",
    max_tokens: int = 20,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    source: Source | None = None,
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> GenerateResult:
    """Continue each text as it is, and steered as in `steer`. Without `sites`, only write.

    With `steps="every"`, each generated token is edited too. The default temperature of 0 is greedy. Above it, each
    item gets a draw of its own, also where several items have the same prompt.
    """
    runner = runner_of(model)
    sources = items = tokenise(runner, as_pairs(pairs), open_ended=True)
    if on is not None:
        items = tokenise(runner, _as_prompts(on), open_ended=True)
    if sites is None and (
        not isinstance(replace_with, str) or replace_with != "shift" or source or basis is not None or scale != 1
    ):
        raise InputError('There is an edit, but no site to make it at. Name one, such as "resid_post.6".')
    chosen = [] if sites is None else as_sites(runner, sites, basis)
    steering = Steering.from_arguments(
        runner, chosen, as_at(at), direction, replace_with, source, scale, steps, None, seed
    )
    if chosen:
        steering.check(runner, sources, items)
    how = Decoding(max_tokens, temperature, top_p)
    for item in items:
        runner.require_fits(
            len(item.texts[steering.patching.into].ids) + max_tokens, f"{item.pair.where}, with the new tokens"
        )

    def work(job: Job) -> Tables:
        ready = steering.prepared(runner, sources) if chosen else steering
        job.arrays = ready.vectors
        repeated = sharing_a_prompt({item.id: item.texts[ready.patching.into].ids for item in items})
        task = partial(_continue, steering=ready, how=how, repeated=repeated)
        return job.map("table", task, chunked(items, (lambda item: 1, 4 if chosen else 32)))

    arguments = steering.arguments | {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    arguments["pairs"] = digest(repr(records(sources)))
    cells = len(items) * (len(steering.patching.by_scale) or 1)
    shown = mark_steering(runner, items, sources, steering)
    return run_job(
        GenerateResult,
        "generate",
        runner,
        pairs_of(items),
        arguments,
        cells,
        work,
        job,
        [ARRAYS],
        shown=shown,
        **basis_facts(runner, encoded_texts(items), chosen),
    )


def _as_prompts(on: PairSource) -> Sequence[Pair]:
    """A string is a text, unless it is the name of a file of items."""
    is_text = isinstance(on, str) and not names_a_file(on, may_be_a_prompt=True)
    texts = [on] if is_text else on
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return [text_as_pair(text, str(n), f"text {n}") for n, text in enumerate(texts, 1)]
    return as_pairs(on)


def _continue(
    runner: Runner, items: Sequence[Aligned], steering: Steering, how: Decoding, repeated: frozenset[str]
) -> Tables:
    ends, side = runner.tokenizer.end_markers, steering.patching.into

    def new_draw(item: Aligned) -> Draw:
        prompt = item.texts[side].ids
        name = [item.id] if item.id in repeated else []
        return Draw(prompt, stream(steering.patching.seed, prompt, *name))

    def write(some: Sequence[Aligned], *edits: Sequence[Edit]) -> list[str]:
        draws = list(map(new_draw, some))
        continue_draws(runner, draws, how, lambda tokens: tokens[-1] in ends, *edits)
        return [runner.tokenizer.decode_after([token for token in draw.tokens if token not in ends]) for draw in draws]

    def steered(targets: Sequence[Target]) -> pd.DataFrame:
        return table.assign(
            steered=[write([target.item], *steering.edits(target, steering.sites))[0] for target in targets]
        )

    table = pd.DataFrame({"index": range(len(items)), "prompt": [item.texts[side].encoded.string for item in items]})
    if steering.sites:
        # One at a time, as the steered ones are, so that rounding cannot make the two differ.
        table["unsteered"] = [write([item])[0] for item in items]
        table = at_each_scale(steering.patching.targets(runner, items, activations_to_keep(steering.sites)), steered)
    else:
        table["steered"] = table["unsteered"] = write(items)
        table = table[["index", "prompt", "unsteered", "steered"]]
    table["changed"] = (table["steered"] != table["unsteered"]).astype(float)
    return {"table": with_columns(table, pairs_of(items))}
