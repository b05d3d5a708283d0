"""Refuse a model that is not a whole language model. transformers gives random values to any weight that is missing."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from safetensors import SafetensorError
from torch import nn

from interp.backend.linear import features
from interp.backend.modules import unwrapped
from interp.errors import InputError, first_line

# How transformers' classes are named if their head gives labels or scores, and if it gives tokens.
_LABELLING_CLASS = re.compile("Classification|QuestionAnswering|MultipleChoice|Reward|ForScore")
_LANGUAGE_CLASS = re.compile("CausalLM|MaskedLM|LMHead|DoubleHeads|ConditionalGeneration|PreTraining")


@dataclass(frozen=True)
class StrictLoader:
    """Stands in for one of transformers' auto classes, and refuses a checkpoint that does not fit the model."""

    auto_class: Any
    name: str
    # The classes that the checkpoint was saved from, as its config names them.
    saved_as: Sequence[str]

    def from_pretrained(self, location: str, **options: Any) -> Any:
        options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            with _quietly():
                model, report = self.auto_class.from_pretrained(location, **options)
        except SafetensorError as error:
            raise InputError(
                f"The weights of {self.name} are damaged: {first_line(error)}. Download or save them again."
            ) from None
        except RuntimeError as error:
            # Weights that are joined while they load, as a mixture's experts are, fail here if some are missing.
            if "conversion of the weights" not in str(error):
                raise
            raise InputError(
                f"Some weights of {self.name} are missing or do not fit its config. Download or save it again."
            ) from None
        self._require_every_weight(model, report)
        self._require_none_left_out(model, report["unexpected_keys"])
        return model

    def _require_every_weight(self, model: Any, report: Mapping[str, Any]) -> None:
        if mismatched := report["mismatched_keys"]:
            key, saved, expected = min(mismatched)
            raise InputError(
                f"The weights of {self.name} do not fit its config: {key} has the shape {list(saved)}, where the "
                f"config asks for {list(expected)}. Use the config.json that was saved with these weights."
            )
        missing = report["missing_keys"]
        if not missing:
            return
        if any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
            raise InputError(
                f"{self.name} lacks weights that its config asks for, and they would be random: {_listed(missing)}. "
                "Download or save the whole checkpoint again, with its own config.json."
            )
        raise InputError(
            f"{self.name} has no language-model head, or not all of it: it lacks {_listed(missing)}, which would be "
            "random. Load a checkpoint that was saved as a language model, such as the one that this was made from."
        )

    def _require_none_left_out(self, model: Any, unused: Collection[str]) -> None:
        """Heads for other tasks may go unused. A layer or a bias of the model itself may not."""
        if left_out := [key for key in unused if _is_part_of(model, key) or _is_part_of(model.base_model, key)]:
            raise InputError(
                f"The weights of {self.name} do not fit its config, which would leave out {_listed(left_out)}. Use "
                "the config.json that was saved with these weights, or load it with transformers and pass that model."
            )
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        is_tied = head is not None and head.weight is embedding.weight
        saved_as = " ".join(self.saved_as)
        # A masked model's head has more than the tied matrix, so it has been found whole or refused by now.
        if unused and is_tied and _LABELLING_CLASS.search(saved_as) and model.can_generate():
            raise InputError(
                f"{self.name} has no language-model head: it was saved as a {saved_as}, which gives labels or scores. "
                "Load the language model that it was made from. To read tokens off its embeddings all the same, load "
                "it with AutoModelForCausalLM and pass that model."
            )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers, which would list the unused heads for other tasks that many checkpoints have."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _listed(keys: Collection[str]) -> str:
    return min(keys) if len(keys) == 1 else f"{min(keys)} and {len(keys) - 1} more"


def _is_part_of(model: Any, key: str) -> bool:
    """Whether an unused weight belongs to a layer beyond the model's last, or to a place that it has left empty."""
    module = model
    for step in key.split("."):
        if isinstance(module, nn.ModuleList) and step.isdigit() and int(step) >= len(module):
            # Some models keep the layers that draft further tokens after their own.
            config = model.config.get_text_config()
            return not any(count for name, count in vars(config).items() if re.search("nextn|mtp", name))
        if step in module._parameters:
            return module._parameters[step] is None
        module = module._modules.get(step)
        if module is None:
            return False
    return False


def require_a_language_model(model: Any, name: str) -> None:
    """Refuse a model in memory whose head does not give its tokens' logits, or whose weights were never loaded."""
    head = unwrapped(model.get_output_embeddings())
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 0)
    if head is not None:
        sizes = features(head)
        if next(head.parameters(), None) is None or (sizes and sizes[1] < vocabulary):
            raise InputError(
                f"{name} has no language-model head: its {type(head).__name__} does not give a logit for each of its "
                f"{vocabulary:,} tokens. Pass the model with the head that it came with."
            )
    is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
    if not is_offloaded and (empty := [key for key, weight in model.named_parameters() if weight.is_meta]):
        raise InputError(f"{name} has no values for {_listed(empty)}. Load its weights with from_pretrained.")
    saved_as = " ".join(model.config.architectures or ())
    if saved_as and not _LANGUAGE_CLASS.search(saved_as) and (random_weights := _random_head_weights(model)):
        raise InputError(
            f"{name} was saved as a {saved_as}, with no language-model head, so transformers gave random values to "
            f"{_listed(random_weights)}. Load a checkpoint that was saved as a language model. If you have trained "
            "this head since, save the model with save_pretrained and load that folder."
        )


def _random_head_weights(model: Any) -> list[str]:
    """List the head's weights that were not loaded: transformers has marked their module as set up, but not them."""

    def is_marked(part: object) -> bool:
        return getattr(part, "_is_hf_initialized", False)

    if not any(map(is_marked, model.parameters())):
        return []
    body = set(model.base_model.parameters())
    return [
        key
        for prefix, module in model.named_modules()
        for key, weight in module.named_parameters(prefix, recurse=False)
        if weight not in body and is_marked(module) and not is_marked(weight)
    ]
