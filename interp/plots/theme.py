"""One look for every figure: colour-blind-safe, centred on zero, and with users' text kept literal.

A figure starts with `panels`, and the `add_` functions draw into the panel at `row` and `col`. Their `index` chooses a
series' colour and symbol, and `lead` is the summary's leading row, which they mark.
"""

import html
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY, MUTED, INK = "#999999", "#666666", "#222222"
DIVERGING = "RdBu"
SEQUENTIAL = "Blues"
MOST_LARGE_LABELS, MOST_LABELS = 45, 110
MOST_ACROSS = 4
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
_LAYOUT = {
    "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
    "colorway": COLOURS,
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "title": {"x": 0.02, "font": {"size": 16}},
    "margin": {"l": 60, "r": 30, "t": 80, "b": 50},
    "xaxis": _AXIS | {"autotickangles": [0, -45, -90]},
    "yaxis": _AXIS,
    "hovermode": "closest",
}


@cache
def template() -> "go.layout.Template":
    """It is built at first use, since that loads much of plotly."""
    return go.layout.Template(layout=_LAYOUT)


def literal(text: object) -> str:
    """Escape a text so that plotly shows it as it is, and not as markup or mathematics."""
    shown = html.escape(str(text).translate(_BLANKS), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")
    # Isolated, right-to-left text cannot reorder the label around it.
    return f"\u2068{shown}\u2069" if re.search("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]", shown) else shown


def visible(token: str) -> str:
    """Give a token without its spaces, unless it is nothing else."""
    return (token.strip(" ") or "␣").translate(_BLANKS)


def token_labels(tokens: Iterable[str], positions: Iterable[int]) -> list[str]:
    """Label tokens as in "the (3)". The position keeps repeated tokens apart."""
    return [f"{literal(visible(token))} ({position})" for token, position in zip(tokens, positions, strict=True)]


def colour(index: int, opacity: float = 1.0) -> str:
    return f"rgba{(*hex_to_rgb(COLOURS[index % len(COLOURS)]), float(opacity))}"


def panels(
    title: str, names: Sequence[str], *, across: bool | int = False, height: int = 420, **options: Any
) -> go.Figure:
    """Start a figure with a panel for each name. `height` is that of one row of panels.

    The panels lie one under the other, or so many side by side as `across` says. True stands for as many as fit.
    """
    cols = min(len(names), MOST_ACROSS if across is True else max(across, 1))
    rows = math.ceil(len(names) / cols)
    specs: Any = [[{} if row * cols + col < len(names) else None for col in range(cols)] for row in range(rows)]
    spacing = min(150, 0.4 * height) / (height * rows) if rows > 1 else None
    titles = [literal(name) for name in names]
    figure = make_subplots(rows, cols, specs=specs, subplot_titles=titles, vertical_spacing=spacing, **options)
    titled = [index for index, name in enumerate(names) if name]
    for annotation, index in zip(figure.layout.annotations, titled, strict=True):
        annotation.update(font_size=14, name=f"panel {index}")
    return figure.update_layout(
        template=template(), title=literal(title), height=height * rows + 40, meta={"across": cols}
    )


def place_of(figure: go.Figure, index: int) -> dict[str, int]:
    """Give the `row` and `col` of a panel, whose `index` is counted from 0 in reading order."""
    row, col = divmod(index, figure.layout.meta["across"])
    return {"row": row + 1, "col": col + 1}


def add_heatmap(figure: go.Figure, grid: pd.DataFrame, x: str, y: str, value: str, row: int = 1, col: int = 1) -> None:
    """Draw a grid whose labels are `literal` already. All of a figure's heatmaps share one colour scale."""
    hover = f"{x} %{{x}}<br>{y} %{{y}}<br>{value} %{{z:.4g}}<extra></extra>"
    trace = go.Heatmap(z=grid.to_numpy(float), x=list(grid.columns), y=list(grid.index), coloraxis="coloraxis")
    # Hairlines lead the eye from a cell to its labels, while cells are large enough to spare them.
    gap = 1 if max(grid.shape) <= MOST_LARGE_LABELS else 0
    figure.add_trace(trace.update(hovertemplate=hover, hoverongaps=False, xgap=gap, ygap=gap), row, col)
    for update, labels, title in ((figure.update_xaxes, grid.columns, x), (figure.update_yaxes, grid.index, y)):
        are_numbers = pd.api.types.is_numeric_dtype(labels)
        ticks = {"dtick": math.ceil(len(labels) / (16 if are_numbers else MOST_LABELS))}
        ticks["tickfont_size"] = 12 if are_numbers or len(labels) <= MOST_LARGE_LABELS else 10
        # As categories, layers that are far apart get equal cells, and none seems to cover those left out.
        update(title=title, type="category", showgrid=False, zeroline=False, row=row, col=col, **ticks)
    if len(grid.columns) > MOST_LARGE_LABELS and not pd.api.types.is_numeric_dtype(grid.columns):
        figure.update_xaxes(tickangle=-90, row=row, col=col)
        figure.update_layout(width=max(900, 260 + 11 * min(len(grid.columns), MOST_LABELS)))
    bar = {"title": {"text": value, "side": "right", "font": {"size": 13}}, "outlinewidth": 0, "ypad": 0}
    bar |= {"thickness": 12, "lenmode": "pixels", "len": 220, "y": 1, "yanchor": "top"}
    figure.update_layout(coloraxis={"colorscale": DIVERGING, "cmid": 0, "colorbar": bar})


def write_values(figure: go.Figure, as_text: Callable[[float], str]) -> go.Figure:
    for trace in figure.select_traces({"type": "heatmap"}):
        words = [["" if np.isnan(value) else as_text(value) for value in line] for line in np.array(trace.z, float)]
        trace.update(text=words, texttemplate="%{text}")
    return figure


def mark_cell(figure: go.Figure, x: int, y: int, row: int = 1, col: int = 1) -> None:
    """Outline the cell of a heatmap that the finding is about, by its column's and its row's place."""
    box = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
    figure.add_shape(type="rect", name="lead", line={"color": COLOURS[4], "width": 2}, row=row, col=col, **box)


def veil_column(figure: go.Figure, x: int, row: int = 1) -> None:
    """Pale a column that few items stand behind."""
    look = {"fillcolor": "rgba(255, 255, 255, 0.75)", "line": {"color": GREY, "width": 1, "dash": "dot"}}
    figure.add_vrect(x - 0.5, x + 0.5, name="few items", row=row, col=1, **look)


def bracket_columns(figure: go.Figure, first: int, after: int, row: int = 1) -> None:
    """Draw dotted lines on both sides of the edit."""
    for x in {first, after}:
        figure.add_vline(x - 0.5, name="edit", line={"color": "#555555", "width": 1, "dash": "dot"}, row=row, col=1)


def _marker(frame: pd.DataFrame, lead: pd.Series | None, size: int) -> dict[str, Any]:
    """The point of the summary's row `lead` is larger, and ringed."""
    if lead is None or lead.name not in frame.index:
        return {"size": size}
    is_leading = frame.index == lead.name
    ring = {"color": "black", "width": np.where(is_leading, 1.5, 0).tolist()}
    return {"size": np.where(is_leading, size + 4, size).tolist(), "opacity": 1, "line": ring}


def add_line(
    figure: go.Figure,
    frame: pd.DataFrame,
    x: str,
    y: str,
    name: str,
    index: int,
    row: int = 1,
    col: int = 1,
    lead: pd.Series | None = None,
) -> None:
    """Draw a line, with a band from `y`_low to `y`_high."""
    banded = frame.dropna(subset=[f"{y}_low"])
    outline = {"x": [*banded[x], *banded[x][::-1]], "y": [*banded[f"{y}_high"], *banded[f"{y}_low"][::-1]]}
    band = go.Scatter(**outline, fill="toself", fillcolor=colour(index, 0.15), mode="none", hoverinfo="skip")
    figure.add_trace(band.update(showlegend=False, legendgroup=literal(name)), row, col)
    line = go.Scatter(x=list(frame[x]), y=list(frame[y]), mode="lines+markers", line_color=colour(index))
    line.update(marker=_marker(frame, lead, 6), marker_symbol=index % 5)
    figure.add_trace(_named(figure, line, name), row, col)
    if pd.api.types.is_integer_dtype(frame[x]) and frame[x].max() - frame[x].min() < 8:
        figure.update_xaxes(dtick=1, row=row, col=col)


def add_by_readout(figure: go.Figure, frame: pd.DataFrame, y: str, name: str, index: int, lead: pd.Series) -> None:
    """Draw a line from the embedding through the layers to the final norm."""
    rows = frame[frame["readout"].isin(["embed", "resid_post", "final"])]
    last = len(rows) - 2
    add_line(figure, rows.assign(depth=range(-1, last + 1)), "depth", y, name, index, lead=lead)
    if lead.name in frame.index and lead.name not in rows.index:
        # A read-out of several layers has no place among them.
        figure.add_hline(lead[y], name="lead", line={"color": "black", "width": 1, "dash": "dash"})
        figure.add_scatter(
            x=[last], y=[lead[y]], mode="lines", line={"color": "black", "dash": "dash"}, name=lead["readout"]
        )
    layers = list(range(1, last - 1, math.ceil(last / 12)))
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
    lead: pd.Series | None = None,
) -> None:
    """Draw means with whiskers from `y`_low to `y`_high, side by side with the panel's other series."""
    whiskers = {"array": list(frame[f"{y}_high"] - frame[y]), "arrayminus": list(frame[y] - frame[f"{y}_low"])}
    points = go.Scatter(
        x=[literal(label) for label in labels], y=list(frame[y]), mode="markers", offsetgroup=str(index)
    )
    points.update(error_y=whiskers | {"thickness": 1.5, "width": 3}, marker=_marker(frame, lead, 8))
    points.update(marker_color=colour(index), error_y_color=colour(index), cliponaxis=False)
    figure.add_trace(_named(figure, points, name).update(marker_symbol=index % 5), row, col)
    figure.update_xaxes(type="category", row=row, col=col).update_yaxes(rangemode="tozero", row=row, col=col)
    figure.update_layout(scattermode="group", scattergap=0.6)


