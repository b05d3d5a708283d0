import hashlib
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest

from interp.errors import InputError
from interp.stimuli import datasets

CONTENT = b"clean,corrupt\na,b\n"
FILES = {"data/pairs.csv": hashlib.sha256(CONTENT).hexdigest()}
RELEASE = datasets.Release("toy", "this test", "CC0", "owner/repo", "abc", FILES, "toy/{name}")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file behind a loopback server that stands in for GitHub."""
    file = tmp_path / "site/owner/repo/abc/data/pairs.csv"
    file.parent.mkdir(parents=True)
    file.write_bytes(CONTENT)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(datasets, "GITHUB", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("INTERP_DATA_DIR", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_a_download_shows_its_licence_and_happens_once(served, capsys):
    path = datasets.fetch(RELEASE, "data/pairs.csv")
    assert path.read_bytes() == CONTENT
    assert "by this test. Licence: CC0" in capsys.readouterr().err
    served.unlink()
    assert datasets.fetch(RELEASE, "data/pairs.csv") == path


def test_a_changed_download_is_not_kept(served, tmp_path):
    served.write_bytes(b"other")
    with pytest.raises(InputError, match="SHA-256 differs"):
        datasets.fetch(RELEASE, "data/pairs.csv")
    assert not list((tmp_path / "data/toy").iterdir())


def test_a_changed_local_file_is_refused_and_left_alone(served):
    path = datasets.fetch(RELEASE, "data/pairs.csv")
    path.write_bytes(b"edited")
    with pytest.raises(InputError, match="SHA-256 differs"):
        datasets.fetch(RELEASE, "data/pairs.csv")
    assert path.read_bytes() == b"edited"


def test_a_failed_download_says_how_to_work_offline(served):
    served.unlink()
    with pytest.raises(InputError, match=r"INTERP_DATA_DIR .* toy/pairs\.csv"):
        datasets.fetch(RELEASE, "data/pairs.csv")


def test_particles_group_shared_conversations_and_near_repeats(data_dir):
    pairs = datasets.particles()
    assert Counter(pair.extra["word"] for pair in pairs) == {"just": 60, "only": 60, "not": 60}
    group = {pair.id: pair.group for pair in pairs}
    assert group["only_1602"] == group["not_1602"] == group["only_3302"]
    assert group["just_e_6664"] == group["just_e_11908"]
    assert len(set(group.values())) == 170


def test_particle_ratings_have_the_published_means(data_dir):
    ratings = datasets.particle_ratings()
    assert (len(ratings), ratings["rater"].nunique()) == (2160, 9)
    means = ratings.groupby("word")["value"].mean().round(3).to_dict()
    assert means == {"not": 6.344, "just": 5.661, "only": 5.081, "control": 6.874}


def test_blimp_is_read_by_paradigm(data_dir):
    pairs = datasets.blimp("anaphor_gender_agreement")
    assert (len(pairs), pairs[0].kind, pairs[0].extra["UID"]) == (1000, "sentence", "anaphor_gender_agreement")
    with pytest.raises(InputError, match="Choose from: anaphor_gender_agreement"):
        datasets.blimp("unknown")


def test_polysemy_matches_the_reference(data_dir, shared):
    reference = pd.read_csv(shared / "reference/similarity_gpt2.csv", dtype={"id": str})
    frame = datasets.polysemy().to_frame()
    assert frame[["id", "word"]].to_numpy().tolist() == reference[["id", "word"]].to_numpy().tolist()
    assert frame["human"].tolist() == pytest.approx(reference["human"].tolist(), abs=1e-6)
    assert frame.sort_values("human")["class"].tolist() == ["Q1"] * 64 + ["Q2"] * 63 + ["Q3"] * 63 + ["Q4"] * 64


def test_polysemy_keeps_synthetic_ratings_apart_from_those_of_people(data_dir):
    pairs = datasets.polysemy(controls=True)
    assert pairs[:254] == datasets.polysemy()
    controls = Counter((pair.extra["class"], pair.extra["synthetic"], pair.human) for pair in pairs[254:])
    assert controls == {("homonym", "0.01", None): 15, ("same sense", "1", None): 10}


def test_every_published_set_has_its_licence():
    licences = datasets.licences().set_index("name")["licence"]
    assert set(licences.index) == {"particles", "particle_ratings", "polysemy", "blimp", "dailydialog"}
    assert licences["particle_ratings"] == "GPL-3.0"


@pytest.mark.filterwarnings("error")
def test_the_samples_read_without_a_warning():
    assert [len(datasets.ioi()), len(datasets.dialogues()), len(datasets.facts())] == [32, 12, 24]
    words = datasets.word_senses()
    assert (len(words.filter(same=True)), len(words.filter(same=False))) == (12, 12)
    assert len({pair.group for pair in words}) == 12
