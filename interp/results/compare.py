"""Two results of one probe on the same items, such as a base and a tuned checkpoint's."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.methods.behaviour.score_result import SUBJECTS, main_span, with_margins
from interp.methods.patching.anchors import spoken
from interp.methods.patching.inactive import with_inactive
from interp.methods.patching.sweep_panels import SweepPanels, is_thin
from interp.methods.patching.sweep_result import by_size, in_cells
from interp.plots import theme
from interp.results import description, differences, edit_words
from interp.results.base import Result, merged_keys
from interp.results.columns import Columns
from interp.results.matching import require_matched
from interp.results.opening import kind_of_saved
from interp.results.saving import derived
from interp.results.text import and_list, number, picked_doubt
from interp.stats.picking import Pick, largest_mean
from interp.stats.statistics import bonferroni, group_means, means, wilcoxon_p

# probe: (the columns that tell its rows apart, the values to compare)
COMPARED = {
    "score": (["span"], ["delta", "delta_sum"]),
    "sample": (["side"], ["advantage"]),
    "patch": ([], ["effect"]),
    "steer": ([], ["effect"]),
    "localize": (["site", "k", "direction"], ["effect"]),
    "rate": ([], ["rating"]),
    "sweep": ([], ["effect"]),
}
# Where these entries of `meta` agree, two results' unedited runs are the same.
SAME_RUN = ("weights", "edits", "dtype", "bos", "chat", "input_hash")
# Of a score, from the most telling on.
MEASURES = {
    "margin": "the answer's log-probability minus the foil's",
    "delta_sum": "the log-probability of {}, clean minus corrupt",
    "logp": "the log-probability of {}",
    "delta": "the log-probability per token of {}, clean minus corrupt",
}
UNITS = {"delta": edit_words.PER_TOKEN, "advantage": edit_words.PER_TOKEN, "rating": "points"}
# The same call, batched in another way, gives values that differ by less than this share of the largest.
ROUNDING = 1e-4
RUNS = ["the first run", "the second run"]


@checked()
def compare(first: Result, second: Result, *, out: str | PathLike[str] | None = None) -> "CompareResult":
    """Item by item, `second` minus `first`."""
    probe = first.meta["probe"]
    if probe != second.meta["probe"] or probe not in COMPARED:
        raise InputError(f"Compare two results of the same probe, one of: {', '.join(COMPARED)}.")
    keys, values = COMPARED[probe]
    keys = [*keys, *["scale"] * all(isinstance(own.meta["arguments"].get("times"), list) for own in (first, second))]
    if "scale" not in keys and any(isinstance(own.meta["arguments"].get("times"), list) for own in (first, second)):
        raise InputError("Only one of the results has several scales. Give both the same.")
    first.require_rows()
    second.require_rows()
    names = require_matched(first.tables["items"], second.tables["items"])
    tables = first.table, second.table.assign(id=second.table["id"].map(names).astype("str"))
    _require_same_measure(first, second, tables)
    _warn_of_another_start(first, second)
    if probe == "sweep":
        table, keys = _of_sweeps(first, second, tables, keys)
    else:
        table = _side_by_side(tables, keys, values, probe == "score")
    if probe == "score":
        # Both sides of a pair share these spans, so their delta is always zero.
        table = table[~table["span"].isin(["context", "prefix"])].reset_index(drop=True)
    if table.empty:
        raise InputError("The two results have no item in common with a value in both.")
    unmatched = set(second.table["id"]) - set(names)
    if lone := len({*first.table["id"], *tables[1]["id"].dropna()} - set(table["id"])) + len(unmatched):
        warn(f"{lone} items have a value in only one of the results, and are left out.")
    table["difference"] = table["second"] - table["first"]
    carried = first.table.drop_duplicates("id").set_index("id")[["group", *first.input_columns]]
    carried = carried.rename(columns={name: f"input_{name}" for name in table})
    arguments = {"probe": probe, "keys": keys}
    return derived(
        CompareResult,
        "compare",
        {"table": table.join(carried, on="id")},
        {"first": first, "second": second},
        arguments,
        out,
    )


def _side_by_side(tables: Sequence[pd.DataFrame], keys: list[str], values: list[str], scores: bool) -> pd.DataFrame:
    sides = [
        own.groupby(["id", *keys], sort=False)[values].mean().rename_axis(columns="measure").stack() for own in tables
    ]
    if scores:
        sides = [pd.concat([own, _headline_scores(rows)]) for own, rows in zip(sides, tables, strict=True)]
    return pd.concat(sides, axis=1, keys=["first", "second"], join="inner").dropna().reset_index()


def _of_sweeps(
    first: Result, second: Result, tables: Sequence[pd.DataFrame], doses: list[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The cells that both have, and the columns that tell them apart. Texts of other shapes meet at their anchors."""
    if ("span" in first.table) != ("span" in second.table):
        raise InputError('Only one of the sweeps is at="each". Sweep both at the same places.')
    if first.meta.get("bases") != second.meta.get("bases"):
        raise InputError("The sweeps have different bases, so a feature of one is not that of the other.")
    if (ats := [own.meta["arguments"]["at"] for own in (first, second)])[0] != ats[1]:
        warn(
            f'The first sweep is at "{ats[0]}" and the second at "{ats[1]}", so some of the difference is that of '
            f"the places."
        )
    own = (
        table.dropna(subset="id").drop(columns=result.input_columns)
        for table, result in zip(tables, (first, second), strict=True)
    )
    both = pd.concat([table.assign(id=f"{side}" + table["id"]) for side, table in enumerate(own)], ignore_index=True)
    rows, keys = in_cells(with_inactive(both) if first.meta.get("bases") else both)
    keys += doses
    shown = {
        name: "first"
        for name in ("position", "token", "span", "part")
        if name in rows and name not in keys and "span" in rows
    }
    cells = rows.groupby(["id", *keys], sort=False, dropna=False).agg({"effect": "mean", **shown}).reset_index()
    ours, theirs = (cells[cells["id"].str[0] == side].assign(id=lambda own: own["id"].str[1:]) for side in "01")
    table = ours.rename(columns={"effect": "first"}).assign(measure="effect")
    table = table.merge(theirs[["id", *keys, "effect"]].rename(columns={"effect": "second"}), on=["id", *keys])
    return table[["id", *keys, *shown, "measure", "first", "second"]].dropna(subset=["first", "second"]), keys


