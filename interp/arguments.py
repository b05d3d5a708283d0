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
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from interp.errors import ArgumentError, InputError, require_choice, require_count, warn

Function = TypeVar("Function", bound=Callable[..., Any])
MOST_VALUES = 1_000_000
# No common file system takes longer ones.
LONGEST_PATH, LONGEST_NAME = 4096, 255
TYPE_WORDS: dict[Any, str] = {
    int: "a whole number",
    float: "a finite number",
    str: "a text",
    bool: "True or False",
    type(None): "None",
    os.PathLike: "a path",
}


@dataclass(frozen=True)
class Idle:
    """Says when an argument does nothing in a call, so that passing it gets a warning.

    Attributes:
        when: gets all of the call's arguments by name, and says whether this one does nothing.
        reason: ends the warning.
        harmless: the value that gets no warning. By default it is the argument's default.
    """

    when: Callable[[Mapping[str, Any]], object]
    reason: str
    harmless: object = inspect.Parameter.empty


def only_with(name: str, value: str) -> Idle:
    """An argument does nothing unless the argument `name` has this value."""
    return Idle(lambda call: not isinstance(call[name], str) or call[name] != value, f'it is only for {name}="{value}"')


@dataclass(frozen=True)
class Option:
    """What is known of an argument besides its type. It is written as `Annotated[int, Option("…", least=1)]`.

    Attributes:
        help: whole sentences, for `help()` and for the command's `--help`.
        in_python: further sentences for `help()` alone, on values that cannot be typed as a flag.
        least: the smallest whole number that is allowed. Of a list, each number is checked.
        most: the largest.
        idle: when the argument does nothing.
        flag: how the command spells it, where that is not `--its-name`. Several spellings are set apart by spaces.
        recorded: whether its value is saved in `meta["arguments"]`.
    """

    help: str
    in_python: str = ""
    least: int | None = None
    most: int = 2**62
    idle: Idle | None = None
    flag: str | None = None
    recorded: bool = True


def split_annotation(annotation: Any) -> tuple[Any, Option]:
    """Take `Annotated[int, Option(...)]` apart. Of several options, the last one counts."""
    if get_origin(annotation) is Annotated:
        hint, *_, option = get_args(annotation)
        return hint, option
    return annotation, Option("")


def checked(**idle: Idle) -> Callable[[Function], Function]:
    """Make a function refuse arguments that do not fit their annotations, and warn of those that are `idle`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        annotations = _annotations(signature)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        rules = {name: option.idle for name, (_, option) in annotations.items() if option.idle} | idle

        @wraps(function)
        def call(*positional: Any, **named: Any) -> Any:
            try:
                bound = signature.bind(*positional, **named)
            except TypeError as error:
                raise ArgumentError(f"{function.__name__}(): {error}.") from None
            for name, (hint, option) in annotations.items():
                if name in bound.arguments:
                    bound.arguments[name] = _as_python(bound.arguments[name], hint)
                    _require_fit(name, bound.arguments[name], hint, option)
            for name, rule in rules.items():
                harmless = defaults[name] if rule.harmless is inspect.Parameter.empty else rule.harmless
                is_given = name in bound.arguments and _differs(bound.arguments[name], harmless)
                if is_given and rule.when(defaults | bound.arguments):
                    warn(f"{name}= does nothing here: {rule.reason}.")
            return function(*bound.args, **bound.kwargs)

        return call  # type: ignore[return-value]

    return decorate


def require_type(name: str, value: object, hint: Any) -> None:
    if not _fits(_as_python(value, hint), hint):
        shown = reprlib.repr(value) if type(value).__module__ == "builtins" else f"a {type(value).__name__}"
        raise ArgumentError(f"{name} must be {_in_words(hint)}, not {shown}.")


def listed(name: str, value: Any) -> list[Any]:
    """Turn one value or several into a list without repeats."""
    values = list(dict.fromkeys(entry.item() if hasattr(entry, "item") else entry for entry in _entries(value)))
    if not values:
        raise InputError(f"{name} is empty. Give at least one.")
    return values


def takes(function: Callable[..., object], *arguments: object, **options: object) -> bool:
    """Whether the function can be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    except ValueError:
        # Some built-in functions do not say what they take.
        return True
    return True


