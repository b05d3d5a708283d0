"""Whether a space belongs between a prompt and its answer, when the user has not said."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from interp.errors import InputError

# The ways to write a blank. An answer that fills one is not joined to the prompt's end.
BLANK_MARKS = r"_{3,}|\[MASK\]|<mask>"
_BLANK = re.compile(BLANK_MARKS, re.IGNORECASE)
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff]"
)
_CLINGS_TO_WHAT_FOLLOWS = re.compile(r"(?:[(\[“‘„¿¡]|(?<![^\s(])[$£]|[^\W\d]-)\Z")
_CLINGS_TO_WHAT_PRECEDES = re.compile(r"[.,;:!?)\]”]+|['’](?:s|t|d|m|re|ve|ll)|n['’]t")
_THREE_NUMBERS = re.compile(r"\d (\d+) (\d+)\Z")
# A straight quote that starts a word opens, and one that ends a word closes.
_OPENING_APOSTROPHE = re.compile(r"(?<![^\s(\[=:,])['‘]")
# Such as "l'" and "s'", but not "the dogs'" or "goin'".
_ELISION = re.compile(r"(?:[^\W\d_](?<!s)(?<!in)|\bs)['’]\Z", re.IGNORECASE)


def doubtful_space(prompts: Sequence[str], answers: Sequence[str]) -> tuple[str, str] | None:
    """Find a prompt and an answer that would usually be written with no space between them."""
    for prompt in dict.fromkeys(prompts):
        for answer in answers:
            if _may_run_on(prompt, answer) and not _BLANK.search(prompt):
                return prompt, answer
    return None


def require_clear_space(where: str, prompts: Sequence[str], answers: Sequence[str]) -> None:
    """Refuse to put a space where none may be meant, as between "17" and "42"."""
    if found := doubtful_space(prompts, answers):
        prompt, answer = found
        end = prompt if len(prompt) <= 24 else f"…{prompt[-24:]}"
        raise InputError(
            f'{where}: the prompt and what follows it could be "{end}{answer[:24]}" or "{end} {answer[:24]}". '
            'Pass join="" for the first or join=" " for the second, or give each row its own in a column "join".'
        )


def with_every_join(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """If one row has a join, give each its own. In a table, an empty cell would mean that there is no space."""
    if any("join" in record for record in records):
        return [{**record, "join": record.get("join", " ")} for record in records]
    return [dict(record) for record in records]


def _may_run_on(prompt: str, answer: str) -> bool:
    # Whoever types a space on either side means it.
    if not prompt[-1:].strip() or not answer[:1].strip():
        return False
    if answer[0].isdecimal():
        if prompt[-1].isdecimal():
            # "1 2 3" has shown that spaces part its numbers, but the last of "1741 1742 17" may be unfinished.
            series = _THREE_NUMBERS.search(prompt)
            return not series or len(series[2]) < len(series[1])
        # The sign of "5 €" has its number already.
        if unicodedata.category(prompt[-1]) == "Sc" and not prompt[:-1].rstrip()[-1:].isdecimal():
            return True
        # "It is 10:" may go on with "30", but "1, 2, 3," has shown that a space follows its commas.
        if re.fullmatch(r"\d[.,:/–-]", prompt[-2:]):
            return not re.search(rf"\d{re.escape(prompt[-1])} ", prompt)
    if _UNSPACED.match(prompt[-1]) and (_UNSPACED.match(answer) or " " not in prompt):
        return True
    if _is_beside_a_straight_quote(prompt, answer):
        return True
    return bool(_CLINGS_TO_WHAT_FOLLOWS.search(prompt[-2:]) or _CLINGS_TO_WHAT_PRECEDES.fullmatch(answer))


def _is_beside_a_straight_quote(prompt: str, answer: str) -> bool:
    """Whether the prompt ends in an opening quote or an elision, or the answer closes the prompt's quote."""
    if prompt.count('"') % 2 and (answer == '"' or re.search(r'(?<![\w.!?])"\Z', prompt[-2:])):
        return True
    if prompt[-1] not in "'’":
        return False
    opened = [found.start() for found in _OPENING_APOSTROPHE.finditer(prompt)]
    if opened[-1:] == [len(prompt) - 1]:
        return True
    # After an opening quote, the apostrophe may be the closing one.
    return not opened and bool(_ELISION.search(prompt[-3:]))
