"""What the results that hold a circuit share: MIB's areas, the overlap with another, and files."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.methods.circuits import faithfulness
from interp.results import edit_words
from interp.results.base import Result
from interp.results.edit_words import effect_sign
from interp.results.text import and_list, counted, number
from interp.stimuli.atomic import write_file
from interp.stimuli.circuits import Circuit, as_circuit

SHAPE = ("layers", "heads", "key_heads", "d_model", "parallel")
NO_GAP = "The mean gap between the whole model and the empty circuit may be zero, so no shares of it are given."
KL_UNIT = edit_words.PER_TOKEN


def member_names(members: pd.DataFrame) -> pd.Series:
    """Such as "head.9.9 → logits@last", as `check_circuit` takes them."""
    names = members["sender"] + (" → " + members["receiver"] if "receiver" in members else "")
    return names + ("@" + members["at"]).where(members["at"] != "", "") if "at" in members else names


def helpfulness(ranked: pd.DataFrame, arguments: Mapping[str, Any]) -> pd.Series:
    """Give the members that `circuit` ranked their signed scores, which are positive for those that help.

    Learning gives only an order, so there the score falls with the rank.
    """
    if arguments["method"] == "learned":
        return pd.Series(1 - np.arange(len(ranked)) / len(ranked), ranked.index)
    return ranked["estimated_effect"] * effect_sign(arguments)


def helpful_first(ranked: pd.DataFrame, arguments: Mapping[str, Any]) -> pd.DataFrame:
    """Give the names of the members that `circuit` ranked, in the order of their signed scores."""
    order = helpfulness(ranked, arguments).sort_values(ascending=False, kind="stable").index
    return ranked.loc[order].drop(columns="estimated_effect").reset_index(drop=True)


class WithCircuit(Result):
    @abstractmethod
    def _circuit(self, size: int | None) -> Circuit: ...

    @property
    def _shape(self) -> dict[str, Any]:
        return {key: self.meta.get(key) for key in SHAPE}

    @property
    def _level(self) -> str:
        return self.arguments["level"]

    @property
    def _places(self) -> list[str | int]:
        return self.arguments["at"]

    def _running(self) -> str:
        """The sentences of a description on how any circuit is run and measured."""
        arguments = self.arguments
        metric = edit_words.metric_as_sentence(arguments, self.records())
        places = [edit_words.at_in_words(at) for at in self._places]
        apart = f" There were separate members for {and_list([*places, 'the other tokens'])}." if places else ""
        embedding = " The embedding was part of every circuit, also of the empty one." if self._level == "node" else ""
        return (
            "A circuit runs on the clean text, while all that lies outside it takes its value from the corrupt "
            f"run.{embedding}{apart} {metric} The controls were "
            f"{counted(arguments['controls'], 'random circuit')} of each size."
        )

    def _describe_statistics(self) -> str:
        return (
            f"{super()._describe_statistics()} The gap is the whole model's metric "
            "minus the empty circuit's, and a share of it has "
            "Fieller's interval."
        )

    def _how_it_ran(self) -> str:
        """The words of a finding that follow the name of a circuit."""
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

    def areas(self) -> pd.DataFrame:
        """Give MIB's two areas, over circuits that have from 0.1% of the members to all of them.

        CPR is the area under the faithfulness, with the members ranked by signed score. CMD is the area between the
        faithfulness and 1, with the members ranked by the size of their scores.
        """
        found = self._areas()
        if found["value"].isna().all():
            warn(NO_GAP)
        elif found["value"].isna().any():
            warn("This result did not measure circuits by signed score, so it has no CPR. Run it into a new folder.")
        return found

    def _areas(self) -> pd.DataFrame:
        return faithfulness.areas(self._extra_table("curve", "That needs a score for every member: run circuit again."))

    @checked()
    def overlap(self, other: Any, size: int | None = None) -> pd.DataFrame:
        """The edges and the nodes that this circuit shares with another, as `check_circuit` takes it.

        `iou` is the shared ones over those in either. With `size`, both are cut to so many members.
        """
        both = self._circuit(size), as_circuit(other, self._shape, size)
        levels = {"node": [self._nodes_in(own.members) for own in both]}
        if all("receiver" in own.members for own in both):
            levels = {"edge": [set(member_names(own.members[["sender", "receiver"]])) for own in both]} | levels
        if all("at" in own.members for own in both) and len({tuple(own.members) for own in both}) == 1:
            levels[f"{self._level} at a place"] = [set(member_names(own.members)) for own in both]
        rows = [
            (
                level,
                len(first),
                len(second),
                len(first & second),
                len(first & second) / (len(first | second) or float("nan")),
            )
            for level, (first, second) in levels.items()
        ]
        return pd.DataFrame(rows, columns=["level", "first", "second", "shared", "iou"])

    def _nodes_in(self, members: pd.DataFrame) -> set[str]:
        receivers = (self._node(name) for name in members.get("receiver", ()))
        return {name for name in (*members["sender"], *receivers) if name.startswith(("head.", "mlp.", "attn."))}

    def _node(self, receiver: str) -> str:
        """The head that a query, key or value belongs to. One that heads share is a node of its own."""
        kind, _, place = receiver.partition(".")
        return f"head.{place}" if kind == "q" or (kind in ("k", "v") and not self.meta["shared_keys"]) else receiver

    def _write(self, path: str | PathLike[str], described: dict[str, Any]) -> Path:
        try:
            return write_file(Path(path), json.dumps(described, indent=1, allow_nan=False).encode())
        except ValueError as error:
            raise InputError(f"Cannot write {path}: {error}") from None
