"""Edits of the tokens of an answer and a foil, against hooks on plain transformers that run each of the two whole."""

import pytest
import torch
import transformers as hf

import interp
from interp.edits.values import draw_donors
from interp.methods.inputs import runner_and_items
from tests import loops, tiny
from tests.loops import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
routes = pytest.mark.parametrize("engine", ["auto", "plain"])
FAMILY = "llama"
V = torch.randn(32, generator=torch.Generator().manual_seed(0))
# A lone space and then digits; words of several tokens; and words of one token.
ROWS = [
    ("digits", "When Dan went to the big store, Kevin gave", "When Dan went to the store, Kevin gave", "742", "75"),
    ("words", "When Dan and Laura went, Kevin gave", "When Dan and Zoë went, Kevin gave", "to Quentin", "a Qu"),
    ("short", "When Dan went, Kevin gave", "When Dan went, Laura gave", "to", "a"),
]
PAIRS = interp.read_pairs(
    [
        dict(zip(("id", "clean", "corrupt", "answer", "foil"), row, strict=True))
        | {"who.clean": "Dan", "who.corrupt": "Dan"}
        for row in ROWS
    ]
)


def prompt(pair, side):
    return loops.encode(FAMILY, getattr(pair, side))


def endings(pair):
    start = len(prompt(pair, "clean"))
    return [loops.encode(FAMILY, f"{pair.clean} {word}")[start:] for word in (pair.answer, pair.foil)]


def difference(pair, side, changes_for):
    """`changes_for(ending)` gives the hooks of the run of the prompt with that ending."""
    answer, foil = (loops.logprob(FAMILY, prompt(pair, side), ending, changes_for(ending)) for ending in endings(pair))
    return answer - foil


def selected(pair, side, at, ending):
    end = len(prompt(pair, side))
    last = end if pair.id == "digits" else end - 1
    return {
        "all": range(end + len(ending)),
        "prompt": range(end),
        "answer": range(end, end + len(ending)),
        "answer:first": [end],
        "last": [last],
        "prompt:last": [end - 1],
        -2: [last - 1],
    }[at]


def on(positions, change):
    def hook(x):
        x = x.clone()
        x[list(positions)] = change(x[list(positions)])
        return x

    return hook


def from_clean(pair, at, ending, site, layer):
    """The clean run's values, and for each selected position of the corrupt run the one that it takes."""
    clean, corrupt = prompt(pair, "clean"), prompt(pair, "corrupt")
    places = loops.partners(corrupt, clean) | {len(corrupt) + n: len(clean) + n for n in range(len(ending))}
    chosen = {target: source for target, source in places.items() if target in selected(pair, "corrupt", at, ending)}
    return loops.activation(FAMILY, clean + ending, site, layer), chosen, places


@routes
@pytest.mark.parametrize("at", ["all", "prompt", "answer", "answer:first", "last", "prompt:last", -2])
def test_a_patch_and_a_fixed_edit_reach_the_tokens_that_at_names(engine, at):
    model, place = tiny.model(FAMILY, engine), ("attn_out", 1)
    patched = [
        difference(
            pair, "corrupt", lambda ending, pair=pair: {place: loops.putting(*from_clean(pair, at, ending, *place)[:2])}
        )
        for pair in PAIRS
    ]
    assert_close(interp.sweep(model, PAIRS, "attn_out", at=at, layers=1).table["metric_patched"], patched)
    assert_close(interp.patch(model, PAIRS, interp.Site(*place, at=at)).table["metric_patched"], patched)
    added = [
        difference(pair, "corrupt", lambda ending, pair=pair: {place: on(selected(pair, "corrupt", at, ending), V.add)})
        for pair in PAIRS
    ]
    assert_close(
        interp.steer(model, PAIRS, "attn_out.1", at=at, replace_with=interp.Add(V)).table["metric_patched"], added
    )


