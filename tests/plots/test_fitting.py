"""Figures at a paper's sizes, and the report on paper, as a browser draws them."""

import re
from xml.etree import ElementTree

import pytest

import interp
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
    drawing = ElementTree.parse(path := interp.save_figure(result, tmp_path / "a.svg", size="column")).getroot()
    assert float(drawing.get("width")) == pytest.approx(3.3 * 96, abs=1)
    assert not drawing.findall(".//{*}image")
    assert min(map(float, re.findall(r"font-size: ([\d.]+)px", path.read_text()))) >= 7 / 72 * 96
    box = re.search(
        rb"/MediaBox \[0 0 ([\d.]+)", interp.save_figure(result, tmp_path / "a.pdf", size="column").read_bytes()
    )
    assert float(box[1]) == pytest.approx(3.3 * 72, abs=2)


@pytest.mark.slow
def test_the_report_prints_on_a4_with_nothing_cut(browser, tmp_path):
    for name in ("tokens", "six panels", "texts"):
        CROWDED[name](tiny.model("llama")).save(tmp_path / name)
    interp.score(tiny.model(), DIALOGUES, out=tmp_path / "score")
    width = int((210 - 2 * 14) / 25.4 * 96)
    page = browser.new_page(viewport={"width": width, "height": 1000})
    page.goto(interp.report(tmp_path).as_uri())
    page.wait_for_function("[...document.querySelectorAll('.figure')].every(node => node.querySelector('svg'))")
    page.emulate_media(media="print")
    beyond = """width => [...document.querySelectorAll("main :is(svg.main-svg, table, p, dd, .scroll, .figure)")]
        .filter(node => node.getBoundingClientRect().right > width + 1
            || (node.matches("div") && node.scrollHeight > node.clientHeight + 1))
        .map(node => node.outerHTML.slice(0, 80))"""
    assert page.evaluate(beyond, width) == []
    assert re.search(rb"/MediaBox \[0 0 59[45]\.\d* 84[12]", page.pdf(prefer_css_page_size=True))
