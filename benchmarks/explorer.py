"""Seconds from a click in the explorer to the drawn figure, in headless Chromium.

python benchmarks/explorer.py [--model NAME] [--repeats N]
"""

import argparse
import re
import shutil
import subprocess
import sys
from statistics import median
from time import perf_counter
from typing import Any

from playwright.sync_api import Page, sync_playwright

import interp

DRAWN = """card => document.querySelector(
    `#${card}-card[data-state=done] :is(.hm image, .bars .point)`)?.getBoundingClientRect().width > 0"""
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


def one_pair(page: Page, pair: Any) -> dict[str, float]:
    """A pair that the model has not seen: its residual heatmap, and then a cell at its last token."""
    page.reload()
    for name in ("clean", "corrupt", "answer", "foil"):
        page.fill(f"#{name}", getattr(pair, name))
    page.hover("#sweep")
    page.wait_for_load_state("networkidle")
    start = perf_counter()
    page.click("#sweep")
    seconds = seconds_until_drawn(page, start, ["sweep"])
    x, y = page.locator("#sweep-card .js-plotly-plot").evaluate(LAST_COLUMN)
    page.mouse.move(x, y)
    page.wait_for_selector("#sweep-card .hovertext")
    start = perf_counter()
    page.mouse.click(x, y)
    return seconds | seconds_until_drawn(page, start, ["heads", "neurons", "lens", "attention"])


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
            page = browser.new_page(viewport={"width": 1400, "height": 1200})
            page.set_default_timeout(120_000)
            page.goto(url)
            first, *later = (one_pair(page, pair) for pair in interp.datasets.ioi()[: options.repeats + 1])
        finally:
            server.terminate()
    print("| view | first pair (s) | later pairs, median (s) | slowest (s) |\n| --- | --- | --- | --- |")
    for card, cold in first.items():
        seconds = [run[card] for run in later]
        print(f"| {card} | {cold:.2f} | {median(seconds):.2f} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
