"""Does the difference change what the model would say next?"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import fmean
from typing import Unpack

import pandas as pd

from interp.arguments import checked
from interp.backend.rendering import render
from interp.edits.alignment import naming, other_side, require_both_sides, tokenise
from interp.engine.decoding.draws import Decoding, Draw, sharing_a_prompt
from interp.engine.decoding.generate import continue_draws
from interp.engine.runner import Runner
from interp.errors import InputError, require_count, warn
from interp.jobs.chunks import chunked
from interp.jobs.old import JobOptions, run_job
from interp.methods.generation.sample_result import SampleResult
from interp.methods.inputs import GREEDY, PairSource, as_pairs, with_columns
from interp.methods.marking import mark_read
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.seeds import stream
from interp.stimuli.pairs import SIDES, Pair

SPEAKER_LABEL = re.compile(r"^\s*(speaker\s*\d+\s*:\s*)+", re.IGNORECASE)
# Room in the context for what a template puts after a turn.
CLOSING_TOKENS = 8
MOST_DRAWS = 10_000_000


@checked(top_p=GREEDY, top_k=GREEDY, seed=GREEDY)
def sample(
    model: Model,
    pairs: PairSource,
    n: int = 50,
    *,
    seed: int = 0,
    temperature: float = 1.0,
    top_p: float = 0.9,
    top_k: int | None = None,
    max_tokens: int = 64,
    max_draws: int | None = None,
    **job: Unpack[JobOptions],
) -> SampleResult:
    """Draw `n` distinct next turns from each side of each dialogue, and score each under both sides.

    A turn ends at a newline, an end marker or `max_tokens`. Drawing stops at `max_draws` a side: by
    default 10n with a chat template, and 4n without.
    """
    runner, pairs = runner_of(model), as_pairs(pairs)
    require_both_sides(pairs, "rescoring the responses")
    require_count("n", n, most=MOST_DRAWS // 10)
    max_draws = n * (10 if runner.tokenizer.chat else 4) if max_draws is None else max_draws
    require_count("max_draws", max_draws, least=n, most=MOST_DRAWS)
    decoding = Decoding(max_tokens, temperature, top_p, top_k)
    for pair in pairs:
        if pair.kind != "dialogue":
            raise InputError(
                f"{pair.where}: next turns are sampled from dialogues. Add a context column, which may be empty."
            )
    items = tokenise(runner, pairs, open_ended=True)
    for item in items:
        longest = max(len(text.ids) for text in item.texts.values())
        runner.require_fits(longest + max_tokens + CLOSING_TOKENS, f"{item.pair.where}, with room for a response")
    repeated = {side: sharing_a_prompt({item.id: item.texts[side].ids for item in items}) for side in SIDES}
    task = partial(_sample, n=n, seed=seed, decoding=decoding, max_draws=max_draws, repeated=repeated)
    chunks = chunked(pairs, (lambda pair: 2 * n, 200))
    arguments = {"n": n, "seed": seed, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    arguments |= {"max_tokens": max_tokens, "max_draws": max_draws}
    shown = mark_read(runner, items[0], dict.fromkeys(SIDES, ()))
    result = run_job(
        SampleResult,
        "sample",
        runner,
        pairs,
        arguments,
        2 * n * len(pairs),
        lambda job: job.map("table", task, chunks, check=partial(task, n=min(n, 2))),
        job,
        shown=shown,
    )
    counts = result.table.groupby(["id", "side"]).size().to_dict()
    if short := [(pair, side) for pair in pairs for side in SIDES if counts.get((pair.id, side), 0) < n]:
        pair, side = short[0]
        warn(
            f"Fewer than {n} distinct turns came in {max_draws} draws for {len(short)} of {2 * len(pairs)} prompts, "
            f"such as the {side} side of {pair.id}, with {counts.get((pair.id, side), 0)}."
        )
    return result


@dataclass
class _Source:
    """One side of one pair, and the distinct turns drawn from it so far."""

    index: int
    pair: Pair
    side: str
    prompt: tuple[int, ...]
    # Whether another pair has the same prompt on this side.
    is_repeated: bool
    drawn: int = 0
    turns: dict[str, tuple[int, str, Draw]] = field(default_factory=dict)

    def draw(self, seed: int, number: int) -> Draw:
        name = [self.pair.id] if self.is_repeated else []
        return Draw(self.prompt, stream(seed, self.side, self.prompt, number, *name))


def _sample(
    runner: Runner,
    pairs: Sequence[Pair],
    n: int,
    seed: int,
    decoding: Decoding,
    max_draws: int,
    repeated: Mapping[str, frozenset[str]],
) -> Tables:
    sources = [
        _Source(index, pair, side, render(runner.tokenizer, pair, side, open_ended=True).ids, pair.id in repeated[side])
        for index, pair in enumerate(pairs)
        for side in SIDES
    ]
    _draw_distinct(runner, sources, n, seed, decoding, max_draws)
    return {"table": with_columns(_rescore(runner, sources), pairs)}


def _draw_distinct(
    runner: Runner, sources: list[_Source], n: int, seed: int, decoding: Decoding, max_draws: int
) -> None:
    """Each source keeps its first `n` distinct turns. A draw's seed is its number, so rounds change nothing."""
    tokenizer = runner.tokenizer
    ends_turn = cache(lambda token: token in tokenizer.end_markers or "\n" in tokenizer.label(token))
    while wanting := [source for source in sources if len(source.turns) < n and source.drawn < max_draws]:
        batch = []
        for source in wanting:
            # A round takes as many steps as its longest turn, so ask for as many as repeats have made needful.
            needed = -(-(n - len(source.turns)) * (source.drawn + 1) // (len(source.turns) + 1))
            numbers = range(source.drawn, min(source.drawn + needed, max_draws))
            batch += [(source, i, source.draw(seed, i)) for i in numbers]
            source.drawn = numbers.stop
        continue_draws(runner, [draw for _, _, draw in batch], decoding, lambda tokens: ends_turn(tokens[-1]))
        for source, number, draw in batch:
            text = tokenizer.decode_after([t for t in draw.tokens if t not in tokenizer.end_markers])
            turn = SPEAKER_LABEL.sub("", text.partition("\n")[0]).strip()
            if turn and len(source.turns) < n:
                source.turns.setdefault("".join(turn.casefold().split()), (number, turn, draw))


def _rescore(runner: Runner, sources: list[_Source]) -> pd.DataFrame:
    """Each turn is tokenised again, as the follow-up of both sides."""
    rows, wanted = [], []
    for source in sources:
        for number, turn, draw in source.turns.values():
            row = {"index": source.index, "side": source.side, "draw": number, "response": turn}
            for column, side in (("logp_own", source.side), ("logp_other", other_side(source.side))):
                with naming(f"{source.pair.where}, response {turn!r}"):
                    text = render(runner.tokenizer, replace(source.pair, followup=turn), side)
                span = text.spans["followup"]
                ids, start = text.ids[: span[-1] + 1], span[0]
                runner.require_fits(len(ids), f"{source.pair.where}, with a response")
                if ids[:start] == draw.prompt and ids[start:] == tuple(draw.tokens[: len(span)]):
                    # These very tokens were drawn after this very prompt, and scored then.
                    row[column] = fmean(draw.logprobs[: len(span)])
                else:
                    wanted.append((row, column, ids, start))
            rows.append(row)
    found = runner.logprobs([ids for _, _, ids, _ in wanted], [start for *_, start in wanted])
    for (row, column, _, _), logprobs in zip(wanted, found, strict=True):
        row[column] = fmean(logprobs)
    types = {"index": int, "side": "str", "draw": int, "response": "str", "logp_own": float, "logp_other": float}
    table = pd.DataFrame(rows, columns=list(types)).astype(types)
    return table.assign(advantage=table["logp_own"] - table["logp_other"])
