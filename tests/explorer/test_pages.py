"""The explorer as a user meets it, in a browser."""

import re
from threading import Event

import pytest

import interp
from interp.results.text import number
from tests import chromium, tiny
from tests.explorer.driving import add, choose, click, done, drawn, expect, fill, opened, rerun
from tests.items import IOI

pytestmark = [chromium.needed, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]
PAIRS = interp.datasets.ioi()[:4]
TYPED = {"clean": "When Kevin and Laura went, Kevin gave to", "corrupt": "When Kevin and Laura went, Laura gave to"}
TYPED |= {"answer": "Laura", "foil": "Kevin"}


@pytest.mark.slow
def test_from_typing_a_pair_to_a_joint_patch_the_page_and_its_python_give_the_apis_numbers(browser):
    model, pairs = tiny.model(), interp.read_pairs([TYPED])
    with opened(browser, tiny.fresh()) as page:
        fill(page, TYPED)
        page.click("#sweep")
        bits = interp.score(model, pairs, surprisal=True).tokens.query("side == 'corrupt'")["surprisal"]
        shown = done(page, "tokens").locator(".corrupt .bits").all_text_contents()
        assert [text for text in shown if text] == [f"{value:.1f}" for value in bits.dropna()]

        grid = interp.sweep(model, pairs).table.pivot(index="layer", columns="position", values="effect")
        assert drawn(page, "sweep", "z") == pytest.approx(grid.to_numpy(float), abs=1e-4)
        click(page, "sweep", last := int(grid.columns[-1]), 1)
        heads = interp.sweep(model, pairs, "head", layers=1, at=last).table["effect"]
        assert drawn(page, "heads", "y") == pytest.approx(heads.to_numpy(), abs=1e-4)
        neurons = interp.sweep(model, pairs, "neuron", layers=1, at=last, method="attribution").table
        top = neurons.sort_values("effect", key=abs, ascending=False)[:12]
        assert drawn(page, "neurons", "y") == pytest.approx(top["effect"].to_numpy(), abs=1e-4)
        expect(page.locator("#neurons-card .ytitle")).to_have_text("estimated effect (nats)")
        expect(done(page, "lens")).to_contain_text(interp.logit_lens(model, pairs[0]).finding())

        click(page, "heads", head := int(heads.abs().idxmin()), 0)
        expect(page.locator("#attention-card")).to_contain_text(interp.attention(model, pairs[0], 1, head).finding())
        sites = [f"head.1.{head}@{last}", f"neuron.1.{top['unit'].iloc[0]}@{last}"]
        add(page, "heads", sites[0])
        add(page, "neurons", sites[1])
        page.click("#joint")
        joint = interp.patch(model, pairs, sites, next_tokens=5)
        expect(done(page, "joint").locator(".finding")).to_have_text(joint.finding())
        for run, rows in joint.next_tokens.groupby("run"):
            expect(page.locator(f".runs .{run} b")).to_have_text(number(joint.table[f"metric_{run}"][0]))
            expect(page.locator(f".runs .{run} span")).to_have_text([f"{p:.1%}" for p in rows["probability"]])

        assert rerun(page, "joint").table["effect"][0] == pytest.approx(joint.table["effect"][0], abs=1e-5)
        assert list(rerun(page, "heads").table["effect"]) == pytest.approx(list(heads), abs=1e-5)
        for name in ("sweep", "neurons", "attention", "lens"):
            expect(page.locator(f"#{name}-card .finding")).to_have_text(rerun(page, name).finding())

        page.fill("#foil", "Peter")
        page.click("#read")
        expect(page.locator("#tokens-stale")).to_be_hidden()
        for name in ("sweep", "heads", "attention", "lens", "joint"):
            expect(page.locator(f"#{name}-stale")).to_be_visible()


@pytest.mark.slow
def test_a_set_is_tested_on_the_other_groups_of_the_file(browser):
    records = [pair.record() | {"group": group} for pair, group in zip(PAIRS, "aabc", strict=True)]
    with opened(browser, tiny.fresh(), records) as page:
        done(page, "tokens")
        page.click("#rest")
        expect(page.locator("#rest-card .mistake")).to_contain_text("The set is empty")
        choose(page, "site", "head")
        page.click("#sweep")
        for _ in range(2):  # The same cell answers again after a new sweep.
            click(page, "sweep", 3, 2)
            add(page, "sweep", "head.2.3@all")
            page.click("#sweep")
            expect(page.locator("#heads-card")).to_be_hidden()
        choose(page, "positions", "last")
        page.click("#rest")
        expected = interp.patch(tiny.model(), records[2:], "head.2.3@last")
        expect(done(page, "rest").locator(".finding")).to_have_text(expected.finding())
        assert list(rerun(page, "rest").table["id"]) == [pair.id for pair in PAIRS[2:]]


