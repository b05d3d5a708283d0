"""How well a label is read off the activations of held-out items."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import means
from interp.arguments import checked
from interp.errors import InputError
from interp.results import theme
from interp.results.base import Result, merged_keys
from interp.results.subspace import one_site
from interp.results.text import doubt, interval, number


class ProbeResult(Result):
    _question = "Can the label be read off the activations, on items that the probe was not fitted on?"
    _measure = "correct"
    _averaged = ("correct", "control_correct")

    @checked()
    def basis(self, layer: int | None = None, *, site: str | None = None) -> np.ndarray:
        """Orthonormal rows that span what the probe reads, fitted on all the items: one fewer than there are labels."""
        if (name := one_site(self._arguments["sites"], layer, site, None)) not in self._arrays:
            raise InputError(f"The probe at {name} has no basis: it is unfinished, or its decisions are not linear.")
        return np.array(self._arrays[name])

    @property
    def _keys(self) -> list[str]:
        return ["site", "layer"]

    @property
    def _chance(self) -> float:
        """The accuracy of always giving the commonest label, with each group counting once."""
        return round(float(pd.crosstab(self.table["group"], self.table["label"], normalize="index").mean().max()), 3)

    def _summary(self, by: list[str]) -> pd.DataFrame:
        table = self.table.assign(accuracy=self.table["correct"], control_accuracy=self.table["control_correct"])
        table["selectivity"] = table["accuracy"] - table["control_accuracy"]
        shares = ["accuracy", "control_accuracy"]
        return means(table, merged_keys(by, self._keys, self._keys), [*shares, "selectivity"], shares)

    def _leading(self) -> Hashable:
        return self._cells["accuracy"].idxmax()

    def _finding(self, row: pd.Series) -> str:
        label = self._arguments["label"]
        among = f" (the best of {len(self._cells)})" * (len(self._cells) > 1)
        return (
            f"On held-out items{among}, a probe at {row['site']}.{row['layer']} "
            f"{'tells clean from corrupt' if label is None else f'reads {label}'} with an accuracy of "
            f"{self._stated(row, 'accuracy')}.{doubt(row, 'accuracy', self._chance)} The commonest label alone gives "
            f"{number(self._chance)}, and shuffled labels {interval(row, 'control_accuracy')}."
        )

    def _figure(self) -> go.Figure:
        sites = dict(list(self._cells.groupby("site", sort=False)))
        figure = self._panels("Held-out accuracy of a probe", list(sites), across=3, shared_yaxes="all")
        for index, rows in enumerate(sites.values()):
            place = theme.place_of(figure, index)
            theme.add_line(figure, rows, "layer", "accuracy", "probe", 0, lead=self._lead, **place)
            theme.add_line(figure, rows, "layer", "control_accuracy", "shuffled labels", 7, **place)
        return (
            figure.update_xaxes(title="layer", zeroline=False)
            .update_yaxes(range=[0, 1.05])
            .update_yaxes(title="accuracy", col=1)
        )
