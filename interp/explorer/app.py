"""Serving the explorer, in a terminal or in a notebook."""

import socket
import sys
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any

from rich.console import Console

import interp
from interp.arguments import checked, require_type
from interp.errors import InputError, require_count
from interp.stimuli.formats import FilePath

if TYPE_CHECKING:
    from werkzeug.serving import BaseWSGIServer

HOST = "127.0.0.1"
# By port. A notebook cell that is run again replaces its own explorer.
_IN_NOTEBOOK: dict[int, "BaseWSGIServer"] = {}


@checked()
def explore(model_or_folder: "interp.Model | str | PathLike[str]", pairs: Any = None, *, port: int = 8050) -> None:
    """Explore a model, or a folder of saved results, in the browser.

    In a terminal this serves until it is interrupted; in a notebook it shows the page and returns.

    Args:
        pairs: what `read_pairs` takes, to pick from and to test a set of sites on.
        port: on 127.0.0.1. With 0, any that is free.
    """
    require_count("port", port, least=0)
    if isinstance(model_or_folder, str | PathLike):
        require_type("the folder", model_or_folder, FilePath)
    app = build(model_or_folder, pairs)
    if earlier := _IN_NOTEBOOK.pop(port, None):
        earlier.shutdown()
        earlier.server_close()
    server = listen(app, port)
    url = f"http://{HOST}:{server.port}/"
    if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
        from IPython.display import IFrame, display

        _IN_NOTEBOOK[server.port] = server
        Thread(target=server.serve_forever, daemon=True).start()
        display(IFrame(url, width="100%", height=860))
    else:
        Console().print(f"The explorer is at {url} (Ctrl+C stops it).", soft_wrap=True)
        server.serve_forever()
        if desk := app.server.extensions.get("desk"):
            desk.close()


def build(model_or_folder: "interp.Model | str | PathLike[str]", pairs: Any = None) -> Any:
    if find_spec("dash") is None:
        raise InputError('The explorer needs dash: pip install "interp[explore]".')
    from dash import Dash

    from interp.explorer import browsing, probing

    app = Dash(__name__, title="interp", update_title="", assets_folder=str(Path(__file__).with_name("assets")))
    # A site that points its own name at this machine must not get to read the page.
    app.server.config["TRUSTED_HOSTS"] = [HOST, "localhost"]
    if isinstance(model_or_folder, str | PathLike):
        if not Path(model_or_folder).is_dir() or pairs is not None:
            raise InputError(
                f"Give a folder of results alone, or a model, as in interp.load({str(model_or_folder)!r})."
            )
        browsing.attach(app, Path(model_or_folder).resolve())
    elif isinstance(model_or_folder, interp.Model):
        probing.attach(app, model_or_folder, [] if pairs is None else list(interp.read_pairs(pairs)))
    else:
        raise InputError(f"Expected a model from interp.load(...) or a folder, not a {type(model_or_folder).__name__}.")
    return app


def listen(app: Any, port: int) -> "BaseWSGIServer":
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
            """A page that waits for a job asks several times a second."""

    try:
        # Left to bind by itself, werkzeug would end the process on a taken port.
        with socket.create_server((HOST, port)) as bound:
            return make_server(HOST, port, app.server, True, request_handler=Quiet, fd=bound.fileno())
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot serve on port {port}: {error}. Choose another port.") from None
