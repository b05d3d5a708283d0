"""Where a patch's values come from, if not from the same place in the same model."""

from collections.abc import Sequence
from typing import Any

from interp.edits.alignment import Aligned
from interp.edits.source import Source
from interp.engine.cells import Pass, Wanted
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import InputError
from interp.loading import Recipe
from interp.model import runner_of

# In a worker: the source models that it has loaded, by what they are.
_MADE: dict[str, Runner] = {}


class OtherModel:
    """A source's model, which a worker loads for itself."""

    def __init__(self, runner: Runner | Recipe) -> None:
        self._runner = runner

    @property
    def runner(self) -> Runner:
        if isinstance(self._runner, Runner):
            return self._runner
        if (key := repr((self._runner.loading, self._runner.identity))) not in _MADE:
            _MADE.clear()
            _MADE[key] = self._runner.made()
        return _MADE[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return OtherModel, (Recipe.of(self.runner),)

    @classmethod
    def of(cls, source: Source, runner: Runner) -> "OtherModel | None":
        if source.model is None or source.model._runner is runner:
            return None
        return cls(runner_of(source.model, beside=runner))

    def require_reads(self, runner: Runner, items: Sequence[Aligned]) -> None:
        """Each id must mean to it what it means to the model that is patched."""
        ids: set[int] = set()
        for item in items:
            for text in item.texts.values():
                self.runner.require_fits(text.longest, f"{item.where}, in the source model")
                ids.update(text.ids, *text.answers, *text.foils)
        used = sorted(ids)
        for token, ours, theirs in zip(
            used, *(own.tokenizer.vocabulary_entries(used) for own in (runner, self.runner)), strict=True
        ):
            if ours != theirs:
                raise InputError(
                    f"The source model must read the same tokens, but the id {token} is {theirs!r} to it and "
                    f"{ours!r} to the model that is patched."
                )

    def passes(self, trees: Sequence[Tree], wanted: Wanted) -> list[Pass]:
        with self.runner.working():
            return self.runner.passes(trees, wanted)
