"""A figure as a file for a paper."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, require_choice, require_count
from interp.plots import theme
from interp.plots.layout import fitted, is_ours
from interp.plots.vector_cells import with_vector_cells
from interp.results.base import Result
from interp.stimuli.atomic import write_file

FORMATS = (".png", ".svg", ".pdf", ".html")
WIDTH, HEIGHT = 900, 500
SIZES = {"column": 317, "page": 662}
MOST_PIXELS = 20_000
# At the default width, 300 dots an inch or more on any page.
PNG_SCALE = 3


@checked()
def save_figure(
    figure_or_result: go.Figure | Result,
    path: str | PathLike[str],
    *,
    width: int | None = None,
    height: int | None = None,
    size: str | None = None,
) -> Path:
    """Write a figure, or a result's figure, as .png, .svg, .pdf or .html.

    Args:
        width: in CSS pixels, as `height` is. One of our figures is laid out anew for it, with text of 7 points or more.
        size: in place of a width, "column" (3.3 inches) or "page" (6.9 inches), for a paper in two columns.
    """
    path = Path(path)
    require_choice("figure format", suffix := path.suffix.lower(), FORMATS)
    if size is not None:
        require_choice("size", size, SIZES)
        if width is not None:
            raise InputError("size sets the width. Give one of them.")
        width = SIZES[size]
    given = {name: own for name, own in (("width", width), ("height", height)) if own is not None}
    for name, own in given.items():
        require_count(name, own, least=10, most=MOST_PIXELS)
    figure = figure_or_result.figure() if isinstance(figure_or_result, Result) else go.Figure(figure_or_result)
    if is_ours(figure) and (given or (isinstance(figure_or_result, Result) and suffix != ".html")):
        figure = fitted(figure, width or figure.layout.width or WIDTH, height)
    figure.update_layout(given)
    if suffix == ".html":
        content = figure.to_html(include_plotlyjs=True, config=theme.CONFIG).encode()
    else:
        content = _drawn(with_vector_cells(figure) if is_ours(figure) else figure, suffix[1:])
    return write_file(path, content)


def _drawn(figure: go.Figure, kind: str) -> bytes:
    if find_spec("kaleido") is None:
        raise InputError(f'Saving .{kind} needs kaleido: pip install "interp[export]". Or save as .html.')
    import kaleido
    from kaleido.errors import ChromeNotFoundError

    options = {"format": kind, "scale": PNG_SCALE if kind == "png" else 1}
    options |= {"width": figure.layout.width or WIDTH, "height": figure.layout.height or HEIGHT}
    try:
        # By default kaleido fetches MathJax, which would also read dollar signs as mathematics.
        return kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False})
    except ChromeNotFoundError:
        raise InputError(
            f"Saving .{kind} needs Chrome or Chromium. Install one, or point BROWSER_PATH to it."
        ) from None
