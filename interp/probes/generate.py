"""What do these sites do to what the model writes?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

import pandas as pd

from interp.arguments import Idle, checked
from interp.backend.sites import Site, as_at
from interp.engine import decoding
from interp.engine.draws import Decoding, Draw
from interp.engine.model import Model, runner_of
from interp.engine.runner import Runner
from interp.interventions.alignment import Aligned, At, tokenise
from interp.interventions.inputs import (
    AT_IDLE,
    GREEDY,
    PATCHING_IDLE,
    PairSource,
    as_pairs,
    as_sites,
    pairs_of,
    records,
    text_as_pair,
    with_columns,
)
from interp.interventions.patching import wanted_for
from interp.interventions.steering import Steering
from interp.jobs.chunks import chunked
from interp.jobs.job import Job, JobOptions, run_job
from interp.results.files import Tables
from interp.results.generate import GenerateResult
from interp.results.meta import digest
from interp.seeds import stream
from interp.stimuli.pairs import Pair


@checked(
    direction=PATCHING_IDLE["direction"],
    at=AT_IDLE,
    top_p=GREEDY,
    seed=Idle(lambda call: GREEDY.when(call) and call["replace_with"] != "resample", GREEDY.reason),
)
def generate(
    model: Model,
    pairs: PairSource,
    sites: Site | str | Iterable[Site | str],
    *,
    on: PairSource | None = None,
    at: At = "last",
    direction: str = "sufficiency",
    replace_with: str = "shift",
    scale: float = 1.0,
    steps: str = "prompt",
    max_tokens: int = 20,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> GenerateResult:
    """Continue each text as it is, and steered as in `steer`. `on` may also be plain texts.

    With `steps="every"`, each generated token is edited too. The default temperature of 0 is greedy.
    """
    runner = runner_of(model)
    sources = items = tokenise(runner, as_pairs(pairs), open_ended=True)
    if on is not None:
        items = tokenise(runner, _as_prompts(on), open_ended=True)
    steering = Steering(as_sites(runner, sites), as_at(at), direction, replace_with, scale, steps, None, seed)
    steering.check(sources, items)
    how = Decoding(max_tokens, temperature, top_p)
    for item in items:
        runner.require_fits(
            len(item.texts[steering.patching.into].ids) + max_tokens, f"{item.pair.where}, with the new tokens"
        )

    def work(job: Job) -> Tables:
        task = partial(_continue, steering=steering.prepared(runner, sources), how=how)
        return job.map("table", task, chunked(items, (lambda item: 1, 4)))

    arguments = steering.arguments | {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    arguments["pairs"] = digest(repr(records(sources)))
    return run_job(GenerateResult, "generate", runner, pairs_of(items), arguments, len(items), work, job)


def _as_prompts(on: PairSource) -> Sequence[Pair]:
    texts = [on] if isinstance(on, str) else on
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return [text_as_pair(text, str(n), f"text {n}") for n, text in enumerate(texts, 1)]
    return as_pairs(on)


def _continue(runner: Runner, items: Sequence[Aligned], steering: Steering, how: Decoding) -> Tables:
    ends = runner.tokenizer.end_markers
    rows = []
    for index, target in enumerate(steering.patching.targets(runner, items, wanted_for(steering.sites))):
        prompt = target.item.texts[steering.patching.into].encoded
        row: list[object] = [index, prompt.string]
        for edits in (([], []), steering.edits(target)):
            draw = Draw(prompt.ids, stream(steering.seed, prompt.ids))
            decoding.generate(runner, [draw], how, lambda tokens: tokens[-1] in ends, *edits)
            row.append(runner.tokenizer.decode_after([token for token in draw.tokens if token not in ends]))
        rows.append(row)
    table = pd.DataFrame(rows, columns=["index", "prompt", "unsteered", "steered"])
    table["changed"] = (table["steered"] != table["unsteered"]).astype(float)
    return {"table": with_columns(table, [item.pair for item in items])}
