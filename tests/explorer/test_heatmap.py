"""The sweep's heatmap, and what it leads to."""

import re
from threading import Event

import pytest

import interp
from tests import chromium, tiny
from tests.explorer.driving import (
    NECESSITY,
    add,
    choose,
    click,
    done,
    drawn,
    expect,
    fill,
    open_pane,
    plot,
    rerun,
    selected,
    serving,
    sites_in,
    visit,
)
from tests.items import DIALOGUES, IOI

pytestmark = [chromium.needed, pytest.mark.slow, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]
TYPED = {"clean": "When Kevin and Laura went, Kevin gave to", "corrupt": "When Kevin and Laura went, Laura gave to"}
TYPED |= {"answer": "Laura", "foil": "Kevin"}


def columns(page):
    return plot(page, "sweep").evaluate("p => p.data[0].x")


def test_from_a_typed_pair_to_its_heads_and_neurons_the_page_and_its_python_give_the_apis_numbers(page, explorer):
    model, pairs = tiny.model(), interp.read_pairs([TYPED])
    fill(visit(page, explorer, site="attn_out"), TYPED)
    open_pane(page, "Tokens")
    bits = interp.score(model, pairs, surprisal=True).tokens.query("side == 'corrupt'")["surprisal"]
    shown = done(page, "tokens").locator(".corrupt .bits").all_text_contents()
    assert [text for text in shown if text] == [f"{value:.1f}" for value in bits.dropna()]

    open_pane(page, "Heatmap")
    cells = interp.sweep(model, pairs, "attn_out", **NECESSITY).table
    grid = cells.pivot(index="layer", columns="position", values="effect")
    assert drawn(page, "sweep", "z") == pytest.approx(grid.to_numpy(float), abs=1e-4)
    every = interp.sweep(model, pairs, ["head", "mlp_out"], **NECESSITY).table.sort_values("effect", key=abs)[::-1]
    assert drawn(page, "components", "x")[:5] == pytest.approx(every["effect"][:5].to_numpy(), abs=1e-4)
    top_head = every.query("site == 'head'").iloc[0]
    selected(page, f"head.{top_head.layer}.{top_head.unit}@{top_head.position}")

    click(page, "sweep", last := int(grid.columns[-1]), 1)
    expect(selected(page, f"attn_out.1@{last}").locator(".effect")).to_be_in_viewport()
    expect(page.locator("#components-card .finding")).to_contain_text('at "to" and after it')
    expect(plot(page, "components")).to_be_in_viewport(ratio=0.9)
    assert {site.split("@")[1] for site in sites_in(plot(page, "components"))} == {str(last)}
    heads = interp.sweep(model, pairs, "head", layers=1, at=last, **NECESSITY).table["effect"]
    assert drawn(page, "heads", "y") == pytest.approx(heads.to_numpy(), abs=1e-4)
    assert list(rerun(page, "heads").table["effect"]) == pytest.approx(list(heads), abs=1e-5)
    expect(done(page, "lens")).to_contain_text(interp.logit_lens(model, pairs[0]).finding())
    click(page, "heads", head := int(heads.abs().idxmin()), 0)
    expect(page.locator("#attention-card")).to_contain_text(interp.attention(model, pairs[0], 1, head).finding())
    for name in ("sweep", "attention", "lens"):
        expect(done(page, name).locator(".finding")).to_have_text(rerun(page, name).finding())

    choose(page, "site", "mlp_out")
    page.click("#sweep")
    expect(page.locator("#heads-card")).to_be_hidden()
    expect(page.locator("#sweep-settings")).to_contain_text("site mlp_out")
    click(page, "sweep", last, 1)
    neurons = interp.sweep(model, pairs, "neuron", layers=1, at=last, method="attribution", **NECESSITY).table
    top = neurons.sort_values("effect", key=abs, ascending=False)[:12]
    assert drawn(page, "neurons", "y") == pytest.approx(top["effect"].to_numpy(), abs=1e-4)
    expect(page.locator("#neurons-card .ytitle")).to_have_text("estimated effect (nats)")
    click(page, "neurons", 0, 0)
    add(page, f"neuron.1.{top['unit'].iloc[0]}@{last}")

    page.fill("#foil", "Peter")
    open_pane(page, "Tokens")
    expect(page.locator("#tokens-card pre")).to_contain_text("Peter")
    expect(page.locator("#tokens-stale")).to_have_attribute("hidden", "")
    for name in ("sweep", "components", "neurons", "lens", "node"):
        expect(page.locator(f"#{name}-stale")).not_to_have_attribute("hidden", "")


