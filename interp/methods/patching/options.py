"""The options of the methods that patch activations. Nothing here imports torch."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from interp.arguments import Option, only_with
from interp.edits.options import At
from interp.jobs.job import Job
from interp.methods.method import Method, public_function
from interp.methods.options import (
    POSITIONS,
    BasisOption,
    DirectionOption,
    KeysOption,
    LayersOption,
    MetricOption,
    ModelOption,
    PairsOption,
    ReplaceWithOption,
    ResampleSeedOption,
    SiteKindsOption,
    SitesAtOption,
    SitesOption,
    SourceOption,
)
from interp.methods.patching.patch_result import PatchResult
from interp.methods.patching.sweep_result import SweepResult

EstimatorOption = Annotated[
    Literal["exact", "attribution", "integrated"],
    Option(
        '"exact" runs every patch. "attribution" estimates them all from one gradient, and "integrated" from the mean '
        "of several, taken on the way from one run to the other."
    ),
]


@dataclass(frozen=True)
class Sweep(Method[SweepResult]):
    """Patch one cell at a time, to find where the difference is carried.

    A cell is one layer, unit and position of a kind of site. The result's table has a row for each pair and cell, whose
    `effect` is how far the patch moves the metric.
    """

    name = "sweep"
    result = SweepResult

    model: ModelOption
    pairs: PairsOption
    sites: SiteKindsOption = "resid_pre"
    _: KW_ONLY
    at: Annotated[At, Option(f'The tokens that are patched. "each" makes a cell of each token. {POSITIONS}')] = "each"
    layers: LayersOption = None
    direction: DirectionOption = "sufficiency"
    replace_with: ReplaceWithOption = "pair"
    metric: MetricOption = None
    method: EstimatorOption = "exact"
    steps: Annotated[int, Option("How many gradients are integrated.", idle=only_with("method", "integrated"))] = 5
    verify: Annotated[int, Option("How many of the largest estimates are measured exactly as well.", least=0)] = 0
    window: Annotated[int, Option("How many neighbouring layers each cell patches together.")] = 1
    seed: ResampleSeedOption = 0
    source: SourceOption = None
    keys: KeysOption = None
    basis: BasisOption = None

    def plan(self) -> Job:
        from interp.methods.patching.sweep import SweepJob

        return SweepJob(self)


@dataclass(frozen=True)
class Patch(Method[PatchResult]):
    """Patch several sites together.

    The result's table has a row for each pair, whose `effect` is how far the patch moves the metric.
    """

    name = "patch"
    result = PatchResult

    model: ModelOption
    pairs: PairsOption
    sites: SitesOption
    _: KW_ONLY
    at: SitesAtOption = "all"
    direction: DirectionOption = "sufficiency"
    replace_with: ReplaceWithOption = "pair"
    metric: MetricOption = None
    next_tokens: Annotated[
        int, Option("How many of each run's likeliest next tokens the result lists, in `next_tokens`.", least=0)
    ] = 0
    seed: ResampleSeedOption = 0
    source: SourceOption = None
    basis: BasisOption = None

    def plan(self) -> Job:
        from interp.methods.patching.patch import PatchJob

        return PatchJob(self)


sweep = public_function(Sweep)
patch = public_function(Patch)
