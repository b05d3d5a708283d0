"""Tables and numbers as text for people: a terminal, Markdown or LaTeX."""

import re

import pandas as pd

from interp.arguments import checked
from interp.errors import InputError

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def number(value: float) -> str:
    return "–" if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0.0:.3g}"


def interval(row: pd.Series, name: str) -> str:
    """Such as "0.42 (95% interval 0.31 to 0.53)"."""
    if pd.isna(row.get(f"{name}_low")):
        return number(row[name])
    return f"{number(row[name])} (95% interval {number(row[f'{name}_low'])} to {number(row[f'{name}_high'])})"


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
            shown[name] = [cell.replace("\n", "↵") for cell in map(str, column.astype(object).fillna("–"))]
        elif f"{name}_low" in table:
            shown[name] = [
                number(mean) + ("" if pd.isna(low) else f" [{number(low)}, {number(high)}]")
                for mean, low, high in zip(column, table[f"{name}_low"], table[f"{name}_high"], strict=True)
            ]
        else:
            shown[name] = [number(value) for value in column]
    return pd.DataFrame(shown)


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
