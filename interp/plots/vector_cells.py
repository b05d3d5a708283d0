"""Heatmaps as drawn shapes, since plotly would put them into an SVG or a PDF as a coarse picture."""

import numpy as np
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

SHADES = 255
# Beyond this, cells are smaller than a printer's dots, and a picture is as good.
MOST_CELLS = 100_000


def with_vector_cells(original: go.Figure) -> go.Figure:
    figure = go.Figure(original)
    maps = [own for own in figure.data if own.type == "heatmap" and _axis(figure, own, "x").type == "category"]
    if not maps or sum(np.size(own.z) for own in maps) > MOST_CELLS:
        return figure
    figure.data = [own for own in figure.data if not any(own is other for other in maps)]
    shared, shapes = figure.layout.coloraxis, []
    for trace in maps:
        values = np.array(trace.z, float)
        low, high = _range(shared, maps) if trace.coloraxis else (np.nanmin(values), np.nanmax(values))
        shares = ((values - low) / (high - low or 1)).clip(0, 1)
        colours = sample_colorscale(list(map(list, (shared if trace.coloraxis else trace).colorscale)), SHADES)
        axes = {"xref": trace.xaxis or "x", "yref": trace.yaxis or "y"}
        shades = np.rint(np.nan_to_num(shares, nan=-1) * (SHADES - 1))
        for shade in np.unique(shades[shades >= 0]):
            path = "".join(
                f"M{x - 0.5},{y - 0.5}H{x + 0.5}V{y + 0.5}H{x - 0.5}Z" for y, x in np.argwhere(shades == shade)
            )
            line = {"color": "white" if trace.xgap else colours[int(shade)], "width": 0.3}
            shapes.append(
                {
                    "type": "path",
                    "path": path,
                    "fillcolor": colours[int(shade)],
                    "line": line,
                    "layer": "below",
                    "opacity": 1,
                    **axes,
                }
            )
        _add_stand_in(figure, trace, [colours[int(max(own, 0))] for own in shades.ravel()], low, high)
    return figure.update_layout(shapes=[*shapes, *figure.layout.shapes], overwrite=True)


def _axis(figure: go.Figure, trace: go.Heatmap, letter: str) -> go.layout.XAxis:
    return figure.layout[f"{letter}axis{(trace[f'{letter}axis'] or letter)[1:]}"]


def _range(axis: go.layout.Coloraxis, maps: list[go.Heatmap]) -> tuple[float, float]:
    if axis.cmin is not None and axis.cmax is not None:
        return axis.cmin, axis.cmax
    values = np.concatenate([np.array(own.z, float).ravel() for own in maps if own.coloraxis])
    if axis.cmid is None:
        return np.nanmin(values), np.nanmax(values)
    reach = np.nanmax(np.abs(values - axis.cmid)) or 1
    return axis.cmid - reach, axis.cmid + reach


def _add_stand_in(figure: go.Figure, trace: go.Heatmap, fills: list[str], low: float, high: float) -> None:
    """What keeps the axes, the colour bar and the words in the cells."""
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
        dark = [sum(map(float, fill[4:-1].split(","))) < 400 for fill in fills]
        font = {"size": trace.textfont.size, "color": ["white" if own else "#222222" for own in dark]}
        x, y = (list(own) for own in zip(*((x, y) for y in trace.y for x in trace.x), strict=True))
        figure.add_scatter(
            x=x, y=y, text=[word for line in trace.text for word in line], mode="text", textfont=font, **axes
        )
