"""What the page shows first: the examples of an explorer that has no file, and the pair that it opens on."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import interp
from interp.errors import InputError
from interp.explorer.widgets import SMALL_GAP
from interp.stimuli.pairs import Pair

# Each country is set against another, whose capital is the foil.
CAPITALS = [
    ("France", "Paris", "Italy", "Rome"),
    ("Spain", "Madrid", "Germany", "Berlin"),
    ("Japan", "Tokyo", "Russia", "Moscow"),
    ("Greece", "Athens", "Egypt", "Cairo"),
    ("Poland", "Warsaw", "Austria", "Vienna"),
    ("Ireland", "Dublin", "Norway", "Oslo"),
    ("China", "Beijing", "England", "London"),
    ("Sweden", "Stockholm", "Iran", "Tehran"),
]
PROMPTS = {
    "decoder": "He flew to {}'s capital,",
    "masked": "The capital of {} is ___.",
    "encoder-decoder": "What is the capital of {}?",
}
MOST_TRIED = 8


def capitals(kind: str = "decoder") -> list[Pair]:
    rows = [
        {"id": country, "clean": PROMPTS[kind].format(country), "corrupt": PROMPTS[kind].format(other)}
        | {"answer": capital, "foil": others_capital}
        for country, capital, other, others_capital in CAPITALS
    ]
    return list(interp.read_pairs(rows))


def first_with_a_gap(model: "interp.Model", pairs: Sequence[Pair]) -> int:
    """Give the index of the first pair whose clean text the model scores clearly higher, or else 0.

    Without a gap, a pair has nothing to explain.
    """
    for index, pair in enumerate(pairs[:MOST_TRIED]):
        if pair.single:
            return index
        # The pair's own views will say what is wrong with it.
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            row = interp.patch(model, pair, "resid_pre.0", at="last", progress=False).table.iloc[0]
            if row["metric_clean"] - row["metric_corrupt"] >= SMALL_GAP:
                return index
    return 0
