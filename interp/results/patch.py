"""The effect of patching or steering several sites together."""

from collections.abc import Hashable

import pandas as pd
import plotly.graph_objects as go

from interp.results import theme
from interp.results.base import merged_keys
from interp.results.effects import EffectResult
from interp.results.shift import WithShift
from interp.results.text import listing, number


class PatchResult(EffectResult, WithShift):
    _question = "What do these sites carry together?"

    @property
    def next_tokens(self) -> pd.DataFrame:
        """The likeliest next tokens in the clean, the corrupt and the patched run."""
        return self._extra("next_tokens", "Patch again with next_tokens=5.")

    @property
    def _keys(self) -> list[str]:
        return self._doses

    def _summary(self, by: list[str]) -> pd.DataFrame:
        return self._effects(self.table, merged_keys(by, self._keys))

    def _leading(self) -> Hashable:
        return self._cells["effect"].abs().idxmax()

    def _edit(self) -> str:
        return super()._edit().replace(" it", " it" if len(self._arguments["sites"]) == 1 else " each", 1)

    def _finding(self, row: pd.Series) -> str:
        verb = "Steering" if self.meta["probe"] == "steer" else "Patching"
        dose = f" at scale {number(row['scale'])}, the strongest of {len(self._cells)}," if self._doses else ""
        return f"{verb} {listing(self._arguments['sites'])}{dose} has a mean effect of {self._size(row)}"

    def _figure(self) -> go.Figure:
        if self._doses:
            figure = self._panels("The effect at each scale")
            theme.add_line(figure, self._cells.sort_values("scale"), "scale", "effect", "", 0, lead=self._lead)
            return figure.update_xaxes(title="scale").update_yaxes(title=f"effect ({self._unit})", rangemode="tozero")
        figure = self._panels(
            "The metric in each run, and the effect", ["metric", "effect"], across=True, column_widths=[3, 1]
        )
        runs = {"clean": "clean", "corrupt": "corrupt"} if self._has_sides else {"clean": "as it is"}
        for index, (run, name) in enumerate((runs | {"patched": "patched"}).items()):
            theme.add_box(figure, self.table[f"metric_{run}"], self.table["id"], name, index)
        theme.add_box(figure, self.table["effect"], self.table["id"], "effect", 3, col=2)
        theme.add_mean(figure, self._lead, "effect", "effect", col=2)
        return figure.update_yaxes(title=self._unit, col=1).update_xaxes(title="run", col=1)
