"""The jobs of `rate`, `similarity` and `anisotropy`. The last two save vectors first, and then take their cosines."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from interp.arguments import listed
from interp.backend.rendering import render_request
from interp.backend.sites import Site
from interp.edits.alignment import common_ends
from interp.edits.coders import basis_facts
from interp.engine.decoding.generate import Decoding, Draw, continue_draws, sharing_a_prompt
from interp.engine.runner import Runner, TokenSpan, read_features, read_vectors
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.jobs.recheck import FEW_ITEMS
from interp.jobs.workers import do_chunk
from interp.methods.inputs import as_word_pairs, with_word_columns
from interp.methods.marking import mark_places, mark_text, shown_as
from interp.methods.senses import geometry, prompts
from interp.methods.senses.options import Anisotropy, Rate, Similarity
from interp.methods.senses.prompts import BLEND, WayOfRating, parse_reply, reading_named, single_readings
from interp.methods.senses.results import RateResult
from interp.model import runner_of
from interp.results.base import Result
from interp.results.compare import matched
from interp.results.files import Tables
from interp.results.meta import digest, item_table
from interp.seeds import stream
from interp.stimuli.items import Ids
from interp.stimuli.region_files import read_texts
from interp.stimuli.tables import TableLike
from interp.stimuli.words import WordPair, WordPairs

CHUNK_PAIRS, CHUNK_TEXTS, CHUNK_TOKENS = 48, 128, 4096
# Which of a word's tokens are read, for each value of `multi_token`.
TOKENS_READ = {"mean": slice(None), "drop": slice(None), "first": slice(1), "last": slice(-1, None)}


class RateJob(Job):
    def __init__(self, options: Rate) -> None:
        runner, pairs = runner_of(options.model), as_word_pairs(options.pairs)
        super().__init__(runner, pairs)
        way = prompts.WAYS_OF_RATING[options.method]
        way = replace(way, prompt=options.prompt or way.prompt)
        if "{first}" not in way.prompt or "{second}" not in way.prompt:
            raise InputError("The prompt must hold {first} and {second}, for the sentences, and may hold {word}.")
        if unknown := prompts.unknown_fields(way.prompt, ("word", "first", "second")):
            warn(f"The prompt's {unknown[0]} is not filled in, so the model reads it as it stands.")
        if way.beams is None:
            reply_tokens, self.task = 2, partial(_expected_ratings, way=way)
        else:
            reply_tokens = options.max_tokens
            decoding = Decoding(reply_tokens, top_p=0.95, top_k=50, beams=way.beams)
            repeated = sharing_a_prompt({pair.id: way.request(pair) for pair in pairs})
            self.task = partial(_written_ratings, way=way, decoding=decoding, seed=options.seed, repeated=repeated)
        requests = [render_request(runner.tokenizer, way.request(pair), way.opening) for pair in pairs]
        for pair, request in zip(pairs, requests, strict=True):
            runner.require_fits(len(request.ids) + reply_tokens, f"{pair.where}, with the reply")
        self.arguments = {"prompt": way.prompt}
        self.marked_item = shown_as(pairs[0].id, {"request": mark_text(runner, requests[0], {})})

    def stages(self) -> Stages:
        return (yield Stage("table", self.task, chunked(self.inputs, (lambda pair: 1, CHUNK_PAIRS))))

    def warn_about(self, result: Result) -> None:
        if missing := result.table["rating"].isna().sum():
            share = f"{missing} of {len(self.inputs)}"
            warn(f'{share} replies are unusable, and their ratings are missing. See the column "status".')


def _written_ratings(
    runner: Runner, pairs: Sequence[WordPair], way: WayOfRating, decoding: Decoding, seed: int, repeated: frozenset[str]
) -> Tables:
    tokenizer = runner.tokenizer
    draws = []
    for pair in pairs:
        request = way.request(pair)
        # Pairs with the same request get different replies, since their ids go into the seed.
        random = stream(seed, request, pair.id) if pair.id in repeated else stream(seed, request)
        draws.append(Draw(render_request(tokenizer, request, way.opening).ids, random))

    def is_finished(tokens: list[int]) -> bool:
        if tokens[-1] in tokenizer.end_markers:
            return True
        if "\n" not in tokenizer.label(tokens[-1]):
            return False
        line = prompts.RATING_LINE.search(tokenizer.decode(tokens))
        return bool(line and line[1])

    continue_draws(runner, draws, decoding, is_finished)
    rows = []
    for index, (pair, draw) in enumerate(zip(pairs, draws, strict=True)):
        written = [token for token in draw.tokens if token not in tokenizer.end_markers]
        reply = way.opening + tokenizer.decode_after(written)
        rating, status = parse_reply(reply, pair, cut_off=not is_finished(draw.tokens))
        rows.append((index, rating, status, reply, way.request(pair)))
    table = pd.DataFrame(rows, columns=["index", "rating", "status", "reply", "prompt"]).astype({"rating": float})
    return {"table": with_word_columns(table, pairs)}


def _expected_ratings(runner: Runner, pairs: Sequence[WordPair], way: WayOfRating) -> Tables:
    scale = range(1, way.highest + 1)
    texts, starts = [], []
    for pair in pairs:
        replies = [render_request(runner.tokenizer, way.request(pair), f"{way.opening} {value}").ids for value in scale]
        # A number's tokens start where the replies first differ.
        start = min(common_ends(replies[0], reply)[0] for reply in replies[1:])
        texts += replies
        starts += [start] * len(replies)
    logprobs = np.array([sum(per_token) for per_token in runner.logprobs(texts, starts)]).reshape(len(pairs), -1)
    table = pd.DataFrame({"index": range(len(pairs)), "rating": softmax(logprobs, axis=1) @ scale, "status": "ok"})
    table["mass_on_scale"] = np.exp(logsumexp(logprobs, axis=1))
    return {"table": with_word_columns(table, pairs)}


class _Link(NamedTuple):
    """The tokens that give a pair's two vectors under one reading."""

    pair: WordPair
    reading: str
    first: TokenSpan
    second: TokenSpan


