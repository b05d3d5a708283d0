"""The page for a folder of saved results. It needs no model."""

from pathlib import Path
from typing import Any

from dash import Dash, Input, Output, dcc, html

from interp.explorer import parts
from interp.results import theme
from interp.results.report import saved_under, section


def attach(app: Dash, root: Path) -> None:
    offered = set(saved_under(root))

    def layout() -> html.Div:
        """Made at each load, which so finds the results of jobs that are still running."""
        offered.update(names := saved_under(root))
        options = [{"label": root.name if name == "." else name, "value": name} for name in names]
        side = [html.H1("interp"), html.P(root.name, className="note"), html.H2("Results")]
        side.append(dcc.RadioItems(options, names[0], id="result"))
        shown = dcc.Loading(html.Section(id="shown"), delay_show=300, type="dot", color=theme.COLOURS[0])
        return html.Div([html.Aside(side), html.Main(html.Div(shown, className="wide"))], className="page")

    app.layout = layout

    @app.callback(Output("shown", "children"), Input("result", "value"))
    def show(name: str) -> list[Any]:
        return _view(root, name) if name in offered else [parts.message("There is no such result.", "mistake")]


def _view(root: Path, name: str) -> list[Any]:
    saved = section(root, name)
    kind = {"": "finding", "partial": "caution", "unreadable": "mistake"}[saved.state]
    view: list[Any] = [html.H2(saved.name), html.P(saved.subject, className="note")]
    view += [html.P(html.I(saved.question)), parts.message(saved.finding, kind)]
    if saved.figure is not None:
        graph = dcc.Graph(figure=saved.figure, config=theme.CONFIG, style={"height": saved.figure.layout.height})
        view.append(html.Div(graph, className="figure", key=name))
    for title, figure in saved.more_figures.items():
        graph = dcc.Graph(figure=figure, config=theme.CONFIG, style={"height": figure.layout.height})
        view += [html.H3(title), html.Div(graph, className="figure", key=name + title)]
    view += [parts.table(shown) for shown in (saved.summary, *saved.more_tables, *saved.items) if shown]
    if saved.method:
        groups = [
            html.P([html.B(f"{title}. "), "; ".join(f"{key}: {value}" for key, value in group.items())])
            for title, group in saved.method.items()
        ]
        view.append(html.Details([html.Summary("Method and versions"), *groups], className="note"))
        view.append(parts.python(f"import interp\n\nresult = interp.open_result({str(root / name)!r})\nprint(result)"))
    return view
