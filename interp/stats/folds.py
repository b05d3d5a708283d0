"""Splits by group."""

from collections import Counter
from collections.abc import Iterable

from interp.errors import InputError
from interp.seeds import stream


def fold_by_name(group: str, folds: int, seed: int) -> int:
    return int(stream(seed, "fold", group).integers(folds))


def even_folds(groups: Iterable[str], folds: int, seed: int) -> dict[str, int]:
    shuffled = sorted(set(groups), key=lambda group: stream(seed, "order", group).random())
    if len(shuffled) < folds:
        raise InputError(f"{folds} folds need at least {folds} groups, but there are {len(shuffled)}.")
    return {group: index % folds for index, group in enumerate(shuffled)}


def stable_folds(groups: Iterable[str], folds: int, seed: int) -> dict[str, int]:
    """A group's fold follows from its name, so it is the same in every pool that holds the group.

    Only where that leaves a fold with under half its share, as it can with few groups, are they dealt
    out evenly instead.
    """
    found = {group: fold_by_name(group, folds, seed) for group in groups}
    sizes = Counter(found.values())
    if all(2 * folds * sizes[fold] >= max(len(found), 1) for fold in range(folds)):
        return found
    return even_folds(found, folds, seed)
