"""The first item as the model saw it, with the tokens marked that were edited, read or scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any, NamedTuple, Self

from interp.results.text import and_list, cell_as_text

# In plain text, what opens and closes a stretch of marked tokens. Stimuli hardly ever hold these brackets.
BRACKETS = {"copied": "⌈⌉", "edited": "⟦⟧", "noised": "⟦⟧", "read": "⟦⟧", "key": "⌊⌋", "scored": "⟨⟩"}
# In a page. The styles are inline, because a notebook has no style sheet of ours.
STYLES = {
    **dict.fromkeys(("edited", "noised", "read"), "background:#fbe3cf;color:#1f2328"),
    "copied": "background:#d5ebf7;color:#1f2328",
    "key": "outline:1px dashed #d55e00;outline-offset:-1px",
    "scored": "border-bottom:3px solid #0072b2;font-weight:bold",
}
# The columns of an item that hold its texts.
TEXTS: tuple[str, ...] = (
    *("word", "first", "second", "text", "system_message", "context", "clean", "corrupt", "answer", "foil", "followup"),
    *("clean_ids", "corrupt_ids", "answer_ids", "foil_ids"),
)
LONGEST_TEXT = 600


class MarkedToken(NamedTuple):
    """One token, or the words that stand for the tokens that are left out of a long text."""

    text: str
    marks: tuple[str, ...] = ()

    @property
    def visible(self) -> str:
        """The text, with signs for its line breaks and tabs."""
        return _visible(self.text)


class Line(NamedTuple):
    """One text of an item, with a label such as "clean" or "foil"."""

    label: str
    tokens: Sequence[MarkedToken]


@dataclass(frozen=True)
class MarkedItem:
    """What `methods/marking.py` recorded of an item, ready to be shown."""

    id: str
    lines: Sequence[Line]
    is_tokenised: bool = True

    @classmethod
    def as_given(cls, item: Mapping[str, Any]) -> Self | None:
        """Show an item's texts without tokens, where the result has not recorded what the model saw."""
        texts = {name: cell_as_text(item[name]) for name in TEXTS if item.get(name)}
        lines = [
            Line(name, [MarkedToken(text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]} …")])
            for name, text in texts.items()
        ]
        return cls(item["id"], lines, is_tokenised=False) if lines else None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        lines = [
            Line(line["label"], [MarkedToken(text, tuple(marks)) for text, *marks in line["tokens"]])
            for line in record["lines"]
        ]
        return cls(record["id"], lines)

    @property
    def marks(self) -> list[str]:
        """The kinds of mark that occur."""
        used = {mark for line in self.lines for token in line.tokens for mark in token.marks}
        return [mark for mark in BRACKETS if mark in used]

    @property
    def key(self) -> str:
        """The heading in plain text, which says what the brackets mean."""
        return self.heading(f'"{_visible(self.id)}"', [_bracketed(mark, [mark]) for mark in self.marks])

    def text(self) -> str:
        """The heading, and under it a line for each text."""
        width = max(len(line.label) for line in self.lines) + 1
        rows = [f"  {_visible(line.label) + ':':<{width}} {_in_brackets(line.tokens)}" for line in self.lines]
        return "\n".join([self.key, *rows])

    def html(self) -> str:
        """The same as `text`, with colours for brackets and a hairline between tokens."""
        heading = self.heading(escape(f'"{self.id}"'), [_styled(MarkedToken(mark, (mark,))) for mark in self.marks])
        rows = "".join(
            f'<span style="opacity:.7">{escape(line.label)}</span>'
            f'<bdi style="white-space:pre-wrap;overflow-wrap:anywhere">{"".join(map(_styled, line.tokens))}</bdi>'
            for line in self.lines
        )
        grid = "display:grid;grid-template-columns:max-content 1fr;gap:3px 10px;margin-top:3px;font-family:monospace"
        return (
            f'<div class="marked" style="font-size:13px;margin:8px 0">{heading}<div style="{grid}">{rows}</div></div>'
        )

    def heading(self, name: str, marks: Sequence[str] = ()) -> str:
        """Introduce the item. Its `name` and the `marks` come ready to be shown."""
        if not self.is_tokenised:
            return f"The first item ({name}) as it was given; its tokens were not recorded:"
        legend = f", with the {and_list(marks)} tokens marked" if marks else ""
        return f"The first item ({name}) as the model saw it{legend}:"


def _visible(text: str) -> str:
    return text.replace("\n", "↵").replace("\t", "⇥")


def _bracketed(text: str, marks: Sequence[str]) -> str:
    for mark in marks:
        text = BRACKETS[mark][0] + text + BRACKETS[mark][1]
    return text


def _in_brackets(tokens: Sequence[MarkedToken]) -> str:
    stretches = groupby(tokens, key=lambda token: token.marks)
    return "".join(_bracketed(_visible(_joined(list(run))), marks) for marks, run in stretches)


def _joined(tokens: Sequence[MarkedToken]) -> str:
    """A token that only ends the character before it is labelled "⋯". Plain text shows it only where a mark starts."""
    return tokens[0].text + "".join(token.text for token in tokens[1:] if token.text != "⋯")


def _styled(token: MarkedToken) -> str:
    style = ";".join(["box-shadow:inset -1px 0 #8884", *(STYLES[mark] for mark in token.marks)])
    title = f' title="{" and ".join(token.marks)}"' if token.marks else ""
    return f'<span style="{style}"{title}>{escape(token.visible)}</span>'
