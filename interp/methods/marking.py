"""The first item of a call as the model sees it, with marks on the tokens that are edited, read or scored.

A job gives one of these records as `shown`. It is saved with the result, and `MarkedItem` shows it. A record has a line
for each text, in which a token is a list of its text and its marks:

    {"id": "1", "lines": [{"label": "clean", "tokens": [["The"], [" keys", "edited"], [" are", "scored"]]}]}
"""

import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from interp.backend.sites import Site
from interp.backend.tokenizer import Encoded
from interp.edits.alignment import Aligned, other_side
from interp.edits.options import At
from interp.edits.patching import Patching, read_nodes
from interp.edits.values import OtherRun
from interp.engine.runner import Runner, TokenSpan
from interp.stimuli.pairs import SIDES
from interp.stimuli.regions import Passage

Shown = dict[str, Any]
Token = list[str]
# The positions that carry each mark: "copied", "edited", "key", "noised", "read" or "scored".
Marks = Mapping[str, Container[int]]
# By side, the nodes that carry each mark.
NodeMarks = Mapping[str, Mapping[str, Iterable[int]]]
# Of a longer stretch of tokens with the same marks, only so many are shown at each end.
KEPT_AT_EACH_END = 30


def mark_text(runner: Runner, text: Encoded, marks: Marks, start: int = 0) -> list[Token]:
    """List a text's tokens from `start` on, each with its marks."""

    def marks_at(position: int) -> tuple[str, ...]:
        return tuple(mark for mark, positions in marks.items() if position in positions)

    tokens = []
    for shared_marks, run in groupby(range(start, len(text.ids)), marks_at):
        positions = list(run)
        left_out = len(positions) - 2 * KEPT_AT_EACH_END
        if left_out > KEPT_AT_EACH_END:
            labels = runner.tokenizer.labels(text, positions[:KEPT_AT_EACH_END] + positions[-KEPT_AT_EACH_END:])
            labels.insert(KEPT_AT_EACH_END, f" … {left_out:,} more tokens … ")
        else:
            labels = runner.tokenizer.labels(text, positions)
        tokens += [[label, *shared_marks] for label in labels]
    if start == 0 and not runner.network.is_causal and not text.source:
        # BERT's tokenizer writes a space before every token, even before the one that opens the text.
        tokens[0][0] = tokens[0][0].lstrip(" ")
        tokens += _closing_tokens(runner, text)
    return tokens


def _closing_tokens(runner: Runner, text: Encoded) -> list[Token]:
    """List the special tokens that an encoder reads after a text, such as [SEP], unless the text has them."""
    return [[runner.tokenizer.label(token)] for token in runner.network.closing_of(text.ids)]


def shown_as(id: str, lines: Mapping[str, list[Token]]) -> Shown:
    return {"id": id, "lines": [{"label": label, "tokens": tokens} for label, tokens in lines.items()]}


def mark_places(runner: Runner, id: str, places: Mapping[str, TokenSpan]) -> Shown:
    """Mark the tokens that are read in some texts of token ids, which are given by their labels."""
    lines = {}
    for label, (ids, positions) in places.items():
        lines[label] = mark_text(runner, runner.tokenizer.from_ids(ids), {"read": positions})
    return shown_as(id, lines)


def mark_regions(runner: Runner, passage: Passage, text: Encoded) -> Shown:
    """Mark the tokens that get a surprisal, and show under them how the text was divided."""
    pieces = [piece.text for piece in passage.pieces]
    divided = " │ ".join(pieces[:KEPT_AT_EACH_END]) + (" │ …" if len(pieces) > KEPT_AT_EACH_END else "")
    lines = {"source": mark_text(runner, runner.tokenizer.from_ids(text.source), {})} if text.source else {}
    lines["text"] = mark_text(runner, text, {"scored": range(len(runner.network.start) or 1, len(text.ids))})
    return shown_as(passage.id, lines | {"pieces": [[textwrap.shorten(divided, 600, placeholder=" …")]]})


def mark_read(runner: Runner, item: Aligned, positions: Mapping[str, Iterable[int]]) -> Shown:
    """Mark the `positions` that a probe reads, by side. No answer is shown, since none is scored."""
    lines = {}
    for side, read in positions.items():
        label = _label(item.typed, side, len(positions))
        if item.typed is not item:
            lines[label] = mark_text(runner, item.typed.texts[side].encoded, {})
            label = "decoder" if len(positions) == 1 else f"{side} decoder"
        lines[label] = mark_text(runner, item.texts[side].encoded, {"read": set(read)})
    return shown_as(item.id, lines) | _note_of_blank(item)


def _note_of_blank(item: Aligned) -> Shown:
    return {"has_blank": True} if item.texts["clean"].has_blank else {}


def mark_score(runner: Runner, item: Aligned) -> Shown:
    """Mark what the finding of `score` is about: the answer and the foil, the follow-up, or else the whole text."""
    marks = {}
    for side in ["clean"] if item.pair.single else SIDES:
        spans = item.spans[side]
        # The finding is about the whole of a chat that has no answer or follow-up.
        turn = None if item.pair.awaits_reply else spans.get("followup") or spans.get("utterance")
        marks[side] = {"scored": () if item.pair.kind == "prompt" else turn or spans["full"]}
    return mark_item(runner, item, marks) | {"has_blank": bool(item.texts["clean"].fillings)}


