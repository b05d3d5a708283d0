"""The key to a report's terms."""

import re
from collections.abc import Iterable

# For each term: a pattern that shows that a report uses it, and what it means.
TERMS = {
    "clean, corrupt": ("clean|corrupt", "The two texts of a pair, which differ in one respect."),
    "answer, foil": ("answer|foil", "What should follow the clean text, and a wrong alternative to it."),
    "follow-up": ("follow-up", "The reply that came after a dialogue's utterance."),
    "nats": ("nats|log-probability", "The unit of a log-probability. One nat more is about 2.7 times as likely."),
    "n": ("n|groups?", "The number of groups behind a mean. Items that are not independent share a group."),
    "95% interval": ("interval", "The range of means that these items leave plausible. In tables it is in brackets."),
    "chance": ("chance", "Noise alone could give such a value, allowing for its being picked from several."),
    "span": ("span", "A named stretch of the text. The prefix and suffix are what both texts start and end with."),
    "edit": ("edit|anchor", "The tokens in which the two texts differ."),
    "anchor": ("anchor", "A place that is the same in every item, such as the last token of the utterance."),
    "delta, delta_sum": ("delta(_sum)?", "A span's log-probability, clean minus corrupt: per token, and summed."),
    "margin": ("margin", "The answer's log-probability minus the foil's; without a foil, clean minus corrupt."),
    "accuracy": ("accuracy", "The share of items in which the model prefers the right alternative."),
    "gap": ("gap", "What is measured in the clean run, minus the same in the corrupt run."),
    "effect": (
        "effect",
        "Patched minus corrupt, where the corrupt run is patched; clean minus patched, where the clean one is.",
    ),
    "recovery": ("recovery", "The effect as a share of the gap: 1 is all of it, and a negative one works against it."),
    "sufficiency": ("sufficiency", "Clean activations are put into the corrupt run: are they enough?"),
    "necessity": ("necessity", "The clean run loses them: are they needed?"),
    "site": ("site", "A place in the model, as kind.layer.unit: head.9.6 is head 6 of layer 9. Both count from 0."),
    "resid_pre, resid_post": (
        r"resid_\w+",
        "The residual stream, the model's running state, before and after a layer.",
    ),
    "attn_out, mlp_out": ("attn_out|mlp_out", "What a layer's attention, and its MLP, add to the residual stream."),
    "held out, fold": (
        "held-out|fold",
        "Items are dealt into folds, and a choice is tested on a fold that it was not made on.",
    ),
    "circuit, edge": (
        "circuit",
        "An edge carries one part's output to a later part's input; a circuit is a set of edges.",
    ),
    "KL": ("KL|kl", "How far one whole prediction is from another, in nats; 0 is the same."),
    "complete, minimal": (
        "complete|minimal",
        "A circuit is complete if it breaks as the model does when parts are taken out, and minimal if each part "
        "matters.",
    ),
    "p": (
        "p|p_corrected",
        "The probability of so large a value if there were no effect; corrected, for the number of tests.",
    ),
    "advantage": ("advantage", "How much likelier a response is after its own prompt than after the other, per token."),
    "cosine": ("cosines?", "How far two vectors point the same way: 1 for the same, 0 for unrelated."),
    "Spearman": ("[Ss]pearman", "How far two measures rank the items alike, from -1 to 1."),
    "AUC": (
        "AUC|auc",
        "The probability that a same-sense pair is ranked above a different-sense one; 0.5 is guessing.",
    ),
    "ICC(A,k)": ("ICC", "How far the mean of these raters would agree with that of others, up to 1."),
    "feature": (
        "features?|autoencoder",
        "One direction of a basis, such as a sparse autoencoder's. error_effect is that of what it leaves out.",
    ),
    "subspace": ("subspace", "A few directions of a site, fitted on other items than those it is tested on."),
    "selectivity": (
        "selectivity",
        "The result less that of the same fitting on a control task, which has nothing to find.",
    ),
    "surprisal": (
        "[Ss]urprisal",
        "How unexpected some words are where they stand, in bits. One more is half as likely.",
    ),
    "region, condition": ("region|condition", "A stretch of an item's text, and one of the versions of that text."),
    "noise_floor": ("noise_floor", "How far rounding alone moves what is measured."),
}


def terms_in(texts: Iterable[str]) -> dict[str, str]:
    text = " ".join(texts)
    return {term: meaning for term, (pattern, meaning) in TERMS.items() if re.search(rf"\b({pattern})\b", text)}
