"""A sweep of one kind of site, the components that carry most, and what lies inside a cell that was clicked."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.backend.sites import ENCODER, in_encoder, kind_of
from interp.errors import InputError
from interp.explorer import widgets
from interp.explorer.calls import Calls, Request, View, feature_name
from interp.methods.patching.grouping import site_name
from interp.model import runner_of
from interp.plots import theme
from interp.results.base import FEATURES
from interp.results.edit_words import effect_unit
from interp.results.report import Table
from interp.results.text import and_list, quoted

ZEROED_STREAM = (
    "With no corrupt text, each cell zeroes the whole residual stream, which breaks any prediction. Fill in a corrupt "
    "text, or choose another site."
)
MOST_BARS = 12
# So many of the largest estimates are measured, of which the largest get a bar.
COMPONENTS_MEASURED = 40
# How many tokens the lens shows before and after the one that was clicked.
LENS_BEFORE, LENS_AFTER = 11, 2
HEIGHT, BARS_HEIGHT = 360, 190


def sweep(calls: Calls, request: Request) -> View:
    form = request["form"]
    at = "all" if form["site"].endswith("head") else "each"
    result = calls("sweep", form["site"], at=at, method=form["method"], **calls.edit_options(form))
    figure = widgets.without_title(result.draw_panels(fold_start=True))
    figure.update_layout(meta={"site": form["site"]}, height=max(HEIGHT, 110 + 12 * calls.model.n_layers))
    item = calls.items[0]
    notes = _notes_on_missing_columns(calls) if at == "each" and item.at_site(form["site"]) is item.typed else []
    row = result.table.iloc[0]
    cautions = widgets.cautions_on_gap(row["metric_clean"], row["metric_corrupt"]) if form["metric"] == "logp" else []
    if calls.pairs[0].single and kind_of(form["site"]).startswith("resid"):
        cautions = [ZEROED_STREAM]
    return View(result.finding(), figure, notes, cautions=cautions)


def _notes_on_missing_columns(calls: Calls) -> list[Any]:
    aligned = calls("tokens", into="aligned").table
    notes = []
    for side, other in (("clean", "corrupt"), ("corrupt", "clean")):
        alone = aligned[f"token_{side}"][aligned[f"position_{side}"].notna() & aligned[f"position_{other}"].isna()]
        if len(alone):
            text = (
                f"There is no column for {and_list(list(map(quoted, alone)))}: only the {side} text has a token there, "
                "so there is nothing to exchange it with. Its effect shows in the tokens after it."
            )
            notes.append(widgets.note(text))
    return notes


def components(calls: Calls, request: Request) -> View:
    """Show the largest heads and MLPs of all layers. After a click, they are those from the cell's token on.

    The head that moves a token's information sits at a later token and often many layers up, so the cell's own layer
    and token would be the wrong place to look for it.
    """
    options: dict[str, Any] = {"at": "each", "verify": COMPONENTS_MEASURED, **calls.edit_options(request["form"])}
    sites = ["head", "cross_head", "mlp_out"] if calls.subject.kind == "encoder-decoder" else ["head", "mlp_out"]
    if in_encoder(request.get("site", "")):
        sites = [f"{ENCODER}head", f"{ENCODER}mlp_out"]
    try:
        result = calls("sweep", sites, method="relevance", **options)
    except InputError:  # Relevance needs a norm and an activation function that it knows.
        result = calls("sweep", sites, method="attribution", **options)
    rows, first = result.verification(), request["at"] if isinstance(request["at"], int) else 0
    rows = rows[rows["position"] >= first].sort_values("exact_effect", key=abs, ascending=False)[:MOST_BARS]
    tokens = result.table.groupby("position")["token"].first()
    where = f"at {quoted(tokens[first])} and after it" if first else "at any token"
    if not rows["exact_effect"].any():
        return View(f"None of the {COMPONENTS_MEASURED} heads and MLPs with the largest estimates acts {where}.")
    names = [f"{site_name(row)}@{row['position']}" for _, row in rows.iterrows()]
    places = theme.token_labels(map(quoted, tokens[rows["position"]]), rows["position"])
    labels = [f"{name.partition('@')[0]} at {place}" for name, place in zip(names, places, strict=True)]
    finding = (
        f"These heads and MLPs have the largest effects {where}. An estimate chose them from all layers, and each was "
        "then measured exactly."
    )
    figure = _bars(names, labels, rows["exact_effect"], f"effect ({effect_unit(result.arguments)})", lying=True)
    # After a click the cell is what is selected.
    top_head = next((name for name in names if "head." in name), names[0])
    return View(finding, figure, pick=top_head if request["at"] is None else None)


def heads(calls: Calls, request: Request) -> View:
    site = request["site"].replace("attn_out", "head").replace("cross_out", "cross_head")
    result = calls("sweep", site, layers=request["layer"], at=request["at"], **calls.edit_options(request["form"]))
    return _unit_bars(result, result.table, "effect", request)


def neurons(calls: Calls, request: Request) -> View:
    """Show a layer's neurons, or in a mixture its experts."""
    layer, options = request["layer"], calls.edit_options(request["form"])
    has_experts = layer in runner_of(calls.model).network.layers_with("expert")
    site = request["site"].replace("mlp_out", "expert" if has_experts else "neuron")
    result = calls("sweep", site, layers=layer, at=request["at"], method="attribution", **options)
    top = result.table.sort_values("effect", key=abs, ascending=False, kind="stable")[:MOST_BARS]
    return _unit_bars(result, top, "estimated effect", request)


