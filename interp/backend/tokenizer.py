"""Text to tokens, with the characters that each token covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from interp.errors import InputError

Range = tuple[int, int]


@dataclass(frozen=True)
class Encoded:
    string: str
    ids: tuple[int, ...]
    offsets: tuple[Range, ...]

    def covering(self, *ranges: Range) -> tuple[int, ...]:
        """The positions of the tokens that overlap any of these character ranges."""
        return tuple(
            position
            for position, (start, end) in enumerate(self.offsets)
            if any(start < last and end > first and last > first for first, last in ranges)
        )


class Tokenizer:
    def __init__(self, bridge: Any, chat: bool | None, bos: bool | None) -> None:
        self._hf = hf = bridge.tokenizer
        if hf is None or not hf.is_fast:
            raise InputError("The model needs a fast tokenizer, which tells what characters each token covers.")
        # TransformerLens lends the end token to a tokenizer that defines no BOS.
        self._defines_bos = hf.bos_token is not None and (
            hf.bos_token != hf.eos_token or hf.init_kwargs.get("bos_token") is not None
        )
        if bos and not self._defines_bos:
            raise InputError("bos=True, but this tokenizer defines no BOS token. Leave bos out.")
        if chat and not hf.chat_template:
            raise InputError("chat=True, but this tokenizer has no chat template. Leave chat out.")
        self.bos = self._defines_bos if bos is None else bos
        self.chat = bool(hf.chat_template) if chat is None else chat
        self._ends = getattr(bridge.original_model.generation_config, "eos_token_id", None)
        self._frames: dict[tuple[int, bool, bool], tuple[bool, list[str]]] = {}

    def encode(self, string: str, *, templated: bool = False) -> Encoded:
        try:
            found = self._hf(string, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        except TypeError as error:
            raise InputError(f"{string!r} is not valid Unicode text.") from error
        ids, offsets = tuple(found["input_ids"]), tuple(found["offset_mapping"])
        if self.bos and not templated and ids[:1] != (self._hf.bos_token_id,):
            ids, offsets = (self._hf.bos_token_id, *ids), ((0, 0), *offsets)
        return Encoded(string, ids, offsets)

    def decode(self, ids: Sequence[int]) -> str:
        return self._hf.decode(list(ids), clean_up_tokenization_spaces=False)

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add. Decoded alone, SentencePiece would drop their leading space."""
        head, whole = self.decode(before[-4:]), self.decode([*before[-4:], *ids])
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids)

    def label(self, token: int) -> str:
        return self.decode_after(self._anchor, [token])

    def labels(self, text: Encoded) -> list[str]:
        """Of tokens that each hold part of a character, the first shows the character and the others "⋯"."""
        labels, shown = [], 0
        for token, (start, end) in zip(text.ids, text.offsets, strict=True):
            label = self.label(token)
            labels.append((text.string[max(start, shown) : end] or "⋯") if "\ufffd" in label else label)
            shown = max(shown, end)
        return labels

    def inside_word(self, string: str) -> tuple[int, ...] | None:
        """`string` as tokens that start no new word, or None if it has no such spelling."""
        ids = self.encode("\n" + string, templated=True).ids[len(self._anchor) :]
        return ids if ids and self.decode_after(self._anchor, ids) == string else None

    @cached_property
    def _anchor(self) -> tuple[int, ...]:
        return self.encode("\n", templated=True).ids

    @cached_property
    def end_markers(self) -> frozenset[int]:
        """Tokens that end a reply: the special ones, and those that the model's generation settings name."""
        ends = self._ends if isinstance(self._ends, list) else [self._ends]
        special = [token for token, added in self._hf.added_tokens_decoder.items() if added.special]
        return frozenset({*ends, *special, *self._hf.all_special_ids} - {None})

    def render_chat(self, turns: Sequence[str], *, user_last: bool, prompt: bool) -> tuple[str, list[Range]]:
        """The template's text for alternating turns, and where each turn stands in it.

        The turns are found from the frame that the template puts around placeholders, never by
        searching for their text, which may repeat or read like a header.
        """
        key = (len(turns), user_last, prompt)
        if key not in self._frames:
            self._frames[key] = self._frame(*key)
        opener, frame = self._frames[key]
        string = self._apply_template(turns, user_last, prompt, opener)
        framed = list(zip(turns, frame[1:], strict=True))
        if string == frame[0] + "".join(turn + after for turn, after in framed):
            starts = accumulate((len(turn + after) for turn, after in framed), initial=len(frame[0]))
            return string, [(start, start + len(turn)) for start, turn in zip(starts, turns, strict=False)]
        # The template rewrote a turn. Each is matched as typed if it can be, and otherwise as rewritten.
        inner = "".join(f"({re.escape(turn)}|.*?){re.escape(after)}" for turn, after in framed)
        match = re.fullmatch(re.escape(frame[0]) + inner, string, re.DOTALL)
        if match is None:
            raise InputError("the chat template changes shape for these turns. Load the model with chat=False.")
        return string, [match.span(index + 1) for index in range(len(turns))]

    def _frame(self, count: int, user_last: bool, prompt: bool) -> tuple[bool, list[str]]:
        marks = [f"\ue000{index}\ue001" for index in range(count)]
        problem = "it does not show each turn once, in order"
        for opener in (False, True):
            try:
                string = self._apply_template(marks, user_last, prompt, opener)
            except TemplateError as error:
                problem = str(error)
                continue
            if re.findall("\ue000\\d+\ue001", string) == marks:
                return opener, re.split("\ue000\\d+\ue001", string)
        raise InputError(f"the chat template cannot render this dialogue: {problem}. Use chat=False.")

    def _apply_template(self, turns: Sequence[str], user_last: bool, prompt: bool, opener: bool) -> str:
        messages = [
            {"role": "user" if (len(turns) - index) % 2 == user_last else "assistant", "content": turn}
            for index, turn in enumerate(turns)
        ]
        return self._hf.apply_chat_template(
            [{"role": "user", "content": ""}] * opener + messages,
            tokenize=False,
            add_generation_prompt=prompt,
            enable_thinking=False,
            **({} if self._defines_bos else {"bos_token": ""}),
        )
