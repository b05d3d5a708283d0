"""A text in lines, with each piece on a colour that shows its surprisal."""

import textwrap
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
import plotly.graph_objects as go

from interp.plots import theme

# Characters in a line: what fits a column of a paper, and a page.
NARROW, WIDE = 38, 90
LINE_PIXELS = 24
# Light enough throughout for black letters.
SHADES = [[0, "#FFFFFF"], [1, theme.COLOURS[4]]]


def shaded(
    figure: go.Figure, pieces: Sequence[str], values: np.ndarray, width: int, as_text: Callable[[float], str]
) -> go.Figure:
    """Draw each word as a bar, in lines of `width` characters. `as_text` writes a value for the pointer to show."""
    boxes, line, x = [], 0, 0
    for piece, value in zip(pieces, values, strict=True):
        words = [part for word in piece.split() for part in textwrap.wrap(word, width // 2)]
        for word in words:
            size = 1 + sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in word)
            if x and x + size > width:
                line, x = line + 1, 0
            boxes.append((line, x, size, theme.literal(word), value, f"{theme.literal(piece[:60])}: {as_text(value)}"))
            x += size
    lines, starts, sizes, labels, surprisals, hovers = zip(*boxes, strict=True)
    bar = {"title": {"text": "surprisal (bits)", "side": "right"}, "outlinewidth": 0, "thickness": 12}
    colours = [value if np.isfinite(value) else "#DDDDDD" for value in surprisals]
    trace = go.Bar(y=lines, base=starts, x=sizes, text=labels, hovertext=hovers, hoverinfo="text", orientation="h")
    trace.update(marker={"color": colours, "coloraxis": "coloraxis", "line": {"color": "white", "width": 1}}, width=0.9)
    trace.update(textposition="inside", insidetextanchor="middle", textangle=0, constraintext="none")
    figure.add_trace(trace.update(textfont={"family": "monospace", "color": "black"}))
    figure.update_xaxes(visible=False, range=[0, max(width, *sizes)])
    figure.update_yaxes(visible=False, range=[max(line, 4) + 0.5, -0.5])
    return figure.update_layout(
        barmode="overlay",
        coloraxis={"colorscale": SHADES, "cmin": 0, "cmax": np.nanmax([*surprisals, 1]), "colorbar": bar},
        height=140 + LINE_PIXELS * (max(line, 4) + 1),
        meta={**figure.layout.meta, "keeps_height": True},
    )
