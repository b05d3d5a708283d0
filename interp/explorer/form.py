"""The page's form: its fields and choices, and the request that it makes for a card."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import interp
from interp.backend.sites import ENCODER, in_encoder
from interp.errors import InputError
from interp.explorer.calls import Request, Subject, with_an_answer
from interp.results.meta import digest
from interp.stimuli.items import Record
from interp.stimuli.pairs import SIDES, Pair

FIELDS = {
    "context": "Earlier turns",
    "clean": "Clean text",
    "corrupt": "Corrupt text",
    "prefill": "Reply so far",
    "answer": "Answer",
    "foil": "Foil",
    "space": "Space before the answer",
    "followup": "Follow-up",
}
# The field "space" chooses what joins a prompt and its answer. Empty is as in a file without a join.
SPACES = {"": "as usual", "yes": "yes", "no": "no"}
JOINS = {"yes": " ", "no": ""}
KINDS = {
    "prompt": ("clean", "corrupt", "answer", "foil", "space"),
    "chat": ("context", "clean", "corrupt", "prefill", "answer", "foil", "space"),
    "dialogue": ("context", "clean", "corrupt", "followup"),
    "sentence": ("clean", "corrupt"),
}
# These kinds end in an answer, and need only their clean text.
WITH_ANSWER = ("prompt", "chat")
REQUIRED = dict.fromkeys(WITH_ANSWER, ("clean",)) | {
    "dialogue": ("clean", "followup"),
    "sentence": ("clean", "corrupt"),
}
# For each menu, its values with their labels. The first is the default.
CHOICES: dict[str, dict[str, str]] = {
    "units": {"component": "heads and MLPs", "neuron": "heads and neurons", "feature": "heads and features"},
    "nodes": {"20": "20", "10": "10", "30": "30", "50": "50"},
    "site": {
        "resid_pre": "resid_pre: before a layer",
        "resid_mid": "resid_mid: after attention",
        "resid_post": "resid_post: after a layer",
        "attn_out": "attn_out: all heads",
        "mlp_out": "mlp_out: the MLP",
        "head": "head: each head",
    },
    "method": {"exact": "exact", "attribution": "attribution", "relevance": "relevance"},
    "direction": {"necessity": "necessity", "sufficiency": "sufficiency"},
    "metric": {"logp": "logp", "prob": "prob", "prob_diff": "prob_diff", "kl": "kl"},
}
SITES_OF_ENCODER_DECODER = {
    **{ENCODER + site: ENCODER + label for site, label in CHOICES["site"].items()},
    **CHOICES["site"],
    "cross_out": "cross_out: all cross-attention",
    "cross_head": "cross_head: each of its heads",
}
# For each card that a button asks for, the controls that it depends on besides the pair.
SETTINGS = {
    "explain": ("units", "nodes"),
    "sweep": ("site", "method", "direction", "metric"),
    "tokens": (),
    **dict.fromkeys(("joint", "rest"), ("direction", "metric", "sites", "positions")),
}
CONTROLS = (*FIELDS, *CHOICES, "kind", "positions", "sites", "pane")
OTHER_FILE = "This test was asked for on another file than the one that is loaded. Press Test on the rest."


def choices_for(subject: Subject) -> dict[str, dict[str, str]]:
    return CHOICES | ({"site": SITES_OF_ENCODER_DECODER} if subject.kind == "encoder-decoder" else {})


def kind_of(pair: Pair) -> str:
    """Give the kind of form that shows this pair. A text alone is a prompt whose other fields are empty."""
    if pair.has_turns and not pair.followup:
        return "chat"
    return "prompt" if pair.single and pair.kind == "sentence" else pair.kind


def field_texts(pair: Pair) -> dict[str, str]:
    """Give what each field of the form shows for this pair."""
    texts = {"clean": pair.clean, "corrupt": "" if pair.single else pair.corrupt}
    texts |= {"answer": pair.answer or "", "foil": pair.foil or ""}
    record: dict[str, Any] = texts | pair.record() | {"context": "\n".join(pair.context)}
    record["space"] = next((choice for choice, join in JOINS.items() if join == record.get("join")), "")
    cells = {name: record.get(name, "") for name in FIELDS}
    return {name: json.dumps(c, ensure_ascii=False) if isinstance(c, list) else c for name, c in cells.items()}


def record_of(kind: str, texts: Mapping[str, str], picked: Pair | None) -> Record:
    """Make a pair's record from the form. A picked pair keeps its id and its named spans until it is edited."""
    if picked and kind_of(picked) == kind and field_texts(picked) == texts:
        return picked.record()
    record: dict[str, Any] = {name: texts[name] for name in KINDS[kind] if texts[name].strip(" ")}
    space = record.pop("space", "")
    if space and "answer" in record:
        record["join"] = JOINS[space]
    elif "answer" in record and picked and picked.join not in JOINS.values():
        record["join"] = picked.join
    if kind == "chat":
        record["prefill"] = texts["prefill"]
    if "context" in KINDS[kind]:
        record["context"] = texts["context"].splitlines()
        if picked and kind_of(picked) == kind:
            # The form shows no roles, so turns that are as they were keep theirs.
            has_same_turns = field_texts(picked)["context"] == texts["context"]
            kept = ["system_message", "context"] if has_same_turns else ["system_message"]
            # Nor does it show the corrupt side's own start of the reply, or any in a dialogue.
            if texts["prefill"] == picked.prefill:
                kept += ["prefill", "corrupt_prefill"]
            record |= {name: cell for name, cell in picked.record().items() if name in kept}
    return record


