"""Figures at a paper's sizes, and the report on paper and on a phone, as a browser draws them."""

from xml.etree import ElementTree

import pandas as pd
import plotly.io
import pytest

import interp
from interp.plots import theme
from interp.plots.graph import Edge, Node, draw_graph
from interp.plots.layout import fitted, with_vector_cells
from interp.plots.shading import Shaded, add_shaded_tokens
from tests import chromium, tiny
from tests.every_probe import PROBES, shared_result
from tests.items import DIALOGUES, GARDEN, IOI
from tests.plots import text_boxes

pytestmark = [chromium.needed, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]


def found(model, pairs):
    return interp.localize(model, pairs, k=1, direction=["necessity", "sufficiency"], controls=1)


CROWDED = {
    "tokens": lambda model: interp.sweep(model, DIALOGUES[:1]),
    "anchors": lambda model: interp.sweep(model, DIALOGUES[:8], ["resid_post", "mlp_out"]),
    "neurons": lambda model: interp.sweep(model, IOI[:2], "neuron", method="attribution"),
    "doses": lambda model: interp.patch(model, IOI[:3], "mlp_out.1", replace_with=interp.Add([1] * 32, [-1, 0, 1])),
    "texts": lambda model: interp.generate(model, DIALOGUES[:8], "mlp_out.1"),
    "lens": lambda model: interp.logit_lens(model, IOI[0].clean + "\n" + "\n".join(chromium.AWKWARD)),
    "heads": lambda model: interp.attention(model, IOI[0], 1),
    "six panels": lambda model: interp.transfer(
        model, {"a long name": found(model, IOI[:4])}, {"b": IOI[4:6], "c": IOI[6:8]}
    ),
    "shaded": lambda model: interp.surprisal(model, " ".join([*chromium.AWKWARD, *(pair.clean for pair in IOI)])),
    "interaction": lambda model: interp.compare(
        *(interp.sweep(model, GARDEN[:16].to_pairs(f"{kind}_comma", kind, "verb")) for kind in ("plain", "ambiguous"))
    ),
    "places": lambda model: interp.circuit(model, IOI[:4], edges=10, steps=1, at=["edit", "last"]).graph(200),
    "graph": lambda model: interp.circuit(model, IOI[:4], edges=10, steps=1).graph(200),
}


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser):
    return text_boxes.page_for_figures(browser)


@pytest.mark.parametrize("name", PROBES | CROWDED)
@pytest.mark.slow
def test_no_text_overlaps_is_cut_or_is_too_small(page, name):
    result = shared_result(name) if name in PROBES else CROWDED[name](tiny.model("llama"))
    for width in (317, 662):
        assert text_boxes.faults(page, result, width) == []


def test_a_set_height_is_kept_or_else_is_warned_of(page, tmp_path):
    assert text_boxes.faults(page, interp.sweep(tiny.model(), IOI[:2], "head", at="all"), 320, 260) == []
    with pytest.warns(interp.InterpWarning, match="needs a height of"):
        interp.save_figure(CROWDED["texts"](tiny.model()), tmp_path / "a.html", width=320, height=260)


def test_the_check_finds_text_that_does_overlap(page, monkeypatch):
    monkeypatch.setattr(text_boxes, "fitted", lambda figure, width, height: figure.update_layout(width=width))
    assert text_boxes.faults(page, CROWDED["six panels"](tiny.model()), 317)


@pytest.mark.slow
def test_a_column_is_vector_art_of_its_width_with_text_of_seven_points(tmp_path):
    pytest.importorskip("kaleido")
    result = interp.sweep(tiny.model(), IOI[:2], "head", at="all")
    drawing = ElementTree.parse(interp.save_figure(result, tmp_path / "a.svg", size="column")).getroot()
    assert float(drawing.get("width")) == pytest.approx(3.3 * 96, abs=1)
    assert not drawing.findall(".//{*}image")
    (paper,) = text_boxes.printed_pages(interp.save_figure(result, tmp_path / "a.pdf", size="column"))
    assert paper.width == pytest.approx(3.3 * 72, abs=2)
    assert 7 <= min(paper.font_sizes) < 7.5


def test_the_largest_cells_each_keep_their_name_and_their_interval_in_a_column():
    figure = CROWDED["neurons"](tiny.model("llama")).figure()
    (points,), column = figure.data, fitted(figure, 317)
    assert len(points.x) == 30
    assert column.layout.yaxis.ticktext == points.x
    assert (column.data[0].x, column.data[0].error_x.array) == (points.y, points.error_y.array)


