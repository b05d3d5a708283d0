"""Files into and out of the page: pairs that are pasted or chosen, and views as figures, tables or saved results."""

import re
import warnings
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import flask
from dash import Dash, Input, Output, State, ctx, no_update

import interp
from interp.errors import InputError, InterpWarning
from interp.explorer import form, widgets
from interp.explorer.calls import Calls
from interp.results.files import write_csv
from interp.results.text import counted

BUTTONS = {"svg": "SVG", "pdf": "PDF", "csv": "CSV", "save": "Save"}
# By tab and card, the calls behind the views that were shown last, the oldest first.
RecentViews = dict[tuple[str, str], Calls]
# The pairs are kept in the page's address, which browsers limit.
MOST_CHARACTERS = 300_000
TOO_LARGE = "That is too much to keep in the page's address. Start the explorer with the file: interp explore FILE."
NO_OPTIONS = (
    "This page takes no such option, so change the file, or start the explorer with it: interp explore FILE with the "
    "option as a flag, or interp.explore(model, interp.read_pairs(FILE, ...))."
)


def for_the_page(message: str) -> str:
    """Say what to do about a reader's advice that names an option, for which the page has no field."""
    return f"{message} {NO_OPTIONS}" if re.search(r"\b(columns|quotes|join|encoding)=", message) else message


def attach_export(app: Dash, recent: RecentViews, out: Path) -> None:
    """Answer the buttons that keep a view. They are no Dash callback, of whose calls only the newest would count."""
    one_at_a_time = Lock()

    def kept(tab: str, card: str, action: str) -> dict[str, str] | flask.Response:
        if card == "report":
            if not any(out.glob("*/meta.json")):
                raise InputError("No view is saved yet. Press Save on a view first.")
            return _attachment(interp.report(out))
        if (calls := recent.get((tab, card))) is None or action not in BUTTONS:
            raise InputError("The explorer no longer holds this view. Reload the page, which makes it again.")
        if action != "save":
            return _download(calls.result, f"{card}.{action}")
        numbers = [int(match[0]) for saved in out.glob("*") if (match := re.match(r"\d+(?=-)", saved.name))]
        folder = calls.result.save(out / f"{max(numbers, default=0) + 1}-{card}")
        return {"text": f"Saved in {folder}.", "kind": "finding"}

    @app.server.post("/keep")
    def keep() -> dict[str, str] | flask.Response:
        asked = flask.request.get_json()
        card, _, action = asked["button"].partition("-")
        try:
            with one_at_a_time:
                return kept(asked["tab"], card, action)
        except (InputError, OSError) as error:
            return {"text": str(error), "kind": "mistake"}


def _download(result: "interp.Result", name: str) -> flask.Response:
    with TemporaryDirectory() as folder:
        path = Path(folder) / name
        if path.suffix == ".csv":
            write_csv(path, result.table)
        else:
            interp.save_figure(result, path, size="page")
        return _attachment(path)


def _attachment(path: Path) -> flask.Response:
    headers = {"Content-Disposition": f"attachment; filename={path.name}"}
    return flask.Response(path.read_bytes(), mimetype="application/octet-stream", headers=headers)


def attach_upload(app: Dash) -> None:
    @app.callback(
        output={
            "status": Output("loading-status", "children"),
            "records": Output("loaded", "data"),
            "file": Output("file", "data"),
            "upload": Output("upload", "contents"),
        },
        inputs=[Input("paste", "n_clicks"), Input("upload", "contents")],
        state=[State("upload", "filename"), State("pasted", "value")],
    )
    def load(_clicks: int, upload: str, name: str, pasted: str) -> dict[str, Any]:
        """Read the pairs. The upload is emptied afterwards, or choosing the same file again would do nothing."""
        try:
            with warnings.catch_warnings(record=True, action="always", category=InterpWarning) as caught:
                if ctx.triggered_id == "upload":
                    pairs = _read(name, b64decode(upload.partition(",")[2]))
                else:
                    pairs = _read("pasted.txt", pasted.encode(errors="replace"))
        except InputError as error:
            mistake = widgets.message(for_the_page(str(error)), "mistake")
            return {"status": mistake, "records": no_update, "file": no_update, "upload": None}
        messages = [str(warning.message) for warning in caught if warning.category is InterpWarning]
        cautions = [widgets.message(for_the_page(message), "caution") for message in messages]
        records = [pair.record() for pair in pairs]
        return {
            "status": [widgets.message(f"Loaded {counted(len(pairs), 'pair')}.", "finding"), *cautions],
            "records": records,
            "file": form.file_hash(form.pairs_in(records, [])),
            "upload": None,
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
