"""The options of the methods that steer a model or have it write. Nothing here imports torch."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from interp.arguments import Idle, Option, only_with
from interp.backend.sites import Site
from interp.edits.options import At, Replacing
from interp.jobs.job import Job
from interp.methods import options as common
from interp.methods.generation.results import GenerateResult
from interp.methods.generation.sample_result import SampleResult
from interp.methods.method import Method, public_function
from interp.methods.options import EVERY_SITE_HAS_POSITIONS, POSITIONS, PairSource
from interp.methods.patching.patch_result import PatchResult
from interp.stimuli.pairs import Pair

MOST_DRAWS = 10_000_000
GREEDY = Idle(lambda call: call["temperature"] == 0, "at temperature=0 nothing is drawn")
UNSTEERED = Idle(lambda call: call["sites"] is None, "no site is steered")
AT_IS_UNUSED = Idle(
    lambda call: UNSTEERED.when(call) or EVERY_SITE_HAS_POSITIONS.when(call), "no site takes its positions from it"
)
NOTHING_IS_DRAWN = Idle(
    lambda call: GREEDY.when(call) and only_with("replace_with", "resample").when(call), GREEDY.reason
)
STEPS = '"prompt" edits only the tokens `at`, and "every" also edits each scored or generated token after them.'

ShiftOption = Annotated[
    Literal["shift"] | Replacing,
    Option(
        '"shift" adds the pairs\' mean clean-minus-corrupt activation to the corrupt run, or with "necessity" takes it '
        'from the clean run. "pair" patches in the other run\'s activation. "zero", "mean" and "resample" ablate it in '
        "the clean run.",
        in_python="It may also be `Add`, `Remove`, an array to set it to, or a function of it and of the source's.",
    ),
]
# It gets a continuation without its prompt, and the item.
TextMetric = Callable[[str, Pair], float]
MaxTokensOption = Annotated[int, Option("How many new tokens a text may have.")]
TemperatureOption = Annotated[float, Option("What the logits are divided by before a token is drawn. 0 is greedy.")]
TopPOption = Annotated[float, Option("Draw from the likeliest tokens, up to this total probability.", idle=GREEDY)]


@dataclass(frozen=True)
class Steer(Method[PatchResult]):
    """Measure the pairs with some sites shifted, patched or ablated."""

    name = "steer"
    result = PatchResult

    model: common.ModelOption
    pairs: common.PairsOption
    sites: common.SitesOption
    _: KW_ONLY
    on: Annotated[PairSource | None, Option("Other pairs to steer, with the shift of `pairs`.", recorded=False)] = None
    at: common.SitesAtOption = "last"
    direction: common.DirectionOption = "sufficiency"
    replace_with: ShiftOption = "shift"
    scale: Annotated[float, Option("How many times the shift is added.")] = 1.0
    steps: Annotated[Literal["prompt", "every"], Option(STEPS, flag="--every-step")] = "prompt"
    metric: common.MetricOption = None
    seed: common.ResampleSeedOption = 0
    source: common.SourceOption = None
    basis: common.BasisOption = None

    def plan(self) -> Job:
        from interp.methods.generation.steer import SteerJob

        return SteerJob(self)


@dataclass(frozen=True)
class Generate(Method[GenerateResult]):
    """Continue each text as it is, and with some sites shifted, patched or ablated. Without sites, only write.

    Above a temperature of 0, each item gets draws of its own, also where several items have the same prompt.
    """

    name = "generate"
    result = GenerateResult

    model: common.ModelOption
    pairs: common.PairsOption
    sites: Annotated[
        Site | str | Iterable[Site | str] | None,
        Option('The sites that are steered together, such as "resid_post.6" or "head.9.9@last".', flag="--site"),
    ] = None
    _: KW_ONLY
    on: Annotated[
        PairSource | None, Option("Other texts or items to continue, with the shift of `pairs`.", recorded=False)
    ] = None
    at: Annotated[At, Option(f"The edited tokens, at sites that name none. {POSITIONS}", idle=AT_IS_UNUSED)] = "last"
    direction: common.DirectionOption = "sufficiency"
    replace_with: ShiftOption = "shift"
    scale: Annotated[float | Iterable[float], Option("How many times the shift is added. A list tries each.")] = 1.0
    steps: Annotated[Literal["prompt", "every"], Option(STEPS, flag="--every-step", idle=UNSTEERED)] = "prompt"
    metric: Annotated[
        TextMetric | None,
        Option(
            "A function of a continuation, without its prompt, and of its item. It gives a number, or True or False."
        ),
    ] = None
    look_for: Annotated[
        str | None,
        Option(
            "A regular expression, as the metric: 1 for a continuation in which it is found, and 0 for any other.",
            recorded=False,
        ),
    ] = None
    n: Annotated[
        int,
        Option(
            "How many texts to draw for each item. More than 1 needs a temperature.",
            least=1,
            most=10_000,
            flag="--n -n",
            recorded=False,
        ),
    ] = 1
    max_tokens: MaxTokensOption = 20
    temperature: TemperatureOption = 0.0
    top_p: TopPOption = 1.0
    seed: Annotated[int, Option("The seed of every random choice.", idle=NOTHING_IS_DRAWN)] = 0
    source: common.SourceOption = None
    basis: common.BasisOption = None

    @classmethod
    def reader_for(cls, options: dict[str, Any]) -> str:
        needs_pairs = "sites" in options and isinstance(options.get("replace_with", "shift"), str)
        return "read_pairs" if needs_pairs else "read_items"

    def plan(self) -> Job:
        from interp.methods.generation.generate import GenerateJob

        return GenerateJob(self)


@dataclass(frozen=True)
class Sample(Method[SampleResult]):
    """Draw distinct next turns from each side of each dialogue, and score each under both sides.

    A turn ends at a newline, at an end marker or after `max_tokens`.
    """

    name = "sample"
    result = SampleResult

    model: common.ModelOption
    pairs: common.PairsOption
    n: Annotated[
        int, Option("How many distinct turns to draw from each side.", least=1, most=MOST_DRAWS // 10, flag="--n -n")
    ] = 50
    _: KW_ONLY
    seed: Annotated[int, Option("The seed of the draws.", idle=GREEDY)] = 0
    temperature: TemperatureOption = 1.0
    top_p: TopPOption = 0.9
    top_k: Annotated[int | None, Option("Draw only from this many of the likeliest tokens.", idle=GREEDY)] = None
    max_tokens: MaxTokensOption = 64
    max_draws: Annotated[
        int | None, Option("How many draws a side may take. By default, 10n with a chat template and 4n without.")
    ] = None

    def plan(self) -> Job:
        from interp.methods.generation.sample import SampleJob

        return SampleJob(self)


steer = public_function(Steer)
generate = public_function(Generate)
sample = public_function(Sample)
