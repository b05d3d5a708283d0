"""The rows of a user's own probe. They open without its code."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.plots import theme
from interp.results import arrays, description, files
from interp.results.base import Result, merged_keys
from interp.results.text import counted, doubt, one_line, picked_doubt
from interp.stats.picking import Pick, highest_against_average, largest_mean
from interp.stats.statistics import means

MOST_SERIES, MOST_POINTS = 8, 40


class OwnResult(Result):
    def __init__(self, tables: files.Tables, meta: dict[str, Any], vectors: arrays.Arrays | None = None) -> None:
        super().__init__(tables, meta, vectors)
        self._averaged = tuple(self._arguments["values"])
        self._measure = self._averaged[0]
        self._name = description.function_name(self._arguments["function"])
        self._question = f"What does the function {self._name} give?"

    @property
    def _keys(self) -> list[str]:
        return self._arguments["by"]

    @property
    def _shares(self) -> list[str]:
        return [name for name in self._averaged if self.table[name].isin([0, 1]).all()]

    def _summary(self, by: list[str]) -> pd.DataFrame:
        return means(self.table, merged_keys(by, self._keys), self._averaged, self._shares)

    def _leading(self) -> Hashable:
        return self._cells[self._measure].abs().idxmax()

    @cached_property
    def _pick(self) -> Pick:
        if self._measure in self._shares:
            return highest_against_average(self.table, self._keys, self._measure)
        return largest_mean(self.table, self._keys, self._measure)

    def _procedure(self) -> str:
        by = f", by {description.and_list(self._keys)}" if self._keys else ""
        return (
            f"The function {self._name} was called on {counted(self._arguments['chunk_size'], 'item')} at a time, and "
            f"gave {description.and_list(self._averaged)}{by}. It decided what the model read."
        )

    def _test(self) -> str:
        shares = f"{super()._test()} A value that is always 0 or 1 has a Clopper-Pearson interval."
        return f"{shares} The finding allows for picking the largest row." if self._keys else shares

    def _finding(self, row: pd.Series) -> str:
        is_share, cells = self._measure in self._shares, self._cells[self._measure]
        subject, stated = f"The mean of {self._measure}", self._stated(row, self._measure)
        if len(cells) == 1 or cells.nunique() == 1:
            everywhere = f" in each of the summary's {counted(len(cells), 'row')}" if len(cells) > 1 else ""
            # A share has no baseline to be told from.
            is_doubted = not is_share or pd.isna(row[f"{self._measure}_low"])
            return f"{subject}{everywhere} is {stated}.{doubt(row, self._measure) if is_doubted else ''}"
        place = one_line(", ".join(f"{key} {row[key]}" for key in self._keys))
        if (ties := (cells.abs() == abs(row[self._measure])).sum() - 1) > 0:
            place += f", level with {counted(ties, 'other')}"
        extreme = "highest" if is_share else "farthest from zero"
        return f"{subject} is {extreme} at {place}: {stated}.{picked_doubt(row, self._measure, self._pick, 'row')}"

    def _figure(self) -> go.Figure:
        """A panel for each value, along the last of the columns `by`, with a series for each of the others."""
        figure = self._panels(self._name, [""] * len(self._averaged))
        *outer, along = self._keys or [""]
        series = list(self._cells.groupby(outer, sort=False, dropna=False)) if outer else [((), self._cells)]
        is_line = bool(along) and pd.api.types.is_numeric_dtype(self._cells[along]) and len(series) <= MOST_SERIES
        for row, value in enumerate(self._averaged, 1):
            lead = self._lead if row == 1 else None
            if not along:
                theme.add_box(figure, self.table[value], self.table["id"], "rows", 0, row)
                theme.add_mean(figure, self._lead, value, "rows", row)
            elif is_line:
                for index, (key, rows) in enumerate(series):
                    name = ", ".join(f"{column} {label}" for column, label in zip(outer, key, strict=True))
                    theme.add_line(figure, rows.sort_values(along), along, value, name, index, row, lead=lead)
            else:
                top = self._cells.loc[self._cells[self._measure].abs().nlargest(MOST_POINTS).index.sort_values()]
                labels = [", ".join(map(str, key)) for key in top[self._keys].itertuples(index=False)]
                theme.add_points(figure, top, labels, value, "", 0, row, lead=lead)
            figure.update_yaxes(title=theme.literal(value), row=row)
        cut = f" (the {MOST_POINTS} largest)" * (not is_line and len(self._cells) > MOST_POINTS)
        return figure.update_xaxes(title=theme.literal(along if is_line else ", ".join(self._keys) + cut))
