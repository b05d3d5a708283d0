"""Tiny random masked models and encoder-decoders.

`loaded` gives one in interp, `model` one that all tests share, and `original` the same in plain transformers.
"""

from collections import Counter
from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import interp
from tests import tiny
from tests.items import DIALOGUES, IOI

_BERT = tiny.SHAPE | {"max_position_embeddings": 128}
_SPECIAL = {"cls_token_id": 0, "bos_token_id": 0, "sep_token_id": 2, "eos_token_id": 2}
MASKED = {
    "bert": ("bert", _BERT),
    "roberta": ("roberta", _BERT),
    "xlm_roberta": ("xlm-roberta", _BERT),
    "distilbert": ("distilbert", {"dim": 32, "hidden_dim": 48, "n_layers": 3, "n_heads": 4}),
    "modernbert": ("modernbert", _BERT | _SPECIAL | {"local_attention": 6, "global_attn_every_n_layers": 2}),
}
# The two stacks have unlike depths, so that a layer of one cannot be taken for the other's.
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 1, "eos_token_id": 2}
_BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 128, "eos_token_id": 2}
for stack in ("encoder", "decoder"):
    _BART |= {f"{stack}_attention_heads": 4, f"{stack}_ffn_dim": 48}
ENCODER_DECODERS = {
    "t5": ("t5", _T5),
    "flan_t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART | {"bos_token_id": 0, "decoder_start_token_id": 2}),
    "marian": ("marian", _BART | {"decoder_start_token_id": 1, "scale_embedding": True, "forced_eos_token_id": 2}),
}
FAMILIES = MASKED | ENCODER_DECODERS


def _vocabulary(special, texts):
    """Give 200 tokens: every character, and then the commonest words. A trainer would give others in each process."""
    normalise, split = normalizers.BertNormalizer().normalize_str, pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    words = Counter(word for text in texts for word, _ in split(normalise(text)))
    characters = sorted(set("".join(words)))
    tokens = [*special, *characters, *(f"##{character}" for character in characters), *dict(words.most_common())]
    return {token: number for number, token in enumerate(list(dict.fromkeys(tokens))[:200])}


@cache
def _tokenizer(template):
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")}
    texts = [f"{pair.clean} {pair.followup}" for pair in (*IOI, *DIALOGUES)]
    core = Tokenizer(models.WordPiece(_vocabulary(special.values(), [*texts, "quiz jinx"]), unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("[SEP]", 2), ("[CLS]", 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="[SEP]", **special)


@cache
def original(family):
    tokenizer = _tokenizer("$A [SEP]" if family in ("t5", "flan_t5", "marian") else "[CLS] $A [SEP]")
    torch.manual_seed(0)
    kind, shape = FAMILIES[family]
    config = hf.AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=1, **shape)
    auto = hf.AutoModelForMaskedLM if family in MASKED else hf.AutoModelForSeq2SeqLM
    network = auto.from_config(config).eval().requires_grad_(False)
    for weight in network.parameters():
        weight += torch.randn_like(weight) * 0.15
    if hasattr(network, "final_logits_bias"):
        network.final_logits_bias.normal_()
    for name, weight in network.named_parameters():
        if name.endswith("Attention.q.weight"):
            # T5 does not divide its attention scores by the root of d_head. Its queries' weights hold that factor.
            weight *= 8**-0.5
    if family == "flan_t5":
        # T5 starts an unembedding of its own with weights near 1, which would give it the logits of no trained model.
        network.lm_head.weight *= 0.2
    if family == "bart":
        network.generation_config.forced_bos_token_id = 0
    return network, tokenizer


def loaded(family="bert", **options):
    return interp.load(original(family)[0], tokenizer=original(family)[1], **options)


@cache
def model(family="bert", engine="auto"):
    return loaded(family, engine=engine)
