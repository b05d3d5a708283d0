"""Seconds from a click in the explorer to the drawn figure, in headless Chromium.

python -m benchmarks.explorer [--model NAME] [--repeats N]
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from statistics import median
from time import perf_counter
from typing import Any
from urllib.parse import quote

from playwright.sync_api import Page, sync_playwright

import interp

FIELDS = ("clean", "corrupt", "answer", "foil")
DRAWN = """card => document.querySelector(
    `#${card}-card[data-state=done] :is(.hm image, .bars .point)`)?.getBoundingClientRect().width > 0"""
DONE = "text => document.querySelector('#node-card[data-state=done] pre')?.textContent.includes(text)"
NODE = """plot => {
    const {xaxis, yaxis} = plot._fullLayout, {customdata, base, x, y} = plot.data.at(-1);
    const box = plot.getBoundingClientRect();
    const i = customdata.findLastIndex(name => name.startsWith("head"));
    return [customdata[i], box.x + xaxis.l2p(base[i] + x[i] / 2), box.y + yaxis.l2p(y[i])];
}"""
LAST_COLUMN = """plot => {
    const {xaxis: x, yaxis: y} = plot._fullLayout, box = plot.getBoundingClientRect();
    const row = Math.floor(plot.data[0].y.length * 0.75);
    return [box.x + x._offset + x._length - 5, box.y + y._offset + y.l2p(row)];
}"""


def seconds_until_drawn(page: Page, start: float, cards: list[str]) -> dict[str, float]:
    seconds = {}
    for card in cards:
        page.wait_for_function(DRAWN, arg=card, polling=20)
        seconds[card] = perf_counter() - start
    return seconds


def clicked_at(page: Page, card: str, x: float, y: float) -> float:
    """Click once the figure has seen the pointer, and give the time of the click."""
    page.mouse.move(x, y)
    page.wait_for_selector(f"#{card}-card .hovertext")
    start = perf_counter()
    page.mouse.click(x, y)
    return start


def pressed(page: Page, button: str) -> float:
    page.wait_for_function("!document.querySelector('[data-state=busy]')")
    start = perf_counter()
    page.click(button)
    return start


def one_pair(page: Page, url: str, pair: Any) -> dict[str, float]:
    """A pair that the model has not seen: its graph, one of its heads, its heatmap, and a cell at its last token."""
    page.goto("about:blank")
    page.goto(url + "#" + quote(json.dumps({name: getattr(pair, name) for name in FIELDS})))
    seconds = seconds_until_drawn(page, pressed(page, "#explain"), ["explain"])
    page.wait_for_function(DRAWN, arg="attention")
    node, x, y = page.locator("#explain-card .js-plotly-plot").evaluate(NODE)
    start = clicked_at(page, "explain", x, y)
    page.wait_for_function(DONE, arg=node, polling=20)
    seconds["node"] = perf_counter() - start
    seconds |= seconds_until_drawn(page, pressed(page, "#sweep"), ["sweep", "components"])
    x, y = page.locator("#sweep-card .js-plotly-plot").evaluate(LAST_COLUMN)
    return seconds | seconds_until_drawn(page, clicked_at(page, "sweep", x, y), ["lens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    command = [sys.executable, "-u", "-m", "interp", "explore", "--model", options.model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as driver:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
            flags = ["--disable-gpu", "--disable-background-networking"]
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            page.set_default_timeout(120_000)
            first, *later = (one_pair(page, url, pair) for pair in interp.datasets.ioi()[: options.repeats + 1])
        finally:
            server.terminate()
    print("| view | first pair (s) | later pairs, median (s) | slowest (s) |\n| --- | --- | --- | --- |")
    for card, cold in first.items():
        seconds = [run[card] for run in later]
        print(f"| {card} | {cold:.2f} | {median(seconds):.2f} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
