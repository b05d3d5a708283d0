import re
import threading
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import interp
from interp.methods.generation import generate as job
from tests import loops, tiny
from tests.items import IOI

TEXTS = ["When Kevin and Laura went to the store", "Dan gave", "A", "When Kevin gave a ring", "Dan went"]
VECTOR = torch.arange(32.0).sin()
SITE = "resid_post.1"


def length(text, item):
    return len(text)


def steered(items=TEXTS, scale=1.0, model=None, **options):
    options = {"max_tokens": 4, "steps": "every"} | options
    return interp.generate(model or tiny.model(), items, SITE, replace_with=interp.Add(VECTOR, scale), **options)


@cache
def drawn():
    return steered(scale=[0, 1, 4], n=3, temperature=1, metric=length)


def with_a_hook(family, ids, change, at="last", steps="every"):
    """Continue one prompt with transformers' own `generate`, and a hook on the output of block 1."""
    network, tokenizer = tiny.original(family)
    calls = []

    def hook(module, inputs, stream):
        if not calls or steps == "every":
            edited = slice(-1 if at == "last" else 0, None)
            stream[0, edited] = change(stream[0, edited])
        calls.append(stream.shape)

    with loops.blocks(network)[1].register_forward_hook(hook):
        ends = tokenizer.convert_tokens_to_ids(["<s>", "</s>", "<|turn|>", "<|end|>"])
        written = network.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=4, eos_token_id=ends)[
            0
        ].tolist()
    written = written[:-1] if written[-1] in ends else written
    return tokenizer.decode(written)[len(tokenizer.decode(ids)) :]


@pytest.mark.parametrize(
    ("family", "engine", "at", "steps"),
    [
        ("gpt2", "auto", "last", "every"),
        ("llama", "auto", "all", "every"),
        ("llama", "plain", "last", "prompt"),
        pytest.param("neox", "auto", "all", "prompt", marks=pytest.mark.slow),
        pytest.param("gemma2", "auto", "last", "every", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "auto", "all", "every", marks=pytest.mark.slow),
    ],
)
def test_steered_texts_of_unequal_prompts_are_those_of_transformers_with_a_hook(family, engine, at, steps):
    table = steered(scale=[2, -3], model=tiny.model(family, engine), at=at, steps=steps).table
    assert table["changed"].any()
    for row in table.itertuples():
        ids = loops.encode(family, TEXTS[int(row.id) - 1])
        assert row.steered == with_a_hook(family, ids, lambda x, scale=row.scale: x + scale * VECTOR, at, steps)
        if row.scale == 2:
            assert row.unsteered == with_a_hook(family, ids, lambda x: x)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_each_item_of_a_batch_has_its_own_edit(engine):
    pairs = [{"clean": clean, "corrupt": corrupt} for clean in TEXTS[:2] for corrupt in ("Dan went", "Laura went to a")]
    with mock.patch.object(job, "continue_draws", wraps=job.continue_draws) as writing:
        found = interp.generate(
            tiny.model("llama", engine), pairs, "attn_out.1", replace_with="pair", steps="every", max_tokens=4
        )
    assert writing.call_count == 1
    assert found.table["steered"].nunique() == found.table["group"].nunique() == 4
    for pair, text in zip(pairs, found.table["steered"], strict=True):
        value = loops.activation("llama", loops.encode("llama", pair["clean"]), "attn_out", 1)[-1]
        ids = loops.encode("llama", pair["corrupt"])
        start = len(ids)
        for _ in range(4):
            change = loops.putting([value], dict.fromkeys(range(start - 1, len(ids)), 0))
            ids.append(int(loops.logits("llama", ids, {("attn_out", 1): change})[-1].argmax()))
        assert text == tiny.original("llama")[1].decode(ids[start:])


@pytest.mark.slow
def test_in_half_precision_both_texts_of_an_item_run_the_same_tokens():
    with mock.patch.object(job, "continue_draws", wraps=job.continue_draws) as writing:
        steered(TEXTS[:1], model=tiny.fresh("llama", dtype="bfloat16"), at=2)
    assert [draw.edits.first_to_run() for draw in writing.call_args.args[1]] == [2, 2]


