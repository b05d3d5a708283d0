"""The options of the methods that read a model's insides with nothing edited. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from interp.arguments import Idle, Option
from interp.backend.sites import Site
from interp.edits.options import At
from interp.jobs.job import Job
from interp.methods.method import Method, public_function
from interp.methods.options import POSITIONS, BasisOption, LayersOption, ModelOption, PairSource
from interp.methods.reading.divergence_result import DivergenceResult
from interp.methods.reading.head_scores_result import HeadScoresResult
from interp.methods.reading.results import AttentionResult, CollectResult, LensResult
from interp.methods.reading.top_examples_result import TopExamplesResult
from interp.model import Model
from interp.stimuli.pairs import Pair, Pairs

Side = Literal["clean", "corrupt"]
SideOption = Annotated[Side, Option("The side of each pair to read.")]
TextsOption = Annotated[PairSource, Option("Texts, token ids, pairs or prompts, or a file of them.", recorded=False)]
WHOLE_TEXT_OR_PART = (
    '"all" is the whole text, with any reply but without an answer. It may also be a span such as "followup" or '
    '"answer", "SPAN:first", "SPAN:last" or a position.'
)
TextOption = Annotated[str | Pair | Pairs, Option("A text, or one pair.", recorded=False)]
IS_ONE_TEXT = Idle(lambda call: isinstance(call["text"], str), "a text has only one side")
SideOfTextOption = Annotated[Side, Option("The side of a pair to read.", idle=IS_ONE_TEXT)]
PatternOption = Annotated[
    Literal["pattern", "encoder.pattern", "cross_pattern"],
    Option(
        'In an encoder-decoder, "pattern" is the decoder\'s attention to its own tokens, "encoder.pattern" is the '
        "encoder's, and \"cross_pattern\" is the decoder's attention to the input.",
        recorded=False,
    ),
]
OneTokenOption = Annotated[
    At | None, Option('The token that the finding is about, such as "SPAN:last" or a position. By default, the last.')
]


@dataclass(frozen=True)
class Collect(Method[CollectResult]):
    """Collect the activations at some tokens of each item.

    With `out=`, the arrays go to disk and need not fit in memory.
    """

    name = "collect"
    result = CollectResult
    reader = "read_items"

    model: ModelOption
    items: TextsOption
    sites: Annotated[
        Site | str | Iterable[Site | str] | None,
        Option(
            'Kinds of site, in each of the layers, or single sites, such as "head.9.9". By default "resid_post", or '
            "the site that an autoencoder's config names.",
            flag="--site",
        ),
    ] = None
    _: KW_ONLY
    at: Annotated[At, Option(f"The tokens that are read. {POSITIONS}")] = "last"
    layers: LayersOption = None
    pool: Annotated[Literal["mean"] | None, Option('"mean" gives one row an item, in place of one a token.')] = None
    side: SideOption = "clean"
    basis: BasisOption = None
    in_stream: Annotated[
        bool,
        Option(
            "Give each head's output as what it adds to the residual stream, after the output projection and without "
            "that projection's bias.",
            recorded=False,
        ),
    ] = False

    def plan(self) -> Job:
        from interp.methods.reading.jobs import CollectJob

        return CollectJob(self)


@dataclass(frozen=True)
class LogitLens(Method[LensResult]):
    """Show what each layer would predict at each token, if its output were read through the final norm."""

    name = "logit_lens"
    result = LensResult
    reader = "read_items"

    model: ModelOption
    text: TextOption
    _: KW_ONLY
    answer: Annotated[
        str | None,
        Option("Give the probability and rank of this answer's first token. By default, the pair's.", recorded=False),
    ] = None
    side: SideOfTextOption = "clean"
    at: OneTokenOption = None

    def plan(self) -> Job:
        from interp.methods.reading.jobs import LogitLensJob

        return LogitLensJob(self)


@dataclass(frozen=True)
class Attention(Method[AttentionResult]):
    """Show where a layer's heads look."""

    name = "attention"
    result = AttentionResult
    reader = "read_items"

    model: ModelOption
    text: TextOption
    layer: Annotated[int, Option("The layer, numbered from 0.")]
    heads: Annotated[int | Iterable[int] | None, Option("The heads. By default, all of them.", flag="--head")] = None
    _: KW_ONLY
    side: SideOfTextOption = "clean"
    at: OneTokenOption = None
    site: PatternOption = "pattern"

    def plan(self) -> Job:
        from interp.methods.reading.jobs import AttentionJob

        return AttentionJob(self)


