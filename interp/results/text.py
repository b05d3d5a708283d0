"""Tables and numbers as text for people: a terminal, Markdown or LaTeX."""

import re
from collections.abc import Sequence

import pandas as pd

from interp.analysis.picking import LEVEL, Pick
from interp.arguments import checked
from interp.errors import InputError

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def number(value: float) -> str:
    return "–" if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0.0:.3g}"


def interval(row: pd.Series, name: str, unit: str = "") -> str:
    """Such as "0.42 nats (95% interval 0.31 to 0.53)"."""
    value = f"{number(row[name])} {unit}".strip()
    if pd.isna(row.get(f"{name}_low")):
        return value
    return f"{value} (95% interval {number(row[f'{name}_low'])} to {number(row[f'{name}_high'])})"


def doubt(row: pd.Series, name: str, chance: float = 0) -> str:
    """A sentence to follow a value, where its interval does not tell it from nothing, or where it has none."""
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    if pd.isna(low):
        return " That is too few for an interval, so this may be chance."
    if not low <= chance <= high:
        return ""
    return f" The interval covers {number(chance) if chance else 'zero'}, so this may be chance."


def picked_doubt(row: pd.Series, name: str, pick: Pick, noun: str = "cell", chance: float = 0) -> str:
    """A sentence to follow a value that was picked from several: whether it stands, allowing for the picking."""
    if pick.among < 2 or pd.isna(row.get(f"{name}_low")):
        return doubt(row, name, chance)
    picked = f"picked from {counted(pick.among, noun)}"
    if not pick.p < LEVEL:
        return f" As it was {picked}, this may be chance{'' if pd.isna(pick.p) else f' ({p_value(pick.p)})'}."
    return doubt(row, name, chance) or f" It holds up after allowing for being {picked} ({p_value(pick.p)})."


def p_value(p: float) -> str:
    """Such as "p = 0.031". A p that was simulated is not known to more digits."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def percent(share: float) -> str:
    return "under 1%" if abs(share) < 0.005 else f"{share:.0%}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def quoted(token: str) -> str:
    """A token in a sentence: without its spaces, and in words where it would show nothing."""
    if token.strip():
        mark = "'" if '"' in token else '"'
        return mark + token.strip(" ").replace("\n", "↵") + mark
    return "a line break" if "\n" in token else "a space" if token else "an empty token"


def listing(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def compact(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text, each interval beside its mean."""
    table = table.set_axis(list(map(str, table.columns)), axis=1)
    if table.columns.has_duplicates:
        raise InputError(f'The table has two columns named "{table.columns[table.columns.duplicated()][0]}".')
    shown = {}
    for name, column in table.items():
        if name.endswith(("_low", "_high")) and name.rpartition("_")[0] in table:
            continue
        if not pd.api.types.is_float_dtype(column):
            shown[name] = [_as_text(cell).replace("\n", "↵") for cell in column.astype(object).fillna("–")]
        elif f"{name}_low" in table:
            shown[name] = [
                number(mean) + ("" if pd.isna(low) else f" [{number(low)}, {number(high)}]")
                for mean, low, high in zip(column, table[f"{name}_low"], table[f"{name}_high"], strict=True)
            ]
        else:
            shown[name] = [number(value) for value in column]
    return pd.DataFrame(shown)


def _as_text(cell: object) -> str:
    """A list, such as a dialogue's turns, has its members side by side."""
    if isinstance(cell, list) and any(isinstance(member, str | dict) for member in cell):
        return " ‖ ".join(str(own.get("content", own) if isinstance(own, dict) else own) for own in cell)
    return str(cell)


def _rows(table: pd.DataFrame) -> list[list[str]]:
    shown = compact(table)
    return [list(shown.columns), *shown.to_numpy().tolist()]


@checked()
def to_markdown(table: pd.DataFrame) -> str:
    """A summary as a Markdown table, each interval beside its mean."""
    special = r"([\\`*<>|$&~]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))"
    header, *rows = ([re.sub(special, r"\\\1", cell) for cell in row] for row in _rows(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


@checked()
def to_latex(table: pd.DataFrame) -> str:
    """A summary as a `tabular` for the booktabs package, each interval beside its mean."""
    header, *rows = (" & ".join(c.translate(str.maketrans(_LATEX)) for c in row) + r" \\" for row in _rows(table))
    numeric = {str(name) for name, kind in table.dtypes.items() if pd.api.types.is_numeric_dtype(kind)}
    columns = "".join("r" if name in numeric else "l" for name in compact(table[:0]))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])
