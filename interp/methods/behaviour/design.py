"""The headline of a design: where its conditions differ most, and the interaction of two crossed factors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from interp.methods.behaviour import conditions
from interp.methods.behaviour.conditions import NO_DIFFERENCE, Contrast, Crossing, Place, words_and_marks
from interp.results.text import interval, is_clear, number, picked_doubt, quoted
from interp.stats.picking import LEVEL
from interp.stimuli.regions import Passage, by_item


@dataclass(frozen=True)
class Headline:
    """`passed_over` is a row of `conditions.differences` that is larger, but between regions of unequal length."""

    difference: Contrast
    interaction: Contrast | None
    passed_over: pd.Series | None
    has_same_words: bool
    # Whether the design has four conditions that are not known to cross two factors.
    may_be_crossed: bool


def headline_of(units: pd.DataFrame, passages: Mapping[str, Passage]) -> Headline | None:
    """Find the headline, or None where no two conditions can be compared.

    Args:
        units: a row for each region of each text, with `id`, `group`, `condition`, `text` and `surprisal`, and
            `suite` and `region` where the design has them.
        passages: the texts, by id.
    """
    units = units.assign(item=units["id"].map({name: text.item for name, text in passages.items()}))
    units = units.assign(**{name: "" for name in ("suite", "region") if name not in units})
    by_place: dict[Place, pd.DataFrame] = dict(list(units.groupby(["suite", "region"], sort=False)))
    grids = {
        place: rows.groupby(["group", "condition"], sort=False)["surprisal"].mean().unstack()
        for place, rows in by_place.items()
    }
    found = conditions.differences(grids)
    if found.empty:
        return None
    # A region or a condition that few of a suite's items have is never the headline.
    suites = found["place"].map(lambda place: place[0])
    found = found[found["n"] >= found.groupby(suites)["n"].transform("max") / 2]
    differing = found[found["size"] > NO_DIFFERENCE]
    even = {place for place, rows in by_place.items() if _is_of_one_length(rows)}
    comparable = differing[[place in even for place in differing["place"]]] if len(differing) else differing
    candidates = next(rows for rows in (comparable, differing, found) if len(rows))

    texts: dict[str, list[Passage]] = {}
    for name, suite in units.drop_duplicates("id")[["id", "suite"]].itertuples(index=False):
        texts.setdefault(suite, []).append(passages[name])
    by_suite = {suite: _crossing(members) for suite, members in texts.items()}
    crossings = {place: crossing for place in grids if (crossing := by_suite[place[0]])}
    difference, interaction = conditions.largest_contrasts(grids, candidates, crossings)

    rows = by_place[difference.place]
    compared = rows[rows["condition"].isin(difference.conditions)]
    return Headline(
        difference,
        interaction,
        passed_over=found.iloc[0] if found["size"].iloc[0] > candidates["size"].iloc[0] else None,
        has_same_words=bool((compared.groupby("item")["text"].nunique() == 1).all()),
        may_be_crossed=interaction is None and difference.paired and rows["condition"].nunique() == 4,
    )


def _is_of_one_length(rows: pd.DataFrame) -> bool:
    """Whether in most items a region has as many words in every condition. More words make a larger sum."""
    if not rows["region"].iloc[0]:
        return True
    lengths = rows["text"].map(words_and_marks).map(len).groupby(rows["item"])
    return bool((lengths.nunique() == 1).mean() >= 0.5)


def _crossing(texts: Sequence[Passage]) -> Crossing | None:
    """Look for two factors in the columns, then in the conditions' names, and then in the texts' words."""
    names = list(dict.fromkeys(text.condition for text in texts))
    if len(names) != 4:
        return None
    levels: dict[str, list[str]] = {name: [] for name in names}
    for column in texts[0].extra:
        cells = {(text.condition, text.extra.get(column)) for text in texts}
        # A factor has one level for each condition, and two conditions at each level.
        if len(cells) == 4 and set(pd.Series([level for _, level in cells]).value_counts()) == {2}:
            for name, level in cells:
                levels[name].append(f"{column}={level}")
    whole_items = [item for item in by_item(texts).values() if len(item) == 4]
    return conditions.crossing_of(
        names,
        [
            [levels],
            [{name: list(name.casefold()) for name in names}],
            [{name: words_and_marks(text.text) for name, text in item.items()} for item in whole_items],
        ],
    )


def in_words(headline: Headline, higher: str, lower: str) -> str:
    """Write the finding. `higher` and `lower` state the two conditions' own surprisals."""
    difference = headline.difference
    first, second = map(quoted, difference.conditions)
    where, is_picked = _where(difference.place), difference.pick.among > 1
    values = f"surprisal in the condition {first} is {higher}, and in {second} it is {lower}."
    if difference.row["estimate"] <= NO_DIFFERENCE:
        return f"The conditions do not differ: {values}"
    the = "The" if headline.passed_over is None else "Among the regions that are equally long in all conditions, the"
    if _stands(difference):
        opening = f"{the} conditions differ{' most' if is_picked else ''}{where}"
    elif is_picked:
        opening = f"No difference between the conditions is clear. {the} largest is{where or ' this'}"
    else:
        opening = f"The conditions do not clearly differ{where}"
    how = "Item by item," if difference.paired else "These are different items, and"
    sentences = [
        f"{opening}: {values}",
        f"{how} the difference is {interval(difference.row, 'estimate', 'bits')}.{_doubt(difference)}",
    ]
    if difference.place[1] and not headline.has_same_words:
        sentences.append("The two conditions have different words in that region.")
    if (larger := headline.passed_over) is not None:
        sentences.append(
            f"A difference of {number(larger['size'])} bits{_where(larger['place'])} was not tested, because that "
            "region is longer in some conditions than in others."
        )
    if headline.interaction is not None:
        sentences.append(_of_the_interaction(headline.interaction))
    elif headline.may_be_crossed:
        sentences.append("If the four conditions cross two factors, contrast() gives their interaction.")
    return " ".join(sentences)


def _of_the_interaction(interaction: Contrast) -> str:
    a, b, c, d = map(quoted, interaction.conditions)
    size = interval(interaction.row, "estimate", "bits")
    largest = f"is largest{_where(interaction.place)}, at" if any(interaction.place) else "is"
    return f"The interaction, ({a} minus {b}) minus ({c} minus {d}), {largest} {size}.{_doubt(interaction)}"


def _stands(contrast: Contrast) -> bool:
    return is_clear(contrast.row, "estimate") and (contrast.pick.among < 2 or contrast.pick.p < LEVEL)


def _doubt(contrast: Contrast) -> str:
    return picked_doubt(contrast.row, "estimate", contrast.pick, "comparison")


def _where(place: Place) -> str:
    suite, region = place
    if suite and region:
        return f" in the region {quoted(region)} of {suite}"
    return f" in the region {quoted(region)}" if region else f" in {suite}" if suite else ""
