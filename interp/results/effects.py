"""What all results of patching share: effects beside the gap, and saying what was done and measured."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from interp.analysis.statistics import means
from interp.errors import warn
from interp.results.base import By
from interp.results.features import WithFeatures
from interp.results.text import doubt, number, percent

UNITS = {"prob": "probability", "prob_diff": "probability", "kl": "nats of KL", "logp": "nats", None: "nats"}
NO_GAP = "The mean gap between clean and corrupt may be zero, so effects are shown without recovery."
# By `replace_with`: what is done, and whether that is always in the clean run.
EDITS = {
    "zero": ("Zeroing it", True),
    "mean": ("Replacing it with its mean", True),
    "resample": ("Replacing it with another item's", True),
    "remove": ("Projecting the direction out of it", True),
    "add": ("Adding the vector to it", False),
    "set": ("Setting it to the vector", False),
    "function": ("Applying the function to it", False),
}


def effect_unit(arguments: Mapping[str, Any]) -> str:
    return UNITS.get(arguments["metric"], "metric units") if "metric" in arguments else "logits"


def effect_sign(arguments: Mapping[str, Any]) -> int:
    """Moving towards the clean run lowers a divergence from it, and raises the other metrics."""
    return -1 if arguments.get("metric") == "kl" else 1


def gap_is_clear(summary: pd.DataFrame) -> pd.Series:
    """Whether the mean `gap` is far enough from zero to divide by."""
    return ~((summary["gap_low"] <= 0) & (summary["gap_high"] >= 0)) & (summary["gap"].abs() > 1e-6)


def metric_in_words(metric: str | None, records: Sequence[Mapping[str, Any]]) -> str:
    if metric == "kl":
        return "the divergence from the clean run"
    if metric not in UNITS:
        return f"the metric {str(metric).rpartition(':')[0].rpartition('.')[2]}"
    kinds = {
        next((name for name in ("foil", "answer", "followup") if name in own or f"{name}_ids" in own), "")
        for own in records
    }
    if len(kinds) > 1:
        return "each item's metric"
    measure = "log-probability" if metric in (None, "logp") else "probability"
    if (kind := kinds.pop()) == "foil" and metric != "prob":
        return f"the answer's {measure} minus the foil's"
    if kind in ("foil", "answer"):
        return f"the answer's {measure}"
    return f"the {'mean ' * (metric != 'prob')}{measure} of {'the follow-up' if kind else 'the tokens after the edit'}"


def has_sides(records: Sequence[Mapping[str, Any]]) -> bool:
    """Whether any item is a pair, and not a single text or a prompt that was read for tracing."""
    return any(
        "corrupt_ids" in own
        or ("corrupt" in own and (own["corrupt"] != own.get("clean") or "subject.clean" not in own))
        for own in records
    )


def patches_clean(arguments: Mapping[str, Any], direction: str | None = None) -> bool:
    ablates = EDITS.get(arguments.get("replace_with", "pair"), ("", False))[1]
    return ablates or (direction or arguments.get("direction")) == "necessity"


def edit_in_words(arguments: Mapping[str, Any], sided: bool = True, direction: str | None = None) -> str:
    """Such as "Zeroing it in the clean run"."""
    into, other = ("clean", "corrupt") if patches_clean(arguments, direction) else ("corrupt", "clean")
    kind, run = arguments["replace_with"], f" in the {into} run" * sided
    if kind == "zero" and (arguments.get("keys") is not None or all("[" in site for site in arguments["sites"])):
        return f"Masking that attention{run}"
    if kind == "shift":
        return f"Shifting it towards {other}{run}"
    if kind in EDITS:
        return EDITS[kind][0] + run
    source = arguments.get("source") or {}
    forms = {"at": '"{}"', "layer": "layer {}", "model": "{}"}
    origin = " of ".join(form.format(source[key]) for key, form in forms.items() if source.get(key) is not None)
    value = f"its {other} value" if sided else "its value"
    return f"Giving it {value}{f' (from {origin})' if origin else ''}{run}"


class EffectResult(WithFeatures):
    _measure = "effect"
    _averaged: tuple[str, ...] = ("effect", "noise_floor", "error_effect")

    @property
    def _unit(self) -> str:
        return effect_unit(self._arguments)

    @property
    def _doses(self) -> list[str]:
        """The column of an `Add`'s several scales, where it had them."""
        return ["scale"] * isinstance(self._arguments.get("times"), list)

    @cached_property
    def _has_sides(self) -> bool:
        return self.meta["probe"] == "trace" or has_sides(self._records())

    def _effects(self, table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        """Mean effects, and recovery as a ratio of means wherever the sides clearly differ."""
        table = table.assign(gap=table["metric_clean"] - table["metric_corrupt"])
        summary = means(table, keys, ["effect", "gap", *["error_effect"] * ("error_effect" in table)])
        clear = gap_is_clear(summary)
        if clear.any():
            summary["recovery"] = (summary["effect"] / summary["gap"]).where(clear)
        if "noise_floor" in table:
            summary["noise_floor"] = means(table, keys, ["noise_floor"])["noise_floor"]
        return summary.drop(columns=["gap", "gap_low", "gap_high"])

    def summary(self, by: By = None) -> pd.DataFrame:
        summary = super().summary(by)
        if "recovery" not in summary and self._has_sides:
            warn(NO_GAP)
        return summary

    def _size(self, row: pd.Series) -> str:
        """From the number on: how large the effect is, what it does, and how it stands to the gap."""
        unit = f"in {self._unit}" if self._unit == "probability" else self._unit
        size = f"{self._stated(row, 'effect', unit)}.{doubt(row, 'effect')}"
        if row["effect"]:
            size += f" {self._action(row)}"
        if "noise_floor" in row:
            size += f" Rounding alone gives {number(row['noise_floor'])}."
        return size + self._beside_gap(row)

    def _action(self, row: pd.Series) -> str:
        raises = (row["effect"] > 0) != patches_clean(self._arguments)
        metric = metric_in_words(self._arguments["metric"], self._records())
        return f"{self._edit()} {'raises' if raises else 'lowers'} {metric}."

    def _edit(self) -> str:
        return edit_in_words(self._arguments, self._has_sides)

    def _beside_gap(self, row: pd.Series) -> str:
        if not self._has_sides:
            return ""
        if pd.isna(row.get("recovery")):
            return " The gap between clean and corrupt may be zero, so no share of it is given."
        rows = self._headline_rows()
        gap = (rows["metric_clean"] - rows["metric_corrupt"]).groupby(rows["group"]).mean().mean()
        wrong_way = ", which is in favour of the corrupt side" * bool(gap * effect_sign(self._arguments) < 0)
        named = f"the gap between clean and corrupt ({number(gap)}){wrong_way}"
        if row["recovery"] < 0:
            return f" That works against {named}, by {percent(-row['recovery'])} of it."
        return f" That is {percent(row['recovery'])} of {named}."
