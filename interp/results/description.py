"""The sentences of `Result.describe()` that many probes share: the model, the items and their columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from interp.results.edit_words import PER_TOKEN, SUMMED, Arguments, Records, unit_in_words
from interp.results.meta import Provenance
from interp.results.text import and_list, counted

MEAN_INTERVALS = (
    "Values were averaged within each group of items and then over the groups, with 95% intervals by Student's t."
)
CORRELATION_INTERVALS = "Correlations and AUCs have 95% intervals from a jackknife that leaves out one group at a time."
MASKINGS = {
    "word": "Each token of a text was scored with itself and the rest of its word masked.",
    "token": "Each token of a text was scored with only itself masked.",
}
# What was done to a site of an edited model.
MODEL_EDITS = {
    "zero": "zeroed",
    "add": "given an added vector",
    "set": "set to a vector",
    "remove": "cleared of a direction",
    "function": "changed by a function",
}
# What a sentence calls a column of a summary, and its unit. Any other column goes by its name, with no unit.
VALUES = {
    "spearman": ("Spearman correlation", ""),
    "auc": ("AUC", ""),
    "norm": ("mean vector length", ""),
    "cosine": ("mean cosine", ""),
    "changed": ("the share of changed texts", ""),
    "recovery": ("the share of the gap that is recovered", ""),
    "weight": ("attention weight", ""),
    "kl": ("KL divergence", PER_TOKEN),
    "logp": ("log-probability", SUMMED),
    "delta_sum": ("delta_sum", SUMMED),
    "margin": ("margin", SUMMED),
    "delta": ("delta", PER_TOKEN),
    "advantage": ("advantage", PER_TOKEN),
    "surprisal": ("surprisal", "bits summed over tokens"),
}
# These values describe a model, and claim no effect.
DESCRIPTIVE_VALUES = ("norm", "cosine", "changed", "weight", "probability", "kl", "logp", "surprisal", "rating")


def value_in_words(value: str, arguments: Arguments, records: Records) -> tuple[str, str]:
    """Give the words for a column of a summary, and for its unit."""
    if value == "effect":
        # A probe that takes no metric uses the default one.
        return value, unit_in_words({"metric": None, **arguments}, records)
    return VALUES.get(value, (value, ""))


def short_name(model: str) -> str:
    """Drop the owner or the folders from a model's name, for a figure."""
    return model.rstrip("/").rpartition("/")[2]


def layers_in_words(layers: Sequence[int]) -> str:
    """Such as "layer 3", "layers 0 to 11" or "layers 0, 4 and 8"."""
    layers = sorted(set(layers))
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"{'layer' if len(layers) == 1 else 'layers'} {and_list(layers, 12)}"


def picking_in_words(candidate: str) -> str:
    """Describe the test of `stats/picking.py`, for a finding that picks the largest of several means."""
    return (
        f"The largest {candidate} was tested against the largest in copies of the data with no effect, made by "
        "rotating the groups' values and by flipping their signs at random."
    )


def decoding_in_words(arguments: Arguments) -> str:
    """Such as "at temperature 1, with top-p 0.9 and seed 0"."""
    if not arguments["temperature"]:
        return "greedily"
    limits = {"top-p": arguments.get("top_p"), "top-k": arguments.get("top_k")}
    settings = [f"{name} {limit}" for name, limit in limits.items() if limit not in (None, 1)]
    settings.append(f"seed {arguments['seed']}")
    return f"at temperature {arguments['temperature']:g}, with {and_list(settings)}"


def inputs_in_words(
    provenance: Provenance, records: Records, *, scores_tokens: bool = False, as_requests: bool = False
) -> list[str]:
    """Give the sentences on the model, the items and their columns.

    Args:
        scores_tokens: Whether each token was scored, which a masked model does by hiding it.
        as_requests: Whether each item was put to the model as a request, in place of being read as it is.
    """
    sentences = []
    # A result that is worked out from others ran no model.
    if provenance.dtype:
        sentences += _model_in_words(provenance)
        if not provenance.masking:
            sentences += _framing_in_words(provenance, records, as_requests)
        else:
            sentences.append("It is a masked model, and read each text between its own special tokens.")
            if scores_tokens:
                sentences.append(MASKINGS[provenance.masking])
    if records:
        sentences.append(_items_in_words(records))
    if provenance.columns:
        sentences += _columns_in_words(provenance)
    return sentences


