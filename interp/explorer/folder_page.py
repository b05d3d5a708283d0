"""The page for a folder of saved results. It needs no model."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dash import Dash, Input, Output, State, dcc, html

from interp.errors import InputError
from interp.explorer import widgets
from interp.methods.circuits.circuit_result import GRAPH_TITLE, CircuitResult
from interp.plots import theme
from interp.results.folders import open_result
from interp.results.report import Table, saved_under, section

NO_SUCH_RESULT = "The result that this address names is not in the folder. Choose one from the list."


def attach(app: Dash, root: Path) -> None:
    offered = set(saved_under(root))
    app.layout = html.Div([dcc.Location("address"), html.Div(id="root")])

    @app.callback(Output("root", "children"), Input("address", "hash"), prevent_initial_call=False)
    def page(fragment: str | None) -> html.Div:
        """This is called at each load, so the list also has results that were saved since the start."""
        names = saved_under(root)
        offered.update(names)
        options = [{"label": root.name if name == "." else name, "value": name} for name in names]
        side = [html.H1("interp"), html.P(root.name, className="note"), html.H2("Results")]
        chosen = unquote((fragment or "")[1:]) or names[0]
        side.append(dcc.RadioItems(options, chosen, id="result"))
        shown = dcc.Loading(html.Section(id="shown"), delay_show=300, type="dot", color=theme.COLOURS[0])
        return html.Div([html.Aside(side), html.Main(shown)], className="page", key=chosen)

    # The address keeps the result that is shown, so that a reload shows it again.
    app.clientside_callback(
        "name => history.replaceState(null, '', `#${encodeURIComponent(name)}`)", Input("result", "value")
    )

    @app.callback(Output("shown", "children"), Input("result", "value"), prevent_initial_call=False)
    def show(name: str) -> list[Any]:
        return _view(root, name) if name in offered else [widgets.message(NO_SUCH_RESULT, "mistake")]

    app.clientside_callback(
        "click => click.points[0].customdata ?? dash_clientside.no_update",
        Output("node", "value"),
        Input("circuit-graph", "clickData"),
    )
    app.clientside_callback("() => interp.revealNode()", Input("node-shown", "children"))

    @app.callback(
        Output("node-shown", "children"), [Input("node", "value"), State("result", "value"), State("saved-at", "data")]
    )
    def open_node(node: str | None, name: str, saved_at: str | None) -> list[Any]:
        if node is None or name not in offered:
            return []
        try:
            return _node(root / name, node, saved_at)
        except Exception as error:  # Whatever went wrong, the last node's numbers must not stay under this one's name.
            return [widgets.failure(error)]


def _saved_at(folder: Path) -> str | None:
    """Say when the folder's result was last written. It is a text, since JavaScript would round the number."""
    try:
        return str((folder / "meta.json").stat().st_mtime_ns)
    except OSError:
        return None


def _node(folder: Path, node: str, saved_at: str | None) -> list[Any]:
    """Show a node of the circuit that the folder held when its graph was drawn."""
    result = open_result(folder)
    if not isinstance(result, CircuitResult) or _saved_at(folder) != saved_at:
        raise InputError(f"The result in {folder} has changed since this graph was drawn. Reload the page.")
    effect, edges, attention = result.node_details(node)
    view = [widgets.message(effect, "finding"), widgets.table(Table.from_frame(f"The edges of {node}", edges))]
    return view if attention is None else [*view, _graph(attention, f"{folder}/{node}")]


def _graph(figure: Any, key: str, **named: Any) -> html.Div:
    graph = dcc.Graph(figure=figure, config=theme.CONFIG, style={"height": figure.layout.height}, **named)
    return html.Div(graph, className="figure", key=key)


def _view(root: Path, name: str) -> list[Any]:
    saved_at, saved = _saved_at(root / name), section(root, name)
    kind = {"": "finding", "partial": "caution", "unreadable": "mistake"}[saved.state]
    view: list[Any] = [dcc.Store("saved-at", data=saved_at), html.H2(saved.name)]
    view += [
        html.P(saved.subject, className="note"),
        html.P(html.I(saved.question)),
        widgets.message(saved.finding, kind),
    ]
    if saved.marked:
        view.append(widgets.marked(saved.marked))
    if saved.description:
        view.append(widgets.description(saved.description))
    if saved.figure is not None:
        view.append(_graph(saved.figure, name))
    for title, figure in saved.more_figures.items():
        view.append(html.H3(title))
        if title == GRAPH_TITLE:
            nodes = list(figure.data[-1].customdata)
            menu = dcc.Dropdown(nodes, id="node", placeholder="Click a node, or choose it here")
            view += [_graph(figure, name + title, id="circuit-graph"), menu, html.Div(id="node-shown")]
        else:
            view.append(_graph(figure, name + title))
    view += [widgets.table(shown) for shown in (saved.summary, *saved.more_tables, *saved.items) if shown]
    if saved.settings:
        groups = [
            html.P([html.B(f"{title}. "), "; ".join(f"{key}: {value}" for key, value in group.items())])
            for title, group in saved.settings.items()
        ]
        view.append(html.Details([html.Summary("Method and versions"), *groups], className="note"))
        code = f"import interp\n\nresult = interp.open_result({str(root / name)!r})\nprint(result)"
        view.append(widgets.python(code))
    return view
