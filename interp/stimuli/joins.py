"""The join between a prompt and its answer: a space or nothing. Where the user has not said, a doubt is refused.

"The capital is" and "Paris" clearly take a space. "17" and "42" could be "1742" or "17 42".
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from interp.errors import InputError
from interp.stimuli.items import Record

# The ways to write a blank. An answer that fills one is not joined to the prompt's end.
BLANK_MARKS = r"_{3,}|\[MASK\]|<mask>"
_BLANK = re.compile(BLANK_MARKS, re.IGNORECASE)
# Scripts that put no spaces between words: Thai, Lao and Tibetan; Myanmar; Khmer; Tai scripts and Balinese; Chinese
# and Japanese with their punctuation, up to Yi; Javanese; more Chinese; full-width forms; and rare Chinese.
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u1b7f\u2e80-\u312f\u3190-\ua4cf\ua980-\ua9ff\uf900-\ufaff"
    "\uff00-\uff9f\U00020000-\U0003ffff]"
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
            if _may_be_unspaced(prompt, answer) and not _BLANK.search(prompt):
                return prompt, answer
    return None


def require_clear_space(where: str, prompts: Sequence[str], answers: Sequence[str]) -> None:
    """Refuse to put a space where none may be meant, as between "17" and "42"."""
    if doubtful := doubtful_space(prompts, answers):
        prompt, answer = doubtful
        end = prompt if len(prompt) <= 24 else f"…{prompt[-24:]}"
        raise InputError(
            f'{where}: the prompt and what follows it could be "{end}{answer[:24]}" or "{end} {answer[:24]}". '
            'Pass join="" for the first or join=" " for the second, or give each row its own in a column "join".'
        )


def with_every_join(records: Sequence[Record]) -> list[dict[str, Any]]:
    """If one row has a join, give each its own. In a table, an empty cell would mean that there is no space."""
    if any("join" in record for record in records):
        return [{**record, "join": record.get("join", " ")} for record in records]
    return [dict(record) for record in records]


def _may_be_unspaced(prompt: str, answer: str) -> bool:
    # Whoever types a space on either side means it.
    if not prompt[-1:].strip() or not answer[:1].strip():
        return False
    if answer[0].isdecimal():
        if prompt[-1].isdecimal():
            # "1 2 3" shows that spaces divide its numbers, but the last of "1741 1742 17" may be unfinished.
            series = _THREE_NUMBERS.search(prompt)
            return not series or len(series[2]) < len(series[1])
        # A number follows a currency sign directly, as in "$5", unless one came before the sign, as in "5 €".
        if unicodedata.category(prompt[-1]) == "Sc" and not prompt[:-1].rstrip()[-1:].isdecimal():
            return True
        # "It is 10:" may go on with "30", but "1, 2, 3," has shown that a space follows its commas.
        if re.fullmatch(r"\d[.,:/–-]", prompt[-2:]):
            return not re.search(rf"\d{re.escape(prompt[-1])} ", prompt)
    if UNSPACED.match(prompt[-1]) and (UNSPACED.match(answer) or " " not in prompt):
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
    opened = [match.start() for match in _OPENING_APOSTROPHE.finditer(prompt)]
    if opened[-1:] == [len(prompt) - 1]:
        return True
    # After an opening quote, the apostrophe may be the closing one.
    return not opened and bool(_ELISION.search(prompt[-3:]))
