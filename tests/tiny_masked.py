"""Tiny random masked models: `loaded` gives one in interp, and `original` the same in plain transformers."""

from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import interp
from tests import tiny
from tests.items import DIALOGUES, IOI

FAMILIES = {
    "bert": tiny.SHAPE,
    "roberta": tiny.SHAPE,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 3, "n_heads": 4},
}


@cache
def original(family):
    core = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")}
    texts = [f"{pair.clean} {pair.followup} quiz jinx" for pair in (*IOI, *DIALOGUES)]
    core.train_from_iterator(
        texts, trainers.WordPieceTrainer(vocab_size=200, special_tokens=list(special.values()), show_progress=False)
    )
    core.decoder, core.post_processor = decoders.WordPiece(), processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=128, pad_token_id=1, **FAMILIES[family]
    )
    network = hf.AutoModelForMaskedLM.from_config(config).eval().requires_grad_(False)
    for weight in network.parameters():
        weight += torch.randn_like(weight) * 0.15
    return network, tokenizer


def loaded(family="bert", **options):
    return interp.load(original(family)[0], tokenizer=original(family)[1], **options)
