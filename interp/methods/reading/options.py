"""The options of the methods that read a model's insides with nothing edited. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from interp.arguments import Idle, Option
from interp.backend.sites import Site
from interp.edits.options import At
from interp.jobs.job import Job
from interp.methods.method import Method, public_function
from interp.methods.options import POSITIONS, BasisOption, LayersOption, ModelOption, PairSource
from interp.methods.reading.results import AttentionResult, CollectResult, LensResult
from interp.stimuli.pairs import Pair

Side = Literal["clean", "corrupt"]
TextOption = Annotated[str | Pair, Option("A text, or one pair.", recorded=False)]
IS_ONE_TEXT = Idle(lambda call: isinstance(call["text"], str), "a text has only one side")
SideOfTextOption = Annotated[Side, Option("The side of a pair to read.", idle=IS_ONE_TEXT)]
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
    items: Annotated[PairSource, Option("Texts, token ids, pairs or prompts, or a file of them.", recorded=False)]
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
    side: Annotated[Side, Option("The side of each pair to read.")] = "clean"
    basis: BasisOption = None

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

    def plan(self) -> Job:
        from interp.methods.reading.jobs import AttentionJob

        return AttentionJob(self)


collect = public_function(Collect)
logit_lens = public_function(LogitLens)
attention = public_function(Attention)
