"""What the results of `circuit` and `check_circuit` share: MIB's areas, the overlap with another circuit, and words."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.methods.circuits.faithfulness import mib_areas
from interp.results import edit_words
from interp.results.base import By, Result
from interp.results.edit_words import effect_sign
from interp.results.text import and_list, counted, number
from interp.stimuli.circuits import Circuit, as_circuit
from interp.stimuli.mib import ModelShape

SHAPE = ("layers", "heads", "key_heads", "d_model", "parallel")
NO_GAP = "The mean gap between the whole model and the empty circuit may be zero, so no shares of it are given."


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

    def _gap_in_words(self, gap: float) -> str:
        """Give the sentence on the mean gap, of which the circuits recover a share."""
        arguments, records = self.arguments, self.records()
        size = gap * effect_sign(arguments)
        wrong_way = ", which is in favour of the corrupt side" if size < 0 else ""
        return (
            f"The gap between the whole model and the empty circuit is {number(size)} "
            f"{edit_words.unit_in_words(arguments, records)}{wrong_way}. "
            f"The metric is {edit_words.metric_in_words(arguments['metric'], records)}."
        )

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
        return mib_areas(self._extra_table("curve", "That needs a score for every member: run circuit again."))

    @checked()
    def overlap(self, other: Any, size: int | None = None) -> pd.DataFrame:
        """Count the edges and the nodes that this circuit shares with another, as `check_circuit` takes it.

        `iou` is the shared ones over those in either. With `size`, both are cut to so many members.
        """
        first, second = self._circuit(size).members, circuit_from(other, self._shape, size).members
        rows = []

        def count(level: str, names_in: Callable[[pd.DataFrame], Iterable[str]]) -> None:
            a, b = set(names_in(first)), set(names_in(second))
            rows.append((level, len(a), len(b), len(a & b), len(a & b) / len(a | b) if a | b else np.nan))

        if "receiver" in first and "receiver" in second:
            count("edge", lambda members: member_names(members[["sender", "receiver"]]))
        count("node", self._nodes_in)
        if "at" in first and first.columns.equals(second.columns):
            count(f"{self._level} at a place", member_names)
        return pd.DataFrame(rows, columns=["level", "first", "second", "shared", "iou"])

    def _nodes_in(self, members: pd.DataFrame) -> list[str]:
        ends = [*members["sender"], *map(self._node_of, members.get("receiver", ()))]
        return [name for name in ends if name.startswith(("head.", "mlp.", "attn."))]

    def _node_of(self, receiver: str) -> str:
        """Name the head that a query, key or value belongs to. A key or value that heads share is a node by itself."""
        kind, _, numbers = receiver.partition(".")
        if kind == "q" or (kind in ("k", "v") and not self.meta["shared_keys"]):
            return f"head.{numbers}"
        return receiver
