"""A result for use elsewhere: a figure as a file, a table as Markdown or LaTeX, and the items as an input file."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, how_to_install, require_choice, require_count, warn
from interp.plots import theme
from interp.plots.layout import PAGE_HEIGHT, SIZES, fitted, is_ours, with_vector_cells
from interp.results.base import Result
from interp.results.description import TEXTS
from interp.results.text import compact, one_line
from interp.stimuli.atomic import write_file
from interp.stimuli.interactions import SUBTRACTED, as_rows
from interp.stimuli.notation import with_every_join

InputRow = dict[str, Any]
FORMATS = (".png", ".svg", ".pdf", ".html")
WIDTH, HEIGHT = 900, 500
# At the default width, 300 dots an inch or more on any page.
PNG_SCALE = 3
MOST_PIXELS = 20_000
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
# A star that starts a row would join the line break before it, and pdfLaTeX has no letter for our arrow.
_LATEX |= {"*": "{*}", "`": r"\textasciigrave{}", "↵": r"\ensuremath{\hookleftarrow}", "‖": r"\textbardbl{}"}
# The first of two characters that LaTeX would merge into a dash, a quotation mark or the like.
_LIGATURE = re.compile(r"([-',])(?=\1)")


@checked()
def save_figure(
    figure_or_result: go.Figure | Result,
    path: str | PathLike[str],
    *,
    width: int | None = None,
    height: int | None = None,
    size: str | None = None,
) -> Path:
    """Write a figure to a file.

    Args:
        figure_or_result, path: a Plotly figure or a result, and a file name that ends in .png, .svg, .pdf or .html.
        width, height: in CSS pixels. One of our figures is laid out anew for them, with text of 7 points or more.
        size: in place of a width, "column" (3.3 inches) or "page" (6.9 inches), for a paper in two columns.
    Returns: The path of the file.
    Example:
        >>> result = interp.surprisal(interp.load("openai-community/gpt2"), ["The old man the boats."])
        >>> interp.save_figure(result, "surprisal.html", size="column")
    """
    path = Path(path)
    suffix = path.suffix.lower()
    require_choice("figure format", suffix, FORMATS)
    if size is not None:
        require_choice("size", size, SIZES)
        if width is not None:
            raise InputError("size sets the width. Give one of them.")
        width = SIZES[size]
    dimensions = {name: pixels for name, pixels in (("width", width), ("height", height)) if pixels is not None}
    for name, pixels in dimensions.items():
        require_count(name, pixels, least=10, most=MOST_PIXELS)
    figure = figure_or_result.figure() if isinstance(figure_or_result, Result) else go.Figure(figure_or_result)
    # A page fits itself to its window, and a figure that the user hands in keeps the layout that they gave it.
    is_picture_of_result = isinstance(figure_or_result, Result) and suffix != ".html"
    if is_ours(figure) and (dimensions or is_picture_of_result):
        figure = fitted(figure, width or figure.layout.width or WIDTH, height)
        _warn_if_too_large(figure, dimensions, is_for_paper=size is not None)
    else:
        figure.update_layout(dimensions)
    return write_file(path, _file_content(figure, suffix))


def _warn_if_too_large(figure: go.Figure, dimensions: Mapping[str, int], is_for_paper: bool) -> None:
    width, height = figure.layout.width, figure.layout.height
    if any(figure.layout[name] > pixels for name, pixels in dimensions.items()):
        warn(
            f"With text of 7 points this graph needs {width} by {height} pixels, and was saved at that size. "
            "Give it more room, or draw fewer nodes."
        )
    elif is_for_paper and "height" not in dimensions and height > PAGE_HEIGHT:
        warn(
            f"With text of 7 points this figure is {height / 96:.1f} inches high, which is more than a page holds. "
            "Make it wider, or draw less in it."
        )


def _file_content(figure: go.Figure, suffix: str) -> bytes:
    if suffix == ".html":
        return theme.as_page(figure)
    if find_spec("kaleido") is None:
        raise InputError(f"Saving {suffix} needs kaleido. Save as .html, or install it. {how_to_install('export')}")
    import kaleido
    from kaleido.errors import ChromeNotFoundError

    if is_ours(figure):
        figure = with_vector_cells(figure)
    options = {"format": suffix[1:], "scale": PNG_SCALE if suffix == ".png" else 1}
    options |= {"width": figure.layout.width or WIDTH, "height": figure.layout.height or HEIGHT}
    # By default kaleido fetches MathJax, which would also read dollar signs as mathematics.
    page = kaleido.PageGenerator(mathjax=False)
    # Its margins would shrink a PDF's drawing, and the text with it.
    page.header += "<style>@page { margin: 0; } img { display: block; }</style>"
    try:
        return kaleido.calc_fig_sync(figure, opts=options, kopts={"page_generator": page})
    except ChromeNotFoundError:
        raise InputError(
            f"Saving {suffix} needs Chrome or Chromium. Install one, or point BROWSER_PATH to it."
        ) from None


def _with_labels(table: pd.DataFrame) -> pd.DataFrame:
    """An index that has a name, as after `groupby`, holds the rows' labels."""
    named = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(named) if named else table


