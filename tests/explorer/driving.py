"""Serving the explorer, and using it in a browser."""

import json
from contextlib import contextmanager
from threading import Thread
from urllib.parse import quote

import numpy as np
import pytest

from interp.explorer.app import OUT, address_of, build, listen

pytest.importorskip("dash")
expect = pytest.importorskip("playwright.sync_api").expect
TEXTS = ["Dan went to the store.", "Laura gave a <b>ring</b> to Kevin.", "When Alice went, Peter gave a book."]
# What the page does unless it is told otherwise.
NECESSITY = {"direction": "necessity"}


@contextmanager
def serving(*source, port=0, out=OUT, **options):
    server = listen(app := build(*source, out=out, **options), port)
    server.url, server.out = address_of(app, server.port), out
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def visit(page, server, **state):
    """Open the page. With a `state`, such as pane="heatmap", it opens on that, and computes nothing yet."""
    page.goto(server.url + (f"#{quote(json.dumps({'picked': 0} | state))}" if state else ""))
    page.wait_for_selector("aside")
    return page


def fill(page, texts):
    for name, text in texts.items():
        page.fill(f"#{name}", text)


def type_sites(page, text):
    page.fill("#typed", text)
    page.press("#typed", "Enter")


def choose(page, menu, value):
    page.click(f"#{menu}")
    page.get_by_role("option", name=value).first.click()


def open_pane(page, name):
    page.locator("#pane").get_by_text(name).click()


def wait_for_address(page, text):
    page.wait_for_function("text => decodeURIComponent(location.hash).includes(text)", arg=text)


def done(page, name):
    expect(card := page.locator(f"#{name}-card")).to_have_attribute("data-state", "done")
    return card


def plot(page, name):
    expect(done(page, name).locator(".hm image, .bars .point").first).to_be_attached()
    return page.locator(f"#{name}-card .js-plotly-plot")


def drawn(page, name, axis):
    return np.array(
        plot(page, name).evaluate(f"p => Array.from(p._fullData[0].{axis}, v => v.length ? [...v] : v)"), float
    )


def sites_in(figure):
    """The sites of a figure's bars or boxes."""
    return figure.evaluate("p => p.data.at(-1).customdata")


def click_at(figure, x, y):
    figure.scroll_into_view_if_needed()
    place = """(p, [x, y]) => { const {xaxis: a, yaxis: b} = p._fullLayout;
        return {x: a._offset + a.l2p(x), y: b._offset + b.l2p(y)} }"""
    figure.hover(position=(position := figure.evaluate(place, [x, y])))
    expect(figure.locator(".hovertext").first).to_be_attached()
    figure.click(position=position)


def click(page, name, x, y):
    click_at(plot(page, name), x, y)


def click_node(figure, node):
    middle = """(p, node) => { const {customdata, base, x, y} = p.data.at(-1), i = customdata.indexOf(node);
        return [base[i] + x[i] / 2, y[i]] }"""
    click_at(figure, *figure.evaluate(middle, node))


def selected(page, site):
    """Wait until the side of the page shows this site."""
    expect(page.locator("#node-card pre")).to_contain_text(f"'{site}'")
    return done(page, "node")


def add(page, site):
    selected(page, site)
    page.click("#add")
    expect(page.locator("#sites")).to_contain_text(site)


def rerun(page, name, **given):
    """The result of the Python that a card shows. `given` has what the explorer was given, such as its texts."""
    script = done(page, name).locator("pre").text_content()
    for name in given:
        script = script.replace(f"{name} = ...", "")
    exec(script, given)
    return given["result"]
