"""One look for every figure: colour-blind-safe, centred on zero, and with users' text kept literal."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY = "#999999"
DIVERGING = "RdBu"
SEQUENTIAL = "Blues"
MOST_LARGE_LABELS, MOST_LABELS = 45, 110
# By default plotly offers a button that uploads the figure, with the texts in it.
CONFIG: Any = {"displaylogo": False, "showSendToCloud": False, "responsive": True}
_AXIS = {
    "automargin": True,
    "gridcolor": "#EEEEEE",
    "zerolinecolor": "#888888",
    "ticks": "",
    "ticklabelstandoff": 4,
    "tickfont": {"size": 12},
    "title": {"standoff": 8, "font": {"size": 13}},
}
# Other control characters get their Unicode pictures: an SVG file may not hold them.
_BLANKS = {code: chr(0x2400 + code) for code in range(32)} | {ord("\n"): "↵", ord("\t"): "⇥"}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": "#222222"},
        "colorway": COLOURS,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "title": {"x": 0.02, "font": {"size": 16}},
        "margin": {"l": 60, "r": 30, "t": 80, "b": 50},
        "xaxis": _AXIS | {"autotickangles": [0, -45, -90]},
        "yaxis": _AXIS,
        "hovermode": "closest",
    }
)


def literal(text: object) -> str:
    """Text that plotly will show as it is, and not as markup or mathematics."""
    shown = html.escape(str(text).translate(_BLANKS), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")
    # Isolated, right-to-left text cannot reorder the label around it.
    return f"\u2068{shown}\u2069" if re.search("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]", shown) else shown


def visible(token: str) -> str:
    """A token without its spaces, unless it is nothing else."""
    return (token.strip(" ") or "␣").translate(_BLANKS)


def token_labels(tokens: Iterable[str], positions: Iterable[int]) -> list[str]:
    """The position keeps repeated tokens apart."""
    return [f"{literal(visible(token))} ({position})" for token, position in zip(tokens, positions, strict=True)]


def colour(index: int, opacity: float = 1.0) -> str:
    return f"rgba{(*hex_to_rgb(COLOURS[index % len(COLOURS)]), float(opacity))}"


def panels(title: str, names: Sequence[str], *, across: bool = False, height: int = 420, **options: Any) -> go.Figure:
    """A figure with a panel per name, one under the other or side by side. `height` is a row's."""
    rows, cols = (1, len(names)) if across else (len(names), 1)
    spacing = 150 / (height * rows) if rows > 1 else None
    figure = make_subplots(rows, cols, subplot_titles=[literal(n) for n in names], vertical_spacing=spacing, **options)
    figure.update_annotations(font_size=14)
    return figure.update_layout(template=TEMPLATE, title=literal(title), height=height * rows + 40)