class SimilarityJob(Job):
    other_tables = ("vectors", "links")

    def __init__(self, options: Similarity) -> None:
        runner, self.pairs = runner_of(options.model, masked=True), as_word_pairs(options.pairs)
        self.multi_token, self.readings = options.multi_token, listed("reading", options.reading)
        self.corrections = None if options.correction is None else listed("correction", options.correction)
        basis, n_layers = options.basis, runner.network.n_layers
        self.feature_sites = [] if basis is None else sites_in_layers(runner, "resid_post", options.layers, basis)
        if self.feature_sites and BLEND in self.readings:
            raise InputError("The blend averages bands of layers, so it has no basis. Choose single readings.")
        if options.multi_token == "drop":
            self.pairs = _pairs_of_one_token(runner, self.pairs)
        super().__init__(runner, self.pairs)

        rating = options.rating(self.pairs)
        replies = rating.run() if rating else options.replies
        self.exchanges = _exchanges(replies, self.pairs) if replies and "generated" in self.readings else {}
        links = [self._link(pair, name) for name in single_readings(self.readings) for pair in self.pairs]
        self.links = [link for link in links if link is not None]
        if uncopied := len(links) - len(self.links):
            share = f"{uncopied} of {len(self.pairs)}"
            warn(f"{share} replies have no faithful copy of the sentences, so their cosines are missing.")
        if runner.network.is_causal:
            _warn_of_equal_starts(self.links, len(self.pairs))
        # Many pairs share a sentence, so each distinct span is read once, together with the others of its text.
        self.spans = sorted({span for link in self.links for span in (link.first, link.second)})
        self.spans_by_text = [list(spans) for _, spans in groupby(self.spans, lambda span: span[0])]

        self.cells = len(links) * len(geometry.readouts(n_layers))
        replies_digest = digest(repr(self.exchanges)) if self.exchanges else None
        self.arguments = {"reading": self.readings, "correction": self.corrections, "replies": replies_digest}
        self.facts = {"layers": n_layers, "d_model": runner.network.d_model}
        if self.feature_sites:
            self.facts["d_model"] = max(site.basis.size for site in self.feature_sites)
            self.facts["coded"] = [site.layer for site in self.feature_sites]
        texts = [runner.tokenizer.from_ids(spans[0][0]) for spans in self.spans_by_text] if self.feature_sites else []
        self.facts |= basis_facts(runner, texts, self.feature_sites)
        if self.links:
            link = self.links[0]
            self.marked_item = mark_places(runner, link.pair.id, {"first": link.first, "second": link.second})

    def _link(self, pair: WordPair, name: str) -> _Link | None:
        """Find the word's tokens in both texts. There are none if the model's reply has no copy of the sentences."""
        tokenizer = self.runner.tokenizer
        prompt, reply = self.exchanges.get(pair.id, ("", ""))
        spans = []
        for string, characters in reading_named(name).locate(pair, reply):
            # A reply is read after the prompt that it answered.
            text = render_request(tokenizer, prompt, string) if name == "generated" else tokenizer.encode(string)
            self.runner.require_fits(len(text.ids), pair.where)
            offset = len(text.string) - len(string) if name == "generated" else 0
            if characters is None:
                positions: tuple[int, ...] = (len(text.ids) - 1,)
            else:
                positions = text.covering((offset + characters[0], offset + characters[1]))
            if not positions:
                raise InputError(f'{pair.where}: no token covers the word "{pair.word}".')
            spans.append((text.ids, positions[TOKENS_READ[self.multi_token]]))
        return _Link(pair, name, *spans) if spans else None

    def stages(self) -> Stages:
        row_of = {span: row for row, span in enumerate(self.spans)}
        links = [(link.pair.id, link.reading, row_of[link.first], row_of[link.second]) for link in self.links]
        tables = {"vectors": pd.DataFrame({"vector": []}, dtype=object)}
        if self.links:
            chunks = chunked(self.spans_by_text, (lambda spans: 1, CHUNK_TEXTS))
            tables = yield Stage("vectors", partial(_read_words, sites=self.feature_sites), chunks)
        tables["links"] = pd.DataFrame(links, columns=["id", "reading", "first", "second"])
        vectors = geometry.WordVectors(tables, [pair.id for pair in self.pairs], self.facts)
        frames = []
        for reading in self.readings:
            usual = "centre" if reading == BLEND else "none"
            frames += [vectors.table(reading, correction) for correction in self.corrections or [usual]]
        table = pd.concat(frames, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)
        return tables | {"table": with_word_columns(table, self.pairs)}

    def stage_to_time(self) -> Stage:
        if not self.links:
            raise InputError("No reply has a faithful copy of its sentences, so there is nothing to estimate.")
        return super().stage_to_time()

    def stages_to_recheck(self, finished: Result) -> Iterable[Stage]:
        return super().stages_to_recheck(finished) if self.links else []


