"""A result says what was run, and shows its first item as the model saw it."""

import re

import numpy as np
import pytest

import interp
from tests import tiny
from tests.every_probe import PROBES, SAVED, saved_in
from tests.items import DIALOGUES, IOI, PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
PAIR = {"clean": "When Dan went to the store", "corrupt": "When Kevin went to the store", "answer": "to", "foil": "a"}


def lines_of(result):
    """The marked item at the end of the description, by the labels of its lines."""
    rows = result.describe().split("\n\n")[-1].splitlines()[1:]
    return {label.strip(): text.strip() for label, _, text in (row.partition(":") for row in rows)}


def assert_is_prose(description):
    paragraph = description.split("\n\n")[0]
    assert paragraph.endswith(".")
    assert not re.search(r"\bnan\b|<NA>|None|  |\. \.|[{}]", paragraph), paragraph


@pytest.mark.parametrize("probe", PROBES)
def test_every_result_describes_itself_and_still_does_once_it_is_saved(probe, tmp_path):
    result = saved_in(tmp_path, probe)
    description = result.describe()
    assert_is_prose(description)
    assert probe == "combine" or result._describe_procedure() in description
    assert probe == "combine" or result._describe_procedure()
    assert probe == "agreement" or tiny.model("llama").name in description
    assert ("as the model saw it" in description) == (probe != "run_probe")
    item = description.split("\n\n")[-1]
    assert f"{result.finding()}\n\n{item}\n\n" in repr(result)
    assert interp.open_result(tmp_path).describe() == description
    marked = result.marked_item.html()
    assert marked in result._repr_html_()
    assert marked in interp.report(tmp_path).read_text("utf-8")


@pytest.mark.parametrize("probe", [name for name in SAVED if '"shown"' not in (SAVED[name] / "meta.json").read_text()])
def test_an_older_result_says_what_it_knows(probe):
    description = interp.open_result(SAVED[probe]).describe()
    assert_is_prose(description)
    assert "as the model saw it" not in description
    assert probe == "surprisal" or "its tokens were not recorded" in description


def test_a_patch_marks_what_it_copies_edits_and_scores():
    assert lines_of(interp.patch(tiny.model(), [PAIR], "resid_pre.1", at="edit")) == {
        "clean": "<s>When⌈ Dan⌉ went to the store⟨ to⟩",
        "corrupt": "<s>When⟦ Kevin⟧ went to the store⟨ to⟩",
        "foil": "⟨ a⟩",
    }
    moved = interp.patch(tiny.model(), [PAIR], "resid_pre.1", at="last", source=interp.Source(at="edit:last"))
    assert lines_of(moved)["clean"] == "<s>When⌈ Dan⌉ went to the store⟨ to⟩"
    assert lines_of(moved)["corrupt"] == "<s>When Kevin went to the⟦ store⟧⟨ to⟩"
    masked = interp.patch(tiny.model(), [PAIR], "pattern.1[edit]@last", replace_with="zero")
    assert lines_of(masked) == {"clean": "<s>When⌊ Dan⌋ went to the⟦ store⟧⟨ to⟩", "foil": "⟨ a⟩"}


def test_the_tokens_of_an_answer_are_marked_where_they_are_edited():
    whole, prompt = (
        lines_of(interp.patch(tiny.model(), PROMPTS[1:], "mlp_out.1", at=at, replace_with="zero"))
        for at in ("all", "prompt")
    )
    assert prompt["clean"].endswith("gave⟧⟨ Quentin⟩")
    assert re.search(r"gave⟧⟨⟦ Qu\w*⟧⟩⟨\w+⟩$", whole["clean"])
    assert re.fullmatch(r"⟨⟦ Qu\w*⟧⟩⟨\w+⟩", whole["foil"])


def test_a_dialogue_says_that_its_scored_tokens_were_not_edited():
    result = interp.patch(tiny.model(), DIALOGUES[:3], "mlp_out.1")
    assert lines_of(result)["corrupt"].endswith(f"⟧⟨ {DIALOGUES[0].followup}⟩")
    for text in (result.finding(), result.describe()):
        assert "nats per token" in text
        assert "The scored tokens were not edited." in text
    prompts = interp.patch(tiny.model(), IOI[:3], "mlp_out.1").finding()
    assert "nats summed over tokens" in prompts
    assert "not edited" not in prompts


