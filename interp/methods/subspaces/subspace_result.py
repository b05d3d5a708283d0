"""Fitted subspaces, and their effects on held-out items beside the whole site and two controls."""

import json
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError
from interp.plots import theme
from interp.results import edit_words
from interp.results.base import Result, merged_keys
from interp.results.columns import Columns
from interp.results.text import and_list, held_out_doubt, interval, listing, number, share_of_items
from interp.stats.picking import TRAINED_ON_OTHER_FOLDS, Pick, largest_mean
from interp.stats.statistics import means

FITTINGS = {
    "das": "distributed alignment search",
    "mean": "the difference of means",
    "probe": "logistic regression",
    "pca": "the principal components of the differences",
}
SERIES = {
    "effect": ("subspace", 0),
    "whole_effect": ("whole site", 6),
    "random_effect": ("random", 7),
    "control_effect": ("control task", 1),
}


def basis_name(site: object, fold: int | None, control: bool = False) -> str:
    return f"{site}{'' if fold is None else f' without fold {fold}'}{', control' * control}"


def one_site(sites: list[str], layer: int | None, site: str | None, at: str | int | None) -> str:
    """The one of `sites` that has what is given."""
    wanted = (site, layer, at)
    found = [
        name
        for name in sites
        if all(
            own is None or str(own) == part
            for own, part in zip(wanted, [*name.partition("@")[0].split(".")[:2], name.partition("@")[2]], strict=True)
        )
    ]
    if len(found) != 1:
        raise InputError(
            f"{'Several' if found else 'No'} sites have that. Name one by layer=, site= and at=: "
            f"{listing(found or sites)}."
        )
    return found[0]


class SubspaceResult(Result):
    question = "Do a few directions of a site carry the difference, on items that they were not fitted on?"

    @property
    def columns(self) -> Columns:
        sets = ("found_on", "tried_on") if self.provenance.probe == "transfer" else ()
        return Columns(
            keys=(*sets, "site", "at", "layer"),
            values=(*SERIES, "flipped"),
            details=("fold", "metric_clean", "metric_corrupt", "metric_patched"),
        )

    @checked()
    def basis(
        self, layer: int | None = None, fold: int | None = None, *, site: str | None = None, at: str | int | None = None
    ) -> np.ndarray:
        """Orthonormal rows, `[rank, width]`: fitted without that `fold`, or else on all the items."""
        if not self.arrays:
            raise InputError("This result holds no basis. A finished result of subspace does.")
        name = basis_name(one_site(self.arguments["sites"], layer, site, at), fold)
        if name not in self.arrays:
            raise InputError(f"There is no fold {fold}. The folds go from 0 to {self.arguments['folds'] - 1}.")
        return np.array(self.arrays[name])

    def records(self) -> list[dict[str, Any]]:
        if (targets := self.tables.get("targets")) is None:
            return super().records()
        return list(map(json.loads, targets["record"][targets["tried_on"] == self._leading_row["tried_on"]]))

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        table = self.table.assign(selectivity=self.table["effect"] - self.table["control_effect"])
        values = [*SERIES, "selectivity", *["flipped"] * bool(table["flipped"].notna().any())]
        return means(table, merged_keys(by, self._summary_keys, self._summary_keys), values, shares=["flipped"])

    def _choose_leading_row(self) -> Hashable:
        """The largest effect towards the clean answer, which is what a subspace is fitted for."""
        return self.default_summary["effect"].idxmax()

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        if self.provenance.probe == "transfer":
            fitted = (
                f"The subspaces found on {and_list(list(arguments['subspaces']))} were tried on "
                f"{and_list(list(arguments['pairs']))}, each on groups that it was not fitted on."
            )
        else:
            fitted = (
                f"At each of {and_list(arguments['sites'])}, a subspace of rank {arguments['rank']} was "
                f"fitted by {FITTINGS[arguments['method']]}. The groups were split into {arguments['folds']} folds, "
                "and each fold was tested with what was fitted on the others."
            )
        effect = edit_words.effect_as_sentences({"metric": None}, self.records())
        return (
            f"{fitted} The edit consisted of patching the subspace from the clean run into the corrupt run. {effect} "
            "The controls were the whole site, a random subspace, and the same fitting with unrelated tokens as the "
            "answers."
        )

    @cached_property
    def _test_of_finding(self) -> Pick:
        # Only "das" is trained on the metric itself. A transfer to new items shares no folds with its source.
        is_crossed = "das" in self.arguments["method"] and self.table["fold"].notna().any()
        inflation = TRAINED_ON_OTHER_FOLDS if is_crossed else 1
        return largest_mean(self.table, self._summary_keys, "effect", sign=1, inflation=inflation)

    def _state_finding(self, row: pd.Series) -> str:
        arguments, records = self.arguments, self.records()
        fitted, tried = "some items", "held-out items"
        if "found_on" in row:
            fitted, tried = f'"{row["found_on"]}"', f'held-out items of "{row["tried_on"]}"'
        place = f"{row['site']}.{row['layer']} at {edit_words.at_in_words(row['at'], records)}"
        largest = f"The largest effect is that of {place}" if len(self.default_summary) > 1 else f"It lies in {place}"
        doubt = held_out_doubt(row, "effect", self._test_of_finding, "site")
        unit = edit_words.unit_in_words({"metric": None}, records)
        finding = (
            f"A subspace of rank {arguments['rank']} was fitted on {fitted} (by {arguments['method']}), and patched "
            f"from the clean run into the corrupt run of {tried}. {largest}. Its effect on "
            f"{edit_words.metric_in_words(None, records)} is {self._value_in_words(row, 'effect', unit)}.{doubt} "
            f"The whole site gives {number(row['whole_effect'])}, a random subspace {number(row['random_effect'])} "
            f"and the control task {number(row['control_effect'])}, so its selectivity is "
            f"{interval(row, 'selectivity')}."
        )
        if row["effect"] > 0 and (row["selectivity"] <= 0 or row["selectivity_low"] <= 0):
            finding += " That is not clearly above 0, so the effect may come from the fitting alone."
        if pd.notna(row.get("flipped")):
            rows = self._rows_behind_finding()
            share = share_of_items(row["flipped"], grouped=rows["group"].nunique() < rows["id"].nunique())
            finding += f" The patched run prefers the clean answer in {share}."
        return finding + edit_words.unedited_note({"at": row["at"]}, records)

    def _draw(self) -> go.Figure:
        cells = list(self.default_summary.groupby(self._summary_keys[:-1], sort=False))
        names = [" → ".join(key[:-2]) + ", " * (len(key) > 2) + " at ".join(key[-2:]) for key, _ in cells]
        figure = self._new_figure("Held-out effect of a subspace", names, across=3, shared_yaxes="all")
        for index, (_, rows) in enumerate(cells):
            for value, (name, colour) in SERIES.items():
                lead = self._leading_row if value == "effect" else None
                theme.add_line(figure, rows, "layer", value, name, colour, lead=lead, **theme.place_of(figure, index))
        return figure.update_xaxes(title="layer", zeroline=False).update_yaxes(title="effect (nats)", col=1)
