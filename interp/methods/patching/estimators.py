"""The values of `method=` in a sweep: run every patch, or estimate the effects of all from a few gradients.

An estimate is the change of an activation times the metric's gradient there, which is a mean over some runs. A run maps
the index of a site to the share of its patch that is made. So `{0: 0.5}` has the first site halfway to its new values,
and gives the gradient at that site. Options and results read this file, so it imports no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

EstimatorName = Literal["exact", "attribution", "relevance", "integrated"]
Runs = list[dict[int, float]]
MOST_STEPS = 10_000


@dataclass(frozen=True)
class Estimator:
    name: EstimatorName
    # It ends the sentence "Effects were estimated …" in a result's description.
    words: str
    # Lists the runs in which gradients are taken, given the numbers of sites and of steps.
    runs: Callable[[int, int], Runs]
    # Whether it averages gradients over `steps` points between the old activation and the new one.
    follows_path: bool = False
    steps: int = 5
    # Whether its gradients follow the rules of `backend/relevance.py`.
    uses_relevance: bool = False

    @property
    def is_exact(self) -> bool:
        return self.name == "exact"


def _one_unpatched_run(site_count: int, steps: int) -> Runs:
    return [dict.fromkeys(range(site_count), 0.0)]


def _sites_in_steps(site_count: int, steps: int) -> Runs:
    return [{site: (step + 0.5) / steps} for site in range(site_count) for step in range(steps)]


ESTIMATORS = {
    "exact": Estimator("exact", "", lambda site_count, steps: []),
    "attribution": Estimator("attribution", "from one gradient (attribution patching)", _one_unpatched_run),
    "relevance": Estimator(
        "relevance",
        "from one backward pass by the rules of relevance patching (RelP)",
        _one_unpatched_run,
        uses_relevance=True,
    ),
    "integrated": Estimator("integrated", "by integrated gradients, in {steps}", _sites_in_steps, follows_path=True),
}
