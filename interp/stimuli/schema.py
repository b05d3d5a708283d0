"""The columns that a reader knows, and finding them in a header."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from interp.errors import InputError

# What `columns=` takes: our name to the file's, or the other way round, or either to None.
Columns = Mapping[str, str | None]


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
    of_texts: str = ""  # The column that a list of plain texts stands for, if the reader takes one.

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """All the names of each column, ours first."""
        return {ours: (ours, *others) for ours, others in {**self.required, **self.optional}.items()}

    def mapped(self, columns: Columns, header: Iterable[str]) -> dict[str, str]:
        """Turn `columns=`, which may be written in either direction, into our names and the file's."""
        present = set(map(column_key, header))

        def fit(ours: str, theirs: str) -> tuple[bool, bool]:
            return ours in self.names or ours.endswith(self.endings), column_key(theirs) in present

        mapped: dict[str, str] = {}
        for left, right in columns.items():
            if right is None:
                continue
            left, right = str(left), str(right)
            ours, theirs = max((left, right), (right, left), key=lambda names: fit(*names))
            if not fit(ours, theirs)[0]:
                raise InputError(
                    f'columns= maps "{left}" to "{right}", but neither is one of: {", ".join(self.names)}.'
                )
            mapped[ours] = theirs
        return mapped

    def left_out(self, columns: Columns) -> set[str]:
        """The keys of the columns that are mapped to None. One of our names leaves out all its other names too."""
        names = [str(name) for name, value in columns.items() if value is None]
        return {column_key(spelling) for name in names for spelling in self.names.get(name, (name,))}

    def choices(self, columns: Columns, header: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """List, for each of our names, the file's names to look for, best first."""
        mapped = self.mapped(columns, header)
        taken = self.left_out(columns) | set(map(column_key, mapped.values()))
        choices = {
            ours: tuple(name for name in names if column_key(name) not in taken) for ours, names in self.names.items()
        }
        return choices | {ours: (theirs,) for ours, theirs in mapped.items()}

    def matched(self, columns: Columns, header: Sequence[str]) -> dict[str, str]:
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

    def likeness(self, columns: Columns, cells: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header: the required columns that it names, then all it names."""
        matched = self.matched(columns, cells)
        required = sum(name in matched or self.instead.get(name) in matched for name in self.required)
        # Complete headers tie, so that the first wins and no row above a later one is taken for a title.
        return required, min(len(matched), len(self.required))
