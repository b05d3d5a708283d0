"""Export a view: as a figure, a table, or a saved result that goes into a report."""

import re
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dash import Dash, Input, Output, State, ctx, dcc, html, no_update

import interp
from interp.errors import InputError
from interp.explorer import widgets
from interp.explorer.views import CARDS
from interp.results import files

BUTTONS = {"svg": "SVG", "pdf": "PDF", "csv": "CSV", "save": "Save"}
MOST_KEPT = 64


class RecentResults:
    """The results behind the views that were shown last."""

    def __init__(self) -> None:
        self._results: OrderedDict[Hashable, interp.Result] = OrderedDict()

    def put(self, asker: Hashable, result: "interp.Result") -> None:
        self._results[asker] = result
        self._results.move_to_end(asker)
        if len(self._results) > MOST_KEPT:
            self._results.popitem(last=False)

    def get(self, asker: Hashable) -> "interp.Result":
        if (result := self._results.get(asker)) is None:
            raise InputError("The explorer no longer holds this view. Reload the page, which makes it again.")
        return result


def buttons(card: str) -> list[html.Button]:
    return [html.Button(label, id=f"{card}-{action}", className="keep") for action, label in BUTTONS.items()]


def attach(app: Dash, results: RecentResults, out: Path) -> None:
    @app.callback(
        Output("download", "data"),
        Output("kept-status", "children"),
        inputs={
            "_clicks": [
                Input("report", "n_clicks"),
                *(Input(f"{card}-{action}", "n_clicks") for card in CARDS for action in BUTTONS),
            ],
            "tab": State("tab", "data"),
        },
        prevent_initial_call=True,
    )
    def export(_clicks: object, tab: str) -> tuple[Any, Any]:
        card, _, action = ctx.triggered_id.partition("-")
        try:
            if card == "report":
                if not any(out.glob("*/meta.json")):
                    raise InputError("No view is saved yet. Press Save on a view first.")
                path = interp.report(out)
                return dcc.send_file(path), widgets.message(f"Wrote {path}.", "finding")
            result = results.get((tab, card))
            if action == "save":
                return no_update, widgets.message(f"Saved in {_save(result, out, card)}.", "finding")
            return _download(result, f"{card}.{action}"), None
        except InputError as error:
            return no_update, widgets.message(str(error), "mistake")


def _save(result: "interp.Result", out: Path, card: str) -> Path:
    numbers = [int(match[0]) for path in out.glob("*") if (match := re.match(r"\d+(?=-)", path.name))]
    return result.save(out / f"{max(numbers, default=0) + 1}-{card}")


def _download(result: "interp.Result", name: str) -> Any:
    with TemporaryDirectory() as folder:
        path = Path(folder) / name
        if path.suffix == ".csv":
            files.write_csv(path, result.table)
        else:
            interp.save_figure(result, path, size="page")
        return dcc.send_file(path)
