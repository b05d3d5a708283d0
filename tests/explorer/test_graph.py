"""From a question to its graph, and from a click on a node to what that node does."""

import numpy as np
import pytest

import interp
from interp.plots.theme import visible
from interp.results.text import number
from tests import chromium, tiny
from tests.explorer.driving import (
    NECESSITY,
    TEXTS,
    add,
    choose,
    click,
    click_node,
    done,
    drawn,
    expect,
    plot,
    rerun,
    selected,
    serving,
    sites_in,
    visit,
)
from tests.items import IOI

pytestmark = [chromium.needed, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]
SIZE = {"nodes": 20, "edges": 40}


def first_of(graph, site):
    return next(graph.nodes[graph.nodes["site"] == site].itertuples())


def shows_next_tokens(card, patch, runs):
    for run in runs:
        rows = patch.next_tokens[patch.next_tokens["run"] == run]
        expect(card.locator(f".runs .{run} b")).to_have_text(number(patch.table[f"metric_{run}"][0]))
        expect(card.locator(f".runs .{run} p > span")).to_have_text([f"{p:.1%}" for p in rows["probability"]])


def test_it_opens_on_a_graph_whose_nodes_are_inspected_collected_and_tested_on_the_rest(page, explorer):
    model = tiny.model()
    graph = interp.explain(model, IOI[0], **SIZE)
    figure = plot(visit(page, explorer), "explain")
    expect(page.locator("#explain-card .finding")).to_have_text(graph.finding())
    assert set(sites_in(figure)) == {*graph.nodes["name"], "logits"}

    heads = graph.nodes[(graph.nodes["site"] == "head") & graph.nodes["name"].isin(graph.edges["sender"])]
    head = list(heads.itertuples())[-1]
    click_node(figure, head.name)
    card = selected(page, head.name)
    expect(card.locator(".effect b")).to_have_text(number(head.effect))
    sent = graph.edges[graph.edges["sender"] == head.name]
    expect(card.locator(".by-target button > span:last-child")).to_have_text(list(map(number, sent["effect"])))
    weights = interp.attention(model, IOI[0], head.layer, head.unit).table.query("query == @head.position")["weight"]
    expect(card.locator(".looks small")).to_have_text([f"{weight:.0%}" for weight in weights if weight >= 0.05])
    shows_next_tokens(card, interp.patch(model, IOI[:1], head.name, next_tokens=5, **NECESSITY), ["clean", "patched"])
    for part in (".effect", ".looks", ".by-target", ".runs", "#add"):
        expect(card.locator(part)).to_be_in_viewport(ratio=1)
    add(page, head.name)

    mlp = first_of(graph, "mlp_out")
    click_node(figure, mlp.name)
    expect(selected(page, mlp.name).locator(".promotes bdi")).to_have_text(list(map(visible, mlp.promotes)))
    add(page, mlp.name)
    click_node(figure, "logits")
    expect(page.locator("#node-heading")).to_have_text("The output")
    expect(page.locator("#add")).to_be_hidden()
    page.locator("#node-card [data-node]").first.click()
    selected(page, graph.edges.query("target == 'logits'")["sender"].iloc[0])

    sites = [head.name, mlp.name]
    page.click("#joint")
    joint = interp.patch(model, IOI[:1], sites, next_tokens=5, **NECESSITY)
    expect(done(page, "joint").locator(".finding")).to_have_text(joint.finding())
    shows_next_tokens(done(page, "joint"), joint, ["clean", "corrupt", "patched"])
    choose(page, "positions", "last")
    page.click("#rest")
    rest = interp.patch(model, IOI[1:4], [site.split("@")[0] + "@last" for site in sites], **NECESSITY)
    expect(finding := done(page, "rest").locator(".finding")).to_have_text(rest.finding())
    expect(finding).to_be_in_viewport()
    expect(page.locator("#rest-heading")).to_contain_text(IOI[1].clean[:30])


@pytest.mark.slow
def test_one_prompt_is_explained_by_neurons_which_show_their_top_examples(page, explorer):
    model, text = tiny.model(), "Dan gave a ring to"
    graph = interp.explain(model, text, units="neuron", **SIZE)
    visit(page, explorer, units="neuron").click("#new")
    expect(page.locator("#corrupt")).to_have_value("")
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator("#explain-heading")).to_contain_text(graph.answer.strip())
    expect(page.locator("#explain-card .finding")).to_contain_text("You gave no answer")
    assert list(rerun(page, "explain").nodes["effect"]) == pytest.approx(list(graph.nodes["effect"]), abs=1e-5)

    neuron = first_of(graph, "neuron")
    click_node(plot(page, "explain"), neuron.name)
    expect(selected(page, neuron.name).locator(".effect b")).to_have_text(number(neuron.effect))
    examples = interp.top_examples(model, TEXTS, neuron.name.split("@")[0], k=8, context=6)
    expect(page.locator(".examples b")).to_have_text(list(map(number, examples.table["activation"])))
    expect(page.locator(".examples bdi")).to_have_text(list(examples.table["text"]))
    assert rerun(page, "examples", texts=TEXTS).finding() == examples.finding()
    add(page, neuron.name)
    page.click("#joint")
    assert rerun(page, "joint").table["effect"][0] == pytest.approx(neuron.effect, abs=1e-5)

    page.locator("#texts .term", has_text="Foil").hover()
    expect(page.get_by_role("tooltip")).to_contain_text("A wrong answer")


@pytest.mark.slow
def test_with_no_file_it_opens_on_an_example_and_with_a_basis_it_shows_features(page):
    model, basis = tiny.model(), {0: np.eye(32)[:20]}
    example = {"clean": "He flew to France's capital,", "corrupt": "He flew to Italy's capital,", "answer": "Paris"}
    with serving(tiny.fresh(), basis=basis) as server:
        visit(page, server, units="feature", nodes="50")
        expect(page.locator("#clean")).to_have_value(example["clean"])
        page.click("#explain")
        graph = interp.explain(model, example | {"foil": "Rome"}, basis=basis, nodes=50, edges=100)
        feature = next(graph.table[graph.table["kind"] == "feature"].itertuples())
        click_node(plot(page, "explain"), feature.name)
        expect(selected(page, feature.name).locator(".effect b")).to_have_text(number(feature.effect))
        expect(done(page, "examples")).to_contain_text("--texts")
        expect(page.locator(".examples p")).to_have_count(8)
        add(page, feature.name)
        page.click("#joint")
        assert rerun(page, "joint", basis=basis).table["effect"][0] == pytest.approx(feature.effect, abs=1e-5)

        page.click("#sweep")
        last = plot(page, "sweep").evaluate("p => p.data[0].x.length") - 1
        click(page, "sweep", last, 1)
        options = {"at": "last", "method": "attribution", "verify": 12, "basis": basis, **NECESSITY}
        expected = interp.sweep(model, [example | {"foil": "Rome"}], "resid_post", **options)
        largest = expected.verification()["exact_effect"].sort_values(key=abs)
        assert sorted(drawn(page, "features", "y"), key=abs) == pytest.approx(list(largest), abs=1e-5)
        expect(page.locator("#features-card tbody tr")).to_have_count(12)
        click(page, "sweep", last, 2)
        expect(page.locator("#features-card .mistake")).to_contain_text("no basis for resid_pre.2")
