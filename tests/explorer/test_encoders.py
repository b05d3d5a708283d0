"""The explorer of a masked model and of an encoder-decoder."""

import numpy as np
import pytest

import interp
from tests import chromium, tiny_encoders
from tests.explorer.driving import (
    NECESSITY,
    add,
    choose,
    click,
    done,
    drawn,
    expect,
    open_pane,
    plot,
    selected,
    serving,
    sites_in,
    visit,
)
from tests.items import BLANKS, IOI

pytestmark = [chromium.needed, pytest.mark.slow, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]


def effects(model, pair, site, **options):
    table = interp.sweep(model, pair, site, at="each", **NECESSITY, **options).table
    table = table[table["paired_by"] == "position"] if "paired_by" in table else table
    return table.pivot(index="layer", columns="position", values="effect")


def test_bert_opens_on_the_heatmap_and_a_prompt_without_an_answer_gets_its_top_token(page):
    model = tiny_encoders.loaded("bert")
    with serving(model, BLANKS[1:]) as explorer:
        visit(page, explorer)
        np.testing.assert_allclose(drawn(page, "sweep", "z"), effects(model, BLANKS[1], "resid_pre"), atol=1e-5)
        expect(page.locator("#explain")).to_be_hidden()
        expect(done(page, "node")).to_contain_text("The blank, with it patched")
        click(page, "sweep", 1, 1)
        selected(page, "resid_pre.1@1")
        expect(done(page, "lens")).to_contain_text("(position 1) the model predicts")

        page.click("#new")
        page.fill("#clean", "Dan went ___ the store")
        page.press("#clean", "Enter")
        top = interp.logit_lens(model, "Dan went ___ the store").summary()["prediction"].iloc[-1]
        expect(page.locator("#sweep-card .marked")).to_contain_text("dan went [MASK] the store")
        expect(page.locator("#sweep-card .marked")).to_contain_text(top.strip())
        open_pane(page, "Tokens")
        expect(done(page, "tokens").locator(".clean .bits").last).not_to_be_empty()


def test_a_masked_model_whose_stream_is_a_sum_opens_on_its_graph(page):
    model = tiny_encoders.loaded("modernbert")
    with serving(model, BLANKS[:1]) as explorer:
        visit(page, explorer)
        expected = interp.explain(model, BLANKS[0], nodes=20, edges=40).nodes["name"]
        assert set(sites_in(plot(page, "explain"))) == {*expected, "logits"}
        done(page, "node")


def test_an_encoder_decoder_has_a_heatmap_for_each_stack_whose_cells_can_be_patched_together(page):
    model = tiny_encoders.loaded("flan_t5")
    with serving(model, IOI[:1]) as explorer:
        visit(page, explorer)
        np.testing.assert_allclose(drawn(page, "sweep", "z"), effects(model, IOI[0], "encoder.resid_pre"), atol=1e-5)
        assert all(site.startswith("encoder.") for site in sites_in(plot(page, "components")))
        done(page, "node")
        click(page, "sweep", 10, 1)
        add(page, "encoder.resid_pre.1@10")

        choose(page, "site", "cross_head")
        page.click("#sweep")
        expect(page.locator("#sweep-card pre")).to_contain_text("'cross_head'")
        # The page selects the strongest head by itself, once it has the bars.
        expect(page.locator("#node-card pre")).to_contain_text("'cross_head.")
        click(page, "sweep", 2, 1)
        add(page, "cross_head.1.2@all")
        expect(page.locator("#node-card .looks")).to_contain_text("%")
        expect(done(page, "attention")).to_contain_text("cross_head 1.2")
        page.click("#joint")
        together = interp.patch(model, IOI[0], ["encoder.resid_pre.1@10", "cross_head.1.2@all"], **NECESSITY)
        expect(done(page, "joint")).to_contain_text(together.finding())
        open_pane(page, "Tokens")
        expect(done(page, "tokens").locator(".clean .bits:not(:empty)")).to_have_count(1)