def alternatives(hint: Any) -> tuple[Any, ...]:
    """List the types of a union, such as `int | None`. Any other hint is its one alternative."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def choices_of(hint: Any) -> list[str]:
    """List the texts that the hint's `Literal`s allow. If it allows any text or path, there are none."""
    if str in alternatives(hint):
        return []
    return [text for each in alternatives(hint) if get_origin(each) is Literal for text in get_args(each)]


def _annotations(signature: inspect.Signature) -> dict[str, tuple[Any, Option]]:
    """An annotation in quotes names a class that would be slow to import, and is not checked."""
    return {
        name: split_annotation(parameter.annotation)
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.annotation is not parameter.empty
        and not isinstance(parameter.annotation, str)
    }


def _require_fit(name: str, value: Any, hint: Any, option: Option) -> None:
    require_type(name, value, hint)
    choices = choices_of(hint)
    if choices and (isinstance(value, str) or _allows(hint, Iterable)):
        for text in _entries(value):
            if isinstance(text, str):
                require_choice(name, text, choices)
    if option.least is not None and value is not None:
        for number in _entries(value):
            require_count(name, _as_python(number), option.least, option.most)


def _allows(hint: Any, kind: type) -> bool:
    return any(get_origin(each) is kind for each in alternatives(hint))


def _as_python(value: Any, hint: Any = None) -> Any:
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
    return any(entry != usual for entry in _entries(value))


def _is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _entries(value: Any) -> Iterable[Any]:
    return value if _is_several(value) else [value]


def _fits(value: Any, hint: Any) -> bool:
    if len(alternatives(hint)) > 1:
        if _allows(hint, os.PathLike) and isinstance(value, str | os.PathLike):
            return _could_be_a_path(str(value))
        return any(_fits(value, each) for each in alternatives(hint))
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Any:
        return True
    if kind is bool:
        return value is None or (isinstance(value, int) and value in (0, 1))
    if kind in (int, float):
        return _is_number(value, kind)
    if kind in (str, Literal):
        return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))
    if kind is Mapping:
        return isinstance(value, Mapping) and all(_fits(entry, parts[1]) for entry in value.values())
    if kind is Callable:
        return callable(value) and (parts[0] is ... or takes(value, *parts[0]))
    if isinstance(kind, type) and issubclass(kind, Iterable) and parts:
        return _is_list_of(value, parts[0])
    return isinstance(value, kind)


def _is_number(value: object, kind: type) -> bool:
    if isinstance(value, float):
        return kind is float and math.isfinite(value)
    # A seed may have 128 bits. A whole number in place of a float must fit numpy's integers.
    largest = 2**128 if kind is int else 2**63
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < largest


def _could_be_a_path(path: str) -> bool:
    is_short = len(path) < LONGEST_PATH and max(map(len, re.split(r"[/\\]", path))) <= LONGEST_NAME
    # Python spells a file name's undecodable bytes as the surrogates from dc80 to dcff, so those are allowed.
    return is_short and not re.search("[\0\ud800-\udc7f\udd00-\udfff]", path)


def _is_list_of(value: Any, hint: Any) -> bool:
    is_endless = isinstance(value, range) and len(value[: MOST_VALUES + 1]) > MOST_VALUES
    if not _is_several(value) or is_endless:
        return False
    if hint is Any:
        return True
    is_table = len(getattr(value, "shape", ())) > 1
    return not is_table and all(_fits(_as_python(entry), hint) for entry in value)


def _in_words(hint: Any) -> str:
    kinds = alternatives(hint)
    if _allows(hint, os.PathLike):
        kinds = tuple(kind for kind in kinds if kind is not str)
    return " or ".join(dict.fromkeys(map(_alternative_in_words, kinds)))


def _alternative_in_words(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Literal:
        return " or ".join(f'"{choice}"' for choice in parts)
    if kind is Mapping:
        return "a dict" if parts[1] is Any else f"a dict in which each value is {_in_words(parts[1])}"
    if kind is Callable:
        if parts[0] is ...:
            return "a function"
        return "a function of 1 argument" if len(parts[0]) == 1 else f"a function of {len(parts[0])} arguments"
    if kind is not os.PathLike and parts:
        return "a list" if parts[0] is Any else f"a list in which each is {_in_words(parts[0])}"
    return TYPE_WORDS.get(kind, f"a {kind.__name__}")
