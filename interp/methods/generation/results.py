"""The results of `generate`, which hold text that a model wrote, and the vectors that steered it."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError
from interp.plots import theme
from interp.plots.lettering import with_passages
from interp.results import description, edit_words
from interp.results.base import Columns, Result, merged_keys
from interp.results.compare import CompareResult
from interp.results.files import BySite
from interp.results.text import counted, direction_of, function_name, number, one_line, picked_doubt
from interp.stats import intervals
from interp.stats.picking import LEVEL, Pick, largest_mean
from interp.stats.statistics import means

MOST_SHOWN, LONGEST_PROMPT = 20, 400
METRIC_VALUES = ("effect", "metric_steered", "metric_unsteered")
HOW_TO_EDIT = ("at", "replace_with", "steps", "scale", "times", "vector")


class WithShift(Result):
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


def _metric_in_words(arguments: Mapping[str, Any]) -> str:
    """Such as "the metric is_french". It is empty if the texts were not measured."""
    if "look_for" in arguments:
        return f'the share of texts that match "{one_line(arguments["look_for"])}"'
    if arguments["metric"] is None:
        return ""
    name = function_name(arguments["metric"])
    return "the metric" if name == "<lambda>" else f"the metric {name}"


class GenerateComparison(CompareResult):
    """It compares the effects of two steerings. If either result steers no site, it compares the texts' metric."""

    probes = ("generate",)
    harmless_arguments = ("n",)

    def _differing_arguments(self, ignored: Sequence[str] = ()) -> list[str]:
        # How a site is edited means nothing in a call that names no site.
        both_steer = all(source.arguments["sites"] for source in self._sources)
        return super()._differing_arguments(ignored if both_steer else (*ignored, *HOW_TO_EDIT))

    @classmethod
    def side_by_side(
        cls, first: Result, second: Result, tables: Sequence[pd.DataFrame], scale: list[str]
    ) -> tuple[pd.DataFrame, list[str]]:
        if not _metric_in_words(first.arguments):
            raise InputError("Texts are compared by a number. Give both calls of generate one metric= or look_for=.")
        both_steer = first.arguments["sites"] and second.arguments["sites"]
        column, measure = ("effect", "effect") if both_steer else ("metric_steered", "metric")
        sides = [table.groupby(["id", *scale], sort=False)[column].mean() for table in tables]
        table = pd.concat(sides, axis=1, keys=["first", "second"], join="inner").reset_index()
        return table.assign(measure=measure)[["id", *scale, "measure", "first", "second"]], scale

    def _name_and_unit(self, value: str) -> tuple[str, str]:
        return value, ""

    def _subject(self, row: pd.Series) -> str:
        metric = _metric_in_words(self._sources[0].arguments)
        words = f"the effect on {metric}" if row["measure"] == "effect" else metric
        return f"{words} at scale {number(row['scale'])}" if "scale" in row else words