def _model_in_words(provenance: Provenance) -> list[str]:
    revision = f" at revision {provenance.revision}" if provenance.revision else ""
    sentences = [f"The model was {provenance.model}{revision}, in {provenance.dtype}."]
    if provenance.edits:
        done = [
            f"{edit['site']} was {MODEL_EDITS.get(edit.get('replace_with', ''), 'edited')}" for edit in provenance.edits
        ]
        sentences.append(f"In every run, {and_list(done)}.")
    return sentences


def _framing_in_words(provenance: Provenance, records: Records, as_requests: bool) -> list[str]:
    """Say what a causal model was given around the texts: a chat template, a BOS token or nothing."""
    sentences = []
    dialogues = len(records) if as_requests else sum("context" in record for record in records)
    if dialogues and provenance.chat:
        sentences.append(f"{'Requests' if as_requests else 'Dialogues'} were put in the model's chat template.")
    elif dialogues and not as_requests:
        sentences.append('Dialogues were written a turn to a line, as "Speaker 1: …", with no chat template.')
    given_as_ids = sum("clean_ids" in record for record in records)
    if given_as_ids:
        sentences.append("Token ids were read as they were given.")
    templated = dialogues if provenance.chat else 0
    if len(records) > given_as_ids + templated:
        token = f"The token {provenance.bos_token}" if provenance.bos_token else "The BOS token"
        subject = token if provenance.bos else "No BOS token"
        untemplated = ", and no chat template was used" if provenance.chat else ""
        sentences.append(f"{subject} was put before each text{untemplated}.")
    return sentences


def _items_in_words(records: Records) -> str:
    """Such as "The input was 8 pairs of prompts, in 4 groups"."""
    kinds = Counter(map(_kind_of_item, records))
    items = and_list([counted(count, noun) + detail for (noun, detail), count in kinds.items()])
    groups = len({record.get("group", record["id"]) for record in records})
    if groups < len(records):
        items += f", in {counted(groups, 'group')}"
    return f"The input was {items}."


def _kind_of_item(record: Mapping[str, Any]) -> tuple[str, str]:
    """Give a noun for an item, and the words that follow it, such as "pair" and " of prompts with an answer"."""

    def has(name: str) -> bool:
        return bool(record.get(name) or record.get(f"{name}_ids"))

    if not has("clean"):
        return ("pair", " of sentences that share a word") if has("first") and has("second") else ("text", "")
    if "context" in record:
        noun, detail = "dialogue", ""
    elif has("answer"):
        noun, detail = "prompt", " with an answer and a foil" if has("foil") else " with an answer"
    else:
        noun, detail = "text", ""
    is_pair = has("corrupt") and (record.get("corrupt") != record.get("clean") or "corrupt_ids" in record)
    return ("pair", f" of {noun}s{detail}") if is_pair else (noun, detail)


def _columns_in_words(provenance: Provenance) -> list[str]:
    """Say which of the input's columns were read as what, and which the model never saw."""
    sentences = []
    read = [
        f'"{header}"' if header == role else f'"{header}" (as {role})'
        for header, role in provenance.columns["read"].items()
    ]
    if read:
        subject = "The column read was" if len(read) == 1 else "The columns read were"
        sentences.append(f"{subject} {and_list(read, 20)}.")
    unused = [f'"{name}"' for name in provenance.columns["unused"] if name != provenance.arguments.get("label")]
    if unused:
        subject = f"The column {unused[0]} was" if len(unused) == 1 else f"The columns {and_list(unused, 20)} were"
        sentences.append(f"{subject} not used, except to label the rows of the table.")
    return sentences
