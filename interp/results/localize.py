"""Whether sites chosen on some items work on others, and better than random ones."""

import pandas as pd
import plotly.graph_objects as go

from interp.results import theme
from interp.results.base import Result, merged_keys
from interp.results.patch import effect_sign, effect_unit
from interp.results.statistics import bonferroni, bootstrap_interval, sign_flip_p
from interp.results.text import interval, number

VALUES = ["effect", "random_effect"]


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

    def _summary(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, list(self._natural), always=self._natural)
        seed, sign = self._arguments["seed"], effect_sign(self._arguments)
        rows = []
        for key, groups in self._by_group(keys).groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, key, strict=True)) | {"n": len(groups)}
            groups = groups.assign(over_random=groups["effect"] - groups["random_effect"])
            # Weighted so that every fold counts alike, as each tests a choice of its own.
            weights = len(groups) / groups["fold"].nunique() / groups.groupby("fold")["fold"].transform("size")
            for value in (*VALUES, "over_random"):
                mean = (groups[value] * weights).mean()
                spread = (groups[value] - mean) * weights + mean
                row[value], (row[f"{value}_low"], row[f"{value}_high"]) = (
                    mean,
                    bootstrap_interval(spread.to_numpy(), seed),
                )
            differences = sign * groups["over_random"]
            row["p"] = sign_flip_p(differences.to_numpy(), seed)
            folds = pd.Series([sign_flip_p(own.to_numpy(), seed) for _, own in differences.groupby(groups["fold"])])
            row["p_by_fold"] = bonferroni(folds).min()
            rows.append(row)
        summary = pd.DataFrame(rows)
        summary.insert(len(summary.columns) - 1, "p_corrected", bonferroni(summary["p"]))
        return summary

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