def _mistake_in(kind: str, texts: Mapping[str, str]) -> str | None:
    """Find a mistake in the form. The readers would find it too, but their messages name rows and columns."""
    needed = [name for name in REQUIRED[kind] if not texts[name].strip(" ")]
    if needed:
        return f"Fill in: {', '.join(FIELDS[name].lower() for name in needed)}."
    if kind not in WITH_ANSWER:
        return None
    if texts["foil"].strip(" ") and not texts["answer"].strip(" "):
        return "A foil is set against an answer. Fill in the answer, or empty the foil."
    lists = {}
    for name in ("answer", "foil"):
        try:
            lists[name] = json.loads(texts[name]) if re.match(r"""\s*\[\s*["'“‘]""", texts[name]) else [texts[name]]
        except ValueError:
            return f'The {name} starts like a list, but is not one. Write ["he", "she"], or one text.'
    answers, foils = ({str(text).strip() for text in lists[name]} for name in ("answer", "foil"))
    if answers == foils and answers != {""}:
        return "The answer and the foil are the same, so every effect would be zero. Change the foil, or empty it."
    return None


def request(card: str, values: Mapping[str, Any], picked: Pair | None) -> dict[str, Any]:
    """Make a card's request. Its `form` holds all that the card depends on, so the page can tell if it is stale."""
    texts = {name: values[name] for name in FIELDS}
    settings = {name: values[name] for name in SETTINGS[card]}
    if card == "rest":
        return {"form": {name: values[name] for name in ("file", "seen")} | settings}
    # A picked pair has parts that the form does not show, such as its spans and its system message.
    of_the_pair = {name: values[name] for name in ("file", "picked", "kind", *KINDS[values["kind"]])}
    asked = {"pair": record_of(values["kind"], texts, picked), "form": of_the_pair | settings}
    mistake = _mistake_in(values["kind"], texts)
    return asked | {"mistake": mistake} if mistake else asked


def inner_request(card: str, site: "interp.Site | None", outer: Request) -> dict[str, Any]:
    """Make the request of a card that looks inside a `site` that was picked in the `outer` card."""
    unused = ["site", "method", "units", "nodes"]
    # These patch nothing, but a position is one of the run that was patched.
    unused += ["direction", "metric"] if card in ("attention", "lens", "examples") else []
    # A divergence has no gradient at the clean run, so it could not rank the components.
    unused += ["metric"] if card == "components" else []
    settings = {name: value for name, value in outer["form"].items() if name not in unused}
    request = {"pair": outer["pair"], "form": settings, "patched": outer["form"].get("direction", "necessity")}
    request["at"] = site and site.at
    if card == "components" and in_encoder(outer["form"]["site"]):
        request["site"] = f"{ENCODER}head"
    if site and card not in ("components", "lens"):
        request |= {"site": site.name, "layer": site.layer}
    if site and card == "attention":
        request["unit"] = site.unit
    return request


def sighting(kind: str, texts: Mapping[str, str]) -> Record:
    """Give what is remembered of a pair that was looked at. Its id is not, since two files often have the same ids."""
    return {side: texts[side] for side in SIDES} | {"context": texts["context"] if "context" in KINDS[kind] else ""}


def unseen(pairs: Sequence[Pair], seen: Sequence[Record]) -> list[Pair]:
    """Give the pairs of those groups in which no pair was looked at, with its sides either way round."""

    def texts_read(seen_pair: Record) -> tuple[str, frozenset[str]]:
        return seen_pair.get("context", "").strip(), frozenset(str(seen_pair[side]).strip() for side in SIDES)

    shown = set(map(texts_read, seen))
    groups = {pair.group for pair in pairs if texts_read(sighting(kind_of(pair), field_texts(pair))) in shown}
    others = [pair for pair in pairs if pair.group not in groups]
    if not others:
        raise InputError("You have looked at a pair of every group in the file, so none is left to test on.")
    return others


def records_for(request: Request, loaded: Sequence[Record] | None, subject: Subject) -> list[Record]:
    """Give the pairs that a request is about. Only the test on the rest is about no pair of its own."""
    if "kind" in request["form"]:
        records = [(request["pair"], request["form"]["kind"])]
    else:
        pairs = pairs_in(loaded, subject.pairs)
        if request["form"].get("file") != file_hash(pairs):
            raise InputError(OTHER_FILE)
        records = [(pair.record(), kind_of(pair)) for pair in unseen(pairs, request["form"]["seen"])]
    return [with_an_answer(subject.model, record) if kind in WITH_ANSWER else record for record, kind in records]


def file_hash(pairs: Sequence[Pair]) -> str:
    """Give a short text that changes whenever the pairs do."""
    return digest(json.dumps([pair.record() for pair in pairs], sort_keys=True))


def pairs_in(loaded: Sequence[Record] | None, served: Sequence[Pair]) -> Sequence[Pair]:
    """Give the pairs that were loaded in the page, or else those that the explorer was started with."""
    with warnings.catch_warnings(action="ignore"):
        return interp.read_pairs(list(loaded)) if loaded else served
