import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.backend.rendering import render
from interp.edits.alignment import SIDES, align
from interp.edits.tokenising import tokenise
from interp.stimuli.pairs import Pair
from tests import loops, tiny
from tests.items import DIALOGUES, one_pair

CHATTY = ("llama", "mistral", "qwen3")


def rendered(family, pair, side="clean", **options):
    tokenizer = interp.load(tiny.model(family).bridge, **options)._runner.tokenizer
    return tokenizer, render(tokenizer, pair, side)


def span_text(tokenizer, text, name):
    return tokenizer.decode([text.ids[position] for position in text.spans[name]]).strip()


@pytest.mark.parametrize(("family", "count"), [("gpt2", 1), ("mistral", 1), ("qwen3", 0)])
def test_plain_text_has_one_bos_whether_or_not_the_tokenizer_adds_it(family, count):
    for model in (tiny.model(family), interp.load(tiny.model(family).bridge)):
        ids = model.run("When Kevin went").ids
        assert ids == [0] * count + tiny.original(family)[1].encode("When Kevin went", add_special_tokens=False)


def test_a_typed_bos_is_not_doubled():
    assert tiny.model().run("<s>When").ids == tiny.model().run("When").ids


@pytest.mark.parametrize("family", CHATTY)
def test_chat_ids_are_the_templates_own(family):
    pair = one_pair(context=["Hi."], clean="i only ask.", corrupt="i ask.", followup="Go on.")[0]
    roles = [("assistant", "Hi."), ("user", "I only ask."), ("assistant", "Go on.")]
    turns = [("user", ""), *roles] if family == "mistral" else roles
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = tiny.original(family)[1].apply_chat_template(messages, enable_thinking=False)["input_ids"]
    assert list(rendered(family, pair)[1].ids) == expected


def test_without_a_template_turns_get_speaker_labels():
    pair = one_pair(context=" Hi. __eou__ __eou__ Yes? ", clean="Just go.", corrupt="“go.”", followup="Fine.")[0]
    _, text = rendered("llama", pair, "corrupt", chat=False)
    assert text.encoded.string == "Speaker 1: Hi.\nSpeaker 2: Yes?\nSpeaker 1: “Go.”\nSpeaker 2: Fine."


@pytest.mark.parametrize("family", [*CHATTY, "gpt2"])
@pytest.mark.parametrize("turn", ["user", "Speaker", "Speaker 1: assistant", "Yes."])
def test_each_span_is_its_own_turn_even_when_turns_repeat_or_read_like_headers(family, turn):
    same = turn[0].upper() + turn[1:]
    pair = one_pair(context=[same, turn], clean=turn, corrupt="No.", followup=same)[0]
    tokenizer, text = rendered(family, pair)
    assert span_text(tokenizer, text, "utterance") == span_text(tokenizer, text, "followup") == same
    assert span_text(tokenizer, text, "context").replace(" ", "") == (same + turn).replace(" ", "")
    assert (
        text.spans["context"][-1]
        < text.spans["utterance"][0]
        <= text.spans["utterance"][-1]
        < text.spans["followup"][0]
    )


def test_spans_hold_when_the_template_rewrites_an_earlier_turn():
    pair = one_pair(
        context=["Hi.", "<think>long thoughts</think>Hello."], clean="Only you.", corrupt="You.", followup="Me?"
    )[0]
    tokenizer, text = rendered("qwen3", pair)
    assert [span_text(tokenizer, text, name) for name in ("context", "utterance", "followup")] == [
        "Hi.Hello.",
        "Only you.",
        "Me?",
    ]


def test_a_template_that_rewrites_the_follow_up_is_refused_by_item():
    pairs = one_pair(id="odd", context="", clean="Only you.", corrupt="You.", followup="a</think>b")
    with pytest.raises(interp.InputError, match=r"id odd.*rewrites"):
        interp.score(tiny.model("qwen3"), pairs)


def test_without_a_bos_the_first_token_is_missing_and_a_pair_that_differs_there_is_flagged():
    with pytest.warns(interp.InterpWarning, match="first token"):
        result = interp.score(tiny.model("qwen3"), one_pair(clean="a went to", corrupt="I went to"), surprisal=True)
    assert math.isnan(result.tokens["logp"][0])
    edit = result.table.set_index("span").loc["edit"]
    assert math.isnan(edit["logp_clean"])
    assert edit["n_clean"] == 0


