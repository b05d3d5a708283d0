import struct
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import interp
from interp.plots import theme
from tests import chromium, tiny


@pytest.fixture
def kaleido():
    return pytest.importorskip("kaleido")


@chromium.needed
def test_a_large_heatmap_labels_every_token_literally_and_loads_no_remote_script(tmp_path, kaleido, monkeypatch):
    pages, generate = [], kaleido.PageGenerator.generate_index
    monkeypatch.setattr(kaleido.PageGenerator, "generate_index", lambda self: pages.append(generate(self)) or pages[-1])
    tokens = [*chromium.AWKWARD, "%{x}", *["the"] * 91]
    labels = theme.token_labels([*tokens, "\x07"], range(100))
    figure = theme.panels("$5 or $6", [""], height=600)
    theme.add_heatmap(figure, pd.DataFrame(np.eye(32, 100), columns=labels), "token", "layer", "effect")
    drawing = ElementTree.parse(interp.save_figure(figure, tmp_path / "new" / "figure.svg"))
    texts = {
        "".join(node.itertext()).translate({0x2068: None, 0x2069: None}) for node in drawing.iterfind(".//{*}text")
    }
    assert texts >= {"$5 or $6", "␇ (99)", *(f"{token} ({place})" for place, token in enumerate(tokens))}
    assert pages
    assert not any('src="http' in page for page in pages)


@chromium.needed
@pytest.mark.slow
def test_png_and_pdf_have_the_size_asked_for_and_leave_the_figure_alone(tmp_path, kaleido):
    figure = go.Figure(go.Bar(y=[1, 2]))
    png = interp.save_figure(figure, tmp_path / "a.PNG", width=300, height=200).read_bytes()
    assert (png[:4], struct.unpack(">II", png[16:24])) == (b"\x89PNG", (900, 600))
    assert interp.save_figure(figure, tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert figure.layout.width is None


def test_html_needs_no_extra_and_the_other_formats_name_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)
    result = interp.score(tiny.model(), interp.datasets.ioi()[:2])
    page = interp.save_figure(result, tmp_path / "a.html").read_text("utf-8")
    assert "Log-probability, answer minus foil" in page
    assert '"showSendToCloud": false' in page
    with pytest.raises(interp.InputError, match=r"install .\.\[export\]"):
        interp.save_figure(result, tmp_path / "a.png")


def test_a_missing_browser_is_explained(tmp_path, kaleido, monkeypatch):
    monkeypatch.setattr("choreographer.browsers.chromium.Chromium.find_browser", lambda **options: None)
    with pytest.raises(interp.InputError, match="needs Chrome or Chromium"):
        interp.save_figure(go.Figure(), tmp_path / "a.svg")


@pytest.mark.parametrize(
    ("figure", "name", "size", "message"),
    [
        (go.Figure(), "a.gif", {}, "Choose from: .png"),
        (go.Figure(), "a.html", {"width": 0}, "width must be"),
        (pd.DataFrame(), "a.html", {}, "not a DataFrame"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, figure, name, size, message):
    with pytest.raises(interp.InputError, match=message):
        interp.save_figure(figure, tmp_path / name, **size)
    assert not list(tmp_path.iterdir())
