"""Marian's tokenizer cuts its source and its target in two ways, and does not tell a token's characters."""

import json

import numpy as np
import pytest
import sentencepiece
import torch
import transformers as hf

import interp
from tests import tiny_encoders
from tests.items import IOI

PAIR = {"clean": "Kevin gave a ring", "corrupt": "Laura gave a ring", "answer": "Kevin gab Ringe", "foil": "Laura"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, pieces = tmp_path_factory.mktemp("marian"), ["<unk>", "<pad>", "</s>"]
    corpora = {"source": [pair.clean for pair in IOI], "target": ["Kevin gab Laura Ringe", "Dan ging zum Laden"] * 9}
    for name, texts in corpora.items():
        with (folder / f"{name}.spm").open("wb") as file:
            options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=file, **options)
        learnt = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.spm"))
        pieces += map(learnt.id_to_piece, range(len(learnt)))
    # The tiny model has 200 tokens.
    vocabulary = [*dict.fromkeys(pieces), *(f"▁unused{number}" for number in range(200))][:200]
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(vocabulary)}))
    tokenizer = hf.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))
    for part in (tokenizer, tiny_encoders.original("marian")[0]):
        part.save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.filterwarnings("ignore:Recommended")
def test_answers_are_cut_as_targets_and_spans_and_words_find_their_tokens(folder):
    model, tokenizer = interp.load(folder), hf.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(PAIR["clean"], text_target=PAIR["answer"], return_tensors="pt")
    labels = inputs["labels"][0, :-1]
    assert labels.tolist() != tokenizer.encode(PAIR["answer"], add_special_tokens=False)
    logits = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)(**inputs).logits[0]
    logprobs = logits.log_softmax(-1)[torch.arange(len(labels)), labels]
    pairs = interp.read_pairs([PAIR | {"thing.clean": "ring", "thing.corrupt": "ring"}])
    assert interp.score(model, pairs).table["logp_clean"][0] == pytest.approx(logprobs.sum().item(), abs=1e-4)

    table = interp.surprisal(model, pairs).table
    counts = [len(tokenizer(text_target=word, add_special_tokens=False)["input_ids"]) for word in table["text"]]
    assert table["n_tokens"].tolist() == counts
    assert table["surprisal"].sum() == pytest.approx(-logprobs.sum().item() / np.log(2), abs=1e-4)
    tokens = interp.tokens(model, pairs).table
    assert "".join(tokens["token_clean"][tokens["spans"].str.contains("thing")]).strip() == "ring"
    assert interp.generate(model, pairs, "cross_out.1", max_tokens=3).table["unsteered"][0]
