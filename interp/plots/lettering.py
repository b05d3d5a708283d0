"""How much room text takes in a figure, breaking it into lines, and figures that are nothing but text."""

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
_WIDTH_OF = {character: width for width, characters in WIDTHS.items() for character in characters}


def plain(text: object) -> str:
    """What plotly shows for a text, without its markup."""
    return html.unescape(re.sub(r"<[^>]*>|[\u2068\u2069]", "", str(text).replace("<br>", " ")))


def width_of(text: str, size: float) -> float:
    return size * sum(_WIDTH_OF.get(own) or (0.8 if own.isascii() else _foreign(own)) for own in text)


def _foreign(character: str) -> float:
    if unicodedata.combining(character):
        return 0
    return 1.3 if unicodedata.east_asian_width(character) in "WF" else 0.6 if character.islower() else 1.0


def wrapped(text: str, room: float, size: float) -> list[str]:
    """Lines that each fit the room. They break after a space where they can."""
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
    """With its middle left out if it does not fit, since a label's end tells it from others."""
    if width_of(text, size) <= room:
        return text
    shorter = (f"{text[: keep // 2]}…{text[-((keep + 1) // 2) :]}" for keep in range(min(len(text), 200) - 1, 0, -1))
    return next((own for own in shorter if width_of(own, size) <= room), "…")


def as_label(lines: Sequence[str]) -> str:
    return "<br>".join(map(theme.literal, lines))


def with_passages(figure: go.Figure, passages: Sequence[tuple[str, str, str]], width: int = 900) -> go.Figure:
    """A figure of texts, each a label, a text and a colour. One whose colour is grey starts a new block."""
    figure.update_layout(meta={**figure.layout.meta, "passages": [list(own) for own in passages]})
    figure.add_scatter(x=[], y=[]).update_xaxes(visible=False).update_yaxes(visible=False)
    height = add_passages(figure, width, 13, 0)
    return figure.update_layout(width=width, height=height + 60, margin={"l": 0, "r": 0, "t": 56, "b": 4})


def add_passages(figure: go.Figure, width: float, size: float, top: float) -> float:
    """Write them from so many pixels below the top, and give where they end."""
    passages = figure.layout.meta["passages"]
    labels = [shortened(label, width / 3, size) for label, _, _ in passages]
    indent, notes = max(width_of(label, size) for label in labels) + 2 * size, []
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
    colour: str = "#222222",
    turned: bool = False,
) -> dict[str, object]:
    """An annotation so many pixels right of and below the paper's corner: its top, or if `turned` its middle."""
    place = {
        "xref": "paper",
        "yref": "paper",
        "x": 0,
        "y": 1,
        "xshift": x,
        "yshift": -y,
        "borderpad": 0,
        "borderwidth": 0,
    }
    look = {"showarrow": False, "font": {"size": size, "color": colour}, "align": "center" if turned else anchor}
    anchors = {"xanchor": anchor, "yanchor": "middle" if turned else "top", "textangle": -90 * turned}
    return {"text": as_label(lines), **place, **look, **anchors}
