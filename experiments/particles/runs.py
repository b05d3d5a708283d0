"""Every model run of the study. Each is saved, so asking for it again reads it back and checks a few of its items.

The runs that others build on are also kept in memory, so that they are checked only once.
"""

from dataclasses import replace
from functools import cache

import pandas as pd

import interp
from experiments.particles.settings import Checkpoint, Setting

WORDS = ("not", "just", "only")
SENSES = ("exclusive", "non-exclusive")
SITES = ("attn_out", "mlp_out", "resid_post")
EXCLUDED = ("not only", "only if", "if only", "just as", "not just")


@cache
def mined() -> interp.Pairs:
    return interp.mine(interp.datasets.dailydialog(), WORDS, exclude=EXCLUDED)


def scores(setting: Setting, checkpoint: Checkpoint, stimuli: str = "items") -> interp.Result:
    """Scores of the study's "items", of their "controls", which delete another word, or of "mined" pairs."""
    pairs = setting.pairs()
    if stimuli == "controls":
        pairs = interp.controls(pairs, "other_word")
    if stimuli == "mined":
        pairs = mined()[:: setting.every]
    rendering = "as-base" if checkpoint.bos is not None else "labels" if checkpoint.chat is False else "own"
    out = setting.out / "1-removal" / f"{checkpoint.label}-{rendering}-{stimuli}"
    return interp.score(setting.load(checkpoint), pairs, out=out)


def as_its_base(checkpoint: Checkpoint, base_scores: interp.Result) -> Checkpoint:
    """A tuned checkpoint that reads the same tokens as its base, whose BOS may be another."""
    return replace(checkpoint, chat=False, bos=base_scores.meta["bos_token"] or False)


@cache
def responses(setting: Setting, checkpoint: Checkpoint) -> interp.Result:
    out = setting.out / "2-generation" / checkpoint.label
    return interp.sample(
        setting.load(checkpoint), setting.pairs(), setting.responses, max_tokens=setting.max_tokens, out=out
    )


@cache
def _control_texts(setting: Setting) -> dict[str, str]:
    """By item, its utterance with another word deleted. All of an item's follow-ups get the same control."""
    return {pair.id: pair.corrupt for pair in interp.controls(setting.pairs(), "other_word")}


def _without_other_word(setting: Setting, pairs: interp.Pairs) -> interp.Pairs:
    texts = _control_texts(setting)
    items = ((pair, pair.extra.get("item", pair.id)) for pair in pairs)
    return interp.read_pairs([pair.record() | {"corrupt": texts[item]} for pair, item in items if item in texts])


@cache
def control_advantages(setting: Setting) -> pd.DataFrame:
    """For each response to the clean side, its `advantage` over the utterance that lacks another word.

    Sampling has scored it after the clean utterance already, so it is scored only after the control.
    """
    sampled = responses(setting, setting.localised)
    pairs = _without_other_word(setting, sampled.to_pairs("clean"))
    alone = interp.read_pairs([pair.record() | {"clean": pair.corrupt} for pair in pairs], columns={"corrupt": None})
    out = setting.out / "2-generation" / f"{setting.localised.label}-after-other-word"
    scores = interp.score(setting.load(setting.localised), alone, out=out).table.query("span == 'followup'")
    drawn = sampled.table.query("side == 'clean'")
    # `to_pairs` names a response by its item, side and draw, as in "only_12/clean3".
    logp_own = scores["id"].map(drawn.set_index(drawn["id"] + "/clean" + drawn["draw"].astype(str))["logp_own"])
    advantage = logp_own - scores["logp_clean"] / scores["n_clean"]
    return scores[["id", "item", "group", "word"]].assign(advantage=advantage)


def pool(setting: Setting, name: str) -> interp.Pairs:
    """The pairs of one word, or of one sense of "just", with the follow-ups that patches are measured on."""
    which = {"word": name} if name in WORDS else {"word": "just", "sense": name}
    if setting.pool == "real":
        pairs = setting.pairs().filter(**which)
    elif setting.other_word and setting.pool == "top":
        every = {pair.id: pair for pair in responses(setting, setting.localised).to_pairs("clean", **which)}
        rows = control_advantages(setting).query("advantage > 0")
        best = rows[rows["id"].isin(every)].sort_values("advantage", ascending=False, kind="stable")
        best = best.groupby("item").head(setting.per_item or setting.top)[: setting.top]
        pairs = interp.Pairs(every[id] for id in best["id"])
    else:
        top = setting.top if setting.pool == "top" else None
        pairs = responses(setting, setting.localised).to_pairs("clean", top, per_item=setting.per_item, **which)
    # An item's responses keep their order, but follow one another, so that its dialogue is run once for several.
    pairs = interp.Pairs(sorted(pairs, key=lambda pair: pair.extra.get("item", "")))
    return _without_other_word(setting, pairs) if setting.other_word else pairs


def _first_of_each_item(pairs: interp.Pairs) -> interp.Pairs:
    firsts: dict[str, interp.Pair] = {}
    for pair in pairs:
        firsts.setdefault(pair.extra.get("item", pair.id), pair)
    return interp.Pairs(firsts.values())


@cache
def found(setting: Setting, name: str, ranking: str) -> interp.Result:
    pairs, rank_on = pool(setting, name), "first" if ranking == "recovery" else "all"
    # Transfer needs only the ranking of layers from a sense of "just", and that comes from each item's first response.
    if name in SENSES and rank_on == "first":
        pairs = _first_of_each_item(pairs)
    return interp.localize(
        setting.load(setting.localised),
        pairs,
        SITES,
        at="utterance:last",
        k=setting.k,
        direction=setting.directions,
        controls=setting.controls if name in WORDS else 0,
        rank_by=ranking,
        rank_on=rank_on,
        interval=setting.interval,
        out=setting.out / "3a-localisation" / f"{name}-{setting.pool_label}-by-{ranking}",
    )


def transferred(setting: Setting, sources: tuple[str, ...], targets: tuple[str, ...]) -> interp.Result:
    return interp.transfer(
        setting.load(setting.localised),
        {name: found(setting, name, setting.rankings[0]) for name in sources},
        {name: pool(setting, name) for name in targets},
        controls=0,
        out=setting.out / "3b-transfer" / f"{'-'.join(sources)}-to-{'-'.join(targets)}-{setting.pool_label}",
    )


def found_units(setting: Setting, word: str) -> interp.Result:
    return interp.localize(
        setting.load(setting.localised),
        pool(setting, word),
        ["head", "neuron"],
        at="utterance:last",
        k=setting.k[-1],
        method="attribution",
        controls=setting.controls,
        out=setting.out / "4-units" / f"{word}-{setting.pool_label}",
    )


def direction(setting: Setting, method: str) -> interp.Result:
    """One direction for "only", tried on its held-out items and on both senses of "just", with all their responses."""
    model, out = setting.load(setting.localised), setting.out / "5-direction" / f"{method}-{setting.pool_label}"
    pools = {name: pool(replace(setting, per_item=None), name) for name in ("only", *SENSES)}
    fitted = interp.subspace(
        model,
        pools["only"],
        at=["suffix:first", "utterance:last"],
        layers=[model.n_layers * quarter // 4 for quarter in (1, 2, 3)],
        method=method,
        epochs=1 if method == "das" else None,
        out=out / "fitted",
    )
    return interp.transfer(model, {"only": fitted}, pools, out=out / "tried")
