"""How well a label is read off the activations of held-out items."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError
from interp.methods.subspaces.subspace_result import find_site
from interp.plots import theme
from interp.results import description, edit_words
from interp.results.base import Result, merged_keys
from interp.results.columns import Columns
from interp.results.text import and_list, held_out_doubt, interval, number
from interp.stats import intervals
from interp.stats.picking import TRAINED_ON_OTHER_FOLDS, Pick, largest_mean
from interp.stats.statistics import group_means, means

SHARES = ["accuracy", "control_accuracy"]


class ProbeResult(Result):
    question = "Can the label be read off the activations, on items that the probe was not fitted on?"
    columns = Columns(
        keys=("site", "layer"), values=("correct", "control_correct"), details=("fold", "label", "predicted")
    )

    @checked()
    def basis(self, layer: int | None = None, *, site: str | None = None) -> np.ndarray:
        """Orthonormal rows that span what the probe reads, fitted on all the items: one fewer than there are labels."""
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
            f"Nothing was edited. The activations of {and_list(arguments['sites'])} were read at "
            f"{edit_words.at_in_words(arguments['at'])}, and averaged where that is several tokens. At each site, the "
            f"classifier {arguments['estimator']} was trained to {self._task}. The groups were split into "
            f"{arguments['folds']} folds, and each fold was tested with a classifier trained on the others. The "
            "control had shuffled labels."
        )

    def _describe_statistics(self) -> str:
        widened = "Accuracies have 95% intervals over groups, widened because the folds share their training items."
        return f"{widened} {description.picking_in_words('accuracy')}" if len(self.arguments["sites"]) > 1 else widened

    def _state_finding(self, row: pd.Series) -> str:
        baseline = self._majority_accuracy
        site, tokens = f"{row['site']}.{row['layer']}", edit_words.at_in_words(self.arguments["at"])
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
