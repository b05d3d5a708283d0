"""The results of `path_patch` and `logit_attribution`. Both are shown as a sweep over the senders."""

from dataclasses import replace

import pandas as pd

from interp.methods.patching.sweep_result import SweepResult
from interp.results import edit_words
from interp.results.base import Columns
from interp.results.text import and_list, listing, quoted


class PathResult(SweepResult):
    """The table is that of a sweep whose cells are the senders.

    Example:
        >>> interp.path_patch(model, pairs[:2], "logits", senders="attn_out", at="last").figure()
    """

    question = "Which parts matter through their direct path to the receivers?"

    @property
    def _receivers(self) -> list[str]:
        return [f"the {name}" if name in ("logits", "decoder") else name for name in self.arguments["receivers"]]

    def _edit_in_words(self, target: str, scale: float | None = None) -> str:
        whose = "its" if target == "it" else f"{target}'s"
        return super()._edit_in_words(f"{whose} direct path to {and_list(self._receivers, 4)}", scale)

    def _describe_procedure(self) -> str:
        frozen = "Every head and MLP between the site and a receiver was frozen, so that no other path saw the edit."
        return f"{super()._describe_procedure()} {frozen}"

    def _title(self) -> str:
        return f"Paths to {listing(self._receivers, 4)} ({self._edit_in_title})"


class AttributionResult(SweepResult):
    """The table has a row for each pair and head or MLP, with its part of the logit difference in `logit_clean` and
    `logit_corrupt`. Here `effect` is the first of those minus the second, and nothing is patched. For a single prompt,
    `effect` is the part in the answer's logit minus the foil's, or without a foil minus the mean logit of all tokens.
    For a text without an answer, `answer` is the model's top token.

    Example:
        >>> interp.logit_attribution(model, pairs).summary().nlargest(3, "effect")
        >>> print(interp.logit_attribution(model, "The Eiffel Tower is in the city of").finding())
    """

    question = "Which heads and MLPs write the answer?"
    _effect_noun = "direct effect"

    @property
    def columns(self) -> Columns:
        details = ("answer", "metric_clean", "logit_clean", "metric_corrupt", "logit_corrupt")
        return replace(super().columns, details=details)

    @property
    def _is_of_pairs(self) -> bool:
        return any("corrupt" in record or "corrupt_ids" in record for record in self.records())

    @property
    def _logit(self) -> str:
        scored = edit_words.what_is_scored(self.records())
        if "foil" in scored:
            return "the answer's logit minus the foil's"
        if self._is_of_pairs:
            return "the answer's logit"
        logit = "the answer's logit"
        if scored == {"nothing"}:
            answers = self.table["answer"].unique() if "answer" in self.table else []
            logit = "the logit of the model's top token" + (f" ({quoted(answers[0])})" if len(answers) == 1 else "")
        return f"{logit} minus the mean logit of all tokens"

    @property
    def measured_by(self) -> str:
        return super().measured_by if self._is_of_pairs else "the direct effect in single prompts"

    def _mean_effects(self, table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        return super()._mean_effects(table, keys) if self._is_of_pairs else self._means(table, keys, ["effect"])

    def _state_direction(self, row: pd.Series, target: str) -> str:
        if not self._is_of_pairs:
            verb = "raises" if row["effect"] > 0 else "lowers"
            return f"What it writes {'does not clearly move' if self._is_in_doubt(row) else verb} {self._logit}."
        if self._is_in_doubt(row):
            return f"What it adds to {self._logit} does not clearly differ between the clean and the corrupt run."
        more = "more" if row["effect"] > 0 else "less"
        return f"It adds {more} to {self._logit} in the clean run than in the corrupt one."

    def _state_no_effect(self) -> str:
        if self.table["effect"].any() or not self._is_of_pairs:
            return super()._state_no_effect()
        return (
            "A direct effect is the clean run's part minus the corrupt run's, and here the two runs are the same. "
            f"The column logit_clean of the table has what each head and MLP adds to {self._logit}."
        )

    def _name_and_unit(self, value: str) -> tuple[str, str]:
        return value, "logits"

    def _describe_procedure(self) -> str:
        effect = "that part in the clean run minus the same in the corrupt run" if self._is_of_pairs else "that part"
        return (
            f"{self._no_edit} Each head's and MLP's output at the last token was read for what it adds to "
            f"{self._logit}, with the final norm held at its scale in that run. An effect is {effect}, in logits."
        )

    def _title(self) -> str:
        return "Direct logit attribution" + (", clean minus corrupt" if self._is_of_pairs else "")