@dataclass(frozen=True)
class TopExamples(Method[TopExamplesResult]):
    """Find the texts in which neurons, features or directions are most active.

    Only the best examples so far are kept, and no layer above the sites is run.
    """

    name = "top_examples"
    result = TopExamplesResult
    reader = "read_items"

    model: ModelOption
    texts: TextsOption
    sites: Annotated[
        Site | str | Iterable[Site | str] | None,
        Option(
            'Units, such as "neuron.1.2015", or all those of a site, such as "neuron.1", or of a kind of site in each '
            "of the layers. With a basis these are its features, and by default at the site that it names.",
            flag="--site",
        ),
    ] = None
    _: KW_ONLY
    k: Annotated[int, Option("How many examples are kept for each unit.", least=1)] = 20
    context: Annotated[int, Option("How many tokens are kept on each side of an example's token.", least=0)] = 8
    at: Annotated[At, Option(f"The tokens that may be examples. {WHOLE_TEXT_OR_PART}")] = "all"
    layers: LayersOption = None
    side: SideOption = "clean"
    basis: Annotated[
        Any,
        Option(
            "Features to use in place of a site's own units: a direction, an array of them of shape (rank, width), an "
            "autoencoder of SAELens or sparsify, anything else with `encode` and `decode`, or a dict of them by layer.",
            in_python="It may also be a dict by site, such as `direction` gives for collected activations.",
            recorded=False,
        ),
    ] = None

    def plan(self) -> Job:
        from interp.methods.reading.top_examples import TopExamplesJob

        return TopExamplesJob(self)


@dataclass(frozen=True)
class Divergence(Method[DivergenceResult]):
    """Measure how far a second model's predictions are from the first's, at each token of some texts.

    Either may be an edited model. They must have the same tokens, and both read the texts as the first one does.
    """

    name = "divergence"
    result = DivergenceResult
    reader = "read_items"

    model: ModelOption
    other: Annotated[Model, Option("The second model, from `load` or `Model.edited`.", recorded=False)]
    texts: TextsOption
    _: KW_ONLY
    at: Annotated[
        At,
        Option(
            'The tokens whose predictions are compared. "all" is the whole text, with any answer or reply. It may also '
            'be a span such as "followup" or "answer", "SPAN:first", "SPAN:last" or a position. "last" is the one '
            "prediction that is made at the prompt's end, of the first token of an answer or a reply."
        ),
    ] = "all"
    side: SideOption = "clean"

    def plan(self) -> Job:
        from interp.methods.reading.divergence import DivergenceJob

        return DivergenceJob(self)


@dataclass(frozen=True)
class HeadScores(Method[HeadScoresResult]):
    """Measure how much of its attention each head puts on some tokens, such as the previous one."""

    name = "head_scores"
    result = HeadScoresResult
    reader = "read_items"

    model: ModelOption
    items: TextsOption
    keys: Annotated[
        At,
        Option(
            'The tokens that are attended to. "previous" is the one before the query, "duplicate" is every earlier '
            'copy of the query\'s token, and "induction" is every token that follows such a copy. It may also be a '
            "span or a position, as in `at`."
        ),
    ] = "previous"
    at: Annotated[At, Option(f"The queries, which are the tokens that attend. {WHOLE_TEXT_OR_PART}")] = "all"
    _: KW_ONLY
    layers: LayersOption = None
    side: SideOption = "clean"
    site: PatternOption = "pattern"

    def plan(self) -> Job:
        from interp.methods.reading.head_scores import HeadScoresJob

        return HeadScoresJob(self)


collect = public_function(Collect)
logit_lens = public_function(LogitLens)
attention = public_function(Attention)
top_examples = public_function(TopExamples)
divergence = public_function(Divergence)
head_scores = public_function(HeadScores)
