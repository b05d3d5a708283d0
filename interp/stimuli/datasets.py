"""Named data sets: published ones, fetched on first use, and small samples that ship with the package."""

import hashlib
import json
import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.errors import require_choice
from interp.stimuli.downloads import BLIMP, DAILYDIALOG, PARTICLE_RATINGS, PARTICLES, POLYSEMY, fetch
from interp.stimuli.ioi import generate_ioi
from interp.stimuli.pair_files import read_pairs, read_prompts
from interp.stimuli.pairs import Pair, Pairs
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


def licences() -> pd.DataFrame:
    """Who made each published data set, under which licence, and where it comes from."""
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
    """
    pairs = read_pairs(fetch(PARTICLES, *PARTICLES.files))
    words = {pair.id: _vocabulary(pair) for pair in pairs}
    group = {pair.id: pair.id for pair in pairs}
    for a, b in combinations(words, 2):
        one_conversation = a.rpartition("_")[2] == b.rpartition("_")[2]
        if one_conversation or len(words[a] & words[b]) >= _NEAR_REPEAT * len(words[a] | words[b]):
            kept, merged = sorted((group[a], group[b]))
            group = {id: kept if name == merged else name for id, name in group.items()}
    return Pairs(replace(pair, group=group[pair.id], language="en") for pair in pairs)


def _in_english(pairs: Pairs) -> Pairs:
    return Pairs(replace(pair, language="en") for pair in pairs)


def _vocabulary(pair: Pair) -> set[str]:
    return set(re.findall(r"\w+", " ".join((*pair.context, pair.clean, pair.followup)).casefold()))


def particle_ratings() -> pd.DataFrame:
    """Nine people's ratings (1 to 7) of `particles()` and 60 distractors (Sheffield et al.; GPL-3.0)."""
    return read_ratings(fetch(PARTICLE_RATINGS, *PARTICLE_RATINGS.files))


@checked()
def blimp(paradigm: str) -> Pairs:
    """The 1,000 sentence pairs of a BLiMP paradigm (Warstadt et al. 2020; CC BY 4.0)."""
    require_choice("BLiMP paradigm", paradigm, [Path(file).stem for file in BLIMP.files])
    return _in_english(read_pairs(fetch(BLIMP, f"blimp/{paradigm}.jsonl")))


def dailydialog() -> Path:
    """The file of 1,000 DailyDialog conversations, for `mine` (Li et al. 2017; CC BY-NC-SA 4.0)."""
    return fetch(DAILYDIALOG, *DAILYDIALOG.files)


def is_dailydialog(path: Path) -> bool:
    """Whether a file is that of `dailydialog()`, under any name."""
    [(_, sha256)] = DAILYDIALOG.files.values()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


@checked()
def polysemy(controls: bool = False) -> WordPairs:
    """254 word pairs with the mean of people's sense-similarity ratings (Haber and Poesio 2021; MIT).

    `class` is the quartile of that mean. `controls` adds 15 homonym and 10 same-sense pairs, all unrated:
    their `human` is None, and `synthetic` holds the end of the scale that stands in for a rating.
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
    """32 indirect-object prompts, generated from a template."""
    return read_pairs(_SAMPLES / "ioi.csv")


@checked()
def generated_ioi(count: int = 256, *, seed: int = 0, split: str = "train") -> Pairs:
    """Distinct indirect-object pairs from model-written templates. "train" and "test" share no name or template."""
    return generate_ioi(count, seed, split)


def dialogues() -> Pairs:
    """12 model-written dialogues whose follow-up depends on *not*, *only* or *just*."""
    return _in_english(read_pairs(_SAMPLES / "dialogues.csv"))


def facts() -> Pairs:
    """24 model-written prompts for well-known facts, with the span `subject`, for causal tracing."""
    return read_prompts(_SAMPLES / "facts.csv")


def garden_paths() -> Regions:
    """12 model-written items in four conditions: a first verb that may take an object or not, with a comma or not."""
    return read_regions(_SAMPLES / "garden_paths.csv")


def word_senses() -> WordPairs:
    """24 model-written word pairs over 12 words, model-labelled as the same sense or not."""
    return read_word_pairs(_SAMPLES / "word_senses.csv")
