"""`score` adds up tokens' log-probabilities by span, and `surprisal` by *piece*: a region or a word of a text."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import logsumexp

from interp.arguments import require_type
from interp.backend.tokenizer import Encoded
from interp.edits.alignment import Aligned, naming
from interp.edits.tokenising import tokenise
from interp.engine.cells import Scored
from interp.engine.runner import MOST_TOKENS, Runner
from interp.errors import InputError, require_count, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.methods.behaviour.options import Score, Surprisal
from interp.methods.inputs import as_pairs, pairs_of, with_columns
from interp.methods.marking import mark_regions, mark_score
from interp.model import runner_of
from interp.results.files import Tables
from interp.stimuli.formats import names_a_file
from interp.stimuli.pairs import SIDES, Pair, Pairs
from interp.stimuli.region_files import read_regions
from interp.stimuli.regions import Passage, Regions
from interp.stimuli.tables import FILE_PREFIX, TableLike

CHUNK_TOKENS = 4096
LABELS = ("suite", "item", "condition", "region", "text")
NO_PIECE = -1
SOURCE = "source"
# No-break spaces join. Spaces that end a text have no word to count for, and stand for themselves.
WORD = re.compile(r"\S(?:\S|[\u00a0\u2007\u202f]+(?=\S))*|\s+\Z")


class _Logprobs(NamedTuple):
    """The log-probability of each token of one side. The text's first token, and the masks of a blank, have NaN."""

    text: list[float]
    answers_and_foils: list[list[float]]


class ScoreJob(Job):
    def __init__(self, options: Score) -> None:
        runner = runner_of(options.model)
        self.items = tokenise(runner, as_pairs(options.pairs), closed=False)
        super().__init__(runner, pairs_of(self.items))
        for item in self.items:
            with naming(item.where):
                _require_scorable(item)
        self.surprisal = options.surprisal
        self.other_tables = ("tokens", "words") if options.surprisal else ()
        self.facts = {"kinds": sorted({item.pair.kind for item in self.items})}
        self.marked_item = mark_score(runner, self.items[0])

    def stages(self) -> Stages:
        # A patch often follows a score, and then finds its passes in the cache.
        keep = self.runner.route.name == "replay" and self.runner.could_cache(sum(item.size for item in self.items))
        # In this order, pairs that start alike meet in a batch and share their first tokens.
        ordered = sorted(self.items, key=lambda item: item.texts["clean"].ids)
        chunks = chunked(ordered, (lambda item: item.size, CHUNK_TOKENS))
        return (yield Stage("table", partial(_score, keep_passes=keep, surprisal=self.surprisal), chunks))


def _require_scorable(item: Aligned) -> None:
    if item.typed is not item and not item.pair.answers:
        raise InputError('an encoder-decoder scores what its decoder gives, and there is none. Add a column "answer".')
    blanked = [side for side, text in item.texts.items() if text.has_blank]
    if blanked and not item.pair.answers:
        raise InputError('the text has a blank, but nothing to fill it with. Add a column "answer", and maybe "foil".')
    if len(blanked) == 1:
        raise InputError(f"only the {blanked[0]} text has a blank. Give both texts one, or neither.")
    unread = [column for column in item.pair.extra if not column.startswith(FILE_PREFIX)]
    # Whoever has left out the corrupt text or the answer means each text to be scored alone.
    if item.is_bare and not item.pair.has_turns and unread and not item.pair.stated & {"corrupt", "answer"}:
        raise InputError(
            f'there is no corrupt text and no answer, and the column "{unread[0]}" was not read. If a column holds '
            'one of them, map it with columns=. To score each text alone, read them with columns={"corrupt": None}.'
        )


