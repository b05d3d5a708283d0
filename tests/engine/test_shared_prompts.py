"""Cells with one prompt and one edit share their rows, and give what they give apart."""

import numpy as np
import pytest

import interp
from interp.backend.stack import Stack
from interp.model import runner_of
from tests import tiny
from tests.loops import assert_close

METRICS = ["metric_clean", "metric_corrupt", "metric_patched"]
# Two start alike, one is the start of another, and one is a single token.
FOLLOWUPS = ["Dan went to the store", "Dan went home with Laura", "Dan went", "to", "Kevin gave a store to Zoë"]


def responses(corrupt=lambda number: "Laura went to the store"):
    return interp.read_pairs(
        [
            {"context": "When?", "clean": "Laura just went to the store", "corrupt": corrupt(number), "followup": text}
            for number, text in enumerate(FOLLOWUPS)
        ]
    )


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, forward = [], Stack.forward

    def counting(stack, tokens, *rest):
        sizes.append(len(tokens))
        return forward(stack, tokens, *rest)

    monkeypatch.setattr(Stack, "forward", counting)
    return sizes


def assert_as_on_whole_passes(family, call):
    assert_close(*(call(tiny.model(family, engine)).table[METRICS] for engine in ("auto", "plain")))


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_responses_to_one_dialogue_get_the_values_of_whole_passes(family):
    sites = ["resid_pre", "attn_out", "mlp_out", "resid_post"]
    assert_as_on_whole_passes(family, lambda model: interp.sweep(model, responses(), sites, at="utterance:last"))


@pytest.mark.parametrize(
    "options",
    [
        {"sites": "head", "at": "each", "layers": [1]},
        {"sites": ["k", "pattern"], "at": "utterance"},
        {"sites": "resid_post", "at": "last", "direction": "necessity"},
        {"sites": "resid_post", "at": "followup"},
        {"sites": "neuron", "at": "utterance:last", "layers": [1], "replace_with": "zero"},
        {"sites": "mlp_out", "at": "utterance:last", "replace_with": "resample"},
        {"sites": "mlp_out", "at": "utterance:last", "replace_with": interp.Add(np.eye(32)[3], scale=[1, 2, 2.001])},
        {"sites": "attn_out", "at": "utterance:last", "metric": "kl"},
    ],
)
def test_so_do_other_sites_positions_and_edits(options):
    assert_as_on_whole_passes("llama", lambda model: interp.sweep(model, responses(), **options))


def test_one_prompt_with_several_answers_gets_the_values_of_whole_passes():
    prompt = {"clean": "When Kevin and Laura went, Kevin gave", "corrupt": "When Kevin and Dan went, Kevin gave"}
    endings = [("to", "a"), ("a", "the"), ("Quentin", "Quincy"), ("Quincy", "to")]
    pairs = interp.read_pairs([prompt | {"answer": answer, "foil": foil} for answer, foil in endings])
    assert_as_on_whole_passes("gpt2", lambda model: interp.sweep(model, pairs, "resid_pre", at="each"))


def test_an_edit_from_another_source_is_not_shared():
    pairs = responses(lambda number: f"{('Laura', 'Dan')[number % 2]} went to the store")
    options = {"sites": "resid_post.0", "at": "utterance:last", "direction": "necessity"}
    alone = [interp.patch(tiny.model("llama"), [pair], **options).table[METRICS].iloc[0] for pair in pairs]
    assert_close(interp.patch(tiny.model("llama"), pairs, **options).table[METRICS], alone)


def test_the_tokens_after_the_edit_run_once_as_far_as_they_agree(batch_sizes):
    model, pairs = tiny.model("llama"), responses()

    def rows_run_again(some):
        interp.patch(model, some, "resid_post.0", at="utterance:last")
        batch_sizes.clear()
        interp.patch(model, some, "resid_post.0", at="utterance:last")
        return sum(batch_sizes)

    apart = [rows_run_again([pair]) for pair in pairs]
    # The response of one token has only the rows that all have, and the third lies wholly within the first.
    assert 0 < rows_run_again(pairs) <= sum(apart) - 3 * apart[3] - apart[2]


def test_joined_cells_keep_to_the_size_of_a_batch(batch_sizes, monkeypatch):
    model, pairs = tiny.model("llama"), responses()
    expected = interp.patch(model, pairs, "resid_post.0", at="utterance:last").table[METRICS]
    most = max(batch_sizes[-1] - 1, 1)
    monkeypatch.setattr(runner_of(model).route, "rows", most)
    batch_sizes.clear()
    assert_close(interp.patch(model, pairs, "resid_post.0", at="utterance:last").table[METRICS], expected)
    assert max(batch_sizes) <= most
