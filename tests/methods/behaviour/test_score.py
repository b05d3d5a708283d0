import math

import numpy as np
import pytest

import interp
from tests import loops, tiny
from tests.items import DIALOGUES, PROMPTS, one_pair


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_scores_are_chain_rule_sums_with_and_without_the_cache(family):
    models = (tiny.model(family), tiny.model(family, "plain"), interp.load(tiny.model(family).bridge, cache_bytes=0))
    pair = PROMPTS[1]
    ids = loops.encode(family, pair.clean)
    answer, foil = (loops.encode(family, f"{pair.clean} {word}")[len(ids) :] for word in (pair.answer, pair.foil))
    assert answer[0] == foil[0]
    expected = [loops.logprob(family, *parts).item() for parts in ((ids[:1], ids[1:]), (ids, answer), (ids, foil))]
    for model in models:
        rows = (
            interp.score(model, PROMPTS)
            .table.query("id == 'shorter'")
            .set_index("span")
            .loc[["full", "answer", "foil"]]
        )
        assert rows["logp_clean"].tolist() == pytest.approx(expected, abs=1e-4)
        assert rows["n_clean"].tolist() == [len(ids) - 1, len(answer), len(foil)]


def test_the_two_deltas_and_the_spans_add_up():
    table = interp.score(tiny.model("llama"), DIALOGUES).table
    np.testing.assert_allclose(table["delta_sum"], table["logp_clean"] - table["logp_corrupt"])
    full = table.query("span == 'full'").set_index("id")
    np.testing.assert_allclose(
        full["delta"], full["logp_clean"] / full["n_clean"] - full["logp_corrupt"] / full["n_corrupt"]
    )
    parts = table.query("span in ('prefix', 'edit', 'suffix')").groupby("id", sort=False)["logp_clean"].sum()
    np.testing.assert_allclose(parts, full["logp_clean"])
    assert list(full.index) == [pair.id for pair in DIALOGUES]
    assert list(full["word"]) == [pair.extra["word"] for pair in DIALOGUES]
    assert (table.query("span == 'context'")["delta"] == 0).all()


def test_the_probabilities_of_a_list_of_answers_add():
    def answer(words):
        pairs = one_pair(clean="Dan went", corrupt="Kevin went", answer=words)
        return interp.score(tiny.model(), pairs).table.set_index("span").loc["answer", "logp_clean"], interp.patch(
            tiny.model(), pairs, "mlp_out.0"
        ).table["metric_clean"][0]

    np.testing.assert_allclose(answer(["to", "Quentin"]), np.logaddexp(answer("to"), answer("Quentin")), atol=1e-5)


def test_words_sum_their_tokens():
    result = interp.score(
        tiny.model("mistral"), one_pair(clean="Zoë went, 猫 too", corrupt="Dan went", answer="Quentin"), surprisal=True
    )
    words, tokens = (table.query("side == 'clean'") for table in (result.words, result.tokens))
    assert words["word"].tolist() == ["Zoë", "went,", "猫", "too", "Quentin"]
    assert words["logp"].sum() == pytest.approx(tokens["logp"].sum())
    assert words["surprisal"].iloc[-1] == pytest.approx(
        -result.table.set_index("span").loc["answer", "logp_clean"] / math.log(2)
    )


def test_sentence_pairs_report_accuracy_by_the_summed_score():
    result = interp.score(
        tiny.model(),
        [
            {"clean": "Dan went", "corrupt": "Dan went to the store"},
            {"clean": "Dan went to a", "corrupt": "Dan went"},
            {"clean": "A", "corrupt": "A b"},
        ],
    )
    assert result.summary().set_index("span").loc["full", "accuracy"] == pytest.approx(2 / 3)


def test_an_extra_column_never_overwrites_one_of_ours():
    table = interp.score(tiny.model(), one_pair(clean="Dan went", corrupt="Dan gave", span="mine", delta="7")).table
    assert table[["span", "input_span", "input_delta"]].iloc[0].tolist() == ["full", "mine", "7"]


def test_a_text_beyond_the_context_is_refused_by_row_and_never_cut():
    with pytest.raises(interp.InputError, match=r"row 2 \(id long\).*context of 1,024"):
        interp.score(
            tiny.model(),
            [{"id": "ok", "clean": "a", "corrupt": "b"}, {"id": "long", "clean": "a " * 1100, "corrupt": "b"}],
        )
