"""One of our figures laid out anew for a width: its panels, their labels, the legend and the colour bar.

plotly makes room for a label only at a figure's edge, and never breaks one. So every place is worked out here, in
pixels from the top left corner.
"""

import math
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from interp.errors import warn
from interp.plots import theme
from interp.plots.lettering import LINE, add_passages, note, plain, shortened, width_of, wrapped
from interp.plots.ticks import Ticks

# 7 points, in CSS pixels.
SMALLEST_FONT, LARGEST_FONT = 9.5, 13
# In font sizes.
NARROWEST_PANEL, LOWEST_PANEL = 8.5, 4
EDGE = 4


def is_ours(figure: go.Figure) -> bool:
    return isinstance(figure.layout.meta, dict) and "across" in figure.layout.meta


def fitted(original: go.Figure, width: int, height: int | None = None) -> go.Figure:
    """Without a `height`, it is as high as it needs to be."""
    figure, size = go.Figure(original), min(max(width / 72, SMALLEST_FONT), LARGEST_FONT)
    layout = figure.layout
    title = wrapped(plain(layout.title.text or ""), width - 2 * EDGE, size + 1)
    notes = [note(title, EDGE, EDGE, size + 1, "left")] if title else []
    top = EDGE + len(title) * LINE * (size + 1) + size / 2
    if "passages" in layout.meta:
        layout.annotations = notes
        needed = add_passages(figure, width, size, top - size / 2)
    else:
        legend_top, top = top, top + _legend_height(figure, width, size)
        bar = _bar_title(figure, width, size)
        bottom = EDGE + (bar is not None) * (len(bar or ()) * LINE + 3.2) * size
        grid = _Grid.best(figure, width, None if height is None else height - top - bottom, size)
        needed = top + grid.height + bottom
        total = height or math.ceil(needed)
        notes += grid.place(top, total)
        layout.legend.update(x=0, xanchor="left", y=1 - legend_top / total, yanchor="top", orientation="h")
        if bar is not None:
            notes.append(note(bar, width / 2, total - bottom + size / 2, size))
            _place_bar(layout.coloraxis.colorbar, width, size, (EDGE + 2.6 * size) / total)
        own = [own.update(font_size=size) for own in layout.annotations if not (own.name or "").startswith("panel")]
        layout.annotations = [*own, *notes]
    if height is not None and needed > height + 1:
        warn(f"At this width the figure needs a height of {math.ceil(needed)}, so some of it is cut. Leave height out.")
    margin = {"l": 0, "r": 0, "t": 0, "b": 0, "autoexpand": False}
    figure.update_layout(width=width, height=height or math.ceil(needed), margin=margin, font_size=size, title_text="")
    return figure