def _score(runner: Runner, items: Sequence[Aligned], keep_passes: bool, surprisal: bool) -> Tables:
    side_by_side = _logprobs_from_passes(runner, items) if keep_passes else _logprobs(runner, items)
    spans, tokens, words = [], [], []
    for index, item in enumerate(items):
        logprobs = {side: next(side_by_side) for side in SIDES}
        if runner.network.is_causal:
            # The shared start must cancel exactly, whichever batches the two sides were in.
            logprobs["corrupt"].text[: item.prefix] = logprobs["clean"].text[: item.prefix]
        clean, corrupt = (_span_totals(item, side, logprobs[side]) for side in SIDES)
        if item.pair.single:
            corrupt = dict.fromkeys(clean, (math.nan, 0))
        spans += [(index, name, *clean[name], *corrupt[name]) for name in clean if _has_text(item, name)]
        if not surprisal:
            continue
        for side in ["clean"] if item.pair.single else SIDES:
            text, values = item.texts[side], logprobs[side].text
            if text.answers:
                values = values + logprobs[side].answers_and_foils[0]
            whole = text.continued.get("answer", text.encoded)
            labelled = zip(runner.tokenizer.labels(whole), values, strict=True)
            tokens += [(index, side, position, label, logp) for position, (label, logp) in enumerate(labelled)]
            words += [(index, side, *word) for word in _word_totals(whole, values)]

    table = pd.DataFrame(spans, columns=["index", "span", "logp_clean", "n_clean", "logp_corrupt", "n_corrupt"])
    per_token = {side: table[f"logp_{side}"] / table[f"n_{side}"].where(table[f"n_{side}"] > 0) for side in SIDES}
    table["delta"] = per_token["clean"] - per_token["corrupt"]
    table["delta_sum"] = table["logp_clean"] - table["logp_corrupt"]
    tables = {"table": table}
    if surprisal:
        for unit, rows in (("token", tokens), ("word", words)):
            frame = pd.DataFrame(rows, columns=["index", "side", "position", unit, "logp"])
            tables[f"{unit}s"] = frame.assign(surprisal=-frame["logp"] / math.log(2))
    return {name: with_columns(frame, pairs_of(items)) for name, frame in tables.items()}


def _has_text(item: Aligned, span: str) -> bool:
    """Say whether a span holds any text on either side. The BOS alone is no text."""
    if (item.pair.single and span == "prefix") or (span == "blank" and item.texts["clean"].has_blank):
        return False
    return span in ("full", "answer", "foil") or any(
        item.texts[side].encoded.offsets[position] != (0, 0) for side in SIDES for position in item.spans[side][span]
    )


def _logprobs(runner: Runner, items: Sequence[Aligned]) -> Iterator[_Logprobs]:
    """Score each side of each item in turn, and keep nothing in the cache."""
    texts = [item.texts[side] for item in items for side in SIDES]
    sequences = []
    for text in texts:
        source = text.encoded.source
        # The tokens that an encoder-decoder's decoder starts with are given, and not predicted.
        if not source:
            sequences.append(Scored(text.ids, 1, len(text.ids), text.words[text.ids]))
        if not text.has_blank:
            continued = [text.ids + option for option in text.answers + text.foils]
            sequences += [Scored(ids, len(text.ids), len(ids), text.words.get(ids, ()), source) for ids in continued]
    scores = iter(runner.logprobs(sequences))
    # A blank is filled from left to right. Each token is a word by itself, as the masks after it are in place already.
    fillings = [text.fillings[option] for text in texts if text.has_blank for option in text.answers + text.foils]
    steps = [Scored(ids, at, at + 1, range(len(ids))) for filling in fillings for ids, at in filling.steps()]
    in_blanks = iter([float(values[0, 0]) for values in runner.predictions(steps, ())] if steps else [])
    for text in texts:
        tokens = [math.nan] * len(text.ids) if text.encoded.source else [math.nan, *next(scores)]
        options = text.answers + text.foils
        if text.has_blank:
            tokens = [math.nan if at in text.spans["blank"] else value for at, value in enumerate(tokens)]
            yield _Logprobs(tokens, [list(islice(in_blanks, len(option))) for option in options])
        else:
            yield _Logprobs(tokens, list(islice(scores, len(options))))


def _logprobs_from_passes(runner: Runner, items: Sequence[Aligned]) -> Iterator[_Logprobs]:
    """Score each side of each item in turn from its pass, which stays in the cache."""
    chains_by_text = []
    for item in items:
        for side in SIDES:
            # A chain lists the (node, next token) of each scored token of the text, an answer or a foil.
            chains_by_text.append([list(enumerate(item.texts[side].ids[1:])), *item.chains(side)])
    passes = runner.passes([item.tree(side) for item in items for side in SIDES], runner.usual_sites())
    scores = runner.cached_logprobs(passes, [list(chain(*chains)) for chains in chains_by_text])
    for chains, values in zip(chains_by_text, map(iter, scores), strict=True):
        text, *options = (list(islice(values, len(tokens))) for tokens in chains)
        yield _Logprobs([math.nan, *text], options)


