"""The labels of one axis: as many as fit, upright where they can be."""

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
        self.axis = figure.layout[f"{name[0]}axis{name[1:]}"]
        letter = name[0]
        self.traces = [own for own in figure.data if (own[f"{letter}axis"] or letter) == name]
        texts = dict(zip(self.axis.tickvals or (), self.axis.ticktext or (), strict=False))
        values = list(texts)
        if self.axis.type == "category":
            held = (own[letter] if own[letter] is not None else [own.name] for own in self.traces)
            values = list(dict.fromkeys(value for own in held for value in own))
        self.labels = {value: plain(texts.get(value, value)) for value in values}
        marks = (own for own in figure.layout.shapes if own.name == "lead" and own[f"{letter}ref"] == name)
        self._marked = next((round(own[f"{letter}0"] + 0.5) for own in marks if self.axis.type == "category"), 0)

    def _spaced(self, length: float, apart: float) -> list[Any]:
        """Values whose labels are so far apart, with that of the marked cell among them."""
        values = list(self.labels)
        if self.axis.type == "category":
            step = math.ceil(apart * len(values) / length)
            return values[self._marked % step :: step]
        # Its last label, such as "final", stays.
        least, kept = apart / length * (max(values) - min(values) + 1) * 1.15, [values[-1]]
        for value in values[:-1]:
            kept += [value] * all(abs(value - other) >= least for other in kept)
        return sorted(kept)

    def _upright(self, length: float, size: float) -> dict[Any, list[str]] | None:
        """The lines of each label that is shown, unless they must be turned."""
        widest = max(width_of(label, size) for label in self.labels.values())
        if self.axis.type != "category" or widest <= 2 * size:
            return {value: [self.labels[value]] for value in self._spaced(length, widest + size / 2)}
        room = length / len(self.labels) - size / 3
        words = (word for label in self.labels.values() for word in label.split(" "))
        if any(width_of(word, size) > room for word in words):
            return None
        lines = {value: wrapped(label, room, size) for value, label in self.labels.items()}
        return lines if max(map(len, lines.values())) <= 3 else None

    def depth(self, length: float, size: float) -> float:
        """The height that the labels take under a plot of this width."""
        if self.axis.visible is False:
            return 0
        upright = self._upright(length, size) if self.labels else {0: [""]}
        if upright:
            return max(map(len, upright.values())) * LINE * size + 2 * GAP
        return self.breadth(LONGEST_TURNED * size, size) + 2 * GAP

    def breadth(self, most: float, size: float) -> float:
        if self.axis.visible is False:
            return 0
        return min(max((width_of(label, size) for label in self.labels.values()), default=NUMBER * size), most)

    def set_across(self, domain: list[float], length: float, size: float) -> None:
        self._set(domain, size, max(int(length / size / 5), 2))
        if not self.labels:
            if self.axis.dtick == 1 and length < 14 * size:
                self.axis.dtick = None
        elif upright := self._upright(length, size):
            self._show(upright)
        else:
            turned = self._spaced(length, 1.15 * size)
            self._show({value: [shortened(self.labels[value], LONGEST_TURNED * size, size)] for value in turned})
            self.axis.tickangle = -90

    def set_down(self, domain: list[float], length: float, most: float, size: float, shown: bool) -> None:
        self._set(domain, size, max(int(length / size / 2.5), 2))
        self.axis.showticklabels = shown
        if self.labels:
            self._show(
                {value: [shortened(self.labels[value], most, size)] for value in self._spaced(length, 1.2 * size)}
            )

    def _set(self, domain: list[float], size: float, count: int) -> None:
        self.axis.update(domain=domain, automargin=False, title_text=None, tickfont_size=size, tickangle=0)
        self.axis.update(nticks=count, ticklabelstandoff=GAP - 1, ticklabeloverflow="allow")

    def _show(self, lines: dict[Any, list[str]]) -> None:
        self.axis.update(tickmode="array", tickvals=list(lines), ticktext=list(map(as_label, lines.values())))

    def drop_words_wider_than(self, length: float, row: float, size: float) -> None:
        """A heatmap's cells hold words only while these fit."""
        for trace in (own for own in self.traces if own.type == "heatmap" and own.texttemplate):
            room = length / len(trace.x) - 2
            words = [[plain(word) for word in line] for line in trace.text]
            if row < 1.15 * size or room < min(
                max(width_of(word, size) for line in words for word in line), 4.5 * size
            ):
                trace.texttemplate = None
            else:
                trace.text = [[as_label([shortened(word, room, size)]) for word in line] for line in words]
            trace.textfont.size = size
