"""Do the vectors of unrelated tokens point the same way?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from interp.arguments import checked, listed
from interp.backend.rendering import render_request
from interp.engine.decoding.draws import Decoding, Draw
from interp.engine.decoding.generate import continue_draws
from interp.engine.readouts import read_vectors
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice, require_count
from interp.jobs.chunks import chunked
from interp.jobs.old import Job, JobOptions, run_job
from interp.jobs.recheck import FEW_ITEMS
from interp.jobs.workers import do_chunk
from interp.methods.marking import mark_text, shown_as
from interp.methods.senses import geometry
from interp.methods.senses.anisotropy_result import AnisotropyResult
from interp.methods.senses.rate_result import RateResult
from interp.methods.senses.rating_prompt import REPLY_OPENING
from interp.model import Model, runner_of
from interp.results.files import Tables, joined
from interp.seeds import stream
from interp.stimuli.tables import TableLike
from interp.stimuli.texts import read_texts

MOST_PAIRS = 100_000


@dataclass(frozen=True)
class _Text:
    """Tokens from `start` on may be drawn. Each of `picks` is a vector's number, and how far along it lies."""

    ids: tuple[int, ...]
    start: int
    picks: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class _Numbered:
    id: str
    text: str
    numbered = True

    def record(self) -> dict[str, str]:
        return {"id": self.id, "text": self.text}