def features(calls: Calls, request: Request) -> View:
    site, layer, bases = request["site"], request["layer"], calls.subject.bases
    # A layer's input is the output of the one before, and a basis may be for either name.
    twins = {"resid_pre": ("resid_post", layer - 1), "resid_post": ("resid_pre", layer + 1)}
    for name, index in ((site, layer), twins.get(site, (site, layer))):
        basis = bases.get(index, bases.get(None))
        if basis is not None and (None not in bases or getattr(basis, "layer", None) in (None, index)):
            options = calls.edit_options(request["form"])
            options.update(method="attribution", verify=MOST_BARS)
            result = calls("sweep", name, layers=index, at=request["at"], basis=basis, **options)
            table = result.verification()[["layer", "unit", "effect", "exact_effect"]].merge(result.features)
            table = table.sort_values("effect", key=abs, ascending=False)
            bars = _unit_bars(result, table.assign(site=name, effect=table["exact_effect"]), "effect", request)
            return View(bars.finding, bars.figure, [widgets.table(Table.from_frame(FEATURES, table))])
    known = (getattr(basis, "hook", None) if at is None else f"layer {at}" for at, basis in bases.items())
    raise InputError(f"There is no basis for {site}.{layer}. Click a cell of {', '.join(map(str, known))}.")


def lens(calls: Calls, request: Request) -> View:
    at = clean_position(calls, request)
    if calls.subject.kind == "encoder-decoder":
        # The lens reads the decoder only up to the token that predicts the answer.
        at = min(at, calls.items[0].last("clean"))
    result = calls("logit_lens", at=at)
    figure = result.draw_between(max(at - LENS_BEFORE, 0), at + LENS_AFTER)
    return View(result.finding(), widgets.without_title(figure).update_layout(width=None))


def clean_position(calls: Calls, request: Request) -> int:
    """Give the position in the clean text of the token that was clicked. For all tokens at once, it is the last."""
    item, at = calls.items[0].at_site(request.get("site", "")), request["at"]
    if not isinstance(at, int):
        return item.last("clean")
    return at if calls.patched_side({"direction": request["patched"]}) == "clean" else item.partners(at, "corrupt")[at]


def _unit_bars(result: Any, rows: pd.DataFrame, value: str, request: Request) -> View:
    site, layer = rows["site"].iloc[0], rows["layer"].iloc[0]
    names = [f"{site}.{layer}.{unit}@{request['at']}" for unit in rows["unit"]]
    if result.provenance.bases:
        names = list(map(feature_name, names))
    figure = _bars(names, list(map(str, rows["unit"])), rows["effect"], f"{value} ({effect_unit(result.arguments)})")
    noun = "feature" if result.provenance.bases else site
    return View(result.finding(), figure.update_xaxes(title=f"{noun} of layer {layer}"))


def _bars(sites: list[str], labels: list[str], effects: pd.Series, title: str, lying: bool = False) -> go.Figure:
    """Draw a bar for each site, which a click picks."""
    of_labels, of_effects = "yx" if lying else "xy"
    bars = go.Bar({of_labels: labels, of_effects: list(effects)}, customdata=sites, orientation="h" if lying else "v")
    bars.marker.color = [theme.colour(int(effect < 0)) for effect in effects]
    bars.hovertemplate = f"%{{customdata}}: %{{{of_effects}:.4g}}<extra></extra>"
    figure = go.Figure(bars, {"template": theme.template(), "margin": {"t": 10, "b": 10, "l": 10, "r": 10}})
    figure.update_layout(height=HEIGHT if lying else BARS_HEIGHT, hovermode=of_labels)
    figure.layout[f"{of_effects}axis"].title = title
    figure.layout[f"{of_labels}axis"].update(type="category", autorange="reversed" if lying else True, tickfont_size=11)
    return figure
