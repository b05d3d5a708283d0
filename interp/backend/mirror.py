"""A copy of a user's model in memory. TransformerLens rebuilds the model that it is given, so it is given the copy."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from interp.backend.modules import copied, settings_of, with_users_hooks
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
        """Repeat in the copy whatever the user has done to the model since the last call."""
        if list(self._model.modules()) != self._modules:
            raise InputError(
                "Modules of the model have been added, removed or replaced since it was loaded. Load it again."
            )
        self._hooks.close()
        for module, twin in self._copies.items():
            old, new = self._seen[module], self._state(module)
            changed = {name: value for name, value in new["settings"].items() if value != old["settings"].get(name)}
            vars(twin).update(changed)
            for table in ("_parameters", "_buffers"):
                _follow_tensors(module, twin, table, old[table])
            _follow_with_added_bias(module, twin)
            self._seen[module] = new
            self._hooks.enter_context(with_users_hooks(twin, module))


def _follow_tensors(module: nn.Module, twin: nn.Module, table: str, before: Mapping[str, Tensor | None]) -> None:
    """Repeat in the twin what has become of the module's parameters or buffers, which were those `before`."""
    now = vars(module)[table]
    # torch's pruning turns a parameter into a plain attribute, and back again.
    for name in before.keys() - now.keys():
        vars(twin)[table].pop(name, None)
        if name in vars(module):
            vars(twin)[name] = vars(module)[name]
    for name, tensor in now.items():
        if tensor is not before.get(name):
            vars(twin).pop(name, None)
            vars(twin)[table][name] = tensor


def _follow_with_added_bias(module: nn.Module, twin: nn.Module) -> None:
    """TransformerLens gives the unembedding a bias of zeros, which a later `model.to(...)` does not reach."""
    added = twin._buffers.get("bias")
    if type(module) is nn.Linear and module.bias is None and added is not None and not module.weight.is_meta:
        twin._buffers["bias"] = added.to(module.weight.device, module.weight.dtype)
