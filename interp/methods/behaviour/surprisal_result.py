"""Surprisal by region and condition, or word by word; contrasts; and a suite's predictions."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked, listed
from interp.errors import InputError, InterpWarning, require_count, warn
from interp.methods.behaviour import design, formulas
from interp.plots import theme
from interp.plots.shading import Shaded, add_shaded_tokens
from interp.results.base import By, Columns, Result, merged_keys, rows_of
from interp.results.text import counted, interval, listing, number, picked_doubt, quoted
from interp.stats.picking import LEVEL, highest_against_average
from interp.stats.statistics import means
from interp.stimuli.regions import Passage, Piece, in_conditions, region_named, region_numbers, require_conditions

KEYS = ("suite", "condition", "region")
FIRST_PIECES, MOST_PIECES = 80, 5000


class SurprisalResult(Result):
    """The table has a row for each `piece` of a text, with its `item`, `condition`, `region`, `text` and `n_tokens`.
    Its `surprisal`, and the `entropy` before its first token, are in bits. The summary averages the surprisal.

    Example:
        >>> interp.surprisal(model, ["The old man the boats."]).table["surprisal"].round(1).tolist()
        [4.7, 11.1, 4.9, 10.4, 26.0]
    """

    question = "How unexpected is each part of the text?"
    columns = Columns(KEYS, values=("surprisal", "entropy"), details=("piece", "item", "text", "n_tokens"))
    _scores_tokens = True

    @cached_property
    def _passages(self) -> dict[str, Passage]:
        """The texts that the table has, by id."""
        done = set(self.table["id"])
        return {record["id"]: _passage(record) for record in self.records() if record["id"] in done}

    @cached_property
    def _pieces(self) -> pd.DataFrame:
        """The table in reading order, with each region under its unique name."""
        order = {name: index for index, name in enumerate(self._passages)}
        rows = self.table.iloc[np.lexsort([self.table["piece"], self.table["id"].map(order)])]
        if "region" not in rows:
            return rows
        return rows.assign(region=[piece.region for text in self._passages.values() for piece in text.pieces])

    @cached_property
    def _summary_keys(self) -> list[str]:
        keys = [name for name in KEYS if name in self.table]
        return [name for name in keys if name != "suite" or self.table["suite"].nunique() > 1]

    @property
    def _item_count(self) -> int:
        return len({(text.suite, text.item) for text in self._passages.values()})

    def _rows_to_average(self, by: Sequence[str] = ()) -> pd.DataFrame:
        """Give a row for each region of each text, or without regions for each piece that is not empty."""
        if "region" not in self.table:
            return self._pieces[self._pieces["text"].str.strip() != ""]
        regions = self._pieces.groupby(list(dict.fromkeys(["id", "group", *self._summary_keys, *by])), sort=False)
        rows = regions[["surprisal", "n_tokens"]].sum(skipna=False)
        rows["text"] = regions["text"].agg(lambda pieces: " ".join(" ".join(pieces).split()))
        return rows.drop(columns=set(by) & {"text", "n_tokens"}).reset_index()

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        return means(self._rows_to_average(by), merged_keys(by, self._summary_keys), ["surprisal"])

    @checked()
    def contrast(
        self, weights: Mapping[str, float], region: str | int | Iterable[str | int] | None = None, *, by: By = None
    ) -> pd.DataFrame:
        """Weight each item's surprisals by condition and add them up, and give the mean over groups, in bits.

        Args:
            weights: a number for each condition. They must sum to zero, unless every condition is named.
            region: a name or a number, or several to add up. By default, a row for each region, or for the whole text.
            by: columns that tell items apart, such as a verb's class.
        """
        self.require_rows()
        passages = list(self._passages.values())
        weights = _checked_weights(weights, passages)
        items = in_conditions(passages, list(weights))
        columns = [] if by is None else listed("by", by)
        for name in columns:
            if any(name not in texts[0].extra or len({t.extra.get(name) for t in texts}) > 1 for texts in items):
                raise InputError(f'A contrast cannot go by "{name}", which is not one value in all of an item\'s rows.')

        def row(texts: Sequence[Passage], label: str, regions: Sequence[str | int]) -> dict[str, Any]:
            values = [sum(self._surprisal_in(text, region) for region in regions) for text in texts]
            labels = {name: texts[0].extra[name] for name in columns} | {"region": label, "group": texts[0].group}
            return labels | {"estimate": np.dot(values, list(weights.values()))}

        if region is None:
            rows_by_region: dict[str, list[dict[str, Any]]] = {}
            for texts in items:
                for name in texts[0].regions:
                    if all(name in text.regions for text in texts):
                        rows_by_region.setdefault(name, []).append(row(texts, name, [name]))
            rows = list(chain(*rows_by_region.values()))
            table = pd.DataFrame(rows or [row(texts, "all", ["*"]) for texts in items])
        else:
            regions, first = listed("region", region), items[0][0]
            # "*" is the whole text, so it overlaps with any other region.
            names = {region_named(region_numbers(first), each, first.where) for each in regions if each != "*"}
            if len(regions) > 1 and len(names) < len(regions):
                raise InputError(f"The regions {', '.join(map(str, regions))} overlap, so one would be added twice.")
            table = pd.DataFrame(row(texts, " + ".join(map(str, regions)), regions) for texts in items)
            if missing := table["estimate"].isna().sum():
                warn(f"{missing} of {len(table)} items have no surprisal in that region, and are left out.")
        summary = means(table, list(dict.fromkeys([*columns, "region"])), ["estimate"])
        return summary[[*summary.columns.drop("n"), "n"]]

    @cached_property
    def _surprisals(self) -> dict[str, np.ndarray]:
        return {name: rows.to_numpy() for name, rows in self._pieces.groupby("id", sort=False)["surprisal"]}

    def _surprisal_in(self, text: Passage, region: str | int) -> float:
        if region == "*":
            return float(self._surprisals[text.id].sum())
        name = region_named(region_numbers(text), region, text.where)
        return float(self._surprisals[text.id][[piece.region == name for piece in text.pieces]].sum())

    @checked()
    def predictions(self, prediction: int | str = 0) -> pd.DataFrame:
        """Say for each item whether a suite's prediction holds.

        Args:
            prediction: which of the suite's, from 0; or a formula of your own, such as "(verb;%a%) > (verb;%b%)".
        """
        self.require_rows()
        suites: dict[str, dict[str, dict[str, Passage]]] = {}
        for text in self._passages.values():
            suites.setdefault(text.suite, {}).setdefault(text.item, {})[text.condition] = text
        frames = []
        for suite, items in suites.items():
            first_texts = [next(iter(by_condition.values())) for by_condition in items.values()]
            formula = prediction if isinstance(prediction, str) else _nth_formula(first_texts[0], prediction)
            correct = formulas.evaluate_formula(formula, partial(self._surprisal_by_item, list(items.values())))
            groups = [text.group for text in first_texts]
            frames.append(pd.DataFrame({"suite": suite, "item": list(items), "correct": correct, "group": groups}))
        table = pd.concat(frames, ignore_index=True)
        if unknown := list(table["item"][table["correct"].isna()]):
            warn(f"There is no verdict on the items {listing(unknown, 20)}: each lacks a condition or a surprisal.")
        return table.astype({"correct": "boolean" if unknown else bool})

    def _surprisal_by_item(self, items: list[dict[str, Passage]], region: str, condition: str) -> np.ndarray:
        if not any(condition in item for item in items):
            raise InputError(f'There is no condition "{condition}". The conditions are: {", ".join(items[0])}.')
        key = int(region) if region.isdecimal() and len(region) < 10 else region
        return np.array([self._surprisal_in(item[condition], key) if condition in item else np.nan for item in items])

    @checked()
    def text_figure(self, item: str | int | None = None, condition: str | None = None) -> go.Figure:
        """Draw the text of one `item` and `condition`, by default the first, with each piece shaded by surprisal."""
        self.require_rows()
        item = None if item is None else str(item)
        for text in self._passages.values():
            if item in (None, text.item, text.id) and condition in (None, text.condition, text.id):
                return self._draw_text(text, MOST_PIECES)
        raise InputError(f"No text has that item and condition. The texts are: {listing(list(self._passages))}.")

    def _draw_text(self, text: Passage, most: int) -> go.Figure:
        part = f", its first {most} pieces" if len(text.pieces) > most else ""
        figure = self._new_figure(f"Surprisal in text {text.id}{part}")
        words = [piece.join + piece.text for piece in text.pieces[:most]]
        return add_shaded_tokens(figure, [Shaded("", words, self._surprisals[text.id][:most])], "surprisal (bits)")

    @cached_property
    def _design(self) -> design.Headline | None:
        return design.find_headline(self._rows_to_average(), self._passages) if "condition" in self.table else None

    def _compared_rows(self, difference: design.Contrast) -> list[pd.Series]:
        """Give the summary's rows of the higher condition and of the lower one."""
        keys = [pd.Series(difference.area._asdict() | {"condition": name}) for name in difference.conditions]
        return [rows_of(self.default_summary, key, self._summary_keys).astype(object).iloc[0] for key in keys]

    def _choose_leading_row(self) -> Hashable:
        if self._design is not None:
            return self._compared_rows(self._design.difference)[0].name
        rows = self._common_regions()
        return rows["surprisal"].idxmax() if len(rows) else self.default_summary.index[0]

    def _common_regions(self) -> pd.DataFrame:
        """Give the summary without the regions that under half of their suite's items have."""
        rows = self.default_summary.dropna(subset="surprisal")
        most = rows.groupby("suite")["n"].transform("max") if "suite" in rows else rows["n"].max()
        return rows[rows["n"] >= most / 2]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return rows_of(self._rows_to_average(), self._leading_row, self._summary_keys)

    def _support_by_item(self, values: pd.Series) -> pd.Series:
        return values

    def items(self) -> pd.DataFrame:
        """The texts that the finding is about, the strongest first.

        Where the finding compares two conditions, these are the texts of the higher one. `other_text` is the same item
        in the lower one, and `difference`, by which they are sorted, is the first's surprisal less the second's.
        """
        items = super().items()
        if self._design is None or not self._design.difference.paired:
            return items
        _, lower = self._compared_rows(self._design.difference)
        in_lower = rows_of(self._rows_to_average(), lower, self._summary_keys).groupby("id")["surprisal"].mean()
        lower_texts = {self._passages[name].item: self._passages[name] for name in in_lower.dropna().index}
        paired = items[[self._passages[name].item in lower_texts for name in items["id"]]]
        if paired.empty:
            # The two conditions are in the same groups, but in different items.
            return items
        partners = [lower_texts[self._passages[name].item] for name in paired["id"]]
        difference = paired["surprisal"] - in_lower[[text.id for text in partners]].to_numpy()
        paired = paired.assign(other_text=[text.text for text in partners], difference=difference)
        return paired.sort_values("difference", ascending=False, kind="stable", ignore_index=True)

    def _claim(self) -> tuple[str, float] | None:
        """Neither a surprisal nor the accuracy of a suite's predictions has a baseline to be tested against."""
        return None

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        corrected = " The probability that a word ends was counted for that word." if arguments["correction"] else ""
        return (
            f"{self._no_edit} Each text was tokenised whole, and a token counted for the region or word that it "
            f"ends in. Surprisal is in bits, summed over those tokens.{corrected} A text of more than "
            f"{arguments['window']:,} tokens was read in windows of that length, {arguments['stride']:,} tokens apart."
        )

    def _describe_statistics(self) -> str:
        intervals = super()._describe_statistics()
        if self.table.empty or self._design is None:
            return intervals
        among = self._design.difference.pick.among
        if among < 2:
            return f"{intervals} The difference between the conditions was tested by a t-test."
        picking = f"allowing for all {counted(among, 'comparison')} that it was picked from"
        return f"{intervals} The largest difference between two conditions was tested {picking}."

    def _state_finding(self, row: pd.Series) -> str:
        if pd.isna(row["surprisal"]):
            return "No piece has a surprisal."
        unit = "bits summed over tokens" if "region" in row else "bits per piece summed over its tokens"
        stated = self._value_in_words(row, "surprisal", unit)
        if self._design is not None:
            _, lower = self._compared_rows(self._design.difference)
            return self._design.in_words(stated, interval(lower, "surprisal")) + self._state_accuracy()
        suite = f" of {row['suite']}" if "suite" in row else ""
        if "region" in row:
            region = f"the region {quoted(row['region'])}{suite}"
            return self._state_highest_region(region, stated) + self._state_accuracy()
        rows = self._rows_behind_finding()
        top = rows.loc[rows["surprisal"].idxmax()]
        return (
            f"The mean surprisal{suite} is {stated}. Of {counted(len(rows), 'piece')}, the most surprising is "
            f"{quoted(top['text'][:60])} in text {top['id']}, at {number(top['surprisal'])} bits."
        )

    def _state_highest_region(self, region: str, stated: str) -> str:
        """Without conditions to compare, regions are compared with one another."""
        keys, regions = self._summary_keys, self._common_regions()
        if len(regions) == 1:
            return f"In {region}, surprisal is {stated}."
        pick = highest_against_average(self._rows_to_average().merge(regions[keys]), keys, "surprisal")
        if pick.p < LEVEL:
            opening = f"Surprisal is highest in {region}"
        else:
            opening = f"No region is clearly above the average of all. The highest is {region}"
        # Zero is no baseline for a surprisal, so only the test says whether this one stands out.
        return f"{opening}: {stated}.{picked_doubt(self._leading_row, 'surprisal', pick, 'region', chance=-np.inf)}"

    def _accuracy(self, by: Sequence[str] = ()) -> pd.DataFrame | None:
        return None if self._verdicts is None else means(self._verdicts, by, ["accuracy"], shares=["accuracy"])

    @cached_property
    def _verdicts(self) -> pd.DataFrame | None:
        """Whether each item's first prediction holds, as its `accuracy`, or None if some item has no verdict."""
        if self.partial or not all(text.predictions for text in self._passages.values()):
            return None
        with warnings.catch_warnings(action="error", category=InterpWarning), suppress(InputError, InterpWarning):
            return self.predictions().rename(columns={"correct": "accuracy"}).astype({"accuracy": float})
        return None

    def _state_accuracy(self) -> str:
        if (accuracy := self._accuracy()) is None:
            return ""
        whose = "their suite's" if "suite" in self._summary_keys else "the suite's"
        share = interval(accuracy.iloc[0], "accuracy")
        return f" The share of items for which {whose} first prediction holds is {share}."

    def _ranking_value(self) -> tuple[str, pd.Series]:
        accuracy = self._accuracy()
        return super()._ranking_value() if accuracy is None else ("accuracy", accuracy.astype(object).iloc[0])

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        accuracy = self._accuracy(["suite"])
        return {} if accuracy is None else {"The first prediction": accuracy}

    def _draw(self) -> go.Figure:
        summary, lead, texts = self.default_summary, self._leading_row, list(self._passages.values())
        if "region" not in summary and "condition" not in summary:
            return self._draw_text(texts[0], FIRST_PIECES)
        x = "region" if "region" in summary else "condition"
        title = f"Surprisal by {x}"
        if "suite" in summary:
            summary = summary[summary["suite"] == lead["suite"]]
            title += f" in {lead['suite']}"
        figure = self._new_figure(title)
        has_both = "region" in summary and "condition" in summary
        series = summary.groupby("condition", sort=False) if has_both else [("", summary)]
        for index, (name, rows) in enumerate(series):
            theme.add_points(figure, rows, rows[x], "surprisal", name, index, lead=lead)
        # The text with the most regions gives their order.
        fullest = max(texts, key=lambda text: (text.suite == lead.get("suite"), len(text.regions)))
        order = [theme.literal(name) for name in fullest.regions] if x == "region" else None
        unit = "bits" if x == "region" else "bits per piece"
        return figure.update_xaxes(title=x, categoryarray=order).update_yaxes(title=f"surprisal ({unit})")


