"""The workloads, done with interp. Every run starts with an empty run cache."""

import numpy as np

import interp
from benchmarks import inputs
from benchmarks.harness import Work


def _loaded(name: str, engine: str = "replay") -> "interp.Model":
    return interp.load(inputs.folder_of(name), device="cpu", dtype="float32", engine=engine)


def _sweep(name: str, pairs: "interp.Pairs", site: str, at: str, keys: list[str], engine: str = "replay") -> Work:
    model = _loaded(name, engine)

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        table = interp.sweep(model, pairs[:1] if little else pairs, site, at=at, progress=False).table
        return table.groupby(keys)["metric_patched"].mean().to_numpy()

    return work


def resid(name: str = inputs.GPT2, engine: str = "replay") -> Work:
    return _sweep(name, inputs.prompts(), "resid_pre", "each", ["layer", "position"], engine)


def heads(engine: str = "replay") -> Work:
    return _sweep(inputs.GPT2, inputs.prompts(), "head", "all", ["layer", "unit"], engine)


def dialogue(engine: str = "replay") -> Work:
    return _sweep(inputs.CHAT, inputs.dialogues(), "resid_post", "utterance:last", ["layer"], engine)


def bert_resid() -> Work:
    return _sweep(inputs.BERT, inputs.blanks(), "resid_pre", "each", ["layer", "position"])


def cross_heads() -> Work:
    return _sweep(inputs.FLAN, inputs.flan_prompts(), "cross_head", "all", ["layer", "unit"])


def few_shot() -> Work:
    return _sweep(inputs.GPT2, inputs.few_shot(), "head", "last", ["layer", "unit"])


def large_dialogue(dtype: str) -> Work:
    model = interp.load(inputs.LARGE_CHAT, device="cpu", dtype=dtype, engine="replay")

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        options = {"at": "utterance:last", "layers": 22 if little else None, "progress": False}
        table = interp.sweep(model, inputs.dialogues()[:1], "resid_post", **options).table
        return table["metric_patched"].to_numpy()

    return work


def blimp() -> Work:
    model, files = _loaded(inputs.GPT2), inputs.blimp()

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        tables = (interp.score(model, pairs[:8] if little else pairs, progress=False).table for pairs in files)
        return np.concatenate(
            [table.query("span == 'full'")[["logp_clean", "logp_corrupt"]].to_numpy().ravel() for table in tables]
        )

    return work


def sample() -> Work:
    model, pairs = _loaded(inputs.CHAT), inputs.dialogues()
    # Draws differ between samplers, so the values that must agree are the real follow-ups' scores.
    table = interp.score(model, pairs, progress=False).table.query("span == 'followup'")

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        interp.sample(model, pairs[:1] if little else pairs, 2 if little else inputs.TURNS, progress=False)
        return table["delta"].to_numpy()

    return work


def similarity() -> Work:
    model, pairs = _loaded(inputs.GPT2), interp.datasets.polysemy()

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        table = interp.similarity(model, pairs[:2] if little else pairs, reading="echo", progress=False).table
        return table.query("readout == 'final' or (readout == 'resid_post' and layer < 11)")["cosine"].to_numpy()

    return work


def edit(name: str) -> Work:
    """A sweep of heads at the last token, under an edit or under none."""
    model, pairs, vector = _loaded(inputs.GPT2), interp.datasets.ioi(), np.random.default_rng(0).normal(size=64)
    replace_with = {"add": interp.Add(vector), "remove": interp.Remove(vector), "pair": "pair"}[name]

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        some = pairs[:1] if little else pairs
        table = interp.sweep(model, some, "head", at="last", replace_with=replace_with, progress=False).table
        # The edits differ, so the values that must agree are the baselines.
        return table["metric_clean"].to_numpy()

    return work


def collect() -> Work:
    model, texts = _loaded(inputs.GPT2), inputs.texts(2000)

    def work(little: bool) -> np.ndarray:
        found = interp.collect(model, texts[:8] if little else texts, "resid_post", at="last", progress=False)
        return np.stack([found["resid_post", layer] for layer in range(model.n_layers)])

    return work


def das() -> Work:
    model, pairs = _loaded(inputs.GPT2), inputs.agreement(32)

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        options = inputs.DAS | ({"layers": 0, "epochs": 1} if little else {})
        table = interp.subspace(model, pairs, at=list(inputs.AGREEMENT_PLACES), **options, progress=False).table
        # The two start from different bases, so the values that must agree are the baselines.
        return table.drop_duplicates("id")["metric_clean"].to_numpy()

    return work


def suites() -> Work:
    model, (first, *others) = _loaded(inputs.GPT2), inputs.suites()

    def work(little: bool) -> np.ndarray:
        table = interp.surprisal(model, first[:8] if little else sum(others, first), progress=False).table
        return table.groupby("id", sort=False)["surprisal"].sum().to_numpy()

    return work


def masked(masking: str, name: str = inputs.BERT) -> Work:
    model, pairs = interp.load(name, device="cpu", masking=masking), inputs.masked_pairs()

    def work(little: bool) -> np.ndarray:
        table = interp.score(model, pairs[:8] if little else pairs, progress=False).table
        return table.query("span == 'full'")[["logp_clean", "logp_corrupt"]].to_numpy().ravel()

    return work


def edges() -> Work:
    """The whole call, with its smallest test on one more pair."""
    model, pairs = _loaded(inputs.GPT2), interp.datasets.ioi()

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        options = {"held_out": pairs[-1:], "edges": 0, "steps": 1, "controls": 0, "progress": False}
        found = interp.circuit(model, pairs[:1] if little else inputs.prompts(), **options)
        # The gradients are taken at different points, so the value that must agree is the number of edges.
        return np.array(len(found.edges()))

    return work
