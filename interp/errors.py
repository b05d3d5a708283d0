"""The error and the warning that users are meant to see."""

import warnings
from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """A mistake in a file, an argument or a model's name. The message says where, why and what to do."""


class InterpWarning(UserWarning):
    """The work went on, but something about it could mislead."""


def warn(message: str) -> None:
    warnings.warn(message, InterpWarning, stacklevel=2)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f'Unknown {name} "{value}". Choose from: {", ".join(choices)}.')


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
