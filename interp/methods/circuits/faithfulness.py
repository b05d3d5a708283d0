"""How faithful a circuit is: the result of `check_circuit`, and what the result of `circuit` shares with it.

Effects are given as shares of the *gap*, which is the whole model's metric minus the empty circuit's.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import scipy
from jaxtyping import Float

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.methods.patching.patch_result import SMALLEST_GAP
from interp.plots import theme
from interp.results import edit_words
from interp.results.base import By, Columns, Result
from interp.results.edit_words import PER_TOKEN, unit_in_words
from interp.results.text import and_list, counted, doubt, interval, number
from interp.stats import intervals
from interp.stats.statistics import means
from interp.stimuli.circuits import Circuit, ModelShape, as_circuit

Check = Literal["faithful", "complete", "minimal", "areas"]
CHECKS: tuple[Check, ...] = get_args(Check)
# The checks that have a row in the summary, each with the value of a good circuit. The areas have a table of their own.
BEST_VALUES = {"faithful": "at 1", "complete": "at 0", "minimal": "above 0"}
# MIB, the Mechanistic Interpretability Benchmark, measures circuits that have these shares of a model's members.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# Values, the low ends of their intervals, and the high ends.
WithInterval = Float[np.ndarray, "3 *cell"]
SHAPE = ("layers", "heads", "key_heads", "d_model", "parallel")
NO_GAP = "The mean gap between the whole model and the empty circuit may be zero, so no shares of it are given."
# These columns say which run a row is. A check needs all of its runs, so a summary cannot go by them.
RUN = ("control", "subset", "member")


def effects_and_gaps(rows: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, Float[np.ndarray, " group"]]:
    """Give each group's mean `effect`, with a column for each combination of `keys`, and its mean `gap`."""
    effects = rows.groupby(["group", *keys])["effect"].mean().unstack(keys)
    return effects, rows.groupby("group")["gap"].mean().to_numpy()


def shares_of_gap(
    effects: Float[np.ndarray, " group *cell"], gaps: Float[np.ndarray, " group"], comparisons: int = 1
) -> WithInterval:
    """Divide the mean effects by the mean gap. All is NaN if that gap may be zero.

    The intervals are Fieller's, widened by Bonferroni's rule for a value that is picked from so many `comparisons`.
    """
    shares = np.full((3, *effects.shape[1:]), np.nan)
    low, high = intervals.of_mean(gaps)
    if low <= 0 <= high or abs(gaps.mean()) <= SMALLEST_GAP:
        return shares
    shares[0] = effects.mean(0) / gaps.mean()
    if len(gaps) > 1:
        shares[1:] = intervals.of_ratios(effects, gaps, scipy.stats.t.isf(0.025 / comparisons, len(gaps) - 1))
    return shares


def absolute(shares: WithInterval) -> WithInterval:
    value, low, high = shares
    return np.stack([np.abs(value), np.maximum(np.maximum(low, -high), 0), np.maximum(high, -low)])


def as_columns(name: str, values: WithInterval) -> dict[str, np.ndarray]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def member_names(members: pd.DataFrame) -> pd.Series:
    """Name the members as `check_circuit` takes them, such as "head.9.9 → logits@last"."""
    names = members["sender"]
    if "receiver" in members:
        names = names + " → " + members["receiver"]
    if "at" in members:
        names = names.where(members["at"] == "", names + "@" + members["at"])
    return names


def circuit_from(source: Any, shape: ModelShape, size: int | None) -> Circuit:
    """Take the circuit of a result, a list or a file, for a model of this shape. `size` keeps its best members."""
    if isinstance(source, WithCircuit):
        circuit = source._circuit(size)
        circuit.require_shape(shape)
        return circuit
    if isinstance(source, Result):
        raise InputError(
            f"A result of {source.provenance.probe} holds no circuit. Give one of circuit, or a list of sites."
        )
    return as_circuit(source, shape, size)


