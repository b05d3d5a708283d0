from html import unescape

import numpy as np
import pandas as pd
import pytest

from interp.plots import theme


@pytest.mark.parametrize("text", ["<script>", "<b>", "$x$", "<|endoftext|>", "%{x}", "&lt;", "🙂"])
def test_literal_text_holds_nothing_that_plotly_acts_on_and_reads_back(text):
    shown = theme.literal(text)
    assert not any(mark in shown for mark in ("<", "$", "%{"))
    assert unescape(shown) == text


def test_repeated_blank_and_right_to_left_tokens_get_labels_of_their_own():
    labels = theme.token_labels([" the", " the", " ", "\n", "שלום"], range(5))
    assert labels == ["the (0)", "the (1)", "␣ (2)", "↵ (3)", "\u2068שלום\u2069 (4)"]


def test_heatmaps_share_one_scale_centred_on_zero_and_do_not_stretch_over_missing_layers():
    figure = theme.panels("", ["a", "b"])
    for row in (1, 2):
        theme.add_heatmap(figure, pd.DataFrame(np.eye(3) * row, index=[0, 1, 11]), "head", "layer", "nats", row)
    assert [trace.coloraxis for trace in figure.data] == ["coloraxis"] * 2
    assert (figure.layout.coloraxis.cmid, figure.layout.coloraxis.colorbar.title.text) == (0, "nats")
    assert (figure.layout.yaxis.type, figure.data[0].y) == ("category", (0, 1, 11))


def test_whiskers_span_the_interval_and_series_differ_in_shape_with_one_legend_entry_each():
    figure = theme.panels("", ["a", "b"], across=True)
    frame = pd.DataFrame({"y": [2.0], "y_low": [1.5], "y_high": [4.0]})
    for index, name, col in ((0, "chosen", 1), (1, "random", 1), (0, "chosen", 2)):
        theme.add_points(figure, frame, ["k"], "y", name, index, col=col)
    assert (figure.data[0].error_y.arrayminus, figure.data[0].error_y.array) == ((0.5,), (2.0,))
    assert [(t.showlegend, t.marker.symbol) for t in figure.data] == [(True, 0), (True, 1), (False, 0)]


def test_a_colour_takes_a_numpy_opacity():
    assert theme.colour(0, np.float64(0.5)) == "rgba(0, 114, 178, 0.5)"
