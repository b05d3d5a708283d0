"""Keeping the items that a method is tested on apart from those that it chose or fitted something on."""

from collections.abc import Mapping, Sequence

from interp.edits.alignment import Aligned, warn_about
from interp.errors import InputError
from interp.results.base import Result
from interp.stimuli.items import stimulus_key


def warn_of_twins(items: Sequence[Aligned], fold_of: Mapping[str, int]) -> None:
    """Warn of items whose texts are also those of an item in another fold. `fold_of` goes by group."""
    first_folds: dict[str, int] = {}
    twins = []
    for item in items:
        fold = fold_of[item.pair.group]
        if first_folds.setdefault(stimulus_key(item.pair.record()), fold) != fold:
            twins.append(item)
    warn_about(twins, "the same texts are in another fold too, so they are not held out. Give such rows one group.")


def folds_in_source(source: Result, items: Sequence[Aligned], unseen: Mapping[str, int]) -> dict[str, int]:
    """For each group that an earlier result has seen, by its name or its texts, give the fold it was held out in.

    Any other group has the fold that `unseen` gives it, or none.
    """
    fold_of = dict(unseen) | dict(zip(source.table["group"], source.table["fold"], strict=True))
    fold_by_id = dict(zip(source.table["id"], source.table["fold"], strict=True))
    folds_by_texts: dict[str, set[int]] = {}
    for record in source.records():
        folds_by_texts.setdefault(stimulus_key(record), set()).add(fold_by_id[record["id"]])
    # Texts that the source has seen decide, whatever their group is called here.
    allowed: dict[str, set[int]] = {}
    for item in items:
        if folds := folds_by_texts.get(stimulus_key(item.pair.record())):
            group = item.pair.group
            allowed[group] = allowed.get(group, folds) & folds
            if not allowed[group]:
                raise InputError(
                    f'{item.where}: the group "{group}" has texts from several of the source\'s folds, so '
                    "no choice of sites was made without it. Group the pairs as they were there."
                )
    return fold_of | {group: min(folds) for group, folds in allowed.items() if fold_of.get(group) not in folds}
