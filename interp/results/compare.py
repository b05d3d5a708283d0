"""Two results of one probe on the same items, such as a base and a tuned checkpoint's."""

from collections.abc import Hashable, Mapping, Sequence
from os import PathLike
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import bonferroni, group_means, means, wilcoxon_p
from interp.arguments import checked
from interp.errors import InputError, warn
from interp.results import theme
from interp.results.base import Result, derived, merged_keys
from interp.results.matching import require_matched
from interp.results.score import SUBJECTS, main_span, with_margins
from interp.results.text import doubt, number

# probe: (the columns that tell its rows apart, the values to compare)
COMPARED = {
    "score": (["span"], ["delta", "delta_sum"]),
    "sample": (["side"], ["advantage"]),
    "patch": ([], ["effect"]),
    "steer": ([], ["effect"]),
    "localize": (["site", "k", "direction"], ["effect"]),
    "rate": ([], ["rating"]),
}
# Of a score, from the most telling on.
MEASURES = {
    "margin": "the answer's log-probability minus the foil's",
    "delta_sum": "the log-probability of {}, clean minus corrupt",
    "logp": "the log-probability of {}",
    "delta": "the log-probability per token of {}, clean minus corrupt",
}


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
    first._require_rows()
    second._require_rows()
    names = require_matched(first._tables["items"], second._tables["items"])
    tables = first.table, second.table.assign(id=second.table["id"].map(names).astype("str"))
    _require_same_measure(first, second, tables)
    _warn_of_another_start(first, second)
    sides = [
        own.groupby(["id", *keys], sort=False)[values].mean().rename_axis(columns="measure").stack() for own in tables
    ]
    if probe == "score":
        sides = [pd.concat([own, _headline_scores(rows)]) for own, rows in zip(sides, tables, strict=True)]
    table = pd.concat(sides, axis=1, keys=["first", "second"], join="inner").dropna().reset_index()
    if probe == "score":
        # Both sides of a pair share these spans, so their delta is always zero.
        table = table[~table["span"].isin(["context", "prefix"])].reset_index(drop=True)
    if table.empty:
        raise InputError("The two results have no item in common with a value in both.")
    unmatched = set(second.table["id"]) - set(names)
    if lone := len({*first.table["id"], *tables[1]["id"].dropna()} - set(table["id"])) + len(unmatched):
        warn(f"{lone} items have a value in only one of the results, and are left out.")
    table["difference"] = table["second"] - table["first"]
    # The input's columns follow `group` in every table.
    carried = first.table.drop_duplicates("id").set_index("id").loc[:, "group":]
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


def _headline_scores(table: pd.DataFrame) -> pd.Series:
    """What a score's own finding is about, where that is not a difference of its two sides."""
    rows = with_margins(table.dropna(subset="id"))
    names = [name for name in (["margin"] if (rows["span"] == "foil").any() else ["logp"]) if name in rows]
    return rows.set_index(["id", "span"])[names].rename_axis(columns="measure").stack().dropna().astype(float)


def _require_same_measure(first: Result, second: Result, tables: Sequence[pd.DataFrame]) -> None:
    measures = [_measure_of(result.meta) for result in (first, second)]
    if measures[0] != measures[1]:
        raise InputError(
            f"The first result is measured by {measures[0]} and the second by {measures[1]}. Use one for both."
        )
    held = {result.meta.get("setting", {}).get("metric") for result in (first, second)} - {None}
    if len(held) < 2:
        return
    if all(first.meta.get(key) == second.meta.get(key) for key in ("weights", "dtype", "bos", "chat", "input_hash")):
        ours, theirs = (own.groupby("id")["metric_clean"].first() for own in tables)
        if (ours - theirs).abs().max() > 1e-2 * ours.abs().max():
            raise InputError("The two metrics give different values for the same run. Use one metric for both.")
    warn("The two metrics have the same code but hold different values. Make sure that they measure the same.")


def _measure_of(meta: Mapping[str, Any]) -> str:
    if meta["probe"] == "rate":
        return f"ratings from 1 to {7 if meta['arguments']['method'] == 'expectation' else 100}"
    return f"the metric {meta['arguments'].get('metric') or 'logp'}"


def _warn_of_another_start(first: Result, second: Result) -> None:
    # A chat template brings its own first token.
    templated = any(result.meta["chat"] for result in (first, second))
    if templated and all("context" in record or "first" in record for record in first._records()):
        return
    key = "bos_token" if all("bos_token" in result.meta for result in (first, second)) else "bos"
    ours, theirs = ({True: "a BOS"}.get(result.meta[key], result.meta[key] or "no BOS") for result in (first, second))
    if ours != theirs:
        warn(
            f"The first result's texts start with {ours} and the second's with {theirs}, so some of the difference "
            "is that token's. Load both models with the same bos=."
        )


class CompareResult(Result):
    _question = "How do two results differ, item by item?"
    _measure = "difference"
    _averaged = ("first", "second", "difference")

    def _summary(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, [*self._arguments["keys"], "measure"], always=["measure"])
        summary = means(self.table, keys, ["first", "second", "difference"])
        cells = group_means(self.table, keys, ["difference"]).groupby(keys, sort=False, dropna=False)
        summary["p"] = cells["difference"].agg(wilcoxon_p).to_numpy()
        # A score's margin is one planned test, and not one of the many of its spans.
        family = summary["measure"].isin(["margin", "logp"])
        return summary.assign(p_corrected=summary["p"].groupby(family).transform(bonferroni))

    @property
    def _keys(self) -> list[str]:
        return [*self._arguments["keys"], "measure"]

    def _leading(self) -> Hashable:
        cells = self._cells
        if self._arguments["probe"] != "score":
            return cells["difference"].abs().idxmax()
        own = cells[cells["span"] == main_span(cells)] if cells["span"].isin(SUBJECTS).any() else cells
        return own["measure"].map(list(MEASURES).index).idxmin()

    def _finding(self, row: pd.Series) -> str:
        measure = MEASURES.get(row["measure"], "the " + row["measure"]).format(
            SUBJECTS.get(row.get("span"), row.get("span"))
        )
        cell = "".join(f", {key} {row[key]}" for key in self._arguments["keys"] if key != "span")
        among = f" (the largest change of {len(self._cells)})" * bool(cell and len(self._cells) > 1)
        first, second = self._names()
        return (
            f"For {measure}{cell}{among}, {second} minus {first} is {self._stated(row, 'difference')}: "
            f"{number(row['second'])} against {number(row['first'])}.{doubt(row, 'difference')}"
        )

    def _names(self) -> list[str]:
        models = [source["model"] + " (edited)" * bool(source.get("edits")) for source in self.meta["sources"].values()]
        return models if len(set(models)) == 2 else ["the first run", "the second run"]

    def _figure(self) -> go.Figure:
        rows = self._headline_rows()
        measure = rows["measure"].iloc[0]
        figure = theme.panels(
            f"Item by item: {', '.join(str(self._lead[key]) for key in self._keys)}", [""], height=480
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
        figure.add_scatter(x=[self._lead["first"]], y=[self._lead["second"]], mode="markers", marker=mean, name="mean")
        first, second = (theme.literal(f"{measure}, {name.rstrip('/').rpartition('/')[2]}") for name in self._names())
        return figure.update_xaxes(title=first).update_yaxes(title=second)
