"""A model as it travels to a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.backend.network import Standing
from interp.engine.model import Model, load, runner_of
from interp.engine.runner import Runner
from interp.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """What makes a model again in another process, and what it must then be."""

    loading: dict[str, Any]
    standing: Sequence[Standing]
    identity: dict[str, Any]

    @classmethod
    def of(cls, runner: Runner) -> "Recipe":
        if runner.recipe is None or runner.network.is_hooked:
            raise InputError(
                "Each worker loads the model itself, so load it from a hub id or a folder, and add no hooks."
            )
        if not runner.network.is_set_up_as_loaded:
            raise InputError(
                "The workers load the model anew, and would miss the changes that were made to its modules or their "
                "settings. Use one process."
            )
        identity, loading = _identity(runner), dict(runner.recipe)
        if identity["engine"] == "plain":
            loading["engine"] = "plain"
        if runner.network.device.type != "cpu":
            # Otherwise a worker's GPU chooses, by what it can hold.
            loading["dtype"] = identity["dtype"]
        # Ray shows each worker its own GPU as the first.
        loading["device"] = loading["device"] and str(loading["device"]).partition(":")[0]
        return cls(loading, runner.network.standing, identity)

    def made(self) -> Runner:
        model = load(**self.loading)
        runner = runner_of(Model(model._runner.with_standing(self.standing)) if self.standing else model, masked=True)
        loaded = _identity(runner)
        if loaded["dtype"] != self.identity["dtype"]:
            raise InputError(
                f"A worker's GPU cannot hold this model in {self.identity['dtype']}, and all of a job is done in one "
                f'precision. Load it with dtype="{loaded["dtype"]}".'
            )
        if any(loaded[key] != self.identity[key] for key in ("weights", "checksum", "template")):
            raise InputError(
                "The workers load the model anew, and its weights differ from this one's, or its chat template does. "
                "Use one process."
            )
        return runner


def _identity(runner: Runner) -> dict[str, Any]:
    return runner.identity() | {"checksum": runner.checksum(), "template": runner.tokenizer.template.source}
