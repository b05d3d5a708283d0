import json
import re
import shutil
from html import unescape

import pytest

import interp
from interp.results.text import number
from tests import chromium, tiny

PAIRS = interp.datasets.ioi()[:8]


def sections(folder):
    page = interp.report(folder).read_text("utf-8")
    found = re.findall(r"<section .*?<h2><bdi>(.*?)</bdi>(.*?)</section>", page, re.DOTALL)
    return {unescape(name): unescape(body) for name, body in found}


def test_each_result_has_its_finding_its_extreme_items_and_its_method(tmp_path):
    swept = interp.sweep(tiny.model(), PAIRS, "neuron", at="last", method="attribution", out=tmp_path / "10-sweep")
    patched = interp.patch(tiny.model(), PAIRS, "head.1.2", out=tmp_path / "2-deep" / "patch")
    found = sections(tmp_path)
    assert list(found) == ["2-deep/patch", "10-sweep"]
    assert swept.finding() in found["10-sweep"]
    assert "The first 50 of 144 rows" in found["10-sweep"]
    body, ranked = found["2-deep/patch"], patched.table.sort_values("effect", ascending=False)
    assert patched.finding() in body
    strongest, weakest = body.partition("Strongest items")[2].split("Weakest items")
    assert re.findall(r"ioi_\d+", strongest) == list(ranked["id"][:3])
    assert re.findall(r"ioi_\d+", weakest) == list(ranked["id"][::-1][:3])
    assert f">{number(ranked['effect'].iloc[0])}<" in strongest
    assert f"<dt>torch</dt><dd><bdi>{patched.meta['versions']['torch']}<" in body


def test_results_that_cannot_be_shown_say_why_and_leave_the_others_whole(tmp_path):
    whole = interp.score(tiny.model(), PAIRS, out=tmp_path / "whole")
    for name in ("cut", "edited", "newer"):
        shutil.copytree(tmp_path / "whole", tmp_path / name)
    (tmp_path / "cut" / "table.parquet").write_bytes(b"PAR1")
    whole.table.drop(columns="span").to_parquet(tmp_path / "edited" / "table.parquet")
    (tmp_path / "newer" / "meta.json").write_text(json.dumps(whole.meta | {"format_version": 99}))
    for name, after in (("unstarted", 0), ("stopped", 1)):

        def stop(done, total, after=after):
            if done >= after:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            interp.patch(tiny.model(), interp.datasets.ioi(), "head.0", out=tmp_path / name, progress=stop)
    found = sections(tmp_path)
    assert "table.parquet is damaged" in found["cut"]
    assert "is damaged" in found["edited"]
    assert "format version 99" in found["newer"]
    assert "no item is finished" in found["unstarted"]
    assert re.search(r"Partial result, with rows of \d+ of 32 items", found["stopped"])
    assert whole.finding() in found["whole"]


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(interp.InputError, match="no saved result"):
        interp.report(tmp_path)
    assert not list(tmp_path.iterdir())


@chromium.needed
@pytest.mark.slow
def test_the_report_draws_with_no_request_and_shows_awkward_text_as_it_is(tmp_path):
    texts = ["</script><!--", *chromium.AWKWARD]
    for index in range(2):
        records = [{"id": t, "clean": f"a {t}", "corrupt": f"a a {t}", "answer": "b"} for t in texts[index::2]]
        interp.score(tiny.model(), records, out=tmp_path / f"$x$ & {index}")
    with chromium.launched() as browser:
        page, requests, faults = chromium.watched(browser)
        page.goto(url := interp.report(tmp_path).as_uri())
        page.wait_for_selector("#result-2 .boxlayer .box", state="attached")
        assert page.locator("h2").all_text_contents() == ["$x$ & 0", "$x$ & 1"]
        assert {f"a {text}" for text in texts} <= set(page.locator("td").all_text_contents())
        assert page.locator("main b").count() == 0
        assert (requests, faults) == ([url], [])
