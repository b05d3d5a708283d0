"""Where the difference is carried: an effect for every cell."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError
from interp.methods.patching import anchors
from interp.methods.patching.comparisons import SweepComparison
from interp.methods.patching.effect_result import EffectResult
from interp.methods.patching.inactive import means_with_inactive, with_inactive
from interp.methods.patching.sweep_panels import SweepPanels, by_size, is_thin
from interp.results import edit_words
from interp.results.base import merged_keys
from interp.results.columns import Columns
from interp.results.description import layers_in_words
from interp.results.edit_words import patches_clean
from interp.results.text import and_list, counted, number, quoted
from interp.stats import intervals
from interp.stats.picking import Pick, largest_mean
from interp.stats.statistics import means, pearson

PLACE = ["site", "layer", "position", "anchor", "span", "part", "unit"]
# A little under 1, so that rounding leaves out no cell that could reach the leading mean.
RIVAL_SHARE = 0.99


class SweepResult(EffectResult):
    """The effect of each cell of a sweep on each item.

    The other probes that give an effect for every cell differ from it only in their words.
    """

    question = "Where inside the model is the difference carried?"
    comparison = SweepComparison
    _by_part = False

    @property
    def columns(self) -> Columns:
        shared = super().columns
        of_tokens = ("token", "span", "part", "anchors", "paired_by")
        return Columns(
            keys=("site", "layer", "position", "unit", *shared.keys),
            values=shared.values,
            details=(*shared.details, *of_tokens, "estimate", "exact_effect"),
        )

    def verification(self) -> pd.DataFrame:
        """The cells that `verify=` measured again: their mean estimated `effect` beside the exact one."""
        if "exact_effect" not in self.table:
            raise InputError('Nothing was verified. Sweep with method="attribution" or "integrated", and verify=N.')
        rows = self._in_cells[0]
        cells = [rows[key] for key in self._summary_keys]
        whole = rows["exact_effect"].notna().groupby(cells, dropna=False).transform("all")
        if self._is_sparse:
            whole &= (rows["effect"] != 0).groupby(cells, dropna=False).transform("any")
        verified = with_inactive(rows, rows[whole][self._summary_keys]) if self._is_sparse else rows[whole]
        return means(verified, self._summary_keys, ["effect", "exact_effect"])

    @property
    def _estimated(self) -> bool:
        return self.arguments.get("method", "exact") != "exact"

    @property
    def _is_sparse(self) -> bool:
        return bool(self.provenance.bases)

    @cached_property
    def _in_cells(self) -> tuple[pd.DataFrame, list[str]]:
        """For features, these rows lack the zeros of those that are inactive."""
        return anchors.in_cells(self.table, self._by_part)

    def _rows_of(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Give every row behind these rows of the summary."""
        rows, cells = self._in_cells[0], cells[self._summary_keys]
        return with_inactive(rows, cells) if self._is_sparse else rows.merge(cells, on=self._summary_keys)

    def _means(self, table: pd.DataFrame, keys: list[str], values: list[str]) -> pd.DataFrame:
        return means_with_inactive(table, keys, values) if self._is_sparse else means(table, keys, values)

    @property
    def _summary_keys(self) -> list[str]:
        return [*self._in_cells[1], *self._doses]

    def _split_columns(self) -> list[str]:
        return [*super()._split_columns(), *["anchor"] * ("span" in self.table)]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        if set(by) & set(PLACE):
            table = anchors.anchored(self.table) if "anchor" in by else anchors.by_position(self.table)
            keys = merged_keys(by, PLACE, always=["site", *self._doses])
        else:
            table, keys = self._in_cells[0], list(dict.fromkeys([*by, *self._summary_keys]))
        summary = self._effects(table, keys)
        if "position" in keys and "token" in self.table and "token" not in keys:
            tokens = self.table.drop_duplicates("position").set_index("position")["token"]
            summary.insert(keys.index("position") + 1, "token", summary["position"].map(tokens))
        return summary.assign(estimate=self.arguments["method"]) if self._estimated else summary

    def _rows_for_display(self) -> pd.DataFrame:
        return by_size(self.default_summary).drop(columns=["span", "part"] if "anchor" in self._summary_keys else [])

    def _choose_leading_row(self) -> Hashable:
        return by_size(self.default_summary).index[0]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self._rows_of(self.default_summary.loc[[self._leading_row.name]])

    @cached_property
    def _test_of_finding(self) -> Pick:
        cells = self.default_summary[~is_thin(self.default_summary)]
        # Noise cannot lift a cell's mean beyond the root mean square of its groups, which its interval tells.
        # So of thousands of neurons or features, only a few can rival the leading one.
        standard_error = (cells["effect_high"] - cells["effect"]) / intervals.student(cells["n"])
        reach = np.sqrt(cells["effect"] ** 2 + standard_error.fillna(0) ** 2 * (cells["n"] - 1))
        is_rival = (reach >= RIVAL_SHARE * cells["effect"].abs().max()) | cells.index.isin(reach.nlargest(2).index)
        return replace(largest_mean(self._rows_of(cells[is_rival]), self._summary_keys, "effect"), among=len(cells))

    def _place(self, row: pd.Series) -> str:
        place = f"{row['site']}.{row['layer']}" + ("" if pd.isna(row.get("unit")) else f".{row['unit']}")
        place = f"the feature {place}" if self._is_sparse else place
        if "token" in row:
            tokens = self._rows_behind_finding()["token"]
            first = ", in the first item" if tokens.nunique() > 1 else ""
            place += f" at {quoted(row['token'])} (position {row['position']}{first})"
        elif "part" in row:
            place += f" at {edit_words.part_in_words(row['span'], row['part'])}"
        else:
            place += f" at {edit_words.at_in_words(self.arguments.get('at', 'last'), self.records())}"
        if (window := self.arguments.get("window", 1)) > 1:
            place += f", with the layers around it in a window of {window}"
        return place + (f", at scale {number(row['scale'])}" if self._doses else "")

    def _state_finding(self, row: pd.Series) -> str:
        if not self.default_summary["effect"].any():
            return self._nothing_found()
        among = (
            " among the places that most items have"
            if self.default_summary["effect"].abs().max() > abs(row["effect"])
            else ""
        )
        finding = f"The largest {self._value}{among} is that of {self._place(row)}. {self._outcome(row, 'it')}"
        if "exact_effect" in self.table and len(cells := self.verification()):
            estimated, exact = cells["effect"].to_numpy(), cells["exact_effect"].to_numpy()
            error = np.linalg.norm(estimated - exact) / (np.linalg.norm(exact) or np.nan)
            finding += (
                f" Measured exactly, the top {len(cells)} cells show a relative error of {number(float(error))} "
                f"and a correlation of {number(float(pearson(estimated, exact)))}."
            )
        return finding

    def _nothing_found(self) -> str:
        items = counted(self._item_count, "item")
        if self.table["effect"].any():
            return f"In every cell the {self._value}s of the {items} cancel, so that their mean is zero."
        return f"No cell has any {self._value}, over {items}.{edit_words.unedited_note(self.arguments, self.records())}"

    def _describe_procedure(self) -> str:
        arguments, records = self.arguments, self.records()
        kinds = ("the features of " if self._is_sparse else "") + and_list(arguments["sites"])
        tokens = edit_words.at_in_words(arguments["at"], records)
        sentences = [
            f"The sweep went over {kinds} in {layers_in_words(arguments['layers'])}, one site at a time, at {tokens}.",
            edit_words.edit_as_sentence(self._edit("the site")),
        ]
        if arguments.get("window", 1) > 1:
            sentences.append(f"Each edit took in a window of {arguments['window']} neighbouring layers.")
        sentences.append(edit_words.effect_as_sentences(arguments, records))
        if arguments.get("method") == "attribution":
            sentences.append("Effects were estimated from one gradient (attribution patching).")
        elif arguments.get("method") == "integrated":
            sentences.append(
                f"Effects were estimated by integrated gradients, in {counted(arguments['steps'], 'step')}."
            )
        if arguments.get("verify"):
            sentences.append(f"The top {counted(arguments['verify'], 'cell')} were then measured exactly.")
        return " ".join(sentences) + edit_words.unedited_note(arguments, records)

    @property
    def _value(self) -> str:
        return "estimated effect" if self._estimated else "effect"

    @property
    def _how(self) -> str:
        kind = self.arguments["replace_with"]
        if kind in ("zero", "mean", "resample"):
            return f"{kind} ablation"
        direction = "necessity" if patches_clean(self.arguments) else "sufficiency"
        return direction if kind == "pair" else f"edit: {kind}" + f", {direction}" * self._has_sides

    def _title(self) -> str:
        estimate = f", estimate by {self.arguments['method']}" if self._estimated else ""
        at = self.arguments["at"]
        at = {"each": "each token", "all": "all tokens", "last": "the last token"}.get(at, at)
        return f"Patching at {at} ({self._how}{estimate})"

    def _draw(self, fold: bool = False) -> go.Figure:
        """With `fold`, a long start of the text at which nothing has any effect takes one column."""
        panels = SweepPanels(
            self.default_summary,
            self._in_cells[0],
            self._leading_row,
            f"{self._value} ({self._unit})",
            fold,
            self._is_sparse,
        )
        height = max(440, 200 + 12 * self.table["layer"].nunique())
        return panels.drawn(self._new_figure(self._title(), panels.names, height=height))


class TraceResult(SweepResult):
    question = "Which clean activations restore a prompt that noise has corrupted?"
    _by_part = True

    def _edit(self, target: str, times: float | None = None) -> str:
        return f"Restoring {target} to its clean value in the noised run"

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        noise = (
            f"The corrupt run was the prompt with Gaussian noise of {number(arguments['noise'])} standard deviations "
            f"on the embeddings of {edit_words.at_in_words(arguments['span'])}, and effects are means over "
            f"{counted(arguments['draws'], 'draw')}."
        )
        left_out = " Prompts that the model got wrong were left out." if arguments["only_correct"] else ""
        return f"{noise}{left_out} {super()._describe_procedure()}"

    def _title(self) -> str:
        return f"Causal tracing, with noise on {self.arguments['span']}"
