"""The results of `subspace` and `linear_probe`: what was fitted, and how it did on held-out items."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.backend.sites import Site, as_at
from interp.errors import InputError
from interp.methods.patching.patch_result import METRIC_COLUMNS, TriedOnOtherItems
from interp.methods.subspaces.fittings import FITTINGS
from interp.plots import theme
from interp.results import description, edit_words
from interp.results.base import Columns, Result, merged_keys
from interp.results.text import and_list, held_out_doubt, interval, listing, number, share_of_items
from interp.stats import intervals
from interp.stats.picking import TRAINED_ON_OTHER_FOLDS, Pick, largest_mean
from interp.stats.statistics import group_means, means

# For each value, the name and the colour of its line in the figure.
SERIES = {
    "effect": ("subspace", 0),
    "whole_effect": ("whole site", 6),
    "random_effect": ("random", 7),
    "control_effect": ("control task", 1),
}
SHARES = ["accuracy", "control_accuracy"]


def basis_name(site: Site | str, fold: int | None, control: bool = False) -> str:
    """Name a basis among a result's arrays, such as "resid_post.3@last without fold 0, control"."""
    name = str(site) if fold is None else f"{site} without fold {fold}"
    return f"{name}, control" if control else name


def find_site(names: list[str], layer: int | None, kind: str | None, at: str | int | None) -> str:
    """Give the one of the sites' `names` that has this layer, kind and position. None matches any."""
    matches = []
    for name in names:
        site = Site.parse(name)
        if kind in (None, site.name) and layer in (None, site.layer) and (at is None or as_at(at) == site.at):
            matches.append(name)
    if len(matches) != 1:
        raise InputError(
            f"{'Several' if matches else 'No'} sites have that. Name one by layer=, site= and at=: "
            f"{listing(matches or names)}."
        )
    return matches[0]


