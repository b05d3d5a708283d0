"""A method's options as flags, and the flags' values back as options.

Most options have one flag, whose type and help come from the option. The few that are not a number or a text, such as
an edit, are put together from the flags in `SPELT_OUT`.
"""

import inspect
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import interp
from interp.arguments import alternatives, split_annotation
from interp.cli.edits import with_edit
from interp.cli.inputs import read
from interp.cli.options import flag_parameter, shared_flag, take
from interp.errors import InputError
from interp.methods.method import JOB_OPTIONS, Method, help_of

# For an option, the shared flags that stand for it.
SPELT_OUT = {
    "replace_with": ("add", "remove", "set", "scale"),
    "source": ("source_model", "source_layer", "source_at"),
    "layers": ("layers",),
    "basis": ("basis",),
    "circuit": ("circuit",),
}
EVERY_STEP = "--every-step"


def flags_of(method: type[Method[Any]], skip: int = 2) -> list[inspect.Parameter]:
    """Make the flags for a method's options after the first `skip`, which are the model and the items."""
    flags: dict[str, inspect.Parameter] = {}
    for parameter in _options_of(method)[skip:]:
        flag = _flag_for(parameter)
        if flag is not None:
            flags.setdefault(flag.name, flag)
        flags |= {name: shared_flag(name) for name in SPELT_OUT.get(parameter.name, ())}
    return list(flags.values())


def options_from(
    flags: dict[str, Any], method: type[Method[Any]], loading: dict[str, Any], reading: dict[str, Any]
) -> dict[str, Any]:
    """Turn the flags that were given into the method's options.

    A source's model is loaded as `loading` says, and further pairs are read as `reading` says.
    """
    options = with_edit(take(flags), loading)
    parameters = {parameter.name: parameter for parameter in _options_of(method)}
    if "scale" in options and "scale" not in parameters:
        raise InputError("--scale multiplies the vector of --add. Give that too, or leave it out.")
    for flag in flags_of(method):
        parameter = parameters.get(flag.name)
        if parameter is not None and parameter.default is parameter.empty and flag.name not in options:
            raise InputError(f"{flag.name}= is missing. {help_of(parameter)}")

    for name in set(options) & set(parameters):
        hint, option = split_annotation(parameters[name].annotation)
        if name == "circuit":
            options[name] = _circuit(options[name])
        elif option.flag == EVERY_STEP:
            options[name] = "every"
        elif _is_table(hint):
            # --where chooses among the items of the main file only.
            options[name] = read(
                method.reader, options[name], {key: reading[key] for key in reading.keys() - {"where"}}
            )
    return options


def _options_of(method: type[Method[Any]]) -> list[inspect.Parameter]:
    return [parameter for name, parameter in method.signature().parameters.items() if name != "progress"]


def _flag_for(parameter: inspect.Parameter) -> inspect.Parameter | None:
    """An option that cannot be typed, such as a classifier, has no flag."""
    hint, option = split_annotation(parameter.annotation)
    if option.flag == EVERY_STEP:
        return flag_parameter(parameter.name, bool, "Also edit every token after the prompt.", EVERY_STEP)
    kind = str if parameter.name == "replace_with" else _flag_type(hint)
    if kind is None:
        return None

    text = help_of(parameter)
    if get_origin(kind) is list:
        text += " Repeat the flag for several."
    if parameter.default is parameter.empty:
        text += " It must be given."
    elif parameter.default not in (None, ()) and kind is not bool:
        usual = parameter.default if isinstance(parameter.default, tuple) else [parameter.default]
        text += f" Default: {', '.join(map(str, usual))}."

    spelling = option.flag
    if spelling is None and parameter.default is True:
        words = parameter.name.replace("_", "-")
        spelling = f"--{words}/--no-{words}"
    return flag_parameter(parameter.name, kind, text, spelling, "Running" if parameter.name in JOB_OPTIONS else None)


def _flag_type(hint: Any) -> Any:
    """Give the type that Typer should read for a hint. `int | Iterable[int]` gives `list[int]`, a flag that repeats."""
    kinds = {get_origin(each) or each for each in alternatives(hint)}
    if _is_table(hint):
        return str
    if PathLike in kinds:
        return Path
    for each in alternatives(hint):
        if get_origin(each) is Iterable:
            entry = _flag_type(get_args(each)[0])
            return list[entry] if entry else None  # type: ignore[valid-type]
    if Literal in kinds:
        return str
    return next((kind for kind in (str, float, int, bool) if kind in kinds), None)


def _is_table(hint: Any) -> bool:
    return {PathLike, Iterable} <= {get_origin(each) for each in alternatives(hint)}


def _circuit(entries: list[str]) -> Any:
    """One value may be a saved circuit's folder or file. Several are its sites or edges."""
    if len(entries) > 1:
        return entries
    return interp.open_result(entries[0]) if Path(entries[0]).is_dir() else entries[0]
