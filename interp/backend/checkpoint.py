"""What a model's name stands for: a folder or a repository on the hub, with its tokenizer and an adapter's base."""

import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer
from transformers.utils import cached_file

from interp.errors import InputError

WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# "name" or "owner/name".
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# PEFT's names for the tasks whose head gives labels or scores, and no tokens.
LABELLING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class Checkpoint:
    """`name` is what the user wrote. If that is a folder, `folder` is its full path, which no hub id can equal."""

    name: str
    folder: Path | None
    revision: str | None
    trust_remote_code: bool

    @classmethod
    def named(cls, source: str | os.PathLike[str], revision: str | None, trust_remote_code: bool) -> Self:
        """A text is a folder if there is one of that name, and otherwise a hub id. A path is always a folder."""
        name = os.fspath(source)
        if not name.strip():
            raise InputError("The model's name is empty. Give a hub id or a folder.")
        # Path.expanduser would raise for a name such as "~nobody-here".
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        if path.is_dir():
            return cls(name, path.resolve(), revision, trust_remote_code)
        if path.is_file():
            raise InputError(
                f'Cannot load the model "{name}": it is a file. Give the folder that save_pretrained wrote, which '
                "holds config.json and the weights, or a hub id that is no file here."
            )
        could_be_on_the_hub = isinstance(source, str) and HUB_ID.fullmatch(name) and not path.is_symlink()
        if not could_be_on_the_hub:
            raise InputError(
                f'Cannot load the model "{name}": there is no folder {path.resolve()}. Give a folder that exists, or '
                'a hub id as a text, such as "openai-community/gpt2".'
            )
        return cls(name, None, revision, trust_remote_code)

    @property
    def location(self) -> str:
        """The path or hub id that transformers is given."""
        return str(self.folder or self.name)

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, *names: str) -> str | None:
        """Give the local path of the first of these files that the checkpoint has."""
        paths = (
            cached_file(self.location, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
            for name in names
        )
        return next(filter(None, paths), None)

    def require_its_revision(self) -> None:
        if self.folder and self.revision not in (None, "main"):
            raise InputError(
                f'{self.name} is a folder, which has no revision "{self.revision}". For the model in {self.folder}, '
                "leave the revision out. For a model on the hub, give a hub id that is no folder here."
            )

    def require_a_config(self) -> None:
        if self.folder is None or self.file("config.json"):
            return
        if inner := sorted(config.parent for config in self.folder.glob("*/config.json")):
            advice = f"Name one of the folders in it, such as {inner[0]}."
        else:
            advice = "Give the folder that save_pretrained wrote."
        if HUB_ID.fullmatch(self.name):
            advice += " If you meant the model on the hub, rename this folder or work in another."
        raise InputError(f'Cannot load the model "{self.name}": the folder {self.folder} has no config.json. {advice}')

    def require_one_set_of_weights(self) -> None:
        """Saving in shards leaves an earlier single file in place, and transformers would then load the earlier one."""
        if self.folder is None or not all((self.folder / name).is_file() for name in WEIGHTS):
            return
        if shards := sorted(self.folder.glob("model-*-of-*.safetensors")):
            raise InputError(
                f"{self.name} holds two sets of weights: model.safetensors, and shards such as {shards[0].name}. "
                "Move the set that you do not mean out of the folder."
            )

    def tokenizer(self) -> Any:
        # With mistral-common installed, transformers would prefer its tokenizer, which does not give characters.
        tokenizer = AutoTokenizer.from_pretrained(self.location, mistral_format=False, **self.options)
        # Where the files are missing, transformers makes a tokenizer that knows little but its special tokens.
        if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
            raise InputError(
                f"{self.name} has no tokenizer. Save the model's tokenizer there with save_pretrained, or pass "
                "tokenizer=."
            )
        return tokenizer

    def adapters_base(self) -> "Checkpoint | None":
        """Give the model that this adapter is for, or None if this is no adapter."""
        if not (config := self.file(ADAPTER_CONFIG)):
            return None
        if not self.file(ADAPTER_WEIGHTS):
            raise InputError(f"{self.name} has no adapter in safetensors. Pickled weights are never loaded.")
        if not find_spec("peft"):
            raise InputError(f"{self.name} is an adapter, which needs PEFT: pip install peft.")
        adapter = json.loads(Path(config).read_text("utf-8"))
        if not adapter.get("base_model_name_or_path"):
            raise InputError(f"{self.name} does not name its base model. Load it with PEFT, and pass that model.")
        if adapter.get("task_type") in LABELLING_TASKS:
            raise InputError(
                f"{self.name} is an adapter for the task {adapter['task_type']}, whose head gives labels or scores "
                "and no tokens. Load an adapter of a language model."
            )
        base = Checkpoint.named(adapter["base_model_name_or_path"], adapter.get("revision"), self.trust_remote_code)
        if rival := self._other_meaning_of(base):
            raise InputError(
                f'The adapter {self.name} names its base model "{base.name}", which may mean {rival} or '
                f"{base.folder or 'the model on the hub'}. Load the one that you mean with PEFT, and pass that model."
            )
        return base

    def _other_meaning_of(self, base: "Checkpoint") -> Path | str | None:
        """Say what else the base's name could mean. It was written in training, perhaps in another working folder."""
        if self.folder is None:
            return "the model on the hub" if base.folder and not Path(base.name).is_absolute() else None
        if self.file("config.json") and self.file(*WEIGHTS) and base.folder != self.folder:
            return "the weights that are saved with it"
        if base.folder:
            return None
        nearby = (parent / base.name for parent in self.folder.parents)
        return next((folder for folder in nearby if (folder / "config.json").is_file()), None)
