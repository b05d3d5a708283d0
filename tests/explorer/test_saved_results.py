"""Views are kept as files and as results, and a folder of results is browsed."""

import re

import pandas as pd
import pytest

import interp
from tests import chromium, tiny
from tests.explorer.driving import NECESSITY, choose, click, click_node, done, expect, fill, serving, type_sites, visit
from tests.items import IOI

pytestmark = [chromium.needed, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]


@pytest.mark.slow
def test_downloads_in_a_row_all_arrive_and_saving_answers_in_view(page, explorer):
    pytest.importorskip("kaleido")
    visit(page, explorer, site="attn_out").click("#report")
    expect(mistake := page.locator("#messages .mistake")).to_contain_text("No view is saved yet")
    mistake.click()
    page.click("#sweep")
    click(page, "sweep", 3, 1)
    files = {}
    page.on("download", lambda download: files.update({download.suggested_filename: download}))
    for way in ("svg", "pdf", "csv"):
        page.click(f"#sweep-{way}")
    expect(page.locator("#messages .progress").first).to_be_in_viewport()
    expect(page.locator("#messages .progress")).to_have_count(0, timeout=120_000)
    for number, name in enumerate(("sweep", "heads"), 1):
        done(page, name).locator(f"#{name}-save").click()
        expect(page.locator("#messages .finding", has_text=f"{number}-{name}")).to_be_in_viewport()
    expected = interp.sweep(tiny.model(), IOI[:1], "attn_out", **NECESSITY)
    assert files["sweep.pdf"].path().read_bytes().startswith(b"%PDF")
    assert "rgb(0, 158, 115)" not in files["sweep.svg"].path().read_text()
    effects = pd.read_csv(files["sweep.csv"].path())["effect"].tolist()
    assert effects == pytest.approx(expected.table["effect"].tolist(), abs=1e-5)
    with page.expect_download() as download:
        page.click("#report")
    assert interp.open_result(explorer.out / "1-sweep").finding() == expected.finding()
    assert "2-heads" in download.value.path().read_text()

    explorer.out.rename(moved := explorer.out.with_suffix(".moved"))
    explorer.out.write_text("A file is in the way.")
    try:
        page.click("#heads-save")
        expect(mistake).to_contain_text(explorer.out.name)
        expect(mistake).to_be_in_viewport()
    finally:
        explorer.out.unlink()
        moved.rename(explorer.out)


@pytest.mark.slow
def test_a_view_shows_its_marked_item_and_what_was_run_also_once_it_is_saved(page, tmp_path):
    typed = {"clean": "Dan <b>went</b> to 17", "corrupt": "Laura <b>went</b> to 17", "answer": "42"}
    expected = interp.patch(tiny.model(), [typed | {"join": ""}], "mlp_out.0@last", **NECESSITY)
    tokens = [token for line in expected.marked_item.lines.values() for token in line]

    def shows_it(view):
        expect(view.locator(".marked bdi span")).to_have_text([piece.text for piece in tokens])
        edited = [piece.text for piece in tokens if "edited" in piece.marks]
        expect(marked := view.locator(".marked bdi [title=edited]")).to_have_text(edited)
        expect(marked.first).to_have_css("background-color", "rgb(251, 227, 207)")
        view.get_by_text("What was run").click()
        expect(view.locator(".description p")).to_be_visible()
        assert expected.describe().startswith(view.locator(".description p").text_content() + "\n\n")

    with serving(tiny.fresh(), out=tmp_path) as server:
        fill(visit(page, server, foil=""), typed)
        type_sites(page, "mlp_out.0@last")
        expect(page.locator("#sites")).to_contain_text("mlp_out.0@last")
        page.click("#joint")
        expect(page.locator("#joint-card .mistake")).to_contain_text('Set "Space before the answer"')
        page.locator("#space").get_by_text("no", exact=True).click()
        page.click("#joint")
        expect(done(page, "joint").locator(".finding")).to_have_text(expected.finding())
        shows_it(done(page, "joint"))
        page.click("#joint-save")
        expect(page.locator("#messages")).to_contain_text("1-joint")
    with serving(tmp_path) as server:
        shows_it(visit(page, server).locator("#shown"))


def test_saved_results_are_browsed_a_damaged_one_says_so_and_a_reload_stays_at_it(page, tmp_path):
    scored = interp.score(tiny.model(), IOI[:4], out=tmp_path / "a <b>")
    (tmp_path / "broken #2").mkdir()
    (tmp_path / "broken #2" / "meta.json").write_text("{")
    with serving(tmp_path) as server:
        expect(visit(page, server).locator("#shown .finding")).to_have_text(scored.finding())
        expect(page.locator("#shown h2")).to_have_text("a <b>")
        expect(page.locator("#shown .boxlayer .box").first).to_be_attached()
        exec(page.locator("pre").text_content(), names := {})
        assert names["result"].table.equals(scored.table)
        page.get_by_text("broken").click()
        expect(mistake := page.locator("#shown .mistake")).to_have_text(re.compile("^broken #2 holds no saved result"))
        page.reload()
        expect(mistake).to_contain_text("broken #2")


@pytest.mark.slow
def test_a_saved_circuits_node_opens_in_view_or_says_that_its_folder_has_changed(page, tmp_path):
    found = interp.circuit(tiny.model(), IOI[1:3], held_out=IOI[:1], edges=60, steps=1, out=tmp_path / "circuit")
    head, other, *_ = (name for name in dict.fromkeys(found.edges(60)["sender"]) if name.startswith("head"))
    with serving(tmp_path) as server:
        expect(visit(page, server).locator("#circuit-graph .bars .point").first).to_be_attached()
        click_node(page.locator("#circuit-graph .js-plotly-plot"), head)
        total = found.edges().query("sender == @head")["estimated_effect"].sum()
        expect(shown := page.locator("#node-shown")).to_contain_text(
            f"{head} on the training pairs, through all its edges, is {total:.3g}"
        )
        expect(shown.locator(".finding")).to_be_in_viewport()
        expect(shown.locator("tbody tr").first).to_contain_text(head.removeprefix("head"))
        expect(shown.locator(".hm image")).to_be_attached()

        (tmp_path / "circuit").rename(tmp_path / "moved")
        choose(page, "node", other)
        expect(shown.locator(".mistake")).to_contain_text("circuit")
        expect(shown.locator(":is(table, .finding)")).to_have_count(0)
        found.save(tmp_path / "circuit")
        choose(page, "node", head)
        expect(shown.locator(".mistake")).to_contain_text("has changed since")
