"""A masked model fills a text's blank, against plain transformers one mask at a time."""

import math

import pytest
import torch
import transformers as hf

import interp
from tests import tiny
from tests.tiny_encoders import MASKED, loaded, original


def by_loop(network, tokenizer, before, tokens, after):
    """Fill as many masks as there are tokens from left to right, and sum their log-probabilities."""
    ids = torch.tensor([tokenizer(before + tokenizer.mask_token * len(tokens) + after)["input_ids"]])
    total = 0.0
    for position, token in zip((ids[0] == tokenizer.mask_token_id).nonzero().flatten(), tokens, strict=True):
        with torch.no_grad():
            total += network(ids).logits[0, position].log_softmax(-1)[token].item()
        ids[0, position] = token
    return total


def scores(model, **cells):
    return interp.score(model, [cells]).table.set_index("span")


@pytest.mark.parametrize(
    ("mark", "masking"), [("[MASK]", "word"), ("___", "token"), ("______", "word"), ("<mask>", "word")]
)
@pytest.mark.parametrize("family", MASKED)
def test_the_answer_and_the_foil_fill_the_blank_from_left_to_right(family, mark, masking):
    network, tokenizer = original(family)
    texts = {"clean": ("Dan gave the ", " to Kevin."), "corrupt": ("Then Laura took a ", ", quickly")}
    options = {"answer": "quiz jinxes", "foil": "a"}
    table = scores(
        loaded(family, masking=masking), **{side: mark.join(ends) for side, ends in texts.items()}, **options
    )
    for name, option in options.items():
        tokens = tokenizer(option, add_special_tokens=False)["input_ids"]
        for side, (before, after) in texts.items():
            expected = by_loop(network, tokenizer, before, tokens, after)
            assert table.loc[name, f"logp_{side}"] == pytest.approx(expected, abs=1e-4)
            assert table.loc[name, f"n_{side}"] == len(tokens)
    assert table.loc["answer", "n_clean"] > 2
    assert table["logp_clean"].notna().all()


def test_the_masks_are_no_part_of_the_texts_own_score_and_spans_after_them_are_found():
    tokenizer = original("bert")[1]
    table = scores(loaded(), clean="Dan ___ to Kevin", answer="quiz jinx", **{"who.clean": "Kevin"})
    assert table.loc["full", "n_clean"] == len(tokenizer.tokenize("Dan to Kevin"))
    assert table.loc["who", "n_clean"] == len(tokenizer.tokenize("Kevin"))
    assert "blank" not in table.index


def test_a_blank_may_come_as_token_ids():
    tokenizer = original("bert")[1]
    expected = scores(loaded(), clean="Dan [MASK] to Kevin", answer="quiz").loc["answer", "logp_clean"]
    ids, answer = tokenizer("Dan [MASK] to Kevin")["input_ids"], tokenizer("quiz")["input_ids"][1:-1]
    for given in ({"answer": "quiz"}, {"answer_ids": [answer]}):
        assert scores(loaded(), clean_ids=ids, **given).loc["answer", "logp_clean"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("at", ["blank", "last"])
def test_the_blank_is_a_position_to_read(at):
    network, tokenizer = original("bert")
    ids = tokenizer("Dan [MASK] to Kevin", return_tensors="pt")["input_ids"]
    expected = network(ids, output_hidden_states=True).hidden_states[2][ids == tokenizer.mask_token_id]
    found = interp.collect(loaded(), ["Dan ___ to Kevin"], at=at, layers=1)["resid_post", 1]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"clean": "Dan ___ to ___.", "answer": "went"}, "has 2 blanks"),
        ({"clean": "Dan [MASK] [MASK] home.", "answer": "went"}, "has 2 blanks"),
        ({"clean": "Dan [MASK] home.", "corrupt": "Kevin [MASK] home."}, "nothing to fill it with"),
        ({"clean": "Dan ___ home.", "corrupt": "Kevin", "answer": "went"}, "only the clean text has a blank"),
        ({"clean": "Dan ___ home.", "answer": "猫"}, "no ordinary tokens"),
    ],
)
def test_a_blank_that_cannot_be_filled_is_refused(cells, message):
    with pytest.raises(interp.InputError, match=message):
        interp.score(loaded(), [cells])


def test_an_answer_that_would_share_a_token_with_the_text_is_tokenised_apart():
    network, tokenizer = original("bert")
    with pytest.warns(interp.InterpWarning, match="tokenised apart"):
        found = scores(loaded(), clean="Dan went t___ Kevin.", answer="o").loc["answer", "logp_clean"]
    tokens = [tokenizer.convert_tokens_to_ids("##o")]
    assert found == pytest.approx(by_loop(network, tokenizer, "Dan went t", tokens, " Kevin."), abs=1e-4)


@pytest.mark.parametrize("gap", ["_", "__", "[BLANK]", "<blank>", "MASK", "{}"])
def test_another_sign_for_a_gap_is_refused_in_a_finished_sentence(gap):
    for model in (loaded("bert"), tiny.model()):
        with pytest.raises(interp.InputError, match="looks like a blank"):
            scores(model, clean=f"Dan gave the {gap} to Kevin.", answer="ring")
    for text in (f"for {gap} in", f"Dan gave the {gap} to Kevin. It was a", "Call __init__ on x_1."):
        assert scores(tiny.model(), clean=text, answer="ring").loc["answer", "logp_clean"] < 0


def test_the_marked_item_has_an_answer_where_the_model_reads_it():
    model, (_, tokenizer) = loaded("bert"), original("bert")
    after = interp.score(model, [{"clean": "Dan went", "answer": "to"}]).describe()
    assert after.endswith(f"went⟨ to⟩ {tokenizer.sep_token}")
    inside = interp.score(model, [{"clean": "Dan ___ to", "answer": "went"}]).describe()
    assert inside.endswith(f"{tokenizer.mask_token} to {tokenizer.sep_token}\n  answer: ⟨ went⟩")


def test_a_mask_has_no_surprisal():
    with pytest.raises(interp.InputError, match="use score"):
        interp.surprisal(loaded(), "Dan [MASK] home.")


@pytest.mark.parametrize("text", ["The keys ___ rusty.", "A sparrow is a [MASK].", "Hi. A sparrow is a <mask>"])
def test_a_decoder_refuses_a_blank_unless_the_prompt_goes_on_to_ask_for_it(text):
    with pytest.raises(interp.InputError, match=r"cut the prompt just before it.*read the blank as text"):
        scores(tiny.model(), clean=text, answer="are")
    assert math.isfinite(scores(tiny.model(), clean=f"{text} Answer:", answer="are").loc["answer", "logp_clean"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_real_models_fill_a_blank(name):
    network, tokenizer = hf.AutoModelForMaskedLM.from_pretrained(name).eval(), hf.AutoTokenizer.from_pretrained(name)
    model = interp.load(network, tokenizer=tokenizer)
    for answer, foil in (("passerine", "7 trees"), ("bird", "tree")):
        result = interp.score(model, [{"clean": "A sparrow is a [MASK].", "answer": answer, "foil": foil}])
        right, wrong = (
            by_loop(network, tokenizer, "A sparrow is a ", tokenizer(f" {word}")["input_ids"][1:-1], ".")
            for word in (answer, foil)
        )
        margin = result.summary().set_index("span").loc["answer", "margin"]
        assert margin == pytest.approx(right - wrong, abs=2e-3)
    if "uncased" in name:
        assert margin == pytest.approx(5.63, abs=0.005)
