"""The mean activation over the tokens of some texts, with which `Model.edited` ablates a site everywhere."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.edits.read_items import tokenise_to_read
from interp.engine.batching import batches, in_parts
from interp.engine.cells import read_site
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import InputError, warn
from interp.stimuli.pairs import Pair

TOKENS_AT_ONCE = 512
# A first token's activation that is so many times as long as the others' is warned of.
HUGE_RATIO = 10


@torch.no_grad()
def token_means(runner: Runner, texts: Sequence[Pair], sites: Sequence[Site]) -> list[Float[Tensor, "..."]]:
    """Give each site's mean, with every unit or feature. Every token counts alike, but for each text's first.

    That one, a BOS or not, has activations so large in many models that they would swamp the mean.
    """
    if not all(pair.single for pair in texts):
        warn("The mean is taken over the clean texts. The corrupt ones are not used.")
    read = tokenise_to_read(runner, texts, sites=[site.name for site in sites], with_answer=True)
    items = [item for item in read if len(item.texts["clean"].ids) > 1]
    if not items:
        raise InputError(
            "The mean leaves out each text's first token, and these texts have no other. Give longer ones."
        )

    def sums_over(batch: Sequence[Aligned]) -> list[Tensor]:
        trees = [_line(item) for item in batch]
        locations = {(site.name, site.layer) for site in sites}
        excerpts = runner.route.excerpts(trees, [range(1, len(tree)) for tree in trees], locations)
        sums = [torch.cat([read_site(excerpt, site) for excerpt in excerpts]).float().sum(0) for site in sites]
        runner.require_finite(*sums)
        return sums

    counts = [len(item.texts["clean"].ids) - 1 for item in items]
    totals = [torch.zeros(runner.network.shape(site), dtype=torch.float64, device="cpu") for site in sites]
    with runner.working():
        for batch in batches(items, counts, TOKENS_AT_ONCE):
            for sums in in_parts(sums_over, runner, batch):
                for total, part in zip(totals, sums, strict=True):
                    total += part.cpu()
        _warn_of_huge_first_token(runner, items[0], sites)
    return [total / sum(counts) for total in totals]


def _line(item: Aligned) -> Tree:
    return Tree.line(item.texts["clean"].ids, item.texts["clean"].encoded.source)


def _warn_of_huge_first_token(runner: Runner, item: Aligned, sites: Sequence[Site]) -> None:
    """Heads rest their attention on such a token, so replacing its activation can outweigh the rest of the ablation."""
    tree = _line(item)
    (excerpt,) = runner.route.excerpts([tree], [range(len(tree))], {(site.name, site.layer) for site in sites})
    huge = []
    for site in sites:
        values = read_site(excerpt, site).float()
        values = (values if site.unit is None else values[:, site.unit]).reshape(len(tree), -1)
        lengths = values.norm(dim=1)
        # A single neuron or feature is often near zero at most tokens, so a ratio would say little of it.
        if values.shape[1] > 1 and lengths[0] > HUGE_RATIO * lengths[1:].max():
            huge.append(str(site))
    if huge:
        more = f" (and {len(huge) - 1} more)" if len(huge) > 1 else ""
        warn(
            f"At {huge[0]}{more}, the first token's activation is over {HUGE_RATIO} times as long as the others'. "
            "The mean replaces it too, which may do most of the harm that you measure. To give each position a mean "
            'of its own, use patch with replace_with="mean".'
        )
