"""The labels of one axis: as many as fit, upright where they can be.

`length` is that of the axis and `size` that of the font, both in pixels.
"""

import math
from typing import Any

import plotly.graph_objects as go

from interp.plots.lettering import LINE, as_label, plain, shortened, width_of, wrapped

# In font sizes: the widest number that plotly writes, and the longest label that is turned.
NUMBER, LONGEST_TURNED = 3.6, 11
GAP = 4


class Ticks:
    """`labels` are by their value on the axis. An axis of numbers has none, and plotly chooses them."""

    def __init__(self, figure: go.Figure, name: str) -> None:
        """`name` is what a trace calls the axis, such as "x" or "y2"."""
        letter = name[0]
        self.axis = figure.layout[f"{letter}axis{name[1:]}"]
        self.is_visible = self.axis.visible is not False
        self.traces = [trace for trace in figure.data if (trace[f"{letter}axis"] or letter) == name]
        texts = dict(zip(self.axis.tickvals or (), self.axis.ticktext or (), strict=False))
        values = list(texts)
        if self.axis.type == "category":
            # A box has no coordinates, and stands at its name.
            by_trace = ([trace.name] if trace[letter] is None else trace[letter] for trace in self.traces)
            values = [value for coordinates in by_trace for value in coordinates]
        self.labels = {value: plain(texts.get(value, value)) for value in values}
        outlines = [shape for shape in figure.layout.shapes if shape.name == "lead" and shape[f"{letter}ref"] == name]
        self._marked_cell = round(outlines[0][f"{letter}0"] + 0.5) if outlines and self.axis.type == "category" else 0

    @property
    def title(self) -> str:
        return plain(self.axis.title.text or "") if self.is_visible else ""

    def _spaced_values(self, length: float, apart: float) -> list[Any]:
        """Choose values whose labels lie so far apart, with that of the marked cell among them."""
        values = list(self.labels)
        if self.axis.type == "category":
            step = math.ceil(apart * len(values) / length)
            return values[self._marked_cell % step :: step]
        least_distance = apart / length * (max(values) - min(values) + 1) * 1.15
        # The last label, such as "final", always stays.
        kept = [values[-1]]
        for value in values[:-1]:
            if all(abs(value - other) >= least_distance for other in kept):
                kept.append(value)
        return sorted(kept)

    def _upright_lines(self, length: float, size: float) -> dict[Any, list[str]] | None:
        """Give the lines of each label that is shown, or None if the labels must be turned."""
        widest = max(width_of(label, size) for label in self.labels.values())
        if self.axis.type != "category" or widest <= 2 * size:
            return {value: [self.labels[value]] for value in self._spaced_values(length, widest + size / 2)}
        room = length / len(self.labels) - size / 3
        words = (word for label in self.labels.values() for word in label.split(" "))
        if any(width_of(word, size) > room for word in words):
            return None
        lines = {value: wrapped(label, room, size) for value, label in self.labels.items()}
        return lines if max(map(len, lines.values())) <= 3 else None

    def height(self, length: float, size: float) -> float:
        """Give the height that the labels take under a plot."""
        if not self.is_visible:
            return 0
        upright = self._upright_lines(length, size) if self.labels else {0: [""]}
        if upright:
            return max(map(len, upright.values())) * LINE * size + 2 * GAP
        return self.width(LONGEST_TURNED * size, size) + 2 * GAP

    def width(self, most: float, size: float) -> float:
        """Give the width of the widest label, which is cut to `most`."""
        if not self.is_visible:
            return 0
        return min(max((width_of(label, size) for label in self.labels.values()), default=NUMBER * size), most)

    def place_horizontally(self, domain: list[float], length: float, size: float) -> None:
        self._place(domain, size, max(int(length / size / 5), 2))
        if not self.labels:
            if self.axis.dtick == 1 and length < 14 * size:
                self.axis.dtick = None
        elif upright := self._upright_lines(length, size):
            self._show(upright)
        else:
            self._show_shortened(self._spaced_values(length, 1.15 * size), LONGEST_TURNED * size, size)
            self.axis.tickangle = -90

    def place_vertically(self, domain: list[float], length: float, most_width: float, size: float) -> None:
        self._place(domain, size, max(int(length / size / 2.5), 2))
        if self.labels:
            self._show_shortened(self._spaced_values(length, 1.2 * size), most_width, size)

    def _place(self, domain: list[float], size: float, count: int) -> None:
        self.axis.update(domain=domain, automargin=False, title_text=None, tickfont_size=size, tickangle=0)
        self.axis.update(nticks=count, ticklabelstandoff=GAP - 1, ticklabeloverflow="allow")

    def _show_shortened(self, values: list[Any], room: float, size: float) -> None:
        self._show({value: [shortened(self.labels[value], room, size)] for value in values})

    def _show(self, lines: dict[Any, list[str]]) -> None:
        self.axis.update(tickmode="array", tickvals=list(lines), ticktext=list(map(as_label, lines.values())))

    def fit_words_in_cells(self, length: float, cell_height: float, size: float) -> None:
        """Shorten the words in a heatmap's cells, or drop them if too little of them would be left."""
        for trace in self.traces:
            if trace.type != "heatmap" or not trace.texttemplate:
                continue
            room = length / len(trace.x) - 2
            words = [[plain(word) for word in line] for line in trace.text]
            widest = max(width_of(word, size) for line in words for word in line)
            if cell_height < 1.15 * size or room < min(widest, 4.5 * size):
                trace.texttemplate = None
            else:
                trace.text = [[as_label([shortened(word, room, size)]) for word in line] for line in words]
            trace.textfont.size = size
