"""Surprisal by region and condition, or word by word; contrasts; and a suite's predictions."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis.formulas import verdicts
from interp.analysis.statistics import means
from interp.arguments import checked, listed
from interp.errors import InputError, InterpWarning, require_count, warn
from interp.results import theme
from interp.results.base import By, Result, merged_keys, rows_of
from interp.results.shading import NARROW, WIDE, shaded
from interp.results.text import counted, doubt, interval, listing, number, quoted
from interp.stimuli.regions import Passage, Piece, in_conditions, region_named

FIRST_PIECES, MOST_PIECES = 80, 5000
_summed = partial(pd.api.typing.SeriesGroupBy.sum, skipna=False)


class SurprisalResult(Result):
    _question = "How unexpected is each part of the text?"
    _measure = "surprisal"
    _averaged = ("surprisal", "entropy")
    _scores_tokens = True

    @cached_property
    def _passages(self) -> dict[str, Passage]:
        """By id, those texts that the table has."""
        done = set(self.table["id"])
        return {record["id"]: _passage(record) for record in self._records() if record["id"] in done}

    @cached_property
    def _rows(self) -> pd.DataFrame:
        """The table in reading order, with each region under its unique name."""
        order = {name: index for index, name in enumerate(self._passages)}
        rows = self.table.iloc[np.lexsort([self.table["piece"], self.table["id"].map(order)])]
        if "region" not in self._keys:
            return rows
        return rows.assign(region=[own.region for text in self._passages.values() for own in text.pieces])

    @cached_property
    def _keys(self) -> list[str]:
        own = self.table.loc[:, :"group"]
        return [
            name
            for name in ("suite", "condition", "region")
            if name in own and (name != "suite" or own[name].nunique() > 1)
        ]

    @property
    def _count(self) -> int:
        return len({(text.suite, text.item) for text in self._passages.values()})

    def _units(self, by: list[str]) -> pd.DataFrame:
        """What is averaged: each text's regions, or without regions its pieces that are not empty."""
        if "region" not in self._keys:
            return self._rows[self._rows["text"].str.strip() != ""]
        cells = self._rows.groupby(list(dict.fromkeys(["id", "group", *self._keys, *by])), sort=False)
        sums = {name: _summed(cells[name]) for name in ("surprisal", "n_tokens")}
        return (
            pd.DataFrame(sums | {"text": cells["text"].agg(lambda own: " ".join(" ".join(own).split()))})
            .drop(columns=set(by) & {"text", "n_tokens"})
            .reset_index()
        )

    def _summary(self, by: list[str]) -> pd.DataFrame:
        return means(self._units(by), merged_keys(by, self._keys), ["surprisal"])

    @checked()
    def contrast(
        self, weights: Mapping[str, float], region: str | int | Iterable[str | int] | None = None, *, by: By = None
    ) -> pd.DataFrame:
        """Item by item, the conditions' surprisals times their weights, summed; and its mean over groups, in bits.

        Args:
            region: a name or a number, or several to add up. By default, a row for each region, or for the whole text.
            by: columns that tell items apart, such as a verb's class.
        """
        self._require_rows()
        if not any(weights.values()):
            raise InputError('Give the conditions their weights, as in {"a": 1, "b": -1}.')
        items = in_conditions(list(self._passages.values()), list(map(str, weights)))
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
        numbers = {piece.region: piece.region_number for piece in text.pieces if piece.region}
        name = region_named(numbers, region, text.where)
        return float(self._values[text.id][[piece.region == name for piece in text.pieces]].sum())

    @checked()
    def predictions(self, prediction: int | str = 0) -> pd.DataFrame:
        """Whether a suite's prediction holds, for each item.

        Args:
            prediction: which of the suite's, from 0; or a formula of your own, such as "(verb;%a%) > (verb;%b%)".
        """
        self._require_rows()
        suites: dict[str, dict[str, dict[str, Passage]]] = {}
        for text in self._passages.values():
            suites.setdefault(text.suite, {}).setdefault(text.item, {})[text.condition] = text
        frames = []
        for suite, items in suites.items():
            firsts = [next(iter(own.values())) for own in items.values()]
            correct = verdicts(_formula(firsts[0], prediction), partial(self._looked_up, list(items.values())))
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
        self._require_rows()
        wanted = {"item": None if item is None else str(item), "condition": condition}
        for text in self._passages.values():
            if all(value in (None, getattr(text, name), text.id) for name, value in wanted.items()):
                return self._shaded(text, MOST_PIECES, WIDE)
        raise InputError(f"No text has that item and condition. The texts are: {listing(list(self._passages))}.")

    def _shaded(self, text: Passage, most: int, width: int) -> go.Figure:
        part = f", its first {most} pieces" * (len(text.pieces) > most)
        figure = self._panels(f"Surprisal in text {text.id}{part}")
        return shaded(figure, [piece.text for piece in text.pieces[:most]], self._values[text.id][:most], width)

    @cached_property
    def _rivals(self) -> pd.DataFrame:
        """The summary's rows in the region where the conditions differ most, of those that are fair to compare."""
        cells = self._cells.dropna(subset="surprisal")
        if "condition" not in self._keys or "region" not in self._keys or cells.empty:
            return cells
        places, units = [key for key in self._keys if key != "condition"], self._units([])
        units = units.assign(item=units["id"].map({name: text.item for name, text in self._passages.items()}))
        texts = units.groupby([*places, "item"])["text"]
        fairness = (texts.min() != "") * (1 + (texts.nunique() == 1))
        spread = cells.groupby(places)["surprisal"].agg(np.ptp)
        ranks = pd.DataFrame({"differs": spread > 1e-3, "fair": fairness.groupby(places).median(), "spread": spread})
        best = ranks.dropna().sort_values(["differs", "fair", "spread"], kind="stable").reset_index().iloc[-1]
        return rows_of(cells, best, places)

    def _leading(self) -> Hashable:
        return self._rivals["surprisal"].idxmax() if len(self._rivals) else self._cells.index[0]

    def _headline_rows(self) -> pd.DataFrame:
        return rows_of(self._units([]), self._lead, self._keys)

    def _support(self, values: pd.Series) -> pd.Series:
        return values

    def _procedure(self) -> str:
        arguments = self._arguments
        corrected = " The probability that a word ends was counted for that word." if arguments["correction"] else ""
        return (
            "Nothing was edited. Each text was tokenised whole, and a token counted for the region or word that it "
            f"ends in. Surprisal is in bits, summed over those tokens.{corrected} A text of more than "
            f"{arguments['window']:,} tokens was read in windows of that length, {arguments['stride']:,} tokens apart."
        )

    def _finding(self, row: pd.Series) -> str:
        if pd.isna(row["surprisal"]):
            return "No piece has a surprisal."
        unit = "bits" if "region" in self._keys else "bits a piece"
        stated = self._stated(row, "surprisal", unit)
        suite = f" of {row['suite']}" if "suite" in self._keys else ""
        if "condition" in self._keys and len(self._rivals) > 1:
            lowest = self._rivals.loc[self._rivals.drop(row.name)["surprisal"].idxmin()]
            place = f"In the region {quoted(row['region'])}{suite}, s" if "region" in self._keys else "S"
            finding = (
                f"{place}urprisal is highest in the condition {quoted(row['condition'])}: {stated}. "
                f"It is lowest in {quoted(lowest['condition'])}, at {interval(lowest, 'surprisal')}."
            )
            return finding + self._of_the_difference(row, lowest) + self._of_predictions()
        if "region" in self._keys:
            return (
                f"Surprisal is highest in the region {quoted(row['region'])}{suite}: {stated}." + self._of_predictions()
            )
        top = self.table.loc[self.table["surprisal"].idxmax()]
        return (
            f"The mean surprisal{suite} is {stated}. Of {counted(len(self.table), 'piece')}, the most surprising is "
            f"{quoted(top['text'][:60])} in text {top['id']}, at {number(top['surprisal'])} bits."
        )

    def _of_the_difference(self, highest: pd.Series, lowest: pd.Series) -> str:
        first, second = (
            rows_of(self._units([]), own, self._keys).groupby("group")["surprisal"].mean() for own in (highest, lowest)
        )
        differences = (first - second).dropna().rename("difference").reset_index()
        if differences.empty:
            return ""
        row = means(differences, [], ["difference"]).iloc[0]
        picked = ", picked as the largest," * (len(self._cells) > 2)
        return f" Item by item, that difference{picked} is {interval(row, 'difference')}.{doubt(row, 'difference')}"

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
        whose = "The suites' first predictions hold" if "suite" in self._keys else "The suite's first prediction holds"
        return f" {whose} with an accuracy of {interval(row, 'accuracy')}."

    def _headline(self) -> tuple[str, pd.Series]:
        if self._accuracy is None:
            return super()._headline()
        return "accuracy", means(self._accuracy, [], ["accuracy"], ["accuracy"]).astype(object).iloc[0]

    def _more(self) -> dict[str, go.Figure | pd.DataFrame]:
        if self._accuracy is None:
            return {}
        return {"The first prediction": means(self._accuracy, ["suite"], ["accuracy"], ["accuracy"])}

    def _figure(self) -> go.Figure:
        if not {"condition", "region"} & set(self._keys):
            return self._shaded(next(iter(self._passages.values())), FIRST_PIECES, NARROW)
        cells = rows_of(self._cells, self._lead, [key for key in self._keys if key == "suite"])
        x = "region" if "region" in self._keys else "condition"
        figure = self._panels(f"Surprisal by {x}" + (f" in {self._lead['suite']}" if "suite" in self._keys else ""))
        series = cells.groupby("condition", sort=False) if x == "region" and "condition" in cells else [("", cells)]
        for index, (name, rows) in enumerate(series):
            theme.add_points(figure, rows, rows[x], "surprisal", name, index, lead=self._lead)
        fullest = max(self._passages.values(), key=lambda own: (own.suite == self._lead.get("suite"), len(own.regions)))
        order = [theme.literal(name) for name in fullest.regions] if x == "region" else None
        unit = "bits" if x == "region" else "bits a piece"
        return figure.update_xaxes(title=x, categoryarray=order).update_yaxes(title=f"surprisal ({unit})")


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
