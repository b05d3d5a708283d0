"""The explorer keeps one's work, says what each view shows, and works from the keyboard and behind a proxy."""

import http.client
import re
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import interp
from interp.explorer import app
from tests import chromium, tiny
from tests.explorer.driving import add, choose, click, done, expect, fill, opened, plot, rerun, type_sites
from tests.items import DIALOGUES, IOI

pytestmark = [chromium.needed, pytest.mark.slow, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]


def columns(page, name="sweep"):
    return plot(page, name).evaluate("p => p.data[0].x")


def test_work_outlives_a_reload_an_edit_and_the_tab(browser):
    with opened(browser, tiny.fresh(), IOI[:3]) as page:
        done(page, "tokens")
        choose(page, "metric", "prob_diff")
        page.click("#sweep")
        click(page, "sweep", last := len(columns(page)) - 1, 1)
        add(page, "sweep", f"resid_pre.1@{last}")
        type_sites(page, "['head.0.1@last', 'mlp_out.2']")
        expect(page.locator("#sites")).to_contain_text("mlp_out.2")
        page.click("#joint")
        findings = {name: done(page, name).locator(".finding").text_content() for name in ("sweep", "heads", "joint")}
        page.fill("#clean", edited := IOI[0].clean + "o")
        page.wait_for_function("text => decodeURIComponent(location.hash).includes(text)", arg=edited)
        other = browser.new_page()
        other.goto(page.url)
        page.reload()
        for tab in (page, other):
            for name, finding in findings.items():
                expect(done(tab, name).locator(".finding")).to_have_text(finding)
                expect(tab.locator(f"#{name}-stale")).to_be_visible()
            expect(tab.locator("#clean")).to_have_value(edited)
            expect(tab.locator("#sweep-add")).to_have_text(f"Add resid_pre.1@{last}")
            expect(tab.locator("#sites input:checked")).to_have_count(3)
        other.goto(page.url[:-30])
        expect(other.locator("main > .mistake")).to_contain_text("could not be read")
        other.close()


def test_views_are_kept_as_figures_tables_and_results_in_a_report(browser, tmp_path):
    pytest.importorskip("kaleido")
    with opened(browser, tiny.fresh(), IOI[:2], out=tmp_path) as page:
        done(page, "tokens")
        page.click("#sweep")
        click(page, "sweep", 3, 1)
        files = {}
        for way in ("svg", "pdf", "csv"):
            with page.expect_download(timeout=120_000) as download:
                page.click(f"#sweep-{way}")
            files[way] = download.value.path()
        expected = interp.sweep(tiny.model(), IOI[:1])
        assert files["pdf"].read_bytes().startswith(b"%PDF")
        assert "rgb(0, 158, 115)" not in files["svg"].read_text()
        assert pd.read_csv(files["csv"])["effect"].tolist() == pytest.approx(
            expected.table["effect"].tolist(), abs=1e-5
        )
        for number, name in enumerate(("sweep", "heads"), 1):
            done(page, name).locator(f"#{name}-save").click()
            expect(page.locator("#kept-status")).to_contain_text(f"{number}-{name}")
        with page.expect_download() as download:
            page.click("#report")
        assert interp.open_result(tmp_path / "1-sweep").finding() == expected.finding()
        assert "2-heads" in download.value.path().read_text()


def test_a_long_sweep_of_one_pair_shows_its_progress_and_stops(browser, monkeypatch):
    monkeypatch.setattr("interp.methods.patching.sweep.ROWS_PER_PART", 20)
    rest = " went to the store" * 100
    with opened(browser, tiny.fresh()) as page:
        fill(page, {"clean": f"Dan{rest}", "corrupt": f"Laura{rest}", "answer": "to"})
        page.click("#sweep")
        expect(page.locator("#sweep-card .progress")).to_contain_text(re.compile(r"[1-9]\d?%"))
        (ticket,) = (
            queued for (_, name), queued in page.server.app.extensions["queue"]._tickets.items() if name == "sweep"
        )
        page.click("#sweep-stop")
        expect(page.locator("#sweep-card .caution")).to_contain_text("Stopped")
        assert type(ticket.future.exception(60)).__name__ == "CancelledError"
        assert ticket.done < 1


def test_a_dialogues_cell_is_in_view_is_described_and_keeps_its_place_in_the_others(browser):
    model, pairs = tiny.model("llama"), DIALOGUES[:5]
    aligned = interp.tokens(model, pairs[1]).table.dropna(subset=["position_clean", "position_corrupt"])
    after = aligned[aligned["spans"].str.contains("suffix")].iloc[0]
    with opened(browser, tiny.fresh("llama"), pairs) as page:
        done(page, "tokens")
        choose(page, "picked", pairs[1].id)
        expect(page.locator("#tokens-settings")).to_contain_text(pairs[1].clean[:20])
        page.click("#sweep")
        assert columns(page)[0].endswith("shared tokens")
        column = next(n for n, label in enumerate(columns(page)) if label.endswith(f"({after['position_corrupt']})"))
        assert column < 10
        assert "edit" in plot(page, "sweep").evaluate("p => p.layout.shapes.map(shape => shape.name)")
        click(page, "sweep", column, 1)
        for name in ("attention", "lens"):
            expect(done(page, name).locator(".finding")).to_contain_text(f"(position {after['position_clean']})")
        add(page, "sweep", f"resid_pre.1@{after['position_corrupt']}")

        choose(page, "picked", pairs[2].id)
        expect(page.locator("#tokens-settings")).to_contain_text(pairs[2].clean[:20])
        page.click("#rest")
        expected = interp.patch(model, pairs[3:], "resid_pre.1@suffix:first")
        expect(done(page, "rest").locator(".finding")).to_have_text(expected.finding())
        assert rerun(page, "rest").table["id"].tolist() == [pair.id for pair in pairs[3:]]
        expect(page.locator("#rest-card")).to_contain_text("is patched as resid_pre.1@suffix:first")
        click(page, "sweep", column + 1, 1)
        add(page, "sweep", f"resid_pre.1@{after['position_corrupt'] + 1}")
        page.click("#rest")
        expect(page.locator("#rest-card .mistake")).to_contain_text("no such place")