class SubspaceResult(TriedOnOtherItems):
    """The table has a row for each pair, `site`, `layer` and place `at`, with the `fold` in which it was held out.
    `metric_clean`, `metric_corrupt` and `metric_patched` are in nats, and `effect` is patched minus corrupt. `flipped`
    says whether the patched run prefers the clean answer. `whole_effect` is the whole site's effect, `random_effect` a
    random subspace's, and `control_effect` that of the same fitting with the answers replaced by unrelated tokens. The
    summary's `selectivity` is the effect less the control's.

    Example:
        >>> interp.subspace(model, pairs, "resid_post", at="last", layers=9, method="pca").basis(9).shape
        (1, 768)
    """

    question = "Do a few directions of a site carry the difference, on items that they were not fitted on?"

    @property
    def columns(self) -> Columns:
        sets = ("found_on", "tried_on") if self.provenance.probe == "transfer" else ()
        return Columns(
            keys=(*sets, "site", "at", "layer"), values=(*SERIES, "flipped"), details=("fold", *METRIC_COLUMNS)
        )

    @checked()
    def basis(
        self, layer: int | None = None, fold: int | None = None, *, site: str | None = None, at: str | int | None = None
    ) -> np.ndarray:
        """Give the orthonormal rows, `[rank, width]`, of the subspace of one `layer`, `site` and place `at`.

        They were fitted without that `fold`, or else on all the items.
        """
        if not self.arrays:
            raise InputError("This result holds no basis. A finished result of subspace does.")
        name = basis_name(find_site(self.arguments["sites"], layer, site, at), fold)
        if name not in self.arrays:
            raise InputError(f"There is no fold {fold}. The folds go from 0 to {self.arguments['folds'] - 1}.")
        return np.array(self.arrays[name])

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        table = self.table.assign(selectivity=self.table["effect"] - self.table["control_effect"])
        values = [*SERIES, "selectivity"]
        if table["flipped"].notna().any():
            values.append("flipped")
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
                f"fitted by {FITTINGS[arguments['method']].words}. The groups were split into {arguments['folds']} "
                "folds, and each fold was tested with what was fitted on the others."
            )
        effect = edit_words.effect_as_sentences({"metric": None}, self.records(), self.provenance)
        return (
            f"{fitted} The edit consisted of patching the subspace from the clean run into the corrupt run. {effect} "
            "The controls were the whole site, a random subspace, and the same fitting with unrelated tokens as the "
            "answers."
        )

    @cached_property
    def _test_of_finding(self) -> Pick:
        # Training on the metric makes the folds' effects depend on each other. New items of a transfer have no fold.
        is_trained = any(FITTINGS[name].is_trained for name in self.arguments["method"].split(", "))
        inflation = TRAINED_ON_OTHER_FOLDS if is_trained and self.table["fold"].notna().any() else 1
        return largest_mean(self.table, self._summary_keys, "effect", sign=1, inflation=inflation)

    def _state_finding(self, row: pd.Series) -> str:
        arguments, records = self.arguments, self.records()
        fitted, tried = self._sets_in_words(row)
        place = f"{row['site']}.{row['layer']} at {edit_words.at_in_words(row['at'], records, self.provenance)}"
        largest = f"The largest effect is that of {place}" if len(self.default_summary) > 1 else f"It lies in {place}"
        doubt = held_out_doubt(row, "effect", self._test_of_finding, "site")
        unit = edit_words.unit_in_words({"metric": None}, records)
        finding = (
            f"A subspace of rank {arguments['rank']} was fitted on {fitted} (by {arguments['method']}), and patched "
            f"from the clean run into the corrupt run of {tried}. {largest}. Its effect on "
            f"{edit_words.metric_in_words(None, records, self.provenance)} is "
            f"{self._value_in_words(row, 'effect', unit)}.{doubt} "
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
        return finding + edit_words.unedited_note({"at": row["at"]}, records, self.provenance)

    def _draw(self) -> go.Figure:
        panels = list(self.default_summary.groupby([key for key in self._summary_keys if key != "layer"], sort=False))
        names = [
            f"{' → '.join(sets)}, {site} at {at}" if sets else f"{site} at {at}" for (*sets, site, at), _ in panels
        ]
        figure = self._new_figure("Held-out effect of a subspace", names, across=3, shared_yaxes="all")
        for index, (_, rows) in enumerate(panels):
            for value, (name, colour) in SERIES.items():
                lead = self._leading_row if value == "effect" else None
                theme.add_line(figure, rows, "layer", value, name, colour, lead=lead, **theme.place_of(figure, index))
        return figure.update_xaxes(title="layer", zeroline=False).update_yaxes(title="effect (nats)", col=1)


class ProbeResult(Result):
    """The table has a row for each text, `site` and `layer`, with its held-out `fold`, its `label`, the `predicted` one
    and whether that is `correct`. `control_correct` is the same for a classifier that was trained on shuffled labels.
    The summary has their shares, `accuracy` and `control_accuracy`, and the difference, `selectivity`.

    Example:
        >>> interp.linear_probe(model, pairs, "resid_post", at="last", layers=[0, 6]).summary()
    """

    question = "Can the label be read off the activations, on items that the probe was not fitted on?"
    columns = Columns(
        keys=("site", "layer"), values=("correct", "control_correct"), details=("fold", "label", "predicted")
    )

    @checked()
    def basis(self, layer: int | None = None, *, site: str | None = None) -> np.ndarray:
        """Give orthonormal rows that span what the probe of one `layer` and `site` reads, fitted on all the items.

        There is one row fewer than there are labels.
        """
        name = find_site(self.arguments["sites"], layer, site, None)
        if name not in self.arrays:
            raise InputError(f"The probe at {name} has no basis: it is unfinished, or its decisions are not linear.")
        return np.array(self.arrays[name])

    @property
    def _majority_accuracy(self) -> float:
        """The accuracy of always giving the commonest label, with each group counting once."""
        return float(pd.crosstab(self.table["group"], self.table["label"], normalize="index").mean().max())

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        """Widen the intervals, because the folds' classifiers share training items, and so are not independent."""
        table = self.table.assign(accuracy=self.table["correct"], control_accuracy=self.table["control_correct"])
        table["selectivity"] = table["accuracy"] - table["control_accuracy"]
        keys = merged_keys(by, self._summary_keys, self._summary_keys)
        summary = means(table, keys, [*SHARES, "selectivity"])
        errors = group_means(table, keys, SHARES).groupby(keys, dropna=False, sort=False)[SHARES].sem()
        for name in SHARES:
            summary[f"{name}_low"], summary[f"{name}_high"] = intervals.of_cross_validated_share(
                summary[name].to_numpy(), errors[name].to_numpy(), summary["n"].to_numpy()
            )
        middle = summary["selectivity"]
        margin = (summary["selectivity_high"] - middle) * np.sqrt(intervals.CROSS_VALIDATED)
        return summary.assign(selectivity_low=middle - margin, selectivity_high=middle + margin)

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary["accuracy"].idxmax()

    @cached_property
    def _test_of_finding(self) -> Pick:
        rows = self.table.assign(gain=self.table["correct"] - self._majority_accuracy)
        return largest_mean(rows, self._summary_keys, "gain", sign=1, inflation=TRAINED_ON_OTHER_FOLDS)

    @property
    def _task(self) -> str:
        label = self.arguments["label"]
        return "tell clean from corrupt" if label is None else f'predict the column "{label}"'

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        return (
            f"{self._no_edit} The activations of {and_list(arguments['sites'])} were read at "
            f"{edit_words.at_in_words(arguments['at'], (), self.provenance)}, and averaged where that is several "
            "tokens. At each site, the "
            f"classifier {arguments['estimator']} was trained to {self._task}. The groups were split into "
            f"{arguments['folds']} folds, and each fold was tested with a classifier trained on the others. The "
            "control had shuffled labels."
        )

    def _describe_statistics(self) -> str:
        widened = "Accuracies have 95% intervals over groups, widened because the folds share their training items."
        return f"{widened} {description.picking_in_words('accuracy')}" if len(self.arguments["sites"]) > 1 else widened

    def _state_finding(self, row: pd.Series) -> str:
        baseline = self._majority_accuracy
        site = f"{row['site']}.{row['layer']}"
        tokens = edit_words.at_in_words(self.arguments["at"], (), self.provenance)
        subject = f"It does best at {site}, where its" if len(self.default_summary) > 1 else f"At {site}, its"
        return (
            f"A classifier was trained to {self._task} from the activations at {tokens}. "
            f"{subject} accuracy on held-out items is {self._value_in_words(row, 'accuracy')}."
            f"{held_out_doubt(row, 'accuracy', self._test_of_finding, 'site', baseline)} "
            f"Always giving the commonest label scores {number(baseline)}, and a classifier trained on shuffled labels "
            f"{interval(row, 'control_accuracy')}."
        )

    def _draw(self) -> go.Figure:
        sites = dict(list(self.default_summary.groupby("site", sort=False)))
        figure = self._new_figure("Held-out accuracy of a probe", list(sites), across=3, shared_yaxes="all")
        for index, rows in enumerate(sites.values()):
            panel = theme.place_of(figure, index)
            theme.add_line(figure, rows, "layer", "accuracy", "probe", 0, lead=self._leading_row, **panel)
            theme.add_line(figure, rows, "layer", "control_accuracy", "shuffled labels", 7, **panel)
        figure.update_yaxes(range=[0, 1.05]).update_yaxes(title="accuracy", col=1)
        return figure.update_xaxes(title="layer", zeroline=False)
