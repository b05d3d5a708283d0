import errno
import multiprocessing
import os
import random
import shutil
import signal
import time
from unittest import mock

import pandas as pd
import pytest
import torch

import interp
from interp.backend.stack import Stack
from interp.jobs.estimate import _scaled_up
from tests import tiny
from tests.items import IOI, PROMPTS
from tests.jobs.small_jobs import JOBS, MANY, assert_same_table, stop_after_a_chunk


def kill_and_rerun(probe, folder, root):
    """Fork the job, kill it, and finish it, once in each eighth of its time. Count the kills that cut it short."""
    # With one thread, torch survives a fork.
    torch.set_num_threads(1)
    # Otherwise most moments would fall while the figure is being written.
    mock.patch("plotly.graph_objects.Figure.to_html", return_value="").start()
    model, moments = interp.load(folder), random.Random(0)
    JOBS[probe](model, out=root / "warm")
    start = time.perf_counter()
    unbroken = JOBS[probe](model, out=root / "unbroken")
    seconds, cut_short = time.perf_counter() - start, 0
    for number in range(5):
        out = root / str(number)
        if (child := os.fork()) == 0:
            try:
                JOBS[probe](model, out=out)
            finally:
                os._exit(0)
        time.sleep(moments.uniform(number, number + 1) / 5 * seconds)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        cut_short += (out / "meta.json").exists() and interp.open_result(out).partial
        assert_same_table(JOBS[probe](model, out=out), unbroken)
        assert_same_table(interp.open_result(out), unbroken)
        shutil.rmtree(out)
    return cut_short


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.slow
def test_a_job_killed_at_any_moment_resumes_to_the_unbroken_table(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for probe in JOBS:
            assert pool.apply(kill_and_rerun, (probe, tiny.folder("llama"), tmp_path / probe)) > 0


@pytest.mark.parametrize("probe", JOBS)
@pytest.mark.slow
def test_ctrl_c_says_how_to_go_on_and_leaves_a_partial_result(probe, tmp_path):
    model = tiny.model("llama")
    with pytest.raises(KeyboardInterrupt) as stop:
        JOBS[probe](model, out=tmp_path, progress=stop_after_a_chunk(KeyboardInterrupt()))
    assert "run the same call again" in stop.value.__notes__[0]
    partial, reports = interp.open_result(tmp_path), []
    assert partial.partial
    assert repr(partial).count("Partial result") == 1
    whole = JOBS[probe](model, out=tmp_path, progress=lambda done, total: reports.append(done))
    assert reports[0] > 0
    assert_same_table(whole, JOBS[probe](model))
    if probe != "localize":
        pd.testing.assert_frame_equal(partial.table, whole.table[: len(partial.table)])
        assert "partial" in partial.figure().layout.title.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"at": "all"}, "at was 'last', not 'all'"),
        ({"pairs": PROMPTS[:1]}, "the input changed"),
        ({"metric": lambda logits, pair: logits[0, 2]}, "metric was"),
        ({"model": lambda: interp.load(tiny.folder("gpt2", seed=1))}, "the model was"),
        ({"model": lambda: interp.load(tiny.model().bridge, bos=False)}, "bos was True"),
    ],
)
def test_a_different_job_in_the_same_folder_is_refused_by_what_differs(change, message, tmp_path):
    first = {"model": tiny.model, "pairs": PROMPTS, "at": "last", "metric": lambda logits, pair: logits[0, 1]}

    def run(model, **options):
        return interp.sweep(model(), **options, out=tmp_path)

    kept = run(**first)
    with pytest.raises(interp.InputError, match=message):
        run(**first | change)
    assert_same_table(run(**first), kept)


def test_a_second_writer_and_a_folder_of_someone_elses_files_are_refused(tmp_path):
    def second_writer(done, total):
        with pytest.raises(interp.InputError, match="Another process is writing"):
            interp.score(tiny.model(), PROMPTS, out=tmp_path / "busy")

    assert not interp.score(tiny.model(), PROMPTS, out=tmp_path / "busy", progress=second_writer).partial
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(interp.InputError, match=r"table\.csv"):
        interp.score(tiny.model(), PROMPTS, out=tmp_path)
    assert (tmp_path / "table.csv").read_text() == "mine"


