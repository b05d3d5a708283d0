"""torch modules as data: copies that share their weights, what may have changed in them, and users' hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These hook their own modules, for ends that change no number.
LIBRARIES = ("transformers.", "transformer_lens.", "accelerate.")
SETTINGS = (bool, int, float, str, type(None))
_OWN = frozenset(vars(nn.Module()))


def is_component(module: object) -> bool:
    """Whether TransformerLens has put this in place of one of the model's modules."""
    return isinstance(module, GeneralizedComponent)


def unwrapped(module: Any) -> Any:
    while is_component(module) and module.original_component is not None:
        module = module.original_component
    return module


def copied(module: nn.Module, copies: dict[nn.Module, nn.Module], configs: dict[int, Any] | None = None) -> Any:
    """The module without TransformerLens's wrappers and without hooks. `copies` gains each original's copy.

    The weights are the same tensors. Each config is copied once, into `configs`.
    """
    module, configs = unwrapped(module), {} if configs is None else configs
    if module not in copies:
        new = copies[module] = object.__new__(type(module))
        vars(new).update({name: _rebound(value, module, new) for name, value in vars(module).items()})
        vars(new).update(vars(nn.Module()), training=False)
        new._parameters, new._buffers = dict(module._parameters), dict(module._buffers)
        new._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
        new._modules = {
            name: None if child is None else copied(child, copies, configs) for name, child in module._modules.items()
        }
        if (config := vars(module).get("config")) is not None:
            vars(new)["config"] = configs.setdefault(id(config), copy(config))
    return copies[module]


def _rebound(value: object, old: nn.Module, new: nn.Module) -> object:
    """accelerate, among others, gives a module a `forward` of its own, which is bound to that module."""
    if isinstance(value, MethodType) and value.__self__ is old:
        return MethodType(value.__func__, new)
    if isinstance(value, partial) and value.args and value.args[0] is old:
        return partial(value.func, new, *value.args[1:], **value.keywords)
    return value


def settings_of(module: object) -> dict[str, object]:
    """Copies of its plain attributes, among them a norm's epsilon and which of PEFT's adapters are on."""
    return {name: copy(value) for name, value in vars(module).items() if name not in _OWN and _is_setting(value)}


def _is_setting(value: object) -> bool:
    if type(value) in (list, dict):
        return all(isinstance(own, SETTINGS) for own in (value.values() if isinstance(value, dict) else value))  # type: ignore[attr-defined]
    return isinstance(value, SETTINGS)


def users_hooks(module: nn.Module) -> list[tuple[str, int]]:
    """List the hooks that a user added, each by its table and its key there."""
    # A hook point wraps whatever function it is given in one of its own.
    given = (
        {own.hook.id: own.user_hook for own in (*module.fwd_hooks, *module.bwd_hooks)}
        if isinstance(module, HookPoint)
        else {}
    )
    return [
        (table, key)
        for table in HOOK_TABLES
        for key, hook in vars(module)[table].items()
        if not _is_a_librarys(given.get(key) or hook, "transformer_lens.model_bridge" if key in given else LIBRARIES)
    ]


def is_altered(module: nn.Module) -> bool:
    """Whether a user's code runs with it: a hook, or a `forward` that is not its class's."""
    own = (vars(module).get(name) for name in ("forward", "_old_forward"))
    replaced = any(
        f and not _is_a_librarys(f) and getattr(f, "__func__", None) is not type(module).forward for f in own
    )
    return replaced or bool(users_hooks(module))


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def _is_a_librarys(function: Callable[..., object], modules: str | tuple[str, ...] = LIBRARIES) -> bool:
    while isinstance(function, partial):
        function = function.func
    names = getattr(function, "__globals__", {})
    return names.get("__name__", "").startswith(modules)


@contextmanager
def swapped(table: dict[Any, Any], key: object, value: object) -> Iterator[None]:
    """Set one entry of a module's own dicts for a while."""
    had, old = key in table, table.get(key)
    table[key] = value
    try:
        yield
    finally:
        if had:
            table[key] = old
        else:
            del table[key]


def without_users_hooks(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """Contexts in which these modules have only the libraries' hooks."""
    for module in modules:
        theirs = users_hooks(module)
        for table in {table for table, _ in theirs}:
            kept = OrderedDict((key, hook) for key, hook in vars(module)[table].items() if (table, key) not in theirs)
            yield swapped(vars(module), table, kept)


def with_users_hooks(module: nn.Module, owner: nn.Module) -> Iterator[Any]:
    """Contexts in which `module` also has the hooks that a user gave `owner`."""
    theirs = users_hooks(owner)
    for table in {table for table, _ in theirs}:
        lent = {key: vars(owner)[table][key] for own, key in theirs if own == table}
        yield swapped(vars(module), table, OrderedDict(lent | vars(module)[table]))
    for flags in ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs") if theirs else ():
        yield swapped(vars(module), flags, vars(module)[flags] | vars(owner)[flags])