@routes
@pytest.mark.parametrize(("at", "keys"), [("all", "who"), ("all", "answer"), ("answer", "prompt"), ("all", "last")])
def test_a_knockout_is_a_mask_for_the_answers_tokens_too(engine, at, keys):
    sites = [interp.Site("pattern", layer, at=at, keys=keys) for layer in range(3)]
    table = interp.patch(tiny.model(FAMILY, engine), PAIRS, sites, replace_with="zero").table
    expected = []
    for pair in PAIRS:
        scores, start = [], prompt(pair, "clean")
        who = range(len(loops.encode(FAMILY, "When")), len(loops.encode(FAMILY, "When Dan")))
        for ending in endings(pair):
            allowed = torch.ones(len(start + ending), len(start + ending)).tril().bool()
            for query in selected(pair, "clean", at, ending):
                allowed[query, list(who if keys == "who" else selected(pair, "clean", keys, ending))] = False
            mask = torch.zeros(1, 1, *allowed.shape).masked_fill(~allowed, -torch.inf)
            logits = tiny.original(FAMILY)[0](torch.tensor([start + ending]), attention_mask=mask).logits[0]
            scores.append(logits[len(start) - 1 : -1].log_softmax(-1)[range(len(ending)), ending].sum())
        expected.append(scores[0] - scores[1])
    assert_close(table["metric_patched"], expected)


@routes
def test_a_whole_pattern_is_patched_and_zeroed_on_the_answers_keys(engine):
    def patching(pair, ending):
        values, chosen, places = from_clean(pair, "all", ending, "pattern", 1)
        return {("pattern", 1): loops.putting(values, chosen, 2, places)}

    model = tiny.model(FAMILY, engine)
    expected = [difference(pair, "corrupt", lambda ending, pair=pair: patching(pair, ending)) for pair in PAIRS]
    assert_close(interp.patch(model, PAIRS, "pattern.1.2").table["metric_patched"], expected)
    expected = [difference(pair, "clean", lambda _: {("pattern", 1): torch.zeros_like}) for pair in PAIRS]
    assert_close(interp.patch(model, PAIRS, "pattern.1", replace_with="zero").table["metric_patched"], expected)


@routes
@pytest.mark.parametrize("basis", [None, torch.eye(32)])
def test_a_function_gets_the_prompt_together_and_each_token_of_an_answer_alone(engine, basis):
    def mixing(current, source):
        return current.flip(0) / 2 + source.mean(0)

    def changes(pair, ending):
        values, chosen, _ = from_clean(pair, "all", ending, "mlp_out", 1)
        end = len(prompt(pair, "corrupt"))
        calls = [sorted(target for target in chosen if target < end), *([n] for n in chosen if n >= end)]

        def hook(x):
            x = x.clone()
            for targets in calls:
                x[targets] = mixing(x[targets], values[[chosen[target] for target in targets]])
            return x

        return {("mlp_out", 1): hook}

    table = interp.patch(tiny.model(FAMILY, engine), PAIRS, "mlp_out.1", replace_with=mixing, basis=basis).table
    assert_close(table["metric_patched"], [difference(p, "corrupt", lambda e, p=p: changes(p, e)) for p in PAIRS])


@routes
def test_a_source_gives_the_answers_tokens_their_partners_or_its_one_token(engine):
    def of_layer(pair, ending):
        return {("mlp_out", 1): loops.putting(*from_clean(pair, "all", ending, "mlp_out", 0)[:2])}

    def of_token(pair, ending):
        value = loops.activation(FAMILY, prompt(pair, "clean"), "mlp_out", 1)[2]
        return {("mlp_out", 1): lambda x: value.expand_as(x)}

    sources = [(interp.Source(layer=0), of_layer), (interp.Source(layer=0, at="all"), of_layer)]
    for source, changes in [*sources, (interp.Source(at=2), of_token)]:
        table = interp.patch(tiny.model(FAMILY, engine), PAIRS, "mlp_out.1", source=source).table
        expected = [difference(p, "corrupt", lambda e, p=p, changes=changes: changes(p, e)) for p in PAIRS]
        assert_close(table["metric_patched"], expected)


def after_the_prompt(pair, ending, site):
    """The corrupt run's values from the prompt's last token to the one that predicts the ending's last."""
    start = prompt(pair, "corrupt")
    return loops.activation(FAMILY, start + ending, site, 1)[len(start) - 1 : -1]


