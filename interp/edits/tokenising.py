"""From pairs to the items that a model of any kind reads, with a warning wherever it does not read what was typed."""

from collections.abc import Sequence
from dataclasses import replace

from interp.backend.rendering import Text, render
from interp.edits.alignment import Aligned, naming, warn_about
from interp.edits.answering import answering
from interp.edits.whole_texts import cloze
from interp.engine.runner import Runner
from interp.stimuli.items import common_ends
from interp.stimuli.pairs import SIDES, Pair


def tokenise(
    runner: Runner, pairs: Sequence[Pair], *, open_ended: bool = False, scored: bool = True, closed: bool = True
) -> list[Aligned]:
    """Render and check every pair, so that a mistake shows before any long work.

    If nothing is `scored`, a dialogue without a follow-up goes on to where the reply would start. Unless they are to be
    `closed`, a masked model's texts are left without their closing tokens and their copies.
    """
    items, without_blank = [], []
    for pair in pairs:
        is_open = open_ended or (not scored and pair.kind == "dialogue" and not pair.followup)
        with naming(pair.where):
            item = _item(runner, pair, is_open)
        for side in SIDES:
            runner.require_fits(max(item.texts[side].longest, item.typed.end(side)), pair.where)
        if runner.network.kind == "masked" and _seems_to_lack_a_blank(item):
            without_blank.append(item)
        if runner.network.kind == "masked" and closed:
            with naming(pair.where):
                item = replace(cloze(runner, pair, item.texts), open_ended=is_open)
        items.append(item)
    warn_about(
        without_blank, "the sentence has no blank, so the answer is put after its end. Write ___ for the answer."
    )
    if scored and not open_ended and runner.network.is_causal:
        problem = "the texts differ in their first token, which has no score because no BOS comes before it."
        warn_about([item for item in items if item.prefix == 0], problem)
    _warn_of_changes(items)
    return items


def _warn_of_changes(items: Sequence[Aligned]) -> None:
    """Warn wherever the model reads something else than was typed."""
    items_by_change: dict[str, list[Aligned]] = {}
    for item in items:
        texts = (*item.typed.texts.values(), *item.texts.values())
        for change in dict.fromkeys(change for text in texts for change in text.changes):
            items_by_change.setdefault(change, []).append(item)
    for change, changed_items in items_by_change.items():
        warn_about(changed_items, change)
    typed_differently = [item.typed for item in items if item.pair.clean != item.pair.corrupt]
    read_alike = [item for item in typed_differently if item.texts["clean"].ids == item.texts["corrupt"].ids]
    warn_about(read_alike, "clean and corrupt are typed differently, but the model reads the same tokens.")
    tied = [item for item in items if set(item.texts["clean"].answers) & set(item.texts["clean"].foils)]
    tied = [item for item in tied if set(item.pair.answers).isdisjoint(item.pair.foils)]
    warn_about(tied, "an answer and a foil are typed differently, but the model reads the same tokens.")


def likeliest_answer_token(runner: Runner, pair: Pair) -> int:
    """Give the token that a masked model puts into the clean text's blank, or that an encoder-decoder writes first.

    The pair must have an answer of one token. That only gives the text its mask, so any token will do.
    """
    (item,) = tokenise(runner, [pair])
    (run,) = runner.passes([item.tree("clean")])
    return int(runner.logits(run, [item.last("clean")])[0].argmax())


def _item(runner: Runner, pair: Pair, is_open: bool) -> Aligned:
    item: Aligned
    if runner.network.kind == "encoder-decoder":
        item = answering(runner, pair, is_open)
    else:
        clean = render(runner.tokenizer, pair, "clean", open_ended=is_open)
        corrupt = clean if pair.single else render(runner.tokenizer, pair, "corrupt", open_ended=is_open)
        texts, ends = {"clean": clean, "corrupt": corrupt}, common_ends(clean.ids, corrupt.ids)
        item = Aligned(pair, texts, *ends, is_open, bos_token=runner.tokenizer.bos_token)
    if runner.network.kind == "masked":
        # A masked model predicts no token from the one before it, so it has no space to step over.
        return item
    lone_spaces = frozenset(side for side in SIDES if _starts_with_lone_space(runner, item.texts[side]))
    return replace(item, lone_spaces=lone_spaces) if lone_spaces else item


def _seems_to_lack_a_blank(item: Aligned) -> bool:
    text = item.texts["clean"]
    return bool(text.answers) and not text.has_blank and item.pair.clean.rstrip().endswith((".", "!", "。"))


def _starts_with_lone_space(runner: Runner, text: Text) -> bool:
    options = text.answers + text.foils
    if not options or any(len(tokens) < 2 or tokens[0] != options[0][0] for tokens in options):
        return False
    return runner.tokenizer.label(options[0][0]) == " "
