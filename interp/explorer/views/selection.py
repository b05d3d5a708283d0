"""The side of the page, which shows the site that was clicked: a node of the graph, a cell or a bar."""

import math
from typing import Any

import pandas as pd
from dash import html

import interp
from interp.backend.sites import in_encoder, kind_of, name_and_numbers
from interp.explorer import widgets
from interp.explorer.calls import Calls, Request, View
from interp.explorer.terms import explained
from interp.explorer.views.graph import explanation, names_in_page
from interp.explorer.views.heatmap import clean_position
from interp.explorer.views.site_set import NEXT_TOKENS
from interp.explorer.views.tokens import count_folded
from interp.model import runner_of
from interp.plots import theme
from interp.plots.graph import PORTS
from interp.results.edit_words import effect_unit
from interp.results.text import counted, number, percent, quoted

# What the page calls each kind of site. The braces take its layer and its unit.
NOUNS = {
    "embed": "Embedding",
    "head": "Head {}.{}",
    "cross_head": "Cross-attention head {}.{}",
    "cross_out": "Cross-attention of layer {}",
    "neuron": "Neuron {}.{}",
    "expert": "Expert {}.{}",
    "mlp_out": "MLP {}",
    "attn_out": "Attention of layer {}",
    "error": "Error {}",
    "logits": "The output",
}
# A head's attention is written beside the tokens that get at least this share. In a long text, only these are shown.
LEAST_ATTENTION, LONG_TEXT = 0.05, 24
MOST_LABELS = 16
EXAMPLES, CONTEXT = 8, 6
NO_TEXTS = (
    "Only the explorer's own items were searched, which tells little. For real examples, start it with some texts: "
    "--texts FILE, or texts= in Python."
)


def node(calls: Calls, request: Request) -> View:
    """Show what a site does: its effect, what it reads and writes, and the next tokens when it is patched."""
    name, graph = request["site"], explanation(calls, request, "graph") if request["of"] == "explain" else None
    if graph is not None and name.startswith(("logits", "error")):
        return _node_that_is_no_site(calls, request, name)
    site, form = calls.subject.site(name), request["form"]
    patch = calls("patch", site, next_tokens=NEXT_TOKENS, **calls.edit_options(form))
    side = calls.patched_side(form)
    body = [_effect(patch, side)]
    if site.name.endswith("head") and site.basis is None:
        at = clean_position(calls, {"site": site.name, "at": site.at, "patched": form.get("direction", "necessity")})
        pattern = calls("attention", site.layer, site.unit, at=at, site=_pattern_of(site.name), into="attention")
        body += _attention_from(pattern.table, at)
    if graph is not None:
        body += [*_promoted_by(graph, name), *_edges_of(graph, name)]
    # A token of a follow-up comes after the one whose prediction is listed, so it could not change that.
    sees_later_tokens = calls.items[0].at_site(site.name).sees_later_tokens
    if not isinstance(site.at, int) or site.at <= calls.items[0].last(side) or sees_later_tokens:
        token = "The blank" if calls.subject.kind == "masked" else "The next token"
        body += [html.H3(explained(f"{token}, with it patched")), widgets.next_tokens(patch, [side, "patched"])]
    return View("", body=body, heading=f"{_noun(name)} {_place(calls, site, side)}")


def _pattern_of(head: str) -> str | None:
    """Name the site that has a kind of head's attention, unless that is the usual one."""
    return None if head == "head" else head.replace("head", "pattern")


def _node_that_is_no_site(calls: Calls, request: Request, name: str) -> View:
    graph = explanation(calls, request)
    if name == "logits":
        finding = "These are the logits. An edge into them is a part's direct effect, which passes no later part."
    else:
        effect = number(graph.table.set_index("name")["effect"][name])
        finding = f"This is what the autoencoder leaves out. Its effect is {effect} nats. It cannot be put in a set."
    return View(finding, body=[html.Div(_edges_of(graph, name), className="no-site")], heading=_noun(name))


def _noun(name: str) -> str:
    kind, numbers = name_and_numbers(name.partition("@")[0])
    noun = NOUNS.get(kind_of(kind), f"{kind_of(kind)}.{{}}")
    noun = "Feature {}.{}" if len(numbers) == 2 and noun.count("{}") < 2 else noun
    return noun.format(*numbers) + (" of the encoder" if in_encoder(kind) else "")


def _place(calls: Calls, site: "interp.Site", side: str) -> str:
    if not isinstance(site.at, int):
        return "at all tokens"
    tokens = calls.items[0].at_site(site.name).labels(runner_of(calls.model).tokenizer, side)
    return f"at {quoted(tokens[site.at])} ({site.at})" if site.at < len(tokens) else f"at position {site.at}"


