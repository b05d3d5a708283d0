"""Text whose tokens are shaded by a value. It is set in a monospaced font, and lengths are in its characters."""

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from interp.plots import theme
from interp.plots.lettering import PAGE_WIDTH, shortened, width_of

# A character's width in font sizes, rounded up.
CHARACTER = 0.61
# Characters in a line of a figure that is `PAGE_WIDTH` wide.
PAGE_LINE = 88
LINE_PIXELS = 24
# A token's box is so much wider than its letters, and stands so far from the one before, with a space or without.
PADDING, SPACE, HAIRLINE = 0.4, 0.45, 0.12
# A longer token is cut into several boxes, so that each fits a column of a paper.
LONGEST_BOX = 20
# Light enough throughout for black letters.
POSITIVE, NEGATIVE, UNMEASURED = theme.COLOURS[5], theme.COLOURS[4], "#DDDDDD"


class Shaded(NamedTuple):
    """A passage with a short `label`, or "" for none. Its `tokens` come with their leading spaces.

    A value that is NaN was not measured, and `lead` is the index of a token to outline.
    """

    label: str
    tokens: Sequence[str]
    values: Sequence[float] | np.ndarray
    lead: int | None = None


class _Box(NamedTuple):
    passage: int
    text: str
    follows_space: bool
    value: float
    is_lead: bool
    hover: str


def add_shaded_tokens(figure: go.Figure, passages: Sequence[Shaded], title: str) -> go.Figure:
    """Fill a figure with passages, each token on the colour of its value. `title` names the values."""
    boxes = [box for index, passage in enumerate(passages) for box in _boxes(index, passage)]
    values = [box.value for box in boxes if np.isfinite(box.value)]
    low, high = min([0, *values]), max([0, *values])
    if low < 0:
        scale = {"colorscale": [NEGATIVE, "#FFFFFF", POSITIVE], "cmin": -max(high, -low), "cmax": max(high, -low)}
    else:
        scale = {"colorscale": ["#FFFFFF", POSITIVE], "cmin": 0, "cmax": high or 1}
    bars = go.Bar(orientation="h", width=0.85, hoverinfo="text", hovertext=[box.hover for box in boxes])
    bars.update(text=[theme.literal(box.text) for box in boxes], x=[_length(box.text) + PADDING for box in boxes])
    bars.update(textposition="inside", insidetextanchor="middle", textangle=0, constraintext="none")
    bars.textfont = {"family": "monospace", "color": "black"}
    bars.marker = {"color": [box.value if np.isfinite(box.value) else UNMEASURED for box in boxes]}
    bars.marker.update(coloraxis="coloraxis", line={"color": "black", "width": [1.2 * box.is_lead for box in boxes]})
    labels = go.Scatter(mode="text", textposition="middle right", textfont_color=theme.MUTED, hoverinfo="skip")
    figure.add_traces([bars, labels.update(cliponaxis=False)])
    bar = {"title": {"text": theme.literal(title), "side": "right"}, "outlinewidth": 0, "thickness": 12}
    bar |= {"lenmode": "pixels", "len": 150, "y": 1, "yanchor": "top", "ypad": 0}
    flow = {
        "labels": [passage.label for passage in passages],
        "boxes": [[box.passage, box.follows_space] for box in boxes],
    }
    meta = {**figure.layout.meta, "keeps_height": True, "shaded": flow}
    figure.update_layout(barmode="overlay", coloraxis={**scale, "colorbar": bar}, showlegend=False, meta=meta)
    # The colour bar is as high as several lines.
    break_lines(figure, PAGE_LINE, least_lines=6)
    return figure.update_layout(width=PAGE_WIDTH)


def _boxes(index: int, passage: Shaded) -> list[_Box]:
    boxes = []
    for position, (token, value) in enumerate(zip(passage.tokens, map(float, passage.values), strict=True)):
        hover = f"{theme.literal(token[:60])}: {f'{value:.3g}' if np.isfinite(value) else 'not measured'}"
        for nth, word in enumerate(filter(None, theme.visible(token).split(" "))):
            for cut, part in enumerate(textwrap.wrap(word, LONGEST_BOX, break_on_hyphens=False)):
                follows_space = not cut and (nth > 0 or token.startswith(" "))
                boxes.append(_Box(index, part, follows_space, value, position == passage.lead, hover))
    return boxes


def _length(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def break_lines(figure: go.Figure, room: float, least_lines: int = 1) -> None:
    """Set the figure's passages in lines of `room` characters, and make it as high as they are.

    Labels stand to the left of their passages, or above them where that would leave too little room.
    """
    flow, (bars, labels) = figure.layout.meta["shaded"], figure.data[:2]
    names = [shortened(label, room, 1 / CHARACTER) for label in flow["labels"]]
    indent = max((width_of(name, 1 / CHARACTER) + 1.5 for name in names if name), default=0)
    are_above = indent > room / 3
    indent = 0 if are_above else indent
    by_passage: list[list[tuple[float, bool]]] = [[] for _ in names]
    for (passage, follows_space), length in zip(flow["boxes"], bars.x, strict=True):
        by_passage[passage].append((length, follows_space))
    starts, lines, label_lines, line = [], [], [], 0.0
    for name, boxes in zip(names, by_passage, strict=True):
        label_lines.append(line)
        if are_above and name:
            line += 0.9
        x = indent
        for length, follows_space in boxes:
            if x > indent and follows_space:
                x += SPACE
            if x > indent and x + length > room:
                line, x = line + 1, indent
            starts.append(x)
            lines.append(line)
            x += length + HAIRLINE
        line += 1.25 if boxes else 1
    bars.update(base=starts, y=lines)
    labels.update(x=[0] * len(names), y=label_lines, text=list(map(theme.literal, names)))
    count = max(line - 0.25, least_lines)
    figure.update_xaxes(visible=False, range=[-0.2, room]).update_yaxes(visible=False, range=[count - 0.5, -0.5])
    figure.layout.height = round(130 + LINE_PIXELS * count)
