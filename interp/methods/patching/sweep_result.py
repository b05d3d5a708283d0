"""The result of a sweep: an effect for every cell."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError
from interp.methods.patching import grouping
from interp.methods.patching.comparisons import SweepComparison
from interp.methods.patching.effect_result import EffectResult
from interp.methods.patching.estimators import ESTIMATORS, Estimator
from interp.methods.patching.inactive import means_with_inactive, with_inactive
from interp.methods.patching.sweep_panels import SweepPanels
from interp.results import edit_words
from interp.results.base import merged_keys
from interp.results.columns import Columns
from interp.results.description import layers_in_words
from interp.results.text import and_list, counted, number, quoted
from interp.stats import intervals
from interp.stats.picking import Pick, largest_mean
from interp.stats.statistics import means, pearson

# The columns that say where a cell is.
CELL_COLUMNS = ["site", "layer", "position", "anchor", "span", "part", "unit"]
# A little under 1, so that rounding leaves out no cell that could reach the leading mean.
RIVAL_SHARE = 0.99


class SweepResult(EffectResult):
    """The effect of each cell of a sweep on each item.

    The other probes that give an effect for every cell differ from it only in their words.
    """

    question = "Where inside the model is the difference carried?"
    comparison = SweepComparison
    # Whether the summary goes by the first, middle and last token of each span, whatever the items' shapes.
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
        rows, keys = self._rows, self._summary_keys
        cells = [rows[key] for key in keys]
        is_verified = rows["exact_effect"].notna().groupby(cells, dropna=False).transform("all")
        if not self._is_of_features:
            return means(rows[is_verified], keys, ["effect", "exact_effect"])
        is_active = (rows["effect"] != 0).groupby(cells, dropna=False).transform("any")
        return means(with_inactive(rows, rows[is_verified & is_active][keys]), keys, ["effect", "exact_effect"])

    @property
    def _estimator(self) -> Estimator:
        return ESTIMATORS[self.arguments.get("method", "exact")](self.arguments.get("steps", 1))

    @property
    def _is_of_features(self) -> bool:
        return bool(self.provenance.bases)

    @cached_property
    def _rows_and_keys(self) -> tuple[pd.DataFrame, list[str]]:
        return grouping.rows_and_keys(self.table, self._by_part)

    @property
    def _rows(self) -> pd.DataFrame:
        """The rows that the default summary averages. For features, they lack the zeros of the inactive ones."""
        return self._rows_and_keys[0]

    @property
    def _summary_keys(self) -> list[str]:
        return [*self._rows_and_keys[1], *super().columns.keys]

    def _rows_behind(self, summary_rows: pd.DataFrame) -> pd.DataFrame:
        cells = summary_rows[self._summary_keys]
        return with_inactive(self._rows, cells) if self._is_of_features else self._rows.merge(cells, on=list(cells))

    def _means(self, table: pd.DataFrame, keys: list[str], values: list[str]) -> pd.DataFrame:
        return means_with_inactive(table, keys, values) if self._is_of_features else means(table, keys, values)

    def _split_columns(self) -> list[str]:
        columns = super()._split_columns()
        return [*columns, "anchor"] if "span" in self.table else columns

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        if set(by) & set(CELL_COLUMNS):
            table = grouping.by_anchor(self.table) if "anchor" in by else grouping.by_position(self.table)
            keys = merged_keys(by, CELL_COLUMNS, always=["site", *super().columns.keys])
        else:
            table, keys = self._rows, merged_keys(by, self._summary_keys, always=self._summary_keys)
        summary = self._mean_effects(table, keys)
        if "position" in keys and "token" in self.table and "token" not in keys:
            tokens = self.table.drop_duplicates("position").set_index("position")["token"]
            summary.insert(keys.index("position") + 1, "token", summary["position"].map(tokens))
        return summary if self._estimator.is_exact else summary.assign(estimate=self._estimator.name)

    def _rows_for_display(self) -> pd.DataFrame:
        rows = grouping.largest_first(self.default_summary)
        return rows.drop(columns=["span", "part"]) if "anchor" in self._summary_keys else rows

    def _choose_leading_row(self) -> Hashable:
        return grouping.largest_first(self.default_summary).index[0]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self._rows_behind(self.default_summary.loc[[self._leading_row.name]])

    @cached_property
    def _test_of_finding(self) -> Pick:
        cells = self.default_summary[~grouping.has_few_groups(self.default_summary)]
        # The test flips the signs of groups, which cannot lift a cell's mean above the root mean square of its groups.
        # So of thousands of neurons or features, only the few that could rival the leading one need to be tested.
        standard_error = (cells["effect_high"] - cells["effect"]) / intervals.student(cells["n"])
        root_mean_square = np.sqrt(cells["effect"] ** 2 + standard_error.fillna(0) ** 2 * (cells["n"] - 1))
        is_rival = root_mean_square >= RIVAL_SHARE * cells["effect"].abs().max()
        is_rival |= cells.index.isin(root_mean_square.nlargest(2).index)
        return replace(largest_mean(self._rows_behind(cells[is_rival]), self._summary_keys, "effect"), among=len(cells))

    @property
    def _effect_noun(self) -> str:
        return "effect" if self._estimator.is_exact else "estimated effect"

    def _state_finding(self, row: pd.Series) -> str:
        effects = self.default_summary["effect"]
        if not effects.any():
            return self._state_no_effect()
        among = " among the places that most items have" if effects.abs().max() > abs(row["effect"]) else ""
        finding = f"The largest {self._effect_noun}{among} is that of {self._cell_in_words(row)}. "
        finding += self._state_outcome(row, "it")
        if "exact_effect" in self.table and len(verified := self.verification()):
            estimated, exact = verified["effect"].to_numpy(), verified["exact_effect"].to_numpy()
            error = np.linalg.norm(estimated - exact) / np.linalg.norm(exact) if exact.any() else np.nan
            finding += (
                f" Measured exactly, the top {len(verified)} cells show a relative error of {number(float(error))} "
                f"and a correlation of {number(float(pearson(estimated, exact)))}."
            )
        return finding

    def _cell_in_words(self, row: pd.Series) -> str:
        words = ".".join(str(row[key]) for key in ("site", "layer", "unit") if pd.notna(row.get(key)))
        if self._is_of_features:
            words = f"the feature {words}"
        if "token" in row:
            whose = ", in the first item" if self._rows_behind_finding()["token"].nunique() > 1 else ""
            words += f" at {quoted(row['token'])} (position {row['position']}{whose})"
        elif "part" in row:
            words += f" at {edit_words.part_in_words(row['span'], row['part'])}"
        else:
            words += f" at {edit_words.at_in_words(self.arguments.get('at', 'last'), self.records())}"
        if self.arguments.get("window", 1) > 1:
            words += f", with the layers around it in a window of {self.arguments['window']}"
        if "scale" in self.columns.keys:
            words += f", at scale {number(row['scale'])}"
        return words

    def _state_no_effect(self) -> str:
        items = counted(self._item_count, "item")
        if self.table["effect"].any():
            return f"In every cell the {self._effect_noun}s of the {items} cancel, so that their mean is zero."
        note = edit_words.unedited_note(self.arguments, self.records())
        return f"No cell has any {self._effect_noun}, over {items}.{note}"

    def _describe_procedure(self) -> str:
        arguments, records = self.arguments, self.records()
        kinds = and_list(arguments["sites"])
        if self._is_of_features:
            kinds = f"the features of {kinds}"
        tokens = edit_words.at_in_words(arguments["at"], records)
        sentences = [
            f"The sweep went over {kinds} in {layers_in_words(arguments['layers'])}, one site at a time, at {tokens}.",
            edit_words.edit_as_sentence(self._edit_in_words("the site")),
        ]
        if arguments.get("window", 1) > 1:
            sentences.append(f"Each edit took in a window of {arguments['window']} neighbouring layers.")
        sentences += [edit_words.effect_as_sentences(arguments, records), *self._estimator.sentences()]
        if arguments.get("verify"):
            sentences.append(f"The top {counted(arguments['verify'], 'cell')} were then measured exactly.")
        return " ".join(sentences) + edit_words.unedited_note(arguments, records)

    @property
    def _edit_in_title(self) -> str:
        edit = self.arguments["replace_with"]
        if edit in ("zero", "mean", "resample"):
            return f"{edit} ablation"
        direction = "necessity" if edit_words.patches_clean(self.arguments) else "sufficiency"
        if edit == "pair":
            return direction
        return f"edit: {edit}, {direction}" if self._has_sides else f"edit: {edit}"

    def _title(self) -> str:
        estimate = "" if self._estimator.is_exact else f", estimate by {self._estimator.name}"
        at = self.arguments["at"]
        tokens = {"each": "each token", "all": "all tokens", "last": "the last token"}.get(at, at)
        return f"Patching at {tokens} ({self._edit_in_title}{estimate})"

    def _draw(self) -> go.Figure:
        return self.draw_panels(fold_start=False)

    def draw_panels(self, fold_start: bool) -> go.Figure:
        """Draw the figure. With `fold_start`, a long start of the text that has no effect takes one column."""
        value_title = f"{self._effect_noun} ({edit_words.effect_unit(self.arguments)})"
        panels = SweepPanels(
            self.default_summary, self._rows, self._leading_row, value_title, self._is_of_features, fold_start
        )
        height = max(440, 200 + 12 * self.table["layer"].nunique())
        return panels.draw_into(self._new_figure(self._title(), panels.names, height=height))


class TraceResult(SweepResult):
    question = "Which clean activations restore a prompt that noise has corrupted?"
    _by_part = True
    # The noised run is the corrupt side, though the items have only one text.
    _has_sides = True

    def _edit_in_words(self, target: str, scale: float | None = None) -> str:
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