class WithCircuit(Result):
    # The summary's column that holds a share of the gap.
    _share_column: str

    @abstractmethod
    def _circuit(self, size: int | None) -> Circuit:
        """Give the circuit that the finding is about, or with `size` so many of the best members."""

    @property
    def _shape(self) -> dict[str, Any]:
        return {key: self.meta.get(key) for key in SHAPE}

    @property
    def _level(self) -> str:
        return self.arguments["level"]

    @property
    def _places(self) -> list[str | int]:
        return self.arguments["at"]

    def _describe_circuit_runs(self) -> str:
        sentences = [
            "A circuit runs on the clean text, while all that lies outside it takes its value from the corrupt run."
        ]
        if self._level == "node":
            sentences.append("The embedding was part of every circuit, also of the empty one.")
        if self._places:
            places = [*map(edit_words.at_in_words, self._places), "the other tokens"]
            sentences.append(f"There were separate members for {and_list(places)}.")
        sentences.append(edit_words.metric_as_sentence(self.arguments, self.records(), self.provenance))
        sentences.append(f"The controls were {counted(self.arguments['controls'], 'random circuit')} of each size.")
        return " ".join(sentences)

    def _describe_statistics(self) -> str:
        return (
            f"{super()._describe_statistics()} The gap is the whole model's metric minus the empty circuit's, and a "
            "share of it has Fieller's interval."
        )

    def _run_in_words(self, name: str) -> str:
        return f"{name} was run on the clean texts, while every other {self._level} had its corrupt value at all tokens"

    def _controls_and_gap_in_words(self, row: pd.Series, gap: float) -> str:
        """Say what share the random circuits recover, and how large the mean gap is."""
        random = f"random_{self._share_column}"
        controls = f"Random circuits of that size recover {interval(row, random)}. " if pd.notna(row[random]) else ""
        return controls + self._gap_in_words(gap)

    def _gap_in_words(self, gap: float) -> str:
        arguments, records = self.arguments, self.records()
        size = gap * edit_words.effect_sign(arguments)
        wrong_way = ", which is in favour of the corrupt side" if size < 0 else ""
        return (
            f"The gap between the whole model and the empty circuit is {number(size)} "
            f"{edit_words.unit_in_words(arguments, records)}{wrong_way}. "
            f"The metric is {edit_words.metric_in_words(arguments['metric'], records, self.provenance)}."
        )

    def _rows_for_display(self) -> pd.DataFrame:
        return self.default_summary.dropna(axis=1, how="all")

    @checked()
    def summary(self, by: By = None) -> pd.DataFrame:
        summary = super().summary(by)
        if summary[self._share_column].isna().all():
            warn(NO_GAP)
        return summary

    def areas(self) -> pd.DataFrame:
        """Give MIB's two areas, over circuits that have from 0.1% of the members to all of them.

        CPR is the area under the faithfulness, with the members ranked by signed score. CMD is the area between the
        faithfulness and 1, with the members ranked by the size of their scores.
        """
        areas = self._areas()
        if areas["value"].isna().all():
            warn(NO_GAP)
        elif areas["value"].isna().any():
            warn("This result did not measure circuits by signed score, so it has no CPR. Run it into a new folder.")
        return areas

    def _areas(self) -> pd.DataFrame:
        curve = self._extra_table("curve", "That needs a score for every member: run circuit again.")
        by_size, gaps = effects_and_gaps(curve, ["share"])
        by_sign, _ = effects_and_gaps(curve.assign(effect=curve["signed_effect"]), ["share"])
        x = by_size.columns.to_numpy(float)
        cpr = shares_of_gap(np.trapezoid(by_sign.to_numpy(), x), gaps)
        cmd = np.trapezoid(absolute(shares_of_gap(by_size.to_numpy() - gaps[:, None], gaps, len(x))), x)
        return pd.DataFrame({"area": ["CPR", "CMD"], "n": len(gaps), **as_columns("value", np.transpose([cpr, cmd]))})

    @checked()
    def overlap(self, other: Any, size: int | None = None) -> pd.DataFrame:
        """Count the edges and the nodes that this circuit shares with the `other`, given as `check_circuit` takes it.

        In the table, `iou` is the shared ones over those in either. With `size`, both are cut to so many members.
        """
        first, second = self._circuit(size).members, circuit_from(other, self._shape, size).members
        names = {}
        if "receiver" in first and "receiver" in second:
            names["edge"] = [set(member_names(members[["sender", "receiver"]])) for members in (first, second)]
        names["node"] = [self._nodes_in(first), self._nodes_in(second)]
        if "at" in first and first.columns.equals(second.columns):
            names[f"{self._level} at a place"] = [set(member_names(first)), set(member_names(second))]
        rows = [(level, len(a), len(b), len(a & b)) for level, (a, b) in names.items()]
        table = pd.DataFrame(rows, columns=["level", "first", "second", "shared"])
        return table.assign(iou=table["shared"] / (table["first"] + table["second"] - table["shared"]))

    def _nodes_in(self, members: pd.DataFrame) -> set[str]:
        ends = [*members["sender"], *map(self._node_of, members.get("receiver", ()))]
        return {name for name in ends if name.startswith(("head.", "mlp.", "attn."))}

    def _node_of(self, receiver: str) -> str:
        """Name the head that a query, key or value belongs to. A key or value that heads share is a node by itself."""
        kind, _, numbers = receiver.partition(".")
        if kind == "q" or (kind in ("k", "v") and not self.meta["shared_keys"]):
            return f"head.{numbers}"
        return receiver