def _read_words(runner: Runner, spans_by_text: Sequence[list[TokenSpan]], sites: Sequence[Site]) -> Tables:
    spans = [span for of_text in spans_by_text for span in of_text]
    vectors = read_features(runner, spans, sites) if sites else read_vectors(runner, spans)
    return {"vectors": pd.DataFrame({"vector": geometry.to_bytes(vectors)})}


def is_one_token(runner: Runner, pair: WordPair) -> bool:
    """Say whether the word is one token as it stands in both sentences, after a space."""
    sides = ((pair.first, *pair.first_span), (pair.second, *pair.second_span))
    words = (runner.tokenizer.encode(". " + text).covering((start + 2, end + 2)) for text, start, end in sides)
    return all(len(positions) == 1 for positions in words)


def _pairs_of_one_token(runner: Runner, pairs: WordPairs) -> WordPairs:
    kept = WordPairs(pair for pair in pairs if is_one_token(runner, pair))
    if not kept:
        raise InputError('Every word has several tokens in this model. Use multi_token="mean".')
    if len(kept) < len(pairs):
        warn(f"{len(pairs) - len(kept)} of {len(pairs)} pairs are left out, because their word has several tokens.")
    return kept


def _exchanges(replies: RateResult, pairs: WordPairs) -> dict[str, tuple[str, str]]:
    """Give the rating prompt and the model's reply, by the pairs' ids."""
    if "reply" not in replies.table:
        raise InputError('replies must be a result of rate, with method="beams" or "sampling".')
    id_of_pair = matched(item_table(pairs), replies.tables["items"])
    taken, exchanges = {pair.id for pair in pairs}, {}
    for name, prompt, reply in replies.table[["id", "prompt", "reply"]].to_numpy():
        # Replies to other pairs stay, under their own ids where those are free: a saved job has a digest of them all.
        if name in id_of_pair or name not in taken:
            exchanges[id_of_pair.get(name, name)] = prompt, reply
    for pair in pairs:
        if pair.id not in exchanges:
            raise InputError(f"{pair.where}: the replies have none for this pair. Rate the same pairs.")
    return exchanges