def _effect(patch: Any, side: str) -> html.Div:
    row, metric = patch.table.iloc[0], patch.arguments["metric"]
    gap = row["metric_clean"] - row["metric_corrupt"]
    size = effect_unit(patch.arguments)
    if metric in (None, "logp") and abs(gap) >= widgets.SMALL_GAP:
        size += f", {percent(abs(row['effect'] / gap))} of the gap"
    if patch.arguments["replace_with"] == "zero":
        change = "Set to zero, it"
    else:
        change = f"Given its value from the {'corrupt' if side == 'clean' else 'clean'} run, it"
    move = f"takes the metric from {number(row[f'metric_{side}'])} to {number(row['metric_patched'])}."
    figure = html.B(number(row["effect"]), className="against" if row["effect"] < 0 else "")
    lines = [html.P([*explained("Effect "), figure, *explained(f" {size}")]), widgets.note(f"{change} {move}")]
    return html.Div(lines, className="effect")


def _attention_from(weights: pd.DataFrame, query: int) -> list[Any]:
    rows = weights[weights["query"] == query]
    tokens: list[Any] = []
    for token, weight in zip(rows["key_token"], rows["weight"], strict=True):
        if weight >= LEAST_ATTENTION:
            tokens.append(_shaded([theme.visible(token), html.Small(f"{weight:.0%}")], weight))
        elif len(rows) <= LONG_TEXT:
            tokens.append(_shaded(theme.visible(token), weight))
        elif tokens[-1:] != ["…"]:
            tokens.append("…")
    return [html.H3(explained("Its attention from this token")), html.P(tokens, className="chips looks")]


def _shaded(children: Any, share: float) -> html.Bdi:
    return html.Bdi(children, style={"background": theme.colour(0, round(0.6 * share, 3))})


def _promoted_by(graph: Any, name: str) -> list[Any]:
    names = names_in_page(graph)
    return _promoted(next(iter(graph.nodes["promotes"][graph.nodes["name"].map(names) == name]), []))


def _promoted(tokens: Any) -> list[Any]:
    chips = [html.Bdi(theme.visible(token)) for token in tokens]
    return [html.H3(explained("It promotes")), html.P(chips, className="chips promotes")] if chips else []


def _edges_of(graph: Any, name: str) -> list[Any]:
    """List the edges into a node and out of it. A click on one picks the node at its other end."""
    names, tokens = names_in_page(graph), graph.tokens.set_index("position")["token"]
    edges = graph.edges.assign(sender=graph.edges["sender"].map(names), target=graph.edges["target"].map(names))
    largest = edges["effect"].abs().max() or 1

    def button(other: str, receiver: str, effect: float) -> html.Button:
        position, port = other.partition("@")[2], PORTS.get(receiver.partition(".")[0])
        place = f"at {quoted(tokens[int(position)])}" if position else ""
        detail = f"{place}, as {port}" if port else place
        shade = theme.colour(int(effect < 0), 0.2)
        look = {"background": f"linear-gradient(to right, {shade} {abs(effect) / largest:.0%}, transparent 0)"}
        data: dict[str, Any] = {"data-node": other}
        label = html.Span([_noun(other), " ", html.Small(explained(detail))])
        return html.Button([label, html.Span(number(effect))], style=look, title=f"Go to {other}", **data)

    lists = []
    for title, this_end, other_end in (("It reads", "target", "sender"), ("It is read by", "sender", "target")):
        rows = edges[edges[this_end] == name]
        if len(rows):
            buttons = list(map(button, rows[other_end], rows["receiver"], rows["effect"]))
            heading = html.H3([title, html.Small(explained(f"{counted(len(rows), 'edge')}, by effect"))])
            lists += [heading, html.Div(buttons, className=f"edges by-{other_end}")]
    return lists or [widgets.note("None of its edges is among the strongest, which the graph shows.")]


def attention(calls: Calls, request: Request) -> View:
    at = clean_position(calls, request)
    result = calls("attention", request["layer"], request["unit"], at=at, site=_pattern_of(request["site"]))
    figure = widgets.without_title(result.draw_from(min(count_folded(calls.items[0]), at)))
    figure.layout.annotations = []
    figure.update_layout(coloraxis_showscale=False, height=340, width=None, margin={"t": 4, "r": 4})
    ticks = {"dtick": math.ceil(len(figure.data[0].x) / MOST_LABELS), "tickfont_size": 10}
    return View(result.finding(), figure.update_xaxes(**ticks).update_yaxes(**ticks))


def examples(calls: Calls, request: Request) -> View:
    subject = calls.subject
    site = subject.site(request["site"])
    result = calls("top_examples", site, texts=subject.texts or subject.pairs, k=EXAMPLES, context=CONTEXT)
    body = [] if subject.texts else [widgets.note(NO_TEXTS)]
    if result.table.empty:
        return View(result.finding(), body=body)
    largest, lines = result.table["activation"].abs().max(), []
    for activation, example in zip(result.table["activation"], result.in_context(result.table), strict=True):
        shades = [theme.colour(0, round(0.6 * min(max(value / largest, 0), 1), 3)) for value in example.values]
        tokens = [html.Span(text, style={"background": c}) for text, c in zip(example.tokens, shades, strict=True)]
        lines.append(html.P([html.B(number(activation), title="The highest activation"), html.Bdi(tokens)]))
    return View(result.finding(), body=[*body, html.Div(lines, className="examples")])
