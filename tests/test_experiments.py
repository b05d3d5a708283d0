"""The studies' published settings run from end to end, on tiny models of their families."""

import weakref
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import interp
from experiments import common, greater_than, reading_times, tracing
from experiments.ioi import __main__ as ioi
from experiments.particles import __main__ as particles
from experiments.particles import settings
from experiments.particles.analyses import particle_minus_control
from experiments.particles.runs import SENSES, pool
from experiments.particles.settings import Checkpoint, Setting, family
from experiments.polysemy import __main__ as polysemy
from tests import tiny

pytestmark = [pytest.mark.usefixtures("data_dir"), pytest.mark.filterwarnings("ignore::interp.InterpWarning")]


@pytest.mark.slow
def test_the_particle_study_ends_with_the_papers_twelve_rows(tmp_path, monkeypatch):
    def checkpoints(name, **shape):
        for kind, seed in (("base", 0), ("tuned", 1)):
            (tmp_path / f"{name}-{kind}").symlink_to(tiny.folder(name, seed, **shape))
        return family(str(tmp_path / f"{name}-base"), str(tmp_path / f"{name}-tuned"))

    families = (checkpoints("llama", num_hidden_layers=10), *map(checkpoints, ("olmo2", "qwen3_5", "gemma2")))
    # Fewer items and fewer, shorter responses; all else is as published.
    kinds = [{"word": "not"}, {"word": "only"}, *({"word": "just", "sense": sense} for sense in SENSES)]
    items = interp.datasets.particles()
    shortest = [sorted(items.filter(**kind), key=lambda pair: len(str(pair.record())))[:2] for kind in kinds]
    monkeypatch.setattr(Setting, "pairs", lambda _: interp.Pairs(pair for of_kind in shortest for pair in of_kind))
    sizes = {"every": 200, "responses": 7, "max_tokens": 2}
    setting = replace(particles.SETTINGS["paper"], families=families, out=tmp_path / "out", **sizes)
    # The study holds one checkpoint at a time, and would load the tiny ones again and again.
    monkeypatch.setattr(settings, "load", cache(interp.load))
    # Writing some eighty figures is not what is tested here.
    monkeypatch.setattr("plotly.graph_objects.Figure.to_html", lambda *_, **__: "")
    # Nor is the report on all the results, so it covers those of one experiment.
    monkeypatch.setattr(interp, "report", lambda out, report=interp.report: report(out / "3b-transfer"))
    particles.run(setting, list(particles.PARTS))
    header, _, *rows = (setting.tables / "3-effects-times-100.md").read_text().splitlines()
    assert (len(rows), header.count("|")) == (12, 13)
    assert (setting.tables / "2-generation.md").read_text().count("-tuned") == 4 * 3 * 2
    found = interp.open_result(setting.out / "3a-localisation" / "only-top-by-recovery")
    assert (found.meta["dtype"], found.meta["chat"]) == ("float16", True)
    assert (setting.out / "3b-transfer/report.html").exists()
    assert (setting.tables / "3a-particle-minus-other-word.md").read_text().count(" | necessity | ") == 36


def test_a_checkpoint_is_gone_before_the_next_is_loaded(monkeypatch):
    held = []

    def load(name):
        assert not any(reference() for reference in held)
        held.append(weakref.ref(model := interp.loading.load(name)))
        return model

    monkeypatch.setattr(common, "_loaded", {})
    monkeypatch.setattr(interp, "load", load, raising=False)
    for name in ("gpt2", "gpt2", "llama"):
        common.load(str(tiny.folder(name)))
    assert len(held) == 2


def test_the_particle_is_tested_against_the_control_on_the_groups_that_both_have():
    random = np.random.default_rng(0)
    particle, control = random.normal(size=(2, 2, 9))
    tables = [
        pd.DataFrame(
            {"word": word, "group": f"g{group}", "item": f"i{group}", "value": values[number, group] + noise}
            for number, word in enumerate(("just", "only"))
            for group in groups
            for noise in (-1, 1)
        )
        for values, groups in ((particle, range(8)), (control, range(1, 9)))
    ]
    row = particle_minus_control(*tables, ["word"]).iloc[1]
    expected = stats.ttest_rel(particle[1, 1:8], control[1, 1:8])
    assert (row["word"], row["n"]) == ("only", 7)
    assert row[["difference_low", "difference_high"]].tolist() == pytest.approx(list(expected.confidence_interval()))
    assert row[["p", "p_corrected"]].tolist() == pytest.approx([expected.pvalue, min(2 * expected.pvalue, 1)])


