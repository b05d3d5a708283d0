"""Whether rows that were measured again have the numbers of the saved ones, but for rounding.

How much rounding can change a number depends on the model. So where two numbers differ, the rows are measured a few
more times with the model's arithmetic disturbed in its last digits, and the difference is set against what that does.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from interp.engine.runner import Runner
from interp.errors import InputError
from interp.results.files import ARRAYS, Tables
from interp.results.text import counted

# As a share of the largest value in a table. A smaller difference is surely rounding.
SURELY_ROUNDING = 5e-6
DISTURBED_RUNS = 3
# A difference may be this many times the largest that the disturbance made.
MARGIN, MARGIN_IN_HALF_PRECISION = 10, 4
# Tables and columns that rounding alone can change out of all proportion, and labels that may have been reworded.
UNCHECKED = (
    *("noise_floor", "answer_rank", "prediction", "next_tokens"),
    *("token", "word", "query_token", "key_token", "anchors"),
)


class _Matched(NamedTuple):
    """The numbers of the fresh rows that are also stored, the stored numbers, and how many rows are not stored."""

    fresh: np.ndarray
    stored: np.ndarray
    missing: int

    @property
    def distances(self) -> np.ndarray:
        """Two missing values are equal. One missing value is infinitely far from any number."""
        distances = np.nan_to_num(np.abs(self.fresh - self.stored), nan=np.inf, posinf=np.inf)
        return np.where(np.isnan(self.fresh) & np.isnan(self.stored), 0, distances)


def require_same(
    runner: Runner, measure: Callable[[], Tables], stored: Tables, folder: object, in_full: bool = False
) -> None:
    """Refuse the folder unless each row that `measure` gives is among those `stored`, with the same numbers.

    With `in_full`, it must also give all the stored rows.
    """
    # In half precision, rounding can turn a sampled text into another, so some rows may have no match.
    is_half_precision = runner.network.is_coarse

    @cache
    def disturbed(seed: int) -> Tables:
        with runner.jittered(seed):
            return measure()

    for name, table in measure().items():
        if name in (*UNCHECKED, ARRAYS) or (table.empty and not in_full):
            continue
        if name not in stored:
            raise InputError(
                f'{folder} is damaged: its table "{name}" is missing. Choose another folder, or delete it.'
            )
        if in_full and len(table) < len(stored[name]) and not is_half_precision:
            raise _different(folder, f"gives {len(table):,} rows where it holds {len(stored[name]):,}")
        if table.empty:
            continue
        rows = _match(table, stored[name])
        if rows.missing and not (is_half_precision and len(rows.fresh)):
            raise _different(folder, f"gives {counted(rows.missing, 'row')} that it does not hold")

        largest = rows.distances.max(initial=0)
        allowed = SURELY_ROUNDING * np.abs(np.nan_to_num(rows.stored)).max(initial=0)
        if largest > allowed:
            moved = np.concatenate([_match(table, disturbed(seed)[name]).distances for seed in range(DISTURBED_RUNS)])
            margin = MARGIN_IN_HALF_PRECISION if is_half_precision else MARGIN
            allowed += margin * moved[np.isfinite(moved)].max(initial=0)
        if largest > allowed:
            worst = rows.distances.argmax()
            raise _different(folder, f"gives {rows.fresh[worst]:.6g} where it holds {rows.stored[worst]:.6g}")


def _different(folder: object, finding: str) -> InputError:
    return InputError(
        f"{folder} holds a different job: measuring its items again {finding}. A function of yours or what it reads, "
        "a hook, the weights or the release of interp has changed. Choose another folder, or delete it."
    )


def _match(fresh: pd.DataFrame, stored: pd.DataFrame) -> _Matched:
    columns = [name for name in fresh if name in stored and name not in UNCHECKED]
    match = _match_by_labels if "id" in fresh else _match_by_order
    return match(fresh[columns], stored)


def _match_by_labels(fresh: pd.DataFrame, stored: pd.DataFrame) -> _Matched:
    """Two rows match if they agree in every column that is not a measured number."""
    values = [name for name in fresh if pd.api.types.is_float_dtype(fresh[name]) and name != "scale"]
    labels = [name for name in fresh if name not in values]
    stored = stored[stored["id"].isin(fresh["id"].unique())]

    def keys_of(table: pd.DataFrame) -> pd.DataFrame:
        keys = table[labels].astype(str).fillna("")
        # Rows with the same labels, as a user's probe may give, match in their order.
        return keys.assign(repeat_=keys.groupby(labels).cumcount(), row_=range(len(table)))

    matches = keys_of(fresh).merge(keys_of(stored), on=[*labels, "repeat_"], suffixes=("fresh", "stored"))
    return _Matched(
        _numbers(fresh[values].take(matches["row_fresh"])),
        _numbers(stored[values].take(matches["row_stored"])),
        missing=len(fresh) - len(matches),
    )


def _match_by_order(fresh: pd.DataFrame, stored: pd.DataFrame) -> _Matched:
    count = min(len(fresh), len(stored))
    values = [name for name in fresh if name == "vector" or pd.api.types.is_numeric_dtype(fresh[name])]
    labels = [name for name in fresh if name not in values]
    fresh_labels, stored_labels = (table[labels][:count].astype(str).fillna("").to_numpy() for table in (fresh, stored))
    matching = int((fresh_labels == stored_labels).all(axis=1).sum())
    return _Matched(_numbers(fresh[values][:count]), _numbers(stored[values][:count]), missing=len(fresh) - matching)


def _numbers(table: pd.DataFrame) -> np.ndarray:
    """Flatten the table's numbers. The column "vector" holds the bytes of float32 vectors."""
    if "vector" in table:
        return np.frombuffer(b"".join(table["vector"]), "<f4").astype(float)
    return table.to_numpy(float, na_value=np.nan).ravel()
