"""Items for the methods that only read activations. These score nothing, so they read a text to its end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from interp.backend.rendering import Text
from interp.backend.sites import in_encoder
from interp.edits.alignment import Aligned, naming
from interp.edits.options import At
from interp.edits.tokenising import tokenise
from interp.edits.whole_texts import cloze
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.stimuli.pairs import SIDES, Pair


def tokenise_to_read(
    runner: Runner,
    pairs: Sequence[Pair],
    at: At | None = None,
    sites: Iterable[str] = (),
    *,
    with_lone_space: bool = False,
    closed: bool = False,
    with_answer: bool = False,
) -> list[Aligned]:
    """Tokenise the pairs so that every token which `at` can select lies in the items' texts.

    A sentence is read to its end, and a dialogue without a follow-up to where the reply would start. If `at` names
    the answer or the foil, its tokens are appended to the prompt.

    Some tokenizers cut the answer " 7" into a space and a digit. `with_lone_space` appends that space to the prompt,
    so that the logit lens shows the prediction of the digit. `collect` must not append it: only prompts whose answer
    is a number would end in a space, so a classifier could read the answer off the vectors.

    A masked model's texts get their closing tokens if they are to be `closed`, and a blank if an answer has none. An
    encoder-decoder's are those that the kinds of `sites` read, and `with_answer` its decoder's text goes on through the
    first answer.
    """
    span, in_input = str(at).partition(":")[0], _are_all_in_encoder(list(sites))
    items = []
    for item in tokenise(runner, pairs, scored=False, closed=False):
        if in_input:
            item = item.typed
        is_answered = with_answer and item.typed is not item and item.pair.answers
        if item.pair.kind == "prompt" and (span in ("answer", "foil") or is_answered) and not in_input:
            with naming(item.where):
                texts = {side: _with_continuation(item, side, span) for side in SIDES}
        elif with_lone_space:
            texts = {side: _with_lone_space(item, side) for side in SIDES}
        else:
            texts = item.texts
        if closed and runner.network.kind == "masked":
            with naming(item.where):
                item = cloze(runner, item.pair, texts).first_copy
            texts = item.texts
        has_followup = item.pair.kind == "dialogue" and bool(item.pair.followup)
        items.append(replace(item, texts=texts, open_ended=not has_followup, lone_spaces=frozenset()))
    return items


def _are_all_in_encoder(sites: Sequence[str]) -> bool:
    if len(set(map(in_encoder, sites))) > 1:
        raise InputError(
            "The encoder's sites have the input's tokens, and the decoder's have the answer's, but a result has one "
            "table of tokens. Make a call for each."
        )
    return any(map(in_encoder, sites))


def _fixed_spans(item: Aligned, side: str) -> dict[str, tuple[int, ...]]:
    """Write out the prompt's spans, so that they do not grow when tokens are appended to the text."""
    spans = {"prompt": item.positions("prompt", side), **item.spans[side]}
    return {name: tuple(positions) for name, positions in spans.items()}


def _with_lone_space(item: Aligned, side: str) -> Text:
    text = item.texts[side]
    if side not in item.lone_spaces:
        return text
    whole, length = text.continued["answer"], len(text.ids) + 1
    encoded = replace(whole, string=text.encoded.string + " ", ids=whole.ids[:length], offsets=whole.offsets[:length])
    answers, foils = tuple(tokens[1:] for tokens in text.answers), tuple(tokens[1:] for tokens in text.foils)
    return replace(text, encoded=encoded, spans=_fixed_spans(item, side), answers=answers, foils=foils)


def _with_continuation(item: Aligned, side: str, span: str) -> Text:
    """Append the foil if that is the `span`, and otherwise the answer."""
    text, name = item.texts[side], "foil" if span == "foil" else "answer"
    if item.blank(side):
        raise InputError(f'the model reads masks in place of the {name}. Use at="blank".')
    count = len(text.answers if name == "answer" else text.foils)
    if count != 1 and span == name:
        raise InputError(f'at="{name}" reads the tokens of one {name}, but this prompt has {count}. Give it one.')
    whole = text.continued[name]
    spans = _fixed_spans(item, side) | {name: tuple(range(len(text.ids), len(whole.ids)))}
    return replace(text, encoded=whole, spans=spans, answers=(), foils=(), continued={})
