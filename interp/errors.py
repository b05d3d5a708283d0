"""The error and the warning that users are meant to see."""

import re
import sys
import traceback
import warnings
from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """A mistake in a file, an argument or a model's name. The message says where, why and what to do.

    Example:
        >>> interp.Site("head", layer=-1)
        Traceback (most recent call last):
        interp.errors.InputError: layer must be a whole number of at least 0, not -1.
    """


class ArgumentError(InputError, TypeError):
    """An argument of the wrong type or name."""


class NotFinite(InputError):
    """The model gave an infinity or a NaN. Whoever knows the item adds its name."""


class InterpWarning(UserWarning):
    """The work went on, but something about it could mislead.

    Example:
        >>> import warnings; warnings.simplefilter("error", interp.InterpWarning)
    """


def warn(message: str) -> None:
    """The warning points at the user's own call."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    outside = (level for level, (frame, _) in frames if not frame.f_globals.get("__name__", "").startswith("interp."))
    warnings.warn(message, InterpWarning, stacklevel=next(outside, 1))


def printable(text: str) -> str:
    """Control characters in users' text must not reach a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f'Unknown {name} "{value}". Choose from: {", ".join(choices)}.')


def require_count(name: str, value: object, least: int = 1, most: int = 2**62) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} is {int(value):,}, which is more than the limit of {most:,}.")


def how_to_install(extra: str) -> str:
    """Say how to add one of the package's extras. It is installed from a clone, since the name on PyPI is not ours."""
    return f'In your clone of interp, run: pip install ".[{extra}]"'


def first_line(error: Exception) -> str:
    """Take the first line of a library's message, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
