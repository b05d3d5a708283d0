"""One page, which works offline, from all the results under a folder."""

import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files as package_files
from os import PathLike
from pathlib import Path

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from interp.arguments import checked
from interp.errors import InputError, InterpWarning
from interp.plots import theme
from interp.plots.layout import fitted
from interp.results.base import Result
from interp.results.description import MarkedItem
from interp.results.opening import open_result
from interp.results.saving import require_ours
from interp.results.text import compact
from interp.stimuli.atomic import write_file

MOST_ROWS = 50
# Printed at 7/10 of this, it fills the width of A4, with text of 7 points.
FIGURE_WIDTH = 960
EXTREME_ITEMS = 3
# These entries of `meta` are shown elsewhere on the page, or tell a reader nothing.
NOT_SETTINGS = ("format_version", "complete", "arguments", "versions", "sources", "setting", "shown", "columns")
# For each term: a pattern that shows that a report uses it, and what it means.
TERMS = {
    "clean, corrupt": ("clean|corrupt", "The two texts of a pair, which differ in one respect."),
    "answer, foil": ("answer|foil", "What should follow the clean text, and a wrong alternative to it."),
    "follow-up": ("follow-up", "The reply that came after a dialogue's utterance."),
    "nats": ("nats|log-probability", "The unit of a log-probability. One nat more is about 2.7 times as likely."),
    "n": ("n|groups?", "The number of groups behind a mean. Items that are not independent share a group."),
    "95% interval": ("interval", "The range of means that these items leave plausible. In tables it is in brackets."),
    "chance": ("chance", "Noise alone could give such a value, allowing for its being picked from several."),
    "span": ("span", "A named stretch of the text. The prefix and suffix are what both texts start and end with."),
    "edit": ("edit|anchor", "The tokens in which the two texts differ."),
    "anchor": ("anchor", "A place that is the same in every item, such as the last token of the utterance."),
    "delta, delta_sum": ("delta(_sum)?", "A span's log-probability, clean minus corrupt: per token, and summed."),
    "margin": ("margin", "The answer's log-probability minus the foil's; without a foil, clean minus corrupt."),
    "accuracy": ("accuracy", "The share of items in which the model prefers the right alternative."),
    "gap": ("gap", "What is measured in the clean run, minus the same in the corrupt run."),
    "effect": (
        "effect",
        "Patched minus corrupt, where the corrupt run is patched; clean minus patched, where the clean one is.",
    ),
    "recovery": ("recovery", "The effect as a share of the gap: 1 is all of it, and a negative one works against it."),
    "sufficiency": ("sufficiency", "Clean activations are put into the corrupt run: are they enough?"),
    "necessity": ("necessity", "The clean run loses them: are they needed?"),
    "site": ("site", "A place in the model, as kind.layer.unit: head.9.6 is head 6 of layer 9. Both count from 0."),
    "resid_pre, resid_post": (
        r"resid_\w+",
        "The residual stream, the model's running state, before and after a layer.",
    ),
    "attn_out, mlp_out": ("attn_out|mlp_out", "What a layer's attention, and its MLP, add to the residual stream."),
    "held out, fold": (
        "held-out|fold",
        "Items are dealt into folds, and a choice is tested on a fold that it was not made on.",
    ),
    "circuit, edge": (
        "circuit",
        "An edge carries one part's output to a later part's input; a circuit is a set of edges.",
    ),
    "KL": ("KL|kl", "How far one whole prediction is from another, in nats; 0 is the same."),
    "complete, minimal": (
        "complete|minimal",
        "A circuit is complete if it breaks as the model does when parts are taken out, and minimal if each part "
        "matters.",
    ),
    "p": (
        "p|p_corrected",
        "The probability of so large a value if there were no effect; corrected, for the number of tests.",
    ),
    "advantage": ("advantage", "How much likelier a response is after its own prompt than after the other, per token."),
    "cosine": ("cosines?", "How far two vectors point the same way: 1 for the same, 0 for unrelated."),
    "Spearman": ("[Ss]pearman", "How far two measures rank the items alike, from -1 to 1."),
    "AUC": (
        "AUC|auc",
        "The probability that a same-sense pair is ranked above a different-sense one; 0.5 is guessing.",
    ),
    "ICC(A,k)": ("ICC", "How far the mean of these raters would agree with that of others, up to 1."),
    "feature": (
        "features?|autoencoder",
        "One direction of a basis, such as a sparse autoencoder's. error_effect is that of what it leaves out.",
    ),
    "subspace": ("subspace", "A few directions of a site, fitted on other items than those it is tested on."),
    "selectivity": (
        "selectivity",
        "The result less that of the same fitting on a control task, which has nothing to find.",
    ),
    "surprisal": (
        "[Ss]urprisal",
        "How unexpected some words are where they stand, in bits. One more is half as likely.",
    ),
    "region, condition": ("region|condition", "A stretch of an item's text, and one of the versions of that text."),
    "noise_floor": ("noise_floor", "How far rounding alone moves what is measured."),
}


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


