"""The explorer keeps one's work, takes one's own pairs, and says in its own words what is wrong."""

import json

import pytest

import interp
from interp.explorer import address, examples, form, terms
from interp.explorer.calls import Calls, Subject
from interp.explorer.views import CARDS
from tests import chromium, tiny
from tests.explorer.driving import (
    add,
    choose,
    click,
    done,
    expect,
    fill,
    rerun,
    selected,
    type_sites,
    visit,
    wait_for_address,
)
from tests.items import IOI

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def test_an_address_says_if_it_cannot_be_read_or_is_of_another_model_or_file():
    start = address.Start("model A", IOI[:2])
    state = start.state()
    assert start.state_in("#" + json.dumps(state)) == (state, [])
    # It does not say which texts were shown.
    assert start.state_in("#" + json.dumps(state | {"seen": ["ioi_01"]}))[1] == [address.UNREADABLE]
    restored, (of_model, of_file) = address.Start("model B", IOI[2:4]).state_in("#" + json.dumps(state))
    assert "made with model A" in of_model
    assert "again with model B" in of_model
    assert (of_file, restored["clean"], restored["picked"]) == (address.OTHER_FILE, IOI[0].clean, None)


def view_of(card, model, pair, **more):
    """Make a card's view of a pair, as the page does with its first settings."""
    subject = Subject(model, [pair], {}, [])
    request = form.request("explain" if card == "node" else card, address.Start("", [pair]).state(), pair)
    calls = Calls(subject, form.records_for(request, None, subject), lambda *_: None)
    return CARDS[card].make_view(calls, request | {"room": 900} | more), calls.result


def test_a_chat_with_no_answer_is_explained_and_patched_inside_its_reply():
    model, (chat,) = tiny.model("llama"), interp.chat(["Is it raining?"], prefill="I think")
    expected = interp.explain(model, chat, nodes=20, edges=40)
    view, graph = view_of("explain", model, chat)
    assert list(graph.nodes["effect"]) == pytest.approx(list(expected.nodes["effect"]), abs=1e-5)
    _, patch = view_of("node", model, chat, site=view.pick, of="explain")
    assert patch.table["effect"][0] == pytest.approx(expected.nodes.set_index("name")["effect"][view.pick], abs=1e-5)


def test_the_page_opens_on_the_first_pair_that_has_a_gap_and_says_so():
    model = tiny.model()
    table = interp.patch(model, IOI[:8], "mlp_out.0").table
    gaps = table["metric_clean"] - table["metric_corrupt"]
    pairs = [IOI[int(gaps.abs().idxmin())], IOI[int(gaps.idxmax())]]
    assert gaps.abs().min() < 0.1 < gaps.max()
    state, (notice,) = address.Start("tiny", pairs, examples.first_with_a_gap(model, pairs)).state_in(None)
    assert state["clean"] == pairs[1].clean
    assert notice.startswith(f"The page opens on {pairs[1].id}")
    (caution,), none = (view_of("sweep", model, pair)[0].cautions for pair in pairs)
    assert ("almost alike" in caution, none) == (True, [])


def test_a_terms_first_use_is_explained_but_not_a_sites_name_or_a_quoted_token():
    text = 'At "gap", head.9.8 has an effect in nats, and the effect of a head.'
    parts = terms.explained(text)
    assert [part.children for part in parts if not isinstance(part, str)] == ["effect", "nats", "head"]
    assert "".join(getattr(part, "children", part) for part in parts) == text


