"""The set of sites is patched where it was asked for, and tested on the items that were not seen."""

import pytest

import interp
from tests import chromium, tiny
from tests.explorer.driving import (
    NECESSITY,
    add,
    choose,
    click,
    done,
    expect,
    fill,
    rerun,
    type_sites,
    visit,
    wait_for_address,
)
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
    assert unseen(pairs, [sighting(shown.kind, field_texts(shown))]) == [pairs[0]]


@chromium.needed
@pytest.mark.slow
def test_a_set_is_tested_on_the_other_groups_of_the_file(page, explorer):
    records = [pair.record() | {"group": group} for pair, group in zip(IOI[:4], "aabc", strict=True)]
    visit(page, explorer, loaded=records, site="head").click("#rest")
    expect(page.locator("#rest-card .mistake")).to_contain_text("The set is empty")
    page.click("#sweep")
    done(page, "node")
    for _ in range(2):  # The same cell answers again after something else was picked.
        click(page, "sweep", 3, 2)
        add(page, "head.2.3@all")
        click(page, "heads", 0, 0)
        expect(page.locator("#node-heading")).to_have_text("Head 2.0 at all tokens")
    page.click("#rest")
    choose(page, "positions", "last")
    page.click("#rest")
    expected = interp.patch(tiny.model(), records[2:], "head.2.3@last", **NECESSITY)
    expect(page.locator("#rest-card .finding")).to_have_text(expected.finding())
    assert list(rerun(page, "rest").table["id"]) == [pair.id for pair in IOI[2:4]]


@chromium.needed
@pytest.mark.slow
def test_the_rest_is_of_the_loaded_file_and_a_typed_position_is_that_position(page, explorer, tmp_path):
    numbered = [{name: getattr(pair, name) for name in ("clean", "corrupt", "answer", "foil")} for pair in IOI[:7]]
    first, second = interp.read_pairs(numbered[:3]), interp.read_pairs(numbered[3:])
    model = tiny.model()
    visit(page, explorer, loaded=numbered[:3], pane="set", direction="sufficiency")
    choose(page, "picker", "2: ")
    expect(page.locator("#tokens-card pre")).to_contain_text(first[1].clean)
    type_sites(page, "mlp_out.0@last")
    expect(page.locator("#sites")).to_contain_text("mlp_out.0@last")
    page.click("#rest")
    assert rerun(page, "rest").table["id"].tolist() == ["3"]
    expect(page.locator("#rest-stale")).to_be_hidden()

    page.set_input_files("#upload input", second.save(tmp_path / "second.csv"))
    expect(page.locator("#tokens-card pre")).to_contain_text(second[0].clean)
    expect(page.locator("#rest-stale")).to_be_visible()
    wait_for_address(page, second[3].clean)
    page.reload()
    expect(page.locator("#rest-card .mistake")).to_contain_text("another file")
    page.click("#rest")
    expected = interp.patch(model, second[1:], "mlp_out.0@last")
    expect(done(page, "rest").locator(".finding")).to_have_text(expected.finding())
    expect(page.locator("#rest-stale")).to_be_hidden()

    short = {"clean": "Dan gave a ring to", "corrupt": "Laura gave a ring to", "answer": "Kevin", "foil": "Dan"}
    fill(page, short)
    page.click("#joint")
    expect(page.locator("#joint-card pre")).to_contain_text(short["clean"])
    expect(page.locator("#rest-stale")).to_be_visible()
    last = int(interp.tokens(model, [short]).table["position_corrupt"].max())
    longer = short | {side: f"{short[side]} the store to" for side in ("clean", "corrupt")}
    fill(page, longer)
    page.click("#clear")
    expect(page.locator("#sites input")).to_have_count(0)
    type_sites(page, site := f"resid_pre.1@{last}")
    expect(page.locator("#sites")).to_contain_text(site)
    page.click("#joint")
    expect(page.locator("#joint-card .finding")).to_have_text(interp.patch(model, [longer], site).finding())