def _headline_scores(table: pd.DataFrame) -> pd.Series:
    """What a score's own finding is about, where that is not a difference of its two sides."""
    rows = with_margins(table.dropna(subset="id"))
    names = [name for name in (["margin"] if (rows["span"] == "foil").any() else ["logp"]) if name in rows]
    return rows.set_index(["id", "span"])[names].rename_axis(columns="measure").stack().dropna().astype(float)


def _require_same_measure(first: Result, second: Result, tables: Sequence[pd.DataFrame]) -> None:
    measures = [measure_of(result.meta) for result in (first, second)]
    if measures[0] != measures[1]:
        raise InputError(
            f"The first result is measured by {measures[0]} and the second by {measures[1]}. Use one for both."
        )
    held = {result.meta.get("setting", {}).get("functions", {}).get("metric") for result in (first, second)} - {None}
    if len(held) < 2:
        return
    if all(first.meta.get(key) == second.meta.get(key) for key in SAME_RUN):
        ours, theirs = (own.groupby("id")["metric_clean"].first() for own in tables)
        if (ours - theirs).abs().max() > 1e-2 * ours.abs().max():
            raise InputError("The two metrics give different values for the same run. Use one metric for both.")
    warn("The two metrics have the same code but hold different values. Make sure that they measure the same.")


def measure_of(meta: Mapping[str, Any]) -> str:
    if meta["probe"] == "rate":
        return f"ratings from 1 to {7 if meta['arguments']['method'] == 'expectation' else 100}"
    return f"the metric {meta['arguments'].get('metric') or 'logp'}"


def _warn_of_another_start(first: Result, second: Result) -> None:
    # A chat template brings its own first token.
    templated = any(result.meta["chat"] for result in (first, second))
    if templated and all("context" in record or "first" in record for record in first.records()):
        return
    key = "bos_token" if all("bos_token" in result.meta for result in (first, second)) else "bos"
    ours, theirs = ({True: "a BOS"}.get(result.meta[key], result.meta[key] or "no BOS") for result in (first, second))
    if ours != theirs:
        warn(
            f"The first result's texts start with {ours} and the second's with {theirs}, so some of the difference "
            "is that token's. Load both models with the same bos=."
        )


