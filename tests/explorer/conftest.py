"""One browser and one explorer serve the tests of this folder. Each test has a tab of its own."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests import chromium, tiny
from tests.items import IOI

_running = ExitStack()


@cache
def _window():
    """Its tabs share a cache, so the page's scripts are fetched and compiled once."""
    _running.callback(_window.cache_clear)
    browser = _running.enter_context(chromium.launched())
    # Without a graphics card, every frame of an animation costs the processor time.
    return browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")


@cache
def _explorer():
    from tests.explorer.driving import TEXTS, serving

    _running.callback(_explorer.cache_clear)
    return _running.enter_context(serving(tiny.fresh(), IOI[:4], out=tiny.temporary_folder(), texts=TEXTS))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """The browser's event loop must not be running in other folders' tests, which start their own."""
    if nextitem is None or nextitem.path.parent != item.path.parent:
        _running.close()


@pytest.fixture
def explorer():
    """An explorer of the tiny GPT-2, with the first four pairs of IOI."""
    return _explorer()


@pytest.fixture
def page():
    """An empty tab, in which no script may fail, and which may ask for nothing from outside this machine."""
    window, requests, faults = _window(), [], []
    page = window.new_page()
    window.on("request", note_request := lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    yield page
    window.remove_listener("request", note_request)
    for tab in window.pages:
        tab.close()
    assert not faults
    local = ("http://127.0.0.1:", "http://localhost:", "data:", "blob:")
    assert [asked for asked in requests if not asked.startswith(local)] == []