@checked()
def anisotropy(
    model: Model,
    texts: TableLike | RateResult,
    *,
    pairs: int = 1000,
    correction: str | Iterable[str] = geometry.CORRECTIONS,
    generate: int = 0,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> AnisotropyResult:
    """The cosine of random `pairs` of tokens at every read-out, before and after each correction.

    A text's first token is never drawn, since models use it as a sink for attention.

    Args:
        texts: texts, a file of them, or a result of `rate`, whose replies are read after their prompts.
        generate: have the model go on from each text for so many tokens, and read those instead.
    """
    runner, corrections = runner_of(model, masked=True), listed("correction", correction)
    for name in corrections:
        require_choice("correction", name, geometry.CORRECTIONS)
    require_count("pairs", pairs, least=2)
    require_count("generate", generate, least=0)
    if generate and not runner.network.is_causal:
        raise InputError("A masked model writes nothing, so generate= needs a decoder.")
    if pairs > MOST_PAIRS:
        raise InputError(f"{pairs:,} pairs are more than the limit of {MOST_PAIRS:,}.")
    strings, encoded = zip(*_encoded(runner, texts), strict=True)
    for number, text in enumerate(encoded, 1):
        runner.require_fits(len(text.ids) + generate, f"Text {number}")
    usable = [number for number, text in enumerate(encoded) if generate or len(text.ids) > text.start]
    if not usable or (len(usable) == 1 and (generate or len(encoded[usable[0]].ids) - encoded[usable[0]].start) < 2):
        raise InputError("The texts have too few tokens to draw a pair from.")
    drawn, picks = _draw(
        [generate or len(encoded[number].ids) - encoded[number].start for number in usable], pairs, seed
    )
    read = [replace(encoded[number], picks=tuple(own)) for number, own in zip(usable, picks, strict=True) if own]
    drawn["id"] = [str(usable[text] + 1) for text in drawn.pop("text")]

    def cosines(found: pd.DataFrame, chosen: Sequence[str]) -> pd.DataFrame:
        vectors = geometry.from_cells(found.sort_values("number")["vector"].tolist(), runner.network.d_model)
        names, count = geometry.readouts(vectors.shape[1]), len(vectors) // 2
        frames = [
            drawn[:count]
            .join(geometry.anisotropy_of(vectors[:, index].reshape(count, 2, -1), name))
            .assign(correction=name, cell=index)
            for name in chosen
            for index in range(len(names))
        ]
        table = pd.concat(frames, ignore_index=True).join(names, on="cell")
        return table[["id", "pair", "correction", "readout", "layer", "cosine", "cosine_in_top", "group"]]

    def measure_again() -> Tables:
        # A correction is fitted on every vector, so only uncorrected cosines can be checked on a few.
        count, name = (FEW_ITEMS, "none") if "none" in corrections else (pairs, corrections[0])
        own = (replace(text, picks=tuple(pick for pick in text.picks if pick[0] < 2 * count)) for text in read)
        parts = [do_chunk(task, runner, chunk) for chunk in chunks_of([text for text in own if text.picks])]
        return {"table": cosines(joined(parts, ())["vectors"], [name]).drop(columns="cosine_in_top")}

    def chunks_of(texts: Sequence[_Text]) -> list[list[_Text]]:
        return chunked(texts, (lambda text: len(text.ids) + generate, 4096))

    def work(job: Job) -> Tables:
        if job.finished:
            job.require_same(measure_again, job.finished)
            return job.finished
        return {"table": cosines(job.map("vectors", task, chunks_of(read))["vectors"], corrections)}

    task = partial(_read, generate=generate, seed=seed)
    records = [_Numbered(str(number), string) for number, string in enumerate(strings, 1)]
    arguments = {"pairs": pairs, "correction": corrections, "generate": generate, "seed": seed}
    cells = pairs * len(corrections) * (runner.network.n_layers + 3)
    shown = shown_as(records[0].id, {"text": mark_text(runner, runner.tokenizer.from_ids(encoded[0].ids), {})})
    return run_job(AnisotropyResult, "anisotropy", runner, records, arguments, cells, work, job, shown=shown)


def _encoded(runner: Runner, texts: TableLike | RateResult) -> Iterable[tuple[str, _Text]]:
    if not isinstance(texts, RateResult):
        return [(text, _Text(runner.tokenizer.encode(text).ids, 1)) for text in read_texts(texts)]
    if "reply" not in texts.table:
        raise InputError('These ratings have no replies to read. Rate with method="beams" or "sampling".')
    request = partial(render_request, runner.tokenizer)
    return [
        (reply, _Text(request(prompt, reply).ids, len(request(prompt, REPLY_OPENING).ids)))
        for prompt, reply in zip(texts.table["prompt"], texts.table["reply"], strict=True)
    ]


def _draw(lengths: list[int], pairs: int, seed: int) -> tuple[pd.DataFrame, list[list[tuple[int, float]]]]:
    """Texts are coupled at random, and a pair takes a token from each text of a couple.

    No text is in two couples, so the couples are the independent groups of the interval. With under
    ten texts that leaves too few, and each pair is drawn from all texts and counts by itself.
    """
    random = stream(seed, "anisotropy")
    order = random.permutation(len(lengths))
    couples = np.array_split(order, len(order) // 2) if len(order) >= 10 else [order]
    picks: list[list[tuple[int, float]]] = [[] for _ in lengths]
    rows = []
    for pair in range(pairs):
        couple = couples[pair % len(couples)]
        texts = random.choice(couple, 2, replace=len(couple) == 1)
        tokens = (
            random.choice(lengths[texts[0]], 2, replace=False)
            if len(couple) == 1
            else [random.integers(lengths[t]) for t in texts]
        )
        for side, (text, token) in enumerate(zip(texts, tokens, strict=True)):
            picks[text].append((2 * pair + side, (token + 0.5) / lengths[text]))
        rows.append((pair, texts[0], str(pair % len(couples) if len(couples) > 1 else pair)))
    return pd.DataFrame(rows, columns=["pair", "text", "group"]), picks


def _read(runner: Runner, texts: Sequence[_Text], generate: int, seed: int) -> Tables:
    if generate:
        draws = [Draw(text.ids, stream(seed, text.ids)) for text in texts]
        continue_draws(runner, draws, Decoding(generate), lambda tokens: tokens[-1] in runner.tokenizer.end_markers)
        texts = [_Text((*t.ids, *draw.tokens), len(t.ids), t.picks) for t, draw in zip(texts, draws, strict=True)]
    picks = [(text, number, along) for text in texts for number, along in text.picks]
    places = [(text.ids, (text.start + int(along * (len(text.ids) - text.start)),)) for text, _, along in picks]
    vectors = geometry.to_cells(read_vectors(runner, places))
    return {"vectors": pd.DataFrame({"number": [number for _, number, _ in picks], "vector": vectors})}
