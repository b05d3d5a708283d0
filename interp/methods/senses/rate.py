"""How alike does the model say that two senses are?"""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from interp.arguments import Idle, checked
from interp.backend.rendering import render_request
from interp.edits.alignment import common_ends
from interp.engine.decoding.draws import Decoding, Draw, sharing_a_prompt
from interp.engine.decoding.generate import continue_draws
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice, warn
from interp.jobs.chunks import chunked
from interp.jobs.old import JobOptions, run_job
from interp.methods.inputs import as_word_pairs, with_word_columns
from interp.methods.marking import mark_text, shown_as
from interp.methods.senses import rating_prompt as prompts
from interp.methods.senses.rate_result import RateResult
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.seeds import stream
from interp.stimuli.tables import TableLike
from interp.stimuli.words import WordPair


@checked(
    **dict.fromkeys(("max_tokens", "seed"), Idle(lambda call: call["method"] == "expectation", "nothing is written"))
)
def rate(
    model: Model,
    pairs: TableLike,
    *,
    method: str = "beams",
    prompt: str | None = None,
    max_tokens: int = 160,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> RateResult:
    """Ask the model to rate each pair of senses.

    Args:
        method: "beams" (two, sampled, as published) or "sampling" have it copy the sentences, give a reason
            and then a number from 1 to 100. "expectation" parses nothing: it is the mean of 1 to 7 under the
            model's probabilities.
        prompt: your own wording, with `{word}`, `{first}` and `{second}`.
    """
    runner, pairs = runner_of(model), as_word_pairs(pairs)
    require_choice("method", method, ("beams", "sampling", "expectation"))
    writes = method != "expectation"
    template = prompt or (prompts.REASON_THEN_NUMBER if writes else prompts.NUMBER_ONLY)
    if "{first}" not in template or "{second}" not in template:
        raise InputError("The prompt must hold {first} and {second}, for the sentences, and may hold {word}.")
    if unknown := prompts.unknown_fields(template, ("word", "first", "second")):
        warn(f"The prompt's {unknown[0]} is not filled in, so the model reads it as it stands.")
    decoding = Decoding(max_tokens, top_p=0.95, top_k=50, beams=2 if method == "beams" else 1)
    for pair in pairs:
        asked = render_request(runner.tokenizer, prompts.request(template, pair), prompts.NUMBER_OPENING)
        runner.require_fits(len(asked.ids) + (max_tokens if writes else 2), f"{pair.where}, with the reply")
    repeated = sharing_a_prompt({pair.id: prompts.request(template, pair) for pair in pairs})
    task = (
        partial(_written, template=template, decoding=decoding, seed=seed, repeated=repeated)
        if writes
        else partial(_expected, template=template)
    )
    chunks = chunked(pairs, (lambda pair: 1, 48))
    arguments = {"method": method, "prompt": template, "max_tokens": max_tokens, "seed": seed}
    opening = prompts.REPLY_OPENING if writes else prompts.NUMBER_OPENING
    first = render_request(runner.tokenizer, prompts.request(template, pairs[0]), opening)
    shown = shown_as(pairs[0].id, {"request": mark_text(runner, first, {})})
    result = run_job(
        RateResult,
        "rate",
        runner,
        pairs,
        arguments,
        len(pairs),
        lambda job: job.map("table", task, chunks),
        job,
        shown=shown,
    )
    if missing := result.table["rating"].isna().sum():
        warn(f'{missing} of {len(pairs)} replies are unusable, and their ratings are missing. See the column "status".')
    return result


def _written(
    runner: Runner, pairs: Sequence[WordPair], template: str, decoding: Decoding, seed: int, repeated: frozenset[str]
) -> Tables:
    tokenizer = runner.tokenizer
    requests = [prompts.request(template, pair) for pair in pairs]
    draws = []
    for pair, text in zip(pairs, requests, strict=True):
        name = [pair.id] if pair.id in repeated else []
        draws.append(Draw(render_request(tokenizer, text, prompts.REPLY_OPENING).ids, stream(seed, text, *name)))

    def finished(tokens: list[int]) -> bool:
        if tokens[-1] in tokenizer.end_markers:
            return True
        line = "\n" in tokenizer.label(tokens[-1]) and prompts.RATING_LINE.search(tokenizer.decode(tokens))
        return bool(line and line[1])

    continue_draws(runner, draws, decoding, finished)
    rows = []
    for index, (pair, text, draw) in enumerate(zip(pairs, requests, draws, strict=True)):
        written = [token for token in draw.tokens if token not in tokenizer.end_markers]
        reply = prompts.REPLY_OPENING + tokenizer.decode_after(written)
        rows.append((index, *prompts.parse(reply, pair, cut_off=not finished(draw.tokens)), reply, text))
    table = pd.DataFrame(rows, columns=["index", "rating", "status", "reply", "prompt"]).astype({"rating": float})
    return {"table": with_word_columns(table, pairs)}


def _expected(runner: Runner, pairs: Sequence[WordPair], template: str) -> Tables:
    texts, starts = [], []
    for pair in pairs:
        request = prompts.request(template, pair)
        options = [
            render_request(runner.tokenizer, request, f"{prompts.NUMBER_OPENING} {value}").ids
            for value in prompts.SCALE
        ]
        texts += options
        starts += [min(common_ends(options[0], option)[0] for option in options[1:])] * len(options)
    logprobs = np.array([sum(per_token) for per_token in runner.logprobs(texts, starts)]).reshape(len(pairs), -1)
    table = pd.DataFrame(
        {"index": range(len(pairs)), "rating": softmax(logprobs, axis=1) @ prompts.SCALE, "status": "ok"}
    )
    return {"table": with_word_columns(table.assign(mass_on_scale=np.exp(logsumexp(logprobs, axis=1))), pairs)}
