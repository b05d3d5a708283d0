"""Errors and warnings as a command shows them: with flags where Python has arguments."""

import re
from collections.abc import Mapping

_VALUE = r""""[^"]*"|'[^']*'|\{[^}]*\}|\[[^\]]*\]|True|False|-?\d+(?:\.\d+)?"""
# What stands in quotes is the user's own text, and is passed over.
_ARGUMENT = re.compile(
    rf'"[^"]*"|(?<![\w/.-])(?P<name>[a-z_]+)=(?P<value>{_VALUE}|(?![\w/]))|^(?P<subject>[a-z_]+)(?= (?:must|is) )'
)


def with_flags_named(message: str, flags: Mapping[str, str]) -> str:
    """Reword `at="last"` as `--at last`, for each argument that `flags` has a flag for."""

    def reworded(match: re.Match[str]) -> str:
        name = match["name"] or match["subject"]
        return _as_flag(name, match["value"] or "", flags[name]) if name in flags else match[0]

    # Python's readers are called apart from the probe, but a command takes the flags of both.
    message = re.sub(r"read the input first with (?:read_[a-z_]+|interp\.chat),? and (?:pass )?", "pass ", message)
    return _ARGUMENT.sub(reworded, message)


def _as_flag(name: str, value: str, flag: str) -> str:
    """`value` is written as in Python, and is empty where a message only names the argument."""
    if (name, value) == ("steps", '"every"'):
        return "--every-step"
    if value == "True":
        return flag
    if value == "False":
        return "--all-prompts" if name == "only_correct" else f"--no-{name}"
    texts = re.findall(r"""["']([^"']*)["']""", value.replace(": None", ': "None"'))
    if not texts:
        return f"{flag} {value}".strip()
    if value.startswith("{"):
        texts = [f"{key}={entry}" for key, entry in zip(texts[::2], texts[1::2], strict=False)]
    if name == "bos":
        flag = "--bos-token"
    return " ".join(f"{flag} {text}" if re.fullmatch(r"[\w.:=-]+", text) else f'{flag} "{text}"' for text in texts)
