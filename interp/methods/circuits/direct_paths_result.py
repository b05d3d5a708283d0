"""The results of `path_patch` and `logit_attribution`. Both are shown as a sweep over the senders."""

from dataclasses import replace

import pandas as pd

from interp.methods.patching.sweep_result import SweepResult
from interp.results import edit_words
from interp.results.base import Columns
from interp.results.text import and_list, listing


class PathResult(SweepResult):
    """The table is that of a sweep whose cells are the senders.

    Example:
        >>> interp.path_patch(model, pairs[:2], "logits", senders="attn_out", at="last").figure()
    """

    question = "Which parts matter through their direct path to the receivers?"

    def _edit_in_words(self, target: str, scale: float | None = None) -> str:
        receivers = and_list(self.arguments["receivers"], 4)
        return super()._edit_in_words(f"{target}, on its path to {receivers} alone,", scale)

    def _title(self) -> str:
        return f"Paths to {listing(self.arguments['receivers'], 4)} ({self._edit_in_title})"


class AttributionResult(SweepResult):
    """The table has a row for each pair and head or MLP, with its part of the logit difference in `logit_clean` and
    `logit_corrupt`. Here `effect` is the first of those minus the second, and nothing is patched.

    Example:
        >>> interp.logit_attribution(model, pairs).summary().nlargest(3, "effect")
    """

    question = "Which heads and MLPs write the answer?"
    _effect_noun = "direct effect"

    @property
    def columns(self) -> Columns:
        return replace(super().columns, details=("metric_clean", "logit_clean", "metric_corrupt", "logit_corrupt"))

    @property
    def _logit(self) -> str:
        has_foil = "foil" in edit_words.what_is_scored(self.records())
        return "the answer's logit minus the foil's" if has_foil else "the answer's logit"

    def _state_direction(self, row: pd.Series, target: str) -> str:
        if self._is_in_doubt(row):
            return f"What it adds to {self._logit} does not clearly differ between the clean and the corrupt run."
        more = "more" if row["effect"] > 0 else "less"
        return f"It adds {more} to {self._logit} in the clean run than in the corrupt one."

    def _state_no_effect(self) -> str:
        if self.table["effect"].any():
            return super()._state_no_effect()
        return (
            "A direct effect is the clean run's part minus the corrupt run's, and here the two runs are the same. "
            f"The column logit_clean of the table has what each head and MLP adds to {self._logit}."
        )

    def _name_and_unit(self, value: str) -> tuple[str, str]:
        return value, "logits"

    def _describe_procedure(self) -> str:
        return (
            f"Nothing was edited. Each head's and MLP's output at the last token was read for what it adds to "
            f"{self._logit}, with the final norm held at its scale in that run. An effect is that part in the clean "
            "run minus the same in the corrupt run, in logits."
        )

    def _title(self) -> str:
        return "Direct logit attribution, clean minus corrupt"