@dataclass(frozen=True)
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


@checked()
def report(folder: str | PathLike[str]) -> Path:
    """Write `report.html` into a folder, with every saved result under it."""
    root = Path(folder)
    names = saved_under(root)
    path = root / "report.html"
    if not _is_a_report(path):
        require_ours(root, [path.name], None)
    sections = [section(root, name) for name in names]
    headers = [name for shown in sections if shown.summary for name in shown.summary.columns]
    terms = _terms_in([*(shown.finding for shown in sections), *headers])
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["plain"] = lambda figure: json.loads(fitted(figure, FIGURE_WIDTH).to_json())
    template = environment.from_string((package_files(__package__) / "report.html").read_text("utf-8"))
    page = template.render(
        title=root.resolve().name, sections=sections, terms=terms, plotly=get_plotlyjs(), config=theme.CONFIG
    )
    return write_file(path, page.encode(errors="replace"))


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
        saved = {path.parent for path in paths if _shows_a_result(path)}
        links = {path for path in paths if path.is_symlink() and (path.is_dir() or not path.exists())}
        names = [path.relative_to(root).as_posix() for path in saved | links]
    except OSError as error:
        raise InputError(f"Cannot read {root}: {error.strerror}.") from None
    if not names:
        raise InputError(f"There is no saved result under {root}. Run a probe with out= or --out first.")
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name).split("/"))


def _shows_a_result(path: Path) -> bool:
    """Without a meta.json, a folder is one of ours only if it has our table too."""
    if path.name in ("items.parquet", "summary.csv"):
        return path.with_name("table.parquet").exists()
    return path.name == "meta.json"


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
    in_words = Section(
        name,
        result.finding(),
        state="partial" if result.partial else "",
        subject=f"{result.provenance.probe} on {result.model_name}",
        settings=_settings(result),
        question=result.question,
        description=result.paragraph(),
        marked=result.marked_item,
    )
    if result.table.empty:
        return in_words
    extras = result.report_extras()
    figures = {title: extra for title, extra in extras.items() if isinstance(extra, go.Figure)}
    return replace(
        in_words,
        figure=result.figure(),
        summary=Table.from_frame("Summary", result.overview()),
        items=extremes(result.items()),
        more_figures=figures,
        more_tables=[Table.from_frame(title, extra) for title, extra in extras.items() if title not in figures],
    )


def extremes(items: pd.DataFrame) -> list[Table]:
    if len(items) <= 2 * EXTREME_ITEMS:
        return [Table.from_frame("Items, the strongest first", items)] if len(items) else []
    return [
        Table.from_frame("Strongest items", items[:EXTREME_ITEMS]),
        Table.from_frame("Weakest items", items[::-1][:EXTREME_ITEMS]),
    ]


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


def _terms_in(texts: Iterable[str]) -> dict[str, str]:
    text = " ".join(texts)
    return {term: meaning for term, (pattern, meaning) in TERMS.items() if re.search(rf"\b({pattern})\b", text)}
