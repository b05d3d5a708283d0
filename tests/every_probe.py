"""A small result of every probe: `PROBES` makes one, and `SAVED` has the folder of one that a release saved."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import interp
from interp.stimuli.words import WordPairs
from tests import tiny, tiny_encoders
from tests.items import BLANKS, DIALOGUES, GARDEN, IOI, PROMPTS, WORDS

VERSION_1 = Path(__file__).parent / "results/format-1"
# Probes that came after the first release have theirs in a folder of their own.
SAVED = {
    folder.name: folder
    for root in (VERSION_1, VERSION_1.with_name("format-1-later"))
    for folder in sorted(root.iterdir())
}
RATED = WordPairs(replace(pair, human=float(n % 5)) for n, pair in enumerate(WORDS[:10]))
RATINGS = [
    {"rater": rater, "item": pair.id, "value": 1 + (n * (rater + 1)) % 7}
    for n, pair in enumerate(DIALOGUES[:4])
    for rater in range(2)
]


def _scores(family):
    return interp.score(tiny.model(family), DIALOGUES[:4])


def _found(model, **job):
    return interp.localize(model, DIALOGUES[:4], "attn_out", at="last", k=1, **job)


def lengths(model, chunk):
    runs = {pair.id: model.run(pair.clean) for pair in chunk}
    return [{"id": name, "layer": n, "norm": run["resid_post", n].norm()} for name, run in runs.items() for n in (0, 1)]


PROBES = {
    "surprisal": lambda model, **job: interp.surprisal(model, GARDEN[:12], correction="space", **job),
    "subspace": lambda model, **job: interp.subspace(model, IOI[:4], layers=[0, 1], epochs=2, **job),
    "linear_probe": lambda model, **job: interp.linear_probe(model, IOI[:4], layers=[0, 1], **job),
    "collect": lambda model, **job: interp.collect(model, PROMPTS, ["resid_post", "head"], layers=1, **job),
    "run_probe": lambda model, **job: interp.run_probe(lengths, model, PROMPTS, values="norm", by="layer", **job),
    "score": lambda model, **job: interp.score(model, PROMPTS, surprisal=True, **job),
    "sweep": lambda model, **job: interp.sweep(
        model, PROMPTS, ["resid_pre", "head"], at="last", method="attribution", verify=2, **job
    ),
    "patch": lambda model, **job: interp.patch(model, PROMPTS, "head.1.1", next_tokens=2, **job),
    "sample": lambda model, **job: interp.sample(model, DIALOGUES[:2], 2, max_tokens=3, **job),
    "localize": _found,
    "transfer": lambda model, **job: interp.transfer(
        model, {"a": _found(model)}, {"b": DIALOGUES[4:6], "c": DIALOGUES[6:8]}, **job
    ),
    "path_patch": lambda model, **job: interp.path_patch(model, PROMPTS, "q.1.0", **job),
    "circuit": lambda model, **job: interp.circuit(model, IOI[:4], edges=10, **job),
    "check_circuit": lambda model, **job: interp.check_circuit(model, IOI[:4], ["head.1.1", "mlp.2@last"], **job),
    "explain": lambda model, **job: interp.explain(model, PROMPTS[0], nodes=6, edges=8, **job),
    "trace": lambda model, **job: interp.trace(
        model, interp.datasets.facts()[:2], layers=0, draws=1, only_correct=False, **job
    ),
    "steer": lambda model, **job: interp.steer(model, PROMPTS, "mlp_out.1", **job),
    "generate": lambda model, **job: interp.generate(model, PROMPTS, "mlp_out.1", max_tokens=3, **job),
    "logit_attribution": lambda model, **job: interp.logit_attribution(model, PROMPTS[:1], **job),
    "logit_lens": lambda model, **job: interp.logit_lens(model, "Dan went", answer="to", **job),
    "attention": lambda model, **job: interp.attention(model, "Dan went", 1, 0, **job),
    "top_examples": lambda model, **job: interp.top_examples(model, PROMPTS, "neuron.1.7", k=3, context=2, **job),
    "divergence": lambda model, **job: interp.divergence(model, tiny.model("olmo2"), PROMPTS, **job),
    "head_scores": lambda model, **job: interp.head_scores(model, PROMPTS, layers=[1, 2], **job),
    "similarity": lambda model, **job: interp.similarity(model, RATED, **job),
    "rate": lambda model, **job: interp.rate(model, RATED[:4], method="expectation", **job),
    "anisotropy": lambda model, **job: interp.anisotropy(model, RATED, pairs=4, correction="none", **job),
    "agreement": lambda model, **job: interp.agreement(RATINGS, {"tiny": _scores("llama")}, **job),
    "combine": lambda model, **job: interp.combine({name: _scores(name) for name in ("gpt2", "llama")}, **job),
    "compare": lambda model, **job: interp.compare(_scores("gpt2"), _scores("llama"), **job),
}


def probes_with_encoder(family):
    """Do as `PROBES` does, for a family of `tiny_encoders`."""
    is_masked = family in tiny_encoders.MASKED
    stack, pairs = ("", BLANKS) if is_masked else ("encoder.", PROMPTS)
    stream, facts = f"{stack}resid_post", interp.datasets.facts()[:2]

    def probe(name, items, *arguments, **options):
        return lambda model, **job: getattr(interp, name)(model, items, *arguments, **options, **job)

    probes = {
        "score": probe("score", pairs, surprisal=True),
        "sweep": probe("sweep", pairs, list(dict.fromkeys([stream, "resid_post", "pattern"])), layers=0),
        "mean": probe("sweep", IOI[:4], f"{stack}mlp_out", replace_with="mean", layers=1),
        "relevance": probe("sweep", pairs, f"{stack}head", at="last", method="relevance", verify=2),
        "integrated": probe("sweep", pairs, f"{stack}neuron", at="all", layers=0, method="integrated", steps=2),
        "cosine": probe("sweep", WORDS[:2], stream, layers=0),
        "patch": probe("patch", pairs, [f"{stack}head.1.1", "mlp_out.0"], at="last", next_tokens=2),
        "localize": probe("localize", IOI[:4], f"{stack}attn_out", at="last", k=1),
        "transfer": lambda model, **job: interp.transfer(
            model, {"a": probes["localize"](model)}, {"b": IOI[4:6]}, **job
        ),
        "trace": probe("trace", facts, stream, layers=0, draws=1, only_correct=False),
        "steer": probe("steer", pairs, f"{stack}mlp_out.1"),
        "subspace": probe("subspace", IOI[:4], stream, layers=0, epochs=2),
        "collect": probe("collect", pairs, [stream, f"{stack}head"], layers=1),
        "logit_lens": probe("logit_lens", pairs[0]),
        "attention": probe("attention", pairs[1], 1, 0, site="pattern" if is_masked else "cross_pattern"),
        "top_examples": probe("top_examples", pairs, f"{stack}neuron.1.7", k=3, context=2),
        "head_scores": probe("head_scores", pairs, keys="previous", site=f"{stack}pattern"),
    }
    if family in ("modernbert", "flan_t5"):
        probes["path_patch"] = probe("path_patch", pairs, "mlp.1", senders="head" if is_masked else "cross_head")
    if family == "modernbert":
        probes |= {"circuit": probe("circuit", IOI[:4], edges=10), "explain": probe("explain", pairs[0], nodes=6)}
    if not is_masked:
        probes["generate"] = probe("generate", pairs, "encoder.mlp_out.1", max_tokens=3)
    return probes


@cache
def shared_result(probe):
    """Give the probe's result on the tiny Llama. All tests share it, so none may change it."""
    return PROBES[probe](tiny.model("llama"))


@cache
def _first_saved(probe):
    folder = tiny.temporary_folder()
    return PROBES[probe](tiny.model("llama"), out=folder), folder


def saved_in(folder, probe):
    """Give the shared result of a call with `out=`, and put a copy of what that saved into `folder`."""
    result, first = _first_saved(probe)
    shutil.copytree(first, folder, dirs_exist_ok=True)
    return result
