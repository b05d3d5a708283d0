"""Errors and warnings as a command shows them: with flags where Python has arguments."""

import re
from collections.abc import Mapping

_VALUE = r""""[^"]*"|'[^']*'|\{[^}]*\}|\[[^\]]*\]|True|False|-?\d+(?:\.\d+)?"""
# What stands in quotes is the user's own text, and is passed over.
_ARGUMENT = re.compile(
    rf'"[^"]*"|(?<![\w/.-])(?P<name>[a-z_]+)=(?P<value>{_VALUE}|(?![\w/]))|^(?P<subject>[a-z_]+)(?= (?:must|is) )'
)


def with_flags_named(message: str, flags: Mapping[str, str]) -> str:
    """`flags` has the flag for each argument."""

    def reworded(found: re.Match[str]) -> str:
        name, value = found["name"] or found["subject"], found["value"] or ""
        if name not in flags:
            return found[0]
        if (name, value) == ("steps", '"every"'):
            return "--every-step"
        if value in ("True", "False"):
            return flags[name] if value == "True" else {"only_correct": "--all-prompts"}.get(name, f"--no-{name}")
        texts = re.findall(r"""["']([^"']*)["']""", value)
        if value.startswith("{"):
            texts = re.findall(r"""["']([^"']*)["']""", value.replace(": None", ': "None"'))
            texts = [f"{key}={own}" for key, own in zip(texts[::2], texts[1::2], strict=False)]
        values = [text if re.fullmatch(r"[\w.:=-]+", text) else f'"{text}"' for text in texts] or [value]
        flag = "--bos-token" if name == "bos" and texts else flags[name]
        return " ".join(f"{flag} {own}".strip() for own in values)

    # Python's readers are called apart from the probe, but a command takes the flags of both.
    message = re.sub(r"read the input first with read_[a-z_]+,? and (?:pass )?", "pass ", message)
    return _ARGUMENT.sub(reworded, message)