def _rows(table: pd.DataFrame) -> list[list[str]]:
    shown = compact(table)
    return [list(shown.columns), *shown.to_numpy().tolist()]


def _in_latex(text: str) -> str:
    return _LIGATURE.sub(r"\1{}", text.translate(str.maketrans(_LATEX)))


@checked()
def to_markdown(table: pd.DataFrame) -> str:
    """Write a table in Markdown, with each interval beside its mean.

    Args:
        table: a DataFrame, such as a result's summary.
    Returns: The text of the table.
    Example:
        >>> print(interp.to_markdown(interp.score(interp.load("openai-community/gpt2"), ["Dan went home."]).summary()))
    """
    special = r"([\\`*<>|$&~]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))"
    header, *rows = ([re.sub(special, r"\\\1", cell) for cell in row] for row in _rows(_with_labels(table)))
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


@checked()
def to_latex(table: pd.DataFrame) -> str:
    """Write a table for a paper, with each interval beside its mean.

    Args:
        table: a DataFrame, such as a result's summary.
    Returns: The text of a `tabular` for LaTeX's booktabs package.
    Example:
        >>> print(interp.to_latex(interp.score(interp.load("openai-community/gpt2"), ["Dan went home."]).summary()))
    """
    table = _with_labels(table)
    header, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in _rows(table))
    numeric = {one_line(str(name)) for name, kind in table.dtypes.items() if pd.api.types.is_numeric_dtype(kind)}
    columns = "".join("r" if name in numeric else "l" for name in compact(table[:0]))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def items_as_input(result: Result) -> list[InputRow]:
    """Give the items as the rows of an input file, so that they can be pruned and run again.

    The values and the order are those of `result.items()`, but that table lacks the groups, spans and joins.
    """
    ranked = result.items()
    added = [column for column in ranked if column not in ("id", *TEXTS)]
    values = {row["id"]: {column: row[column] for column in added} for row in ranked.to_dict("records")}
    records = result.records()
    if any("pieces" in record for record in records):
        rows = _rows_of_pieces(records, values)
    else:
        ranks = {id: rank for rank, id in enumerate(values)}
        records = sorted(records, key=lambda record: ranks.get(record["id"], len(ranks)))
        rows = []
        for record in records:
            in_file = as_rows(record, result.provenance.interaction or [""] * 4) if SUBTRACTED in record else [record]
            rows += [_with_values(row, values.get(record["id"], {})) for row in in_file]
        rows = with_every_join(rows)
    columns = dict.fromkeys(column for row in rows for column in row)
    return [{column: row.get(column) for column in columns} for row in rows]


def _rows_of_pieces(records: Sequence[InputRow], values: Mapping[str, InputRow]) -> list[InputRow]:
    """Texts in regions have a row for each piece. They keep the input's order, which is also that of the conditions."""
    rows = {}
    for record in records:
        for _region, _region_number, row, join, cells in record["pieces"]:
            rows[row] = _with_values({**cells, "join": join}, values.get(record["id"], {}))
    return [rows[row] for row in sorted(rows)]


def _with_values(record: InputRow, values: InputRow) -> InputRow:
    """A column of the input that is named like a value is prefixed with `input_`, as in a result's table."""
    row = {}
    for column, cell in record.items():
        name = column
        if column in values and values[column] != cell:
            while name in values or name in record:
                name = f"input_{name}"
        row[name] = cell
    return row | values
