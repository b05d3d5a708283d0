"""Files into and out of the page: pairs that are pasted or chosen, and views as figures, tables or saved results."""

import re
import warnings
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dash import Dash, Input, Output, State, ctx, dcc, no_update

import interp
from interp.errors import InputError, InterpWarning
from interp.explorer import form, widgets
from interp.explorer.views import CARDS
from interp.results.files import write_csv
from interp.results.text import counted

BUTTONS = {"svg": "SVG", "pdf": "PDF", "csv": "CSV", "save": "Save"}
# By tab and card, the results behind the views that were shown last, the oldest first.
RecentResults = dict[tuple[str, str], "interp.Result"]
# The pairs are kept in the page's address, which browsers limit.
MOST_CHARACTERS = 300_000
TOO_LARGE = "That is too much to keep in the page's address. Start the explorer with the file: interp explore FILE."
NO_OPTIONS = (
    "This page takes no such option, so change the file, or start the explorer with it: interp explore FILE with the "
    "option as a flag, or interp.explore(model, interp.read_pairs(FILE, ...))."
)


def attach_export(app: Dash, results: RecentResults, out: Path) -> None:
    buttons = ["report", *(f"{card}-{action}" for card in CARDS for action in BUTTONS)]

    @app.callback(
        [Output("download", "data"), Output("kept-status", "children")],
        inputs={"_clicks": [Input(button, "n_clicks") for button in buttons], "tab": State("tab", "data")},
    )
    def export(_clicks: object, tab: str) -> tuple[Any, Any]:
        card, _, action = ctx.triggered_id.partition("-")
        try:
            if card == "report":
                if not any(out.glob("*/meta.json")):
                    raise InputError("No view is saved yet. Press Save on a view first.")
                path = interp.report(out)
                return dcc.send_file(path), widgets.message(f"Wrote {path}.", "finding")
            if (result := results.get((tab, card))) is None:
                raise InputError("The explorer no longer holds this view. Reload the page, which makes it again.")
            if action != "save":
                return _download(result, f"{card}.{action}"), None
            numbers = [int(match[0]) for saved in out.glob("*") if (match := re.match(r"\d+(?=-)", saved.name))]
            folder = result.save(out / f"{max(numbers, default=0) + 1}-{card}")
            return no_update, widgets.message(f"Saved in {folder}.", "finding")
        except InputError as error:
            return no_update, widgets.message(str(error), "mistake")


def _download(result: "interp.Result", name: str) -> Any:
    with TemporaryDirectory() as folder:
        path = Path(folder) / name
        if path.suffix == ".csv":
            write_csv(path, result.table)
        else:
            interp.save_figure(result, path, size="page")
        return dcc.send_file(path)


def attach_upload(app: Dash) -> None:
    @app.callback(
        output={
            "status": Output("loading-status", "children"),
            "records": Output("loaded", "data"),
            "file": Output("file", "data"),
            "upload": Output("upload", "contents"),
            "listed": Output("picked", "options"),
            "picked": Output("picked", "value"),
            "positions": Output("positions", "options"),
            "hidden": Output("picker", "hidden"),
            "disabled": Output("rest", "disabled"),
        },
        inputs=[Input("paste", "n_clicks"), Input("upload", "contents")],
        state=[State("upload", "filename"), State("pasted", "value"), State("positions", "value")],
    )
    def load(_clicks: int, upload: str, name: str, pasted: str, position: str) -> dict[str, Any]:
        """Read the pairs. The upload is emptied afterwards, or choosing the same file again would do nothing."""
        try:
            with warnings.catch_warnings(record=True, action="always", category=InterpWarning) as caught:
                if ctx.triggered_id == "upload":
                    pairs = _read(name, b64decode(upload.partition(",")[2]))
                else:
                    pairs = _read("pasted.txt", pasted.encode(errors="replace"))
        except InputError as error:
            unchanged = dict.fromkeys(ctx.outputs_grouping, no_update)
            # A reader's advice may name an option, for which the page has no field.
            way_out = f" {NO_OPTIONS}" if re.search(r"\b(columns|quotes|join|encoding)=", str(error)) else ""
            return unchanged | {"status": widgets.message(f"{error}{way_out}", "mistake"), "upload": None}
        messages = [str(warning.message) for warning in caught if warning.category is InterpWarning]
        cautions = [widgets.message(message, "caution") for message in messages]
        records = [pair.record() for pair in pairs]
        return {
            "status": [widgets.message(f"Loaded {counted(len(pairs), 'pair')}.", "finding"), *cautions],
            "records": records,
            "file": form.file_hash(form.pairs_in(records, [])),
            "upload": None,
            "listed": form.picker_options(pairs),
            "picked": 0,
            "positions": form.position_options(pairs, position),
            "hidden": False,
            "disabled": False,
        }


def _read(name: str, content: bytes) -> "interp.Pairs":
    if len(content) > 10 * MOST_CHARACTERS:
        raise InputError(TOO_LARGE)
    with TemporaryDirectory() as folder:
        path = Path(folder) / Path(name).name
        path.write_bytes(content)
        pairs = interp.read_pairs(path)
    if sum(len(ascii(pair.record())) for pair in pairs) > MOST_CHARACTERS:
        raise InputError(TOO_LARGE)
    return pairs