@chromium.needed
@pytest.mark.slow
def test_work_outlives_a_reload_an_edit_and_the_tab(page, explorer):
    visit(page, explorer, metric="prob_diff").click("#sweep")
    done(page, "node")
    click(page, "sweep", 12, 1)
    add(page, "resid_pre.1@12")
    type_sites(page, "['head.0.1@last', 'mlp_out.2']")
    expect(page.locator("#sites")).to_contain_text("mlp_out.2")
    page.click("#joint")
    findings = {name: done(page, name).locator(".finding").text_content() for name in ("sweep", "lens", "joint")}
    page.fill("#clean", edited := IOI[0].clean + "o")
    wait_for_address(page, edited)
    other = page.context.new_page()
    other.goto(page.url.replace("fingerprint", "another"))
    page.reload()
    for tab in (page, other):
        for name, finding in findings.items():
            expect(done(tab, name).locator(".finding")).to_have_text(finding)
            expect(tab.locator(f"#{name}-stale")).not_to_have_attribute("hidden", "")
        expect(tab.locator("#joint-stale")).to_be_visible()
        expect(tab.locator("#clean")).to_have_value(edited)
        selected(tab, "resid_pre.1@12")
        expect(tab.locator("#sites input:checked")).to_have_count(3)
    expect(other.locator(".notice")).to_contain_text("This address was made with")
    expect(page.locator(".notice")).to_have_count(0)
    other.goto(page.url[:-30])
    expect(other.locator(".notice")).to_contain_text("could not be read")
    choose(page, "picker", IOI[0].id)
    expect(page.locator("#clean")).to_have_value(IOI[0].clean)


@chromium.needed
def test_mistakes_are_told_in_the_forms_words_and_awkward_text_stays_text(page, explorer):
    mistakes = {
        ("", "to", ""): "Fill in: clean text.",
        ("Dan went", "", "to"): "A foil is set against an answer",
        ("Dan went", "to", "to"): "The answer and the foil are the same",
        ("Dan went", '["Paris",', ""): "The answer starts like a list",
    }
    visit(page, explorer, pane="tokens")
    for (clean, answer, foil), message in mistakes.items():
        fill(page, {"clean": clean, "answer": answer, "foil": foil})
        page.click("#tokens")
        expect(page.locator("#tokens-card .mistake")).to_contain_text(message)
    type_sites(page, "haed.1")
    expect(page.locator("#typed-status")).to_contain_text('Unknown site "haed"')

    text = " ".join(chromium.AWKWARD) + " ''' \"\\"
    fill(page, {"clean": f"{text} a", "corrupt": f"{text} a", "answer": "<b>"})
    page.click("#tokens")
    expect(done(page, "tokens").locator(".caution").first).to_contain_text("identical")
    assert page.locator("main b, main script").count() == 0
    shown = "".join(page.locator(".tokens .clean bdi").all_text_contents())
    assert "<script>alert(1)</script><b>bold</b>$x$" in shown.replace("␣", "")
    assert rerun(page, "tokens").items()["clean"][0] == f"{text} a"


@chromium.needed
@pytest.mark.slow
def test_pairs_are_pasted_or_chosen_and_a_lost_server_is_waited_for(page, explorer, tmp_path):
    visit(page, explorer, pane="tokens")
    pasted = {
        "clean\tcorupt\na\tb": 'no column "corrupt"',
        "clean,corrupt,context\na b c,a d c,Hello": "This page takes no such option",
        "Clean\tCorrupt\tAnswer\nDan went\tLaura went\tto\nDan gave\tKevin gave\ta": "Loaded 2 pairs",
    }
    for table, message in pasted.items():
        page.press("#loading summary", "Enter")
        page.fill("#pasted", table)
        page.press("#paste", "Enter")
        expect(page.locator("#loading-status")).to_contain_text(message)
    expect(page.locator("#clean")).to_have_value("Dan went")
    page.set_input_files("#upload input", IOI[:3].save(tmp_path / "pairs.xlsx"))
    expect(page.locator("#clean")).to_have_value(IOI[0].clean)
    expect(done(page, "tokens").locator(".settings")).to_contain_text(IOI[0].clean[:20])

    page.route("**/_dash-*", lambda route: route.abort())
    page.fill("#answer", "Peter")
    page.click("#tokens")
    expect(page.locator("#gone")).to_contain_text("does not answer")
    page.unroute("**/_dash-*")
    expect(page.locator("#tokens-card pre")).to_contain_text("Peter")
    expect(page.locator("#gone")).to_have_count(0)
    page.route("**/_dash-update-component*", lambda route: route.fulfill(status=500))
    page.click("#tokens")
    expect(page.locator("#gone")).to_contain_text("may be out of date")
