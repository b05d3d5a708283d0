"""Where the conditions of a design differ most, and whether noise would give as much somewhere.

A place is a region, or the whole text. Each has a grid of mean values, with a row a group and a column a condition.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from interp.stats.picking import Pick, largest_column

# A suite and a region. Either is "" where the design has none to tell apart.
Place = tuple[str, str]
Grids = Mapping[Place, pd.DataFrame]
# Four conditions a, b, c and d, whose interaction is (a - b) - (c - d).
Crossing = tuple[str, str, str, str]
# A difference under this is the rounding of the same computation.
NO_DIFFERENCE = 1e-3
# With more differences than this, their joint test would be slow, and Bonferroni's correction takes its place.
MOST_JOINTLY = 5_000


@dataclass(frozen=True)
class Contrast:
    """A difference of two conditions, the higher first, or the interaction of four.

    It is `paired` if it was taken within each group. `row` has its `estimate`, with `estimate_low` and `estimate_high`.
    """

    place: Place
    conditions: tuple[str, ...]
    row: pd.Series
    paired: bool
    pick: Pick


def differences(grids: Grids) -> pd.DataFrame:
    """List each two conditions in each place, with the size of their difference, the largest first."""
    found = pd.concat([_differences_in(place, grid) for place, grid in grids.items()], ignore_index=True)
    return found.dropna(subset="size").sort_values("size", ascending=False, kind="stable", ignore_index=True)


def _differences_in(place: Place, grid: pd.DataFrame) -> pd.DataFrame:
    present, values = grid.notna().to_numpy(float), grid.fillna(0).to_numpy()
    counts, shared = present.sum(0), present.T @ present
    first, second = np.triu_indices(len(counts), 1)
    # Conditions that belong to different items, such as short and long sentences, cannot be compared item by item.
    paired = shared[first, second] >= np.maximum(np.minimum(counts[first], counts[second]) / 2, 1)
    sums, means = values.T @ present, grid.mean().to_numpy()
    within = (sums[first, second] - sums[second, first]) / np.maximum(shared[first, second], 1)
    estimate = np.where(paired, within, means[first] - means[second])
    higher, lower = np.where(estimate >= 0, first, second), np.where(estimate >= 0, second, first)
    return pd.DataFrame(
        {
            "place": pd.Series([place] * len(first), dtype=object),
            "higher": grid.columns[higher],
            "lower": grid.columns[lower],
            "size": np.abs(estimate),
            "paired": paired,
            "n": np.where(paired, shared[first, second], np.minimum(counts[first], counts[second])),
        }
    )


def largest_contrasts(
    grids: Grids, candidates: pd.DataFrame, crossings: Mapping[Place, Crossing]
) -> tuple[Contrast, Contrast | None]:
    """Test the first of the `candidates`, which are rows of `differences`, and the largest interaction if there is one.

    Neither counts unless the largest of all differences and interactions does. So a design without any effect gets a
    claim one time in twenty, and not twice as often.
    """
    top = candidates.iloc[0]
    grid, conditions = grids[top["place"]], (top["higher"], top["lower"])
    higher, lower = grid[top["higher"]], grid[top["lower"]]
    row, alone = _within_groups(higher - lower) if top["paired"] else _between_groups(higher, lower)
    places = dict.fromkeys(candidates["place"])
    interactions = {place: _interaction(grids[place], crossings[place]) for place in places if place in crossings}
    interactions = {place: values for place, values in interactions.items() if len(values)}
    among = len(candidates) + len(interactions)
    if candidates["paired"].all() and len(candidates) <= MOST_JOINTLY:
        named = candidates[["place", "higher", "lower"]].itertuples(index=False)
        columns = pd.concat([grids[place][high] - grids[place][low] for place, high, low in named], axis=1)
        # An interaction adds up the noise of four conditions, so it is scaled to that of two.
        joint = pd.concat([columns, *(values / np.sqrt(2) for values in interactions.values())], axis=1)
        any_p = largest_column(joint.to_numpy(float)).p
        p = float(np.maximum(any_p, largest_column(columns.to_numpy(float)).p))
    else:
        any_p = p = float(np.minimum(alone * among, 1))
    difference = Contrast(top["place"], conditions, row, bool(top["paired"]), Pick(p, among))
    if not interactions:
        return difference, None
    place = max(interactions, key=lambda place: abs(interactions[place].mean()))
    p = float(np.maximum(any_p, largest_column(pd.concat(list(interactions.values()), axis=1).to_numpy(float)).p))
    return difference, Contrast(place, crossings[place], _within_groups(interactions[place])[0], True, Pick(p, among))


def _interaction(grid: pd.DataFrame, crossing: Crossing) -> pd.Series:
    a, b, c, d = (grid.reindex(columns=list(crossing))[name] for name in crossing)
    return ((a - b) - (c - d)).dropna()


def _within_groups(values: pd.Series) -> tuple[pd.Series, float]:
    """Give the mean with Student's interval, and its p."""
    return _tested(values.mean(), values.sem(), values.count() - 1)


def _between_groups(first: pd.Series, second: pd.Series) -> tuple[pd.Series, float]:
    """Give the difference of two means with Welch's interval, and its p."""
    variances, counts = np.array([first.sem(), second.sem()]) ** 2, np.array([first.count(), second.count()])
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum() if variances.sum() > 0 else 1
    return _tested(first.mean() - second.mean(), np.sqrt(variances.sum()), freedom)


def _tested(estimate: float, error: float, freedom: float) -> tuple[pd.Series, float]:
    margin = error * stats.t.ppf(0.975, freedom)
    row = pd.Series({"estimate": estimate, "estimate_low": estimate - margin, "estimate_high": estimate + margin})
    return row, float(2 * stats.t.sf(abs(estimate) / max(error, np.finfo(float).eps), freedom))


def crossing_of(conditions: Sequence[str], clues: Sequence[Sequence[Mapping[str, Sequence[str]]]]) -> Crossing | None:
    """Find out whether four conditions cross two factors, and how.

    In a crossed design, the two conditions that share no level have between them the same parts as the other two.
    So "short_active" and "long_passive" have the same letters as "short_passive" and "long_active".

    Args:
        conditions: their names, in the file's order.
        clues: kinds of evidence, the best first. Each has one or more cases, which give every condition's parts.
    """
    if len(conditions) != 4:
        return None
    a, b, c, d = conditions
    for cases in clues:
        fitting = [
            crossing
            for crossing in ((a, b, c, d), (a, b, d, c), (a, c, d, b))
            if sum(_is_balanced(crossing, parts) for parts in cases) > len(cases) / 2
        ]
        if len(fitting) == 1:
            return fitting[0]
    return None


def _is_balanced(crossing: Crossing, parts: Mapping[str, Sequence[str]]) -> bool:
    a, b, c, d = (Counter(parts[name]) for name in crossing)
    return a + d == b + c


def words_and_marks(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text.casefold())