class GenerateResult(WithShift):
    """The table has each `prompt`, its `unsteered` and `steered` continuations, and whether steering `changed` it.
    There is a row for each item, for each `scale` if there are several, and for each of its `n` draws, which `draw`
    numbers from 0. A metric adds `metric_steered`, `metric_unsteered` and `effect`, which is the first minus the
    second, all in the metric's own unit. `side_by_side()` gives the texts alone. If an edited model writes and no site
    is steered, its text is `steered`, and there is no unsteered one.

    Example:
        >>> interp.generate(model, ["Once upon a"], max_tokens=4).table["unsteered"].tolist()
        [' time, the world']
        >>> interp.generate(model, pairs, "resid_post.9", max_tokens=2, metric=lambda text, item: item.answer in text)
    """

    question = "What does the model write, and what do these sites do to it?"
    comparison = GenerateComparison

    @classmethod
    def class_for(cls, meta: dict[str, Any]) -> type[Result]:
        if meta["arguments"].get("sites") != []:
            return cls
        return EditedModelTexts if meta.get("edits") else UnsteeredTexts

    @property
    def columns(self) -> Columns:
        keys = ("scale",) if isinstance(self.arguments.get("times"), list) else ()
        values = (*METRIC_VALUES, "changed") if self._metric else ("changed",)
        draw = ("draw",) if self._metric or self._n_draws > 1 else ()
        return Columns(keys, values, details=(*draw, "prompt", "unsteered", "steered"))

    def side_by_side(self) -> pd.DataFrame:
        """Give the texts, with a row for each item and draw, and a column for each way in which it was written.

        Returns: A table with `id`, `draw` if there are several, `prompt`, `unsteered`, and `steered` or a column for
            each scale, such as `scale 2`. An edited model has `edited` in place of `unsteered`.
        Example:
            >>> model, pairs = interp.load("openai-community/gpt2"), interp.datasets.ioi()[:2]
            >>> interp.generate(model, pairs, "resid_post.9", scale=[1, 2], max_tokens=2).side_by_side()
        """
        self.require_rows()
        keys = ["id", *self._draw_key]
        texts = self.table.drop_duplicates(keys)[[*keys, "prompt", *self._text_labels]].reset_index(drop=True)
        if self._summary_keys:
            del texts["steered"]
            for scale, rows in self.table.groupby("scale", sort=False):
                texts[f"scale {scale:.15g}"] = rows["steered"].to_numpy()
        return texts.rename(columns=self._text_labels)

    @property
    def _metric(self) -> str:
        return _metric_in_words(self.arguments)

    @property
    def _n_draws(self) -> int:
        return self.arguments.get("n", 1)

    @property
    def _draw_key(self) -> list[str]:
        return ["draw"] if self._n_draws > 1 else []

    @property
    def _text_labels(self) -> dict[str, str]:
        """The columns of texts that are shown, and what a reader is told that they hold."""
        return {"unsteered": "edited" if self.provenance.edits else "unsteered", "steered": "steered"}

    @property
    def measured_by(self) -> str:
        # The saved name of a function has a digest of its code, which tells two lambdas apart.
        return f"the metric {self.arguments['metric']}" if self.arguments["metric"] else self._metric or "no metric"

    def _name_and_unit(self, value: str) -> tuple[str, str]:
        return (value, "") if value in METRIC_VALUES else super()._name_and_unit(value)

    # The summary.

    @cached_property
    def _is_yes_or_no(self) -> bool:
        """Whether the metric is always 0 or 1, so that its means are shares."""
        return bool(self._metric) and self.table.filter(METRIC_VALUES[1:]).isin([0, 1]).all(axis=None)

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        shares = ["changed", *METRIC_VALUES[1:]] if self._is_yes_or_no else ["changed"]
        summary = means(self.table, merged_keys(by, self._summary_keys), self.columns.values, shares)
        return _with_bounded_effect(summary) if self._is_yes_or_no and self.arguments["sites"] else summary

    def _choose_leading_row(self) -> Hashable:
        # Of scales with the same effect, it is the one that changed most texts.
        by_change = self.default_summary.sort_values("changed", ascending=False, kind="stable")
        return by_change[self._main_value].abs().idxmax()

    @cached_property
    def _test_of_finding(self) -> Pick:
        if self._metric and self._summary_keys:
            return largest_mean(self.table, self._summary_keys, "effect")
        return Pick(float("nan"), 1)

    def overview(self) -> pd.DataFrame:
        """Without a metric, give the texts themselves, which say more than the share of them that changed."""
        if self._metric:
            names = {f"metric_{column}": f"metric_{label}" for column, label in self._text_labels.items()}
            renamed = {old + end: new + end for old, new in names.items() for end in ("", "_low", "_high")}
            return super().overview().rename(columns=renamed)
        columns = ["id", *self._summary_keys, *self._draw_key, "prompt", *self._text_labels]
        return self.table[columns].rename(columns=self._text_labels)

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        return {"The texts": self._draw_texts()} if self._metric else {}

    # The sentences.

    def _edit_in_words(self, scale: float | None = None) -> str:
        # A text that `on=` gives is recorded as both sides of a pair.
        pairs = [
            record
            for record in self.records()
            if record.get("corrupt", "") != record.get("clean") or "corrupt_prefill" in record
        ]
        target = edit_words.sites_in_words(self.provenance)
        return edit_words.edit_in_words(self.arguments, edit_words.has_sides(pairs), target=target, times=scale)

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        times = f" {self._n_draws:,} times" if self._n_draws > 1 else ""
        sentences = [
            f"The model continued each text{times} for up to {counted(arguments['max_tokens'], 'token')}, "
            f"{description.decoding_in_words(arguments)}.",
            self._describe_edit(),
        ]
        if self._metric:
            sentences.append(f"The continuations, without their prompts, were measured by {self._metric}.")
        if self._metric and arguments["sites"]:
            sentences.append("An effect is the value with the edit minus the value without it.")
        return " ".join(sentences)

    def _describe_edit(self) -> str:
        edit = "a further edit" if self.provenance.edits else "an edit"
        paired = ", using the same random numbers" if self.arguments["temperature"] else ""
        return f"It did so as it is and with {edit}{paired}. {edit_words.edit_as_sentence(self._edit_in_words())}"

    def _describe_statistics(self) -> str:
        sentences = []
        if self._n_draws > 1:
            sentences.append("An item's draws belong to its group.")
        if not self.table.empty and self._has_joined_groups:
            sentences.append("Items with the same prompt got the same text, so they were put in one group.")
        if self._metric:
            sentences.append(description.MEAN_INTERVALS)
        if self.arguments["sites"] and not self.table.empty and self._is_yes_or_no:
            sentences.append(
                "The effect's interval was cut at -1 and 1, and widened by Clopper and Pearson's bound where all "
                "groups had the same effect."
            )
        if self.arguments["sites"] or (not self.table.empty and self._is_yes_or_no):
            sentences.append(
                "A share of the continuations has a 95% Clopper-Pearson interval, with each group as one trial."
            )
        if self._metric and self._summary_keys:
            sentences.append(description.picking_in_words("effect"))
        return " ".join(sentences) if self._metric or self.arguments["sites"] else ""

    @property
    def _has_joined_groups(self) -> bool:
        given = {record["id"]: record.get("group", record["id"]) for record in self.records()}
        return bool((self.table["id"].map(given) != self.table["group"]).any())

    def _value_in_words(self, row: pd.Series, name: str, unit: str = "") -> str:
        draws = f", with {self._n_draws:,} draws of each item" if self._n_draws > 1 else ""
        return super()._value_in_words(row, name, unit) + draws

    def _state_finding(self, row: pd.Series) -> str:
        edit = self._edit_in_words(row["scale"] if self._summary_keys else None)
        rows, n_scales = self._rows_behind_finding(), len(self.default_summary)
        changed = f"changed {rows['changed'].sum():,.0f} of {counted(len(rows), 'continuation')}."
        if self._metric and n_scales > 1 and not self.default_summary["effect"].any():
            sentences = [
                f"{self._edit_in_words()} has no mean effect on {self._metric} at any of these scales. "
                f"At scale {number(row['scale'])}, the effect is {self._value_in_words(row, 'effect')}, and the edit "
                f"{changed}"
            ]
        elif self._metric:
            sentences = [self._state_effect(row, edit), f"The edit {changed}"]
            if n_scales > 1:
                sentences.insert(0, f"The strongest of the {n_scales} scales is {number(row['scale'])}.")
        else:
            sentences = [f"{edit} {changed}"]
            if pd.notna(row["changed_low"]):
                sentences.append(f"The share that changed is {self._value_in_words(row, 'changed')}.")
            if n_scales > 1:
                sentences.append(f"It was picked from {n_scales} scales, none of which changed more.")
        if self.provenance.edits:
            sentences.append("The model's own edits were made in every text.")
        return " ".join(sentences)

    def _state_effect(self, row: pd.Series, edit: str) -> str:
        pick, direction = self._test_of_finding, direction_of(row, "effect")
        if pick.among > 1 and pd.notna(row["effect_low"]) and not pick.p < LEVEL:
            direction = 0
        verb = {1: "raises", -1: "lowers", 0: "has no clear effect on"}[direction]
        return (
            f"{edit} {verb} {self._metric}, which is {number(row['metric_steered'])} with the edit and "
            f"{number(row['metric_unsteered'])} without. The mean effect is {self._value_in_words(row, 'effect')}."
            f"{picked_doubt(row, 'effect', pick, 'scale')}"
        )

    # The figures.

    @property
    def _axis_title(self) -> str:
        """A regular expression may be too long for an axis."""
        return "the share of texts that match" if "look_for" in self.arguments else theme.literal(self._metric)

    def _draw(self) -> go.Figure:
        if not self._metric:
            return self._draw_texts()
        if self._summary_keys:
            return self._draw_by_scale()
        figure = self._new_figure(
            "The texts' metric, and the effect", ["metric", "effect"], across=True, column_widths=[2, 1]
        )
        by_item = self._add_metric_boxes(figure)
        theme.add_box(figure, by_item["effect"], by_item["id"], "effect", 3, col=2)
        theme.add_mean(figure, self._leading_row, "effect", "effect", col=2)
        return figure.update_yaxes(rangemode="tozero", col=2)

    def _draw_by_scale(self) -> go.Figure:
        points = self.default_summary[["scale", "effect", "effect_low", "effect_high"]].copy()
        if points["scale"].min() < 0 < points["scale"].max() and (points["scale"] != 0).all():
            # A scale of 0 has no effect, so the line from a negative scale to a positive one must pass through there.
            points.loc[len(points)] = 0.0
        figure = self._new_figure("The effect at each scale")
        theme.add_line(figure, points.sort_values("scale"), "scale", "effect", "", 0, lead=self._leading_row)
        figure.update_yaxes(title=f"effect on {self._axis_title}", rangemode="tozero")
        return figure.update_xaxes(title="scale")

    def _add_metric_boxes(self, figure: go.Figure) -> pd.DataFrame:
        """Draw the items' means for each kind of text, and give those means."""
        by_item = self.table.groupby("id", sort=False)[list(self.columns.values)].mean().reset_index()
        for index, (column, label) in enumerate(self._text_labels.items()):
            theme.add_box(figure, by_item[f"metric_{column}"], by_item["id"], label, index)
        figure.update_yaxes(title=self._axis_title, col=1).update_xaxes(title="text", col=1)
        return by_item

    def _draw_texts(self) -> go.Figure:
        texts, passages = self.side_by_side(), []
        for _, row in texts[:MOST_SHOWN].iterrows():
            name = f"{row['id']}, draw {row['draw']}" if self._draw_key else row["id"]
            prompt = row["prompt"]
            passages.append(
                (name, f"…{prompt[-LONGEST_PROMPT:]}" if len(prompt) > LONGEST_PROMPT else prompt, theme.MUTED)
            )
            for index, (label, text) in enumerate(row.drop(["id", *self._draw_key, "prompt"]).items()):
                passages.append((label, text, theme.COLOURS[0] if index else theme.INK))
        if len(texts) > MOST_SHOWN:
            more = counted(len(texts) - MOST_SHOWN, "more draw" if self._draw_key else "more item")
            passages.append(("", f"The table has {more}.", theme.MUTED))
        title = "Continuations, without and with steering" if self.arguments["sites"] else "Continuations"
        return with_passages(self._new_figure(title), passages)


