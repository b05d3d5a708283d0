"""Results of one probe, from several models or files, as one table and one figure."""

from collections.abc import Hashable, Mapping
from functools import cached_property, wraps
from os import PathLike
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError
from interp.results import description, theme
from interp.results.base import Result
from interp.results.compare import measure_of
from interp.results.opening import kind_of_saved
from interp.results.saving import derived
from interp.results.stacking import gathered, of_part, stacked
from interp.results.text import counted, interval

Part = tuple[dict[str, str], Result]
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
    """Set results of one probe side by side, with their names in the column `by`. They may be combined ones."""
    parts: list[Part] = []
    for name, result in results.items():
        result._require_rows()
        inner = result._parts if isinstance(result, CombinedResult) else [({}, result)]
        if not by.strip() or by in result.table or by in result._cells:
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
    tables = gathered([(labels, part._tables) for labels, part in parts])
    sources = {f"{number}: {_named(labels)}": own for number, (labels, own) in enumerate(parts)}
    arguments = {"probe": parts[0][1].meta["probe"], "parts": [labels for labels, _ in parts]}
    return derived(CombinedResult, "combine", tables, sources, arguments, out)


def _named(labels: Mapping[str, str]) -> str:
    return ", ".join(labels.values())


class CombinedResult(Result):
    """It keeps each result's own tables, and so says of each just what that would say alone."""

    @cached_property
    def _parts(self) -> list[Part]:
        parts = []
        for number, (labels, meta) in enumerate(
            zip(self._arguments["parts"], self.meta["sources"].values(), strict=True)
        ):
            parts.append((labels, kind_of_saved(meta)(of_part(self._tables, number), meta)))
        return parts

    def __getattr__(self, name: str) -> Any:
        if name not in FURTHER:
            raise AttributeError(f"A combined result has no attribute {name!r}")
        found = [(labels, getattr(own, name)) for labels, own in self._parts]
        if not callable(found[0][1]):
            return stacked(found)
        return wraps(found[0][1])(
            lambda *given, **named: stacked([(labels, own(*given, **named)) for labels, own in found])
        )

    @property
    def _question(self) -> str:  # type: ignore[override]
        return self._parts[0][1]._question

    @property
    def _keys(self) -> list[str]:
        return list(self._parts[0][0])

    def _labels(self) -> list[str]:
        shared = [set(own._labels()) for _, own in self._parts]
        return [*self._keys, *(name for name in self._parts[0][1]._labels() if all(name in own for own in shared))]

    def _summary(self, by: list[str]) -> pd.DataFrame:
        columns = [name for name in by if name not in self._keys]
        return stacked([(labels, own._summary(columns) if columns else own._cells) for labels, own in self._parts])

    @cached_property
    def _headlines(self) -> tuple[str, pd.DataFrame]:
        """The value that all the results state, and a row of it for each."""
        names, rows = zip(*(own._headline() for _, own in self._parts), strict=True)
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
        starts = [0, *pd.Series([len(own._cells) for _, own in self._parts]).cumsum()]
        return [
            start + own._cells.index.get_loc(own._lead.name)
            for start, (_, own) in zip(starts, self._parts, strict=False)
        ]

    def _leading(self) -> Hashable:
        return self._leads[self._ranked[0]]

    def _shown_rows(self) -> pd.DataFrame:
        columns = dict.fromkeys([*self._keys, *(name for _, own in self._parts for name in own._shown_rows())])
        return self._cells.loc[[self._leads[number] for number in self._ranked], list(columns)]

    def _paragraph(self) -> str:
        """Results that were made alike are described once, after each one's own model and items."""
        settings = [f"For {_named(labels)}: {' '.join(filter(None, part._setting()))}" for labels, part in self._parts]
        methods: dict[str, list[str]] = {}
        for labels, part in self._parts:
            methods.setdefault(f"{part._procedure()} {part._test()}", []).append(_named(labels))
        told = [f"For {description.and_list(names)}: {method}" for method, names in methods.items()]
        count = counted(len(self._parts), "result")
        return " ".join([f"This sets {count} of {self._arguments['probe']} side by side.", *settings, *told])

    def _finding(self, row: pd.Series) -> str:
        value, rows = self._headlines
        listed = "; ".join(f"{_named(self._parts[n][0])}, {interval(rows.loc[n], value)}" for n in self._ranked[:12])
        more = f"; and {len(rows) - 12} more" * (len(rows) > 12)
        labels, first = self._parts[self._ranked[0]]
        return f"By {value}, the highest first: {listed}{more}. For {_named(labels)}: {first.finding()}"

    def items(self) -> pd.DataFrame:
        """The items of the result that comes first."""
        labels, first = self._parts[self._ranked[0]]
        return stacked([(labels, first.items())])

    def _more(self) -> dict[str, go.Figure | pd.DataFrame]:
        return {_named(labels): own.figure() for labels, own in self._parts[:12]}

    def _figure(self) -> go.Figure:
        value, rows = self._headlines
        figure = theme.panels(f"{self._arguments['probe']}: {value} by {' and '.join(self._keys)}", [""])
        if all(own._keys == ["site", "layer"] and own._cells["site"].nunique() == 1 for _, own in self._parts):
            for index, (key, cells) in enumerate(self._cells.groupby(self._keys, sort=False)):
                theme.add_line(figure, cells, "layer", value, ", ".join(key), index, lead=self._lead)
            return figure.update_xaxes(title="layer", zeroline=False).update_yaxes(title=value)
        rows = rows.reindex(columns=list(dict.fromkeys([*rows, f"{value}_low", f"{value}_high"])))
        *outer, x = self._keys
        for index, (key, own) in enumerate(rows.groupby(outer, sort=False) if outer else [((), rows)]):
            theme.add_points(figure, own, own[x], value, ", ".join(key), index, lead=rows.loc[self._ranked[0]])
        varies = value in self._cells and any(len(own._cells) > 1 and own._keys for _, own in self._parts)
        return figure.update_xaxes(title=x).update_yaxes(title=value + ", in the leading row of each" * varies)