@routes
def test_mean_and_resample_match_the_answers_tokens_from_their_start(engine):
    model, by_depth = tiny.model(FAMILY, engine), {}
    for pair in PAIRS:
        runs = [after_the_prompt(pair, ending, "mlp_out")[1:] for ending in endings(pair)]
        for depth in range(max(map(len, runs))):
            by_depth.setdefault(depth, []).append(torch.stack([run[depth] for run in runs if depth < len(run)]).mean(0))
    means = torch.stack([torch.stack(values).mean(0) for values in by_depth.values()])
    donors = draw_donors(runner_and_items(model, PAIRS)[1], seed=0)
    for name in ("mean", "resample"):
        expected = []
        for pair in PAIRS:
            donor = donors[pair.id].pair
            path = after_the_prompt(donor, endings(donor)[0], "mlp_out")
            values = means if name == "mean" else path[[min(n, len(path) - 1) for n in range(1, 20)]]

            def changes(ending, end=len(prompt(pair, "clean")), values=values):  # noqa: B008
                return {("mlp_out", 1): loops.putting(values, {end + n: n for n in range(len(ending) - 1)})}

            expected.append(difference(pair, "clean", changes))
        assert_close(
            interp.patch(model, PAIRS, "mlp_out.1@answer", replace_with=name).table["metric_patched"], expected
        )
        whole, parts = ("mlp_out.1@all", ["mlp_out.1@prompt", "mlp_out.1@answer"])
        assert_close(
            *(interp.patch(model, PAIRS, sites, replace_with=name).table["effect"] for sites in (whole, parts))
        )


@pytest.mark.parametrize("name", ["mean", "resample"])
def test_patterns_of_other_items_reach_answers_of_other_lengths_on_both_routes(name):
    pairs = [
        {"clean": f"When {word} went", "corrupt": f"When {word} gave", "answer": answer, "foil": "a"}
        for word, answer in (("a", "742"), ("the", "to"), ("to", "Qu"))
    ]
    replay, plain, before = (
        interp.patch(tiny.model(FAMILY, engine), pairs, "pattern.1", at=at, replace_with=name).table["effect"]
        for engine, at in (("auto", "all"), ("plain", "all"), ("auto", "prompt"))
    )
    assert_close(replay, plain)
    assert list((replay - before).abs() > 1e-4) == [True, False, True]


@routes
@pytest.mark.parametrize(("method", "shares"), [("attribution", [0]), ("integrated", [0.25, 0.75])])
def test_estimates_count_the_answers_tokens(engine, method, shares):
    options = {"at": "all", "layers": 1, "method": method, "steps": 2}
    table = interp.sweep(tiny.model(FAMILY, engine), PAIRS, "attn_out", **options).table
    expected = []
    for pair in PAIRS:
        share = torch.tensor(shares, dtype=torch.float32, requires_grad=True)
        for step in share:

            def changes(ending, pair=pair, step=step):
                put = loops.putting(*from_clean(pair, "all", ending, "attn_out", 1)[:2])
                return {("attn_out", 1): lambda x: x + step * (put(x) - x)}

            difference(pair, "corrupt", changes).backward(retain_graph=True)
        expected.append(share.grad.mean())
    assert_close(table["effect"], expected)


def test_every_probe_means_the_same_by_all():
    model = tiny.model(FAMILY)
    whole = interp.patch(model, PAIRS, "resid_post.2", at="all").table
    assert_close(whole["metric_patched"], whole["metric_clean"])
    found = interp.localize(model, PAIRS, "resid_post", at="all", layers=2, k=1, direction="sufficiency", controls=0)
    assert_close(found.table["effect"], whole["effect"])
    assert_close(interp.transfer(model, {"a": found}, {"b": PAIRS}).table["effect"], whole["effect"])
    assert_close(
        interp.subspace(model, PAIRS, at="all", layers=2, method="mean").table["whole_effect"], whole["effect"]
    )
    features = interp.sweep(model, PAIRS, "resid_post", at="all", layers=2, basis=V[None]).table
    assert_close(features["effect"], interp.patch(model, PAIRS, "resid_post.2", basis=V[None]).table["effect"])


def test_last_is_the_lone_space_in_sweeps_traces_next_tokens_and_the_lens_but_not_in_collect():
    model, pair = tiny.model(FAMILY), PAIRS[0]
    ids = prompt(pair, "clean") + endings(pair)[0][:1]
    each, last = (interp.sweep(model, pair, "resid_post", layers=1, at=at).table.iloc[-1] for at in ("each", "last"))
    assert (each["token"], each["span"], each["anchors"]) == (" ", "answer", '["last"]')
    assert_close(each["effect"], last["effect"])
    assert_close(
        interp.sweep(model, pair, "resid_post", layers=1, at=each["position"]).table["effect"], [last["effect"]]
    )
    listed = interp.patch(model, pair, "resid_post.2@last", next_tokens=2).next_tokens.query("run == 'patched'")
    assert_close(listed["probability"], loops.logits(FAMILY, ids)[-1].softmax(-1).topk(2).values)
    assert_close(interp.collect(model, pair, "head.1")["head", 1][0], loops.activation(FAMILY, ids, "head", 1)[-2])
    lens = interp.logit_lens(model, pair).summary().iloc[-1]
    assert_close(lens["answer_probability"], loops.logits(FAMILY, ids)[-1].softmax(-1)[endings(pair)[0][1]])
    traced = interp.trace(model, pair, layers=1, span="last", draws=1, only_correct=False, metric="logp").table
    assert traced["token"][traced["effect"].abs() > 1e-5].tolist() == [" "]


