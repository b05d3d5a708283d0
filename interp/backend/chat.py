"""A tokenizer's chat template: the text that it makes of a dialogue, and where each turn stands in it.

Searching that text for a turn would not do, since a turn may repeat or read like a header. So the template is first
rendered with placeholders. What stands around them is its *frame*, such as ["<user>", "</user><bot>", "</bot>"].
"""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from interp.errors import InputError
from interp.stimuli.items import Range

# A role, and what it says.
Turn = tuple[str, str]
# Templates are told that this is today's date, so that a score is the same on any day. It is Llama 3's default too.
TODAY = datetime(2024, 7, 26)
# transformers passes only data to a template, so its clock is replaced by a macro of the same name.
_FIELDS = {f"%{code}": TODAY.strftime(f"%{code}") for code in "YymdBbAaHIMSjpFD"}
_FIELDS |= {"%-d": "26", "%e": "26", "%-m": "7"}  # Not every system's strftime knows these.
_FILLED = "".join(f"|replace({field!r}, {text!r})" for field, text in _FIELDS.items())
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILLED + " }}{% endmacro %}{{ '' }}"
_PLACEHOLDER = re.compile("\ue000\\d+\ue001")


def _placeholder(index: int) -> str:
    return f"\ue000{index}\ue001"


class ChatTemplate:
    def __init__(self, tokenizer: Any, defines_bos: bool) -> None:
        self._hf = tokenizer
        self._variables: dict[str, object] = {"enable_thinking": False}
        if not defines_bos:
            self._variables["bos_token"] = ""
        self._frames: dict[tuple[str, ...], tuple[bool, list[str]]] = {}

    @property
    def source(self) -> str:
        return str(self._hf.chat_template or "")

    @property
    def date(self) -> str | None:
        """The day that the template is given, if it asks for one."""
        return TODAY.date().isoformat() if "strftime_now" in self.source else None

    def render(self, turns: Sequence[Turn]) -> tuple[str, list[Range]]:
        """Give the dialogue's text, and the characters of each turn in it."""
        empty_first_turn, frame = self._frame([role for role, _ in turns])
        try:
            string = self._apply(turns, empty_first_turn)
        except TemplateError as error:
            raise InputError(f"the chat template cannot render this dialogue: {error}. Use chat=False.") from None
        framed = [(text, after) for (_, text), after in zip(turns, frame[1:], strict=True)]
        if string == frame[0] + "".join(text + after for text, after in framed):
            starts = accumulate((len(text + after) for text, after in framed), initial=len(frame[0]))
            return string, [(start, start + len(text)) for start, (text, _) in zip(starts, framed, strict=False)]
        # The template rewrote a turn. Each is matched as typed if it can be, and otherwise as rewritten.
        inner = "".join(f"({re.escape(text)}|.*?){re.escape(after)}" for text, after in framed)
        match = re.fullmatch(re.escape(frame[0]) + inner, string, re.DOTALL)
        if match is None:
            raise InputError("the chat template changes shape for these turns. Load the model with chat=False.")
        return string, [match.span(index + 1) for index in range(len(turns))]

    def up_to_reply(self, turns: Sequence[Turn]) -> tuple[str, list[Range]]:
        """Render the dialogue as far as where the text of a finished reply would start.

        A template's own generation prompt may open the model's reasoning there instead.
        """
        string, ranges = self.render([*turns, ("assistant", _placeholder(len(turns)))])
        reply_start, _ = ranges.pop()
        return string[:reply_start], ranges

    def starts_every_turn_with(self, token: str) -> bool:
        try:
            _, frame = self._frame(["user", "assistant"])
        except InputError:
            return False
        return token in frame[0] and token in frame[1]

    def _frame(self, roles: Sequence[str]) -> tuple[bool, list[str]]:
        """Say whether the template needs an empty user turn first, and give its frame for these roles."""
        key = (self.source, *roles)
        if key not in self._frames:
            self._frames[key] = self._find_frame(roles)
        return self._frames[key]

    def _find_frame(self, roles: Sequence[str]) -> tuple[bool, list[str]]:
        placeholders = list(map(_placeholder, range(len(roles))))
        problem = "it does not show each turn once, in order"
        for empty_first_turn in (False, True):
            try:
                string = self._apply(list(zip(roles, placeholders, strict=True)), empty_first_turn)
            except TemplateError as error:
                problem = str(error)
                continue
            if _PLACEHOLDER.findall(string) == placeholders:
                return empty_first_turn, _PLACEHOLDER.split(string)
        remedy = "Leave out the system message, or use" if "system" in roles else "Use"
        raise InputError(f"the chat template cannot render this dialogue: {problem}. {remedy} chat=False.")

    def _apply(self, turns: Sequence[Turn], empty_first_turn: bool) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        if empty_first_turn:
            messages.insert(1 if messages[0]["role"] == "system" else 0, {"role": "user", "content": ""})
        dated = _CLOCK + self._hf.get_chat_template() if self.date else None
        return self._hf.apply_chat_template(messages, chat_template=dated, tokenize=False, **self._variables)
