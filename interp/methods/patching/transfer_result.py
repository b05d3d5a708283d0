"""Whether sites found on one set of pairs work on another."""

import json
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy import stats

from interp.errors import InputError
from interp.methods.patching.localize_result import HeldOutResult
from interp.plots import theme
from interp.results.edit_words import effect_unit
from interp.results.text import number
from interp.stats.statistics import bonferroni, wilcoxon_p

CELL = ["site", "k", "direction"]


class TransferResult(HeldOutResult):
    question = "Do sites found on one set of items work on another?"
    _natural = ("found_on", "tried_on", *CELL)

    def contrast(self) -> pd.DataFrame:
        """The effect for one set minus that for another, two-sided, corrected within each comparison.

        Two sources on one target share their items, and get a paired Wilcoxon test. One source on two
        targets gets Welch's t test.
        """
        self.require_rows()
        groups = self._by_group(list(self._natural))
        rows = []
        for fixed, varied in (("tried_on", "found_on"), ("found_on", "tried_on")):
            for key, cell in groups.groupby([fixed, *CELL], sort=False):
                effects = {name: own.set_index("group")["effect"] for name, own in cell.groupby(varied, sort=False)}
                for first, second in combinations(effects, 2):
                    test = self._paired if varied == "found_on" else _welch
                    place = dict(zip([fixed, *CELL], key, strict=True)) | {varied: f"{first} − {second}"}
                    rows.append(place | test(effects[first], effects[second]))
        if not rows:
            raise InputError("A contrast needs two sources or two targets.")
        columns = [*self._natural, "difference", "difference_low", "difference_high", "test", "p"]
        table = pd.DataFrame(rows)[columns]
        return table.assign(p_corrected=table.groupby(["found_on", "tried_on"])["p"].transform(bonferroni))

    def records(self) -> list[dict[str, Any]]:
        if "targets" not in self.tables:
            return super().records()
        targets = self.tables["targets"]
        return list(map(json.loads, targets["record"][targets["tried_on"] == self._leading_row["tried_on"]]))

    def _paired(self, first: pd.Series, second: pd.Series) -> dict[str, object]:
        differences = (first - second).dropna()
        low, high = self._interval(differences.to_numpy(), None, seed=0)
        ends = {"difference_low": low, "difference_high": high}
        return {"difference": differences.mean(), **ends, "test": "Wilcoxon", "p": wilcoxon_p(differences)}

    def _draw(self) -> go.Figure:
        cells = list(
            self.default_summary[self.default_summary["k"] == self._leading_row["k"]].groupby(CELL, sort=False)
        )
        names = [f"{site}, top {k}, {direction}" for (site, k, direction), _ in cells]
        figure = self._new_figure("Sites found on one set, tried on another", names, across=3, shared_yaxes=True)
        for index, (_, rows) in enumerate(cells):
            grid, place = (
                rows.pivot(index="found_on", columns="tried_on", values="effect"),
                theme.place_of(figure, index),
            )
            shown = grid.rename(index=theme.literal, columns=theme.literal)
            theme.add_heatmap(figure, shown, "tried on", "found on", f"effect ({effect_unit(self.arguments)})", **place)
            figure.update_yaxes(title=None if place["col"] > 1 else "found on", **place)
            if self._leading_row.name in rows.index:
                x, y = (
                    grid.columns.get_loc(self._leading_row["tried_on"]),
                    grid.index.get_loc(self._leading_row["found_on"]),
                )
                theme.mark_cell(figure, x, y, **place)
        return theme.write_values(figure, number)


def _welch(first: pd.Series, second: pd.Series) -> dict[str, object]:
    low = high = p = np.nan
    if min(len(first), len(second)) > 1 and first.var() + second.var() > 0:
        test = stats.ttest_ind(first, second, equal_var=False)
        (low, high), p = test.confidence_interval(), test.pvalue
    return {
        "difference": first.mean() - second.mean(),
        "difference_low": low,
        "difference_high": high,
        "test": "Welch",
        "p": p,
    }
