"""Text that a model wrote with and without steering, and the vectors that `steer` and `generate` added."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError
from interp.plots import theme
from interp.plots.lettering import with_passages
from interp.results import description, edit_words
from interp.results.base import Columns, Result, merged_keys
from interp.results.files import BySite
from interp.results.text import counted, number
from interp.stats.statistics import means

MOST_SHOWN, LONGEST_PROMPT = 20, 400


class WithShift(Result):
    """A result that may hold a *shift*, which is the vector that steering adds at a site."""

    def _describe_inputs(self) -> list[str]:
        sentences = super()._describe_inputs()
        if source := self.provenance.shown.get("shift_from"):
            pairs = counted(source["pairs"], "other pair")
            sentences.append(f'The difference to steer by came from {pairs}, starting with "{source["first"]}".')
        return sentences

    @property
    def shift(self) -> dict[str, np.ndarray]:
        """Give the vectors that were added, by site, before any scale and sign."""
        if not self.arrays:
            raise InputError('This result holds no shift. It is kept by steer and generate, with "shift" or Add.')
        return BySite({site: vector.copy() for site, vector in self.arrays.items()})


class GenerateResult(WithShift):
    question = "What does the model write, and what do these sites do to it?"

    @property
    def columns(self) -> Columns:
        keys = ("scale",) if isinstance(self.arguments.get("times"), list) else ()
        return Columns(keys, values=("changed",), details=("prompt", "unsteered", "steered"))

    @property
    def _is_steered(self) -> bool:
        return bool(self.arguments["sites"])

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        return means(self.table, merged_keys(by, self._summary_keys), ["changed"], shares=["changed"])

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary["changed"].idxmax()

    def overview(self) -> pd.DataFrame:
        """Give the texts themselves, which say more than the share of them that changed."""
        texts = ["unsteered", "steered"] if self._is_steered else ["unsteered"]
        return self.table[["id", *self._summary_keys, "prompt", *texts]]

    def _edit_in_words(self, scale: float | None = None) -> str:
        # A text that `on=` gives is recorded as both sides of a pair.
        pairs = [record for record in self.records() if record.get("corrupt", "") != record.get("clean")]
        target = edit_words.sites_in_words(self.arguments)
        return edit_words.edit_in_words(self.arguments, edit_words.has_sides(pairs), target=target, times=scale)

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        written = (
            f"The model continued each text for up to {counted(arguments['max_tokens'], 'token')}, "
            f"{description.decoding_in_words(arguments)}."
        )
        if not self._is_steered:
            return f"{written} Nothing was edited."
        edit = edit_words.edit_as_sentence(self._edit_in_words())
        return f"{written} It did so once as it is and once with an edit. {edit}"

    def _describe_statistics(self) -> str:
        if not self._is_steered:
            return ""
        return (
            "The share of continuations that changed has a 95% Clopper-Pearson interval, with each group as one trial."
        )

    def _state_finding(self, row: pd.Series) -> str:
        if not self._is_steered:
            return f"The model continued {counted(len(self.table), 'text')}, with no site steered."
        edit = self._edit_in_words(row["scale"] if self._summary_keys else None)
        rows = self._rows_behind_finding()
        finding = f"{edit} changed {rows['changed'].sum():,.0f} of {counted(len(rows), 'continuation')}."
        if pd.notna(row["changed_low"]):
            finding += f" The share that changed is {self._value_in_words(row, 'changed')}."
        if len(self.default_summary) > 1:
            finding += f" It was picked from {counted(len(self.default_summary), 'scale')}, none of which changed more."
        return finding

    def _draw(self) -> go.Figure:
        items, passages = list(self.table.groupby("id", sort=False)), []
        for name, rows in items[:MOST_SHOWN]:
            prompt = rows["prompt"].iloc[0]
            shortened = f"…{prompt[-LONGEST_PROMPT:]}" if len(prompt) > LONGEST_PROMPT else prompt
            passages.append((name, shortened, theme.MUTED))
            passages.append(("unsteered", rows["unsteered"].iloc[0], "#222222"))
            if self._is_steered:
                for row in rows.itertuples():
                    label = f"scale {number(row.scale)}" if self._summary_keys else "steered"
                    passages.append((label, row.steered, theme.COLOURS[0]))
        if len(items) > MOST_SHOWN:
            passages.append(("", f"The table has {counted(len(items) - MOST_SHOWN, 'more item')}.", theme.MUTED))
        title = "Continuations, without and with steering" if self._is_steered else "Continuations"
        return with_passages(self._new_figure(title), passages)
