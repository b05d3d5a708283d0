"""A figure as the content of a file: a page, a picture or a drawing."""

from importlib.util import find_spec

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Int
from plotly.colors import sample_colorscale

from interp.errors import InputError
from interp.plots import theme
from interp.plots.layout import is_ours

FORMATS = (".png", ".svg", ".pdf", ".html")
WIDTH, HEIGHT = 900, 500
# At the default width, 300 dots an inch or more on any page.
PNG_SCALE = 3
SHADES = 255
# Beyond this, cells are smaller than a printer's dots, and a picture is as good as shapes.
MOST_CELLS = 100_000


def file_content(figure: go.Figure, suffix: str) -> bytes:
    if suffix == ".html":
        return figure.to_html(include_plotlyjs=True, config=theme.CONFIG).encode()
    if find_spec("kaleido") is None:
        raise InputError(f'Saving {suffix} needs kaleido: pip install "interp[export]". Or save as .html.')
    import kaleido
    from kaleido.errors import ChromeNotFoundError

    if is_ours(figure):
        figure = with_vector_cells(figure)
    options = {"format": suffix[1:], "scale": PNG_SCALE if suffix == ".png" else 1}
    options |= {"width": figure.layout.width or WIDTH, "height": figure.layout.height or HEIGHT}
    try:
        # By default kaleido fetches MathJax, which would also read dollar signs as mathematics.
        return kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False})
    except ChromeNotFoundError:
        raise InputError(
            f"Saving {suffix} needs Chrome or Chromium. Install one, or point BROWSER_PATH to it."
        ) from None


def with_vector_cells(original: go.Figure) -> go.Figure:
    """Redraw the heatmaps as shapes, since plotly would put them into an SVG or a PDF as a coarse picture."""
    figure = go.Figure(original)
    heatmaps = [
        trace for trace in figure.select_traces({"type": "heatmap"}) if _axis(figure, trace, "x").type == "category"
    ]
    if not heatmaps or sum(np.size(trace.z) for trace in heatmaps) > MOST_CELLS:
        return figure
    figure.data = [trace for trace in figure.data if not any(trace is heatmap for heatmap in heatmaps)]
    shared_scale, shapes = figure.layout.coloraxis, []
    for trace in heatmaps:
        values = np.array(trace.z, float)
        low, high = _range(shared_scale, heatmaps) if trace.coloraxis else (np.nanmin(values), np.nanmax(values))
        scale = (shared_scale if trace.coloraxis else trace).colorscale
        colours = sample_colorscale(list(map(list, scale)), SHADES)
        shares = ((values - low) / (high - low or 1)).clip(0, 1)
        # An empty cell gets a negative shade.
        shades = np.rint(np.nan_to_num(shares, nan=-1) * (SHADES - 1)).astype(int)
        shapes += [
            _shape(trace, np.argwhere(shades == shade), colours[shade]) for shade in np.unique(shades[shades >= 0])
        ]
        _add_stand_in(figure, trace, [colours[max(shade, 0)] for shade in shades.ravel()], low, high)
    return figure.update_layout(shapes=[*shapes, *figure.layout.shapes], overwrite=True)


def _shape(trace: go.Heatmap, cells: Int[np.ndarray, "cell 2"], colour: str) -> dict[str, object]:
    """Make one shape of all the cells that have this colour."""
    path = "".join(f"M{x - 0.5},{y - 0.5}H{x + 0.5}V{y + 0.5}H{x - 0.5}Z" for y, x in cells)
    look = {"fillcolor": colour, "line": {"color": "white" if trace.xgap else colour, "width": 0.3}, "opacity": 1}
    return {
        "type": "path",
        "path": path,
        "layer": "below",
        "xref": trace.xaxis or "x",
        "yref": trace.yaxis or "y",
    } | look


def _axis(figure: go.Figure, trace: go.Heatmap, letter: str) -> go.layout.XAxis:
    """Find a trace's "x" or "y" axis. plotly calls the same axis "x2" in a trace, and "xaxis2" in the layout."""
    name = trace[f"{letter}axis"] or letter
    return figure.layout[f"{letter}axis{name[1:]}"]


def _range(scale: go.layout.Coloraxis, heatmaps: list[go.Heatmap]) -> tuple[float, float]:
    """Give the values at the two ends of the shared colour scale, as plotly would choose them."""
    if scale.cmin is not None and scale.cmax is not None:
        return scale.cmin, scale.cmax
    values = np.concatenate([np.array(trace.z, float).ravel() for trace in heatmaps if trace.coloraxis])
    if scale.cmid is None:
        return np.nanmin(values), np.nanmax(values)
    reach = np.nanmax(np.abs(values - scale.cmid)) or 1
    return scale.cmid - reach, scale.cmid + reach


def _add_stand_in(figure: go.Figure, trace: go.Heatmap, fills: list[str], low: float, high: float) -> None:
    """Keep the axes, the colour bar and the cells' words of a heatmap that was taken out."""
    axes = {"xaxis": trace.xaxis, "yaxis": trace.yaxis, "showlegend": False}
    for letter in "xy":
        axis, ends = _axis(figure, trace, letter), [-0.5, len(trace[letter]) - 0.5]
        ends = axis.range or (ends[::-1] if axis.autorange == "reversed" else ends)
        axis.update(categoryorder="array", categoryarray=list(trace[letter]), range=ends, autorange=False)
    unseen = {"color": [low, high], "coloraxis": trace.coloraxis, "opacity": 0}
    figure.add_scatter(x=[trace.x[0]] * 2, y=[trace.y[0]] * 2, mode="markers", marker=unseen, **axes)
    if trace.coloraxis:
        figure.update_coloraxes(cmin=low, cmax=high)
    if trace.texttemplate and trace.text is not None:
        # A fill is written as "rgb(8, 48, 107)".
        is_dark = [sum(map(float, fill[4:-1].split(","))) < 400 for fill in fills]
        font = {"size": trace.textfont.size, "color": ["white" if dark else theme.INK for dark in is_dark]}
        x, y = list(trace.x) * len(trace.y), [label for label in trace.y for _ in trace.x]
        words = [word for line in trace.text for word in line]
        figure.add_scatter(x=x, y=y, text=words, mode="text", textfont=font, **axes)
