"""Which tokens the probes that score nothing read, and what their draws and files are taken for."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import PROMPTS, one_pair

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
MOODS = one_pair(clean="Act cheerful. The bus is", corrupt="Act gloomy. The bus is")
UNANSWERED = one_pair(context="Hello.", clean="I just went", corrupt="I went")


def stream_of(text, family="gpt2"):
    return loops.activation(family, loops.encode(family, text), "resid_post", 1)


@pytest.mark.parametrize("pairs", [MOODS, one_pair(clean="Dan went", corrupt="Dan gave")])
@pytest.mark.parametrize("side", ["clean", "corrupt"])
def test_a_sentence_is_read_to_its_end(pairs, side):
    expected = stream_of(getattr(pairs[0], side))
    for at, rows in (("last", expected[-1:]), ("all", expected), ("each", expected), (-2, expected[-2:-1])):
        found = interp.collect(tiny.model(), pairs, "resid_post.1", at=at, side=side)
        np.testing.assert_allclose(found["resid_post", 1], rows, atol=1e-4)
    lens = interp.logit_lens(tiny.model(), pairs[0], side=side, at="last")
    pattern = interp.attention(tiny.model(), pairs[0], 0, side=side, at="last")
    assert lens.meta["arguments"]["at"] == pattern.meta["arguments"]["at"] == len(expected) - 1


def test_a_linear_probe_reads_the_last_token_of_sentences():
    pairs = [{"clean": f"Act cheerful. {word} is", "corrupt": f"Act gloomy. {word} is"} for word in "ABCDEFGH"]
    last, end, edit = (
        interp.linear_probe(tiny.model(), pairs, at=at, layers=0).table for at in ("last", "full:last", "edit:last")
    )
    pd.testing.assert_frame_equal(last, end)
    assert not last.equals(edit)


def test_last_stays_before_an_answer_or_a_follow_up_and_an_answer_can_be_read():
    pair, whole = PROMPTS[1], stream_of(f"{PROMPTS[1].clean} {PROMPTS[1].answer}")
    length = len(loops.encode("gpt2", pair.clean))
    for at, rows in (("prompt", whole[:length]), ("answer", whole[length:]), ("answer:last", whole[-1:])):
        np.testing.assert_allclose(interp.collect(tiny.model(), pair, at=at)["resid_post", 1], rows, atol=1e-4)
    dialogue = one_pair(id="answered", context="Hello.", clean="I just went", corrupt="I went", followup="Oh, really.")
    positions = interp.collect(tiny.model("llama"), dialogue + UNANSWERED, layers=0).table["position"]
    assert positions[0] == positions[1]
    assert interp.collect(tiny.model(), PROMPTS[0], layers=0).table["token"].tolist() == [" gave"]


def test_a_collected_vector_does_not_depend_on_the_answer():
    # The tiny tokenizer starts "Quentin" with a token that is only a space.
    items = [{"clean": "Dan went", "answer": answer} for answer in ("Quentin", "to")]
    assert interp.tokens(tiny.model(), items[:1]).table["token_clean"].eq(" ").any()
    for at in ("last", -1):
        found = interp.collect(tiny.model(), items, "resid_post.1", at=at)["resid_post", 1]
        np.testing.assert_allclose(found, stream_of("Dan went")[[-1, -1]], atol=1e-4)


def test_a_shift_for_other_items_is_read_at_the_end_of_sentences():
    shift = interp.steer(tiny.model(), MOODS, "resid_post.1", on=PROMPTS).shift["resid_post.1"]
    np.testing.assert_allclose(shift, stream_of(MOODS[0].clean)[-1] - stream_of(MOODS[0].corrupt)[-1], atol=1e-4)


def test_tokens_shows_the_header_of_the_reply_that_collect_reads():
    shown = interp.tokens(tiny.model("llama"), UNANSWERED).table["token_clean"].dropna().tolist()
    assert shown == interp.collect(tiny.model("llama"), UNANSWERED, at="all", layers=0).table["token"].tolist()
    assert "".join(shown).endswith("<|turn|>assistant\n")


def test_items_with_one_prompt_each_get_a_draw_of_their_own():
    items = interp.read_pairs([{"id": number, "clean": "Dan went"} for number in range(40)])
    texts = interp.generate(tiny.model(), items, temperature=1, max_tokens=4).table["unsteered"]
    assert texts.nunique() == 40
    # Other chunks, another order and an edit that does nothing leave each item its draw.
    nothing = interp.Add(torch.zeros(32))
    again = interp.generate(tiny.model(), items[:30:-1], "mlp_out.0", replace_with=nothing, temperature=1, max_tokens=4)
    assert again.table["unsteered"].tolist() == again.table["steered"].tolist() == texts[:30:-1].tolist()


def test_findings_say_what_steering_did_and_how_an_answer_ranks():
    edit = interp.Add(torch.arange(32.0).sin(), [0, 50])
    written = interp.generate(tiny.model(), ["Dan went", "Dan gave"], "resid_post.2", replace_with=edit, max_tokens=2)
    assert "50 times the vector to resid_post.2 at the last token changed 2 of 2 continuations" in written.finding()
    assert "picked from 2 scales" in written.finding()
    *prompt, answer = loops.encode("gpt2", "Dan went to")
    logits = loops.logits("gpt2", prompt)[-1]
    rank = int((logits > logits[answer]).sum()) + 1
    assert interp.logit_lens(tiny.model(), "Dan went", answer="to").finding().endswith(f"and rank {rank}.")


def test_dialogues_with_one_prompt_each_get_samples_of_their_own():
    pairs = interp.read_pairs([{"context": "", "clean": "I went", "corrupt": f"I {verb}"} for verb in "abc"])
    table = interp.sample(tiny.model("llama"), pairs, n=2, max_tokens=4).table
    assert table.query("side == 'clean'")["response"].nunique() == 6
    later = interp.sample(tiny.model("llama"), pairs[1:], n=2, max_tokens=4).table
    assert later["response"].tolist() == table["response"][4:].tolist()


def test_generate_reads_the_file_that_on_names(tmp_path):
    (tmp_path / "my texts.csv").write_text("text\nDan went\nDan gave\n")
    table = interp.generate(tiny.model(), MOODS, "mlp_out.0", on=str(tmp_path / "my texts.csv"), max_tokens=1).table
    assert table["prompt"].tolist() == ["Dan went", "Dan gave"]
    with pytest.raises(interp.InputError, match=r"txets\.csv"):
        interp.generate(tiny.model(), MOODS, "mlp_out.0", on="txets.csv")
    assert len(interp.generate(tiny.model(), MOODS, "mlp_out.0", on="I opened texts.csv", max_tokens=1).table) == 1


@pytest.mark.parametrize("prompt", ["When Dan went", "When {} went"])
def test_trace_reads_a_file_of_prompts(tmp_path, prompt):
    (tmp_path / "facts.csv").write_text(f"prompt,subject,answer\n{prompt},Dan,to\n")
    found, expected = (
        interp.trace(tiny.model(), source, layers=0, draws=1, only_correct=False).table
        for source in (str(tmp_path / "facts.csv"), interp.read_prompts(tmp_path / "facts.csv"))
    )
    pd.testing.assert_frame_equal(found, expected)
    (tmp_path / "facts.csv").write_text("prompt,who,answer\nWhen Dan went,Dan,to\n")
    with pytest.raises(interp.InputError, match='Add a column "subject"'):
        interp.trace(tiny.model(), tmp_path / "facts.csv")


def test_the_lens_follows_an_answer_at_the_start_of_a_chats_reply():
    model, chat = tiny.model("llama"), interp.chat("Name a city.")
    row = interp.logit_lens(model, chat, answer="a").summary().iloc[-1]
    scores = interp.score(model, [{"context": "", "clean": "Name a city.", "prefill": "", "answer": "a"}]).table
    assert np.log(row["answer_probability"]) == pytest.approx(
        scores.set_index("span")["logp_clean"]["answer"], abs=1e-4
    )
