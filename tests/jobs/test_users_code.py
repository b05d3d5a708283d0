"""A folder is not returned once a user's function, or anything that it reads, gives other numbers."""

import os
import subprocess
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.jobs.users_code import digest_of
from tests import tiny
from tests.items import IOI
from tests.jobs.small_jobs import assert_same_table, stopped

# It is among the first chunk's items, and not one of the few that are always measured again.
ODD = IOI[4].id
pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def defined(source, **names):
    """Make the function `f` as a notebook's cell would."""
    space = {"__name__": "__main__", "ODD": ODD, **names}
    exec(source, space)
    return space["f"]


def weights(odd):
    return pd.DataFrame({"weight": 1.0}, [pair.id for pair in IOI]).assign(
        weight=lambda table: table["weight"].mask(table.index == ODD, odd)
    )


def in_a_module(odd, monkeypatch):
    module = ModuleType("my_helpers")
    exec(f"def weight(name): return {odd} if name == {ODD!r} else 1.0", vars(module))
    monkeypatch.setitem(sys.modules, "my_helpers", module)
    return module


def in_a_file(odd, folder):
    (folder / "weight.txt").write_text(str(odd))
    return folder / "weight.txt"


# By where the odd item's weight lies: an expression that gives an item's weight, and the names that it uses.
PLACES = {
    "comprehension": lambda odd, *_: (f"sum([{odd} if n == ODD else 1.0 for n in [pair.id]])", {}),
    "table": lambda odd, *_: ("table.loc[pair.id, 'weight']", {"table": weights(odd)}),
    "large array": lambda odd, *_: ("big[-1] if pair.id == ODD else 1", {"big": np.r_[np.ones(200_000), odd]}),
    "tensor": lambda odd, *_: ("held if pair.id == ODD else 1", {"held": torch.tensor(odd)}),
    "unpicklable": lambda odd, *_: (
        "holder.odd if pair.id == ODD else 1",
        {"holder": SimpleNamespace(odd=odd, lock=threading.Lock())},
    ),
    "module": lambda odd, patch, _: ("helpers.weight(pair.id)", {"helpers": in_a_module(odd, patch)}),
    "file": lambda odd, _, folder: (
        "float(path.read_text()) if pair.id == ODD else 1",
        {"path": in_a_file(odd, folder)},
    ),
}


@pytest.mark.parametrize(("place", "finish"), [*((place, True) for place in PLACES), ("table", False), ("file", False)])
@pytest.mark.sampled(every=4)
def test_a_change_for_one_item_is_refused_wherever_it_lies(place, finish, tmp_path, monkeypatch):
    def run(odd, **job):
        weight, names = PLACES[place](odd, monkeypatch, tmp_path)
        metric = defined(f"def f(logits, pair): return logits[-1, 5] * ({weight})", **names)
        return interp.patch(tiny.model(), IOI[:20], "mlp_out.0", metric=metric, **job)

    out = tmp_path / "out"
    run(1.0, out=out) if finish else stopped(run, 1.0, out=out)
    with pytest.raises(interp.InputError, match="different job"):
        run(0.5, out=out)
    assert_same_table(run(1.0, out=out), run(1.0))


def test_a_probe_that_now_gives_fewer_rows_is_refused(tmp_path):
    def run(odd):
        source = "def f(model, chunk): return [{'id': p.id, 'x': 1.0} for p in chunk if table['weight'][p.id]]"
        return interp.run_probe(defined(source, table=weights(odd)), tiny.model(), IOI, values="x", out=tmp_path)

    run(1.0)
    with pytest.raises(interp.InputError, match="31 rows where it holds 32"):
        run(0.0)


def test_a_change_for_an_item_that_only_chose_the_circuit_is_refused(tmp_path):
    def run(odd, note):
        source = "def f(logits, pair): return logits[-1, 5] * table['weight'][pair.id]"
        metric = defined(source, table=weights(odd).assign(note=note))
        return interp.circuit(tiny.model(), IOI[3:5], held_out=IOI[5:7], edges=10, metric=metric, out=tmp_path)

    assert_same_table(run(1.0, "first"), run(1.0, "a column that is not used has changed"))
    with pytest.raises(interp.InputError, match="different job"):
        run(3.0, "first")


def test_an_unchanged_function_is_called_for_only_a_few_items(tmp_path, capsys):
    source = "def f(model, chunk): return [{'id': p.id, 'x': print(p.id) or table['weight'][p.id]} for p in chunk]"
    calls = []
    for _ in range(2):
        interp.run_probe(defined(source, table=weights(2.0)), tiny.model(), IOI, values="x", out=tmp_path)
        calls.append(len(capsys.readouterr().out.split()))
    assert calls == [32, 3]


def test_a_function_may_hold_the_model():
    model, other = tiny.model(), tiny.fresh()
    digests = [digest_of(defined("def f(): return held", held=held), model._runner) for held in (model, model, other)]
    assert None not in digests
    assert digests[0] == digests[1] != digests[2]


PROGRAM = """
import dataclasses, pandas as pd, torch
from interp.jobs.users_code import digest_of
table, words, vector = pd.DataFrame({"a": ["x", "y"], "b": [1.0, 2.0]}), set("abcdefgh"), torch.ones(3)
@dataclasses.dataclass
class Scale:
    by: float
scale = Scale(2.0)
print(digest_of(lambda word: [table["b"].sum() * scale.by * vector for _ in words], None))
"""


@pytest.mark.slow
def test_a_digest_is_the_same_in_another_process():
    digests = {
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    }
    assert len(digests) == 1
    assert digests != {"None\n"}
