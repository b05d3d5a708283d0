"""A first look, on the samples that ship with the package."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import interp


def walk_through(name: str, out: Path) -> Iterator[str]:
    """Each question with its finding, as soon as it is known."""
    prompts, dialogues = interp.datasets.ioi(), interp.datasets.dialogues()
    yield f"Loading {name} …"
    model = interp.load(name)
    first = prompts[0]
    yield (
        f"1. Who gets the gift? {len(prompts)} pairs such as\n"
        f"   clean:   {first.clean} → {first.answer}\n   corrupt: {first.corrupt} → {first.foil}"
    )
    yield f"Does the model notice the swap?\n   {interp.score(model, prompts, out=out / '1-names-score').finding()}"
    stream = interp.sweep(model, prompts[:8], "resid_pre", at="each", out=out / "2-names-tokens")
    yield f"Where is it carried? We copy one clean activation at a time into the corrupt run.\n   {_journey(stream)}"
    heads = interp.sweep(model, prompts[:8], "head", at="all", out=out / "3-names-heads")
    yield f"Which attention heads carry it?\n   {heads.finding()}"

    first = dialogues[0]
    yield (
        f"2. Does one small word matter? {len(dialogues)} dialogues such as\n"
        f"   clean:     {first.clean}\n   corrupt:   {first.corrupt}\n   follow-up: {first.followup}"
    )
    scores = interp.score(model, dialogues, out=out / "4-dialogues-score")
    yield f"Does the word help to predict the reply?\n   {scores.finding()}"
    layers = interp.sweep(model, dialogues, "resid_post", at="utterance:last", out=out / "5-dialogues-layers")
    yield f"At which layer does the utterance's last token carry it?\n   {layers.finding()}"
    yield f"Each folder under {out} has a figure.html. To see them all, open {interp.report(out)}."


def _journey(stream: "interp.Result") -> str:
    """Say which token has the largest effect, layer by layer."""
    summary = stream.summary()
    largest = summary.loc[summary["effect"].abs().groupby(summary["layer"]).idxmax()]
    places = []
    for position, stretch in groupby(largest.itertuples(), key=lambda row: row.position):
        first, *later = stretch
        layers = f"layers {first.layer} to {later[-1].layer}" if later else f"layer {first.layer}"
        places.append(f'"{first.token.strip()}" (position {position}) in {layers}')
    return f"The difference sits mostly at {', then at '.join(places)}."
