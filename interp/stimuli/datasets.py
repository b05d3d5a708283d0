"""Named data sets: published ones, fetched on first use, and small samples that ship with the package."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.errors import InputError, require_choice, require_count
from interp.stimuli.pair_files import read_pairs, read_prompts
from interp.stimuli.pairs import Pairs
from interp.stimuli.ratings import read_ratings
from interp.stimuli.region_files import read_regions
from interp.stimuli.regions import Regions
from interp.stimuli.words import WordPairs, read_word_pairs

__all__ = [
    "blimp",
    "dailydialog",
    "dialogues",
    "facts",
    "garden_paths",
    "generated_ioi",
    "ioi",
    "licences",
    "particle_ratings",
    "particles",
    "polysemy",
    "word_senses",
]

_SAMPLES = Path(__file__).parent / "samples"
# Two dialogues nearly repeat each other if this share of their distinct words is in both.
_NEAR_REPEAT = 0.6
GITHUB = "https://raw.githubusercontent.com"


def licences() -> pd.DataFrame:
    """Who made each published data set, under which licence, and where it comes from.

    Returns: A DataFrame of `name`, `credit`, `licence` and `source`.
    Example:
        >>> interp.datasets.licences()
    """
    return pd.DataFrame(
        {
            "name": release.name,
            "credit": release.credit,
            "licence": release.licence,
            "source": f"https://github.com/{release.repository}/tree/{release.commit}",
        }
        for release in (PARTICLES, PARTICLE_RATINGS, POLYSEMY, BLIMP, DAILYDIALOG)
    )


def particles() -> Pairs:
    """180 dialogues with and without *just*, *only* or *not* (Sheffield et al. 2026; CC BY-NC-SA 4.0).

    Items share a group if they come from one conversation or nearly repeat each other: at least 60% of the
    distinct words in the two dialogues are in both.

    Returns: `Pairs`, with the particle in the column `word`.
    Example:
        >>> interp.datasets.particles().filter(word="only")
    """
    pairs = read_pairs(fetch(PARTICLES, *PARTICLES.files))
    texts = {pair.id: " ".join((*pair.context, pair.clean, pair.followup)) for pair in pairs}
    words = {id: set(re.findall(r"\w+", text.casefold())) for id, text in texts.items()}
    group = {pair.id: pair.id for pair in pairs}
    for a, b in combinations(words, 2):
        one_conversation = a.rpartition("_")[2] == b.rpartition("_")[2]
        if one_conversation or len(words[a] & words[b]) >= _NEAR_REPEAT * len(words[a] | words[b]):
            kept, merged = sorted((group[a], group[b]))
            group = {id: kept if name == merged else name for id, name in group.items()}
    return Pairs(replace(pair, group=group[pair.id], language="en") for pair in pairs)


def _in_english(pairs: Pairs) -> Pairs:
    return Pairs(replace(pair, language="en") for pair in pairs)


def particle_ratings() -> pd.DataFrame:
    """Nine people's ratings (1 to 7) of `particles()` and 60 distractors (Sheffield et al.; GPL-3.0).

    Returns: A DataFrame, as from `read_ratings`.
    Example:
        >>> interp.datasets.particle_ratings()
    """
    return read_ratings(fetch(PARTICLE_RATINGS, *PARTICLE_RATINGS.files))


@checked()
def blimp(paradigm: str) -> Pairs:
    """The 1,000 sentence pairs of a BLiMP paradigm (Warstadt et al. 2020; CC BY 4.0).

    Args:
        paradigm: "anaphor_gender_agreement" or "regular_plural_subject_verb_agreement_1".
    Returns: `Pairs`, whose clean side is the grammatical one.
    Example:
        >>> interp.datasets.blimp("anaphor_gender_agreement")
    """
    require_choice("BLiMP paradigm", paradigm, [Path(file).stem for file in BLIMP.files])
    return _in_english(read_pairs(fetch(BLIMP, f"data/{paradigm}.jsonl")))


def dailydialog() -> Path:
    """The file of 1,000 DailyDialog conversations, for `mine` (Li et al. 2017; CC BY-NC-SA 4.0).

    Returns: Its path.
    Example:
        >>> interp.mine(interp.datasets.dailydialog(), "only")
    """
    return fetch(DAILYDIALOG, *DAILYDIALOG.files)


def is_dailydialog(path: Path) -> bool:
    """Whether a file is that of `dailydialog()`, under any name."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() in DAILYDIALOG.files.values()


