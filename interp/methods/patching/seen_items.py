"""What an earlier result, on which a job builds, has seen."""

from collections.abc import Mapping, Sequence

from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.results.base import Result
from interp.results.matching import records_of
from interp.stimuli.items import stimulus_key


def folds_seen(source: Result, items: Sequence[Aligned], new: Mapping[str, int]) -> dict[str, int]:
    """For each group that the source has seen, by its name or its texts, the fold that it was held out in.

    The others have the fold that `new` gives them, if any.
    """
    folds = dict(new) | dict(zip(source.table["group"], source.table["fold"], strict=True))
    held_out_in = dict(zip(source.table["id"], source.table["fold"], strict=True))
    seen: dict[str, set[int]] = {}
    for name, record in records_of(source.tables["items"]).items():
        seen.setdefault(stimulus_key(record), set()).add(held_out_in[name])
    # Texts that the source has seen decide, whatever their group is called here.
    allowed: dict[str, set[int]] = {}
    for item in items:
        if own := seen.get(stimulus_key(item.pair.record())):
            allowed[item.pair.group] = allowed.get(item.pair.group, own) & own
            if not allowed[item.pair.group]:
                raise InputError(
                    f'{item.where}: the group "{item.pair.group}" has texts from several of the source\'s folds, so '
                    "no choice of sites was made without it. Group the pairs as they were there."
                )
    return folds | {group: min(own) for group, own in allowed.items() if folds.get(group) not in own}
