"""The explorer in a notebook, and behind a forwarded port or a notebook's proxy."""

import http.client
import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest

import interp
from interp.explorer import app
from tests import chromium, tiny
from tests.explorer.driving import click_node, done, expect, plot, selected, sites_in
from tests.items import IOI

pytestmark = [chromium.needed, pytest.mark.slow, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]


@contextmanager
def jupyter(folder):
    """Serve this folder with Jupyter Notebook, which keeps all its own files there too. Give the address and query."""
    token = secrets.token_hex(16)
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    flags += ["--LabApp.extension_manager=readonly", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    flags += ["--ServerApp.jpserver_extensions", "jupyter_lsp=False"]
    private = {f"JUPYTER_{name}_DIR": str(folder / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | private | {"PYTHONPATH": str(Path(interp.__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-m", "notebook", *flags], cwd=folder, env=environment) as server:
        try:
            while not (started := [path for path in folder.glob("RUNTIME/jpserver-*.json") if path.stat().st_size]):
                assert server.poll() is None
                time.sleep(0.1)
            yield json.loads(started[0].read_text())["url"], f"?token={token}"
        finally:
            server.terminate()


def test_in_jupyter_the_cell_shows_a_graph_whose_nodes_answer_and_whose_table_downloads(page, tmp_path):
    pytest.importorskip("notebook")
    nbformat = pytest.importorskip("nbformat")
    cell = f"import interp\ninterp.explore(interp.load({str(tiny.folder())!r}), interp.datasets.ioi(), port=0)"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    # Jupyter's own scripts raise errors that it lives with, so this tab is not the one that is watched for them.
    page = page.context.new_page()
    # On a busy machine, Jupyter may open a dialog of its own, which covers the notebook.
    page.add_locator_handler(page.locator("dialog.jp-Dialog"), lambda: page.keyboard.press("Escape"))
    with jupyter(tmp_path) as (address, query):
        page.goto(f"{address}notebooks/explore.ipynb{query}")
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]", state="attached", timeout=120_000)
        # While Jupyter starts, it may move the focus or not have its keys yet, so they are pressed until the cell runs.
        for _ in range(60):
            page.locator(".jp-Cell .cm-content").first.click()
            page.keyboard.press("Control+Enter")
            page.wait_for_timeout(1000)
            if page.locator(".jp-InputPrompt").first.inner_text() != "[ ]:":
                break
        expect(page.locator(".jp-InputPrompt").first).to_have_text(re.compile(r"\d"), timeout=240_000)
        expect(page.locator(".jp-OutputArea")).to_contain_text("The explorer is at")
        frame = page.frame_locator(".jp-OutputArea iframe")
        figure = plot(frame, "explain")
        done(frame, "node")
        click_node(figure, node := next(name for name in sites_in(figure) if name.startswith("mlp_out")))
        expect(selected(frame, node).locator(".effect")).to_be_in_viewport()
        with page.expect_download() as download:
            frame.locator("#explain-csv").click()
        assert node in download.value.path().read_text()
        page.close()


@contextmanager
def proxied(port, prefix, host=None):
    """Another port on loopback, which passes on what lies under `prefix`, and may name a `host` of its own."""

    class Passing(BaseHTTPRequestHandler):
        def answer(self):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = dict(self.headers) | ({"Host": host} if host else {})
            connection.request(self.command, "/" + self.path.removeprefix(prefix), body, headers)
            response = connection.getresponse()
            self.send_response(response.status if self.path.startswith(prefix) else 404)
            self.send_header("Content-Type", response.getheader("Content-Type", ""))
            self.end_headers()
            self.wfile.write(response.read())

        do_GET = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Passing) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{prefix}"
        server.shutdown()


@pytest.mark.parametrize("host", [None, "hub.invalid"])
def test_it_works_through_a_forwarded_port_or_dashs_proxy(page, monkeypatch, host):
    frames = []
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setattr("IPython.get_ipython", lambda: True)
    monkeypatch.setattr("IPython.display.display", frames.append)
    known = {"server_url": f"https://{host}", "base_subpath": "/user/me/"} if host else {}
    monkeypatch.setattr("dash._jupyter._jupyter_config", known)
    monkeypatch.setattr(app, "_IN_NOTEBOOK", {})
    interp.explore(tiny.fresh(), IOI[:2], port=0)
    ((port, server),) = app._IN_NOTEBOOK.items()
    prefix = f"/user/me/proxy/{port}/" if host else "/"
    address, _, query = frames[0].src.partition("?")
    assert address == (f"https://{host}" if host else f"http://127.0.0.1:{port}") + prefix
    with proxied(port, prefix, host) as url:
        page.goto(f"{url}?{query}")
        assert "logits" in sites_in(plot(page, "explain"))
        page.goto("about:blank")
    server.shutdown()