def add_heatmap(figure: go.Figure, grid: pd.DataFrame, x: str, y: str, value: str, row: int = 1, col: int = 1) -> None:
    """The grid's labels must be literal already. All of a figure's heatmaps share one colour scale."""
    hover = f"{x} %{{x}}<br>{y} %{{y}}<br>{value} %{{z:.4g}}<extra></extra>"
    trace = go.Heatmap(z=grid.to_numpy(float), x=list(grid.columns), y=list(grid.index), coloraxis="coloraxis")
    # Hairlines lead the eye from a cell to its labels, while cells are large enough to spare them.
    gap = int(max(grid.shape) <= MOST_LARGE_LABELS)
    figure.add_trace(trace.update(hovertemplate=hover, hoverongaps=False, xgap=gap, ygap=gap), row, col)
    for update, labels, title in ((figure.update_xaxes, grid.columns, x), (figure.update_yaxes, grid.index, y)):
        numbers = pd.api.types.is_numeric_dtype(labels)
        ticks = {"dtick": -(-len(labels) // (16 if numbers else MOST_LABELS))}
        ticks["tickfont_size"] = 12 if numbers or len(labels) <= MOST_LARGE_LABELS else 10
        # As categories, layers that are far apart get equal cells, and none seems to cover those left out.
        update(title=title, type="category", showgrid=False, zeroline=False, row=row, col=col, **ticks)
    if len(grid.columns) > MOST_LARGE_LABELS and not pd.api.types.is_numeric_dtype(grid.columns):
        figure.update_xaxes(tickangle=-90, row=row, col=col)
        figure.update_layout(width=max(900, 260 + 11 * min(len(grid.columns), MOST_LABELS)))
    bar = {"title": {"text": value, "side": "right", "font": {"size": 13}}, "outlinewidth": 0, "ypad": 0}
    bar |= {"thickness": 12, "lenmode": "pixels", "len": 220, "y": 1, "yanchor": "top"}
    figure.update_layout(coloraxis={"colorscale": DIVERGING, "cmid": 0, "colorbar": bar})


def add_line(
    figure: go.Figure, frame: pd.DataFrame, x: str, y: str, name: str, index: int, row: int = 1, col: int = 1
) -> None:
    """A line with the band from `y`_low to `y`_high."""
    banded = frame.dropna(subset=[f"{y}_low"])
    outline = {"x": [*banded[x], *banded[x][::-1]], "y": [*banded[f"{y}_high"], *banded[f"{y}_low"][::-1]]}
    band = go.Scatter(**outline, fill="toself", fillcolor=colour(index, 0.15), mode="none", hoverinfo="skip")
    figure.add_trace(band.update(showlegend=False, legendgroup=literal(name)), row, col)
    line = go.Scatter(x=list(frame[x]), y=list(frame[y]), mode="lines+markers", line_color=colour(index))
    figure.add_trace(_named(figure, line, name).update(marker={"size": 6, "symbol": index % 5}), row, col)


def add_by_readout(figure: go.Figure, frame: pd.DataFrame, y: str, name: str, index: int) -> None:
    """A line from the embedding through the layers to the final norm."""
    rows = frame[frame["readout"].isin(["embed", "resid_post", "final"])]
    last = len(rows) - 2
    add_line(figure, rows.assign(depth=range(-1, last + 1)), "depth", y, name, index)
    layers = list(range(1, last - 1, -(-last // 12)))
    figure.update_xaxes(
        title="layer", tickvals=[-1, *layers, last], ticktext=["embed", *layers, "final"], zeroline=False
    )


def add_points(
    figure: go.Figure,
    frame: pd.DataFrame,
    labels: Iterable[object],
    y: str,
    name: str,
    index: int,
    row: int = 1,
    col: int = 1,
) -> None:
    """Means with whiskers from `y`_low to `y`_high, side by side with the panel's other series."""
    whiskers = {"array": list(frame[f"{y}_high"] - frame[y]), "arrayminus": list(frame[y] - frame[f"{y}_low"])}
    points = go.Scatter(
        x=[literal(label) for label in labels], y=list(frame[y]), mode="markers", offsetgroup=str(index)
    )
    points.update(error_y=whiskers | {"thickness": 1.5, "width": 3}, marker={"color": colour(index), "size": 8})
    figure.add_trace(_named(figure, points, name).update(marker_symbol=index % 5), row, col)
    figure.update_xaxes(type="category", row=row, col=col).update_yaxes(rangemode="tozero", row=row, col=col)
    figure.update_layout(scattermode="group", scattergap=0.6)


def add_box(
    figure: go.Figure, values: pd.Series, items: pd.Series, name: str, index: int, row: int = 1, col: int = 1
) -> None:
    """A distribution, with a point per item while there are few."""
    box = go.Box(y=np.asarray(values, float), text=[literal(item) for item in items], name=literal(name), boxmean=True)
    box.update(boxpoints="all" if len(values) <= 400 else "outliers", jitter=0.5, pointpos=0, showlegend=False)
    box.update(marker={"color": colour(index, 0.5), "size": 4}, line={"color": colour(index), "width": 1.5})
    figure.add_trace(box.update(fillcolor=colour(index, 0.1)), row, col).update_xaxes(type="category", row=row, col=col)


def _named(figure: go.Figure, trace: go.Scatter, name: str) -> go.Scatter:
    """One legend entry per name, however many panels show it."""
    new = all(other.name != literal(name) for other in figure.data)
    return trace.update(name=literal(name), legendgroup=literal(name), showlegend=new and bool(name))


def from_zero_to_one(figure: go.Figure) -> go.Figure:
    """Colour the heatmaps as probabilities."""
    return figure.update_layout(coloraxis={"colorscale": SEQUENTIAL, "cmid": None, "cmin": 0, "cmax": 1})
