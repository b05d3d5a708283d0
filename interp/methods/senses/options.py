"""The options of the methods that study the senses of words. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from interp.arguments import Idle, Option, listed
from interp.jobs.job import Job
from interp.methods.method import Method, public_function
from interp.methods.options import BasisOption, LayersOption, ModelOption, SeedOption
from interp.methods.senses.geometry import CORRECTIONS, Correction
from interp.methods.senses.prompts import READINGS, reading_named
from interp.methods.senses.results import AnisotropyResult, RateResult, SimilarityResult
from interp.stimuli.tables import TableLike

if TYPE_CHECKING:
    from interp.jobs.estimate import Estimate

WordPairsOption = Annotated[
    TableLike, Option("A word and two sentences in each row: what `read_word_pairs` takes or gives.", recorded=False)
]
NOTHING_IS_WRITTEN = Idle(lambda call: call["method"] == "expectation", "nothing is written")
NO_REPLY = Idle(lambda call: "generated" not in listed("reading", call["reading"]), 'it is for reading="generated"')
CORRECTIONS_HELP = (
    '"centre" subtracts the mean vector. After that, "standardise" scales each dimension, or "remove_top" removes the '
    'top principal components. "none" leaves the vectors as they are.'
)


@dataclass(frozen=True)
class Rate(Method[RateResult]):
    """Ask the model how alike a word's senses are in two sentences."""

    name = "rate"
    result = RateResult
    reader = "read_word_pairs"

    model: ModelOption
    pairs: WordPairsOption
    _: KW_ONLY
    method: Annotated[
        Literal["beams", "sampling", "expectation"],
        Option(
            '"beams" (two, sampled, as published) and "sampling" have the model copy the sentences, and give a reason '
            'and a number from 1 to 100. "expectation" parses nothing: it is the mean of 1 to 7, by probability.'
        ),
    ] = "beams"
    prompt: Annotated[str | None, Option("Your own wording, with {word}, {first} and {second}.")] = None
    max_tokens: Annotated[int, Option("The most tokens that a reply may have.", idle=NOTHING_IS_WRITTEN)] = 160
    seed: Annotated[int, Option("The seed with which replies are sampled.", idle=NOTHING_IS_WRITTEN)] = 0

    def plan(self) -> Job:
        from interp.methods.senses.rate import RateJob

        return RateJob(self)


@dataclass(frozen=True)
class Similarity(Method[SimilarityResult]):
    """Compare a word's vectors in two sentences, to see whether they are alike where people find its senses alike."""

    name = "similarity"
    result = SimilarityResult
    reader = "read_word_pairs"

    model: ModelOption
    pairs: WordPairsOption
    _: KW_ONLY
    reading: Annotated[
        str | Iterable[str],
        Option(
            f'How the word gets its vector: {", ".join(READINGS)}, or "blend", which averages eight of them and is '
            "recommended. A template of your own, with {s} and {word}, is read at its last token."
        ),
    ] = "echo"
    correction: Annotated[
        Correction | Iterable[Correction] | None,
        Option(f"{CORRECTIONS_HELP} By default the blend is centred, and nothing else is corrected."),
    ] = None
    multi_token: Annotated[
        Literal["mean", "first", "last", "drop"],
        Option('A word of several tokens is their "mean", or the "first" or "last". "drop" leaves its pairs out.'),
    ] = "mean"
    replies: Annotated[
        RateResult | None,
        Option('For the reading "generated", a result of `rate`. By default, the model is asked first.', idle=NO_REPLY),
    ] = None
    seed: SeedOption = 0
    basis: BasisOption = None
    layers: Annotated[
        LayersOption,
        Option(
            "With a basis, the layers whose features at `resid_post` are compared. By default, all of them.",
            idle=Idle(lambda call: call["basis"] is None, "without a basis every layer is read"),
            recorded=False,
        ),
    ] = None

    def __post_init__(self) -> None:
        for name in listed("reading", self.reading):
            reading_named(name)

    def plan(self) -> Job:
        from interp.methods.senses.similarity import SimilarityJob

        return SimilarityJob(self)

    def rating(self, pairs: TableLike) -> Rate | None:
        """Give the call that must be run first, if the reading "generated" has no replies to read."""
        if self.replies is not None or "generated" not in listed("reading", self.reading):
            return None
        out = None if self.out is None else Path(self.out) / "rate"
        rating = Rate(self.model, pairs, seed=self.seed, out=out)
        return replace(rating, workers=self.workers, address=self.address, progress=self.progress)

    def estimate(self) -> "Estimate":
        # Writing the replies is nearly all of the work, and a dry run must not do it.
        rating = self.rating(self.pairs)
        return rating.estimate() if rating else super().estimate()


@dataclass(frozen=True)
class Anisotropy(Method[AnisotropyResult]):
    """Measure how far the vectors of unrelated tokens point the same way.

    A text's first token is never drawn, since models use it as a sink for attention.
    """

    name = "anisotropy"
    result = AnisotropyResult
    reader = "read_texts"

    model: ModelOption
    texts: Annotated[
        TableLike | RateResult,
        Option("Texts, a file of them, or a result of `rate`: its replies, after their prompts.", recorded=False),
    ]
    _: KW_ONLY
    pairs: Annotated[int, Option("How many random pairs of tokens are drawn.", least=2, most=100_000)] = 1000
    correction: Annotated[Correction | Iterable[Correction], Option(CORRECTIONS_HELP)] = CORRECTIONS
    generate: Annotated[int, Option("Have the model add so many tokens to a text, and read only those.", least=0)] = 0
    seed: SeedOption = 0

    def plan(self) -> Job:
        from interp.methods.senses.anisotropy import AnisotropyJob

        return AnisotropyJob(self)


rate = public_function(Rate)
similarity = public_function(Similarity)
anisotropy = public_function(Anisotropy)
