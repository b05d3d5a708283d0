"""The options of the methods that trace paths and circuits. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated, Any, Literal

import pandas as pd

from interp.arguments import Idle, Option, listed, only_with
from interp.backend.sites import Site
from interp.edits.options import At
from interp.jobs.job import Job
from interp.methods import options as common
from interp.methods.circuits.circuit_result import CircuitResult
from interp.methods.circuits.direct_paths_result import AttributionResult, PathResult
from interp.methods.circuits.faithfulness import CHECKS, Check, CheckResult
from interp.methods.method import Method, public_function
from interp.methods.options import POSITIONS, PairSource
from interp.methods.patching.estimators import MOST_STEPS
from interp.stimuli.pairs import Pair

Sizes = int | Iterable[int] | None
SenderKind = Literal[
    "head", "attn_out", "mlp_out", "neuron", "embed", "cross_head", "cross_out",
    "encoder.head", "encoder.attn_out", "encoder.mlp_out", "encoder.neuron", "encoder.embed",
]  # fmt: skip
PLACES = (
    'Places, each a span, "last" or a position, such as "edit" and "last". Each place has edges or nodes of its own, '
    "and so do all the other tokens together."
)
FOR_NODES, FOR_LEARNING = only_with("level", "node"), only_with("method", "learned")
ONE_GRADIENT = Idle(lambda call: call["method"] in ("attribution", "relevance"), "this method takes one gradient")
NOTHING_IS_TAKEN_OUT = Idle(
    lambda call: call["subsets"] and {"complete", "minimal"}.isdisjoint(listed("checks", call["checks"] or CHECKS)),
    'only the checks "complete" and "minimal" take members out',
)
ControlsOption = Annotated[int, Option("How many random circuits of each size a group gets.", least=0, most=10_000)]


@dataclass(frozen=True)
class PathPatch(Method[PathResult]):
    """Patch one sender at a time, in what the receivers read and nowhere else.

    Every head and MLP between them is frozen, and what comes after the receivers is computed anew.
    """

    name = "path_patch"
    result = PathResult

    model: common.ModelOption
    pairs: common.PairsOption
    receivers: Annotated[
        Site | str | Iterable[Site | str],
        Option(
            '"logits", or queries, keys, values and MLPs, such as "q.9.9" or "mlp.10". The paths of an '
            'encoder-decoder\'s encoder go to sites such as "encoder.q.3.1", or to "decoder", which is its output.',
            flag="--receiver",
        ),
    ] = "logits"
    _: KW_ONLY
    senders: Annotated[
        SenderKind | Iterable[SenderKind],
        Option("The kinds of site to patch, in every layer before a receiver.", flag="--sender", recorded=False),
    ] = "head"
    layers: Annotated[
        int | Iterable[int] | None,
        Option("The senders' layers. By default, all that come before a receiver.", flag="--layer", recorded=False),
    ] = None
    at: Annotated[At, Option(f'The tokens that are patched. "each" makes a cell of each token. {POSITIONS}')] = "all"
    direction: common.DirectionOption = "sufficiency"
    replace_with: common.ReplaceWithOption = "pair"
    metric: common.MetricOption = None
    seed: common.ResampleSeedOption = 0
    source: common.SourceOption = None

    def plan(self) -> Job:
        from interp.methods.circuits.direct_paths import PathPatchJob

        return PathPatchJob(self)


@dataclass(frozen=True)
class LogitAttribution(Method[AttributionResult]):
    """Read what each head and MLP adds directly to the answer's logit, less the foil's, at the last token.

    Norms are held at their scale in each run. A text without an answer gets the model's top token as its answer.
    """

    name = "logit_attribution"
    result = AttributionResult
    reader = "read_items"

    model: common.ModelOption
    pairs: Annotated[
        # `PathLike[str]` would have every string checked as a path, and a long text refused.
        Pair | str | PathLike | pd.DataFrame | Iterable[Any],
        Option("Pairs, single prompts or texts: one text, a list, a file or a DataFrame.", recorded=False),
    ]

    def plan(self) -> Job:
        from interp.methods.circuits.logit_attribution import LogitAttributionJob

        return LogitAttributionJob(self)


@dataclass(frozen=True)
class FindCircuit(Method[CircuitResult]):
    """Rank every edge or node on training pairs, and test the top ones exactly on held-out pairs."""

    name = "circuit"
    result = CircuitResult

    model: common.ModelOption
    pairs: common.PairsOption
    _: KW_ONLY
    held_out: Annotated[
        PairSource | None, Option("The pairs to test on. By default, half of the groups of the pairs are set aside.")
    ] = None
    edges: Annotated[
        Sizes, Option("Sizes to test, besides none and all. By default 0.1% to 20% of edges.", least=0, recorded=False)
    ] = None
    steps: Annotated[int, Option("How many gradients are integrated.", least=1, most=MOST_STEPS, idle=ONE_GRADIENT)] = 5
    controls: ControlsOption = 2
    metric: common.MetricOption = None
    seed: common.SeedOption = 0
    method: Annotated[
        Literal["integrated", "attribution", "relevance", "learned"],
        Option(
            '"integrated" ranks by integrated gradients, and "learned" trains masks that start from those. '
            '"attribution" ranks by one gradient, and "relevance" by one that follows the rules of relevance patching.'
        ),
    ] = "integrated"
    level: Annotated[
        Literal["edge", "node"], Option('What a circuit is made of: "edge", or "node" for whole heads and MLPs.')
    ] = "edge"
    at: Annotated[At | Iterable[At] | None, Option(PLACES)] = None
    nodes: Annotated[
        Sizes, Option("Sizes to test. By default 2.5% to 50% of nodes.", least=0, idle=FOR_NODES, recorded=False)
    ] = None
    updates: Annotated[
        int, Option("How many updates of the masks the sizes share.", least=1, most=1_000_000, idle=FOR_LEARNING)
    ] = 400

    def plan(self) -> Job:
        from interp.methods.circuits.circuit import CircuitJob

        return CircuitJob(self)


@dataclass(frozen=True)
class CheckCircuit(Method[CheckResult]):
    """Check whether a circuit is faithful, complete and minimal.

    It is run on all the pairs, whole and with parts taken out, beside random circuits of its size.
    """

    name = "check_circuit"
    result = CheckResult

    model: common.ModelOption
    pairs: common.PairsOption
    circuit: Annotated[
        Any,
        Option(
            'A result of `circuit`, a list of sites such as "head.9.9@last" or of edges such as "head.9.9->logits", or '
            "the JSON file of EAP-IG, of MIB or of `to_json`.",
            in_python='An edge may also be a pair, such as ("head.9.9", "logits").',
        ),
    ]
    _: KW_ONLY
    checks: Annotated[
        Check | Iterable[Check] | None,
        Option(
            'The checks to run: "faithful", "complete", "minimal", or "areas" for the faithfulness at the ten sizes '
            'of MIB\'s areas. By default all that the circuit allows. "minimal" takes by far the longest.',
            flag="--check",
            recorded=False,
        ),
    ] = None
    size: Annotated[
        int | None,
        Option("Take so many of its best members, if it has scores. By default, a result's is that of its finding."),
    ] = None
    at: Annotated[At | Iterable[At] | None, Option(f"{PLACES} By default, those of the circuit.")] = None
    subsets: Annotated[
        int | None,
        Option(
            "Subsets to take out, besides none. By default 32, or down to 2 if it is large.",
            least=0,
            most=10_000,
            idle=NOTHING_IS_TAKEN_OUT,
        ),
    ] = None
    controls: ControlsOption = 2
    metric: common.MetricOption = None
    seed: common.SeedOption = 0

    def plan(self) -> Job:
        from interp.methods.circuits.checking import CheckCircuitJob

        return CheckCircuitJob(self)


path_patch = public_function(PathPatch)
logit_attribution = public_function(LogitAttribution)
circuit = public_function(FindCircuit)
check_circuit = public_function(CheckCircuit)
