"""Opening the explorer in a browser, and using it."""

from contextlib import contextmanager
from threading import Thread

import numpy as np
import pytest

from interp.explorer.app import address_of, build, listen
from tests import chromium

pytest.importorskip("dash")
expect = pytest.importorskip("playwright.sync_api").expect


@contextmanager
def opened(browser, *source, **options):
    server = listen(app := build(*source, **options), 0)
    Thread(target=server.serve_forever, daemon=True).start()
    page, requests, faults = chromium.watched(browser)
    page.server = server
    try:
        page.goto(address_of(app, server.port))
        page.wait_for_selector("aside")
        yield page
    finally:
        page.close()
        server.shutdown()
    assert not faults
    local = (f"http://127.0.0.1:{server.port}/", "data:", "blob:")
    assert [asked for asked in requests if not asked.startswith(local)] == []


def fill(page, texts):
    for name, text in texts.items():
        page.fill(f"#{name}", text)


def type_sites(page, text):
    page.fill("#typed", text)
    page.press("#typed", "Enter")


def choose(page, menu, value):
    page.click(f"#{menu}")
    page.get_by_role("option", name=value).first.click()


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


def click(page, name, x, y):
    (figure := plot(page, name)).scroll_into_view_if_needed()
    place = """(p, [x, y]) => { const {xaxis: a, yaxis: b} = p._fullLayout;
        return {x: a._offset + a.l2p(x), y: b._offset + b.l2p(y)} }"""
    figure.hover(position=(position := figure.evaluate(place, [x, y])))
    expect(figure.locator(".hovertext")).to_be_attached()
    figure.click(position=position)


def add(page, name, site):
    expect(button := page.locator(f"#{name}-add")).to_have_text(f"Add {site}")
    button.click()
    expect(page.locator("#sites")).to_contain_text(site)


def rerun(page, name):
    """The result of the Python that a card shows."""
    exec(done(page, name).locator("pre").text_content(), names := {})
    return names["result"]
