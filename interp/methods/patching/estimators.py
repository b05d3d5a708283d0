"""The values of `method=` in a sweep: run every patch, or estimate the effects of all from a few gradients.

A new estimator is a subclass of `GradientEstimator`, whose name is added to `EstimatorName` and `ESTIMATORS`. Options
and results read this file, so it imports no torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from interp.engine.cells import ADD
from interp.errors import InputError
from interp.results.text import counted

if TYPE_CHECKING:
    from torch import Tensor

    from interp.edits.patching import Patching, Target
    from interp.engine.cells import Cells, Edit

EstimatorName = Literal["exact", "attribution", "integrated"]
MOST_STEPS = 10_000


@dataclass(frozen=True)
class Estimator(ABC):
    """A way to get each cell's effect. Every sweep records `steps`, though only `Integrated` uses it."""

    name: ClassVar[EstimatorName]
    # Whether it averages gradients over `steps` points between the old activation and the new one.
    follows_path: ClassVar[bool] = False
    steps: int = 5

    @property
    def is_exact(self) -> bool:
        return not isinstance(self, GradientEstimator)

    def check(self, patching: Patching) -> None:  # noqa: B027
        """Refuse a patch whose effects this estimator cannot give."""

    @abstractmethod
    def sentences(self) -> list[str]:
        """What a result's description says about how its effects were obtained."""


class Exact(Estimator):
    name = "exact"

    def sentences(self) -> list[str]:
        return []


class GradientEstimator(Estimator):
    """Estimates an effect as the change of the activation times the metric's gradient there."""

    @abstractmethod
    def backward_passes(
        self, target: Target, swaps: Sequence[Edit], nudges: Sequence[Tensor]
    ) -> Iterator[tuple[Cells, Sequence[Tensor]]]:
        """Give each run to differentiate, with the nudges that it gives a gradient to.

        `nudges[i]` is a tensor of zeros. Added to the activation that `swaps[i]` replaces, it receives that
        activation's gradient.
        """


class Attribution(GradientEstimator):
    """Attribution patching: one backward pass through the unpatched run serves every site."""

    name = "attribution"

    def check(self, patching: Patching) -> None:
        if patching.metric == "kl" and patching.into == "clean":
            raise InputError(
                "In the clean run the divergence from it is at its minimum, so its gradient is zero and attribution "
                'estimates nothing. Use method="integrated" or "exact".'
            )

    def sentences(self) -> list[str]:
        return ["Effects were estimated from one gradient (attribution patching)."]

    def backward_passes(
        self, target: Target, swaps: Sequence[Edit], nudges: Sequence[Tensor]
    ) -> Iterator[tuple[Cells, Sequence[Tensor]]]:
        edits = [replace(swap, values=nudge, operation=ADD) for swap, nudge in zip(swaps, nudges, strict=True)]
        yield target.cells(edits), nudges


class Integrated(GradientEstimator):
    """Integrated gradients: each site alone is moved to its new values in equal steps, with a gradient in each."""

    name = "integrated"
    follows_path = True

    def sentences(self) -> list[str]:
        return [f"Effects were estimated by integrated gradients, in {counted(self.steps, 'step')}."]

    def backward_passes(
        self, target: Target, swaps: Sequence[Edit], nudges: Sequence[Tensor]
    ) -> Iterator[tuple[Cells, Sequence[Tensor]]]:
        for swap, nudge in zip(swaps, nudges, strict=True):
            change = (swap.values - swap.current(target.base)).float()
            for step in range(self.steps):
                midpoint = replace(swap, values=change * (step + 0.5) / self.steps + nudge, operation=ADD)
                yield target.cells([midpoint]), [nudge]


ESTIMATORS: dict[str, type[Estimator]] = {kind.name: kind for kind in (Exact, Attribution, Integrated)}
