"""How easily noise gives a mean as large as one that was picked as the largest of many.

The largest of 144 means of pure noise looks convincing beside its own interval. So it is compared with the largest
of the same 144 in copies of the data that are made to have no effect. The copies keep each cell's spread, and the
correlations between cells, so a hundred cells that move together count as one. A *cell* is one of the means, and a
copy is a *hit* if any of its means is as large as the picked one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Float

from interp.seeds import stream

LEVEL = 0.05
DRAWS, DRAWS_AT_ONCE = 2_000, 100
# Once so many draws have reached the picked mean, the p is far above the level, and more draws would not change that.
ENOUGH_HITS = 200
# A draw that falls short by less than this share is a tie that was rounded.
TIE = 1e-5
# The `inflation` of a held-out mean, where each fold is tested with what was trained on the others. Two groups that
# happen to agree then flatter each other, so their agreement counts twice. That at most doubles the variance, and
# this value keeps false claims near the level in the simulations of tests/results/test_noise.py.
TRAINED_ON_OTHER_FOLDS = 1.8

CellValues = Float[np.ndarray, "group cell"]


@dataclass(frozen=True)
class Pick:
    """A value that was picked from `among` candidates. Its `p` allows for that, and is NaN without a test."""

    p: float
    among: int


def largest_mean(
    rows: pd.DataFrame,
    keys: Sequence[str],
    value: str,
    *,
    sign: int = 0,
    among: pd.DataFrame | None = None,
    inflation: float = 1,
) -> Pick:
    """Test the largest of the cells' means against zero.

    Args:
        rows: A long table with the column `group`. Rows are averaged within a group, and then over the groups.
        keys: The columns that tell the cells apart. A cell need not have every group.
        value: The column that is averaged.
        sign: 0 if the mean was picked by its size, 1 if as the highest, and -1 if as the lowest.
        among: The rows of a summary that could have been picked, where that is not all of them.
        inflation: How many times the variance of a mean exceeds what independent groups would give.
    """
    keys = list(keys)
    if among is not None and keys:
        rows = rows.merge(among[keys].drop_duplicates(), on=keys)
    return largest_column(_by_group_and_cell(rows, keys, value), sign, inflation)


def highest_against_average(rows: pd.DataFrame, keys: Sequence[str], value: str) -> Pick:
    """Test whether the highest of the cells' means is above the average cell.

    It is for values such as accuracies or surprisals, which are all above zero even where no cell stands out.
    """
    values = _by_group_and_cell(rows, keys, value)
    if not np.isnan(values).any():
        return largest_column(values - values.mean(1, keepdims=True), sign=1)
    return largest_column(values - np.nanmean(values), sign=1)


def _by_group_and_cell(rows: pd.DataFrame, keys: Sequence[str], value: str) -> CellValues:
    """Give each group's mean in each cell, and NaN where it has none."""
    rows = rows[rows[value].notna()]
    if rows.empty:
        return np.empty((0, 0))
    cells = rows.groupby(list(keys) or np.zeros(len(rows)), dropna=False, sort=False).ngroup().to_numpy()
    groups = pd.factorize(rows["group"], sort=True)[0]
    shape = (groups.max() + 1, cells.max() + 1)
    slots = np.ravel_multi_index((groups, cells), shape)
    sums = np.bincount(slots, rows[value].to_numpy(float), shape[0] * shape[1])
    counts = np.bincount(slots, minlength=len(sums))
    return (sums / np.where(counts, counts, np.nan)).reshape(shape)