def mark_edit(
    runner: Runner, item: Aligned, patching: Patching, sites: Sequence[Site], at: At, *, onwards: bool = False
) -> Shown:
    """Mark the tokens that `patching` edits at these sites, those that it copies from, and those that are scored.

    With `onwards`, the edit goes on at every token after the prompt.
    """
    into, values = patching.into, patching.intervention.values
    # By text, side and mark. Only an encoder-decoder has two texts on a side.
    marks: dict[Aligned, dict[str, dict[str, set[int]]]] = {text: {into: {}} for text in (item.typed, item)}

    def mark(text: Aligned, side: str, name: str, nodes: Iterable[int]) -> None:
        for by_side in marks.values():
            by_side.setdefault(side, {})
        marks[text][side].setdefault(name, set()).update(nodes)

    # Each site may have tokens of its own, as in "mlp.3@subject".
    placed = [patching.placed(site, at) for site in sites]
    of_sites = dict.fromkeys((item.at_site(site.name), at if site.at is None else site.at) for site in placed)
    selections = list(of_sites) or [(item, at)]
    for text, site_at in selections:
        mark(text, into, "edited", patching.positions(text, site_at))
        if onwards:
            mark(text, into, "edited", text.later_nodes(into))
    for text, keys in dict.fromkeys((item.keys_at_site(site.name), site.keys) for site in placed):
        if keys is not None:
            mark(text, into, "key", patching.positions(text, keys))
    if isinstance(values, OtherRun) and (not item.pair.single or values.at is not None):
        for text, site_at in selections:
            mark(
                text,
                into if item.pair.single else other_side(into),
                "copied",
                values.partners(text, site_at, into).values(),
            )
    for side in list(marks[item]):
        if patching.metric == "cosine":
            mark(item, side, "scored", read_nodes(item, side, patching.metric))
        elif patching.metric == "kl_all":
            mark(item, side, "scored", range(1, len(item.texts[side].ids)))
        elif item.pair.kind != "prompt" and not item.open_ended and not item.is_bare:
            mark(item, side, "scored", item.scored(side))
    in_order = {text: {side: by_side[side] for side in SIDES if side in by_side} for text, by_side in marks.items()}
    return mark_item(runner, item, in_order[item], foil_of=into, in_source=in_order[item.typed])


def mark_typed(runner: Runner, item: Aligned, marks: NodeMarks) -> Shown:
    """Do as `mark_item` does, with marks that in an encoder-decoder are on the encoder's tokens."""
    return mark_item(runner, item, marks if item.typed is item else {side: {} for side in marks}, in_source=marks)


def mark_circuit(runner: Runner, item: Aligned) -> Shown:
    """Mark the scored tokens only, since a circuit is run at every token."""
    marks = {side: {"scored": () if item.pair.kind == "prompt" else item.scored(side)} for side in SIDES}
    return mark_item(runner, item, marks)


def mark_item(
    runner: Runner, item: Aligned, marks: NodeMarks, foil_of: str = "clean", in_source: NodeMarks | None = None
) -> Shown:
    """Show the sides that `marks` has, with each mark on the nodes of the side's token tree that it lists.

    A prompt's answer follows it on the same line, and the foil of the side `foil_of` gets a line below. Both count as
    scored. A text with a blank has both below. So has an encoder-decoder's input, whose marks are `in_source`.
    """
    lines = {}
    for side, by_mark in marks.items():
        positions = {mark: item.tokens_among(nodes, side) for mark, nodes in by_mark.items()}
        text = item.texts[side]
        line = mark_text(runner, text.encoded, {mark: set(parts["text"]) for mark, parts in positions.items()})
        options = {name: _mark_option(runner, item, side, name, positions) for name in text.continued}
        if item.typed is not item:
            options = {name: line + tokens for name, tokens in options.items()} or {"decoder": line}
            on_input = {mark: set(nodes) for mark, nodes in (in_source or {}).get(side, {}).items()}
            line = mark_text(runner, item.typed.texts[side].encoded, on_input)
        elif not text.has_blank:
            # A masked model's closing tokens come after the answer.
            end = len(line) - len(_closing_tokens(runner, text.encoded))
            line[end:end] = options.pop("answer", [])
        lines[_label(item.typed, side, len(marks))] = line
        if side == foil_of:
            lines_below = options
    return shown_as(item.id, lines | lines_below) | _note_of_blank(item)


def _mark_option(
    runner: Runner, item: Aligned, side: str, name: str, positions: Mapping[str, Mapping[str, Sequence[int]]]
) -> list[Token]:
    """List the tokens of the first "answer" or "foil", and say how many others there are."""
    text = item.texts[side]
    whole, start = text.continued[name], len(text.ids)
    marks: dict[str, Container[int]] = {
        mark: {start + index for index in parts[name]} for mark, parts in positions.items()
    }
    tokens = mark_text(runner, whole, marks | {"scored": range(start, len(whole.ids))}, start)
    others = len(text.answers if name == "answer" else text.foils) - 1
    if others:
        tokens.append([f" (or {others:,} more)"])
    return tokens


def _label(item: Aligned, side: str, sides_shown: int) -> str:
    is_one_text = sides_shown == 1 and item.texts["clean"].ids == item.texts["corrupt"].ids
    return "text" if is_one_text else side