@checked()
def polysemy(controls: bool = False) -> WordPairs:
    """254 word pairs with the mean of people's sense-similarity ratings (Haber and Poesio 2021; MIT).

    Args:
        controls: adds 15 homonym and 10 same-sense pairs, all unrated. Their `human` is None, and `synthetic` holds the
            end of the scale that stands in for a rating.
    Returns: `WordPairs`, with the mean rating in `human` and its quartile in `class`.
    Example:
        >>> interp.datasets.polysemy().to_frame()
    """
    samples, judgements = (json.loads(fetch(POLYSEMY, file).read_bytes()) for file in POLYSEMY.files)
    means = {f"{word}_{pair}": fmean(ratings) for word, pairs in judgements.items() for pair, ratings in pairs.items()}
    cuts = np.quantile(list(means.values()), [0.25, 0.5, 0.75])
    rows = []
    for id, mean in means.items():
        word, senses = samples[f"{id}_a"][0].split(":")
        row = _sense_row(id, word, samples[f"{id}_a"], f"Q{np.searchsorted(cuts, mean) + 1}", "")
        first, second = senses.strip().split("/")
        rows.append(row | {"human": mean, "first_sense": first, "second_sense": second})
    if controls:
        for pattern, name, synthetic in ((r"h_\d+_a", "homonym", "0.01"), (r"s_\d+", "same sense", "1")):
            for key in sorted(filter(re.compile(pattern).fullmatch, samples), key=lambda key: (len(key), key)):
                word = samples[key][0].split(":")[1]
                rows.append(_sense_row(key.removesuffix("_a"), word, samples[key], name, synthetic))
    return read_word_pairs(rows)


def _sense_row(id: str, word: str, sample: list[Any], name: str, synthetic: str) -> dict[str, Any]:
    first, second = sample[1].strip(), sample[2].strip()
    return {"id": id, "word": word, "first": first, "second": second, "class": name, "synthetic": synthetic}


def ioi() -> Pairs:
    """32 indirect-object prompts, generated from a template.

    Returns: `Pairs` with an answer and a foil.
    Example:
        >>> interp.datasets.ioi()[0].clean
    """
    return read_pairs(_SAMPLES / "ioi.csv")


def dialogues() -> Pairs:
    """12 model-written dialogues whose follow-up depends on *not*, *only* or *just*.

    Returns: `Pairs`, with the particle in the column `word`.
    Example:
        >>> interp.datasets.dialogues().to_frame()
    """
    return _in_english(read_pairs(_SAMPLES / "dialogues.csv"))


def facts() -> Pairs:
    """24 model-written prompts for well-known facts, with the span `subject`, for causal tracing.

    Returns: `Pairs`, as from `read_prompts`.
    Example:
        >>> interp.datasets.facts().to_frame()
    """
    return read_prompts(_SAMPLES / "facts.csv")


def garden_paths() -> Regions:
    """12 model-written items in four conditions: a first verb that may take an object or not, with a comma or not.

    Returns: `Regions`, as from `read_regions`.
    Example:
        >>> interp.datasets.garden_paths().to_frame()
    """
    return read_regions(_SAMPLES / "garden_paths.csv")


def word_senses() -> WordPairs:
    """24 model-written word pairs over 12 words, model-labelled as the same sense or not.

    Returns: `WordPairs`, as from `read_word_pairs`.
    Example:
        >>> interp.datasets.word_senses().to_frame()
    """
    return read_word_pairs(_SAMPLES / "word_senses.csv")


@dataclass(frozen=True)
class Release:
    """Files of one commit of a GitHub repository, with their credit and licence."""

    name: str
    credit: str
    licence: str
    repository: str
    commit: str
    # The SHA-256 of each file, by its path in the repository.
    files: Mapping[str, str]
    # A file's path in the cache.
    saved_as: str


PARTICLES = Release(
    "particles",
    "Sheffield, Chen, Zhang, Warstadt, Li and Misra (2026), from DailyDialog",
    "CC BY-NC-SA 4.0",
    "JiahuiKChen/Not_Just_an_Evaluation",
    "9a397900433e025c49381488e92fdbf3c3b0d3dd",
    {"data/dailydialog_sense_subset.tsv": "60bf8b9237338efaefffd79e0888d094281a8d0d7732f7fe133175969f4918a7"},
    "particles/{name}",
)
PARTICLE_RATINGS = replace(
    PARTICLES,
    name="particle_ratings",
    credit="Sheffield, Chen, Zhang, Warstadt, Li and Misra (2026) and their nine raters",
    licence="GPL-3.0",
    files={"data/human_annotations.csv": "71d717a5fc57eaa9cb71e3f643ba0de14c2f2e0db150583d40c4b1d703d37222"},
)
POLYSEMY = Release(
    "polysemy",
    "Haber and Poesio (2021) and their crowd workers",
    "MIT",
    "dali-ambiguity/Patterns-of-Lexical-Ambiguity",
    "1327a6d5e7935adc7fec6377f013f32ad049d669",
    {
        "similarity_samples.json": "42480d9fac9233cbac850d9ce9c2047fa6e0c61f3b69d17037ac9c8b19f20178",
        "similarity_judgements.json": "a5077fabe3909dc041014fe154bf8a85204d50b5b87c3cc3500734eab18aa233",
    },
    "polysemy/{name}",
)
BLIMP = Release(
    "blimp",
    "Warstadt et al. (2020)",
    "CC BY 4.0",
    "alexwarstadt/blimp",
    "3e56b06fcabca9b30822fc66435fca6b1aa40bb1",
    {
        "data/anaphor_gender_agreement.jsonl": "fd7d6e47196fa1310a251d3aa88ae9a62bb64d3cec35fc02617229d5799767e1",
        "data/regular_plural_subject_verb_agreement_1.jsonl": (
            "1a18d94062c8e792c0a200a3b00dff0e051a92bb084c05e9b5e5c73bee32a620"
        ),
    },
    "blimp/{name}",
)
DAILYDIALOG = Release(
    "dailydialog",
    "Li et al. (2017), as shared by XDailyDialog",
    "CC BY-NC-SA 4.0",
    "liuzeming01/XDailyDialog",
    "6e7ecf54c9f169215b4b8c18995c7aac74117127",
    {"data/1k_part_data/dialogues_text_En.txt": "5ded32880c0c80e77bbe8dfc7d24ed0d6be1055335276791331406f2403504be"},
    "dailydialog/dialogues_text_1k.txt",
)