def test_a_mistake_is_a_message_and_awkward_text_stays_text(browser):
    text = " ".join(chromium.AWKWARD) + " ''' \"\\"
    with opened(browser, tiny.model()) as page:
        page.click("#sweep")
        expect(page.locator("#sweep-card .mistake")).to_contain_text("clean")
        fill(page, {"clean": f"{text} a", "corrupt": f"{text} a", "answer": "<b>"})
        page.click("#read")
        expect(done(page, "tokens").locator(".caution").first).to_contain_text("identical")
        assert page.locator("main b, main script").count() == 0
        assert "<script>alert(1)</script><b>bold</b>$x$" in "".join(
            page.locator(".clean bdi").all_text_contents()
        ).replace("␣", "")
        assert rerun(page, "tokens").items()["clean"][0] == f"{text} a"


@pytest.mark.slow
def test_long_work_shows_progress_and_a_second_tab_waits_for_its_own_answer(browser, monkeypatch):
    sweep, release = interp.sweep, Event()

    def slow(*arguments, progress, **options):
        while not release.wait(0.05):
            progress(3, 8)
        return sweep(*arguments, progress=progress, **options)

    with opened(browser, tiny.fresh(), PAIRS) as first:
        monkeypatch.setattr(interp, "sweep", slow)
        try:
            second = browser.new_page()
            second.goto(first.url)
            done(second, "tokens")
            choose(second, "picked", PAIRS[1].id)
            expect(second.locator("#tokens-card pre")).to_contain_text(PAIRS[1].clean)
            first.click("#sweep")
            expect(first.locator("#sweep-card .progress")).to_contain_text("3 of 8 pairs")
            second.click("#sweep")
            expect(second.locator("#sweep-card .progress")).to_have_text("Waiting for the model")
            first.click("#sweep-stop")
            expect(first.locator("#sweep-card .caution")).to_contain_text("Stopped")
            expect(second.locator("#sweep-card .progress")).to_contain_text("3 of 8 pairs")
            first.click("#sweep")
        finally:
            release.set()
        for page, pair in ((first, PAIRS[0]), (second, PAIRS[1])):
            expect(done(page, "sweep").locator(".finding")).to_have_text(sweep(tiny.model(), pair).finding())
        second.close()


def test_saved_results_are_browsed_and_a_damaged_one_says_so(browser, tmp_path):
    scored = interp.score(tiny.model(), PAIRS, out=tmp_path / "a <b>")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "meta.json").write_text("{")
    with opened(browser, tmp_path) as page:
        expect(page.locator("#shown .finding")).to_have_text(scored.finding())
        expect(page.locator("#shown h2")).to_have_text("a <b>")
        expect(page.locator("#shown .boxlayer .box").first).to_be_attached()
        exec(page.locator("pre").text_content(), names := {})
        assert names["result"].table.equals(scored.table)
        page.get_by_text("broken").click()
        expect(page.locator("#shown .mistake")).to_have_text(re.compile("^broken holds no saved result"))


def test_a_saved_circuits_node_opens_its_effect_its_edges_and_its_attention(browser, tmp_path):
    found = interp.circuit(tiny.model(), IOI[1:3], held_out=IOI[:1], edges=60, steps=1, out=tmp_path / "circuit")
    head = next(sender for sender in found.edges(60)["sender"] if sender.startswith("head"))
    with opened(browser, tmp_path) as page:
        page.locator("#circuit-graph .annotation", has_text=head.removeprefix("head.")).last.locator("g").last.click()
        total = found.edges().query("sender == @head")["estimated_effect"].sum()
        expect(shown := page.locator("#node-shown")).to_contain_text(
            f"{head} on the training pairs, through all its edges, is {total:.3g}"
        )
        expect(shown.locator("tbody tr").first).to_contain_text(head.removeprefix("head"))
        expect(shown.locator(".hm image")).to_be_attached()
