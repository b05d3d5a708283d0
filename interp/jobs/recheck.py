"""Before a folder's rows are trusted, a few of them are measured again.

Digests of functions, hooks, templates and weights will always miss something. The numbers themselves cannot.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp.engine.runner import Runner
from interp.errors import InputError
from interp.results.files import ARRAYS, Tables

FEW_ITEMS = 3
# Of the largest value in a table. A difference under this is rounding, with no need to measure how much that is.
SURELY_ROUNDING = 5e-6
JITTERS = 3
# What rounding alone can change out of all proportion, and labels, which may be written better by now.
UNCHECKED = ("noise_floor", "answer_rank", "prediction", "next_tokens", "token", "word", "query_token", "key_token")


def a_few(items: Sequence[Any], records: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """Some items from end to end, and the first of each kind of text that rendering may treat in its own way."""
    chosen = np.linspace(0, len(items) - 1, FEW_ITEMS).astype(int).tolist()
    kinds: dict[tuple[bool, ...], int] = {}
    for index, item in enumerate(items):
        record = records[item.id]
        texts = [str(record.get(name, "")) for name in ("clean", "corrupt", "answer", "foil", "context")]
        kind = (
            any(text[-1:] == " " for text in texts),
            any(text != text.rstrip() and text[-1] != " " for text in texts),
            all(text.isascii() for text in texts),
            texts[0].startswith("<"),
            bool(record.get("system_message")),
        )
        kinds.setdefault(kind, index)
    return [items[index] for index in sorted({*chosen, *kinds.values()})]


def require_same(runner: Runner, measure: Callable[[], Tables], stored: Tables, folder: object) -> None:
    """Each row that `measure` gives must be among those `stored`, with the same numbers but for rounding."""
    fresh = measure()
    in_half = runner.network.is_coarse
    jittered: list[Tables] = []
    for name, table in fresh.items():
        if name in (*UNCHECKED, ARRAYS) or table.empty:
            continue
        if name not in stored:
            raise InputError(
                f'{folder} is damaged: its table "{name}" is missing. Choose another folder, or delete it.'
            )
        new, old, missing = _side_by_side(table, stored[name])
        # In half precision, rounding can turn a drawn text into another.
        if missing and not (in_half and len(new)):
            raise _different(folder, f"gives {missing} rows that it does not hold")
        allowed = SURELY_ROUNDING * np.abs(np.nan_to_num(old)).max(initial=0)
        if _distances(new, old).max(initial=0) > allowed:
            for seed in range(len(jittered), JITTERS):
                with runner.jittered(seed):
                    jittered.append(measure())
            moved = max(
                np.nan_to_num(_distances(*_side_by_side(table, other[name])[:2]), posinf=0).max(initial=0)
                for other in jittered
            )
            allowed += moved * (4 if in_half else 10)
        if (distances := _distances(new, old)).max(initial=0) > allowed:
            worst = np.unravel_index(distances.argmax(), distances.shape)
            raise _different(folder, f"gives {new[worst]:.6g} where it holds {old[worst]:.6g}")


def _different(folder: object, finding: str) -> InputError:
    return InputError(
        f"{folder} holds a different job: measuring some of its rows again {finding}. The metric, a hook, the "
        "weights or the way that the texts are read has changed. Choose another folder, or delete it."
    )


def _distances(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(new) & np.isnan(old), 0, np.nan_to_num(np.abs(new - old), nan=np.inf, posinf=np.inf))


def _side_by_side(fresh: pd.DataFrame, stored: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, int]:
    """The numbers of the fresh rows that are stored, those stored for them, and how many rows are not.

    Rows with an id are matched by all that is not a number in them, and others by their order.
    """
    # The input's own columns follow `group`.
    own = fresh.loc[:, :"group"] if "group" in fresh else fresh
    names = [name for name in own if name in stored and name not in UNCHECKED]
    if "id" not in fresh:
        count = min(len(fresh), len(stored))
        return _numbers(fresh[names][:count]), _numbers(stored[names][:count]), len(fresh) - count
    values = [name for name in names if pd.api.types.is_float_dtype(fresh[name])]
    if "scale" in values:
        values.remove("scale")
    keys = [name for name in names if name not in values]
    stored = stored[stored["id"].isin(fresh["id"].unique())]
    left, right = (table[keys].astype(str).fillna("").assign(row_=range(len(table))) for table in (fresh, stored))
    # Rows that are alike in all of that, as a user's probe may give, go by their order.
    left["nth_"], right["nth_"] = (table.groupby(keys).cumcount() for table in (left, right))
    rows = left.merge(right, on=[*keys, "nth_"])
    return (
        _numbers(fresh[values].take(rows["row__x"])),
        _numbers(stored[values].take(rows["row__y"])),
        len(fresh) - len(rows),
    )


def _numbers(table: pd.DataFrame) -> np.ndarray:
    if "vector" in table:
        return np.frombuffer(b"".join(table["vector"]), "<f4").astype(float)
    return table.to_numpy(float).ravel()
