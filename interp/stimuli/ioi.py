"""Indirect-object pairs from model-written templates, in any number."""

from collections.abc import Sequence
from random import Random

from interp.errors import require_choice, require_count
from interp.stimuli.pair_files import read_pairs
from interp.stimuli.pairs import Pairs

MOST_PAIRS = 10_000
# Each name is one token of GPT-2.
NAMES = (
    "Aaron Adam Alice Amy Andrew Anna Ben Brian Chris Claire Daniel David Emily Emma Eric Frank George Grace Hannah "
    "Helen Henry Jack James Jane Jason Julia Karen Kate Kevin Laura Linda Lisa Lucy Mark Martin Mary Michael Nancy "
    "Paul Peter Rachel Robert Ruth Sam Sarah Simon Susan Tom "
)
TEMPLATES = (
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
PLACES = ("store", "garden", "school", "station", "office", "library", "market", "hospital")
THINGS = ("ring", "book", "drink", "ticket", "basket", "key", "letter", "snack")


def generate_ioi(count: int, seed: int, split: str) -> Pairs:
    require_count("count", count, most=MOST_PAIRS)
    require_count("seed", seed, least=0)
    require_choice("split", split, ("train", "test"))
    names, templates = _in_split(NAMES.split(), split), _in_split(TEMPLATES, split)
    rng = Random(f"{seed}:{split}")
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        template = templates[len(rows) % len(templates)]
        first, second = rng.sample(names, 2)
        subject, other = rng.sample([first, second], 2)
        words = {"a": first, "b": second, "place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        clean, corrupt = (template.format(**words, s=name) for name in (subject, other))
        row = {"id": f"{split}_{len(rows)}", "clean": clean, "corrupt": corrupt, "answer": other, "foil": subject}
        # A pair and its mirror image are the same two texts, so only one of them is kept.
        rows.setdefault(min(clean, corrupt), row | {"template": str(TEMPLATES.index(template))})
    return read_pairs(list(rows.values()))


def _in_split(choices: Sequence[str], split: str) -> list[str]:
    """Every third choice is held out for the test split."""
    held_out = list(choices[2::3])
    return held_out if split == "test" else [choice for choice in choices if choice not in held_out]