def _span_totals(item: Aligned, side: str, logprobs: _Logprobs) -> dict[str, tuple[float, int]]:
    """Give each span's summed log-probability and its number of scored tokens, with the spans of the edit last."""
    text, totals = item.texts[side], {}
    blank = text.spans["blank"] if text.has_blank else ()
    for name, positions in item.spans[side].items():
        positions = [position for position in positions if position not in blank]
        scored = [logprobs.text[position] for position in positions if position > 0]
        is_only_first_token = positions and not scored
        totals[name] = math.nan if is_only_first_token else math.fsum(scored), len(scored)
    options, n_answers = logprobs.answers_and_foils, len(text.answers)
    for name, alternatives in (("answer", options[:n_answers]), ("foil", options[n_answers:])):
        if alternatives:
            totals[name] = float(logsumexp([math.fsum(tokens) for tokens in alternatives])), len(alternatives[0])
    return {name: totals[name] for name in sorted(totals, key=lambda name: name in ("prefix", "edit", "suffix"))}


def _word_totals(text: Encoded, logprobs: list[float]) -> Iterator[tuple[int, str, float]]:
    words = list(WORD.finditer(text.string, text.start))
    tokens = zip(_piece_of_each_token(text, [word.end() for word in words]), logprobs, strict=True)
    for number, word_tokens in groupby(tokens, lambda token: token[0]):
        if number != NO_PIECE:
            yield number, words[number][0], math.fsum(logp for _, logp in word_tokens)


def _piece_of_each_token(text: Encoded, piece_ends: Sequence[int]) -> list[int]:
    """A token counts for the piece that it ends in, or, if it ends between two, for the next. The BOS has NO_PIECE."""
    # Some tokenizers leave spaces out of a token's characters, so its end may lie before an earlier token's.
    token_ends = accumulate((end for _, end in text.offsets), max)
    return [bisect_left(piece_ends, end) if end else NO_PIECE for end in token_ends]


@dataclass(frozen=True, eq=False)
class TokenisedPassage:
    passage: Passage
    encoded: Encoded
    piece_of_token: Int[np.ndarray, " token"]

    @property
    def id(self) -> str:
        return self.passage.id

    @property
    def n_given(self) -> int:
        """How many tokens come before the text's own: a BOS, or those that an encoder-decoder's decoder starts with."""
        return int(np.argmax(self.piece_of_token != NO_PIECE))


class SurprisalJob(Job):
    def __init__(self, options: Surprisal) -> None:
        runner = runner_of(options.model)
        has_encoder = runner.network.kind == "encoder-decoder"
        self.passages = _with_sources(options.regions) if has_encoder else _as_regions(options.regions)
        super().__init__(runner, self.passages)
        longest = min(runner.network.context, MOST_TOKENS)
        self.window = longest if options.window is None else options.window
        require_count("window", self.window, least=2, most=longest)
        self.stride = options.stride or self.window // 2
        if self.stride >= self.window:
            raise InputError(f"stride must be under the window of {self.window}, or some tokens would get no score.")
        self.corrected = options.correction is not None
        if self.corrected:
            _require_spaces(runner, self.passages)
        self.texts = _tokenise_whole(runner, self.passages)
        runner.require_fits(min(max(len(text.encoded.ids) for text in self.texts), self.window), "A window")
        if not self.texts[0].n_given:
            warn("No BOS comes before a text's first token, so its first piece has no surprisal.")
        self.cells = sum(len(text.pieces) for text in self.passages)
        self.arguments = {"window": self.window, "stride": self.stride}
        self.marked_item = mark_regions(runner, self.passages[0], self.texts[0].encoded)

    def stages(self) -> Stages:
        pieces = [piece for text in self.passages for piece in text.pieces]
        names = list(dict.fromkeys(name for piece in pieces for name in piece.cells))
        task = partial(_surprisal, size=self.window, stride=self.stride, corrected=self.corrected, input_names=names)
        # In this order, an item's conditions meet in a batch and share their first tokens.
        ordered = sorted(self.texts, key=lambda text: text.encoded.ids)
        tables = yield Stage("table", task, chunked(ordered, (lambda text: len(text.encoded.ids), CHUNK_TOKENS)))
        input_order = np.argsort([piece.row for piece in pieces], kind="stable")
        return {"table": tables["table"].take(input_order).reset_index(drop=True)}


