"""The options of `explain`. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from interp.arguments import Option
from interp.jobs.job import Job
from interp.methods.explanation.result import ExplanationResult
from interp.methods.method import Method, public_function
from interp.methods.options import ModelOption
from interp.stimuli.pairs import Pair

MOST_NODES, MOST_EDGES = 1000, 10_000


@dataclass(frozen=True)
class Explain(Method[ExplanationResult]):
    """Explain one prediction by a graph of the tokens, heads and MLPs that made it.

    Gradients choose the nodes and the edges. Each one that is shown is then measured exactly, by giving it the value
    that it has in the corrupt text's run, or zero if the item has no corrupt text.
    """

    name = "explain"
    result = ExplanationResult
    reader = "read_items"

    model: ModelOption
    item: Annotated[
        str | Pair | Mapping[str, Any] | Iterable[Any],
        Option(
            "A text, whose answer is then the model's top token, or one item, with or without a corrupt text.",
            in_python="An item is a dict of columns, a `Pair`, or a list or table of one. A text may be token ids.",
            recorded=False,
        ),
    ]
    _: KW_ONLY
    units: Annotated[
        Literal["component", "neuron"],
        Option('With "component" each MLP is one node, and with "neuron" its neurons take its place.'),
    ] = "component"
    nodes: Annotated[int, Option("How many nodes are shown.", least=1, most=MOST_NODES)] = 30
    edges: Annotated[int, Option("How many edges are shown.", least=0, most=MOST_EDGES)] = 100
    basis: Annotated[
        Any,
        Option(
            "An autoencoder or a transcoder, whose features and error become nodes. It is used where its config says, "
            "or else at the MLPs' outputs.",
            in_python='It may be a dict of them by layer, or sites such as `Site("resid_post", 6, basis=sae)`.',
            recorded=False,
        ),
    ] = None

    def plan(self) -> Job:
        from interp.methods.explanation.job import ExplainJob

        return ExplainJob(self)


explain = public_function(Explain)