def test_a_users_edit_stays_on_the_calling_thread():
    threads = set()

    def double(activation, source):
        threads.add(threading.current_thread())
        return 2 * activation

    with mock.patch("interp.engine.replay.lanes_on", return_value=2):
        interp.generate(tiny.model(), TEXTS, SITE, replace_with=double, n=8, temperature=1, max_tokens=1)
    assert threads == {threading.current_thread()}


def test_a_list_of_scales_for_a_shift_equals_a_call_for_each():
    options = {"direction": "necessity", "steps": "every", "max_tokens": 3}
    both = interp.generate(tiny.model(), IOI[:3], SITE, scale=[30, -30], **options)
    alone = interp.generate(tiny.model(), IOI[:3], SITE, scale=-30, **options)
    texts = both.side_by_side()
    assert texts["scale -30"].tolist() == alone.table["steered"].tolist() != texts["scale 30"].tolist()
    assert re.match("Subtracting -?30 times the mean", both.finding())
    np.testing.assert_array_equal(both.shift[SITE], alone.shift[SITE])


def test_a_draw_depends_on_neither_the_other_items_nor_the_other_draws():
    table = drawn().table.query("scale == 4")
    assert table["draw"].tolist() == [0, 1, 2] * 5
    assert table["unsteered"].nunique() == 15
    few = steered(TEXTS[:2:-1], 4, n=2, temperature=1).table
    merged = few.merge(table, on=["prompt", "draw", "unsteered", "steered"])
    assert len(merged) == len(few) == 4
    one = interp.generate(tiny.model(), TEXTS, temperature=1, max_tokens=4).table
    assert one["unsteered"].tolist() == table.query("draw == 0")["unsteered"].tolist()


def stop_after_a_chunk(done, total):
    if done:
        raise KeyboardInterrupt


def test_a_stopped_job_draws_what_it_would_have(tmp_path):
    options = {"scale": [0, 1, 4], "n": 3, "temperature": 1, "metric": length, "out": tmp_path}
    with mock.patch.object(job, "MOST_ITEMS", 2):
        with pytest.raises(KeyboardInterrupt):
            steered(**options, progress=stop_after_a_chunk)
        assert "rows of 2 of 5 items" in interp.open_result(tmp_path).finding()
        pd.testing.assert_frame_equal(steered(**options).table, drawn().table)
    with pytest.raises(interp.InputError, match="n was 3, not 2"):
        steered(**options | {"n": 2})


def test_the_effect_is_steered_minus_unsteered_and_its_interval_goes_by_item():
    found = drawn()
    table = found.table
    assert table["effect"].tolist() == (table["steered"].map(len) - table["unsteered"].map(len)).tolist()
    assert not table.query("scale == 0")["changed"].any()
    by_item = table.query("scale == 4").groupby("id")["effect"].mean()
    row = found.summary().set_index("scale").loc[4]
    assert row["n"] == 5
    assert (row["effect_low"], row["effect_high"]) == pytest.approx(stats.ttest_1samp(by_item, 0).confidence_interval())
    assert "over 5 items, with 3 draws of each item" in found.finding()
    assert list(found.figure().data[1].y) == found.summary()["effect"].tolist()
    texts = found.side_by_side()
    assert list(texts) == ["id", "draw", "prompt", "unsteered", "scale 0", "scale 1", "scale 4"]
    assert texts["scale 4"].tolist() == table.query("scale == 4")["steered"].tolist()


def test_repeats_of_a_prompt_are_one_group_when_nothing_is_drawn():
    items = [{"clean": text, "group": group} for text, group in zip("AABBC", "vwwxy", strict=True)]
    found = steered(items, metric=length)
    assert found.table["group"].tolist() == list("vvvvy")
    assert found.summary()["n"].item() == 2
    assert "were put in one group" in found.describe()
    assert steered(items, metric=length, temperature=1).summary()["n"].item() == 4