def _member_values(rows: pd.DataFrame) -> WithInterval:
    """Give each member's largest effect over the subsets."""
    table, gaps = effects_and_gaps(rows, ["member", "subset"])
    effects = table.to_numpy().reshape(len(gaps), rows["member"].nunique(), -1)
    # The weakest member's low end rests on one subset of each member, and its high end on each subset of one member.
    return absolute(shares_of_gap(effects, gaps, comparisons=max(effects.shape[1:]))).max(2)


def _check_value(check: str, rows: pd.DataFrame) -> WithInterval:
    """Give one circuit's value in one check."""
    if check == "minimal":
        return _member_values(rows).min(1)
    effects, gaps = effects_and_gaps(rows, ["subset"])
    shares = shares_of_gap(effects.to_numpy(), gaps, comparisons=effects.shape[1])
    return shares[:, 0] if check == "faithful" else absolute(shares).max(1)


class CheckResult(WithCircuit):
    """The table has a row for each pair and run of a `check`: "faithful", "complete" or "minimal". `control` is 0 for
    your circuit and counts the random ones, and `subset` and `member` number what was taken out. `effect` is the
    check's difference in the metric, and `gap` is the whole model's metric minus the empty circuit's. The summary's
    `value` is their ratio, and `random_value` that of random circuits. `kl`, `random_kl` and `empty_kl` are how far the
    circuit, random ones and the empty one diverge from the whole model, in nats.

    Example:
        >>> interp.check_circuit(model, pairs[:2], ["mlp.0", "head.9.9@last"], checks="faithful").summary()
    """

    columns = Columns(keys=("check",), values=("effect", "gap", "kl", "empty_kl"), details=RUN)
    _share_column = "value"

    @property
    def question(self) -> str:
        return f"Is the circuit {and_list(self._checks)}?"

    @property
    def _checks(self) -> list[str]:
        """The checks that were run, in the order of the summary's rows."""
        return [check for check in self.arguments.get("checks") or CHECKS if check in BEST_VALUES]

    @property
    def measured_by(self) -> str:
        # Results are ranked by their first check, so that must be the same one.
        first = self._checks[0]
        return super().measured_by + ("" if first == "faithful" else f' in the check "{first}"')

    @cached_property
    def members(self) -> pd.DataFrame:
        """Each member's largest effect over the subsets, as a share of the gap. `member` is its number in `table`."""
        if "minimal" not in self._checks:
            raise InputError('The members\' effects were not measured. Check again with "minimal" among checks=.')
        names = self._extra_table("members", "")
        values = as_columns("value", _member_values(self.table.query("check == 'minimal' and control == 0")))
        return names.assign(member=range(len(names)), **values).sort_values("value", kind="stable", ignore_index=True)

    @property
    def subsets(self) -> pd.DataFrame:
        """The members of each subset that was taken out. Subset 0 has none."""
        return self._extra_table("subsets", "").join(self._extra_table("members", ""), on="member")

    def _circuit(self, size: int | None) -> Circuit:
        return Circuit(self._extra_table("members", ""), places=self._places, shape=self._shape).top(size)

    def _split_columns(self) -> list[str]:
        return [name for name in super()._split_columns() if name not in RUN]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys, summary = list(dict.fromkeys([*by, "check"])), []
        for labels, rows in self.table.groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, labels, strict=True)) | {"n": rows["group"].nunique()}
            value, *controls = (_check_value(row["check"], runs) for _, runs in rows.groupby("control"))
            row |= as_columns("value", value)
            row |= as_columns("random_value", np.mean(controls, axis=0) if controls else np.full(3, np.nan))
            if row["check"] == "faithful":
                is_control = rows["control"] > 0
                divergences = rows.assign(kl=rows["kl"].mask(is_control), random_kl=rows["kl"].where(is_control))
                row |= means(divergences, [], ["kl", "random_kl", "empty_kl"]).drop(columns="n").iloc[0].to_dict()
            summary.append(row)
        return pd.DataFrame(summary)

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self.table[(self.table["check"] == self._checks[0]) & (self.table["control"] == 0)]

    def _areas(self) -> pd.DataFrame:
        if "areas" not in (self.arguments.get("checks") or CHECKS):
            raise InputError('MIB\'s areas were not measured. Check again with "areas" among checks=.')
        return super()._areas()

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        if self.partial or pd.isna(self._leading_row["value"]):
            return {}
        areas = {"MIB's areas": self._areas()} if "curve" in self.tables else {}
        if "minimal" not in self._checks:
            return {**areas}
        return {"Its members, the weakest first": self.members.drop(columns="member"), **areas}

    def _describe_procedure(self) -> str:
        ways = ["whole"]
        if self._checks != ["faithful"]:
            ways.append(f"with {counted(self.arguments['subsets'], 'subset')} of its members taken out")
        if "minimal" in self._checks:
            ways.append("with each member taken out")
        circuit = f"A given circuit of {counted(self.arguments['size'], self._level)}"
        sentences = [f"{circuit} was run {and_list(ways)}, to check whether it is {and_list(self._checks)}."]
        if "curve" in self.tables:
            sentences.append(f"For MIB's areas, circuits of {len(MIB_SHARES)} sizes were chosen by its scores and run.")
        return " ".join([*sentences, self._describe_circuit_runs()])

    def _describe_statistics(self) -> str:
        searches = {"complete": "completeness", "minimal": "minimality"}
        names = [searches[check] for check in self._checks if check in searches]
        if not names:
            return super()._describe_statistics()
        searched = "subsets and members" if "minimal" in self._checks else "subsets"
        return (
            f"{super()._describe_statistics()} The intervals of {and_list(names)} allow for the search over "
            f"{searched}, by Bonferroni's rule."
        )

    @cached_property
    def _gap(self) -> pd.DataFrame:
        """One row, with the mean `gap` and its interval."""
        return means(self._rows_behind_finding(), [], ["gap"])

    def _state_finding(self, row: pd.Series) -> str:
        name = f"The circuit of {counted(self.arguments['size'], self._level)}"
        sentences = [f"{self._run_in_words(name)}."]
        if pd.isna(row["value"]):
            return " ".join(sentences + self._without_gap(row))
        words = {"faithful": self._faithfulness, "complete": self._completeness, "minimal": self._minimality}
        sentences += [words[check["check"]](check) for _, check in self.default_summary.iterrows()]
        if "faithful" not in self._checks:
            sentences.append(self._gap_in_words(self._gap["gap"][0]))
        return " ".join(sentences)

    def _without_gap(self, row: pd.Series) -> list[str]:
        size = interval(self._gap.iloc[0], "gap", unit_in_words(self.arguments, self.records()))
        sentences = [
            f"The gap between the whole model and the empty circuit is {size}.",
            "That may be chance and the true gap may be zero, so no share of it is given.",
        ]
        if "faithful" not in self._checks:
            return sentences
        divergence = self._value_in_words(row, "kl", PER_TOKEN)
        empty = number(row["empty_kl"])
        return [f"Its KL divergence from the model is {divergence}, where the empty circuit's is {empty}.", *sentences]

    def _faithfulness(self, row: pd.Series) -> str:
        return (
            f"The share of the gap that it recovers is {self._value_in_words(row, 'value')}.{doubt(row, 'value')} "
            f"{self._controls_and_gap_in_words(row, self._gap['gap'][0])} The circuit's KL divergence from the model "
            f"is {interval(row, 'kl', PER_TOKEN)}, where the empty circuit's is {number(row['empty_kl'])}."
        )

    def _completeness(self, row: pd.Series) -> str:
        # Subset 0 is the empty one.
        count = self.table["subset"].nunique() - 1
        sentence = f"Circuit and model differ by {interval(row, 'value')} of the gap."
        if count:
            sentence = (
                f"Whole, and with {counted(count, 'subset')} of its members taken out of both in turn, circuit and "
                f"model differ by up to {interval(row, 'value')} of the gap."
            )
        if row["value_low"] > 0:
            return f"{sentence} So it is not complete."
        return f"{sentence} That is no clear difference." if row["value_low"] == 0 else sentence

    def _minimality(self, row: pd.Series) -> str:
        name = "" if self.partial else f", {member_names(self.members)[0]},"
        sentence = f"Its weakest member{name} moves the metric by at most {interval(row, 'value')} of the gap."
        if row["value_low"] > 0:
            return f"{sentence} So every member has a clear effect."
        return f"{sentence} So not every member has a clear effect." if row["value_low"] == 0 else sentence

    def _draw(self) -> go.Figure:
        figure = self._new_figure(f"A circuit of {counted(self.arguments['size'], self._level)}")
        rows, value, unit = self.default_summary, "value", "share of the gap"
        if rows["value"].isna().all() and "faithful" not in self._checks:
            theme.add_points(figure, self._gap, ["the gap, which may be zero"], "gap", "", 0)
            return figure.update_yaxes(title=f"gap ({edit_words.effect_unit(self.arguments)})")
        if rows["value"].isna().all():
            rows, value, unit = rows[:1], "kl", "KL from the model (nats per token)"
        theme.add_points(figure, rows, rows["check"], value, "circuit", 0, lead=self._leading_row)
        theme.add_points(figure, rows, rows["check"], f"random_{value}", "random circuits", 7)
        best = f"best {and_list([BEST_VALUES[check] for check in self._checks])}" if value == "value" else ""
        return figure.update_xaxes(title=best).update_yaxes(title=unit)
