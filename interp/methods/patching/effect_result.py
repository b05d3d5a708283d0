"""What all results of patching share: effects beside the gap, and the sentences that state one."""

from collections.abc import Callable
from functools import cached_property

import pandas as pd

from interp.errors import warn
from interp.methods.patching.with_features import WithFeatures
from interp.results import description, edit_words
from interp.results.base import By
from interp.results.columns import Columns
from interp.results.text import direction_of, number, percent, picked_doubt
from interp.stats.picking import LEVEL, Pick, largest_mean
from interp.stats.statistics import means

NO_GAP = "The mean gap between clean and corrupt may be zero, so effects are shown without recovery."


def gap_is_clear(summary: pd.DataFrame) -> pd.Series:
    """Whether the mean `gap` is far enough from zero to divide by."""
    return ~((summary["gap_low"] <= 0) & (summary["gap_high"] >= 0)) & (summary["gap"].abs() > 1e-6)


class EffectResult(WithFeatures):
    # What a row of the summary is called, where the finding picks one of several.
    _candidate = "cell"

    @property
    def columns(self) -> Columns:
        return Columns(
            keys=tuple(self._doses),
            values=("effect", "noise_floor", "error_effect"),
            details=("metric_clean", "metric_corrupt", "metric_patched"),
        )

    @property
    def _unit(self) -> str:
        return edit_words.effect_unit(self.arguments)

    @property
    def _doses(self) -> list[str]:
        """The column of an `Add`'s several scales, where it had them."""
        return ["scale"] if isinstance(self.arguments.get("times"), list) else []

    @cached_property
    def _has_sides(self) -> bool:
        return self.provenance.probe == "trace" or edit_words.has_sides(self.records())

    def _means(self, table: pd.DataFrame, keys: list[str], values: list[str]) -> pd.DataFrame:
        return means(table, keys, values)

    def _effects(self, table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        """Mean effects, and recovery as a ratio of means wherever the sides clearly differ."""
        table = table.assign(gap=table["metric_clean"] - table["metric_corrupt"])
        summary = self._means(table, keys, [name for name in ("effect", "gap", "error_effect") if name in table])
        clear = gap_is_clear(summary)
        if clear.any():
            summary["recovery"] = (summary["effect"] / summary["gap"]).where(clear)
        if "noise_floor" in table:
            summary["noise_floor"] = self._means(table, keys, ["effect", "noise_floor"])["noise_floor"]
        return summary.drop(columns=["gap", "gap_low", "gap_high"])

    def summary(self, by: By = None) -> pd.DataFrame:
        summary = super().summary(by)
        if "recovery" not in summary and self._has_sides:
            warn(NO_GAP)
        return summary

    @cached_property
    def _test_of_finding(self) -> Pick:
        """The test of the leading effect, which allows for its being the largest."""
        return largest_mean(self.table, self._summary_keys, "effect") if self._summary_keys else Pick(float("nan"), 1)

    def _is_in_doubt(self, row: pd.Series) -> bool:
        """Whether the items leave the effect's sign open. One item has no interval, but its own sign is certain."""
        if direction_of(row, "effect") == 0:
            return True
        return pd.notna(row["effect_low"]) and self._test_of_finding.among > 1 and not self._test_of_finding.p < LEVEL

    def _edit(self, target: str, times: float | None = None) -> str:
        """Say what was done to the `target`, such as "Zeroing head.9.9 in the clean run"."""
        return edit_words.edit_in_words(self.arguments, self._has_sides, target=target, times=times)

    def _outcome(self, row: pd.Series, target: str) -> str:
        """Say what the edit of the `target` does, how much, whether that may be chance, and its share of the gap."""
        records = self.records()
        sentences = f"{self._change(row, target)} {self._size(row)}"
        sentences += picked_doubt(row, "effect", self._test_of_finding, self._candidate)
        if "noise_floor" in row:
            sentences += f" Rounding alone gives {number(row['noise_floor'])}."
        return sentences + self._beside_gap(row) + edit_words.unedited_note(self.arguments, records)

    def _change(self, row: pd.Series, target: str) -> str:
        metric = edit_words.metric_in_words(self.arguments["metric"], self.records())
        is_divergence = self.arguments["metric"] == "kl" and edit_words.patches_clean(self.arguments)
        if self._is_in_doubt(row) and is_divergence:
            # Any edit of the clean run gives some divergence, so only its size is open.
            verb = "was measured by"
        elif self._is_in_doubt(row):
            verb = "has no clear effect on" if row["effect"] else "has no mean effect on"
        elif (row["effect"] > 0) == edit_words.patches_clean(self.arguments):
            verb = "lowers"
        else:
            verb = "raises"
        return f"{self._edit(target, row['scale'] if self._doses else None)} {verb} {metric}."

    def _size(self, row: pd.Series) -> str:
        return effect_size(row, self.arguments, self.records(), self._value_in_words)

    def _beside_gap(self, row: pd.Series) -> str:
        if not self._has_sides:
            return ""
        if pd.isna(row.get("recovery")):
            return " The gap between clean and corrupt may be zero, so no share of it is given."
        rows = self._rows_behind_finding()
        gap = (rows["metric_clean"] - rows["metric_corrupt"]).groupby(rows["group"]).mean().mean()
        if self.arguments.get("metric") == "kl":
            named = f"the corrupt run's divergence from the clean one ({number(abs(gap))})"
        else:
            named = f"the gap between clean and corrupt ({number(gap)})"
            named += ", which is in favour of the corrupt side" if gap < 0 else ""
        if row["recovery"] < 0:
            return f" The effect works against {named}, by {percent(-row['recovery'])} of it."
        return f" The effect is {percent(row['recovery'])} of {named}."

    def _describe_statistics(self) -> str:
        recovery = " Recovery is the mean effect divided by the mean gap between clean and corrupt."
        picks = not self.table.empty and len(self.default_summary) > 1
        sentences = [description.MEAN_INTERVALS + (recovery if self._has_sides else "")]
        return " ".join([*sentences, description.picking_in_words(self._candidate)] if picks else sentences)


def effect_size(
    row: pd.Series,
    arguments: edit_words.Arguments,
    records: edit_words.Records,
    stated: Callable[[pd.Series, str, str], str],
) -> str:
    """The sentence on the size of a row's effect. `stated` words a value with its interval and its count."""
    unit = edit_words.unit_in_words(arguments, records)
    if arguments.get("metric") != "kl":
        return f"The mean effect is {stated(row, 'effect', unit)}."
    in_table = ", which the table gives as a negative effect" if row["effect"] < 0 else ""
    if edit_words.patches_clean(arguments, row.get("direction")):
        # The clean run does not diverge from itself, so its effect is minus the edited run's divergence.
        return f"The mean divergence is {stated(_negated(row).clip(lower=0), 'effect', unit)}{in_table}."
    if row["effect"] < 0:
        return f"Its mean fall is {stated(_negated(row), 'effect', unit)}{in_table}."
    return f"Its mean rise is {stated(row, 'effect', unit)}."


def _negated(row: pd.Series) -> pd.Series:
    """The row's count, and its effect and interval with the other sign."""
    ends = {"effect_low": -row["effect_high"], "effect_high": -row["effect_low"]}
    return pd.Series({"n": row["n"], "effect": -row["effect"], **ends}, dtype=float)