def test_running_out_of_memory_halves_the_batch_and_goes_on():
    model, forward = tiny.fresh(), Stack.forward
    expected = interp.sweep(model, IOI[:8], "head", at="all")

    def cramped(stack, tokens, positions, *rest, **options):
        if len(positions) > 100:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return forward(stack, tokens, positions, *rest, **options)

    with mock.patch.object(Stack, "forward", cramped):
        assert_same_table(interp.sweep(model, IOI[:8], "head", at="all"), expected)
    with (
        mock.patch.object(Stack, "forward", side_effect=torch.OutOfMemoryError()),
        pytest.raises(torch.OutOfMemoryError),
    ):
        interp.sweep(model, IOI[:2], "head", at="all")


def test_a_full_disk_leaves_earlier_work_readable(tmp_path):
    model, write, room = tiny.model("llama"), pd.DataFrame.to_parquet, iter(range(3))

    def until_full(table, path, **options):
        if next(room, None) is None:
            path.write_bytes(b"PAR1")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(table, path, **options)

    with (
        mock.patch.object(pd.DataFrame, "to_parquet", until_full),
        pytest.raises(OSError, match="Finished work is safe"),
    ):
        JOBS["sweep"](model, out=tmp_path)
    assert 0 < interp.open_result(tmp_path).table["id"].nunique() < len(MANY)
    assert_same_table(JOBS["sweep"](model, out=tmp_path), JOBS["sweep"](model))


def test_a_dry_run_counts_the_cells_and_saves_nothing(tmp_path):
    found = interp.estimate(interp.sweep, tiny.model(), IOI, ["neuron", "mlp_out"], at="all", out=tmp_path / "none")
    assert found.cells == 32 * 3 * (48 + 1)
    assert found.seconds > 0
    assert found.memory_bytes > 1e8
    assert not (tmp_path / "none").exists()


def test_a_dry_run_counts_saving_only_where_there_is_a_folder(tmp_path, monkeypatch):
    rows = []
    monkeypatch.setattr(
        "interp.jobs.estimate._saving_seconds", lambda tables, share: rows.append(len(tables["table"]) / share) or 1e6
    )
    call = interp.sweep, tiny.model(), IOI, "neuron"
    assert interp.estimate(*call, at="all").seconds < 1e6 < interp.estimate(*call, at="all", out=tmp_path).seconds
    assert rows == [pytest.approx(32 * 3 * 48, rel=0.05)]


def test_a_dry_run_counts_the_items_own_passes_once(monkeypatch):
    clock, costs = [0.0], iter([10 + 1, 1])

    def trial():
        clock[0] += next(costs)
        return {}

    monkeypatch.setattr("interp.jobs.estimate.time", mock.Mock(perf_counter=lambda: clock[0]))
    found = _scaled_up(trial, 1 / 2, 1 / 5, cells=1, bytes_to_cache=0, is_saved=False)
    assert found.seconds == pytest.approx(2 * (10 + 5 * 1))


def test_too_many_cells_are_refused_at_once():
    with mock.patch("interp.jobs.running.MOST_CELLS", 100), pytest.raises(interp.InputError, match="4,608 cells"):
        interp.sweep(tiny.model(), IOI, "neuron", at="all")


def long_pair(words):
    rest = " ".join(["went to the store and"] * (words // 5))
    return interp.read_pairs([{"clean": f"Dan {rest}", "corrupt": f"Kevin {rest}", "answer": "to", "foil": "a"}])


def test_one_long_pair_shows_progress_and_can_be_stopped_and_resumed(tmp_path):
    def job(**options):
        return interp.sweep(tiny.model(), long_pair(100), ["resid_pre", "attn_out"], **options)

    steps, later = [], []
    with mock.patch("interp.methods.patching.grid_job.ROWS_PER_PART", 10**9):
        whole = job()
    assert_same_table(job(progress=lambda done, total: steps.append(done / total)), whole)
    assert len(steps) > 3
    assert steps == sorted(set(steps))
    assert (steps[0], steps[-1]) == (0, 1)
    with pytest.raises(KeyboardInterrupt):
        job(out=tmp_path, progress=stop_after_a_chunk(KeyboardInterrupt))
    assert 0 < len(interp.open_result(tmp_path).table) < len(whole.table)
    assert_same_table(job(out=tmp_path, progress=lambda done, total: later.append(done)), whole)
    assert later == steps[1:]


def test_the_patterns_of_a_long_pair_are_estimated_a_layer_at_a_time():
    def job(**options):
        return interp.sweep(tiny.model(), long_pair(50), "pattern", at="last", method="attribution", **options)

    steps = []
    with mock.patch("interp.methods.patching.grid_job.WEIGHTS_PER_PART", 100):
        in_pieces = job(progress=lambda done, total: steps.append(done))
    assert len(steps) == 1 + tiny.model().n_layers
    assert_same_table(in_pieces, job())
