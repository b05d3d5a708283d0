"""Patches in masked models and encoder-decoders, on both routes, against hooks on plain transformers."""

import numpy as np
import pytest
import torch

import interp
from interp import Site
from tests import tiny_encoders
from tests.encoder_loops import loops
from tests.items import BLANKS, PROMPTS
from tests.loops import assert_close
from tests.tiny_encoders import ENCODER_DECODERS, FAMILIES, MASKED

METRICS = ["metric_clean", "metric_corrupt", "metric_patched"]
KINDS = ["embed", "resid_pre", "q", "k", "v", "pattern", "head", "attn_out", "resid_mid"]
KINDS += ["neuron", "mlp_out", "resid_post"]
UNITS = {"q": 3, "k": 1, "v": 1, "pattern": 2, "head": 3, "neuron": 17, "cross_pattern": 1, "cross_head": 2}
SAMPLE = ("bert", "modernbert", "flan_t5", "bart")
EVERY = [pytest.param(family, marks=[] if family in SAMPLE else pytest.mark.slow) for family in FAMILIES]


def pairs_of(family):
    return BLANKS if family in MASKED else PROMPTS


def sites_of(family):
    if family in MASKED:
        return KINDS
    return [*(f"encoder.{kind}" for kind in KINDS), *KINDS, "cross_pattern", "cross_head", "cross_out"]


@pytest.mark.parametrize("family", EVERY)
def test_every_site_equals_hooks_on_transformers(family):
    checked = interp.check(tiny_encoders.model(family)).table
    assert set(checked["site"][checked["status"] == "ok"]) == set(sites_of(family))
    effects = {}
    for number, name in enumerate(sites_of(family)):
        for layer in [0] if name.endswith("embed") else [0, 1]:
            site = Site(name, layer, UNITS.get(name.removeprefix("encoder.")))
            into, direction = (("corrupt", "sufficiency"), ("clean", "necessity"))[(number + layer) % 2]
            expected = [loops(family).metrics(pair, into, [(name, layer, site.unit)]) for pair in pairs_of(family)]
            for engine in ("replay", "plain"):
                found = interp.patch(tiny_encoders.model(family, engine), pairs_of(family), site, direction=direction)
                assert_close(found.table[METRICS], expected)
            effects[name] = max(effects.get(name, 0), found.table["effect"].abs().max())
    # The decoder's tokens are the same on both sides, and so are their embeddings.
    effects.pop("embed" if family in ENCODER_DECODERS else "", None)
    assert min(effects.values()) > 2e-4, effects


@pytest.mark.parametrize("family", EVERY)
def test_a_sweep_of_each_position_in_one_batch_equals_hooks_on_transformers(family):
    kinds = ["resid_pre", "head", "mlp_out", "resid_post"]
    sites = kinds if family in MASKED else [*kinds, *(f"encoder.{kind}" for kind in kinds), "cross_head"]
    pair = pairs_of(family)[0 if family in MASKED else 1]
    table = interp.sweep(tiny_encoders.model(family), [pair], sites, at="each").table
    plain = interp.sweep(tiny_encoders.model(family, "plain"), [pair], sites, at="each").table
    assert_close(table[METRICS], plain[METRICS])
    table = table[table["paired_by"] == "position"] if "paired_by" in table else table
    moved = table[table["effect"].abs() > 1e-4].sample(frac=1, random_state=0).groupby("site").head(2)
    assert set(moved["site"]) == set(sites)
    for row in moved.itertuples():
        site = row.site, row.layer, row.unit if row.site.endswith("head") else None
        expected = loops(family).patched(pair, "corrupt", [site], lambda at, _, row=row: at == row.position)
        assert_close(row.metric_patched, expected)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_token_after_a_blank_is_patched_in_each_copy_of_the_text(family):
    pair = BLANKS[1]
    found = interp.patch(tiny_encoders.model(family), pair, "resid_post.0", at="suffix:last").table
    # The last token before [SEP] moves when the blank grows.
    where = {"where": lambda position, inputs: position == len(inputs[0]) - 2}
    assert_close(found[METRICS].iloc[0], loops(family).metrics(pair, "corrupt", [("resid_post", 0, None)], **where))
    assert abs(found["effect"][0]) > 1e-4