def test_columns_are_named_by_what_they_were_read_as(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("good,bad,note\nDan went to the store,Dan went the store,first\n")
    description = interp.score(
        tiny.model(), interp.read_pairs(path, columns={"clean": "good", "corrupt": "bad"})
    ).describe()
    assert 'The columns read were "good" (as clean) and "bad" (as corrupt).' in description
    assert 'The column "note" was not used' in description


def test_a_long_text_is_shortened_around_its_marks():
    result = interp.collect(tiny.model(), ["Dan" + " went" * 200 + " to"], "resid_post.0")
    assert re.fullmatch(r"<s>Dan( went){26,28} … 14\d more tokens … ( went){30}⟦ to⟧", lines_of(result)["text"])


def test_an_items_text_stays_text_in_a_page():
    page = interp.collect(tiny.model(), [{"id": "<i>", "clean": "<b>Dan</b> & $x$"}], "resid_post.0")._repr_html_()
    assert re.sub("<[^>]*>", "", page).count("&lt;b&gt;Dan&lt;/b&gt; &amp; $x$") == 1
    assert "<i>" not in page


def test_a_divergence_is_stated_as_positive_and_says_where_it_is_read():
    prompts = [pair.clean for pair in IOI[:6]]
    result = interp.patch(tiny.model(), prompts, "mlp_out.1", replace_with="zero", metric="kl")
    assert "raises the KL divergence from the clean run's prediction at the last token." in result.finding()
    stated = float(re.search(r"The mean divergence is (\S+) nats", result.finding())[1])
    assert stated == pytest.approx(result.table["metric_patched"].mean(), rel=0.01)
    assert stated > 0


def test_steering_says_its_scale():
    added = interp.steer(tiny.model(), IOI[:4], "resid_post.1", scale=-2).finding()
    assert added.startswith("Adding -2 times the mean clean-minus-corrupt difference to resid_post.1 at the last token")
    taken = interp.steer(tiny.model(), IOI[:4], "resid_post.1", direction="necessity").finding()
    assert taken.startswith("Subtracting the mean clean-minus-corrupt difference from resid_post.1")
    vector = interp.patch(tiny.model(), IOI[:4], "resid_post.1", replace_with=interp.Add(np.arange(32.0), 0.5))
    assert vector.finding().startswith("Adding 0.5 times the vector to resid_post.1 at all tokens")


def test_a_knockout_says_from_which_tokens_to_which():
    sites = [f"pattern.{layer}[edit]@last" for layer in (0, 1)]
    finding = interp.patch(tiny.model(), IOI[:2], sites, replace_with="zero").finding()
    assert "from pattern.0 and pattern.1 at the last token to the tokens that differ in the clean run" in finding


def test_steering_other_items_says_where_the_shift_came_from():
    result = interp.generate(tiny.model(), IOI[:3], "mlp_out.1", on=["Dan went"], max_tokens=1)
    assert 'came from 3 other pairs, starting with "ioi_00"' in result.describe()
    assert "corrupt run" not in result.finding()


def test_one_prompt_is_not_said_to_have_no_direct_effect():
    result = interp.logit_attribution(tiny.model(), [PAIR | {"corrupt": PAIR["clean"]}])
    assert result.table["logit_clean"].abs().max() > 0
    assert "the two runs are the same" in result.finding()


@pytest.mark.slow
@pytest.mark.parametrize("make", ["heads", "tokens", "scales"])
def test_on_noise_the_largest_effect_is_doubted_nineteen_times_in_twenty(make):
    model, vector = tiny.model(), interp.Add(np.arange(32.0), [1, 2, 3, 4, 5])
    made = {
        "heads": lambda: interp.sweep(model, IOI[:8], "head", at="last"),
        "tokens": lambda: interp.sweep(model, DIALOGUES[:8], "resid_pre"),
        "scales": lambda: interp.patch(model, IOI[:8], "resid_post.1", replace_with=vector),
    }[make]()
    random, claims, trials = np.random.default_rng(0), 0, 200
    for _ in range(trials):
        table = made.table.assign(effect=random.standard_normal(len(made.table)))
        claims += "chance" not in type(made)(made.tables | {"table": table}, made.meta).finding()
    assert 0.015 <= claims / trials <= 0.08