def _as_regions(source: Any) -> Regions:
    if isinstance(source, str) and not names_a_file(source):
        source = [source]
    if hasattr(source, "tolist"):
        source = source.tolist()
    require_type("regions", source, TableLike)
    regions = read_regions(source)
    if not regions:
        raise InputError("There are no texts.")
    return regions


def _with_sources(given: Any) -> Regions:
    """Read texts that each have a column "source". Of a pair, the prompt is the source and the answer is the text."""
    if isinstance(given, Pair | Pairs):
        pairs = as_pairs(given)
        if unanswered := next((pair for pair in pairs if not pair.answers or pair.answer_ids), None):
            raise InputError(f'{unanswered.where}: there is no answer in words. Add a column "answer".')
        rows = [
            {"item": pair.id, "group": pair.group, SOURCE: pair.clean, "text": word}
            for pair in pairs
            for word in pair.answers[0].split()
        ]
        given = read_regions(rows, join=" ")
    passages = _as_regions(given)
    for passage in passages:
        if not passage.extra.get(SOURCE, "").strip():
            raise InputError(
                f"{passage.where}: an encoder-decoder predicts a text from another, and there is none. Give what its "
                f'encoder reads in a column "{SOURCE}", the same in all rows of a text, or give pairs with answers.'
            )
    return Regions(replace(passage, read_as={SOURCE: SOURCE, **passage.read_as}) for passage in passages)


def _require_spaces(runner: Runner, passages: Regions) -> None:
    if runner.network.kind == "masked":
        raise InputError('A masked model sees where a word ends, so correction="space" has no meaning for it.')
    joins = [join for text in passages for join in [piece.join for piece in text.pieces if piece.text][1:]]
    if joins and not any(join[:1].isspace() for join in joins):
        raise InputError('correction="space" is for words that spaces divide, and these pieces are joined without any.')


def _encode(runner: Runner, passage: Passage) -> Encoded:
    if runner.network.kind != "encoder-decoder":
        return runner.tokenizer.encode(passage.text)
    source = runner.tokenizer.encode(passage.extra[SOURCE])
    runner.require_fits(len(source.ids), "its source")
    if runner.tokenizer.lost_characters(source):
        warn(f"{passage.where}: the tokenizer has no token for some of the source's characters.")
    return replace(
        runner.tokenizer.encode_answer(passage.text), source=source.ids + runner.network.closing_of(source.ids)
    )


def _tokenise_whole(runner: Runner, passages: Regions) -> list[TokenisedPassage]:
    texts, straddling, lossy = [], [], []
    for passage in passages:
        with naming(passage.where):
            encoded = _encode(runner, passage)
        if runner.tokenizer.mask in encoded.ids:
            raise InputError(
                f"{passage.where}: the text holds the model's mask, which has no surprisal. Put a word in its place, "
                "or use score with an answer to fill the blank."
            )
        piece_ends = [end for _, end in passage.ranges]
        pieces = np.array(_piece_of_each_token(encoded, piece_ends), dtype=int)
        if (pieces == NO_PIECE).all():
            raise InputError(f"{passage.where}: the text has no token.")
        for (start, end), piece in zip(encoded.offsets, pieces, strict=True):
            if piece > 0 and passage.text[start : piece_ends[piece - 1]].strip():
                straddling.append(f'{passage.where}: one token holds "{passage.text[start:end].strip()}"')
        if runner.tokenizer.lost_characters(encoded):
            lossy.append(passage.where)
        texts.append(TokenisedPassage(passage, encoded, pieces))
    if straddling:
        warn(
            f"{straddling[0]}, which is of two pieces ({len(straddling)} tokens are so). It counts for the piece that "
            "it ends in, and a piece that is left without a token has no surprisal."
        )
    if lossy:
        warn(f"{lossy[0]}: the tokenizer has no token for some of the characters, so the model does not see them.")
    return texts