def largest_column(values: CellValues, sign: int = 0, inflation: float = 1) -> Pick:
    """Do the same as `largest_mean`, for an array with a row for each group and a column for each cell.

    For one cell this is Student's t test. For several, the mean has to pass two tests. Random rotations of the groups
    are exact for normal values, even with three groups. Random signs are exact for any symmetric values, such as
    wins and losses, which rotations would flatter.
    """
    values = values[:, ~np.isnan(values).all(0)] * (sign or 1)
    among = values.shape[1]
    if not among:
        return Pick(np.nan, 0)
    present = ~np.isnan(values)
    values, counts = np.where(present, values, 0), present.sum(0)
    means = values.sum(0) / counts
    if inflation != 1:
        # Shrinking the means, and not the spread around them, gives them the variance that the spread implies.
        shrunk = means / np.sqrt(inflation)
        values, means = np.where(present, values - means + shrunk, 0), shrunk
    sizes = means if sign else np.abs(means)
    # Of equal means, the one with the most groups is taken.
    picked = np.lexsort([counts, sizes])[-1]
    if counts[picked] < 2:
        return Pick(np.nan, among)
    if sizes[picked] <= 0:
        return Pick(1.0, among)

    # From here on the picked mean is 1. No copy takes a cell's mean beyond its root mean square, which is its reach.
    # So only the cells that reach 1, the rivals, can make a hit.
    values = values / sizes[picked]
    reach = np.sqrt(np.square(values).sum(0) / counts)
    rivals = (reach >= 1 - TIE) & (counts > 1)
    # A cell's own p is the share of rotations that make the size of its mean 1 or more.
    p_alone = np.zeros(among)
    p_alone[rivals] = scipy.stats.beta.sf(np.minimum(1 / reach[rivals] ** 2, 1), 1 / 2, (counts[rivals] - 1) / 2)
    p_alone /= 2 if sign else 1
    if among == 1:
        return Pick(float(p_alone[picked]), among)

    draws = _Draws(values[:, rivals], present[:, rivals], two_sided=not sign)
    # The true p lies between that of the picked cell alone and the sum of all cells' (Bonferroni's bound).
    rotated = np.clip(_share_of_hits(draws.rotated), p_alone[picked], p_alone.sum())
    flipped = _share_of_hits(lambda: draws.flipped(present[:, picked]))
    return Pick(float(min(max(rotated, flipped), 1)), among)


def _share_of_hits(draw: Callable[[], Bool[np.ndarray, " draw"]]) -> float:
    hits = tries = 0
    while tries < DRAWS and hits < ENOUGH_HITS:
        hits += int(draw().sum())
        tries += DRAWS_AT_ONCE
    return hits / tries


class _Draws:
    """Draws copies of the data with no effect, and says of each whether it is a hit."""

    def __init__(self, values: CellValues, present: Bool[np.ndarray, "group cell"], two_sided: bool) -> None:
        self.values, self.counts = values.astype(np.float32), present.sum(0).astype(np.float32)
        # Where every cell has every group, one column stands for all.
        self.present = (present[:, :1] if present.all() else present).astype(np.float32)
        self.two_sided, self.random = two_sided, stream(0, "picking")

    def rotated(self) -> Bool[np.ndarray, " draw"]:
        """A mean weighs every group by 1. A rotation gives the groups random weights of the same total length."""
        weights = self.random.standard_normal((DRAWS_AT_ONCE, len(self.values)), dtype=np.float32)
        lengths = np.sqrt(np.square(weights) @ self.present)
        return self._hits(weights @ (self.values / np.sqrt(self.counts)) / lengths)

    def flipped(self, in_picked: Bool[np.ndarray, " group"]) -> Bool[np.ndarray, " draw"]:
        """Signs that only repeat the picked cell are no hit, or five groups could never show an effect."""
        signs = self.random.choice(np.array([-1, 1], np.float32), (DRAWS_AT_ONCE, len(self.values)))
        repeats = np.abs(signs[:, in_picked].sum(1)) == in_picked.sum()
        return self._hits(signs @ (self.values / self.counts)) & ~repeats

    def _hits(self, means: Float[np.ndarray, "draw cell"]) -> Bool[np.ndarray, " draw"]:
        return (np.abs(means) if self.two_sided else means).max(1) >= 1 - TIE