def add_box(
    figure: go.Figure, values: pd.Series, items: pd.Series, name: str, index: int, row: int = 1, col: int = 1
) -> None:
    """Draw a distribution, with a point per item while there are few."""
    box = go.Box(y=np.asarray(values, float), text=[literal(item) for item in items], name=literal(name), boxmean=True)
    box.update(boxpoints="all" if len(values) <= 400 else "outliers", jitter=0.5, pointpos=0, showlegend=False)
    box.update(marker={"color": colour(index, 0.5), "size": 4}, line={"color": colour(index), "width": 1.5})
    figure.add_trace(box.update(fillcolor=colour(index, 0.1)), row, col).update_xaxes(type="category", row=row, col=col)


def add_mean(figure: go.Figure, lead: pd.Series, value: str, box: str, row: int = 1, col: int = 1) -> None:
    """Draw the mean that the finding is about, with its interval, on the box of that name."""
    above, below = (abs(lead[f"{value}_{end}"] - lead[value]) for end in ("high", "low"))
    whiskers = {"array": [above], "arrayminus": [below], "color": "black", "thickness": 1.5, "width": 5}
    mean = go.Scatter(
        x=[literal(box)], y=[lead[value]], error_y=whiskers, mode="markers", name="mean", showlegend=False
    )
    figure.add_trace(mean.update(marker={"color": "black", "symbol": "diamond", "size": 8}), row, col)


def _named(figure: go.Figure, trace: go.Scatter, name: str) -> go.Scatter:
    """Give a name one legend entry, however many panels show it."""
    is_new = all(other.name != literal(name) for other in figure.data)
    return trace.update(name=literal(name), legendgroup=literal(name), showlegend=is_new and bool(name))


def from_zero_to_one(figure: go.Figure) -> go.Figure:
    """Colour the heatmaps as probabilities."""
    return figure.update_layout(coloraxis={"colorscale": SEQUENTIAL, "cmid": None, "cmin": 0, "cmax": 1})


def as_page(figure: go.Figure) -> bytes:
    """Give an HTML page that shows the figure offline."""
    return figure.to_html(include_plotlyjs=True, config=CONFIG).encode()
