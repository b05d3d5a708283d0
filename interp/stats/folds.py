"""Splitting items into folds for cross-validation. A group's items always stay in one fold."""

from collections import Counter
from collections.abc import Iterable

from interp.errors import InputError
from interp.seeds import stream


def fold_by_name(group: str, folds: int, seed: int) -> int:
    return int(stream(seed, "fold", group).integers(folds))


def even_folds(groups: Iterable[str], folds: int, seed: int) -> dict[str, int]:
    """Give each group a fold, so that the folds differ in size by one group at most."""
    shuffled = sorted(set(groups), key=lambda group: stream(seed, "order", group).random())
    if len(shuffled) < folds:
        raise InputError(f"{folds} folds need at least {folds} groups, but there are {len(shuffled)}.")
    return {group: index % folds for index, group in enumerate(shuffled)}


def stable_folds(groups: Iterable[str], folds: int, seed: int) -> dict[str, int]:
    """Give each group the fold that follows from its name, which is the same in every set of items that has it.

    With few groups, that may leave a fold with under half its share. Then the groups are spread evenly instead.
    """
    fold_of = {group: fold_by_name(group, folds, seed) for group in groups}
    sizes = Counter(fold_of.values())
    if all(2 * folds * sizes[fold] >= max(len(fold_of), 1) for fold in range(folds)):
        return fold_of
    return even_folds(fold_of, folds, seed)