def test_a_few_items_that_all_flip_do_not_give_an_interval_of_no_width():
    plain = steered().table["unsteered"]
    found = steered(scale=50, look_for=f"^({'|'.join(map(re.escape, plain))})$")
    row = found.summary().iloc[0]
    assert (row["metric_unsteered"], row["metric_steered"], row["effect_low"]) == (1, 0, -1)
    assert row["effect_high"] == pytest.approx(1 - 2 * 0.025 ** (1 / 5))
    assert "may be chance" in found.finding()
    assert "no mean effect on the share of texts that match" in steered(scale=[1, 2], look_for="never").finding()


def test_an_edited_models_text_is_not_called_unsteered_and_can_be_compared():
    edited = tiny.model().edited(SITE, interp.Add(VECTOR, 4))
    expected = steered(scale=4, at="all", metric=length).table
    plain, found = (interp.generate(model, TEXTS, max_tokens=4, metric=length) for model in (tiny.model(), edited))
    assert found.table["steered"].tolist() == expected["steered"].tolist()
    assert interp.compare(plain, found).table["difference"].tolist() == expected["effect"].tolist()
    unmeasured = interp.generate(edited, TEXTS, max_tokens=1)
    assert "unsteered" not in "".join([*found.table, *unmeasured.table])
    for result in (found, unmeasured, steered(model=edited, metric=length)):
        shown = [repr(result), result.describe(), result.figure().to_json(), *result.side_by_side(), *result.items()]
        assert not re.search("unsteered|Nothing was edited", " ".join(shown))


def test_two_steerings_are_compared_by_their_effects():
    other = steered(scale=[0, 1, 4], n=3, temperature=1, metric=length, steps="prompt")
    compared = interp.compare(drawn(), other)
    expected = other.summary()["effect"] - drawn().summary()["effect"]
    np.testing.assert_allclose(compared.summary()["difference"], expected, atol=1e-12)
    assert "the effect on the metric length at scale" in compared.finding()
    assert "differ in the argument steps" in compared.finding()
    with pytest.raises(interp.InputError, match="one metric= or look_for="):
        interp.compare(steered(), steered())
    with pytest.raises(interp.InputError, match="Use one for both"):
        interp.compare(steered(look_for="a"), steered(look_for="b"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "Give a temperature"),
        ({"look_for": "a("}, "no regular expression"),
        ({"look_for": "a", "metric": length}, "not both"),
        ({"metric": lambda text, item: re.search("never", text)}, "one finite number.*it gave None"),
        ({"metric": lambda text, item: np.nan}, "it gave nan"),
    ],
)
def test_what_cannot_be_measured_is_refused(options, message):
    with pytest.raises(interp.InputError, match=message):
        steered(TEXTS[:1], **options)


def test_a_comparison_gives_the_tables_p_where_that_disagrees_with_its_own():
    found = drawn()
    # With five items, no test of ranks can be significant.
    raised = found.table["effect"] + found.table["scale"] * (100 + found.table["id"].astype(int))
    compared = interp.compare(
        found, type(found)(found.tables | {"table": found.table.assign(effect=raised)}, found.meta)
    )
    assert compared.summary()["p_corrected"].min() == 3 / 16
    assert re.search(r"It holds up .* The table's p_corrected for it is 0\.188\.", compared.finding())


def test_a_metric_that_no_scale_moves_is_not_reported_at_the_scale_that_does_nothing():
    finding = steered(scale=[0, 50], look_for="never").finding()
    assert "At scale 50, the effect is 0" in finding
    assert "changed 5 of 5" in finding


def test_a_steered_and_a_plain_call_differ_only_in_their_sites():
    plain = interp.generate(tiny.model(), TEXTS, max_tokens=4, metric=length)
    finding = interp.compare(plain, steered(scale=4, at="all", metric=length)).finding()
    assert finding.endswith("The two runs differ in the argument sites (none against resid_post.1).")