def _legend_height(figure: go.Figure, width: int, size: float) -> float:
    named = [own for own in figure.data if own.type == "scatter" and own.name and own.showlegend is not False]
    if not named or figure.layout.showlegend is False or (len(named) == 1 and not figure.layout.showlegend):
        figure.layout.showlegend = False
        return 0
    for trace in named:
        trace.name = theme.literal(shortened(plain(trace.name), width - 60, size))
    widths = [width_of(plain(trace.name), size) + 46 for trace in named]
    rows = 1 if sum(widths) < width else math.ceil(len(widths) / max(width // max(widths), 1))
    figure.layout.legend.update(font_size=size, bgcolor="rgba(0, 0, 0, 0)", maxheight=2000)
    return rows * (max(LINE * size, 16) + 3) + 10


def _bar_title(figure: go.Figure, width: int, size: float) -> list[str] | None:
    if not any(
        (own.type == "heatmap" and own.coloraxis) or (own.type == "bar" and own.marker.coloraxis) for own in figure.data
    ):
        return None
    return wrapped(plain(figure.layout.coloraxis.colorbar.title.text or ""), width - 2 * EDGE, size)


def _place_bar(bar: Any, width: int, size: float, y: float) -> None:
    length = min(0.6 * width, 24 * size)
    bar.update(orientation="h", x=0.5, xanchor="center", xpad=0, y=y, yanchor="top", ypad=0, title_text=None)
    bar.update(len=length, lenmode="pixels", thickness=0.8 * size)
    bar.update(tickfont_size=size, nticks=max(int(length / size / 4), 2), tickangle=0)


@dataclass
class _Panel:
    x: Ticks
    y: Ticks
    title: str
    x_title: str
    y_title: str
    # Its height in the figure as it was, in font sizes.
    height: float

    @classmethod
    def all_in(cls, figure: go.Figure) -> list["_Panel"]:
        titles = {own.name: plain(own.text) for own in figure.layout.annotations}
        room, found = ((figure.layout.height or 450) - 130) / LARGEST_FONT, []
        for index in range(len(list(figure.select_xaxes()))):
            x, y = (Ticks(figure, name + str(index + 1) * (index > 0)) for name in "xy")
            across, down = (plain(own.axis.title.text or "") * (own.axis.visible is not False) for own in (x, y))
            share = y.axis.domain[1] - y.axis.domain[0]
            found.append(cls(x, y, titles.get(f"panel {index}", ""), across, down, room * share))
        return found


class _Grid:
    """The panels in `columns`. `room` is the height that they must share, if one is set."""

    def __init__(self, figure: go.Figure, columns: int, width: int, room: float | None, size: float) -> None:
        self.size, self.width, panels = size, width, _Panel.all_in(figure)
        self.rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
        side_by_side = figure.layout.meta["across"] > 1
        self.shares_y = side_by_side and any(own.y.axis.matches for own in panels)
        for row in self.rows if side_by_side else ():
            row[0].y_title = row[0].y_title or panels[0].y_title
            for panel in row[1:]:
                panel.y_title *= panel.y_title != row[0].y_title
        self.plot_height = max(own.height for own in panels) * size
        # The labels' lines depend on the plots' size, and that on the labels.
        for _ in range(4):
            self.gutters = [max(self._gutter(row[n], n) for row in self.rows if n < len(row)) for n in range(columns)]
            self.plot_width = max((width - sum(self.gutters) - 1.5 * size) / columns, size)
            around = sum(sum(self._around(row)) for row in self.rows)
            if room is not None:
                self.plot_height = max((room - around) / len(self.rows), LOWEST_PANEL * size)
            elif not figure.layout.meta.get("keeps_height"):
                self.plot_height = min(self.plot_height, max(self.plot_width * (1 if columns > 1 else 0.7), 11 * size))
        self.height = around + len(self.rows) * self.plot_height

    @classmethod
    def best(cls, figure: go.Figure, width: int, room: float | None, size: float) -> "_Grid":
        """With as many columns as the figure had, or as leave each wide enough; or more, where the height is short."""
        count = len(list(figure.select_xaxes()))
        grids = [cls(figure, columns, width, room, size) for columns in range(1, min(count, theme.MOST_ACROSS) + 1)]
        wide = [own for own in grids[: figure.layout.meta["across"]] if own.plot_width >= NARROWEST_PANEL * size]
        fitting = (own for own in (*wide[-1:], *grids) if room is None or own.height <= room + 1)
        return next(fitting, min(grids, key=lambda own: own.height))

    def _y_title(self, panel: _Panel) -> list[str]:
        return wrapped(panel.y_title, self.plot_height + 2 * self.size, self.size)

    def _gutter(self, panel: _Panel, column: int) -> float:
        if column and self.shares_y:
            return 1.5 * self.size
        title = len(self._y_title(panel)) * LINE * self.size
        return EDGE + (column > 0) * self.size + title + panel.y.breadth(self.width / 4, self.size) + self.size

    def _around(self, row: list[_Panel]) -> tuple[float, float, float]:
        """The heights of a row's titles, of its ticks' labels, and of its axes' titles."""
        size, room = self.size, self.plot_width + self.size
        above = max(len(wrapped(panel.title, room, size)) for panel in row) * LINE * size + 0.8 * size
        ticks = max(panel.x.depth(self.plot_width, size) for panel in row)
        return above, ticks, max(len(wrapped(panel.x_title, room, size)) for panel in row) * LINE * size + size / 2

    def place(self, top: float, total: float) -> list[dict[str, object]]:
        """Set the axes of a figure that is `total` high, and give the titles."""
        size, notes = self.size, []
        for row in self.rows:
            above, ticks, below = self._around(row)
            left, bottom = 0.0, top + above + self.plot_height
            for column, (panel, gutter) in enumerate(zip(row, self.gutters, strict=False)):
                middle, room = left + gutter + self.plot_width / 2, self.plot_width + size
                notes.append(note(wrapped(panel.title, room, size), middle, top + 0.3 * size, size))
                notes.append(note(wrapped(panel.x_title, room, size), middle, bottom + ticks, size))
                if shown := not (column and self.shares_y):
                    start = left + EDGE + (column > 0) * size
                    notes.append(
                        note(self._y_title(panel), start, bottom - self.plot_height / 2, size, "left", turned=True)
                    )
                left += gutter + self.plot_width
                across = [(left - self.plot_width) / self.width, min(left / self.width, 1)]
                panel.x.set_across(across, self.plot_width, size)
                down = [max(1 - bottom / total, 0), max(1 - (top + above) / total, 0.001)]
                panel.y.set_down(down, self.plot_height, self.width / 4, size, shown)
                panel.x.drop_words_wider_than(self.plot_width, self.plot_height / max(len(panel.y.labels), 1), size)
            top = bottom + ticks + below
        return [own for own in notes if own["text"]]
