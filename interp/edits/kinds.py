"""Every kind of edit and its words, by the name that results record. A saved result reads these without torch."""

from typing import NamedTuple

# The metrics that measure an edit by how far it moves the whole prediction.
DIVERGENCES = ("kl", "kl_all")


class EditKind(NamedTuple):
    """`edit_in_words` fills in the braces of `words`. The last three fields take its place in the cases they name."""

    words: str
    # How a site of an edited model is described, or None if a model cannot make this edit alone.
    in_model: str | None
    # An ablation takes something away, so it is always made in the clean run.
    is_ablation: bool = False
    of_single_texts: str | None = None
    into_clean_run: str | None = None
    on_some_keys: str | None = None


EDIT_KINDS = {
    "pair": EditKind(
        "Patching {target} from the {other} run{origin} into the {into} run",
        in_model=None,
        of_single_texts="Patching {target} with other values{origin}",
    ),
    "shift": EditKind(
        "Adding {scale}the mean clean-minus-corrupt difference{origin} to {target}{in_run}",
        in_model=None,
        into_clean_run="Subtracting {scale}the mean clean-minus-corrupt difference{origin} from {target}{in_run}",
    ),
    "zero": EditKind(
        "Zeroing {target}{in_run}", "zeroed", is_ablation=True, on_some_keys="Masking {attention}{in_run}"
    ),
    "mean": EditKind(
        "Replacing {target}{in_run} with the mean over the {texts}",
        "replaced by its mean over some texts",
        is_ablation=True,
    ),
    "resample": EditKind(
        "Replacing {target}{in_run} with the values from another of the {texts}", None, is_ablation=True
    ),
    "remove": EditKind("Projecting the direction out of {target}{in_run}", "cleared of a direction", is_ablation=True),
    "set": EditKind("Setting {target}{in_run} to the vector", "set to a vector"),
    "add": EditKind("Adding {times}the vector to {target}{in_run}", "given an added vector"),
    "function": EditKind("Applying the function {function} to {target}{in_run}", "changed by a function"),
}


def kind_named(name: str | None) -> EditKind:
    """A result of a later version may name an edit that is not in the table. That gets words which claim nothing."""
    return EDIT_KINDS.get(name or "", EditKind('Making the edit "{name}" to {target}', "edited"))
