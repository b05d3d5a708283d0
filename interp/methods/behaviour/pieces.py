"""From a text in pieces to each piece's surprisal: its tokens, the windows that score them, and the sums."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from interp.backend.tokenizer import Encoded
from interp.edits.alignment import naming
from interp.engine.cells import Scored
from interp.engine.runner import Runner
from interp.errors import InputError, warn
from interp.stimuli.regions import Passage


@dataclass(frozen=True, eq=False)
class Tokenised:
    """`owners` gives each token's piece, or -1 for the BOS."""

    passage: Passage
    encoded: Encoded
    owners: Int[np.ndarray, " token"]

    @property
    def id(self) -> str:
        return self.passage.id

    @property
    def where(self) -> str:
        return self.passage.where


def tokenised(runner: Runner, passages: Sequence[Passage]) -> list[Tokenised]:
    """Each text is tokenised whole. A token counts for the piece that it ends in, or after a join for the next."""
    found, shared, unread = [], [], []
    for passage in passages:
        with naming(passage.where):
            encoded = runner.tokenizer.encode(passage.text)
        if runner.tokenizer.mask in encoded.ids:
            raise InputError(
                f"{passage.where}: the text holds the model's mask, which has no surprisal. Put a word in its place, "
                "or use score with an answer to fill the blank."
            )
        ends = [end for _, end in passage.ranges]
        reached = accumulate((end for _, end in encoded.offsets), max)
        owners = np.array([bisect_left(ends, end) if end else -1 for end in reached], dtype=int)
        if not (owners >= 0).any():
            raise InputError(f"{passage.where}: the text has no token.")
        for (start, end), owner in zip(encoded.offsets, owners, strict=True):
            if owner > 0 and start < ends[owner - 1] and passage.text[start : ends[owner - 1]].strip():
                shared.append(f'{passage.where}: one token holds "{passage.text[start:end].strip()}"')
        if runner.tokenizer.lost_characters(encoded):
            unread.append(passage.where)
        found.append(Tokenised(passage, encoded, owners))
    if shared:
        warn(
            f"{shared[0]}, which is of two pieces ({len(shared)} tokens are so). It counts for the piece that it ends "
            "in, and a piece that is left without a token has no surprisal."
        )
    if unread:
        warn(f"{unread[0]}: the tokenizer has no token for some of the characters, so the model does not see them.")
    return found


@dataclass(frozen=True)
class Windows:
    """`size` counts the BOS. With `corrected`, the chance of a word's boundary goes to the word that it ends."""

    size: int
    stride: int
    corrected: bool

    def of(self, text: Tokenised) -> list[Scored]:
        """Between them they score each token but the first once, and for a correction what would follow the last."""
        ids, words = text.encoded.ids, text.encoded.words
        lead = int(text.owners[0] < 0)
        found, scored = [], 1
        for first in range(lead, len(ids), self.stride):
            last = min(first + self.size - lead, len(ids))
            shift, beyond = lead - first, self.corrected and last == len(ids)
            parts = (entries[:lead] + entries[first:last] for entries in (ids, words))
            found.append(Scored(next(parts), scored + shift, last + shift + beyond, next(parts)))
            if (scored := last) == len(ids):
                break
        return found

    def table(self, runner: Runner, texts: Sequence[Tokenised]) -> pd.DataFrame:
        """A row for each piece of each text."""
        windows = list(map(self.of, texts))
        sets = runner.tokenizer.boundaries if self.corrected else ()
        found = iter(runner.predictions([window for text_windows in windows for window in text_windows], sets))
        unscored = np.full((1, 2 + len(sets)), np.nan)
        spaced = sets[1] if sets else frozenset()
        rows = [
            self._summed(text, np.concatenate([unscored, *(next(found) for _ in text_windows)]), spaced)
            for text, text_windows in zip(texts, windows, strict=True)
        ]
        table = pd.DataFrame(np.concatenate(rows), columns=["surprisal", "n_tokens", "entropy"])
        return table.astype({"n_tokens": int})

    def _summed(
        self, text: Tokenised, values: Float[np.ndarray, "token value"], spaced: frozenset[int]
    ) -> Float[np.ndarray, "piece 3"]:
        """A token's values are its log-probability, its prediction's entropy, and the chance of each boundary set."""
        ids, owned = text.encoded.ids, np.flatnonzero(text.owners >= 0)
        pieces, starts, sizes = np.unique(text.owners[owned], return_index=True, return_counts=True)
        firsts = owned[starts]
        logp = np.add.reduceat(values[owned, 0], starts)
        if self.corrected:
            opens = np.array([ids[first] in spaced for first in firsts])
            with np.errstate(divide="ignore"):
                boundary, unspaced = np.log(values[:, 2]), np.log(values[:, 4])
            logp += np.where([*opens[1:], True], boundary[firsts + sizes], 0) - np.where(opens, boundary[firsts], 0)
            logp[0] -= 0 if opens[0] else unspaced[firsts[0]]
        rows = np.tile([np.nan, 0, np.nan], (len(text.passage.pieces), 1))
        rows[pieces] = np.column_stack([-logp / math.log(2), sizes, values[firsts, 1] / math.log(2)])
        rows[[not piece.text for piece in text.passage.pieces], 0] = 0
        return rows
