"""A first look, on the samples that ship with the package."""

import textwrap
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
    yield _answered("Does the model notice the swap?", interp.score(model, prompts, out=out / "1-names-score"))
    stream = interp.sweep(model, prompts[:8], "resid_pre", at="each", out=out / "2-names-tokens")
    question = "Where is it carried? On 8 pairs, we copy one clean activation at a time into the corrupt run."
    yield _answered(question, stream, _journey(stream))
    heads = interp.sweep(model, prompts[:8], "head", at="all", out=out / "3-names-heads")
    yield _answered("Which attention heads carry it?", heads)

    first = dialogues[0]
    yield (
        f"2. Does one small word matter? {len(dialogues)} dialogues such as\n"
        f"   clean:     {first.clean}\n   corrupt:   {first.corrupt}\n   follow-up: {first.followup}"
    )
    scores = interp.score(model, dialogues, out=out / "4-dialogues-score")
    yield _answered("Does the word help to predict the reply?", scores)
    layers = interp.sweep(model, dialogues, "resid_post", at="utterance:last", out=out / "5-dialogues-layers")
    yield _answered("At which layer does the utterance's last token carry it?", layers)
    yield f"Each folder under {out} has a figure.html. To see them all, open {interp.report(out)}."


def _answered(question: str, result: "interp.Result", answer: str | None = None) -> str:
    """Set the answer, which by default is the finding, under its question, and the marked first item under that."""
    lines = [answer or result.finding()]
    if result.marked_item:
        lines.append(result.marked_item.text())
    return f"{question}\n" + textwrap.indent("\n".join(lines), "   ")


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
