"""Only whoever has the printed address gets an answer from the explorer."""

import re
from contextlib import contextmanager
from http.client import HTTPConnection
from threading import Thread
from urllib.parse import quote, urlsplit

import pytest

import interp
from interp.explorer import app as explorer
from tests import chromium, tiny
from tests.items import IOI

pytest.importorskip("dash")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    interp.score(tiny.model(), IOI[:2], out=(folder := tmp_path_factory.mktemp("saved")) / "scores")
    return folder


@contextmanager
def serving(source, *pairs, port=0):
    server = explorer.listen(app := explorer.build(source, *pairs), port)
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield app, urlsplit(explorer.address_of(app, server.port))
    finally:
        server.shutdown()
        server.server_close()


def answer(address, path, method="GET"):
    connection = HTTPConnection(address.hostname, address.port)
    connection.request(method, path)
    response = connection.getresponse()
    return response.status, response.read().decode(errors="replace"), dict(response.headers)


@pytest.mark.parametrize("of_a_model", [True, False])
def test_no_route_answers_without_the_token(saved, of_a_model):
    with serving(*([tiny.model(), IOI[:2]] if of_a_model else [saved])) as (app, address):
        token = address.query.removeprefix("token=")
        status, page, headers = answer(address, f"/?{address.query}")
        assert (status, headers["Referrer-Policy"], "Set-Cookie" in headers) == (200, "same-origin", False)
        files = re.findall(rf'(?:src|href)="\./{token}(/[^"?]+)', page)
        assert "/assets/explorer.js" in files
        assert {answer(address, f"/{token}{path}")[0] for path in [*files, "/_dash-layout"]} == {200}

        routes = [re.sub(r"<.*?>", "x", rule.rule) for rule in app.server.url_map.iter_rules()]
        assert "/_dash-update-component" in routes
        for path in [*routes, *files]:
            for asked in (path, f"{path}?token=", f"{path}?token={token[:-1]}", f"/{token}0{path}", f"/%C3%A9{path}"):
                for method in ("GET", "POST"):
                    status, text, _ = answer(address, asked, method)
                    assert (status, token in text) == (403, False), (method, asked)


def test_each_explorer_has_its_own_token_and_takes_a_pasted_address(saved):
    with serving(saved) as (_, first), serving(saved) as (_, second):
        statuses = [answer(asked, f"/?{given.query}")[0] for asked in (first, second) for given in (first, second)]
        assert statuses == [200, 403, 403, 200]
        assert answer(first, f"/?token={quote(first.geturl() + ' ')}")[0] == 200


def test_the_printed_address_has_the_token_also_behind_a_proxy(saved, monkeypatch, capsys):
    statuses = []

    def visit(server):
        printed = urlsplit(re.search(r"https://\S+", capsys.readouterr().out)[0])
        assert (printed.hostname, printed.path) == ("hub.invalid", f"/proxy/{server.port}/")
        for query in (printed.query, ""):
            statuses.append(server.app.test_client().get(f"/?{query}", headers={"Host": "hub.invalid"}).status_code)
        server.server_close()

    monkeypatch.setattr("werkzeug.serving.BaseWSGIServer.serve_forever", visit)
    interp.explore(saved, port=0, proxy="https://hub.invalid/proxy/{port}/")
    assert statuses == [200, 403]


@chromium.needed
@pytest.mark.slow
def test_a_frame_of_another_site_needs_no_cookie_and_a_tab_keeps_its_work_over_a_restart(page):
    from tests.explorer.driving import done, expect

    page.context.clear_cookies()
    with serving(tiny.model(), IOI[:2]) as (_, address):
        # To a browser, localhost and 127.0.0.1 are different sites.
        page.goto(f"http://localhost:{address.port}/")
        page.set_content(f'<iframe src="{address.geturl()}" width="1200" height="700"></iframe>')
        done(page.frame_locator("iframe"), "explain")
        page.goto(address.geturl())
        done(page, "attention")
        page.fill("#clean", "Work to keep")
        page.wait_for_function("decodeURIComponent(location.hash).includes('Work to keep')")
        assert page.context.cookies() == []
    with serving(tiny.model(), IOI[:2], port=address.port) as (_, restarted):
        page.click("#sweep")
        expect(page.locator("#gone")).to_contain_text("new token")
        page.reload()
        page.fill("[name=token]", restarted.geturl())
        page.press("[name=token]", "Enter")
        expect(page.locator("#clean")).to_have_value("Work to keep")
        done(page, "explain")