@pytest.mark.slow
def test_twelve_heads_and_a_long_text_fit_a_column_of_a_page(page, monkeypatch):
    heads = interp.attention(tiny.model("llama"), IOI[0], 1)
    # The tiny model has four heads in a layer.
    thrice = pd.concat([heads.table.assign(unit=heads.table["unit"] + shift) for shift in (0, 4, 8)], ignore_index=True)
    monkeypatch.setattr(type(heads), "table", thrice)
    surprisal = interp.surprisal(tiny.model("llama"), " ".join(pair.clean for pair in IOI[:6]))
    assert len(heads.figure().data) == 12
    for figure in (heads.figure(), surprisal.text_figure()):
        assert text_boxes.faults(page, figure, 317) == []
        assert fitted(figure, 317).layout.height <= 8.5 * 96


def test_a_figure_that_is_higher_than_a_page_is_warned_of(tmp_path):
    figure = add_shaded_tokens(theme.panels("", [""]), [Shaded("", [" word"] * 600, [1] * 600)], "value")
    with pytest.warns(interp.InterpWarning, match="more than a page holds"):
        interp.save_figure(figure, tmp_path / "a.html", size="column")


def test_a_heatmap_that_was_read_from_json_is_drawn_as_the_original_is():
    figure = shared_result("attention").figure()
    assert "bdata" in figure.to_json()
    reread = plotly.io.from_json(figure.to_json())
    assert with_vector_cells(reread).layout.shapes == with_vector_cells(figure).layout.shapes
    assert len(with_vector_cells(fitted(reread, 317)).layout.shapes) > 2


@pytest.mark.slow
def test_a_click_near_the_rim_of_a_graphs_node_gives_its_name(browser):
    nodes = [Node("head.0.1@3", "0.1", 0, 0), Node("logits", "a long answer", 0, 1)]
    figure = draw_graph(nodes, [Edge("head.0.1@3", "logits", 1)], [], title="")
    page = text_boxes.page_for_figures(browser)
    draw = """async figure => {
        const plot = await Plotly.newPlot(document.body.appendChild(document.createElement("div")), JSON.parse(figure));
        plot.on("plotly_click", click => { window.clicked = click.points[0].customdata; });
    }"""
    page.evaluate(draw, figure.to_json())
    box = page.locator(".barlayer .point path").last.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.wait_for_selector(".hovertext")
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    assert page.wait_for_function("window.clicked").json_value() == "logits"


def wide_table(model, chunk):
    values = {f"value_{n}": -1.2345e-05 * (n + 1) for n in range(16)}
    return [{"id": pair.id, **{name: value * len(pair.clean) for name, value in values.items()}} for pair in chunk]


BEYOND = """width => [...document.querySelectorAll("main :is(svg.main-svg, p, dd, .scroll)")]
    .filter(node => node.getBoundingClientRect().right > width + 1).map(node => node.outerHTML.slice(0, 80))"""
ALL_DRAWN = """width => [...document.querySelectorAll(".figure")]
    .every(node => node.querySelector("svg")?.getAttribute("width") == width)"""


@pytest.mark.slow
def test_the_report_fits_a_phone_and_prints_on_a4_with_whole_numbers_at_seven_points(browser, tmp_path):
    for name in ("tokens", "six panels", "texts"):
        CROWDED[name](tiny.model("llama")).save(tmp_path / name)
    interp.run_probe(wide_table, tiny.model(), IOI[:3], values=[f"value_{n}" for n in range(16)], out=tmp_path / "wide")
    page, _, errors = chromium.watched(browser)
    page.goto(interp.report(tmp_path).as_uri())
    for window, figure in ((360, 317), (1280, 880)):
        page.set_viewport_size({"width": window, "height": 800})
        page.wait_for_function(ALL_DRAWN, arg=figure)
        assert page.evaluate("document.documentElement.scrollWidth") <= window
        assert page.evaluate(BEYOND, window) == []
    page.pdf(path=tmp_path / "report.pdf", prefer_css_page_size=True)
    papers = text_boxes.printed_pages(tmp_path / "report.pdf")
    assert {round(paper.width) for paper in papers} == {595}
    # A browser would shrink the pages if anything were too wide for them.
    assert min(size for paper in papers for size in paper.font_sizes) >= 7
    printed = "\n".join(paper.text for paper in papers)
    numbers = page.locator(".on-screen td.number span").all_text_contents()
    assert len(numbers) > 16 * 3
    assert [number for number in numbers if number not in printed] == []
    assert errors == []
