"""What would each layer predict?"""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from interp.arguments import checked
from interp.backend.lens import lens
from interp.edits.alignment import Aligned
from interp.edits.metrics import tree_and_chains
from interp.edits.options import At
from interp.engine.runner import Runner
from interp.jobs.old import JobOptions, run_job
from interp.methods.inputs import SIDE_IDLE, one_position, one_text, pairs_of, with_columns
from interp.methods.marking import mark_one_token
from interp.methods.reading.logit_lens_result import LensResult
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.stimuli.pairs import Pair


@checked(side=SIDE_IDLE)
def logit_lens(
    model: Model,
    text: str | Pair,
    *,
    answer: str | None = None,
    side: str = "clean",
    at: At | None = None,
    **job: Unpack[JobOptions],
) -> LensResult:
    """What each layer's output predicts at each token, when it is read through the final norm.

    With an `answer`, or a pair that has one, also the probability and the rank of its first token. The summary
    and the finding are of the token `at`: by default, the text's last.
    """
    runner = runner_of(model)
    item = one_text(runner, text, side, answer)
    cells = runner.network.n_layers * len(item.texts[side].ids)
    task = partial(_lens, side=side)
    position = one_position(item, at, side)
    shown = mark_one_token(runner, item, side, position)
    return run_job(
        LensResult,
        "logit_lens",
        runner,
        pairs_of([item]),
        {"side": side, "at": position},
        cells,
        lambda job: job.map("table", task, [[item]]),
        job,
        shown=shown,
    )


def _lens(runner: Runner, items: Sequence[Aligned], side: str) -> Tables:
    text = items[0].texts[side]
    run = runner.passes([tree_and_chains(items[0], side)[0]], ["resid_post"])[0]
    residuals = torch.stack([run["resid_post", layer][: len(text.ids)] for layer in range(runner.network.n_layers)])
    top, *values = (
        part.flatten().tolist()
        for part in lens(runner.network, residuals, text.answers[0][0] if text.answers else None)
    )
    layer, position = np.indices(residuals.shape[:2]).reshape(2, -1)
    table = pd.DataFrame(
        {
            "index": 0,
            "layer": layer,
            "position": position,
            "token": runner.tokenizer.labels(text.encoded) * len(residuals),
        }
    )
    table["prediction"] = list(map(runner.tokenizer.label, top))
    table = table.assign(**dict(zip(("probability", "answer_probability", "answer_rank"), values, strict=False)))
    return {"table": with_columns(table, [items[0].pair])}
