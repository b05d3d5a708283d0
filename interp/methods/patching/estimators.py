"""The values of `method=` in a sweep: run every patch, or estimate the effects of all from a few gradients.

A new estimator is a subclass of `GradientEstimator`, whose name is added to `EstimatorName` and `ESTIMATORS`. Options
and results read this file, so it imports no torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from interp.errors import InputError
from interp.results.text import counted

if TYPE_CHECKING:
    from interp.edits.patching import Patching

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

    def check(self, patching: "Patching") -> None:  # noqa: B027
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
    def runs(self, site_count: int) -> Iterator[dict[int, float]]:
        """List the runs in which gradients are taken. A site's gradient is the mean over the runs that name it.

        Each run maps the index of a site to the share of its patch that is made. So `{0: 0.5}` is a run with the
        first site halfway to its new values, and gives the gradient there.
        """


class Attribution(GradientEstimator):
    """Attribution patching: one backward pass through the unpatched run serves every site."""

    name = "attribution"

    def check(self, patching: "Patching") -> None:
        if patching.metric == "kl" and patching.into == "clean":
            raise InputError(
                "In the clean run the divergence from it is at its minimum, so its gradient is zero and attribution "
                'estimates nothing. Use method="integrated" or "exact".'
            )

    def sentences(self) -> list[str]:
        return ["Effects were estimated from one gradient (attribution patching)."]

    def runs(self, site_count: int) -> Iterator[dict[int, float]]:
        yield dict.fromkeys(range(site_count), 0.0)


class Integrated(GradientEstimator):
    """Integrated gradients: each site alone is moved to its new values in equal steps, with a gradient in each."""

    name = "integrated"
    follows_path = True

    def sentences(self) -> list[str]:
        return [f"Effects were estimated by integrated gradients, in {counted(self.steps, 'step')}."]

    def runs(self, site_count: int) -> Iterator[dict[int, float]]:
        for site in range(site_count):
            for step in range(self.steps):
                yield {site: (step + 0.5) / self.steps}


ESTIMATORS: dict[str, type[Estimator]] = {kind.name: kind for kind in (Exact, Attribution, Integrated)}
