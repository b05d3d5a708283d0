"""The ways of finding a circuit. Each puts all members in an order, and a circuit is the first so many of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from interp.jobs.job import Stage
from interp.methods.patching.estimators import ESTIMATORS, Estimator
from interp.results.edit_words import effect_sign
from interp.results.text import counted

if TYPE_CHECKING:
    from interp.methods.circuits.circuit import CircuitJob

PAIRS_PER_UPDATE = 16


@dataclass(frozen=True)
class ByScore:
    """Order the members by the size of their effects, as gradients estimate them."""

    estimator: Estimator
    updates: int | None = None
    circuit_in_words = "circuit"
    order_in_words = "by estimated effect"

    def ordering_stage(self, job: "CircuitJob", scores: np.ndarray) -> Stage | None:
        """Give a stage whose table "order" lists each `member` by its number, or None to order them by `scores`."""
        return None

    def in_words(self) -> str:
        if self.estimator.follows_path:
            return f"integrated gradients in {counted(self.estimator.steps, 'step')}"
        return f"effects that were estimated in the clean run, {self.estimator.words}"

    def signed_scores(self, ranked: pd.DataFrame, sign: int) -> pd.Series:
        """Give each ranked member a score that is positive if it helps. A helpful effect has this `sign`."""
        return ranked["estimated_effect"] * sign


class ByLearning(ByScore):
    """Start from those estimates, and train masks over the members."""

    circuit_in_words = "learned circuit"
    order_in_words = "as learned"

    def ordering_stage(self, job: "CircuitJob", scores: np.ndarray) -> Stage | None:
        return job.learning_stage(scores)

    def in_words(self) -> str:
        return f"masks that were trained for {self.updates:,} updates, starting from {super().in_words()}"

    def signed_scores(self, ranked: pd.DataFrame, sign: int) -> pd.Series:
        # Learning gives only an order, so the score falls with the rank.
        return pd.Series(1 - np.arange(len(ranked)) / len(ranked), ranked.index)


def search_in(arguments: Mapping[str, Any]) -> ByScore:
    """Give the search that a call of `circuit` asks for."""
    is_learned = arguments["method"] == "learned"
    estimator = ESTIMATORS["integrated" if is_learned else arguments["method"]]
    estimator = replace(estimator, steps=arguments["steps"] if estimator.follows_path else 1)
    return ByLearning(estimator, arguments["updates"]) if is_learned else ByScore(estimator)


def helpful_first(ranked: pd.DataFrame, arguments: Mapping[str, Any]) -> pd.DataFrame:
    """Give the names of the members that `circuit` ranked, from the most helpful to the most harmful."""
    scores = search_in(arguments).signed_scores(ranked, effect_sign(arguments))
    order = scores.sort_values(ascending=False, kind="stable").index
    return ranked.loc[order].drop(columns="estimated_effect").reset_index(drop=True)