def test_a_card_names_its_settings_and_is_marked_when_they_change(browser):
    with opened(browser, tiny.fresh(), IOI[:2]) as page:
        done(page, "tokens")
        page.click("#sweep")
        expect(done(page, "sweep").locator(".settings")).to_contain_text("direction sufficiency · metric logp")
        choose(page, "direction", "necessity")
        expect(page.locator("#sweep-stale")).to_be_visible()
        expect(page.locator("#tokens-stale")).to_be_hidden()
        page.click("#sweep")
        expect(page.locator("#sweep-settings")).to_contain_text("direction necessity")
        expect(page.locator("#sweep-stale")).to_be_hidden()


def test_mistakes_in_the_form_are_told_in_its_words_and_a_lost_server_is_too(browser):
    mistakes = {
        ("", "to", ""): "Fill in: corrupt text.",
        ("Laura went", "to", "to"): "The answer and the foil are the same",
        ("Laura went", '["Paris",', ""): "The answer starts like a list",
    }
    with opened(browser, tiny.model()) as page:
        for (corrupt, answer, foil), message in mistakes.items():
            fill(page, {"clean": "Dan went", "corrupt": corrupt, "answer": answer, "foil": foil})
            page.click("#sweep")
            expect(page.locator("#sweep-card .mistake")).to_contain_text(message)
        type_sites(page, "haed.1")
        expect(page.locator("#typed-status")).to_contain_text('Unknown site "haed"')
        page.route("**/_dash-*", lambda route: route.abort())
        page.click("#read")
        expect(page.locator("#gone")).to_contain_text("does not answer")


def test_pairs_are_pasted_or_chosen_and_explored_from_the_keyboard(browser, tmp_path):
    with opened(browser, tiny.fresh()) as page:
        page.get_by_text("Load or paste pairs").press("Enter")
        page.fill("#pasted", "clean\tcorupt\na\tb")
        page.press("#paste", "Enter")
        expect(page.locator("#loading-status")).to_contain_text('no column "corrupt"')
        page.fill("#pasted", "Clean\tCorrupt\tAnswer\nDan went\tLaura went\tto\nDan gave\tKevin gave\ta")
        page.press("#paste", "Enter")
        expect(page.locator("#clean")).to_have_value("Dan went")
        page.set_input_files("#upload input", IOI[:3].save(tmp_path / "pairs.xlsx"))
        expect(page.locator("#clean")).to_have_value(IOI[0].clean)
        expect(page.locator("#tokens-settings")).to_contain_text(IOI[0].clean[:20])
        page.press("#clean", "Control+Enter")
        lead = interp.sweep(tiny.model(), IOI[:1])._leading_row
        plot(page, "sweep")
        (figure := page.locator("#sweep-card .figure")).press("ArrowLeft")
        expect(page.locator("#sweep-add")).to_have_text(f"Add resid_pre.{lead['layer']}@{lead['position']}")
        page.wait_for_function(
            "document.querySelector('#sweep-card .js-plotly-plot').layout.shapes.at(-1).name == 'pick'"
        )
        figure.press("ArrowLeft")
        expect(page.locator("#sweep-add")).to_have_text(
            f"Add {(site := f'resid_pre.{lead.layer}@{lead.position - 1}')}"
        )
        figure.press("Enter")
        expect(page.locator("#sites")).to_have_text(site)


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
def test_in_a_notebook_it_shows_itself_and_works_through_a_forwarded_port_or_dashs_proxy(browser, monkeypatch, host):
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
        page = browser.new_page()
        page.goto(f"{url}?{query}")
        done(page, "tokens")
        page.click("#sweep")
        assert len(columns(page)) > 5
        page.close()
    server.shutdown()


def test_with_a_basis_a_cell_opens_its_features(browser):
    basis = {0: np.eye(32)[:20]}
    with opened(browser, tiny.fresh(), IOI[:2], basis=basis) as page:
        done(page, "tokens")
        page.click("#sweep")
        click(page, "sweep", last := len(columns(page)) - 1, 1)
        options = {"at": last, "method": "attribution", "verify": 12, "basis": basis}
        expect(done(page, "features").locator(".finding")).to_have_text(
            interp.sweep(tiny.model(), IOI[0], "resid_post", **options).finding()
        )
        expect(page.locator("#features-card tbody tr")).to_have_count(12)
        click(page, "sweep", last, 2)
        expect(page.locator("#features-card .mistake")).to_contain_text("no basis for resid_pre.2")
