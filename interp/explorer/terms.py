"""The words that a newcomer may not know. In the page they are underlined, and pointing at one explains it."""

import re
from typing import Any

from dash import html

# By the pattern that finds a term, what it means.
MEANINGS = {
    r"[Cc]lean (?:text|run)": "The text that you ask about. The clean run is the model reading it.",
    r"[Cc]orrupt (?:text|run)": (
        "A second text that differs from the clean one in one thing, such as Italy for France. A patch takes its "
        "values from there. Without one, a patch puts in zeros."
    ),
    r"[Aa]nswer": "What should come next after the clean text. Without one, it is the model's likeliest next token.",
    r"[Ff]oil": "A wrong answer, such as the one that fits the corrupt text. The answer is measured against it.",
    r"[Ff]ollow-up": "The reply that comes after the two versions of a dialogue's turn. It is what is scored.",
    r"[Tt]okens?": "A word or a piece of one. The model reads a text as tokens, whose positions count from 0.",
    r"[Hh]eads?": "An attention head copies information from earlier tokens. Head 9.8 is number 8 of layer 9.",
    r"MLPs?": "The part of a layer that works on each token by itself. It is made of neurons.",
    r"[Nn]eurons?": "One of the units of an MLP. At each token it has one number, its activation.",
    r"[Ff]eatures?": "One direction of the basis that the explorer was given, such as a sparse autoencoder's.",
    r"[Ee]mbeddings?": "The vector that stands for a token before the first layer.",
    r"[Ee]dges?": (
        "A connection from one part's output to a later part's input. Its effect is that of changing only what this "
        "one receiver reads."
    ),
    r"quer(?:y|ies)|keys?": "A head looks from one token's query to the tokens whose keys match it.",
    r"(?<=as )value": "What a head copies from the tokens that it looks at.",
    r"[Aa]ttention": "How much a head takes from each token up to its own. The shares add up to 1.",
    r"[Pp]atch(?:ed|ing)?|ablated": (
        "A patch replaces one part's output with its value in the other text, or with zero, and lets the model go on. "
        "Taking a part's own value away like this is called ablating it."
    ),
    r"[Ee]ffects?": "How far a patch moves the metric. It is positive if the part helps the answer in the clean text.",
    r"[Mm]etric": "What is measured. By default it is the answer's log-probability, minus the foil's if there is one.",
    r"nats|log-probability": "A log-probability is measured in nats. One nat more is about 2.7 times as likely.",
    r"gap": "The metric in the clean run minus that in the corrupt run: the whole difference that is to be explained.",
    r"recovery": "The effect as a share of the gap: 1 is all of it, and a negative one works against it.",
    r"logits": "The model's output: a score for each token that could come next.",
    r"promotes": "The tokens whose scores this part's output raises most directly, without the layers after it.",
    r"[Ss]ites?": "A place in the model. head.9.8@5 is head 8 of layer 9, at the token in position 5.",
    r"resid_\w+|residual stream": "The residual stream is the model's running state at a token. Each layer adds to it.",
    r"attn_out|mlp_out": "What a layer's attention (attn_out) or its MLP (mlp_out) adds to the residual stream.",
    r"Method": "Exact runs every patch. The others estimate all of them from one gradient, which is much faster.",
    r"Direction": (
        "Necessity puts corrupt values into the clean run: is the part needed? Sufficiency puts clean values into the "
        "corrupt run: is it enough?"
    ),
    r"Positions": "The tokens at which the set is patched. By default, each site keeps the token that you clicked.",
    r"interval": "The range of means that these items leave plausible.",
    r"group": "Items that are not independent of each other share a group.",
    r"[Ss]urprisal": "How unexpected a token is where it stands, in bits. One more bit is half as likely.",
    r"Logit lens": "Each layer's state is read as if it were the last layer's.",
}
# A word inside a site's name, such as head.9.8, or in quotation marks is not a term.
_TERM = re.compile(rf"""(?<![\w."'])(?:{"|".join(f"({pattern})" for pattern in MEANINGS)})(?![\w"]|\.\d)""")


def explained(text: str) -> list[Any]:
    """Cut a text into components, in which the first use of each term carries its meaning."""
    parts: list[Any] = []
    end, meanings, found = 0, list(MEANINGS.values()), set()
    for match in _TERM.finditer(text):
        meaning = meanings[(match.lastindex or 1) - 1]
        if meaning not in found:
            found.add(meaning)
            attributes: dict[str, Any] = {"data-meaning": meaning}
            parts += [text[end : match.start()], html.Span(match[0], className="term", **attributes)]
            end = match.end()
    return [*parts, text[end:]]
