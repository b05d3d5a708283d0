"""The effect of patching or steering several sites together."""

from collections.abc import Hashable

import pandas as pd
import plotly.graph_objects as go

from interp.methods.generation.with_shift import WithShift
from interp.methods.patching.comparisons import EffectComparison
from interp.methods.patching.effect_result import EffectResult
from interp.plots import theme
from interp.results import edit_words
from interp.results.base import merged_keys
from interp.results.text import number


class PatchResult(EffectResult, WithShift):
    question = "What do these sites carry together?"
    comparison = EffectComparison
    _row_noun = "scale"

    @property
    def next_tokens(self) -> pd.DataFrame:
        """The likeliest next tokens in the clean, the corrupt and the patched run."""
        return self._extra_table("next_tokens", "Patch again with next_tokens=5.")

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        return self._mean_effects(self.table, merged_keys(by, self._summary_keys))

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary["effect"].abs().idxmax()

    def _state_finding(self, row: pd.Series) -> str:
        outcome = self._state_outcome(row, edit_words.sites_in_words(self.arguments, self.records()))
        if "scale" not in self.columns.keys:
            return outcome
        return f"The strongest of the {len(self.default_summary)} scales is {number(row['scale'])}. {outcome}"

    def _describe_procedure(self) -> str:
        records = self.records()
        edit = self._edit_in_words(edit_words.sites_in_words(self.arguments, records))
        effect = edit_words.effect_as_sentences(self.arguments, records)
        return f"{edit_words.edit_as_sentence(edit)} {effect}{edit_words.unedited_note(self.arguments, records)}"

    def _draw(self) -> go.Figure:
        if "scale" in self.columns.keys:
            figure, by_scale = self._new_figure("The effect at each scale"), self.default_summary.sort_values("scale")
            theme.add_line(figure, by_scale, "scale", "effect", "", 0, lead=self._leading_row)
            return figure.update_xaxes(title="scale").update_yaxes(title=self._effect_title, rangemode="tozero")
        figure = self._new_figure(
            "The metric in each run, and the effect", ["metric", "effect"], across=True, column_widths=[3, 1]
        )
        runs = {"clean": "clean", "corrupt": "corrupt"} if self._has_sides else {"clean": "as it is"}
        for index, (run, name) in enumerate((runs | {"patched": "patched"}).items()):
            theme.add_box(figure, self.table[f"metric_{run}"], self.table["id"], name, index)
        theme.add_box(figure, self.table["effect"], self.table["id"], "effect", 3, col=2)
        theme.add_mean(figure, self._leading_row, "effect", "effect", col=2)
        figure.update_yaxes(title=edit_words.effect_unit(self.arguments), col=1)
        return figure.update_xaxes(title="run", col=1)
