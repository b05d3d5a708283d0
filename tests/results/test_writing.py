"""A write that fails leaves what was there whole, and nothing that a user has saved is lost without a word."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import interp
from interp.results import files
from tests import tiny
from tests.every_probe import SAVED
from tests.items import IOI, PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.fixture(autouse=True)
def _small_figures():
    with mock.patch("interp.results.folders._write_figure", lambda path, result: path.write_text("a figure")):
        yield


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def failing(name, number, *, for_good=False):
    """Make a function of `os` fail at its call with this number. If it fails for good, nothing can be tidied."""
    real, calls = getattr(os, name), count()

    def call(*arguments, **options):
        if (now := next(calls)) == number or (for_good and now > number):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    return mock.patch.object(os, name, call)


def fails(write, *failure, **options):
    try:
        with failing(*failure, **options):
            write()
    except (interp.InputError, OSError):
        return True
    return False


def scores(*families, pairs=PROMPTS):
    return {family: interp.score(tiny.model(family), pairs) for family in families}


@pytest.mark.parametrize("for_good", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.slow
def test_a_combination_that_fails_at_any_step_leaves_the_old_one_and_can_be_tried_again(for_good, tmp_path):
    results = {"new": interp.open_result(SAVED["rate"]), "old": interp.open_result(SAVED["rate"])}
    old = interp.combine({"old": results["old"]}, out=tmp_path / "old")
    for number in count():
        folder = Path(shutil.copytree(tmp_path / "old", tmp_path / str(number)))

        def write(folder=folder):
            return interp.combine(results, out=folder)

        if not fails(write, "replace", number, for_good=for_good):
            break
        pd.testing.assert_frame_equal(interp.open_result(folder).table, old.table)
        assert for_good or contents(folder) == contents(tmp_path / "old")
        pd.testing.assert_frame_equal(write().table, interp.open_result(folder).table)
    assert number > 10


@pytest.mark.parametrize("for_good", [False, True])
def test_a_save_that_fails_at_any_step_leaves_no_result_and_can_be_tried_again(for_good, tmp_path):
    result = interp.open_result(SAVED["collect"])
    for number in count():
        folder = tmp_path / str(number)
        if not fails(lambda folder=folder: result.save(folder), "replace", number, for_good=for_good):
            break
        assert for_good or contents(folder) == {}
        with pytest.raises(interp.InputError, match="holds no saved result"):
            interp.open_result(folder)
        np.testing.assert_array_equal(interp.open_result(result.save(folder))["head", 1], result["head", 1])
    assert number > 10


@pytest.mark.slow
def test_a_job_that_fails_at_any_step_of_writing_goes_on_to_the_same_table(tmp_path):
    expected = interp.score(tiny.model(), PROMPTS).table
    for number in count():

        def run(folder=tmp_path / str(number)):
            return interp.score(tiny.model(), PROMPTS, out=folder)

        if not fails(run, "replace", number, for_good=True):
            break
        run()
        pd.testing.assert_frame_equal(interp.open_result(tmp_path / str(number)).table, expected)
    assert number > 10


FILES = {
    "figure.html": lambda path: interp.save_figure(interp.open_result(SAVED["patch"]), path),
    "circuit.json": lambda path: interp.open_result(SAVED["circuit"]).to_json(path, 10),
    "report.html": lambda path: interp.report(path.parent),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_stays_whole_when_its_writer_fails_or_it_is_read_only(name, tmp_path):
    shutil.copytree(SAVED["patch"], tmp_path / "patch")
    FILES[name](path := tmp_path / name)
    path.write_bytes(before := path.read_bytes() + b" ")
    assert fails(lambda: FILES[name](path), "fsync", 0)
    path.chmod(0o444)
    with pytest.raises(interp.InputError, match="read-only"):
        FILES[name](path)
    assert path.read_bytes() == before
    assert {found.name for found in tmp_path.iterdir()} == {"patch", name}
    path.chmod(0o644)
    assert FILES[name](path).read_bytes() != before


def test_a_combination_is_replaced_only_by_one_that_has_its_parts(tmp_path):
    results = scores("gpt2", "llama")
    interp.combine(results, out=tmp_path)
    before = contents(tmp_path)
    hooked = tiny.fresh("llama")
    hooked.bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x * 0)
    for others in (
        {"gpt2": results["gpt2"]},
        {"gpt2": results["llama"], "llama": results["gpt2"]},
        scores("gpt2", "llama", pairs=IOI[:2]),
        results | {"llama": interp.score(hooked, PROMPTS)},
    ):
        with pytest.raises(interp.InputError, match="would lose its part"):
            interp.combine(others, out=tmp_path)
        assert contents(tmp_path) == before
    interp.combine({"again": results["gpt2"]} | scores("llama", "gpt2"), out=tmp_path)
    assert list(interp.open_result(tmp_path).table["model"].unique()) == ["again", "llama", "gpt2"]
    (tmp_path / "table.parquet").chmod(0o444)
    with pytest.raises(interp.InputError, match="read-only"):
        interp.combine({"again": results["gpt2"]} | results, out=tmp_path)


def test_a_comparison_is_replaced_only_by_one_of_the_same_results(tmp_path):
    first, second = scores("gpt2", "llama").values()
    for _ in range(2):
        kept = interp.compare(first, second, out=tmp_path)
    with pytest.raises(interp.InputError, match='would lose its values for "first"'):
        interp.compare(second, first, out=tmp_path)
    pd.testing.assert_frame_equal(interp.open_result(tmp_path).table, kept.table)


def test_a_combination_keeps_its_parts_arrays(tmp_path):
    collected = {name: interp.collect(tiny.model(name), PROMPTS, "resid_post", layers=1) for name in ("gpt2", "llama")}
    twice = interp.combine({"small": interp.combine(collected)}, "size", out=tmp_path / "collect")
    expected = np.concatenate([result["resid_post", 1] for result in collected.values()])
    for combined in (twice, interp.open_result(tmp_path / "collect")):
        np.testing.assert_array_equal(combined["resid_post", 1], expected)
        np.testing.assert_array_equal(combined.part("small, llama")["resid_post", 1], expected[len(PROMPTS) :])
    fitted = interp.open_result(SAVED["subspace"])
    interp.combine({"a": fitted, "b": fitted}, out=tmp_path / "subspace")
    combined = interp.open_result(tmp_path / "subspace")
    np.testing.assert_array_equal(combined.part("b").basis(1), fitted.basis(1))
    with pytest.raises(interp.InputError, match=r'\.part\("a"\)'):
        combined["resid_post", 1]


@pytest.mark.parametrize("probe", ["score", "sweep", "collect", "combine"])
def test_any_table_that_has_lost_rows_is_refused_as_damaged(probe, tmp_path):
    saved = interp.open_result(SAVED[probe]).save(tmp_path / "whole")
    for table in saved.glob("*.parquet"):
        folder = Path(shutil.copytree(saved, tmp_path / table.stem))
        rows = pd.read_parquet(table)
        rows[: len(rows) // 2].to_parquet(folder / table.name)
        with pytest.raises(interp.InputError, match=f"{table.name} is damaged"):
            interp.open_result(folder)


@pytest.mark.parametrize(("probe", "has_csv"), [("score", False), ("sweep", False), ("attention", True)])
def test_a_cut_table_of_the_first_release_is_refused_too(probe, has_csv, tmp_path):
    folder = Path(shutil.copytree(SAVED[probe], tmp_path / probe))
    rows = pd.read_parquet(folder / "table.parquet")
    if has_csv:
        rows.to_csv(folder / "table.csv", index=False)
    assert len(interp.open_result(folder).table) == len(rows)
    rows[: len(rows) // 2].to_parquet(folder / "table.parquet")
    with pytest.raises(interp.InputError, match=r"table\.parquet is damaged"):
        interp.open_result(folder)


def test_a_part_of_any_stage_is_known_by_its_digests_and_a_users_folder_is_left(tmp_path):
    table = pd.DataFrame({"id": ["1"]})
    files.write_part(tmp_path / files.part_name("new_stage", 0), {"table": table})
    (tmp_path / "parts" / "backup-000001").mkdir()
    table.to_parquet(tmp_path / "parts" / "backup-000001" / "table.parquet")
    files.remove_parts(tmp_path)
    assert [path.name for path in (tmp_path / "parts").iterdir()] == ["backup-000001"]
