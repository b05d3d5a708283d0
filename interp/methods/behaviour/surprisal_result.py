"""Surprisal by region and condition, or word by word; contrasts; and a suite's predictions."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked, listed
from interp.errors import InputError, InterpWarning, require_count, warn
from interp.methods.behaviour import design, formulas
from interp.plots import theme
from interp.plots.shading import NARROW, WIDE, shaded
from interp.results.base import By, Result, merged_keys, rows_of
from interp.results.columns import Columns
from interp.results.text import counted, interval, listing, number, picked_doubt, quoted
from interp.stats.picking import LEVEL, highest_against_average
from interp.stats.statistics import means
from interp.stimuli.regions import Passage, Piece, in_conditions, region_named, region_numbers, require_conditions

FIRST_PIECES, MOST_PIECES = 80, 5000
_summed = partial(pd.api.typing.SeriesGroupBy.sum, skipna=False)


class SurprisalResult(Result):
    question = "How unexpected is each part of the text?"
    columns = Columns(
        keys=("suite", "condition", "region"),
        values=("surprisal", "entropy"),
        details=("piece", "item", "text", "n_tokens"),
    )
    _scores_tokens = True

    @cached_property
    def _passages(self) -> dict[str, Passage]:
        """By id, those texts that the table has."""
        done = set(self.table["id"])
        return {record["id"]: _passage(record) for record in self.records() if record["id"] in done}

    @cached_property
    def _rows(self) -> pd.DataFrame:
        """The table in reading order, with each region under its unique name."""
        order = {name: index for index, name in enumerate(self._passages)}
        rows = self.table.iloc[np.lexsort([self.table["piece"], self.table["id"].map(order)])]
        if "region" not in self._summary_keys:
            return rows
        return rows.assign(region=[own.region for text in self._passages.values() for own in text.pieces])

    @cached_property
    def _summary_keys(self) -> list[str]:
        keys = [name for name in self.columns.keys if name in self.table]
        return [name for name in keys if name != "suite" or self.table["suite"].nunique() > 1]

    @property
    def _item_count(self) -> int:
        return len({(text.suite, text.item) for text in self._passages.values()})

    def _units(self, by: list[str]) -> pd.DataFrame:
        """What is averaged: each text's regions, or without regions its pieces that are not empty."""
        if "region" not in self._summary_keys:
            return self._rows[self._rows["text"].str.strip() != ""]
        cells = self._rows.groupby(list(dict.fromkeys(["id", "group", *self._summary_keys, *by])), sort=False)
        sums = {name: _summed(cells[name]) for name in ("surprisal", "n_tokens")}
        return (
            pd.DataFrame(sums | {"text": cells["text"].agg(lambda own: " ".join(" ".join(own).split()))})
            .drop(columns=set(by) & {"text", "n_tokens"})
            .reset_index()
        )

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        return means(self._units(by), merged_keys(by, self._summary_keys), ["surprisal"])

    @checked()
    def contrast(
        self, weights: Mapping[str, float], region: str | int | Iterable[str | int] | None = None, *, by: By = None
    ) -> pd.DataFrame:
        """Item by item, the conditions' surprisals times their weights, summed; and its mean over groups, in bits.

        Args:
            weights: by condition. They must sum to zero, unless every condition is named.
            region: a name or a number, or several to add up. By default, a row for each region, or for the whole text.
            by: columns that tell items apart, such as a verb's class.
        """
        self.require_rows()
        weights = _checked_weights(weights, list(self._passages.values()))
        items = in_conditions(list(self._passages.values()), list(weights))
        columns = [] if by is None else listed("by", by)
        for name in columns:
            if any(name not in texts[0].extra or len({t.extra.get(name) for t in texts}) > 1 for texts in items):
                raise InputError(f'A contrast cannot go by "{name}", which is not one value in all of an item\'s rows.')
        if region is None:
            wanted = {
                name: [name] for texts in items for name in texts[0].regions if all(name in t.regions for t in texts)
            }
        else:
            wanted = {" + ".join(map(str, listed("region", region))): listed("region", region)}
            _require_each_once(listed("region", region), items[0][0])
        rows = []
        for label, regions in (wanted or {"all": ["*"]}).items():
            for texts in items:
                if region is not None or label == "all" or all(label in text.regions for text in texts):
                    values = [sum(self._surprisal_of(text, own) for own in regions) for text in texts]
                    labels = {name: texts[0].extra[name] for name in columns} | {"region": label}
                    rows.append(labels | {"group": texts[0].group, "estimate": np.dot(values, list(weights.values()))})
        table = pd.DataFrame(rows)
        if region is not None and (missing := table["estimate"].isna().sum()):
            warn(f"{missing} of {len(table)} items have no surprisal in that region, and are left out.")
        summary = means(table, list(dict.fromkeys([*columns, "region"])), ["estimate"])
        return summary[[*summary.columns.drop("n"), "n"]]

    @cached_property
    def _values(self) -> dict[str, np.ndarray]:
        return {name: rows.to_numpy() for name, rows in self._rows.groupby("id", sort=False)["surprisal"]}

    def _surprisal_of(self, text: Passage, region: str | int) -> float:
        if region == "*":
            return float(self._values[text.id].sum())
        name = region_named(region_numbers(text), region, text.where)
        return float(self._values[text.id][[piece.region == name for piece in text.pieces]].sum())

    @checked()
    def predictions(self, prediction: int | str = 0) -> pd.DataFrame:
        """Whether a suite's prediction holds, for each item.

        Args:
            prediction: which of the suite's, from 0; or a formula of your own, such as "(verb;%a%) > (verb;%b%)".
        """
        self.require_rows()
        suites: dict[str, dict[str, dict[str, Passage]]] = {}
        for text in self._passages.values():
            suites.setdefault(text.suite, {}).setdefault(text.item, {})[text.condition] = text
        frames = []
        for suite, items in suites.items():
            firsts = [next(iter(own.values())) for own in items.values()]
            correct = formulas.evaluate(_formula(firsts[0], prediction), partial(self._looked_up, list(items.values())))
            frames.append(
                pd.DataFrame(
                    {"suite": suite, "item": list(items), "correct": correct, "group": [own.group for own in firsts]}
                )
            )
        table = pd.concat(frames, ignore_index=True)
        if len(unknown := table[table["correct"].isna()]):
            warn(
                f"There is no verdict on the items {listing(list(unknown['item']), 20)}: each lacks a condition or "
                f"a surprisal."
            )
        return table.astype({"correct": "boolean" if len(unknown) else bool})

    def _looked_up(self, items: list[dict[str, Passage]], region: str, condition: str) -> np.ndarray:
        if not any(condition in own for own in items):
            raise InputError(f'There is no condition "{condition}". The conditions are: {", ".join(items[0])}.')
        wanted = int(region) if region.isdecimal() and len(region) < 10 else region
        return np.array([self._surprisal_of(own[condition], wanted) if condition in own else np.nan for own in items])

    @checked()
    def text_figure(self, item: str | int | None = None, condition: str | None = None) -> go.Figure:
        """Draw one text, with each piece shaded by its surprisal. By default, the first."""
        self.require_rows()
        wanted = {"item": None if item is None else str(item), "condition": condition}
        for text in self._passages.values():
            if all(value in (None, getattr(text, name), text.id) for name, value in wanted.items()):
                return self._shaded(text, MOST_PIECES, WIDE)
        raise InputError(f"No text has that item and condition. The texts are: {listing(list(self._passages))}.")

    def _shaded(self, text: Passage, most: int, width: int) -> go.Figure:
        part = f", its first {most} pieces" * (len(text.pieces) > most)
        figure = self._new_figure(f"Surprisal in text {text.id}{part}")
        return shaded(figure, [piece.text for piece in text.pieces[:most]], self._values[text.id][:most], width)

    @cached_property
    def _design(self) -> design.Headline | None:
        return design.find_headline(self._units([]), self._passages) if "condition" in self._summary_keys else None

    def _compared_row(self, headline: design.Headline, condition: str) -> pd.Series:
        """The summary's row of a condition, in the place that the headline is about."""
        suite, region = headline.difference.area
        wanted = pd.Series({"suite": suite, "region": region, "condition": condition})
        return rows_of(self.default_summary, wanted, self._summary_keys).astype(object).iloc[0]

    def _choose_leading_row(self) -> Hashable:
        if self._design is not None:
            return self._compared_row(self._design, self._design.difference.conditions[0]).name
        cells = self._common_cells
        return cells["surprisal"].idxmax() if len(cells) else self.default_summary.index[0]

    @property
    def _common_cells(self) -> pd.DataFrame:
        """The summary's rows, but for regions that few of their suite's items have."""
        cells = self.default_summary.dropna(subset="surprisal")
        most = cells.groupby("suite")["n"].transform("max") if "suite" in self._summary_keys else cells["n"].max()
        return cells[cells["n"] >= most / 2]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return rows_of(self._units([]), self._leading_row, self._summary_keys)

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
        lower = self._compared_row(self._design, self._design.difference.conditions[1])
        values = rows_of(self._units([]), lower, self._summary_keys).groupby("id")["surprisal"].mean()
        others = {self._passages[name].item: self._passages[name] for name in values.dropna().index}
        shared = items[[self._passages[name].item in others for name in items["id"]]]
        if shared.empty:
            # The two conditions are in the same groups, but in different items.
            return items
        partners = [others[self._passages[name].item] for name in shared["id"]]
        shared = shared.assign(
            other_text=[text.text for text in partners],
            difference=shared["surprisal"] - values[[text.id for text in partners]].to_numpy(),
        )
        return shared.sort_values("difference", ascending=False, kind="stable", ignore_index=True)

    def _claim(self) -> tuple[str, float] | None:
        """Neither a surprisal nor the accuracy of a suite's predictions has a baseline to be tested against."""
        return None

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        corrected = " The probability that a word ends was counted for that word." if arguments["correction"] else ""
        return (
            "Nothing was edited. Each text was tokenised whole, and a token counted for the region or word that it "
            f"ends in. Surprisal is in bits, summed over those tokens.{corrected} A text of more than "
            f"{arguments['window']:,} tokens was read in windows of that length, {arguments['stride']:,} tokens apart."
        )

    def _describe_statistics(self) -> str:
        if self.table.empty or self._design is None:
            return super()._describe_statistics()
        if self._design.difference.pick.among < 2:
            return f"{super()._describe_statistics()} The difference between the conditions was tested by a t-test."
        return (
            f"{super()._describe_statistics()} The largest difference between "
            "two conditions was tested allowing for all "
            f"{counted(self._design.difference.pick.among, 'comparison')} that it was picked from."
        )

    def _state_finding(self, row: pd.Series) -> str:
        if pd.isna(row["surprisal"]):
            return "No piece has a surprisal."
        unit = "bits summed over tokens" if "region" in self._summary_keys else "bits per piece summed over its tokens"
        stated = self._value_in_words(row, "surprisal", unit)
        if self._design is not None:
            lower = self._compared_row(self._design, self._design.difference.conditions[1])
            return self._design.in_words(stated, interval(lower, "surprisal")) + self._of_predictions()
        suite = f" of {row['suite']}" if "suite" in self._summary_keys else ""
        if "region" in self._summary_keys:
            region = f"the region {quoted(row['region'])}{suite}"
            return self._of_the_highest_region(region, stated) + self._of_predictions()
        rows = self._rows_behind_finding()
        top = rows.loc[rows["surprisal"].idxmax()]
        return (
            f"The mean surprisal{suite} is {stated}. Of {counted(len(rows), 'piece')}, the most surprising is "
            f"{quoted(top['text'][:60])} in text {top['id']}, at {number(top['surprisal'])} bits."
        )

    def _of_the_highest_region(self, region: str, stated: str) -> str:
        """Without conditions to compare, regions are compared with one another."""
        cells = self._common_cells
        if len(cells) == 1:
            return f"In {region}, surprisal is {stated}."
        pick = highest_against_average(
            self._units([]).merge(cells[self._summary_keys]), self._summary_keys, "surprisal"
        )
        if pick.p < LEVEL:
            opening = f"Surprisal is highest in {region}"
        else:
            opening = f"No region is clearly above the average of all. The highest is {region}"
        # Zero is no baseline for a surprisal, so only the test says whether this one stands out.
        return f"{opening}: {stated}.{picked_doubt(self._leading_row, 'surprisal', pick, 'region', chance=-np.inf)}"

    @cached_property
    def _accuracy(self) -> pd.DataFrame | None:
        """By suite, how often its first prediction holds; None if that cannot be said of every item."""
        if self.partial or not all(text.predictions for text in self._passages.values()):
            return None
        with warnings.catch_warnings(action="error", category=InterpWarning), suppress(InputError, InterpWarning):
            table = self.predictions()
            return table.assign(accuracy=table["correct"].astype(float))
        return None

    def _of_predictions(self) -> str:
        if self._accuracy is None:
            return ""
        row = means(self._accuracy, [], ["accuracy"], ["accuracy"]).iloc[0]
        whose = "their suite's" if "suite" in self._summary_keys else "the suite's"
        return f" The share of items for which {whose} first prediction holds is {interval(row, 'accuracy')}."

    def _ranking_value(self) -> tuple[str, pd.Series]:
        if self._accuracy is None:
            return super()._ranking_value()
        return "accuracy", means(self._accuracy, [], ["accuracy"], ["accuracy"]).astype(object).iloc[0]

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        if self._accuracy is None:
            return {}
        return {"The first prediction": means(self._accuracy, ["suite"], ["accuracy"], ["accuracy"])}

    def _draw(self) -> go.Figure:
        if not {"condition", "region"} & set(self._summary_keys):
            return self._shaded(next(iter(self._passages.values())), FIRST_PIECES, NARROW)
        cells = rows_of(self.default_summary, self._leading_row, [key for key in self._summary_keys if key == "suite"])
        x = "region" if "region" in self._summary_keys else "condition"
        figure = self._new_figure(
            f"Surprisal by {x}" + (f" in {self._leading_row['suite']}" if "suite" in self._summary_keys else "")
        )
        series = cells.groupby("condition", sort=False) if x == "region" and "condition" in cells else [("", cells)]
        for index, (name, rows) in enumerate(series):
            theme.add_points(figure, rows, rows[x], "surprisal", name, index, lead=self._leading_row)
        fullest = max(
            self._passages.values(), key=lambda own: (own.suite == self._leading_row.get("suite"), len(own.regions))
        )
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
    left_out, total = [name for name in designed if name not in named], sum(named.values())
    if left_out and abs(total) > 1e-6 * max(map(abs, named.values())):
        raise InputError(
            f"The weights sum to {total:g} and leave out {listing([quoted(name) for name in left_out])}, so the result "
            "would not be a difference. If a condition was forgotten, give it its weight. If this sum is meant, name "
            f'every condition, with 0 for those that do not count, as in {{…, "{left_out[0]}": 0}}.'
        )
    return {name: weight for name, weight in named.items() if weight}


def _require_each_once(regions: list[str | int], text: Passage) -> None:
    if len(regions) > 1:
        names = [
            region if region == "*" else region_named(region_numbers(text), region, text.where) for region in regions
        ]
        if "*" in names or len(set(names)) < len(names):
            raise InputError(f"The regions {', '.join(map(str, regions))} overlap, so one would be added twice.")


def _passage(record: Mapping[str, Any]) -> Passage:
    pieces = tuple(
        Piece(cells["text"].strip(), join, region, number, row, cells)
        for region, number, row, join, cells in record["pieces"]
    )
    suite, item, condition = (record.get(name, "") for name in ("suite", "item", "condition"))
    return Passage(
        suite, item, condition, record["group"], pieces, tuple(record["predictions"]), f"Text {record['id']}"
    )


def _formula(text: Passage, prediction: int | str) -> str:
    if isinstance(prediction, str):
        return prediction
    if not text.predictions:
        raise InputError('These texts came without predictions. Give a formula, as in prediction="(2;%a%) > (2;%b%)".')
    require_count("prediction", prediction, least=0, most=len(text.predictions) - 1)
    return text.predictions[prediction]