def _warn_of_equal_starts(links: Sequence[_Link], n_pairs: int) -> None:
    def starts(link: _Link) -> set[Sequence[int]]:
        return {ids[: positions[-1] + 1] for ids, positions in (link.first, link.second)}

    if equal := [link for link in links if link.reading == "plain" and len(starts(link)) == 1]:
        warn(
            f"In {len(equal)} of {n_pairs} pairs, such as {equal[0].pair.where}, the sentences are the same up to "
            'the word, so under the reading "plain" its two vectors are equal. Use "echo".'
        )


@dataclass(frozen=True)
class _SourceText:
    """A text whose tokens from `start` on may be drawn.

    `drawn` gives each drawn token's number, and how far along the text it lies, from 0 to 1. A position would not do,
    since a generated text may end early. The pair p is of the tokens numbered 2p and 2p + 1.
    """

    id: str
    string: str
    ids: Ids
    start: int
    drawn: Mapping[int, float] = field(default_factory=dict)
    # It was read from no table's columns.
    numbered, unused = True, None
    read_as = extra = MappingProxyType[str, str]({})

    def record(self) -> dict[str, str]:
        return {"id": self.id, "text": self.string}


class AnisotropyJob(Job):
    def __init__(self, options: Anisotropy) -> None:
        runner, generate = runner_of(options.model, masked=True), options.generate
        self.options, self.corrections = options, listed("correction", options.correction)
        if generate and not runner.network.is_causal:
            raise InputError("A masked model writes nothing, so generate= needs a decoder.")
        texts = _source_texts(runner, options.texts)
        super().__init__(runner, texts)
        for text in texts:
            runner.require_fits(len(text.ids) + generate, f"Text {text.id}")
        usable = [text for text in texts if generate or len(text.ids) > text.start]
        lengths = [generate or len(text.ids) - text.start for text in usable]
        if sum(lengths) < 2:
            raise InputError("The texts have too few tokens to draw a pair from.")
        self.pairs, self.texts_to_read = _draw_pairs(usable, lengths, options.pairs, options.seed)
        self.cells = options.pairs * len(self.corrections) * len(geometry.readouts(runner.network.n_layers))
        self.arguments = {"correction": self.corrections}
        self.marked_item = mark_places(runner, texts[0].id, {"text": (texts[0].ids, ())})

    def stages(self) -> Stages:
        tables = yield self._vectors_stage(self.texts_to_read)
        return {"table": self._cosines(tables["vectors"], self.corrections)}

    def _vectors_stage(self, texts: Sequence[_SourceText]) -> Stage:
        generate = self.options.generate
        chunks = chunked(texts, (lambda text: len(text.ids) + generate, CHUNK_TOKENS))
        return Stage("vectors", partial(_read_drawn_tokens, generate=generate, seed=self.options.seed), chunks)

    def _cosines(self, rows: pd.DataFrame, corrections: Sequence[str]) -> pd.DataFrame:
        network, n_pairs = self.runner.network, len(rows) // 2
        vectors = geometry.from_bytes(rows.sort_values("number")["vector"].tolist(), network.d_model)
        frames = []
        for correction in corrections:
            for readout in range(vectors.shape[1]):
                cosines = geometry.anisotropy_of(vectors[:, readout].reshape(n_pairs, 2, -1), correction)
                frames.append(self.pairs[:n_pairs].join(cosines).assign(correction=correction, index=readout))
        table = pd.concat(frames, ignore_index=True).join(geometry.readouts(network.n_layers), on="index")
        return table[["id", "pair", "correction", "readout", "layer", "cosine", "cosine_in_top", "group"]]

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        # A correction is fitted on every vector, so only uncorrected cosines can be checked on a few pairs.
        correction = "none" if "none" in self.corrections else self.corrections[0]
        n_pairs = FEW_ITEMS if correction == "none" else self.options.pairs
        texts = []
        for text in self.texts_to_read:
            if drawn := {number: fraction for number, fraction in text.drawn.items() if number < 2 * n_pairs}:
                texts.append(replace(text, drawn=drawn))
        stage = self._vectors_stage(texts)

        def first_cosines(runner: Runner, chunks: Sequence[Sequence[_SourceText]]) -> Tables:
            vectors = pd.concat(do_chunk(stage.task, runner, chunk)["vectors"] for chunk in chunks)
            return {"table": self._cosines(vectors, [correction]).drop(columns="cosine_in_top")}

        # A cosine needs vectors from two chunks, so all the chunks are given to the task at once.
        return [Stage("table", first_cosines, [stage.chunks])]


