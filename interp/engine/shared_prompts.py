"""Cells that make the same edit in the same prompt, and differ only in what follows it, are run as one.

The responses to one dialogue are such cells. With an edit at the utterance's last token, ".":

    apart     .  <end>  <assistant>  I  agree       .  <end>  <assistant>  I  doubt  it      11 rows
    joined    .  <end>  <assistant>  I  agree  doubt  it                                      7 rows

A *prompt* here is a text's tokens up to the first that is read. The joined cell's pass is a tree of all the texts, and
its metric gives a value for each of them.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.backend.sites import is_pattern
from interp.engine.batching import batches
from interp.engine.cells import ADD, SET, Activations, Cells, Metric, Pass
from interp.engine.trees import Tree, merged

# One token's activations differ by rounding between two batches. Values count as equal within this share of their size.
ROUNDING = 1e-5
# Gives the metrics of the groups' cells, end to end.
Measure = Callable[[Sequence[Cells]], Float[np.ndarray, "cell ..."]]
# A pass, and the metric that is read from it.
Text = tuple[Pass, Metric]


def measure_joined(groups: Sequence[Cells], measure: Measure, most_rows: int) -> Float[np.ndarray, " cell"]:
    """Give what `measure(groups)` does, from fewer rows. No joined cell has more than `most_rows`."""
    sets = list(_alike_groups(groups, most_rows))
    if not sets:
        return measure(groups)
    join_texts = cache(partial(_joined_texts, width=max(map(len, sets))))
    joined = []
    for numbers in sets:
        base, metric = join_texts(tuple((groups[number].base, groups[number].metric) for number in numbers))
        joined.append(Cells(base, metric, groups[numbers[0]].edits, groups[numbers[0]].count))

    values: dict[int, np.ndarray] = {}
    for numbers, by_text in zip(sets, _by_group(joined, measure), strict=True):
        values.update(zip(numbers, by_text.T, strict=False))
    if others := [number for number in range(len(groups)) if number not in values]:
        values.update(zip(others, _by_group([groups[number] for number in others], measure), strict=True))
    return np.concatenate([values[number] for number in range(len(groups))])


def _by_group(groups: Sequence[Cells], measure: Measure) -> list[np.ndarray]:
    return np.split(measure(groups), np.cumsum([group.count for group in groups])[:-1])


def _alike_groups(groups: Sequence[Cells], most_rows: int) -> Iterator[list[int]]:
    """Yield the numbers of each set of two or more groups that can be joined."""
    for sharing_a_prompt in _groups_by_shared_prompt(groups):
        by_places: dict[Hashable, list[int]] = defaultdict(list)
        for number in sharing_a_prompt:
            if _only_writes_in_prompt(groups[number]):
                by_places[_places(groups[number])].append(number)
        for numbers in by_places.values():
            alike = [numbers[index] for index in _same_values_as_first([groups[number] for number in numbers])]
            first = groups[numbers[0]]
            start = min(edit.nodes.min(initial=first.metric.reads[0]) for edit in first.edits)
            rows = [groups[number].metric.reads[-1] + 1 - start for number in alike]
            yield from (part for part in batches(alike, rows, most_rows) if len(part) > 1)


def _groups_by_shared_prompt(groups: Sequence[Cells]) -> list[list[int]]:
    """For each prompt that two or more texts have, list the numbers of those texts' groups."""
    by_text: dict[Text, list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        if group.edits and group.count:
            by_text[group.base, group.metric].append(number)
    by_prompt: dict[tuple[Tree, str], list[list[int]]] = defaultdict(list)
    for (base, metric), numbers in by_text.items():
        if metric.needs in ("logits", "logprobs") and not base.edits:
            by_prompt[base.tree.up_to(metric.reads[0]), metric.needs].append(numbers)
    return [np.concatenate(texts).tolist() for texts in by_prompt.values() if len(texts) > 1]


def _only_writes_in_prompt(group: Cells) -> bool:
    """Whether the edits only set or add values, and none comes after the prompt. A pattern has keys after it."""
    return all(
        edit.operation in (SET, ADD) and not is_pattern(edit.site) and (edit.nodes <= group.metric.reads[0]).all()
        for edit in group.edits
    )


def _places(group: Cells) -> Hashable:
    """Describe everything about a group's edits but their values."""
    described: list[Hashable] = [group.count]
    for edit in group.edits:
        indices = (edit.cells, edit.nodes, edit.rows, edit.units)
        described += [edit.site, edit.layer, edit.operation, edit.values.shape]
        described += [None if index is None else index.tobytes() for index in indices]
    return tuple(described)


def _same_values_as_first(groups: Sequence[Cells]) -> list[int]:
    """Of groups that edit the same places, list those that put the same values there as the first."""
    are_alike = torch.ones(len(groups), dtype=torch.bool, device=groups[0].base.final.device)
    for edits in zip(*(group.edits for group in groups), strict=True):
        if edits[0].values.numel():
            values = torch.stack([edit.values for edit in edits]).float().reshape(len(groups), len(edits[0].values), -1)
            # Each token is held to its own size, since the first token's activations can be far larger than the rest.
            is_near = (values - values[0]).norm(dim=-1) <= ROUNDING * values[0].norm(dim=-1)
            are_alike &= is_near.all(-1).to(are_alike.device)
    return np.flatnonzero(are_alike.tolist()).tolist()


def _joined_texts(texts: tuple[Text, ...], width: int) -> Text:
    """Give one pass that holds all these, and a metric with each one's value, and then zeros up to `width`."""
    passes, metrics = zip(*texts, strict=True)
    tree, nodes_by_text = merged(base.tree.up_to(metric.reads[-1]) for base, metric in texts)
    picked_at = np.concatenate(
        [np.take(nodes, metric.reads)[list(metric.rows)] for nodes, metric in zip(nodes_by_text, metrics, strict=True)]
    )
    reads, rows = np.unique(picked_at, return_inverse=True)
    tokens = [token for metric in metrics for token in metric.tokens]

    def combine(picked: Float[Tensor, "cell token"]) -> Float[Tensor, "cell text"]:
        by_text = zip(metrics, picked.split([len(metric.tokens) for metric in metrics], dim=1), strict=True)
        values = torch.stack([metric.combine(part).float() for metric, part in by_text], dim=1)
        return functional.pad(values, (0, width - len(metrics)))

    metric = Metric(reads.tolist(), metrics[0].needs, combine, rows.tolist(), tokens)
    return Pass(tree, _joined_activations(passes, nodes_by_text)), metric


def _joined_activations(passes: Sequence[Pass], nodes_by_pass: Sequence[Sequence[int]]) -> Activations:
    """Take each node of the merged tree from the first pass that has it. Only sites that all passes have are kept."""
    first_rows = np.cumsum([0, *(len(run.tree) for run in passes)])
    rows = np.concatenate(
        [first + np.arange(len(nodes)) for first, nodes in zip(first_rows, nodes_by_pass, strict=False)]
    )
    _, firsts = np.unique(np.concatenate(nodes_by_pass), return_index=True)
    rows_on = cache(lambda device: torch.as_tensor(rows[firsts], device=device))
    activations: Activations = defaultdict(dict)
    for site, layers in passes[0].activations.items():
        for layer, first in layers.items():
            if not is_pattern(site) and all((site, layer) in run for run in passes):
                activations[site][layer] = torch.cat([run[site, layer] for run in passes])[rows_on(first.device)]
    return dict(activations)