class CompareResult(Result):
    question = "How do two results differ, item by item?"

    @property
    def columns(self) -> Columns:
        return Columns(keys=(*self.arguments["keys"], "measure"), values=("difference", "first", "second"))

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, [*self.arguments["keys"], "measure"], always=["measure"])
        summary = means(self.table, keys, ["first", "second", "difference"])
        cells = group_means(self.table, keys, ["difference"]).groupby(keys, sort=False, dropna=False)
        summary["p"] = cells["difference"].agg(wilcoxon_p).to_numpy()
        # A score's margin is one planned test, and not one of the many of its spans.
        family = summary["measure"].isin(["margin", "logp"])
        return summary.assign(p_corrected=summary["p"].groupby(family).transform(bonferroni))

    def _choose_leading_row(self) -> Hashable:
        cells = self.default_summary
        if self.arguments["probe"] == "sweep":
            return by_size(cells.assign(effect=cells["difference"])).index[0]
        if self.arguments["probe"] != "score":
            return cells["difference"].abs().idxmax()
        own = cells[cells["span"] == main_span(cells)] if cells["span"].isin(SUBJECTS).any() else cells
        return own["measure"].map(list(MEASURES).index).idxmin()

    def _name_and_unit(self, value: str) -> tuple[str, str]:
        arguments = self.meta["sources"]["first"]["arguments"]
        return value, description.value_in_words(self._leading_row["measure"], arguments, self.records())[1]

    def _describe_procedure(self) -> str:
        parts = []
        for name, source in self.meta["sources"].items():
            alone = kind_of_saved(source)({"table": self.table[:0], "items": self.tables["items"]}, source)
            parts += [
                f"The {name} result was made as follows.",
                *filter(None, alone._describe_inputs()),
                alone._describe_procedure(),
            ]
        return (
            f"Two results of {self.arguments['probe']} were compared item by item, as second minus first. "
            f"{' '.join(parts)}"
        )

    def _describe_inputs(self) -> list[str]:
        return []

    def _describe_statistics(self) -> str:
        tests = "The table's p is that of a Wilcoxon test over groups, and p_corrected is Bonferroni's."
        picking = f" {description.picking_in_words('difference')}" if self._test_of_finding.among > 1 else ""
        return f"{super()._describe_statistics()} {tests}{picking}"

    @cached_property
    def _test_of_finding(self) -> Pick:
        """A score's leading row is fixed beforehand. Any other is the largest difference."""
        if self.arguments["probe"] == "score":
            return Pick(float("nan"), 1)
        among = self.default_summary[~is_thin(self.default_summary)] if self.arguments["probe"] == "sweep" else None
        return largest_mean(self.table, self._summary_keys, "difference", among=among)

    def _state_finding(self, row: pd.Series) -> str:
        first, second = self._names()
        is_picked = self.arguments["probe"] != "score" and len(self.default_summary) > 1
        subject = (
            f"The largest difference is in {self._subject(row)}. There" if is_picked else f"For {self._subject(row)}"
        )
        doubt = picked_doubt(row, "difference", self._test_of_finding)
        if self.table["difference"].abs().max() <= ROUNDING * self.table["first"].abs().max():
            doubt = " The two are equal on every item, up to rounding."
        return (
            f"{subject}, {second} minus {first} is {self._value_in_words(row, 'difference', self._unit(row))}: "
            f"{number(row['second'])} against {number(row['first'])}.{doubt}{self._causes()}"
        )

    def _subject(self, row: pd.Series) -> str:
        """The words for the value that is compared in this row."""
        probe, (first, second) = self.arguments["probe"], (source["arguments"] for source in self._sources)
        if probe == "score":
            return MEASURES[row["measure"]].format(SUBJECTS.get(row["span"], row["span"]))
        if probe == "sample":
            return f"the advantage of responses to the {row['side']} side"
        if probe == "rate":
            return "the model's rating"
        effect, place = "the effect", ""
        if probe == "sweep":
            is_exact = first.get("method", "exact") == second.get("method", "exact") == "exact"
            effect, place = "the effect" if is_exact else "the estimated effect", f" of {self._place(row)}"
        elif probe == "localize":
            effect, place = f"the {row['direction']} effect", f" of the top {row['k']} of {row['site']}"
        elif first["sites"] == second["sites"]:
            place = f" of {and_list(first['sites'], 6)}"
        if first["at"] == second["at"] != "each" and not any("@" in site for site in first["sites"] + second["sites"]):
            place += f" at {edit_words.at_in_words(first['at'], self.records())}"
        if "scale" in row:
            place += f", at scale {number(row['scale'])},"
        return f"{effect}{place} on {edit_words.metric_in_words(first.get('metric'), self.records())}"

    def _unit(self, row: pd.Series) -> str:
        if row["measure"] == "effect":
            return edit_words.unit_in_words(self._sources[0]["arguments"], self.records())
        return UNITS.get(row["measure"], edit_words.SUMMED)

    @property
    def _sources(self) -> list[dict[str, Any]]:
        return list(self.meta["sources"].values())

    def _causes(self) -> str:
        """Say how the two runs differ, unless their names say it all."""
        causes = differences.of_models(*self._sources) + differences.of_arguments(*self._sources)
        if not causes or (len(causes) == 1 and self._names() != RUNS):
            return ""
        mixed = ", so the difference cannot be put down to one of these" if len(causes) > 1 else ""
        return f" The two runs differ in {and_list(causes)}{mixed}."

    def _place(self, row: pd.Series) -> str:
        place = ".".join(str(row[key]) for key in ("site", "layer", "unit") if pd.notna(row.get(key)))
        if "position" in row or "part" in row:
            place += (
                f" at position {row['position']}" if "position" in row else f" at {spoken(row['span'], row['part'])}"
            )
        return place

    def _rows_for_display(self) -> pd.DataFrame:
        if self.arguments["probe"] != "sweep":
            return self.default_summary
        cells = self.default_summary.loc[
            by_size(self.default_summary.assign(effect=self.default_summary["difference"])).index
        ]
        return cells.drop(columns=["measure", *["span", "part"] * ("anchor" in cells)])

    def _of_cells(self) -> go.Figure:
        cells = self.default_summary.assign(
            **{f"effect{end}": self.default_summary[f"difference{end}"] for end in ("", "_low", "_high")}
        )
        if "position" in cells:
            cells["token"] = cells["position"].map(self.table.groupby("position")["token"].first())
        of_features = any(source.get("bases") for source in self.meta["sources"].values())
        panels = SweepPanels(cells, self.table, self._leading_row, "difference of effects", False, of_features)
        first, second = (name.rstrip("/").rpartition("/")[2] for name in self._names())
        return panels.drawn(theme.panels(f"Effects of {second} minus {first}", panels.names, height=440))

    def _names(self) -> list[str]:
        """The runs go by their models' names only where they were made by the same call."""
        models = [differences.model_name(source) for source in self._sources]
        return RUNS if models[0] == models[1] or differences.of_arguments(*self._sources) else models

    def _draw(self) -> go.Figure:
        if self.arguments["probe"] == "sweep":
            return self._of_cells()
        rows = self._rows_behind_finding()
        measure = rows["measure"].iloc[0]
        figure = theme.panels(
            f"Item by item: {', '.join(str(self._leading_row[key]) for key in self._summary_keys)}", [""], height=480
        )
        ends = [rows[["first", "second"]].min().min(), rows[["first", "second"]].max().max()]
        figure.add_scatter(
            x=ends, y=ends, mode="lines", line={"color": theme.GREY, "dash": "dash"}, name="no difference"
        )
        figure.add_scatter(
            x=rows["first"],
            y=rows["second"],
            text=rows["id"].map(theme.literal),
            mode="markers",
            name="item",
            marker_color=theme.colour(0, 0.6),
        )
        mean = {"color": "black", "symbol": "diamond", "size": 9}
        figure.add_scatter(
            x=[self._leading_row["first"]], y=[self._leading_row["second"]], mode="markers", marker=mean, name="mean"
        )
        first, second = (theme.literal(f"{measure}, {name.rstrip('/').rpartition('/')[2]}") for name in self._names())
        return figure.update_xaxes(title=first).update_yaxes(title=second)
