"""Pairs that are pasted or chosen in the page."""

import re
import warnings
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dash import Dash, Input, Output, State, ctx, no_update

import interp
from interp.errors import InputError, InterpWarning
from interp.explorer import form, widgets
from interp.results.text import counted

# The pairs are kept in the page's address, which browsers limit.
MOST_CHARACTERS = 300_000
TOO_LARGE = "That is too much to keep in the page's address. Start the explorer with the file: interp explore FILE."
NO_OPTIONS = (
    "This page takes no such option, so change the file, or start the explorer with it: interp explore FILE with the "
    "option as a flag, or interp.explore(model, interp.read_pairs(FILE, ...))."
)


def attach(app: Dash) -> None:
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
        inputs=[
            Input("paste", "n_clicks"),
            Input("upload", "contents"),
            State("upload", "filename"),
            State("pasted", "value"),
            State("positions", "value"),
        ],
        prevent_initial_call=True,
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
            return unchanged | {"status": widgets.message(_with_way_out(error), "mistake"), "upload": None}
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


def _with_way_out(error: InputError) -> str:
    """A reader's advice may name an option, for which the page has no field."""
    names_an_option = re.search(r"\b(columns|quotes|join|encoding)=", str(error))
    return f"{error} {NO_OPTIONS}" if names_an_option else str(error)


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
