"""What a view shows is what was asked for: of this file, at this position, and of this node."""

import json

import pytest

import interp
from tests import chromium, tiny
from tests.explorer.driving import choose, done, expect, fill, opened, rerun, type_sites
from tests.items import IOI

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def test_a_pair_counts_as_seen_by_its_texts_and_not_by_its_id():
    from interp.explorer.form import field_texts, sighting, unseen

    turn = {"clean": "I just left.", "corrupt": "I left.", "followup": "Why?"}
    pairs = interp.read_pairs(
        [
            turn | {"context": ["Hi."], "group": "another context"},
            turn | {"context": ["Well?"], "clean": "I left.", "corrupt": "I just left.", "group": "mirrored"},
            turn | {"context": ["So?"], "group": "mirrored"},
        ]
    )
    (shown,) = interp.read_pairs([turn | {"context": ["Well?"]}])
    assert shown.id == pairs[0].id
    assert unseen(pairs, [sighting(shown.kind, field_texts(shown))]) == [pairs[0].record()]


def test_an_address_that_does_not_say_which_texts_were_shown_is_not_read():
    from interp.explorer.form import first_state, state_in

    state = first_state(IOI[:2])
    assert state_in("#" + json.dumps(state), IOI[:2]) == (state, True)
    assert not state_in("#" + json.dumps(state | {"seen": ["ioi_01"]}), IOI[:2])[1]


@chromium.needed
@pytest.mark.slow
def test_the_rest_is_of_the_loaded_file_and_a_typed_position_is_that_position(browser, tmp_path):
    numbered = [{name: getattr(pair, name) for name in ("clean", "corrupt", "answer", "foil")} for pair in IOI[:7]]
    first, second = interp.read_pairs(numbered[:3]), interp.read_pairs(numbered[3:])
    model = tiny.model()
    with opened(browser, tiny.fresh(), first) as page:
        done(page, "tokens")
        choose(page, "picked", "2: ")
        expect(page.locator("#tokens-card pre")).to_contain_text(first[1].clean)
        type_sites(page, "mlp_out.0@last")
        expect(page.locator("#sites")).to_contain_text("mlp_out.0@last")
        page.click("#rest")
        assert rerun(page, "rest").table["id"].tolist() == ["3"]
        expect(page.locator("#rest-stale")).to_be_hidden()

        page.set_input_files("#upload input", second.save(tmp_path / "second.csv"))
        expect(page.locator("#tokens-card pre")).to_contain_text(second[0].clean)
        expect(page.locator("#rest-stale")).to_be_visible()
        page.wait_for_function("text => decodeURIComponent(location.hash).includes(text)", arg=second[3].clean)
        page.reload()
        expect(page.locator("#rest-card .mistake")).to_contain_text("another file")
        page.click("#rest")
        expect(done(page, "rest").locator(".finding")).to_have_text(
            interp.patch(model, second[1:], "mlp_out.0@last").finding()
        )
        expect(page.locator("#rest-stale")).to_be_hidden()

        short = {"clean": "Dan gave a ring to", "corrupt": "Laura gave a ring to", "answer": "Kevin", "foil": "Dan"}
        fill(page, short)
        page.click("#read")
        expect(page.locator("#tokens-card pre")).to_contain_text(short["clean"])
        expect(page.locator("#rest-stale")).to_be_visible()
        last = int(interp.tokens(model, [short]).table["position_corrupt"].max())
        longer = short | {side: f"{short[side]} the store to" for side in ("clean", "corrupt")}
        fill(page, longer)
        page.click("#clear")
        expect(page.locator("#sites input")).to_have_count(0)
        type_sites(page, site := f"resid_pre.1@{last}")
        expect(page.locator("#sites")).to_contain_text(site)
        page.click("#joint")
        expect(done(page, "joint").locator(".finding")).to_have_text(interp.patch(model, [longer], site).finding())

        page.route("**/_dash-update-component*", lambda route: route.fulfill(status=500))
        page.click("#sweep")
        expect(page.locator("#gone")).to_contain_text("may be out of date")


@chromium.needed
@pytest.mark.slow
def test_a_node_of_a_circuit_that_was_moved_or_replaced_gives_the_reason(browser, tmp_path):
    found = interp.circuit(tiny.model(), IOI[1:3], held_out=IOI[:1], edges=60, steps=1, out=tmp_path / "circuit")
    heads = [name for name in dict.fromkeys(found.edges(60)["sender"]) if name.startswith("head")]
    with opened(browser, tmp_path) as page:
        choose(page, "node", heads[0])
        expect(page.locator("#node-shown .finding")).to_contain_text(heads[0])
        (tmp_path / "circuit").rename(tmp_path / "moved")
        choose(page, "node", heads[1])
        expect(page.locator("#node-shown .mistake")).to_contain_text("circuit")
        expect(page.locator("#node-shown :is(table, .finding)")).to_have_count(0)
        found.save(tmp_path / "circuit")
        choose(page, "node", heads[0])
        expect(page.locator("#node-shown .mistake")).to_contain_text("has changed since")


@chromium.needed
@pytest.mark.slow
def test_a_view_shows_its_marked_item_and_what_was_run_also_once_it_is_saved(browser, tmp_path):
    typed = {"clean": "Dan <b>went</b> to 17", "corrupt": "Laura <b>went</b> to 17", "answer": "42"}
    expected = interp.patch(tiny.model(), [typed | {"join": ""}], "mlp_out.0@last")
    tokens = [token for line in expected.marked_item.lines.values() for token in line]

    def shows_it(view):
        expect(view.locator(".marked bdi span")).to_have_text([piece.text for piece in tokens])
        edited = [piece.text for piece in tokens if "edited" in piece.marks]
        expect(marked := view.locator(".marked bdi [title=edited]")).to_have_text(edited)
        expect(marked.first).to_have_css("background-color", "rgb(251, 227, 207)")
        view.get_by_text("What was run").click()
        expect(view.locator(".description p")).to_be_visible()
        assert expected.describe().startswith(view.locator(".description p").text_content() + "\n\n")

    with opened(browser, tiny.fresh(), out=tmp_path) as page:
        fill(page, typed)
        type_sites(page, "mlp_out.0@last")
        expect(page.locator("#sites")).to_contain_text("mlp_out.0@last")
        page.click("#joint")
        expect(page.locator("#joint-card .mistake")).to_contain_text('Set "Space before the answer"')
        page.locator("#space").get_by_text("no", exact=True).click()
        page.click("#joint")
        expect(done(page, "joint").locator(".finding")).to_have_text(expected.finding())
        shows_it(done(page, "joint"))
        page.click("#joint-save")
        expect(page.locator("#kept-status")).to_contain_text("1-joint")
    with opened(browser, tmp_path) as page:
        shows_it(page.locator("#shown"))
