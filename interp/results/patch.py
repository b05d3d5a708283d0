"""The effect of patching several sites together, and what all patching results share."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import means
from interp.errors import warn
from interp.results import theme
from interp.results.base import By, Result
from interp.results.shift import WithShift
from interp.results.text import interval, number

UNITS = {"prob": "probability", "prob_diff": "probability", "kl": "nats of KL", "logp": "nats", None: "nats"}
NO_GAP = "The mean gap between clean and corrupt may be zero, so effects are shown without recovery."


def effect_unit(arguments: Mapping[str, Any]) -> str:
    return UNITS.get(arguments["metric"], "metric units") if "metric" in arguments else "logits"


def effect_sign(arguments: Mapping[str, Any]) -> int:
    """Moving towards the clean run lowers a divergence from it, and raises the other metrics."""
    return -1 if arguments.get("metric") == "kl" else 1


def gap_is_clear(summary: pd.DataFrame) -> pd.Series:
    """Whether the mean `gap` is far enough from zero to divide by."""
    return ~((summary["gap_low"] <= 0) & (summary["gap_high"] >= 0)) & (summary["gap"].abs() > 1e-6)


class EffectResult(Result):
    _measure = "effect"
    _averaged = ("effect", "noise_floor")

    @property
    def _unit(self) -> str:
        return effect_unit(self._arguments)

    def _effects(self, table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        """Mean effects, and recovery as a ratio of means wherever the sides clearly differ."""
        table = table.assign(gap=table["metric_clean"] - table["metric_corrupt"])
        summary = means(table, keys, ["effect", "gap"])
        clear = gap_is_clear(summary)
        if clear.any():
            summary["recovery"] = (summary["effect"] / summary["gap"]).where(clear)
        if "noise_floor" in table:
            summary["noise_floor"] = means(table, keys, ["noise_floor"])["noise_floor"]
        return summary.drop(columns=["gap", "gap_low", "gap_high"])

    def summary(self, by: By = None) -> pd.DataFrame:
        summary = super().summary(by)
        if "recovery" not in summary:
            warn(NO_GAP)
        return summary

    def _size(self, row: pd.Series) -> str:
        size = f"{interval(row, 'effect')} {'in ' * (self._unit == 'probability')}{self._unit}"
        if pd.notna(row.get("recovery")):
            size += f", {row['recovery']:.0%} of the gap between clean and corrupt"
        size += "." if "recovery" in row else f". {NO_GAP}"
        return size + (f" Rounding alone gives {number(row['noise_floor'])}." if "noise_floor" in row else "")


class PatchResult(EffectResult, WithShift):
    @property
    def next_tokens(self) -> pd.DataFrame:
        """The likeliest next tokens in the clean, the corrupt and the patched run."""
        return self._extra("next_tokens", "Patch again with next_tokens=5.")

    def _summary(self, by: list[str]) -> pd.DataFrame:
        return self._effects(self.table, by)

    def _finding(self) -> str:
        sites = self._arguments["sites"]
        named = ", ".join(sites) if len(sites) <= 6 else f"{len(sites)} sites"
        verb = "Steering" if self.meta["probe"] == "steer" else "Patching"
        return f"{verb} {named} has a mean effect of {self._size(self._cells.iloc[0])}"

    def _figure(self) -> go.Figure:
        figure = self._panels(
            "The metric in each run, and the effect", ["metric", "effect"], across=True, column_widths=[3, 1]
        )
        for index, run in enumerate(("clean", "corrupt", "patched")):
            theme.add_box(figure, self.table[f"metric_{run}"], self.table["id"], run, index)
        theme.add_box(figure, self.table["effect"], self.table["id"], "effect", 3, col=2)
        return figure.update_yaxes(title=self._unit).update_xaxes(title="run", col=1)