@pytest.mark.parametrize("engine", ["replay", "plain"])
@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_patching_the_encoders_whole_output_gives_the_clean_score(family, engine):
    pair = {"clean": "Kevin gave it", "corrupt": "Laura gave it", "answer": "Quentin", "foil": "to Quincy"}
    last = len(tiny_encoders.original(family)[0].get_encoder().get_submodule(loops(family).parts["blocks"])) - 1
    model = tiny_encoders.model(family, engine)
    assert len(model.run(pair["clean"]).tokens) == len(model.run(pair["corrupt"]).tokens)
    row = interp.patch(model, [pair], f"encoder.resid_post.{last}").table.iloc[0]
    assert abs(row["metric_clean"] - row["metric_corrupt"]) > 1e-2
    assert_close(row["metric_patched"], row["metric_clean"])


@pytest.mark.parametrize("family", EVERY)
def test_sites_patched_together_equal_hooks_on_transformers(family):
    sites = [("attn_out", 0, None), ("head", 1, 2), ("k", 1, 0), ("neuron", 1, 5)]
    if family in ENCODER_DECODERS:
        sites += [("encoder.head", 1, 0), ("cross_pattern", 1, 3)]
    expected = [loops(family).metrics(pair, "corrupt", sites) for pair in pairs_of(family)]
    for engine in ("replay", "plain"):
        found = interp.patch(tiny_encoders.model(family, engine), pairs_of(family), [Site(*site) for site in sites])
        assert_close(found.table[METRICS], expected)


@pytest.mark.parametrize("family", EVERY)
def test_scores_of_answers_and_foils_equal_transformers(family):
    table = interp.score(tiny_encoders.model(family), pairs_of(family)).table.set_index(["span", "id"])
    for side in ("clean", "corrupt"):
        found = table.loc["answer", f"logp_{side}"] - table.loc["foil", f"logp_{side}"]
        assert_close(found, [loops(family).difference(pair, side) for pair in pairs_of(family)])


@pytest.mark.parametrize("engine", ["replay", "plain"])
@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_an_encoder_decoder_writes_the_likeliest_tokens(family, engine):
    reference, texts = loops(family), ["When Kevin and Laura went", "Dan went"]
    found = interp.generate(tiny_encoders.model(family, engine), PROMPTS, "mlp_out.1", on=texts, max_tokens=6).table
    for text, written in zip(texts, found["unsteered"], strict=True):
        ids, tokens = reference.tokenizer.encode(text), []
        while len(tokens) < 6 and (token := reference.logits(ids, tokens)[-1].argmax().item()) != 2:
            tokens.append(token)
        assert written.strip() == reference.tokenizer.decode(tokens)


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_surprisal_is_that_of_the_answers_words(family):
    pairs = interp.read_pairs([{"clean": "Kevin gave it", "answer": "Quentin went home"}])
    rows = [{"item": 1, "source": "Kevin gave it", "text": word} for word in ("Quentin", "went", "home")]
    reference = loops(family)
    ((ids, answered, tokens),) = reference.steps("Kevin gave it", "Quentin went home")
    logprobs = reference.logits(ids, answered).log_softmax(-1)
    bits = -torch.stack([logprobs[place] for place in tokens.items()]).numpy() / np.log(2)
    for source in (pairs, rows):
        table = interp.surprisal(tiny_encoders.model(family), source).table
        assert table["text"].tolist() == ["Quentin", "went", "home"]
        assert_close(table["surprisal"], np.add.reduceat(bits, table["n_tokens"].cumsum() - table["n_tokens"]))
    with pytest.raises(interp.InputError, match='in a column "source"'):
        interp.surprisal(tiny_encoders.model(family), "Quentin went home")
