"""How `compare` sets two results of patching side by side."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError, warn
from interp.methods.patching.estimators import ESTIMATORS
from interp.methods.patching.grouping import has_few_groups, largest_first, rows_and_keys
from interp.methods.patching.inactive import with_inactive
from interp.methods.patching.sweep_panels import SweepPanels
from interp.plots import theme
from interp.results import edit_words
from interp.results.base import Result
from interp.results.columns import Columns
from interp.results.compare import CompareResult
from interp.results.description import short_name
from interp.results.text import and_list, number
from interp.stats.picking import Pick, largest_mean


class EffectComparison(CompareResult):
    probes: tuple[str, ...] = ("patch", "steer")
    compared = Columns(values=("effect",))
    harmless_arguments: tuple[str, ...] = ("next_tokens",)

    def _effect_of_sites(self, row: pd.Series) -> str:
        first, second = (source.arguments["sites"] for source in self._sources)
        return f"the effect of {and_list(first, 6)}" if first == second else "the effect"

    def _subject(self, row: pd.Series) -> str:
        first, second = (source.arguments for source in self._sources)
        words = self._effect_of_sites(row)
        sites_name_tokens = any("@" in site for site in first["sites"] + second["sites"])
        if first["at"] == second["at"] != "each" and not sites_name_tokens:
            words += f" at {edit_words.at_in_words(first['at'], self.records())}"
        if "scale" in row:
            words += f", at scale {number(row['scale'])},"
        return f"{words} on {edit_words.metric_in_words(first.get('metric'), self.records())}"


class LocalizeComparison(EffectComparison):
    probes = ("localize",)
    compared = Columns(keys=("site", "k", "direction"), values=("effect",))
    harmless_arguments = ("sites", "k", "direction", "controls", "interval")

    def _effect_of_sites(self, row: pd.Series) -> str:
        return f"the {row['direction']} effect of the top {row['k']} of {row['site']}"


class SweepComparison(EffectComparison):
    probes = ("sweep",)
    harmless_arguments = ("sites", "layers", "verify")

    @classmethod
    def side_by_side(
        cls, first: Result, second: Result, tables: Sequence[pd.DataFrame], scale: list[str]
    ) -> tuple[pd.DataFrame, list[str]]:
        """Keep the cells that both sweeps have. Texts of different shapes meet at their anchors."""
        _require_same_places(first, second)
        # The cells are worked out for both sweeps at once, so an item's id starts with its side: 0 or 1.
        sides = [
            table.dropna(subset="id").drop(columns=result.input_columns).assign(id=side + table["id"].dropna())
            for side, result, table in zip("01", (first, second), tables, strict=True)
        ]
        both = pd.concat(sides, ignore_index=True)
        rows, keys = rows_and_keys(with_inactive(both) if first.provenance.bases else both)
        keys += scale
        of_tokens = ["position", "token", "span", "part"] if "span" in rows else []
        labels = {name: "first" for name in of_tokens if name in rows and name not in keys}
        cells = rows.groupby(["id", *keys], sort=False, dropna=False).agg({"effect": "mean", **labels}).reset_index()
        is_first = cells["id"].str[0] == "0"
        cells["id"] = cells["id"].str[1:]
        of_first = cells[is_first].rename(columns={"effect": "first"}).assign(measure="effect")
        of_second = cells.loc[~is_first, ["id", *keys, "effect"]].rename(columns={"effect": "second"})
        table = of_first.merge(of_second, on=["id", *keys]).dropna(subset=["first", "second"])
        return table[["id", *keys, *labels, "measure", "first", "second"]], keys

    def _order(self) -> pd.Index:
        return largest_first(self.default_summary.assign(effect=self.default_summary["difference"])).index

    def _choose_leading_row(self) -> Hashable:
        return self._order()[0]

    def _rows_for_display(self) -> pd.DataFrame:
        hidden = ["measure", "span", "part"] if "anchor" in self.default_summary else ["measure"]
        return self.default_summary.loc[self._order()].drop(columns=hidden)

    @cached_property
    def _test_of_finding(self) -> Pick:
        candidates = self.default_summary[~has_few_groups(self.default_summary)]
        return largest_mean(self.table, self._summary_keys, "difference", among=candidates)

    def _effect_of_sites(self, row: pd.Series) -> str:
        is_exact = all(ESTIMATORS[source.arguments.get("method", "exact")]().is_exact for source in self._sources)
        site = ".".join(str(row[key]) for key in ("site", "layer", "unit") if pd.notna(row.get(key)))
        words = f"the effect of {site}" if is_exact else f"the estimated effect of {site}"
        if "position" in row:
            return f"{words} at position {row['position']}"
        if "part" in row:
            return f"{words} at {edit_words.part_in_words(row['span'], row['part'])}"
        return words

    def _draw(self) -> go.Figure:
        summary = self.default_summary
        cells = summary.assign(**{f"effect{end}": summary[f"difference{end}"] for end in ("", "_low", "_high")})
        if "position" in cells:
            cells["token"] = cells["position"].map(self.table.groupby("position")["token"].first())
        of_features = any(source.bases for source in self._sources)
        panels = SweepPanels(cells, self.table, self._leading_row, "difference of effects", of_features)
        first, second = map(short_name, self._run_names())
        return panels.draw_into(theme.panels(f"Effects of {second} minus {first}", panels.names, height=440))


def _require_same_places(first: Result, second: Result) -> None:
    if ("span" in first.table) != ("span" in second.table):
        raise InputError('Only one of the sweeps is at="each". Sweep both at the same places.')
    if first.provenance.bases != second.provenance.bases:
        raise InputError("The sweeps have different bases, so a feature of one is not that of the other.")
    if first.arguments["at"] != second.arguments["at"]:
        warn(
            f'The first sweep is at "{first.arguments["at"]}" and the second at "{second.arguments["at"]}", so some '
            "of the difference is that of the places."
        )
