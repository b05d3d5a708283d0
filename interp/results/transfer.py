"""Whether sites found on one set of pairs work on another."""

import json
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy import stats

from interp.analysis.statistics import bonferroni, wilcoxon_p
from interp.errors import InputError
from interp.results import theme
from interp.results.localize import HeldOutResult
from interp.results.patch import effect_unit

CELL = ["site", "k", "direction"]


class TransferResult(HeldOutResult):
    _natural = ("found_on", "tried_on", *CELL)

    def contrast(self) -> pd.DataFrame:
        """The effect for one set minus that for another, two-sided, corrected within each comparison.

        Two sources on one target share their items, and get a paired Wilcoxon test. One source on two
        targets gets Welch's t test.
        """
        self._require_rows()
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

    def _records(self) -> list[dict[str, Any]]:
        if "targets" not in self._tables:
            return super()._records()
        targets = self._tables["targets"]
        return list(map(json.loads, targets["record"][targets["tried_on"] == self._best()["tried_on"]]))

    def _paired(self, first: pd.Series, second: pd.Series) -> dict[str, object]:
        differences = (first - second).dropna()
        low, high = self._interval(differences.to_numpy(), None, seed=0)
        ends = {"difference_low": low, "difference_high": high}
        return {"difference": differences.mean(), **ends, "test": "Wilcoxon", "p": wilcoxon_p(differences)}

    def _figure(self) -> go.Figure:
        summary = self.summary()
        shown = summary[summary["k"] == summary["k"].max()]
        cells = list(shown.groupby(CELL, sort=False))
        names = [f"{site}, top {k}, {direction}" for (site, k, direction), _ in cells]
        figure = self._panels("Sites found on one set, tried on another", names, across=True, shared_yaxes=True)
        for col, (_, rows) in enumerate(cells, 1):
            grid = rows.pivot(index="found_on", columns="tried_on", values="effect")
            grid = grid.rename(index=theme.literal, columns=theme.literal)
            theme.add_heatmap(figure, grid, "tried on", "found on", f"effect ({effect_unit(self._arguments)})", col=col)
            figure.update_yaxes(title=None if col > 1 else "found on", col=col)
        return figure.update_traces(texttemplate="%{z:.3f}")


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
