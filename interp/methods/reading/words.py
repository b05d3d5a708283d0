"""Words for the heads and the tokens that are read. Nothing here imports torch."""

from interp.results import edit_words
from interp.results.edit_words import Arguments, Records
from interp.results.meta import Provenance


def kind_of_head(arguments: Arguments) -> str:
    """Name the heads whose attention a call has read: "head", "encoder.head" or "cross_head"."""
    return arguments.get("site", "pattern").replace("pattern", "head")


def tokens_in_words(provenance: Provenance, records: Records, with_answer: bool = False) -> str:
    """Such as "all tokens of the clean text (without the answer)"."""
    arguments = provenance.arguments
    side = f" of the {arguments['side']} text" if edit_words.has_sides(records) else ""
    if arguments["at"] not in ("all", "each"):
        return edit_words.at_in_words(arguments["at"], (), provenance) + side
    notes = []
    if any("context" in record for record in records):
        notes.append("with every turn and what stands between the turns")
    has_answers = any(record.get("answer") or record.get("answer_ids") for record in records)
    if has_answers and not provenance.has_encoder and not provenance.has_blank:
        notes.append("with the first answer" if with_answer else "without the answer")
    return f"all tokens{side}" + (f" ({', and '.join(notes)})" if notes else "")