@pytest.mark.parametrize(
    ("clean", "answer"), [("Kevin went to", "the"), ("Kevin went to ", "the"), ("Kevin went to", " the")]
)
def test_an_answer_is_tokenised_in_context_after_exactly_one_space(clean, answer):
    tokenizer, text = rendered("mistral", one_pair(clean=clean, corrupt="Dan went to", answer=answer)[0])
    assert [tokenizer.label(token) for token in text.answers[0]] == [" the"]
    assert list(text.ids + text.answers[0]) == loops.encode("mistral", "Kevin went to the")


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_token_never_straddles_prompt_and_answer(family):
    pairs = one_pair(id="cut", clean="The Ans", corrupt="A Ans", answer="wer", join="")
    tokenizer, text = rendered(family, pairs[0])
    assert list(text.ids) == loops.encode(family, "The Ans")
    assert tokenizer.decode(text.ids + text.answers[0]).endswith("The Answer")
    with pytest.warns(interp.InterpWarning, match="id cut.*tokenised apart"):
        interp.score(tiny.model(family), pairs)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("word", ["ọ̀rọ̀", "猫と犬", "👩‍🔬"])
def test_a_span_covers_every_piece_and_one_token_aligns_with_many(family, word):
    spans = {"noun.clean": word, "noun.corrupt": "store"}
    pairs = one_pair(clean=f"the {word} went", corrupt="the store went", answer="to", **spans)
    tokenizer, text = rendered(family, pairs[0])
    assert len(text.spans["noun"]) >= 9
    assert span_text(tokenizer, text, "noun") == word
    assert "".join(tokenizer.labels(text.encoded)).replace("⋯", "").endswith(f"the {word} went")
    (item,) = tokenise(tiny.model(family)._runner, pairs)
    assert item.partners("noun:last", "corrupt") == {item.spans["corrupt"]["noun"][-1]: text.spans["noun"][-1]}
    assert len(item.partners("noun", "clean")) == len(item.spans["corrupt"]["noun"])


TEXTS = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12).map(str.strip).filter(bool)


@given(family=st.sampled_from(["gpt2", "mistral", "llama"]), before=TEXTS, words=st.tuples(TEXTS, TEXTS), after=TEXTS)
def test_for_any_unicode_spans_cover_their_text_and_partners_are_one_to_one_and_in_order(family, before, words, after):
    clean, corrupt = (f"A {before} {word}" for word in words)
    pair = Pair("1", clean, corrupt, "1", "dialogue", context=(before,), followup=after)
    (item,) = tokenise(tiny.model(family)._runner, [pair])
    tokenizer = tiny.model(family)._runner.tokenizer
    for side in SIDES:
        text = item.texts[side]
        for name, typed in (("context", before), ("utterance", getattr(pair, side)), ("followup", after)):
            assert span_text(tokenizer, text, name) == typed.replace("▁", " " if family == "mistral" else "▁").strip()
        assert [p for name in ("prefix", "edit", "suffix") for p in item.spans[side][name]] == list(
            range(len(text.ids))
        )
    for positions in zip(*item.partners("all", "clean").items(), strict=True):
        assert list(positions) == sorted(set(positions))


@given(st.lists(st.integers(0, 2), max_size=8), st.lists(st.integers(0, 2), max_size=8))
def test_alignment_pairs_every_token_of_the_shorter_text(first, second):
    assert dict(align(first, second)) == loops.partners(first, second)
    assert len(align(first, second)) == min(len(first), len(second))


def test_the_token_view_shows_which_token_has_no_partner():
    view = interp.tokens(
        tiny.model(), one_pair(clean="Dan went to the <b> store", corrupt="Dan went to the store", answer="a")
    )
    lone = view.table[view.table["token_corrupt"].isna()]
    assert "".join(lone["token_clean"]) == " <b>"
    assert set(lone["spans"]) == {"edit"}
    assert view.table["spans"].iloc[-1] == "answer"
    assert "&lt;" in view._repr_html_()
    assert "utterance, edit" in repr(interp.tokens(tiny.model(), DIALOGUES))