def fetch(release: Release, remote: str) -> Path:
    """Give the file's path in `INTERP_DATA_DIR`, or else in the user's cache, after downloading it if need be."""
    import pooch

    file, sha256 = release.saved_as.format(name=Path(remote).name), release.files[remote]
    url = f"{GITHUB}/{release.repository}/{release.commit}/{remote}"
    path = Path(os.environ.get("INTERP_DATA_DIR") or pooch.os_cache("interp")).expanduser() / file
    if path.is_file():
        if pooch.file_hash(str(path)) != sha256:
            raise InputError(f"{path} is not the published file: its SHA-256 differs. Remove it to fetch it anew.")
        return path
    sys.stderr.write(f"Fetching {release.name}, by {release.credit}. Licence: {release.licence}.\n")
    try:
        pooch.retrieve(url, sha256, fname=path.name, path=path.parent)
    except ValueError:
        raise InputError(f"{url} is not the published file: its SHA-256 differs. It was not kept.") from None
    except OSError as error:
        raise InputError(
            f"Could not download {url} to {path} ({type(error).__name__}). Put the file there yourself, "
            f"or set INTERP_DATA_DIR to a folder that holds {file}."
        ) from error
    return path


_MOST_IOI_PAIRS = 10_000
# Each name is one token of GPT-2.
_NAMES = (
    "Aaron Adam Alice Amy Andrew Anna Ben Brian Chris Claire Daniel David Emily Emma Eric Frank George Grace Hannah "
    "Helen Henry Jack James Jane Jason Julia Karen Kate Kevin Laura Linda Lisa Lucy Mark Martin Mary Michael Nancy "
    "Paul Peter Rachel Robert Ruth Sam Sarah Simon Susan Tom "
)
_TEMPLATES = (
    "When {a} and {b} went to the {place}, {s} gave a {thing} to",
    "After {a} and {b} left the {place}, {s} handed a {thing} to",
    "While {a} and {b} were waiting at the {place}, {s} passed a {thing} to",
    "{a} and {b} met outside the {place}, and {s} offered a {thing} to",
    "Once {a} and {b} had reached the {place}, {s} decided to give a {thing} to",
    "As {a} and {b} walked past the {place}, {s} gave a {thing} to",
    "Yesterday {a} and {b} visited the {place}. {s} brought a {thing} to",
    "Because {a} and {b} were early at the {place}, {s} lent a {thing} to",
    "Later, {a} and {b} stopped by the {place}. {s} wanted to give a {thing} to",
    "Before {a} and {b} entered the {place}, {s} showed a {thing} to",
    "That day {a} and {b} worked in the {place}, where {s} sold a {thing} to",
    "Since {a} and {b} were both at the {place}, {s} handed the {thing} to",
)
_PLACES = ("store", "garden", "school", "station", "office", "library", "market", "hospital")
_THINGS = ("ring", "book", "drink", "ticket", "basket", "key", "letter", "snack")


@checked()
def generated_ioi(count: int = 256, *, seed: int = 0, split: str = "train") -> Pairs:
    """Distinct indirect-object pairs from model-written templates. "train" and "test" share no name or template.

    Args:
        count, seed, split: how many pairs are drawn, with which seed, and whether of "train" or of "test".
    Returns: `Pairs` with an answer and a foil.
    Example:
        >>> interp.datasets.generated_ioi(64, split="test")
    """
    require_count("count", count, most=_MOST_IOI_PAIRS)
    require_count("seed", seed, least=0)
    require_choice("split", split, ("train", "test"))
    # Every third name and template is held out for the test split.
    held_out = {*_NAMES.split()[2::3], *_TEMPLATES[2::3]}
    names = [name for name in _NAMES.split() if (name in held_out) == (split == "test")]
    templates = [template for template in _TEMPLATES if (template in held_out) == (split == "test")]
    rng = Random(f"{seed}:{split}")
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        template = templates[len(rows) % len(templates)]
        first, second = rng.sample(names, 2)
        subject, other = rng.sample([first, second], 2)
        words = {"a": first, "b": second, "place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        clean, corrupt = (template.format(**words, s=name) for name in (subject, other))
        row = {"id": f"{split}_{len(rows)}", "clean": clean, "corrupt": corrupt, "answer": other, "foil": subject}
        # A pair and its mirror image are the same two texts, so only one of them is kept.
        rows.setdefault(min(clean, corrupt), row | {"template": str(_TEMPLATES.index(template))})
    return read_pairs(list(rows.values()))
