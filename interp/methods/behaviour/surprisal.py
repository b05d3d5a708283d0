"""The job of `surprisal`. A text comes in *pieces*, its regions or words, and each gets the sum over its tokens."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from interp.arguments import require_type
from interp.backend.tokenizer import Encoded
from interp.edits.alignment import naming
from interp.engine.cells import Scored
from interp.engine.runner import MOST_TOKENS, Runner
from interp.errors import InputError, require_count, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.methods.behaviour.options import Surprisal
from interp.methods.marking import mark_regions
from interp.model import runner_of
from interp.results.files import Tables
from interp.stimuli.formats import names_a_file
from interp.stimuli.region_files import read_regions
from interp.stimuli.regions import Passage, Regions
from interp.stimuli.tables import TableLike

CHUNK_TOKENS = 4096
LABELS = ("suite", "item", "condition", "region", "text")
NO_PIECE = -1


@dataclass(frozen=True, eq=False)
class TokenisedPassage:
    passage: Passage
    encoded: Encoded
    # The BOS has NO_PIECE.
    piece_of_token: Int[np.ndarray, " token"]

    @property
    def id(self) -> str:
        return self.passage.id

    @property
    def where(self) -> str:
        return self.passage.where

    @property
    def has_bos(self) -> bool:
        return bool(self.piece_of_token[0] == NO_PIECE)


class SurprisalJob(Job):
    def __init__(self, options: Surprisal) -> None:
        runner = runner_of(options.model, masked=True)
        self.passages = _as_regions(options.regions)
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
        self.texts = _tokenise(runner, self.passages)
        runner.require_fits(min(max(len(text.encoded.ids) for text in self.texts), self.window), "A window")
        if not self.texts[0].has_bos:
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


def _require_spaces(runner: Runner, passages: Regions) -> None:
    if not runner.network.is_causal:
        raise InputError('A masked model sees where a word ends, so correction="space" has no meaning for it.')
    joins = [join for text in passages for join in [piece.join for piece in text.pieces if piece.text][1:]]
    if joins and not any(join[:1].isspace() for join in joins):
        raise InputError('correction="space" is for words that spaces divide, and these pieces are joined without any.')


def _tokenise(runner: Runner, passages: Regions) -> list[TokenisedPassage]:
    """Tokenise each text whole. A token counts for the piece that it ends in, or after a join for the next."""
    texts, straddling, lossy = [], [], []
    for passage in passages:
        with naming(passage.where):
            encoded = runner.tokenizer.encode(passage.text)
        if runner.tokenizer.mask in encoded.ids:
            raise InputError(
                f"{passage.where}: the text holds the model's mask, which has no surprisal. Put a word in its place, "
                "or use score with an answer to fill the blank."
            )
        piece_ends = [end for _, end in passage.ranges]
        token_ends = accumulate((end for _, end in encoded.offsets), max)
        pieces = np.array([bisect_left(piece_ends, end) if end else NO_PIECE for end in token_ends], dtype=int)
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
    first_token = np.full((1, 2 + len(token_sets)), np.nan)
    spaced = token_sets[1] if corrected else None
    sums = [
        _sum_by_piece(text, np.concatenate([first_token, *islice(predictions, len(of_text))]), spaced)
        for text, of_text in zip(texts, windows, strict=True)
    ]
    values = pd.DataFrame(np.concatenate(sums), columns=["surprisal", "n_tokens", "entropy"]).astype({"n_tokens": int})
    pieces = [(text.passage, number, piece) for text in texts for number, piece in enumerate(text.passage.pieces)]

    def column(name: str) -> pd.Series:
        return pd.Series([piece.cells.get(name, "") for _, _, piece in pieces], dtype="str")

    table = pd.DataFrame([(passage.id, number) for passage, number, _ in pieces], columns=["id", "piece"])
    table = table.assign(**{name: column(name) for name in LABELS if name in input_names}).join(values)
    table["group"] = [passage.group for passage, _, _ in pieces]
    for name in input_names:
        if name not in (*LABELS, "group"):
            free_name = name
            while free_name in table:
                free_name = f"input_{free_name}"
            table[free_name] = column(name)
    return {"table": table}


def _windows(text: TokenisedPassage, size: int, stride: int, past_end: bool) -> list[Scored]:
    """Cut a text into overlapping windows, which between them score each token but the first once.

    Each starts with the BOS. With a size of 4 and a stride of 2, the windows of "BOS a b c d e" score the tokens in
    brackets of "BOS [a b c]" and "BOS c [d e]". With `past_end`, the last also gives its prediction after the text.
    """
    ids, words, n_bos = text.encoded.ids, text.encoded.words, int(text.has_bos)
    windows, next_to_score = [], 1
    for start in range(n_bos, len(ids), stride):
        stop = min(start + size - n_bos, len(ids))
        is_last = stop == len(ids)
        score_until = stop + 1 if is_last and past_end else stop
        n_dropped = start - n_bos
        window_ids, window_words = ids[:n_bos] + ids[start:stop], words[:n_bos] + words[start:stop]
        windows.append(Scored(window_ids, next_to_score - n_dropped, score_until - n_dropped, window_words))
        if is_last:
            break
        next_to_score = stop
    return windows


def _sum_by_piece(
    text: TokenisedPassage, predictions: Float[np.ndarray, "token value"], spaced: frozenset[int] | None
) -> Float[np.ndarray, "piece 3"]:
    """Give each piece's surprisal, number of tokens and entropy, from the rows that `Runner.predictions` gives.

    With `spaced`, the tokens that start with a space, the probability of each space moves to the piece before it.
    """
    in_pieces = np.flatnonzero(text.piece_of_token != NO_PIECE)
    pieces, starts, sizes = np.unique(text.piece_of_token[in_pieces], return_index=True, return_counts=True)
    firsts = in_pieces[starts]
    logp = np.add.reduceat(predictions[in_pieces, 0], starts)
    if spaced is not None:
        with np.errstate(divide="ignore"):
            logp_of_boundary, _, logp_of_no_space = np.log(predictions[:, 2:].T)
        space_before = np.array([text.encoded.ids[first] in spaced for first in firsts])
        space_after = [*space_before[1:], True]
        gained = np.where(space_after, logp_of_boundary[firsts + sizes], 0)
        logp += gained - np.where(space_before, logp_of_boundary[firsts], 0)
        if not space_before[0]:
            logp[0] -= logp_of_no_space[firsts[0]]
    # A piece without a token has no surprisal, unless it is empty.
    rows = np.tile([np.nan, 0, np.nan], (len(text.passage.pieces), 1))
    rows[pieces] = np.column_stack([-logp / math.log(2), sizes, predictions[firsts, 1] / math.log(2)])
    rows[[not piece.text for piece in text.passage.pieces], 0] = 0
    return rows
