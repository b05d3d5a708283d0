"""What the results of `circuit` and `check_circuit` share: shares of the gap, MIB's areas, overlaps, and words.

The *gap* is the whole model's metric minus the empty circuit's.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.methods.patching.patch_result import SMALLEST_GAP
from interp.results import edit_words
from interp.results.base import By, Result
from interp.results.text import and_list, counted, interval, number
from interp.stats import intervals
from interp.stimuli.circuits import Circuit, as_circuit
from interp.stimuli.mib import ModelShape

# MIB, the Mechanistic Interpretability Benchmark, measures circuits that have these shares of a model's members.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# Values, the low ends of their intervals, and the high ends.
WithInterval = Float[np.ndarray, "3 *cell"]
SHAPE = ("layers", "heads", "key_heads", "d_model", "parallel")
NO_GAP = "The mean gap between the whole model and the empty circuit may be zero, so no shares of it are given."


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

    def _describe_circuit_runs(self) -> str:
        sentences = [
            "A circuit runs on the clean text, while all that lies outside it takes its value from the corrupt run."
        ]
        if self._level == "node":
            sentences.append("The embedding was part of every circuit, also of the empty one.")
        if self.arguments["at"]:
            places = [*map(edit_words.at_in_words, self.arguments["at"]), "the other tokens"]
            sentences.append(f"There were separate members for {and_list(places)}.")
        sentences.append(edit_words.metric_as_sentence(self.arguments, self.records()))
        sentences.append(f"The controls were {counted(self.arguments['controls'], 'random circuit')} of each size.")
        return " ".join(sentences)

    def _describe_statistics(self) -> str:
        return (
            f"{super()._describe_statistics()} The gap is the whole model's metric minus the empty circuit's, and a "
            "share of it has Fieller's interval."
        )

    def _how_it_ran(self) -> str:
        """Give the words of a finding that follow the name of a circuit."""
        return f"was run on the clean texts, while every other {self._level} had its corrupt value at all tokens"

    def _controls_and_gap_in_words(self, row: pd.Series, gap: float) -> str:
        """Say what share the random circuits recover, and how large the mean gap is."""
        random = f"random_{self._share_column}"
        controls = f"Random circuits of that size recover {interval(row, random)}. " if pd.notna(row[random]) else ""
        arguments, records = self.arguments, self.records()
        size = gap * edit_words.effect_sign(arguments)
        wrong_way = ", which is in favour of the corrupt side" if size < 0 else ""
        return (
            f"{controls}The gap between the whole model and the empty circuit is {number(size)} "
            f"{edit_words.unit_in_words(arguments, records)}{wrong_way}. "
            f"The metric is {edit_words.metric_in_words(arguments['metric'], records)}."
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
        """Count the edges and the nodes that this circuit shares with another, as `check_circuit` takes it.

        `iou` is the shared ones over those in either. With `size`, both are cut to so many members.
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
