"""How much room text takes in a figure, breaking it into lines, and figures that are nothing but text.

`size` is the font's size, and it and all lengths are in pixels.
"""

import html
import re
import unicodedata
from collections.abc import Sequence

import plotly.graph_objects as go

from interp.plots import theme

# The distance between lines, and each kind of character's width in Helvetica, rounded up: all in font sizes.
LINE = 1.3
WIDTHS = {
    0.29: " !',./:;I[\\]fijlt|",
    0.36: '"()-`r{}',
    0.51: "*Jcksvxyz",
    0.58: "#$0123456789?L_abdeghnopqu",
    1.02: "%@MWm",
}
PAGE_WIDTH = 900
_WIDTH_OF = {character: width for width, characters in WIDTHS.items() for character in characters}


def plain(text: object) -> str:
    """Give what plotly shows for a text, without its markup."""
    return html.unescape(re.sub(r"<[^>]*>|[\u2068\u2069]", "", str(text).replace("<br>", " ")))


def width_of(text: str, size: float) -> float:
    return size * sum(_WIDTH_OF.get(character) or _guessed_width(character) for character in text)


def _guessed_width(character: str) -> float:
    if character.isascii():
        return 0.8
    if unicodedata.combining(character):
        return 0
    if unicodedata.east_asian_width(character) in "WF":
        return 1.3
    return 0.6 if character.islower() else 1.0


def wrapped(text: str, room: float, size: float) -> list[str]:
    """Break a text into lines that each fit the room: after a space, or else inside a word."""
    lines: list[str] = []
    for word in re.findall(r"[^ ]+ *| +", text):
        if lines and width_of(lines[-1] + word.rstrip(" "), size) <= room:
            lines[-1] += word
            continue
        lines.append("")
        for character in word:
            if lines[-1] and character != " " and width_of(lines[-1] + character, size) > room:
                lines.append("")
            lines[-1] += character
    return [line.rstrip(" ") for line in lines]


def shortened(text: str, room: float, size: float) -> str:
    """Leave out a text's middle if it does not fit, since a label's end tells it from others."""
    if width_of(text, size) <= room:
        return text
    for kept in range(min(len(text), 200) - 1, 0, -1):
        start, end = kept // 2, kept - kept // 2
        shorter = f"{text[:start]}…{text[-end:]}"
        if width_of(shorter, size) <= room:
            return shorter
    return "…"


def as_label(lines: Sequence[str]) -> str:
    return "<br>".join(map(theme.literal, lines))


def with_passages(figure: go.Figure, passages: Sequence[tuple[str, str, str]]) -> go.Figure:
    """Fill a figure with passages, each a label, a text and a colour. One in `theme.MUTED` starts a new block."""
    figure.update_layout(meta={**figure.layout.meta, "passages": list(map(list, passages))})
    figure.add_scatter(x=[], y=[]).update_xaxes(visible=False).update_yaxes(visible=False)
    height = add_passages(figure, PAGE_WIDTH, 13, 0)
    return figure.update_layout(width=PAGE_WIDTH, height=height + 60, margin={"l": 0, "r": 0, "t": 56, "b": 4})


def add_passages(figure: go.Figure, width: float, size: float, top: float) -> float:
    """Write the figure's passages from `top` downwards, and give where they end."""
    passages = figure.layout.meta["passages"]
    labels = [shortened(label, width / 3, size) for label, _, _ in passages]
    indent = max(width_of(label, size) for label in labels) + 2 * size
    notes = []
    for label, (_, text, colour) in zip(labels, passages, strict=True):
        top += size * (0.9 if colour == theme.MUTED else 0.3)
        lines = wrapped(text.replace("\n", "↵"), width - indent - size, size) or [""]
        notes += [
            note([label], size / 2, top, size, "left", colour=theme.MUTED),
            note(lines, indent, top, size, "left", colour=colour),
        ]
        top += len(lines) * LINE * size
    figure.update_layout(annotations=[*figure.layout.annotations, *notes])
    return top + size


def note(
    lines: Sequence[str],
    x: float,
    y: float,
    size: float,
    anchor: str = "center",
    colour: str = theme.INK,
    turned: bool = False,
) -> dict[str, object]:
    """Make an annotation, `x` right of and `y` below the top left corner. `y` is its top, or if `turned` its middle."""
    position = {"xref": "paper", "yref": "paper", "x": 0, "y": 1, "xshift": x, "yshift": -y}
    look = {"showarrow": False, "font": {"size": size, "color": colour}, "align": "center" if turned else anchor}
    anchors = {"xanchor": anchor, "yanchor": "middle" if turned else "top", "textangle": -90 if turned else 0}
    return {"text": as_label(lines), "borderpad": 0, "borderwidth": 0, **position, **look, **anchors}
