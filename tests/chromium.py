"""Headless Chromium, for the tests of pages."""

import shutil
from contextlib import contextmanager

import pytest

AWKWARD = ["<script>alert(1)</script>", "<b>bold</b>", "$x$", "<|endoftext|>", "🙂", "שלום", "&amp;"]
needed = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@contextmanager
def launched():
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def watched(browser):
    """A new tab, with the addresses that it asks for, and its script errors and dialogs."""
    page = browser.new_page(viewport={"width": 1400, "height": 1200})
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    return page, requests, faults