def _surprisal(
    runner: Runner, texts: Sequence[TokenisedPassage], size: int, stride: int, corrected: bool, input_names: list[str]
) -> Tables:
    windows = [_windows(text, size, stride, past_end=corrected) for text in texts]
    token_sets = runner.tokenizer.boundaries if corrected else ()
    predictions = iter(runner.predictions([window for of_text in windows for window in of_text], token_sets))
    first_token = np.full((max(texts[0].n_given, 1), 2 + len(token_sets)), np.nan)
    spaced = token_sets[1] if corrected else None
    by_token = [np.concatenate([first_token, *islice(predictions, len(of_text))]) for of_text in windows]
    sums = [_sum_by_piece(text, rows, spaced) for text, rows in zip(texts, by_token, strict=True)]
    values = pd.DataFrame(np.concatenate(sums), columns=["surprisal", "n_tokens", "entropy"]).astype({"n_tokens": int})
    pieces = [(text.passage, number, piece) for text in texts for number, piece in enumerate(text.passage.pieces)]
    cells = pd.DataFrame([piece.cells for _, _, piece in pieces], columns=input_names, dtype="str").fillna("")
    table = pd.DataFrame([(passage.id, number) for passage, number, _ in pieces], columns=["id", "piece"])
    table = table.join(cells.filter(LABELS)).join(values)
    table["group"] = [passage.group for passage, _, _ in pieces]
    for name, column in cells.drop(columns=[*LABELS, "group"], errors="ignore").items():
        while name in table:
            name = f"input_{name}"
        table[name] = column
    return {"table": table}


def _windows(text: TokenisedPassage, size: int, stride: int, past_end: bool) -> list[Scored]:
    """Cut a text into overlapping windows, which between them score each predicted token once.

    Each starts with the BOS. With a size of 4 and a stride of 2, the windows of "BOS a b c d e" score the tokens in
    brackets of "BOS [a b c]" and "BOS c [d e]". With `past_end`, the last also gives its prediction after the text.
    """
    ids, words, n_given = text.encoded.ids, text.encoded.words, text.n_given
    windows, next_to_score = [], max(n_given, 1)
    for start in range(n_given, len(ids), stride):
        stop = min(start + size - n_given, len(ids))
        is_last = stop == len(ids)
        score_until = stop + 1 if is_last and past_end else stop
        n_dropped = start - n_given
        window_ids, window_words = ids[:n_given] + ids[start:stop], words[:n_given] + words[start:stop]
        scored = next_to_score - n_dropped, score_until - n_dropped
        windows.append(Scored(window_ids, *scored, window_words, text.encoded.source))
        if is_last:
            break
        next_to_score = stop
    return windows


def _sum_by_piece(
    text: TokenisedPassage, predictions: Float[np.ndarray, "token value"], spaced: frozenset[int] | None
) -> Float[np.ndarray, "piece 3"]:
    """Give each piece's surprisal, number of tokens and entropy, from the rows that `Runner.predictions` gives.

    With `spaced`, the tokens that start with a space, the probability of each space moves to the piece before it: in
    "the cat sat", "cat" gains the probability that a word ends after it, and loses that of one ending after "the".
    """
    in_pieces = np.flatnonzero(text.piece_of_token != NO_PIECE)
    pieces, starts, sizes = np.unique(text.piece_of_token[in_pieces], return_index=True, return_counts=True)
    firsts = in_pieces[starts]
    token_logp, entropy, *set_probabilities = predictions.T
    logp = np.add.reduceat(token_logp[in_pieces], starts)
    if spaced is not None:
        with np.errstate(divide="ignore"):
            logp_of_boundary, _, logp_of_no_space = np.log(set_probabilities)
        space_before = np.array([text.encoded.ids[first] in spaced for first in firsts])
        space_after = [*space_before[1:], True]
        gained = np.where(space_after, logp_of_boundary[firsts + sizes], 0)
        logp += gained - np.where(space_before, logp_of_boundary[firsts], 0)
        if not space_before[0]:
            logp[0] -= logp_of_no_space[firsts[0]]
    # A piece without a token has no surprisal, unless it is empty.
    rows = np.tile([np.nan, 0, np.nan], (len(text.passage.pieces), 1))
    rows[pieces] = np.column_stack([-logp / math.log(2), sizes, entropy[firsts] / math.log(2)])
    rows[[not piece.text for piece in text.passage.pieces], 0] = 0
    return rows
