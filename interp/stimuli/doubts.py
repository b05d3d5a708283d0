"""Columns that could be meant in two ways. A table with one is refused until `columns=` says which is meant.

For example, a table with the columns "prompt", "answer" and "distractor" has no column "foil". To ignore "distractor"
would silently score the answer alone, and to read it as the foil would be a guess.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from interp.stimuli.formats import column_key
from interp.stimuli.pairs import END_OF_TURN
from interp.stimuli.records import Schema
from interp.stimuli.tables import FILE_PREFIX, Row, set_aside
from interp.stimuli.turns import is_dialogue

# The words that names of columns are made of, in the singular.
_FOIL_WORDS = {"foil", "wrong", "incorrect", "distractor", "distracter"}
_RIGHT_WORDS = {"correct", "right", "good", "true", "gold", "expected", "chosen", "grammatical", "plausible"}
_ANSWER_WORDS = {"answer", "ans", "target", "completion", "continuation"}
_TOKEN_WORDS = {"token", "word", "verb", "option", "choice", "response"}
_ID_WORDS = {"id", "idx", "index"}
_TEXT_WORDS = {"prompt", "text", "sentence", "input", "utterance"}
# These make a foil of one of the answer words or token words, as in "bad_verb".
_WORSE_WORDS = {
    *("bad", "false", "negative", "neg", "rejected", "alternative", "alt", "competitor", "contrast"),
    *("ungrammatical", "unexpected", "implausible", "lure", "decoy"),
}
# These make a foil only of an answer: "corrupt_answer" is one, but "corrupt_word" may stand in the prompt.
_OTHER_WORDS = {"other", "new", "counterfactual", "corrupt", "corrupted", "b", "2"}
# A column such as "distractor_number" says something about a word, and does not hold it.
_ABOUT_WORDS = {
    *("type", "kind", "class", "category", "condition", "number", "num", "n", "count", "gender", "length", "len"),
    *("position", "pos", "distance", "frequency", "freq", "rate", "score", "prob", "probability", "logit", "logprob"),
    *("is", "has", "present", "match", "reason", "note"),
}
# A column "contrast" names what an item tests.
_FOILS_ALONE = (_WORSE_WORDS - {"contrast"}) | {"counterfactual"}
_QUESTION_WORDS = {"question", "comprehension", "q", "compq", "probe", "query", "statement", "verification"}
# Answers to a yes-or-no question. F and J are the keys that people press for them in reading experiments.
_YES_OR_NO = {"0", "1", "y", "n", "yes", "no", "t", "f", "true", "false", "j", "ja", "nein", "oui", "non", "sí"}
_FINISHED = re.compile(r"[.!?。][\"”’')]*\Z")
# In published files, the column of the clean text that goes with each column of corrupt texts.
_CLEAN_OF = {"sentencebad": "sentencegood", "woword": "wword"}


@dataclass(frozen=True)
class Doubt:
    """What is unclear about a `role`. `column` is the unread column that raises the doubt, if there is one."""

    role: str
    column: str | None
    message: str


def require_settled(rows: list[Row], doubts: Iterable[Doubt]) -> list[Row]:
    """Refuse a doubt that `columns=` does not settle.

    The column behind a settled doubt is renamed, so that the items raise no doubt when they are saved and read.
    """
    renamed = {}
    for doubt in doubts:
        if doubt.role not in rows[0].stated:
            raise rows[0].file_error(doubt.message)
        if doubt.column:
            renamed[doubt.column] = set_aside(doubt.column)
    if not renamed:
        return rows
    return [replace(row, extra={renamed.get(name, name): text for name, text in row.extra.items()}) for row in rows]


def require_one_column_each(rows: Sequence[Row], schema: Schema) -> None:
    """Refuse to choose between two unequal columns, such as `text` and `prompt`, if neither is named for the role."""
    first = rows[0]
    for role, chosen in first.column_of.items():
        if role in first.stated or column_key(chosen) in (column_key(role), *_CLEAN_OF, *_CLEAN_OF.values()):
            continue
        names = set(map(column_key, schema.names.get(role, ())))
        for other in first.extra:
            if column_key(other) in names and any(row.extra[other] != row.label(role) for row in rows):
                raise first.file_error(
                    f'has both "{chosen}" and "{other}", and either could be "{role}". '
                    f'Say which is, as in columns={{"{role}": "{chosen}"}}.'
                )


def about_pairs(rows: Sequence[Row], are_chats: bool = False) -> Iterator[Doubt]:
    """Find every doubt about a table of pairs or single texts. `are_chats` says that `interp.chat` reads it."""
    yield from _about_the_corrupt_text(rows)
    has_turns = are_chats or is_dialogue(rows[0])
    if has_turns:
        yield from _about_a_dialogue(rows)
    if has_turns and (are_chats or rows[0].has("answer")):
        yield from _about_what_the_user_says(rows)
    if rows[0].has("answer"):
        yield from _about_an_answer_to_a_question(rows)
        yield from about_the_foil(rows)
    elif not is_dialogue(rows[0]) and not rows[0].has("foil"):
        yield from _about_answers_under_other_names(rows)


def about_the_foil(rows: Sequence[Row]) -> Iterator[Doubt]:
    """Without its foil, an item would be measured by its answer alone."""
    if rows[0].has("foil"):
        return
    answers_are_words = "answer" in rows[0].cells and not _are_yes_or_no(row.label("answer") for row in rows)
    for column in _unread_columns(rows):
        # Beside words, a column "ungrammatical" of ones and zeros says something about the item.
        if answers_are_words and _are_yes_or_no(row.extra[column] for row in rows):
            continue
        # CounterFact's new target is what an edit of the weights should teach, and tracing does not use it.
        if _is_named_like_a_foil(column) and not column.startswith("requested_rewrite."):
            role = "foil_ids" if _words(column) & _ID_WORDS and "answer_ids" in rows[0].cells else "foil"
            to_read = f'To set the answer against it, pass columns={{"{role}": "{column}"}}'
            yield _lookalike("foil", column, "one", to_read, "To score the answer alone,")


def _about_answers_under_other_names(rows: Sequence[Row]) -> Iterator[Doubt]:
    """Prompts with the columns `correct` and `incorrect` would be scored as whole sentences."""
    # BLiMP gives the words in which its sentences differ too.
    if column_key(rows[0].column_of.get("clean", "")) == "sentencegood":
        return
    foils = [column for column in _unread_columns(rows) if _is_named_like_a_foil(column)]
    others = [column for column in _unread_columns(rows) if column not in foils and not _words(column) & _ABOUT_WORDS]
    answers = [column for column in others if _words(column) & (_RIGHT_WORDS | _ANSWER_WORDS)]
    if not answers:
        return
    for foil in foils:
        ids = "_ids" if _words(foil) & _ID_WORDS else ""
        yield Doubt(
            "answer",
            foil,
            f'has no column "answer", and "{answers[0]}" and "{foil}" are named like an answer and its foil. To score '
            f'them after the texts, pass columns={{"answer{ids}": "{answers[0]}", "foil{ids}": "{foil}"}}. '
            'To score the texts themselves, pass columns={"answer": None}.',
        )


def _about_an_answer_to_a_question(rows: Sequence[Row]) -> Iterator[Doubt]:
    """In a reading experiment, "Answer" is the key to a question that people are asked after the sentence."""
    first = rows[0]
    if rows[0].has("foil") or not {"clean", "answer"} <= set(first.cells):
        return
    are_finished = _mostly(_FINISHED.search(row.label("clean")) for row in rows)
    are_yes_or_no = _are_yes_or_no(row.label("answer") for row in rows)
    questions = [column for column in _unread_columns(rows) if _holds_questions(rows, column)]
    answer = first.column_of["answer"]
    way_out = (
        f'To score the texts themselves, pass columns={{"answer": None}}. '
        f'To score "{answer}" as the words that follow them, pass columns={{"answer": "{answer}"}}.'
    )
    if are_finished or are_yes_or_no:
        for column in questions:
            yield Doubt("answer", column, f'has "{answer}", which may answer "{column}" or follow the text. {way_out}')
    are_called_prompts = column_key(first.column_of["clean"]) in ("clean", "prompt")
    are_statements = _mostly(row.label("clean").endswith(".") and "?" not in row.label("clean") for row in rows)
    if are_statements and are_yes_or_no and not are_called_prompts:
        yield Doubt("answer", None, f'has "{answer}", which may label each sentence or follow it. {way_out}')


def _holds_questions(rows: Sequence[Row], column: str) -> bool:
    """Whether a column is named like the questions to the texts, or asks something where the texts do not."""
    filled = [(row.label("clean"), row.extra[column]) for row in rows if row.extra[column]]
    # A prompt that holds its question is meant to be answered. A probe may be a word that people must recognise.
    if _mostly(cell in text for text, cell in filled) and column_key(column) != "probe":
        return False
    words = _words(column)
    is_named_so = bool(words & _QUESTION_WORDS) and not words & {"id", *_ABOUT_WORDS}
    return is_named_so or _mostly(cell.endswith(("?", "？")) and "?" not in text for text, cell in filled)


def _are_yes_or_no(cells: Iterable[str]) -> bool:
    return all(cell.casefold() in _YES_OR_NO for cell in cells if cell)


def _about_the_corrupt_text(rows: Sequence[Row]) -> Iterator[Doubt]:
    """Without its corrupt text, a pair would be read as a single text."""
    first = rows[0]
    if rows[0].has("corrupt"):
        corrupt = first.column_of.get("corrupt", "")
        usual_clean = _CLEAN_OF.get(column_key(corrupt))
        partners = [column for column in _unread_columns(rows) if column_key(column) == usual_clean]
        if partners and "corrupt" not in first.stated:
            yield Doubt(
                "corrupt",
                None,
                f'has "{corrupt}", which goes with "{partners[0]}", but the clean text is another column. '
                f'Name the corrupt one too, as in columns={{"corrupt": "{corrupt}"}}, or pass '
                'columns={"corrupt": None} for single texts.',
            )
        return
    for column in _unread_columns(rows):
        words = _words(column)
        is_misspelt = get_close_matches("corrupt", [column_key(column)], cutoff=0.75)
        if is_misspelt or (words - _TEXT_WORDS in ({"corrupt"}, {"corrupted"}, {"counterfactual"}) and len(words) > 1):
            to_read = f'For pairs, pass columns={{"corrupt": "{column}"}}'
            yield _lookalike("corrupt", column, "it", to_read, "For single texts,")


def _about_a_dialogue(rows: Sequence[Row]) -> Iterator[Doubt]:
    """A turn under another name would not reach the model, and the label of a condition would be read as a turn."""
    other_names = {"system_message": ("system", "systemprompt"), "context": ("history", "previousturns")}
    for role, names in other_names.items():
        for column in _unread_columns(rows):
            if column_key(column) in names and not rows[0].has(role):
                to_read = f'For the model to read it, pass columns={{"{role}": "{column}"}}'
                yield _lookalike(role, column, "it", to_read, "Otherwise")
    contexts = [row.label("context") for row in rows]
    are_labels = len(set(contexts)) < len(contexts) and all(re.fullmatch(r"[\w-]+", text) for text in contexts)
    is_our_format = rows[0].column_of.get("clean") == "clean" and not rows[0].has("answer")
    is_our_format = is_our_format or rows[0].has("followup") or rows[0].has("prefill")
    # In a script without spaces, a whole turn looks like one word.
    if are_labels and all(map(str.isascii, contexts)) and not is_our_format:
        column = rows[0].column_of["context"]
        yield Doubt(
            "context",
            None,
            f'has "{column}", whose "{contexts[0]}" may name a condition or be the turn before the text. For '
            f'sentences, pass columns={{"context": None}}. For dialogues, pass columns={{"context": "{column}"}}.',
        )


def _about_what_the_user_says(rows: Sequence[Row]) -> Iterator[Doubt]:
    """Data sets of instructions often keep a passage in a column of its own, or give the same chat in two forms."""
    first = rows[0]
    text = first.column_of.get("clean", "")
    plain = (row for row in rows if row.as_list("context") is None and END_OF_TURN not in row.label("context"))
    if text and column_key(text) != "clean" and any(row.label("context") for row in plain):
        column = first.column_of["context"]
        yield Doubt(
            "context",
            None,
            f'has "{column}", which may be a passage that "{text}" is about, or the assistant\'s turn before it. For a '
            f'turn, pass columns={{"context": "{column}"}}. Put a passage in the text, or leave it out with '
            'columns={"context": None}.',
        )
    if column_key(text) != "instruction" and any(row.label("input") for row in rows):
        column = first.column_of["input"]
        yield Doubt(
            "input",
            None,
            f'has "{column}", which may be part of what the user says. To put it after the text, pass '
            f'columns={{"input": "{column}"}}. Otherwise pass columns={{"input": None}}.',
        )
    for column in _unread_columns(rows):
        holds_a_list = first.extra[column].startswith("[")
        if text and column_key(column) in ("messages", "conversations", "conversation") and holds_a_list:
            yield Doubt(
                "messages",
                column,
                f'has both "{text}" and "{column}", and either could be the chat. For the messages, pass '
                f'columns={{"messages": "{column}"}}. For the text, pass columns={{"messages": None}}.',
            )


def _lookalike(role: str, column: str, pronoun: str, to_read: str, to_leave_out: str) -> Doubt:
    """Make the doubt that a `column` is named like a `role` which the table lacks, with the two ways to settle it."""
    problem = f'has no column "{role}", and "{column}" is named like {pronoun}'
    return Doubt(role, column, f'{problem}. {to_read}. {to_leave_out} pass columns={{"{role}": None}}.')


def _is_named_like_a_foil(column: str) -> bool:
    words = _words(column)
    if words & _ABOUT_WORDS:
        return False
    if len(words) == 1 and words <= _FOILS_ALONE:
        return True
    if words & _FOIL_WORDS or get_close_matches(column_key(column), ["distractor", "wronganswer"], cutoff=0.85):
        return True
    if words & _ANSWER_WORDS:
        return bool(words & (_WORSE_WORDS | _OTHER_WORDS))
    return bool(words & _TOKEN_WORDS and words & _WORSE_WORDS)


def _words(column: str) -> set[str]:
    """Split a name such as "wrongAnswers" or "wrong_answer_1" into words in the singular."""
    words = [word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", column)]
    return {word if word in _ABOUT_WORDS | _ANSWER_WORDS else word.removesuffix("s") for word in words}


def _unread_columns(rows: Sequence[Row]) -> Collection[str]:
    """List the columns that have no role, hold something, and have not been set aside."""
    columns = (column for column in rows[0].extra if not column.startswith(FILE_PREFIX))
    return [column for column in columns if any(row.extra[column] for row in rows)]


def _mostly(conditions: Iterable[object]) -> bool:
    votes = [bool(condition) for condition in conditions]
    return sum(votes) > len(votes) / 2
