"""The columns that a reader knows, and finding them in a header."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from interp.errors import InputError


def column_key(name: str) -> str:
    """What is left of a column's name when case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


@dataclass(frozen=True)
class Schema:
    """The columns that a reader knows, each with the other names that it goes by."""

    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    reserved: tuple[str, ...] = ()  # Not read, but no other column may keep these names.
    endings: tuple[str, ...] = ()  # Any name with such an ending may be given in `columns=`.
    instead: Mapping[str, str] = field(default_factory=dict)  # For a required column, another that does as well.
    spared: tuple[str, ...] = ()  # Required columns that show which row is the header, but may be left out.

    def choices(self, columns: Mapping[str, str], header: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """List, for each of our names, the file's names to look for, best first."""
        choices = {ours: (ours, *others) for ours, others in {**self.required, **self.optional}.items()}
        present = set(map(column_key, header))

        def fit(ours: str, theirs: str) -> tuple[bool, bool]:
            return ours in choices or ours.endswith(self.endings), column_key(theirs) in present

        mapped = {}
        for left, right in columns.items():
            left, right = str(left), str(right)
            ours, theirs = max((left, right), (right, left), key=lambda names: fit(*names))
            if not fit(ours, theirs)[0]:
                raise InputError(f'columns= maps "{left}" to "{right}", but neither is one of: {", ".join(choices)}.')
            choices = {n: tuple(c for c in cs if column_key(c) != column_key(theirs)) for n, cs in choices.items()}
            choices[ours] = mapped[ours] = (theirs,)
        return choices | mapped

    def matched(self, columns: Mapping[str, str], header: Sequence[str]) -> dict[str, str]:
        """Our name for each column of the header that we know, to the header's name."""
        present = {column_key(name): name for name in header}
        return {
            ours: found[0]
            for ours, names in self.choices(columns, header).items()
            if (found := [present[column_key(name)] for name in names if column_key(name) in present])
        }

    def lacking(self, matched: Collection[str]) -> list[str]:
        """The columns that a file must still have, besides those `matched`."""
        return [
            name
            for name in self.required
            if name not in (*matched, *self.spared) and self.instead.get(name) not in matched
        ]

    def likeness(self, columns: Mapping[str, str], cells: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header: the required columns that it names, then all it names."""
        matched = self.matched(columns, cells)
        required = sum(name in matched or self.instead.get(name) in matched for name in self.required)
        # Complete headers tie, so that the first wins and no row above a later one is taken for a title.
        return required, min(len(matched), len(self.required))
