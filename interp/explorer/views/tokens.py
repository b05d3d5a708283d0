"""The texts' tokens, one above the other, each with its surprisal."""

import pandas as pd
from dash import html

from interp.edits.alignment import Aligned
from interp.explorer import widgets
from interp.explorer.calls import Calls, Request, View
from interp.methods.patching.sweep_panels import KEPT_OF_START, LONGEST_START
from interp.plots import theme

# A token with this many bits of surprisal, or more, gets the darkest shade.
DARKEST_BITS = 20


def tokens(calls: Calls, request: Request) -> View:
    aligned = calls("tokens", into="aligned").table
    scored = calls("score", surprisal=True)
    start = count_folded(calls.items[0].typed)
    rows, folded, spans = [], [], []
    if start:
        folded.append(html.Td(f"{start} shared tokens", className="gap", title="".join(aligned["token_clean"][:start])))
        spans.append(html.Td())
    for side in dict.fromkeys(scored.tokens["side"]):
        bits = scored.tokens[scored.tokens["side"] == side].set_index("position")["surprisal"]
        positions = aligned[f"position_{side}"]
        # The answer's tokens have no position in the text, and are the last that are scored.
        answer = (aligned["spans"] == "answer") & aligned[f"token_{side}"].notna()
        of_text = 0 if calls.subject.kind == "encoder-decoder" else len(bits) - answer.sum()
        values = positions.map(bits.iloc[:of_text]).astype(float)
        values[answer] = bits.to_numpy()[len(bits) - answer.sum() :]
        cells = map(_token_cell, aligned[f"token_{side}"], positions, values, aligned["spans"])
        rows.append(html.Tr([html.Th(side), *folded, *list(cells)[start:]], className=side))
    names = aligned["spans"][start:]
    for _, stretch in names.groupby((names != names.shift()).cumsum()):
        spans.append(html.Td(stretch.iloc[0], colSpan=len(stretch), className="span"))
    table = html.Table(html.Tbody([*rows, html.Tr([html.Th(), *spans])]), className="tokens")
    key = "A column holds the tokens that a patch exchanges, with the position above and the surprisal in bits below."
    return View(scored.finding(), body=[html.Div(table, className="figure"), widgets.note(key)])


def count_folded(item: Aligned) -> int:
    """Count how many of the tokens before the edit are shown as one."""
    has_edit = item.texts["clean"].ids != item.texts["corrupt"].ids
    return item.prefix - KEPT_OF_START if has_edit and item.prefix > LONGEST_START else 0


def _token_cell(token: str, position: int, bits: float, spans: str) -> html.Td:
    if pd.isna(token):
        return html.Td(className="gap")
    lines = [
        html.Small("" if pd.isna(position) else str(int(position))),
        html.Bdi(theme.visible(token)),
        html.Small("" if pd.isna(bits) else f"{bits:.1f}", className="bits"),
    ]
    shade = theme.colour(4, 0 if pd.isna(bits) else round(0.8 * min(bits / DARKEST_BITS, 1), 3))
    kind = "edit" if "edit" in spans.split(", ") else ""
    return html.Td(lines, style={"background": shade}, className=kind, title=repr(token))
