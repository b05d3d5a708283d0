"""The columns that a reader knows, and how to find them in a file's header.

A *role* is our name for a column. In a BLiMP file, the column "sentence_good" has the role "clean".
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from interp.errors import InputError

# What `columns=` takes: a role to a column, a column to a role, or either of them to None, which leaves it out.
ColumnMap = Mapping[str, str | None]


def column_key(name: str) -> str:
    """Reduce a column's name to what is left when case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


@dataclass(frozen=True)
class Schema:
    """The roles that a reader knows.

    Attributes:
        required, optional: each role, with the other names that its column may have.
        reserved: names that are not read, but that no extra column may keep.
        role_endings: `columns=` takes any name with one of these endings as a role, such as "subject.clean".
        alternatives: for a required role, another that does as well, as token ids do for a text.
        may_lack: required roles that help to recognise the header, but that a file may leave out.
        plain_text_role: the role of the texts in a plain list of them, if the reader takes such a list.
    """

    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    reserved: tuple[str, ...] = ()
    role_endings: tuple[str, ...] = ()
    alternatives: Mapping[str, str] = field(default_factory=dict)
    may_lack: tuple[str, ...] = ()
    plain_text_role: str = ""

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """For each role, all the names that its column may have, the best first."""
        return {role: (role, *aliases) for role, aliases in {**self.required, **self.optional}.items()}

    def mapped(self, columns: ColumnMap, header: Iterable[str]) -> dict[str, str]:
        """Read `columns=`, whose entries may be written in either direction, as a map from role to column."""
        header_keys = set(map(column_key, header))

        def fit(role: str, column: str) -> tuple[bool, bool]:
            return role in self.names or role.endswith(self.role_endings), column_key(column) in header_keys

        mapped = {}
        for left, right in columns.items():
            if right is None:
                continue
            left, right = str(left), str(right)
            role, column = (left, right) if fit(left, right) >= fit(right, left) else (right, left)
            is_known_role, _ = fit(role, column)
            if not is_known_role:
                raise InputError(
                    f'columns= maps "{left}" to "{right}", but neither is one of: {", ".join(self.names)}.'
                )
            mapped[role] = column
        return mapped

    def left_out(self, columns: ColumnMap) -> set[str]:
        """Give the keys of the columns that are mapped to None. Leaving out a role leaves out all its names."""
        names = [str(name) for name, value in columns.items() if value is None]
        return {column_key(spelling) for name in names for spelling in self.names.get(name, (name,))}

    def match(self, columns: ColumnMap, header: Sequence[str]) -> dict[str, str]:
        """Find the column of each role that the header has: the one that `columns=` names, or else one by its name."""
        mapped = self.mapped(columns, header)
        taken = self.left_out(columns) | set(map(column_key, mapped.values()))
        column_by_key = {column_key(column): column for column in header}
        matched = {}
        for role, names in (self.names | {role: (column,) for role, column in mapped.items()}).items():
            keys = [key for key in map(column_key, names) if role in mapped or key not in taken]
            if present := [key for key in keys if key in column_by_key]:
                matched[role] = column_by_key[present[0]]
        return matched

    def covers(self, roles: Collection[str], role: str) -> bool:
        """Whether `role` or its alternative is among `roles`."""
        return role in roles or self.alternatives.get(role) in roles

    def lacking(self, roles: Collection[str]) -> list[str]:
        """List the roles that a file needs besides these."""
        return [role for role in self.required if role not in self.may_lack and not self.covers(roles, role)]

    def header_score(self, columns: ColumnMap, cells: Sequence[str]) -> tuple[int, int]:
        """Rate how much a row looks like the header: first by the required roles that it names, then by all."""
        matched = self.match(columns, cells)
        required = sum(self.covers(matched, role) for role in self.required)
        # The second count is capped so that complete headers tie, and the first of them wins.
        return required, min(len(matched), len(self.required))
