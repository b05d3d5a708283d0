"""Whether sites chosen on some items work on others, and better than random ones."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis import intervals
from interp.analysis.statistics import bonferroni, sign_flip_p, with_counts
from interp.results import theme
from interp.results.base import Result, merged_keys
from interp.results.patch import effect_sign, effect_unit
from interp.results.text import interval, number

VALUES = ["effect", "random_effect"]


def _fold_weights(folds: pd.Series) -> np.ndarray:
    """Every fold counts alike, as each tests a choice of its own."""
    return len(folds) / max(folds.nunique(), 1) / folds.map(folds.value_counts()).to_numpy(float)


def _tests(differences: pd.Series, folds: pd.Series, seed: int) -> dict[str, float]:
    """Neither calls it an effect where the mean that is shown is none, nor `p_by_fold` where any fold has none."""
    weighted = differences * _fold_weights(folds)
    pooled = differences if weighted.mean() > 0 or differences.mean() <= 0 else weighted
    by_fold = pd.Series([sign_flip_p(own.to_numpy(), seed) for _, own in differences.groupby(folds)], dtype=float)
    agree = (differences.groupby(folds).mean() > 0).all()
    return {
        "p": sign_flip_p(pooled.to_numpy(), seed),
        "p_by_fold": bonferroni(by_fold).min() if agree else bonferroni(by_fold).max(),
    }


class HeldOutResult(Result):
    _measure = "effect"
    _averaged = ("effect", "random_effect")
    _natural: tuple[str, ...] = ("site", "k", "direction")

    def _by_group(self, keys: list[str]) -> pd.DataFrame:
        """Responses are averaged within an item, and then items within a group."""
        table = self.table.assign(item=self.table.get("item", self.table["id"]))
        outer = list(dict.fromkeys([*keys, "fold", "group"]))
        items = table.groupby(list(dict.fromkeys([*outer, "item"])), sort=False, dropna=False)[VALUES].mean()
        return items.groupby(outer, sort=False, dropna=False).mean().reset_index()

    def _interval(self, values: np.ndarray, weights: np.ndarray | None, seed: int) -> tuple[float, float]:
        if self._arguments.get("interval") == "bootstrap":
            return intervals.by_bootstrap(values, weights, seed)
        return intervals.of_mean(values, weights)

    def _summary(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, list(self._natural), always=self._natural)
        seed, sign = self._arguments["seed"], effect_sign(self._arguments)
        rows, counts = [], []
        for key, groups in self._by_group(keys).groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, key, strict=True)) | {"n": len(groups)}
            groups = groups.assign(over_random=groups["effect"] - groups["random_effect"])
            counts.append(groups[[*VALUES, "over_random"]].count())
            for value in (*VALUES, "over_random"):
                own = groups.dropna(subset=value)
                weights = _fold_weights(own["fold"])
                row[value] = (own[value] * weights).mean()
                row[f"{value}_low"], row[f"{value}_high"] = self._interval(own[value].to_numpy(), weights, seed)
            tested = groups.dropna(subset="over_random")
            rows.append(row | _tests(sign * tested["over_random"], tested["fold"], seed))
        summary = pd.DataFrame(rows)
        summary.insert(len(summary.columns) - 1, "p_corrected", bonferroni(summary["p"]))
        return with_counts(summary, pd.DataFrame(counts))

    def _best(self) -> pd.Series:
        summary = self.summary()
        strength = summary["over_random"] if summary["over_random"].notna().any() else summary["effect"]
        return summary.loc[(strength * effect_sign(self._arguments)).idxmax()]

    def _headline_rows(self) -> pd.DataFrame:
        best = self._best()[list(self._natural)]
        return self.table[(self.table[best.index] == best).all(axis=1)]

    def _finding(self) -> str:
        summary, best = self.summary(), self._best()
        route = f", found on {best['found_on']} and tried on {best['tried_on']}," if "found_on" in best else ""
        among = f" (the strongest of {len(summary)} settings)" if len(summary) > 1 else ""
        finding = (
            f"On held-out items{among}, the top {best['k']} of {best['site']}{route} have a {best['direction']} effect "
            f"of {interval(best, 'effect')} {effect_unit(self._arguments)}"
        )
        if pd.isna(best["p"]):
            return finding + "."
        return (
            f"{finding}, against {number(best['random_effect'])} for random sites. The chosen sites beat random ones "
            f"in {(summary['p_corrected'] < 0.05).sum()} of {summary['p'].count()} tests (corrected p < 0.05)."
        )


class LocalizeResult(HeldOutResult):
    @property
    def ranking(self) -> pd.DataFrame:
        """For each `fold`, every site's `score` and `rank` on the items of the other folds."""
        return self._extra("ranking", "")

    def _figure(self) -> go.Figure:
        cells = list(self.summary().groupby(["site", "direction"], sort=False))
        names = [f"{site}, {direction}" for (site, direction), _ in cells]
        figure = self._panels("Held-out effect of the top k sites", names, across=True, shared_yaxes=True)
        for col, (_, rows) in enumerate(cells, 1):
            theme.add_points(figure, rows, rows["k"], "effect", "chosen", 0, col=col)
            theme.add_points(figure, rows, rows["k"], "random_effect", "random", 7, col=col)
        return figure.update_xaxes(title="k").update_yaxes(title=f"effect ({effect_unit(self._arguments)})", col=1)
