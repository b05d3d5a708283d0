"""One page, which works offline, from all the results under a folder."""

import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files as package_files
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from interp.arguments import checked
from interp.errors import InputError, InterpWarning
from interp.plots import theme
from interp.plots.layout import fitted
from interp.plots.lettering import plain, width_of
from interp.results.base import Result
from interp.results.description import MarkedItem
from interp.results.folders import open_result, require_ours
from interp.results.text import compact
from interp.stimuli.atomic import write_file

MOST_ROWS = 50
# The width of the text on A4, in CSS pixels.
PRINTED_WIDTH = 686
# A figure is laid out twice. Scaled to `PRINTED_WIDTH`, the wide one has text of 7 points. The other is for a phone.
WIDE, NARROW = 880, 317
# In a printed table: the font's size, and the widths of a column of texts and of the rows' numbers.
PRINTED_FONT, PRINTED_TEXT, ROW_NUMBER = 9.5, 90, 24
EXTREME_ITEMS = 3
# The cells of these columns are terms too, such as "resid_pre" or "necessity".
COLUMNS_OF_TERMS = ("site", "span", "anchor", "direction", "check", "readout", "sender", "receiver", "area")
# These entries of `meta` are shown elsewhere on the page, or tell a reader nothing.
NOT_SETTINGS = ("format_version", "complete", "arguments", "versions", "sources", "setting", "shown", "columns")


@dataclass(frozen=True)
class Table:
    """Cells as text, and how many rows there were before the cut."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    total: int

    @classmethod
    def from_frame(cls, title: str, frame: pd.DataFrame) -> "Table":
        shown = compact(frame[:MOST_ROWS])
        numeric = [pd.api.types.is_numeric_dtype(frame[name]) for name in shown]
        return cls(title, list(shown.columns), shown.to_numpy().tolist(), numeric, len(frame))

    def printed_parts(self) -> list[list[int]]:
        """Deal the columns' indices into parts that each fit a printed page."""
        parts: list[list[int]] = [[]]
        room = 0.0
        for index in range(len(self.columns)):
            width = self._printed_width(index)
            if parts[-1] and room + width > PRINTED_WIDTH - ROW_NUMBER:
                parts, room = [*parts, []], 0
            parts[-1].append(index)
            room += width
        return parts

    def _printed_width(self, index: int) -> float:
        """Give a column's least width. Its name breaks after an underscore, and its cells between words."""
        name = max(width_of(f"{word}_", 1.1 * PRINTED_FONT) for word in re.split("[_ ]", self.columns[index]))
        cells = [row[index] for row in self.rows]
        word = max((width_of(word, PRINTED_FONT) for cell in cells for word in cell.split(" ")), default=0)
        # A text gets room for some words in a line.
        text = 0 if self.numeric[index] else max((width_of(cell, PRINTED_FONT) for cell in cells), default=0)
        return max(name, word if self.numeric[index] else min(text, PRINTED_TEXT)) + 8


@dataclass
class Section:
    """All that is shown of one saved result. `state` is empty, "partial" or "unreadable"."""

    name: str
    finding: str
    state: str = ""
    subject: str = ""
    figure: go.Figure | None = None
    summary: Table | None = None
    items: list[Table] = field(default_factory=list)
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    question: str = ""
    # By their titles, what the probe found besides.
    more_figures: dict[str, go.Figure] = field(default_factory=dict)
    more_tables: list[Table] = field(default_factory=list)
    # What was run, in a paragraph, and the first item.
    description: str = ""
    marked: MarkedItem | None = None

    def wording(self) -> list[str]:
        """List what the section says in our words, for the key to the terms. The items' own texts are left out."""
        texts = [self.question, self.finding, self.description, *self.more_figures]
        for table in filter(None, [self.summary, *self.more_tables, *self.items]):
            texts += [table.title, *table.columns]
            named = [index for index, name in enumerate(table.columns) if name in COLUMNS_OF_TERMS]
            texts += [row[index] for row in table.rows for index in named]
        for figure in filter(None, [self.figure, *self.more_figures.values()]):
            layout = figure.layout
            titled = [layout, layout.coloraxis.colorbar, *figure.select_xaxes(), *figure.select_yaxes()]
            texts += [plain(part.title.text or "") for part in titled]
        return texts


@checked()
def report(folder: str | PathLike[str]) -> Path:
    """Write one self-contained `report.html` of saved results.

    Args:
        folder: where it is written. Every result under this folder is included.
    Returns: The path of the report.
    Example:
        >>> interp.score(interp.load("openai-community/gpt2"), ["Dan went home."], out="runs/dan")
        >>> interp.report("runs")
    """
    root = Path(folder)
    names = saved_under(root)
    path = root / "report.html"
    if not _is_a_report(path):
        require_ours(root, [path.name], None)
    sections = [section(root, name) for name in names]
    terms = _terms_in("\n".join(text for shown in sections for text in shown.wording()))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["in_both_widths"] = _in_both_widths
    template = environment.from_string((package_files(__package__) / "report.html").read_text("utf-8"))
    page = template.render(
        title=root.resolve().name,
        sections=sections,
        terms=terms,
        plotly=get_plotlyjs(),
        config=theme.CONFIG,
        printed_width=PRINTED_WIDTH,
    )
    return write_file(path, page.encode(errors="replace"))