def _checked_weights(weights: Mapping[str, float], texts: list[Passage]) -> dict[str, float]:
    """Give the weights that are not zero, by the conditions' names."""
    named = {str(name): float(weight) for name, weight in weights.items()}
    if len(named) < len(weights) or not any(named.values()):
        raise InputError('Give each condition one number as its weight, as in {"a": 1, "b": -1}.')
    require_conditions(texts, list(named))
    suites = {text.suite for text in texts if text.condition in named}
    designed = dict.fromkeys(text.condition for text in texts if text.suite in suites)
    left_out = [name for name in designed if name not in named]
    total = sum(named.values())
    if left_out and abs(total) > 1e-6 * max(map(abs, named.values())):
        raise InputError(
            f"The weights sum to {total:g} and leave out {listing([quoted(name) for name in left_out])}, so the result "
            "would not be a difference. If a condition was forgotten, give it its weight. If this sum is meant, name "
            f'every condition, with 0 for those that do not count, as in {{…, "{left_out[0]}": 0}}.'
        )
    return {name: weight for name, weight in named.items() if weight}


def _passage(record: Mapping[str, Any]) -> Passage:
    """Make a text again from its saved record."""
    pieces = []
    for region, region_number, row, join, cells in record["pieces"]:
        pieces.append(Piece(cells["text"].strip(), join, region, region_number, row, cells))
    suite, item, condition, group = (record.get(name, "") for name in ("suite", "item", "condition", "group"))
    return Passage(suite, item, condition, group, tuple(pieces), tuple(record["predictions"]), f"Text {record['id']}")


def _nth_formula(text: Passage, index: int) -> str:
    if not text.predictions:
        raise InputError('These texts came without predictions. Give a formula, as in prediction="(2;%a%) > (2;%b%)".')
    require_count("prediction", index, least=0, most=len(text.predictions) - 1)
    return text.predictions[index]
