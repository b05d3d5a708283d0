"""Results of one probe, from several models or files, as one table and one figure."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property, wraps
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, require_choice
from interp.methods.reading.collect_result import CollectResult
from interp.plots import theme
from interp.results import standings
from interp.results.base import Result
from interp.results.columns import Columns
from interp.results.compare import measure_of
from interp.results.opening import kind_of_saved, open_result
from interp.results.saving import derived, is_same_call
from interp.results.stacking import gathered, of_part, stacked
from interp.results.text import and_list, counted, interval, p_value
from interp.stats.picking import LEVEL

Part = tuple[dict[str, str], Result]
# Of a table's largest value. Two runs of one call differ by less, also on different machines.
ROUNDING = 1e-4
MOST_LISTED = 12
TEST = "Where the highest result has a test, its p was corrected for the number of results by Bonferroni's method."
# What results have besides their table and summary. A combined one gives them side by side.
FURTHER = (
    "contrast",
    "predictions",
    "held_out",
    "three_way",
    "verification",
    "edges",
    "nodes",
    "members",
    "areas",
    "words",
    "tokens",
    "features",
    "icc",
)


@checked()
def combine(
    results: Mapping[str, Result], by: str = "model", *, out: str | PathLike[str] | None = None
) -> "CombinedResult":
    """Set results of one probe side by side, with their names in the column `by`. They may be combined ones.

    `out` may hold an earlier combination, if each of its parts is among the new ones under the same name.
    """
    parts: list[Part] = []
    for name, result in results.items():
        result.require_rows()
        inner = result._parts if isinstance(result, CombinedResult) else [({}, result)]
        if not by.strip() or by in result.table or by in result.default_summary:
            raise InputError(f'The results have a column "{by}" already. Give by= another name.')
        parts += [({by: str(name)} | labels, own) for labels, own in inner]
    if not parts:
        raise InputError('Give the results by their names, as in {"gpt2": first, "pythia": second}.')
    for kinds, what in (
        ({own.meta["probe"] for _, own in parts}, "of several probes"),
        ({measure_of(own.meta) for _, own in parts}, "measured in several ways"),
        ({" and ".join(labels) for labels, _ in parts}, "combined by different columns"),
    ):
        if len(kinds) > 1:
            raise InputError(f"The results are {what}: {', '.join(sorted(kinds))}. Combine those of one kind.")
    tables = gathered([(labels, part.tables) for labels, part in parts])
    sources = {f"{number}: {_named(labels)}": own for number, (labels, own) in enumerate(parts)}
    arguments = {"probe": parts[0][1].meta["probe"], "parts": [labels for labels, _ in parts]}
    vectors = {f"{n}-{name}": array for n, (_, part) in enumerate(parts) for name, array in part.arrays.items()}
    return derived(CombinedResult, "combine", tables, sources, arguments, out, vectors, _lost_part)


def _lost_part(folder: Path, new: "CombinedResult") -> str | None:
    """Name a part of the combination in `folder` that the new one does not have, under that name."""
    for old_labels, old_part in cast(CombinedResult, open_result(folder))._parts:
        namesakes = (part for labels, part in new._parts if old_labels.items() <= labels.items())
        if not any(_holds_all_of(part, old_part) for part in namesakes):
            return f'its part "{_named(old_labels)}", which is not among the new ones or has other values there'
    return None


def _holds_all_of(new: Result, old: Result) -> bool:
    if not is_same_call(old.meta, new.meta):
        return False
    if old.partial:
        return len(new.table) >= len(old.table)
    if len(new.table) != len(old.table):
        return False
    # Hooks, and what a user's function reads, change the values without a trace in `meta`.
    names = [name for name in old.table.select_dtypes(float) if name in new.table and name != "noise_floor"]
    before, now = (part.table[names].to_numpy(float, na_value=np.nan) for part in (old, new))
    return np.allclose(now, before, rtol=0, atol=ROUNDING * np.nanmax(np.abs(before), initial=0), equal_nan=True)


def _named(labels: Mapping[str, str]) -> str:
    return ", ".join(labels.values())


class CombinedResult(Result):
    """It keeps each result's own tables, and so says of each just what that would say alone."""

    @cached_property
    def _parts(self) -> list[Part]:
        parts = []
        for number, (labels, meta) in enumerate(
            zip(self.arguments["parts"], self.meta["sources"].values(), strict=True)
        ):
            vectors = of_part(self.arrays, number)
            parts.append((labels, kind_of_saved(meta)(of_part(self.tables, number), meta, vectors)))
        return parts

    @checked()
    def part(self, name: str) -> Result:
        """Give one of the results that were combined, with its arrays and all its methods.

        Where results were combined twice, a part's name has both labels, as in "gpt2, pairs.csv".
        """
        parts = {_named(labels): part for labels, part in self._parts}
        require_choice("part", name, parts)
        return parts[name]

    def __getitem__(self, site: object) -> np.ndarray:
        """For results of `collect`: the site's vectors, with a row for each row of `table`."""
        if self.arguments["probe"] != "collect":
            raise InputError(f"Only results of collect have vectors by site. {self._by_part()}")
        if not self.arrays:
            raise InputError("This combination was saved without its parts' vectors. Combine the results again.")
        blocks = [cast(CollectResult, part)[site] for _, part in self._parts]
        if len({block.shape[1:] for block in blocks}) > 1:
            raise InputError(f"The parts' vectors have different shapes, so they make no one array. {self._by_part()}")
        return np.concatenate(blocks)

    def _by_part(self) -> str:
        return f'Take one of the results, as in .part("{_named(self._parts[0][0])}").'

    def __getattr__(self, name: str) -> Any:
        if name not in FURTHER:
            raise AttributeError(
                f"A combined result has no attribute {name!r}. Use .part(name) for one of its results."
            )
        found = [(labels, getattr(own, name)) for labels, own in self._parts]
        if not callable(found[0][1]):
            return stacked(found)
        return wraps(found[0][1])(
            lambda *given, **named: stacked([(labels, own(*given, **named)) for labels, own in found])
        )

    @property
    def question(self) -> str:
        return self._parts[0][1].question

    @property
    def columns(self) -> Columns:
        of_part = self._parts[0][1].columns
        return replace(of_part, keys=(*self._summary_keys, *of_part.keys))

    @property
    def _summary_keys(self) -> list[str]:
        return list(self._parts[0][0])

    def _split_columns(self) -> list[str]:
        shared = [set(own._split_columns()) for _, own in self._parts]
        return [
            *self._summary_keys,
            *(name for name in self._parts[0][1]._split_columns() if all(name in own for own in shared)),
        ]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        columns = [name for name in by if name not in self._summary_keys]
        return stacked(
            [(labels, own._summarise(columns) if columns else own.default_summary) for labels, own in self._parts]
        )

    @cached_property
    def _headlines(self) -> tuple[str, pd.DataFrame]:
        """The value that all the results state, and a row of it for each."""
        names, rows = zip(*(own._ranking_value() for _, own in self._parts), strict=True)
        shared = [name for name in (*names, *rows[0].index) if all(f"{name}_low" in row for row in rows)]
        table = stacked([(labels, row.to_frame().T) for (labels, _), row in zip(self._parts, rows, strict=True)])
        return (names[0] if len(set(names)) == 1 or not shared else shared[0]), table.infer_objects()

    @cached_property
    def _ranked(self) -> pd.Index:
        """The results' numbers, the one with the highest value first."""
        value, rows = self._headlines
        return rows.sort_values(value, ascending=False, kind="stable").index

    @cached_property
    def _leads(self) -> list[int]:
        """Find each result's own leading row in the summary."""
        starts = [0, *pd.Series([len(own.default_summary) for _, own in self._parts]).cumsum()]
        return [
            start + own.default_summary.index.get_loc(own._leading_row.name)
            for start, (_, own) in zip(starts, self._parts, strict=False)
        ]

    def _choose_leading_row(self) -> Hashable:
        return self._leads[self._ranked[0]]

    def _rows_for_display(self) -> pd.DataFrame:
        columns = dict.fromkeys(
            [*self._summary_keys, *(name for _, own in self._parts for name in own._rows_for_display())]
        )
        return self.default_summary.loc[[self._leads[number] for number in self._ranked], list(columns)]

    def paragraph(self) -> str:
        """Results that were made alike are described once, after each one's own model and items."""
        settings = [
            f"For {_named(labels)}: {' '.join(filter(None, part._describe_inputs()))}" for labels, part in self._parts
        ]
        methods: dict[str, list[str]] = {}
        for labels, part in self._parts:
            methods.setdefault(f"{part._describe_procedure()} {part._describe_statistics()}", []).append(_named(labels))
        told = [f"For {and_list(names)}: {method}" for method, names in methods.items()]
        count = counted(len(self._parts), "result")
        return " ".join([f"This sets {count} of {self.arguments['probe']} side by side.", *settings, *told, TEST])

    def _state_finding(self, row: pd.Series) -> str:
        value, rows = self._headlines
        entries = []
        for number in self._ranked[:MOST_LISTED]:
            labels, part = self._parts[number]
            entries.append(f"{_named(labels)}, {interval(rows.loc[number], value, part._name_and_unit(value)[1])}")
        if len(rows) > MOST_LISTED:
            entries.append(f"and {len(rows) - MOST_LISTED} more")
        name, _ = self._parts[0][1]._name_and_unit(value)
        ranking = f"By {name}, the highest first: {'; '.join(entries)}."
        if len(rows) > 1 and f"{value}_low" in rows:
            first, second = (rows.loc[number] for number in self._ranked[:2])
            if first[f"{value}_low"] <= second[f"{value}_high"]:
                ranking += " The first two intervals overlap, so they do not settle which is higher."
        return f"{ranking} {self._of_highest()}"

    def _of_highest(self) -> str:
        """Quote the highest result's own finding, unless that claims an effect which the picking can explain."""
        labels, highest = self._parts[self._ranked[0]]
        quoted = f"For {_named(labels)}: {highest.finding()}"
        alone, allowed = standings.p_of_highest(highest, len(self._parts))
        if len(self._parts) == 1 or pd.isna(allowed) or (alone >= LEVEL and "may be" in quoted):
            return quoted
        picked = f"picked as the highest of {len(self._parts)} results"
        if allowed < LEVEL:
            return f"{quoted} Allowing also for its being {picked}, {p_value(allowed)}."
        return f'As "{_named(labels)}" was {picked}, its own value may be chance ({p_value(allowed)}).'

    def items(self) -> pd.DataFrame:
        """The items of the result that comes first."""
        labels, first = self._parts[self._ranked[0]]
        return stacked([(labels, first.items())])

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        return {_named(labels): own.figure() for labels, own in self._parts[:MOST_LISTED]}

    def _draw(self) -> go.Figure:
        value, rows = self._headlines
        figure = theme.panels(f"{self.arguments['probe']}: {value} by {' and '.join(self._summary_keys)}", [""])
        if all(
            own._summary_keys == ["site", "layer"] and own.default_summary["site"].nunique() == 1
            for _, own in self._parts
        ):
            for index, (key, cells) in enumerate(self.default_summary.groupby(self._summary_keys, sort=False)):
                theme.add_line(figure, cells, "layer", value, ", ".join(key), index, lead=self._leading_row)
            return figure.update_xaxes(title="layer", zeroline=False).update_yaxes(title=value)
        rows = rows.reindex(columns=list(dict.fromkeys([*rows, f"{value}_low", f"{value}_high"])))
        *outer, x = self._summary_keys
        for index, (key, own) in enumerate(rows.groupby(outer, sort=False) if outer else [((), rows)]):
            theme.add_points(figure, own, own[x], value, ", ".join(key), index, lead=rows.loc[self._ranked[0]])
        varies = value in self.default_summary and self.default_summary[value].count() > len(self._parts)
        return figure.update_xaxes(title=x).update_yaxes(title=value + ", in the leading row of each" * varies)
