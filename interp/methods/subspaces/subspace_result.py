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
from interp.results import description, edit_words
from interp.results.base import Result, merged_keys
from interp.results.text import held_out_doubt, interval, listing, number, share_of_items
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
    _question = "Do a few directions of a site carry the difference, on items that they were not fitted on?"
    _measure = "effect"
    _averaged = (*SERIES, "flipped")

    @checked()
    def basis(
        self, layer: int | None = None, fold: int | None = None, *, site: str | None = None, at: str | int | None = None
    ) -> np.ndarray:
        """Orthonormal rows, `[rank, width]`: fitted without that `fold`, or else on all the items."""
        if not self._arrays:
            raise InputError("This result holds no basis. A finished result of subspace does.")
        name = basis_name(one_site(self._arguments["sites"], layer, site, at), fold)
        if name not in self._arrays:
            raise InputError(f"There is no fold {fold}. The folds go from 0 to {self._arguments['folds'] - 1}.")
        return np.array(self._arrays[name])

    @property
    def _keys(self) -> list[str]:
        return [*["found_on", "tried_on"] * (self.meta["probe"] == "transfer"), "site", "at", "layer"]

    def _records(self) -> list[dict[str, Any]]:
        if (targets := self._tables.get("targets")) is None:
            return super()._records()
        return list(map(json.loads, targets["record"][targets["tried_on"] == self._lead["tried_on"]]))

    def _summary(self, by: list[str]) -> pd.DataFrame:
        table = self.table.assign(selectivity=self.table["effect"] - self.table["control_effect"])
        values = [*SERIES, "selectivity", *["flipped"] * bool(table["flipped"].notna().any())]
        return means(table, merged_keys(by, self._keys, self._keys), values, shares=["flipped"])

    def _leading(self) -> Hashable:
        """The largest effect towards the clean answer, which is what a subspace is fitted for."""
        return self._cells["effect"].idxmax()

    def _procedure(self) -> str:
        arguments = self._arguments
        if self.meta["probe"] == "transfer":
            fitted = (
                f"The subspaces found on {description.and_list(list(arguments['subspaces']))} were tried on "
                f"{description.and_list(list(arguments['pairs']))}, each on groups that it was not fitted on."
            )
        else:
            fitted = (
                f"At each of {description.and_list(arguments['sites'])}, a subspace of rank {arguments['rank']} was "
                f"fitted by {FITTINGS[arguments['method']]}. The groups were split into {arguments['folds']} folds, "
                "and each fold was tested with what was fitted on the others."
            )
        effect = edit_words.effect_as_sentences({"metric": None}, self._records())
        return (
            f"{fitted} The edit consisted of patching the subspace from the clean run into the corrupt run. {effect} "
            "The controls were the whole site, a random subspace, and the same fitting with unrelated tokens as the "
            "answers."
        )

    @cached_property
    def _pick(self) -> Pick:
        # Only "das" is trained on the metric itself. A transfer to new items shares no folds with its source.
        is_crossed = "das" in self._arguments["method"] and self.table["fold"].notna().any()
        inflation = TRAINED_ON_OTHER_FOLDS if is_crossed else 1
        return largest_mean(self.table, self._keys, "effect", sign=1, inflation=inflation)

    def _finding(self, row: pd.Series) -> str:
        arguments, records = self._arguments, self._records()
        fitted, tried = "some items", "held-out items"
        if "found_on" in row:
            fitted, tried = f'"{row["found_on"]}"', f'held-out items of "{row["tried_on"]}"'
        place = f"{row['site']}.{row['layer']} at {edit_words.at_in_words(row['at'], records)}"
        largest = f"The largest effect is that of {place}" if len(self._cells) > 1 else f"It lies in {place}"
        doubt = held_out_doubt(row, "effect", self._pick, "site")
        unit = edit_words.unit_in_words({"metric": None}, records)
        finding = (
            f"A subspace of rank {arguments['rank']} was fitted on {fitted} (by {arguments['method']}), and patched "
            f"from the clean run into the corrupt run of {tried}. {largest}. Its effect on "
            f"{edit_words.metric_in_words(None, records)} is {self._stated(row, 'effect', unit)}.{doubt} "
            f"The whole site gives {number(row['whole_effect'])}, a random subspace {number(row['random_effect'])} "
            f"and the control task {number(row['control_effect'])}, so its selectivity is "
            f"{interval(row, 'selectivity')}."
        )
        if row["effect"] > 0 and (row["selectivity"] <= 0 or row["selectivity_low"] <= 0):
            finding += " That is not clearly above 0, so the effect may come from the fitting alone."
        if pd.notna(row.get("flipped")):
            rows = self._headline_rows()
            share = share_of_items(row["flipped"], grouped=rows["group"].nunique() < rows["id"].nunique())
            finding += f" The patched run prefers the clean answer in {share}."
        return finding + edit_words.unedited_note({"at": row["at"]}, records)

    def _figure(self) -> go.Figure:
        cells = list(self._cells.groupby(self._keys[:-1], sort=False))
        names = [" → ".join(key[:-2]) + ", " * (len(key) > 2) + " at ".join(key[-2:]) for key, _ in cells]
        figure = self._panels("Held-out effect of a subspace", names, across=3, shared_yaxes="all")
        for index, (_, rows) in enumerate(cells):
            for value, (name, colour) in SERIES.items():
                lead = self._lead if value == "effect" else None
                theme.add_line(figure, rows, "layer", value, name, colour, lead=lead, **theme.place_of(figure, index))
        return figure.update_xaxes(title="layer", zeroline=False).update_yaxes(title="effect (nats)", col=1)
