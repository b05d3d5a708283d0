import socket
import subprocess
import sys

import pytest

import interp
from interp.explorer.app import address_of, build, listen
from tests import tiny

pytest.importorskip("dash")


def test_the_server_listens_on_this_machine_alone_and_under_its_own_name():
    app = build(tiny.model())
    with listen(app, 0) as server:
        assert server.socket.getsockname() == ("127.0.0.1", server.port)
    client, page = app.server.test_client(), address_of(app, 8050).removeprefix("http://127.0.0.1:8050")
    assert client.get(page, headers={"Host": "127.0.0.1:8050"}).status_code == 200
    assert client.get(page, headers={"Host": "elsewhere.invalid"}).status_code == 400


def test_a_taken_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(interp.InputError, match="another port"):
        interp.explore(tiny.model(), port=taken.getsockname()[1])


def test_a_models_name_an_empty_folder_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    with pytest.raises(interp.InputError, match=r"interp\.load\('gpt2'\)"):
        interp.explore("gpt2")
    with pytest.raises(interp.InputError, match="no saved result"):
        interp.explore(tmp_path)
    monkeypatch.setitem(sys.modules, "dash", None)
    with pytest.raises(interp.InputError, match=r"install .\.\[explore\]"):
        interp.explore(tmp_path)


def test_saved_results_are_reported_and_browsed_without_torch(tmp_path):
    interp.score(tiny.model(), interp.datasets.ioi()[:2], out=tmp_path)
    script = """
import sys, interp, interp.explorer.app as app
interp.report(sys.argv[1])
print("dash" in sys.modules)
app.build(sys.argv[1])
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["False"] * 2


@pytest.mark.parametrize(
    "record",
    [
        {"clean": "a b", "corrupt": "a c", "answer": ["x", "é"], "s.clean": "b", "s.corrupt": "c"},
        {"clean": "a b", "corrupt": "a c", "answer": "1", "foil": "2", "join": ""},
        {"clean": "a 1", "corrupt": "a 2", "answer": "3", "foil": ".", "join": " "},
        {"clean": "a b", "corrupt": "a c", "answer": "x", "join": "\n"},
        {"context": ["Hi.", "Hello."], "clean": "a b", "corrupt": "a", "followup": "Yes."},
        {"clean": "a b", "corrupt": "a c"},
        {"context": ["Hi.", "Hello."], "clean": "a b", "prefill": "I think", "answer": "so"},
        {"context": [], "clean": "a b", "corrupt": "a c", "prefill": "I", "corrupt_prefill": "We", "answer": "so"},
    ],
)
def test_editing_one_text_of_a_picked_pair_keeps_the_others(record):
    from interp.explorer.form import field_texts, kind_of, record_of

    pair = interp.read_pairs([record])[0]
    assert interp.read_pairs([record_of(kind_of(pair), field_texts(pair), pair)])[0] == pair
    edited = interp.read_pairs([record_of(kind_of(pair), field_texts(pair) | {"clean": "a d"}, pair)])[0]
    assert (edited.clean, edited.corrupt) == ("a d", "a d" if pair.single else pair.corrupt)
    for name in ("kind", "single", "answers", "foils", "join", "context", "followup", "prefills"):
        assert getattr(edited, name) == getattr(pair, name)