def _in_both_widths(figure: go.Figure) -> dict[str, Any]:
    """Lay a figure out for both widths. What a trace has in both, such as a heatmap's cells, is given once."""
    wide, narrow = (json.loads(fitted(figure, width).to_json()) for width in (WIDE, NARROW))
    shared = []
    for first, second in zip(wide["data"], narrow["data"], strict=True):
        keys = [key for key in first if key in second and first[key] == second[key]]
        shared.append({key: first.pop(key) for key in keys})
        for key in keys:
            del second[key]
    for drawn in (wide, narrow):
        del drawn["layout"]["meta"]
    return {"wide": wide, "narrow": narrow, "shared": shared}


def _is_a_report(path: Path) -> bool:
    """Our reports are known by how they start."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(r"(?s)\s*<!doctype html>.* · interp report</title>".encode(), file.read(4096)))
    return False


def saved_under(root: Path) -> list[str]:
    """List the results' folders, relative to `root`, with "2-x" before "10-x".

    Links and damaged results are listed too, so that the report can say why it does not show them.
    """
    try:
        paths = list(root.rglob("*"))
        saved = {path.parent for path in paths if path.name == "meta.json"}
        # Without a meta.json, a folder is one of ours only if it has our table and another of our files.
        damaged = {path.parent for path in paths if path.name in ("items.parquet", "summary.csv")}
        saved |= {folder for folder in damaged if (folder / "table.parquet").exists()}
        links = {path for path in paths if path.is_symlink() and (path.is_dir() or not path.exists())}
        names = [path.relative_to(root).as_posix() for path in saved | links]
    except OSError as error:
        raise InputError(f"Cannot read {root}: {error.strerror}.") from None
    if not names:
        raise InputError(f"There is no saved result under {root}. Run a probe with out= or --out first.")
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name).split("/"))


def section(root: Path, name: str) -> Section:
    """Make the section of one folder under `root`. If it cannot be shown, the section says why."""
    title = root.resolve().name if name == "." else name
    if name != "." and (root / name).is_symlink():
        reason = "is a link, and links are not followed, so that a report shows nothing from outside its folder"
        return Section(title, f"{title} {reason}. Copy the result here.", "unreadable")
    try:
        with warnings.catch_warnings(action="ignore", category=InterpWarning):  # The finding says the same.
            return _section(title, open_result(root / name))
    except InputError as error:
        return Section(title, str(error).replace(str(root / name), title), "unreadable")
    except Exception as error:  # Tables that were edited by hand can fail anywhere; the others must still show.
        return Section(title, f"This result is damaged: {error!r}.", "unreadable")


def _section(name: str, result: Result) -> Section:
    shown = Section(name, result.finding(), "partial" if result.partial else "", settings=_settings(result))
    shown.subject, shown.question = f"{result.provenance.probe} on {result.model_name}", result.question
    shown.description, shown.marked = result.paragraph(), result.marked_item
    if result.table.empty:
        return shown
    shown.figure = result.figure()
    shown.summary = Table.from_frame("Summary", result.overview())
    shown.items = extremes(result.items())
    for title, extra in result.report_extras().items():
        if isinstance(extra, go.Figure):
            shown.more_figures[title] = extra
        else:
            shown.more_tables.append(Table.from_frame(title, extra))
    return shown


def extremes(items: pd.DataFrame) -> list[Table]:
    if len(items) <= 2 * EXTREME_ITEMS:
        return [Table.from_frame("Items, the strongest first", items)] if len(items) else []
    strongest, weakest = items[:EXTREME_ITEMS], items[::-1][:EXTREME_ITEMS]
    return [Table.from_frame("Strongest items", strongest), Table.from_frame("Weakest items", weakest)]


def _settings(result: Result) -> dict[str, dict[str, str]]:
    groups = {
        "Run": {key: value for key, value in result.meta.items() if key not in NOT_SETTINGS},
        "Arguments": result.arguments,
        "Versions": result.meta["versions"],
        "Sources": {name: f"{source.probe} on {source.model}" for name, source in result.provenance.sources.items()},
    }
    return {
        title: {key: _as_text(value) for key, value in group.items() if value is not None}
        for title, group in groups.items()
        if group
    }


def _as_text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _terms_in(text: str) -> dict[str, str]:
    """Explain the terms that a text uses. In `terms.tsv`, each has a pattern that shows its use, and a meaning.

    A table's header is a line of the text, so a pattern such as `^k$` finds that column alone.
    """
    _header, *lines = (package_files(__package__) / "terms.tsv").read_text("utf-8").splitlines()
    terms = (line.split("\t") for line in lines)
    return {term: meaning for term, pattern, meaning in terms if re.search(rf"\b({pattern})\b", text, re.MULTILINE)}
