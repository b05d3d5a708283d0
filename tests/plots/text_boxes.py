"""Where a browser draws each text of a figure, and how large the letters of a PDF are."""

import json
from itertools import combinations
from typing import NamedTuple

import pytest
from plotly.offline import get_plotlyjs

import interp
from interp.plots.layout import fitted, with_vector_cells

SMALLEST = 7 / 72 * 96
MEASURE = """async (figure) => {
    const plot = document.body.appendChild(document.createElement("div"));
    await Plotly.newPlot(plot, figure.data, figure.layout, {staticPlot: true});
    const frame = plot.querySelector("svg").getBoundingClientRect();
    const texts = [...plot.querySelectorAll("text")].filter((text) => text.textContent.trim()).map((text) => {
        const {left, right, top, bottom} = text.getBoundingClientRect();
        const size = parseFloat(getComputedStyle(text).fontSize);
        return [text.textContent, size, left - frame.left, top - frame.top, right - frame.left, bottom - frame.top];
    });
    const scales = [...plot.querySelectorAll(".cbfills")].map((bar) => bar.getBoundingClientRect().width);
    plot.remove();
    return [frame.width, frame.height, texts, scales];
}"""


def page_for_figures(browser):
    page = browser.new_page()
    page.add_script_tag(content=get_plotlyjs())
    return page


def faults(page, figure, width, height=None):
    """As `save_figure` draws it: each text that is too small, cut or over another, and each colour bar that is cut."""
    figure = figure.figure() if isinstance(figure, interp.Result) else figure
    drawn = json.loads(with_vector_cells(fitted(figure, width, height)).to_json())
    across, down, texts, scales = page.evaluate(MEASURE, drawn)
    assert texts
    texts = [box for box in texts if box[4] > box[2]]
    found = [f"small: {text}" for text, size, *_ in texts if size < SMALLEST]
    found += [f"cut: {text}" for text, _, a, b, c, d in texts if min(a, b) < -0.5 or c > across + 0.5 or d > down + 0.5]
    found += ["cut: a colour bar" for length in scales if length > across]
    # A box holds the room above and below a line's letters too.
    return found + [
        f"overlap: {first[0]} / {second[0]}"
        for first, second in combinations(texts, 2)
        if min(first[4], second[4]) - max(first[2], second[2]) > 1
        and min(first[5], second[5]) - max(first[3], second[3]) > 1
    ]


class Paper(NamedTuple):
    """A page of a PDF. Its width and the sizes of its upright letters are in points."""

    width: float
    font_sizes: set[float]
    text: str


def printed_pages(path):
    extract_pages = pytest.importorskip("pdfminer.high_level").extract_pages

    def leaves(part):
        return [leaf for member in part for leaf in leaves(member)] if hasattr(part, "__iter__") else [part]

    papers = []
    for page in extract_pages(path):
        letters = [leaf for leaf in leaves(page) if hasattr(leaf, "get_text")]
        sizes = {letter.size for letter in letters if getattr(letter, "upright", False)}
        papers.append(Paper(page.width, sizes, "".join(letter.get_text() for letter in letters)))
    return papers
