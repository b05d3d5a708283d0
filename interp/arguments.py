"""Every public call's arguments are checked against its annotations, before any work."""

import inspect
import math
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from itertools import islice
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from interp.errors import ArgumentError, InputError, warn

Function = TypeVar("Function", bound=Callable[..., Any])
MOST_VALUES = 1_000_000
# No common file system takes longer ones.
LONGEST_PATH, LONGEST_NAME = 4096, 255
WORDS = {int: "a whole number", float: "a finite number", str: "a text", bool: "True or False", type(None): "None"}


@dataclass(frozen=True)
class Idle:
    """When an argument does nothing, given all of a call's arguments by name, and why.

    Passing it then warns, unless it has its default value or, where that is given, the `harmless` one.
    """

    when: Callable[[Mapping[str, Any]], object]
    reason: str
    harmless: object = inspect.Parameter.empty


def only_with(name: str, value: str, harmless: object = inspect.Parameter.empty) -> Idle:
    return Idle(
        lambda call: not isinstance(call[name], str) or call[name] != value,
        f'it is only for {name}="{value}"',
        harmless,
    )


def checked(**idle: Idle) -> Callable[[Function], Function]:
    """Refuse arguments that do not fit their annotations, and warn of those that are `idle` in a call."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        hints, takes_any_name = _hints(signature)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}

        @wraps(function)
        def call(*positional: Any, **named: Any) -> Any:
            values = [_plain(value, hints.get(name)) for name, value in zip(defaults, positional, strict=False)]
            values += positional[len(values) :]
            named = {name: _plain(value, hints.get(name)) for name, value in named.items()}
            try:
                signature.bind(*values, **named)
            except TypeError as error:
                raise ArgumentError(f"{function.__name__}(): {error}.") from None
            given = dict(zip(defaults, values, strict=False)) | named
            for name, value in given.items():
                if name not in defaults | hints and not takes_any_name:
                    raise ArgumentError(f"{function.__name__}() got an unexpected keyword argument {name!r}.")
                require_type(name, value, hints.get(name, Any))
            for name, rule in idle.items():
                harmless = defaults[name] if rule.harmless is inspect.Parameter.empty else rule.harmless
                if name in given and _differs(given[name], harmless) and rule.when(defaults | given):
                    warn(f"{name}= does nothing here: {rule.reason}.")
            return function(*values, **named)

        return call  # type: ignore[return-value]

    return decorate


def require_type(name: str, value: object, hint: Any) -> None:
    if not _fits(_plain(value, hint), hint):
        shown = reprlib.repr(value) if type(value).__module__ == "builtins" else f"a {type(value).__name__}"
        raise ArgumentError(f"{name} must be {_in_words(hint)}, not {shown}.")


def listed(name: str, value: object) -> list[Any]:
    """Turn one value or several into a list without repeats."""
    several: Any = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not (values := list(dict.fromkeys(own.item() if hasattr(own, "item") else own for own in several))):
        raise InputError(f"{name} is empty. Give at least one.")
    return values


def takes(function: Callable[..., object], *arguments: object, **options: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    except ValueError:
        # Some built-in functions do not say what they take.
        return True
    return True


def _hints(signature: inspect.Signature) -> tuple[dict[str, Any], bool]:
    """Each argument's annotation, those of `**job: Unpack[...]` among them, and whether other names are taken."""
    hints: dict[str, Any] = {}
    takes_any_name = False
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_any_name = not get_args(parameter.annotation)
            hints |= {} if takes_any_name else get_args(parameter.annotation)[0].__annotations__
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
            hints[name] = parameter.annotation
    return hints, takes_any_name


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _allows(hint: Any, kind: type) -> bool:
    return any(get_origin(option) is kind for option in _options(hint))


def _plain(value: Any, hint: Any = None) -> Any:
    """numpy's and torch's numbers count as Python's. A generator is kept as a list, since checking uses it up."""
    if getattr(value, "shape", None) == () and not isinstance(value, type):
        return value.item()
    if isinstance(value, Iterator) and _allows(hint, Iterable):
        value = list(islice(value, MOST_VALUES + 1))
        if len(value) > MOST_VALUES:
            raise InputError(f"A generator gave more than the limit of {MOST_VALUES:,} values.")
    return value


def _differs(value: Any, usual: object) -> bool:
    if usual is None:
        return value is not None
    return any(own != usual for own in (value if _is_several(value) else [value]))


def _is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _fits(value: Any, hint: Any) -> bool:
    if len(options := _options(hint)) > 1:
        if _allows(hint, os.PathLike) and isinstance(value, str | os.PathLike):
            path = str(value)
            short = len(path) < LONGEST_PATH and max(map(len, re.split(r"[/\\]", path))) <= LONGEST_NAME
            return short and not re.search("[\0\ud800-\udc7f\udd00-\udfff]", path)
        return any(_fits(value, option) for option in options)
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Any:
        return True
    if kind is Literal:
        return isinstance(value, str)
    if kind is bool:
        return value is None or (isinstance(value, int) and value in (0, 1))
    if kind in (int, float):
        whole = (
            isinstance(value, int) and not isinstance(value, bool) and abs(value) < (2**128 if kind is int else 2**63)
        )
        return whole or (kind is float and isinstance(value, float) and math.isfinite(value))
    if kind is str:
        return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))
    if kind is Mapping:
        return isinstance(value, Mapping) and all(_fits(own, parts[1]) for own in value.values())
    if kind is Callable:
        return callable(value) and (parts[0] is ... or takes(value, *parts[0]))
    if isinstance(kind, type) and issubclass(kind, Iterable) and parts:
        if not _is_several(value) or (isinstance(value, range) and value[MOST_VALUES:]):
            return False
        is_table = len(getattr(value, "shape", ())) > 1
        return parts[0] is Any or (not is_table and all(_fits(_plain(own), parts[0]) for own in value))
    return isinstance(value, kind)


def _in_words(hint: Any) -> str:
    options = _options(hint)
    if _allows(hint, os.PathLike):
        options = tuple(option for option in options if option is not str)
    return " or ".join(dict.fromkeys(map(_option_in_words, options)))


def _option_in_words(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Literal:
        return " or ".join(f'"{choice}"' for choice in parts)
    if kind is Mapping:
        return "a dict" if parts[1] is Any else f"a dict in which each value is {_in_words(parts[1])}"
    if kind is Callable:
        return "a function" if parts[0] is ... else f"a function of {len(parts[0])} argument{'s' * (len(parts[0]) > 1)}"
    if kind is not os.PathLike and parts:
        return "a list" if parts[0] is Any else f"a list in which each is {_in_words(parts[0])}"
    names: dict[Any, str] = {os.PathLike: "a path", **WORDS}
    return names.get(kind, f"a {kind.__name__}")