def _source_texts(runner: Runner, source: TableLike | RateResult) -> list[_SourceText]:
    if not isinstance(source, RateResult):
        numbered = enumerate(read_texts(source), 1)
        return [_SourceText(str(number), text, runner.tokenizer.encode(text).ids, 1) for number, text in numbered]
    if "reply" not in source.table:
        raise InputError('These ratings have no replies to read. Rate with method="beams" or "sampling".')
    texts = []
    for number, (prompt, reply) in enumerate(source.table[["prompt", "reply"]].to_numpy(), 1):
        start = len(render_request(runner.tokenizer, prompt, prompts.REPLY_OPENING).ids)
        texts.append(_SourceText(str(number), reply, render_request(runner.tokenizer, prompt, reply).ids, start))
    return texts


def _draw_pairs(
    texts: Sequence[_SourceText], lengths: Sequence[int], n_pairs: int, seed: int
) -> tuple[pd.DataFrame, list[_SourceText]]:
    """Draw the pairs of tokens. Give a row for each pair, and the texts that have a token in one.

    Texts are coupled at random, and a pair takes a token from each text of a couple. No text is in two couples, so the
    couples are the independent groups of the interval. With under ten texts that leaves too few, and each pair is
    drawn from all texts and counts by itself.
    """
    random = stream(seed, "anisotropy")
    order = random.permutation(len(texts))
    couples = np.array_split(order, len(order) // 2) if len(order) >= 10 else [order]
    drawn: list[dict[int, float]] = [{} for _ in texts]
    rows = []
    for pair in range(n_pairs):
        couple = couples[pair % len(couples)]
        sides = random.choice(couple, 2, replace=len(couple) == 1)
        if len(couple) == 1:
            positions = list(random.choice(lengths[couple[0]], 2, replace=False))
        else:
            positions = [random.integers(lengths[index]) for index in sides]
        for side, (index, position) in enumerate(zip(sides, positions, strict=True)):
            drawn[index][2 * pair + side] = (position + 0.5) / lengths[index]
        group = pair % len(couples) if len(couples) > 1 else pair
        rows.append((pair, texts[sides[0]].id, str(group)))
    to_read = [replace(text, drawn=tokens) for text, tokens in zip(texts, drawn, strict=True) if tokens]
    return pd.DataFrame(rows, columns=["pair", "id", "group"]), to_read


def _read_drawn_tokens(runner: Runner, texts: Sequence[_SourceText], generate: int, seed: int) -> Tables:
    if generate:
        draws = [Draw(text.ids, stream(seed, text.ids)) for text in texts]
        continue_draws(runner, draws, Decoding(generate), lambda tokens: tokens[-1] in runner.tokenizer.end_markers)
        written = zip(texts, draws, strict=True)
        texts = [replace(text, ids=(*text.ids, *draw.tokens), start=len(text.ids)) for text, draw in written]
    spans = {}
    for text in texts:
        for number, fraction in text.drawn.items():
            spans[number] = text.ids, (text.start + int(fraction * (len(text.ids) - text.start)),)
    vectors = geometry.to_bytes(read_vectors(runner, list(spans.values())))
    return {"vectors": pd.DataFrame({"number": list(spans), "vector": vectors})}