@pytest.mark.slow
def test_the_controls_pool_is_that_of_sampling_with_another_word_deleted(tmp_path):
    families = ((Checkpoint(str(tiny.folder("llama")), chat=True),),)
    setting = replace(particles.SETTINGS["protocol"], families=families, every=50, responses=16, max_tokens=3)
    setting = replace(setting, top=10, out=tmp_path, other_word=True)
    controls = interp.controls(setting.pairs(), "other_word")
    sampled = interp.sample(setting.load(setting.localised), controls, 16, max_tokens=3)
    found, expected = pool(setting, "just"), sampled.to_pairs("clean", top=10, word="just")
    assert len(found) == 10
    assert {(p.id, p.corrupt, p.followup) for p in found} == {(p.id, p.corrupt, p.followup) for p in expected}


@pytest.mark.slow
def test_the_polysemy_study_reports_that_random_models_give_no_usable_rating(tmp_path, monkeypatch):
    # The tiny vocabularies hold none of the study's words whole.
    monkeypatch.setattr("interp.methods.senses.similarity.is_one_token", lambda *_: True)
    raters = tuple(str(tiny.folder(name)) for name in ("llama", "gemma", "mistral"))
    setting = replace(polysemy.SETTINGS["paper"], raters=raters, every=28, max_tokens=12, out=tmp_path)
    polysemy.run(setting)
    for name in raters:
        assert interp.open_result(setting.folder(name, "rate-beams")).finding().endswith("0 of 10 ratings are usable.")
        assert (
            "| final | model rating with people | 0 | – |"
            in (setting.folder(name, "tables") / "three-way.md").read_text()
        )


@pytest.mark.slow
def test_the_short_scripts_run(tmp_path, monkeypatch):
    greater_than.run(tiny.model(), tmp_path)
    assert interp.open_result(tmp_path / "sweep").table["metric_clean"].between(-1, 1).all()
    monkeypatch.setattr(interp, "trace", partial(interp.trace, only_correct=False), raising=False)
    tracing.run(tiny.model(), tmp_path, draws=1)
    assert set(interp.open_result(tmp_path / "mlp_out").summary()["part"]) == {"first", "middle", "last"}


@pytest.mark.slow
def test_reading_times_are_related_to_every_word_of_the_stories(tmp_path, data_dir):
    found = reading_times.run(tiny.model(), data_dir / "naturalstories/processed_wordinfo.tsv", tmp_path)
    assert found["stories"].tolist() == [10] * 4
    assert np.isfinite(interp.open_result(tmp_path / "correction-space").table["surprisal"]).sum() == 10_256


def test_an_autoencoder_is_trained_and_its_features_are_set_beside_the_stream(tmp_path):
    pytest.importorskip("sae_lens")
    from experiments.polysemy import features

    features.run(tiny.model(), tmp_path, steps=100, every=25)
    assert interp.open_result(tmp_path / "features").meta["variance_explained"]["resid_post.1"] > 0.2
    assert "overlap_spearman" in (tmp_path / "features.md").read_text()


@pytest.mark.slow
def test_the_indirect_object_study_goes_from_layers_to_checked_circuits(tmp_path, monkeypatch):
    monkeypatch.setattr("plotly.graph_objects.Figure.to_html", lambda *_, **__: "")
    setting = ioi.Setting(("2.0", "2.1", "1.3"), train=4, test=1, checked=1, edges=12, updates=3)
    ioi.run(tiny.model(), tmp_path, setting)
    learned, checked = (interp.open_result(tmp_path / name) for name in ("7-learned", "8-check-learned"))
    assert checked.summary()["value"][0] == pytest.approx(learned.summary()["recovery"][1], abs=1e-3)
    assert (tmp_path / "tables/8-checks.md").read_text().count("minimal") == 2
