"""The options that several families of methods take. Nothing here imports torch."""

from collections.abc import Iterable
from typing import Annotated, Any

from interp.arguments import Idle, Option, listed, only_with
from interp.backend.sites import Site
from interp.edits.kinds import kind_named
from interp.edits.options import At, Direction, MetricChoice, Replacing, edit_name
from interp.model import Model, Source
from interp.stimuli.pairs import Pair
from interp.stimuli.tables import TableLike

PairSource = Pair | TableLike
POSITIONS = (
    '"last" is the token that predicts the answer, "all" is every token at once, and "prompt" and "answer" are those '
    'parts. A span\'s name, as in "subject", "subject:first" or "subject:last", gives its tokens. Every pair has the '
    'spans "edit", where its texts differ, and "prefix" and "suffix" before and after that. A number is a position, '
    "which counts from the end if it is negative."
)

ModelOption = Annotated[Model, Option("A model from `load`.", recorded=False)]
PairsOption = Annotated[
    PairSource, Option("The pairs: a file, a DataFrame, a list of rows, or what `read_pairs` gives.", recorded=False)
]
SeedOption = Annotated[int, Option("The seed of every random choice.")]
SiteKindsOption = Annotated[
    str | Iterable[str],
    Option(
        'The kinds of activation, such as "resid_pre", "mlp_out" or "head". `check` lists all that a model has.',
        flag="--site",
    ),
]
SitesOption = Annotated[
    Site | str | Iterable[Site | str],
    Option(
        'The sites that are edited together, such as "head.9.9", "mlp_out.3@last" or "pattern.6[subject]".',
        flag="--site",
    ),
]
LayersOption = Annotated[
    int | Iterable[int] | None,
    Option("The layers, numbered from 0. By default, all of them.", flag="--layer", recorded=False),
]
BasisOption = Annotated[
    Any,
    Option(
        "Features to use in place of a site's own units: an array of shape (rank, width), an autoencoder of SAELens or "
        "sparsify, anything else with `encode` and `decode`, or a dict of them by layer.",
        recorded=False,
    ),
]
MetricOption = Annotated[
    MetricChoice,
    Option(
        'What is measured. "logp", the default, is the log-probability of the answer less that of the foil, in nats. '
        '"prob" is the probability of the answer, "prob_diff" that less the foil\'s, and "kl" the divergence from the '
        "clean run.",
        in_python="It may also be a function of the logits and the pair.",
    ),
]

# The options of an edit.
EVERY_SITE_HAS_POSITIONS = Idle(
    lambda call: all("@" in str(site) for site in listed("sites", call["sites"])), "every site has positions of its own"
)
SitesAtOption = Annotated[
    At,
    Option(
        f"The tokens that are edited, at each site that names none of its own. {POSITIONS}",
        idle=EVERY_SITE_HAS_POSITIONS,
    ),
]
ABLATION_IS_OF_CLEAN = Idle(
    lambda call: kind_named(edit_name(call["replace_with"])).is_ablation,
    "an ablation is of the clean run",
    harmless="necessity",
)
DirectionOption = Annotated[
    Direction,
    Option(
        '"sufficiency" puts clean activations into the corrupt run, and "necessity" corrupt ones into the clean run.',
        idle=ABLATION_IS_OF_CLEAN,
    ),
]
ReplaceWithOption = Annotated[
    Replacing,
    Option(
        'What takes the activation\'s place. "pair" is the other run\'s activation. "zero", "mean" and '
        '"resample" ablate it in the clean run.',
        in_python="It may also be `Add`, `Remove`, an array to set it to, or a function of it and of the source's.",
    ),
]
SourceOption = Annotated[
    Source | None, Option("Where the values come from, if not from the same site and tokens of the other run.")
]
KeysOption = Annotated[
    At | None, Option('For the site "pattern", the tokens whose attention weights are edited, named as in `at`.')
]
ResampleSeedOption = Annotated[
    int,
    Option("The seed with which other pairs are drawn to resample from.", idle=only_with("replace_with", "resample")),
]
