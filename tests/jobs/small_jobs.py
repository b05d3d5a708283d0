"""Jobs of several chunks on a tiny model, and ways to stop them halfway."""

from dataclasses import replace

import pandas as pd
import pytest

import interp
from tests.items import DIALOGUES

MANY = interp.Pairs(replace(pair, id=f"{pair.id}-{n}", group=f"{pair.id}-{n}") for n in range(3) for pair in DIALOGUES)
JOBS = {
    "sweep": lambda model, **job: interp.sweep(model, MANY, ["attn_out", "head"], at="utterance:last", **job),
    "sample": lambda model, **job: interp.sample(model, DIALOGUES[:4], 51, max_tokens=2, **job),
    "localize": lambda model, **job: interp.localize(model, MANY, "attn_out", at="last", k=1, **job),
}


def assert_same_table(found, expected):
    pd.testing.assert_frame_equal(found.table, expected.table, rtol=0, atol=1e-5)


def stop_after_a_chunk(error):
    def report(done, total):
        if done:
            raise error

    return report


def stopped(job, *arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        job(*arguments, **options, progress=stop_after_a_chunk(KeyboardInterrupt()))