def _with_bounded_effect(summary: pd.DataFrame) -> pd.DataFrame:
    """Mend Student's interval of the effect on a yes-or-no metric, which lies between -1 and 1.

    Where all groups agree, that interval has no width. Yet they leave room for a share of others, with any effect.
    """
    effect, is_edited = summary["effect"], summary.get("scale", 1) != 0
    all_agree = np.isclose(summary["effect_low"], summary["effect_high"]) & is_edited
    _, exceptions = intervals.of_share(np.zeros(len(summary)), summary["n"].to_numpy())
    return summary.assign(
        effect_low=summary["effect_low"].mask(all_agree, effect - exceptions * (1 + effect)).clip(lower=-1),
        effect_high=summary["effect_high"].mask(all_agree, effect + exceptions * (1 - effect)).clip(upper=1),
    )


class UnsteeredTexts(GenerateResult):
    """The result of a call that steers no site, so that each draw has one text."""

    question = "What does the model write?"
    _column, _label = "unsteered", "unsteered"

    @property
    def _text_labels(self) -> dict[str, str]:
        return {self._column: self._label}

    @property
    def _main_value(self) -> str:
        return f"metric_{self._column}" if self._metric else "changed"

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary.index[0]

    def _claim(self) -> None:
        return None

    def _rows_for_display(self) -> pd.DataFrame:
        return self.default_summary.filter(regex=f"^n$|^{self._main_value}")

    def _describe_edit(self) -> str:
        return "Nothing was edited."

    def _state_writing(self, texts: str) -> str:
        return f"The model continued {texts}, with no site steered."

    def _state_finding(self, row: pd.Series) -> str:
        times = f" {self._n_draws:,} times each" if self._n_draws > 1 else ""
        finding = self._state_writing(counted(self._item_count, "text") + times)
        if self._metric:
            finding += f" On average, {self._metric} is {self._value_in_words(row, self._main_value)}."
        return finding

    def _draw(self) -> go.Figure:
        if not self._metric:
            return self._draw_texts()
        figure = self._new_figure("The texts' metric")
        self._add_metric_boxes(figure)
        theme.add_mean(figure, self._leading_row, self._main_value, self._label)
        return figure


class EditedModelTexts(UnsteeredTexts):
    """The same for an edited model. It wrote no unsteered text, so nothing is set against one."""

    question = "What does the edited model write?"
    _column, _label = "steered", "edited"

    @property
    def columns(self) -> Columns:
        of_steering, values = super().columns, ("metric_steered",) if self._metric else ()
        others = tuple(name for name in of_steering.values if name not in values)
        return Columns(values=values, details=(*of_steering.details, *others))

    def items(self) -> pd.DataFrame:
        """The items' texts, each with its metric and the highest first, or without a metric with its continuation."""
        return super().items() if self._metric else self.side_by_side()

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        if self._metric:
            return super()._summarise(by)
        groups = self.table.groupby(by or np.zeros(len(self.table)), dropna=False, sort=False)["group"]
        return groups.nunique().to_frame("n").reset_index(drop=not by)

    def _describe_edit(self) -> str:
        return "It made its own edits at every token."

    def _state_writing(self, texts: str) -> str:
        return f"The edited model continued {texts}."