def test_direct_attribution_reads_the_digit_after_a_lone_space():
    pair = {"clean": PAIRS[0].clean, "corrupt": PAIRS[0].corrupt, "answer": "7", "foil": "4"}
    space, seven, four = endings(PAIRS[0])[0][:3]
    logits = loops.logits(FAMILY, [*prompt(PAIRS[0], "clean"), space])[-1]
    assert_close(
        interp.logit_attribution(tiny.model(FAMILY), [pair]).table["metric_clean"][0], logits[seven] - logits[four]
    )


def test_a_negative_position_may_be_typed_in_a_site():
    typed = interp.patch(tiny.model(FAMILY), PAIRS, "pattern.1[-3]@-2", replace_with="zero")
    given = interp.patch(tiny.model(FAMILY), PAIRS, interp.Site("pattern", 1, keys=-3), at=-2, replace_with="zero")
    assert typed.table["effect"].abs().min() > 0
    assert_close(typed.table["effect"], given.table["effect"])


def test_steering_at_every_step_edits_a_lone_space_once():
    options = {"replace_with": interp.Add(V), "steps": "every"}
    for at, sites in (("last", ["answer"]), ("who", ["who", "answer"])):
        steered = interp.steer(tiny.model(FAMILY), PAIRS[0], "mlp_out.1", at=at, **options)
        sites = [f"mlp_out.1@{place}" for place in sites]
        patched = interp.patch(tiny.model(FAMILY), PAIRS[0], sites, replace_with=interp.Add(V))
        assert_close(steered.table["effect"], patched.table["effect"])


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PAIRS[2], {"at": "answer"}, "Every answer and foil is one token"),
        (PAIRS, {"at": "foil"}, "the answer and the foil alike"),
        (PAIRS, {"at": "answer:last"}, "nothing is scored after"),
        (PAIRS, {"at": -40}, "position -40 is outside"),
        (PAIRS, {"sites": "pattern", "at": "last", "keys": "each"}, 'no keys="each"'),
        (PAIRS, {"at": "answer", "source": interp.Source(at="who")}, "no partners"),
        (PAIRS, {"at": "who", "source": interp.Source(at="answer")}, "only to the answer"),
    ],
)
def test_a_place_that_cannot_be_edited_is_refused(pairs, options, message):
    with pytest.raises(interp.InputError, match=message):
        interp.sweep(tiny.model(FAMILY), pairs, **options)


@pytest.mark.slow
def test_a_knockout_reaches_the_token_that_predicts_a_digit_in_smollm2():
    name, text = "HuggingFaceTB/SmolLM2-135M", "The code is 7. Remember it. The code is"
    network, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        hf.AutoTokenizer.from_pretrained(name),
    )
    ids = tokenizer.encode(f"{text} 7")
    digit = ids.index(ids[-1])

    def score(queries):
        allowed = torch.ones(len(ids), len(ids)).tril().bool()
        allowed[:queries, digit] = False
        mask = torch.zeros(1, 1, *allowed.shape).masked_fill(~allowed, -torch.inf)
        with torch.no_grad():
            return (
                network(torch.tensor([ids]), attention_mask=mask)
                .logits[0, -3:-1]
                .log_softmax(-1)[[0, 1], ids[-2:]]
                .sum()
            )

    model = interp.load(name, bos=False, device="cpu")
    sites = [interp.Site("pattern", layer, keys=digit) for layer in range(model.n_layers)]
    everywhere, in_prompt = (
        interp.patch(model, [{"clean": text, "answer": "7"}], sites, at=at, replace_with="zero").table["effect"][0]
        for at in ("all", "prompt")
    )
    assert_close([everywhere, in_prompt], [score(0) - score(len(ids)), score(0) - score(len(ids) - 2)])
    assert everywhere > in_prompt + 1
