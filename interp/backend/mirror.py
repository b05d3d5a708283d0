"""A model that a user holds in memory. TransformerLens rebuilds what it is given, so it is given a copy."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from interp.backend.modules import copied, settings_of, users_hooks, with_users_hooks
from interp.errors import InputError


class Mirror:
    """`copy` shares the model's weights, and follows its settings, its replaced weights and its hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[nn.Module, nn.Module] = {}
        self.copy = copied(model, self._copies)
        self._model, self._modules = model, list(model.modules())
        self._seen = {module: self._state(module) for module in self._copies}
        self._hooks = ExitStack()

    @staticmethod
    def _state(module: nn.Module) -> dict[str, Any]:
        return {
            "settings": settings_of(module),
            "_parameters": dict(module._parameters),
            "_buffers": dict(module._buffers),
        }

    def follow(self) -> None:
        if list(self._model.modules()) != self._modules:
            raise InputError(
                "Modules of the model have been added, removed or replaced since it was loaded. Load it again."
            )
        self._hooks.close()
        for module, own in self._copies.items():
            old, new = self._seen[module], self._state(module)
            vars(own).update(
                {name: value for name, value in new["settings"].items() if value != old["settings"].get(name)}
            )
            for table in ("_parameters", "_buffers"):
                vars(own)[table].update({name: x for name, x in new[table].items() if x is not old[table].get(name)})
            self._seen[module] = new
            for context in list(with_users_hooks(own, module)) if users_hooks(module) else ():
                self._hooks.enter_context(context)
