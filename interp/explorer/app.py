"""Serving the explorer, in a terminal or in a notebook."""

import re
import socket
import sys
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rich.console import Console

import interp
from interp.arguments import checked, require_type
from interp.errors import InputError, how_to_install, require_count
from interp.methods.inputs import as_items, as_pairs
from interp.stimuli.formats import FilePath

if TYPE_CHECKING:
    from werkzeug.serving import BaseWSGIServer

HOST = "127.0.0.1"
OUT = "interp-explorer"
UNTRUSTED = "The explorer answers only on this machine. Behind a proxy, give its address as proxy= or --proxy."
# By port. A notebook cell that is run again replaces its own explorer.
_IN_NOTEBOOK: dict[int, "BaseWSGIServer"] = {}


@checked()
def explore(
    model_or_folder: "interp.Model | str | PathLike[str]",
    pairs: Any = None,
    *,
    port: int = 8050,
    out: FilePath = OUT,
    proxy: str | None = None,
    basis: Any = None,
    texts: Any = None,
) -> None:
    """Explore a model, or a folder of saved results, in the browser.

    In a terminal this serves until it is interrupted; in a notebook it shows the page and returns. The address that it
    prints holds a secret token, without which no request is answered.

    Args:
        model_or_folder: a model from `load`, or a folder with results under it.
        pairs: what `read_pairs` takes, to pick from and to test a set of sites on. By default, some capitals.
        port: on 127.0.0.1. With 0, any that is free.
        out: the folder in which the page saves views, as ordinary results.
        proxy: the page's address behind a proxy, such as "https://hub.example/user/me/proxy/{port}/".
        basis: as in `explain`. The graph can then show features, and so does a click on a cell.
        texts: as in `top_examples`, for the examples of a clicked neuron or feature. By default, the pairs' texts.
    Returns: Nothing.
    Example:
        >>> interp.explore(interp.load("openai-community/gpt2"), interp.datasets.ioi())
    """
    require_count("port", port, least=0)
    if isinstance(model_or_folder, str | PathLike):
        require_type("the folder", model_or_folder, FilePath)
    proxy = proxy or _notebooks_proxy()
    app = build(model_or_folder, pairs, out, proxy, basis, texts)
    if earlier := _IN_NOTEBOOK.pop(port, None):
        earlier.shutdown()
        earlier.server_close()
    server = listen(app, port)
    url = address_of(app, server.port, proxy)
    if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
        from IPython.display import IFrame, display

        _IN_NOTEBOOK[server.port] = server
        Thread(target=server.serve_forever, daemon=True).start()
        sys.stdout.write(f"The explorer is at {url}\n")
        display(IFrame(url, width="100%", height=860))
    else:
        Console().print(f"The explorer is at {url} (Ctrl+C stops it).", soft_wrap=True)
        server.serve_forever()
        if queue := app.server.extensions.get("queue"):
            queue.close()


def address_of(app: Any, port: int, proxy: str | None = None) -> str:
    """Give the address that opens the page, with its token."""
    root = (proxy or f"http://{HOST}:{{port}}").replace("{port}", str(port)).rstrip("/")
    return f"{root}/?token={app.server.wsgi_app.token}"


def _notebooks_proxy() -> str | None:
    """Give the notebook's proxy, which Dash knows if `jupyter_dash.infer_jupyter_proxy_config()` was called."""
    known = getattr(sys.modules.get("dash._jupyter"), "_jupyter_config", {})
    if "server_url" not in known:
        return None
    return f"{known['server_url'].rstrip('/')}{known.get('base_subpath', '').rstrip('/')}/proxy/{{port}}/"


def build(
    source: object,
    pairs: Any = None,
    out: FilePath = OUT,
    proxy: str | None = None,
    basis: Any = None,
    texts: Any = None,
) -> Any:
    """Make the Dash app for a model or for a folder. The arguments are those of `explore`."""
    if find_spec("dash") is None:
        raise InputError(f"The explorer needs dash. {how_to_install('explore')}")
    from dash import Dash
    from werkzeug.exceptions import SecurityError

    from interp.explorer import folder_page
    from interp.explorer.access import TokenGate

    app = Dash(
        __name__,
        title="interp",
        update_title="",
        assets_folder=str(Path(__file__).with_name("assets")),
        suppress_callback_exceptions=True,
        prevent_initial_callbacks=True,
    )
    gate = TokenGate(app.server.wsgi_app)
    app.server.wsgi_app = gate
    # The page's requests carry the token in their path. That path is relative, so it holds behind any proxy.
    dict.__setitem__(app.config, "requests_pathname_prefix", f"./{gate.token}/")
    if proxy is not None and not re.match(r"https?://[\w.-]+(:(\d+|\{port\}))?(/|$)", proxy):
        raise InputError(f'proxy must be an address, such as "https://hub.example/proxy/{{port}}/", not {proxy!r:.60}.')
    # A site that points its own name at this machine must not get to read the page.
    app.server.config["TRUSTED_HOSTS"] = [HOST, "localhost", *([urlsplit(proxy).hostname] if proxy else [])]
    app.server.register_error_handler(SecurityError, lambda error: (UNTRUSTED, 400, {"Content-Type": "text/plain"}))
    if isinstance(source, str | PathLike):
        if not Path(source).is_dir() or any(given is not None for given in (pairs, basis, texts)):
            raise InputError(f"Give a folder of results alone, or a model, as in interp.load({str(source)!r}).")
        folder_page.attach(app, Path(source).resolve())
    elif isinstance(source, interp.Model):
        # They load torch, which saved results do not need.
        from interp.engine.selection import bases_in
        from interp.explorer import examples, model_page
        from interp.explorer.calls import Subject
        from interp.model import runner_of

        served = examples.capitals(runner_of(source).network.kind) if pairs is None else list(as_pairs(pairs))
        subject = Subject(source, served, bases_in(basis), [] if texts is None else as_items(texts))
        model_page.attach(app, subject, Path(out))
    else:
        raise InputError(f"Expected a model from interp.load(...) or a folder, not a {type(source).__name__}.")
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