def test_a_cell_is_picked_by_keys_and_stays_picked_when_the_sweep_is_made_again(page, explorer):
    visit(page, explorer, pane="graph").press("#clean", "Control+Enter")
    lead = interp.sweep(tiny.model(), IOI[:1], **NECESSITY)._leading_row
    expect(done(page, "sweep").locator(".settings")).to_contain_text("direction necessity · metric logp")
    plot(page, "sweep")
    done(page, "node")
    (figure := page.locator("#sweep-card .figure")).press("ArrowLeft")
    selected(page, f"resid_pre.{lead['layer']}@{lead['position']}")
    figure.press("ArrowLeft")
    selected(page, site := f"resid_pre.{lead.layer}@{lead.position - 1}")
    figure.press("Enter")
    expect(page.locator("#sites")).to_have_text(site)

    page.click("#sweep")
    choose(page, "metric", "prob_diff")
    expect(page.locator("#sweep-stale")).to_be_visible()
    expect(page.locator("#lens-stale")).to_be_hidden()
    page.click("#sweep")
    expect(page.locator("#node-card pre")).to_contain_text("prob_diff")
    expect(page.locator("#sweep-settings")).to_contain_text("metric prob_diff")
    expect(page.locator("#sweep-stale")).to_be_hidden()
    selected(page, site)
    expect(done(page, "lens")).to_be_visible()
    page.wait_for_function("document.querySelector('#sweep-card .js-plotly-plot').layout.shapes.at(-1).name == 'pick'")


def test_a_dialogues_cell_is_in_view_is_described_and_keeps_its_place_in_the_others(page):
    model, pairs = tiny.model("llama"), DIALOGUES[:5]
    aligned = interp.tokens(model, pairs[1]).table
    deleted = aligned[aligned["position_corrupt"].isna()]["token_clean"].iloc[0]
    aligned = aligned.dropna(subset=["position_clean", "position_corrupt"])
    after = aligned[aligned["spans"].str.contains("suffix")].iloc[0]
    with serving(tiny.fresh("llama"), pairs) as server:
        choose(visit(page, server, pane="heatmap", direction="sufficiency", seen=[]), "picker", pairs[1].id)
        assert columns(page)[0].endswith("shared tokens")
        expect(page.locator("#sweep-body")).to_contain_text(f'no column for "{deleted.strip()}"')
        column = next(n for n, label in enumerate(columns(page)) if label.endswith(f"({after['position_corrupt']})"))
        assert column < 10
        assert "edit" in plot(page, "sweep").evaluate("p => p.layout.shapes.map(shape => shape.name)")
        done(page, "node")
        click(page, "sweep", column, 1)
        expect(done(page, "lens").locator(".finding")).to_contain_text(f"(position {after['position_clean']})")
        add(page, f"resid_pre.1@{after['position_corrupt']}")
        expect(page.locator("#components-card .finding")).to_contain_text("and after it")
        bars = sites_in(plot(page, "components"))
        click(page, "components", 0, index := next(n for n, site in enumerate(bars) if site.startswith("head")))
        selected(page, bars[index])
        query = aligned.set_index("position_corrupt")["position_clean"][int(bars[index].split("@")[1])]
        expect(page.locator("#attention-card .finding")).to_contain_text(f"(position {query}), head")

        page.click("#rest")
        expected = interp.patch(model, others := pairs[:1] + pairs[2:], "resid_pre.1@suffix:first")
        expect(done(page, "rest").locator(".finding")).to_have_text(expected.finding())
        assert rerun(page, "rest").table["id"].tolist() == [pair.id for pair in others]
        expect(page.locator("#rest-card")).to_contain_text("is patched as resid_pre.1@suffix:first")
        open_pane(page, "Heatmap")
        click(page, "sweep", column + 1, 1)
        add(page, f"resid_pre.1@{after['position_corrupt'] + 1}")
        page.click("#rest")
        expect(page.locator("#rest-card .mistake")).to_contain_text("no such place")


def test_long_work_shows_progress_and_a_second_tab_waits_for_its_own_answer(page, explorer, monkeypatch):
    sweep, release = interp.sweep, Event()

    def slow(*arguments, progress, **options):
        while not release.wait(0.05):
            progress(3, 8)
        return sweep(*arguments, progress=progress, **options)

    first, second = (visit(tab, explorer, pane="heatmap") for tab in (page, page.context.new_page()))
    monkeypatch.setattr(interp, "sweep", slow)
    try:
        first.click("#sweep")
        expect(first.locator("#sweep-card .progress")).to_contain_text("3 of 8 pairs")
        choose(second, "picker", IOI[1].id)
        expect(second.locator("#sweep-card .progress")).to_have_text("Waiting for the model")
        first.click("#sweep-stop")
        expect(first.locator("#sweep-card .caution")).to_contain_text("Stopped")
        expect(second.locator("#sweep-card .progress")).to_contain_text("3 of 8 pairs")
        first.click("#sweep")
    finally:
        release.set()
    for tab, pair in ((first, IOI[0]), (second, IOI[1])):
        expect(done(tab, "sweep").locator(".finding")).to_have_text(sweep(tiny.model(), pair, **NECESSITY).finding())


def test_a_long_sweep_of_one_pair_shows_its_progress_and_stops(page, explorer, monkeypatch):
    monkeypatch.setattr("interp.methods.patching.grid_job.ROWS_PER_PART", 20)
    rest = " went to the store" * 100
    visit(page, explorer, clean=f"Dan{rest}", corrupt=f"Laura{rest}", answer="to").click("#sweep")
    expect(page.locator("#sweep-card .progress")).to_contain_text(re.compile(r"[1-9]\d?%"))
    (ticket,) = (queued for queued in explorer.app.extensions["queue"]._tickets.values() if 0 < queued.done < 1)
    page.click("#sweep-stop")
    expect(page.locator("#sweep-card .caution")).to_contain_text("Stopped")
    assert type(ticket.future.exception(60)).__name__ == "CancelledError"
    assert ticket.done < 1
