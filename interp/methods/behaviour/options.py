"""The options of the methods that measure what a model expects. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import pandas as pd

from interp.arguments import Option
from interp.jobs.job import Job
from interp.methods.behaviour.run_probe_result import RunProbeResult
from interp.methods.behaviour.score_result import ScoreResult
from interp.methods.behaviour.surprisal_result import SurprisalResult
from interp.methods.method import Method, public_function
from interp.methods.options import ModelOption, PairsOption, PairSource
from interp.model import Model
from interp.stimuli.pairs import Pairs

ProbeFunction = Callable[[Model, Pairs], pd.DataFrame | Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class Score(Method[ScoreResult]):
    """Score both sides of each pair, to see whether the model notices the difference.

    The result's table has a row for each pair and span, with its log-probability on each side. On a masked model, the
    answer and the foil fill the text's blank, `[MASK]` or `___`, if it has one.
    """

    name = "score"
    result = ScoreResult

    model: ModelOption
    pairs: PairsOption
    _: KW_ONLY
    surprisal: Annotated[bool, Option("Also give the surprisal of each token and word, in `tokens` and `words`.")] = (
        False
    )

    def plan(self) -> Job:
        from interp.methods.behaviour.score import ScoreJob

        return ScoreJob(self)


@dataclass(frozen=True)
class Surprisal(Method[SurprisalResult]):
    """Measure how unexpected each region or word of a text is.

    The result's table has a row for each, with its `surprisal` and the `entropy` before its first token, in bits.
    """

    name = "surprisal"
    result = SurprisalResult
    reader = "read_regions"

    model: ModelOption
    regions: Annotated[
        Any, Option("What `read_regions` takes or gives, or texts, which are split at spaces.", recorded=False)
    ]
    window: Annotated[
        int | None,
        Option("A longer text is read so many tokens at a time, the BOS among them. By default, the model's context."),
    ] = None
    stride: Annotated[int | None, Option("How far each window advances. By default, half of it.", least=1)] = None
    correction: Annotated[
        Literal["space"] | None,
        Option('"space" counts the probability that a word ends for that word, and not for the next.'),
    ] = None

    def plan(self) -> Job:
        from interp.methods.behaviour.surprisal import SurprisalJob

        return SurprisalJob(self)


@dataclass(frozen=True)
class RunProbe(Method[RunProbeResult]):
    """Run a function of your own on the items, a chunk at a time, and summarise its rows by group.

    The summary has the columns `n`, and `x_low`, `x_high` and `x_n` for each value `x`. Those names are refused in
    `values` and `by`.
    """

    name = "run_probe"
    result = RunProbeResult
    reader = "read_items"

    function: Annotated[
        ProbeFunction,
        Option(
            "Called as `function(model, chunk)`, it gives a DataFrame or a list of dicts. Each row has the `id` of its "
            "item, and depends on no other item."
        ),
    ]
    model: ModelOption
    items: Annotated[PairSource, Option("Texts, pairs or prompts, or a file of them.", recorded=False)]
    _: KW_ONLY
    values: Annotated[
        str | Iterable[str], Option("The columns to average. The finding is about the first.", flag="--value")
    ]
    by: Annotated[
        str | Iterable[str],
        Option("The columns that tell an item's rows apart, such as \"layer\", or any of the input's."),
    ] = ()
    chunk_size: Annotated[int, Option("How many items the function gets at once.", least=1)] = 16

    def plan(self) -> Job:
        from interp.methods.behaviour.run_probe import RunProbeJob

        return RunProbeJob(self)


score = public_function(Score)
surprisal = public_function(Surprisal)
run_probe = public_function(RunProbe)
