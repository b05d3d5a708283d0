"""Does the model represent a word alike in two sentences where people find its senses alike?"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from interp.arguments import Idle, checked, listed
from interp.backend.sites import Site
from interp.edits.coders import basis_facts
from interp.engine.readouts import TokenSpan, read_features, read_vectors
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_choice, warn
from interp.jobs.chunks import chunked
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.inputs import as_word_pairs, with_word_columns
from interp.methods.marking import Shown, mark_places
from interp.methods.senses import geometry, word_readings
from interp.methods.senses.rate import rate
from interp.methods.senses.rate_result import RateResult
from interp.methods.senses.similarity_result import SimilarityResult
from interp.methods.senses.word_vectors import BLEND, WordVectors, single_readings
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.results.matching import matched
from interp.results.meta import digest, item_table
from interp.stimuli.tables import TableLike
from interp.stimuli.words import WordPairs


@checked(
    layers=Idle(lambda call: call["basis"] is None, "without a basis every layer is read"),
    replies=Idle(lambda call: "generated" not in listed("reading", call["reading"]), 'it is for reading="generated"'),
)
def similarity(
    model: Model,
    pairs: TableLike,
    *,
    reading: str | Iterable[str] = "echo",
    correction: str | Iterable[str] | None = None,
    multi_token: str = "mean",
    replies: RateResult | None = None,
    seed: int = 0,
    basis: Any = None,
    layers: int | Iterable[int] | None = None,
    **job: Unpack[JobOptions],
) -> SimilarityResult:
    """The cosine between a word's two vectors, at every read-out.

    Args:
        reading: how the word gets its vector. "blend", which is recommended, averages eight readings.
            A template with `{s}` and `{word}` is read at its last token.
        correction: "none", "centre", "standardise" or "remove_top". By default none, but "centre" for the blend.
        multi_token: a word of several tokens is their "mean", its "first" or its "last" token; "drop" leaves its
            pairs out.
        replies: for the reading "generated", a result of `rate`. By default, the model is asked now.
        basis: compare the word's features at `resid_post` of its `layers`, as in `sweep`, and add their `overlap`.
    """
    runner, pairs, readings = runner_of(model, masked=True), as_word_pairs(pairs), listed("reading", reading)
    corrections = None if correction is None else listed("correction", correction)
    for name in corrections or ():
        require_choice("correction", name, geometry.CORRECTIONS)
    for name in readings:
        word_readings.require_reading(name)
    require_choice("multi_token", multi_token, ("mean", "first", "last", "drop"))
    coded = [] if basis is None else sites_in_layers(runner, "resid_post", layers, basis)
    if coded and BLEND in readings:
        raise InputError("The blend averages bands of layers, so it has no basis. Choose single readings.")
    if multi_token == "drop":
        pairs = _of_one_token(runner, pairs)
    if "generated" in readings and replies is None:
        folder = None if (out := job.get("out")) is None else Path(out) / "rate"
        replies = rate(model, pairs, seed=seed, **job | JobOptions(out=folder))
    exchanges = _exchanges(replies, pairs) if "generated" in readings and replies else {}
    single = single_readings(readings)
    read = [word_readings.read(runner, pair, name, exchanges.get(pair.id)) for name in single for pair in pairs]
    read = [word_readings.narrowed(own, multi_token) for own in read]
    _warn_of_blind_spots(read, len(pairs), not runner.network.is_causal)

    numbers = {place: n for n, place in enumerate(sorted({place for r in read for place in r.places or ()}))}
    links = pd.DataFrame(
        [(r.pair.id, r.name, *(numbers[place] for place in r.places or ())) for r in read if r.places],
        columns=["id", "reading", "first", "second"],
    )
    texts = [list(own) for _, own in groupby(numbers, lambda place: place[0])]

    def work(job: Job) -> Tables:
        tables = {"vectors": pd.DataFrame({"vector": []}, dtype=object), "links": links}
        if texts:
            tables |= job.map("vectors", partial(_vectors, coded=coded), chunked(texts, (lambda text: 1, 128)))
        if job.finished:
            return job.finished
        vectors = WordVectors(tables, [pair.id for pair in pairs], **shape)
        frames = [
            vectors.table(name, how)
            for name in readings
            for how in corrections or ["centre" if name == BLEND else "none"]
        ]
        table = pd.concat(frames, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)
        return tables | {"table": with_word_columns(table, pairs)}

    shape: dict[str, Any] = {"layers": runner.network.n_layers, "d_model": runner.network.d_model}
    if coded:
        shape |= {"d_model": max(site.basis.size for site in coded), "coded": [site.layer for site in coded]}
    facts = basis_facts(runner, [runner.tokenizer.from_ids(own[0][0]) for own in texts] if coded else [], coded)
    arguments = {"reading": readings, "correction": corrections, "multi_token": multi_token, "seed": seed}
    arguments["replies"] = digest(repr(exchanges)) if exchanges else None
    shown = _marked(runner, read)
    return run_job(
        SimilarityResult,
        "similarity",
        runner,
        pairs,
        arguments,
        len(read) * (shape["layers"] + 3),
        work,
        job,
        ["vectors", "links"],
        shown=shown,
        **shape,
        **facts,
    )


def _marked(runner: Runner, read: Sequence[word_readings.Reading]) -> Shown | None:
    """The first pair under the first reading. A pair whose reply holds no copy of the sentences was not read."""
    for reading in read:
        if reading.places:
            first, second = reading.places
            return mark_places(runner, reading.pair.id, {"first": first, "second": second})
    return None


def _vectors(runner: Runner, texts: Sequence[list[TokenSpan]], coded: Sequence[Site]) -> Tables:
    wanted = [place for text in texts for place in text]
    vectors = read_features(runner, wanted, coded) if coded else read_vectors(runner, wanted)
    return {"vectors": pd.DataFrame({"vector": geometry.to_cells(vectors)})}


def _of_one_token(runner: Runner, pairs: WordPairs) -> WordPairs:
    kept = WordPairs(pair for pair in pairs if word_readings.is_one_token(runner, pair))
    if not kept:
        raise InputError('Every word has several tokens in this model. Use multi_token="mean".')
    if len(kept) < len(pairs):
        warn(f"{len(pairs) - len(kept)} of {len(pairs)} pairs are left out, because their word has several tokens.")
    return kept


def _exchanges(replies: RateResult, pairs: WordPairs) -> dict[str, tuple[str, str]]:
    if not isinstance(replies, RateResult) or "reply" not in replies.table:
        raise InputError('replies must be a result of rate, with method="beams" or "sampling".')
    names = matched(item_table(pairs), replies.tables["items"])
    rows = replies.table[["id", "prompt", "reply"]].to_numpy()
    # Replies to other pairs stay, under their own ids where those are free: a saved job has a digest of them all.
    taken = {pair.id for pair in pairs}
    found = {
        names.get(name, name): (prompt, reply) for name, prompt, reply in rows if name in names or name not in taken
    }
    if missing := [pair for pair in pairs if pair.id not in found]:
        raise InputError(f"{missing[0].where}: the replies have none for this pair. Rate the same pairs.")
    return found


def _warn_of_blind_spots(read: list[word_readings.Reading], total: int, sees_ahead: bool) -> None:
    if uncopied := sum(r.places is None for r in read):
        warn(f"{uncopied} of {total} replies have no faithful copy of the sentences, so their cosines are missing.")
    alike = [
        r for r in read if r.name == "plain" and r.places and len({ids[: at[-1] + 1] for ids, at in r.places}) == 1
    ]
    if alike and not sees_ahead:
        warn(
            f"In {len(alike)} of {total} pairs, such as {alike[0].pair.where}, the sentences are the same up to "
            'the word, so under the reading "plain" its two vectors are equal. Use "echo".'
        )
