"""A text gets the tokens and the words that it has as a whole."""

import math
import warnings

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import interp
from tests import tiny
from tests.tiny_encoders import original


def masked_by_loop(network, tokenizer, text, sizes=None):
    """Each token's log-probability, with the rest of its word masked too. `sizes` counts each word's tokens."""
    ids, values, start = torch.tensor([tokenizer(text)["input_ids"]]), [], 1
    for size in sizes or [1] * (ids.shape[1] - 2):
        for position in range(start, start + size):
            hidden = ids.index_fill(1, torch.arange(position, start + size), tokenizer.mask_token_id)
            with torch.no_grad():
                values.append(network(hidden).logits[0, position].log_softmax(-1)[ids[0, position]].item())
        start += size
    assert start == ids.shape[1] - 1
    return values


def by_characters(text):
    """A tokenizer that tells words apart only by spaces, as XLM-R's does, and has a token for each character."""
    pieces = ["<s>", "<pad>", "</s>", "<mask>", "▁", *sorted(set(text) - {" "})]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, cls_token="<s>", sep_token="</s>", mask_token="<mask>")


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("他买了书。", [2, 1, 1, 1, 1]),
        ("本をかった", [2, 1, 1, 1, 1]),
        ("เขามา", [2, 1, 1, 1, 1]),
        ("ab 他用cd写", [3, 2, 1, 2, 1]),
        ("책을 샀다", [3, 3]),
    ],
)
def test_where_a_script_has_no_spaces_a_word_ends_with_its_token(text, sizes):
    network, tokenizer = original("bert")[0], by_characters(text)
    model, expected = interp.load(network, tokenizer=tokenizer), sum(masked_by_loop(network, tokenizer, text, sizes))
    assert interp.score(model, [text]).table["logp_clean"][0] == pytest.approx(expected, abs=1e-4)
    assert -interp.surprisal(model, [text]).table["surprisal"].sum() * math.log(2) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_xlm_r_scores_chinese_regions_with_the_later_words_in_view():
    name, words = "FacebookAI/xlm-roberta-base", ["他", "昨天", "买了", "两", "本书", "。"]
    network, tokenizer = hf.AutoModelForMaskedLM.from_pretrained(name).eval(), hf.AutoTokenizer.from_pretrained(name)
    design = interp.read_regions([{"item": 1, "region": n, "text": word} for n, word in enumerate(words)], join="")
    found = -interp.surprisal(interp.load(network, tokenizer=tokenizer), design).table["surprisal"].sum() * math.log(2)
    assert found == pytest.approx(sum(masked_by_loop(network, tokenizer, "".join(words))), abs=2e-3)
    assert found == pytest.approx(-19.9, abs=0.05)


def decoder_by_loop(network, ids, count):
    with torch.no_grad():
        logprobs = network(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]][-count:].sum().item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "answer", "count"), [("Verse 1\n\nVerse 2\n\n", "Verse", 2), ("Dear Ann,\n\n", "I", 1)]
)
def test_a_prompt_has_the_tokens_that_it_has_before_its_answer(prompt, answer, count):
    name = "distilbert/distilgpt2"
    network, tokenizer = hf.AutoModelForCausalLM.from_pretrained(name).eval(), hf.AutoTokenizer.from_pretrained(name)
    ids = [tokenizer.bos_token_id, *tokenizer(prompt + answer)["input_ids"]]
    assert ids[1:-count] != tokenizer(prompt)["input_ids"]
    model, items = interp.load(name), [{"clean": prompt, "answer": answer}]
    with warnings.catch_warnings(action="error", category=interp.InterpWarning):
        score = interp.score(model, items).table.set_index("span").loc["answer", "logp_clean"]
        patched = interp.patch(model, items, "mlp_out.0", replace_with="zero").table["metric_clean"].item()
    assert [score, patched] == pytest.approx([decoder_by_loop(network, ids, count)] * 2, abs=2e-3)


def test_a_list_of_sentences_is_scored_but_a_file_with_an_unread_column_is_refused():
    network, tokenizer = tiny.original("gpt2")
    ids = [tokenizer.bos_token_id, *tokenizer("The bus is late.", add_special_tokens=False)["input_ids"]]
    result = interp.score(tiny.model(), ["The bus is late."])
    assert result.table["logp_clean"].item() == pytest.approx(decoder_by_loop(network, ids, len(ids) - 1), abs=1e-4)
    assert "log-probability of the whole text" in result.finding()
    with pytest.raises(interp.InputError, match='the column "other" was not read'):
        interp.score(tiny.model(), [{"clean": "The bus is late.", "other": "The bus are late."}])
