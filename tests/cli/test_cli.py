import inspect
import os
import subprocess
import sys
import weakref
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import typer
from safetensors.numpy import save_file

import interp
from interp import cli
from interp.cli.demo import _journey
from interp.cli.inputs import CHAT, READER_FLAGS, SAMPLED
from tests import tiny
from tests.every_probe import RATED, RATINGS
from tests.items import DIALOGUES, IOI, PROMPTS, WORDS, design, design_rows


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command line in a scratch folder, with MODEL for a tiny model, and gives its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(interp, "load", cache(interp.load), raising=False)
    for name, items in {
        "prompts": PROMPTS,
        "ioi": IOI[:4],
        "one": PROMPTS[:1],
        "talk": DIALOGUES[:4],
        "words": WORDS[:4],
    }.items():
        items.save(f"{name}.csv")

    def call(line):
        monkeypatch.setattr(
            sys, "argv", ["interp", *(str(tiny.folder("llama")) if word == "MODEL" else word for word in line.split())]
        )
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_help_answers_without_torch():
    code = "import sys, interp.cli\ntry: interp.cli.main()\nfinally: print({'torch', 'dash'} & set(sys.modules))"
    output = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert "sweep" in output
    assert output.endswith("set()\n")


@pytest.mark.parametrize("reader", sorted(set(READER_FLAGS) - {"read_items"}))
def test_every_option_of_a_reader_is_a_flag(reader):
    options = list(inspect.signature(getattr(interp, reader)).parameters)[1:]
    assert {flag.name for flag in READER_FLAGS[reader] if flag not in SAMPLED + CHAT} - {"where", "to_blanks"} == set(
        options
    )


def test_flags_read_a_file_or_a_text_as_chats(run):
    Path("asks.txt").write_text("name a city\nName a colour\n")
    assert run("collect asks.txt --model MODEL --layer 1 --system Short --prefill Sure --out chats")[0] == 0
    expected = interp.chat(["name a city", "Name a colour"], "Short", "Sure")
    assert interp.open_result("chats").records() == [item.record() for item in expected]
    assert "Chats were put in the model's chat template" in run("logit-lens Rain? --model MODEL --as-chat")[1]
    assert "Did you mean --as-chat?" in run("score prompts.csv --model MODEL --chat")[2]


def test_the_explorer_gets_its_texts(run, monkeypatch):
    calls = []
    monkeypatch.setattr(interp, "explore", lambda *_, **options: calls.append(options), raising=False)
    assert run("explore --model MODEL --texts texts.txt")[0] == 0
    assert calls[0]["texts"] == Path("texts.txt")
    assert "--texts does nothing here" in run("explore . --texts texts.txt")[2]


def test_the_flag_that_a_refusal_names_reads_quotes_as_text(run):
    Path("said.tsv").write_text('clean\tcorrupt\n"Stop," she said.\t"Go," she said.\n')
    assert "--quotes text" in run("score said.tsv --model MODEL")[2]
    assert run("score said.tsv --model MODEL --quotes text --out said")[0] == 0
    assert interp.open_result("said").items()["clean"].tolist() == ['"Stop," she said.']


def test_advice_names_the_command_and_not_a_reader_of_pythons(run):
    Path("marked.csv").write_text("item,condition,sentence\n1,a,The key / is\n1,b,The keys / is\n")
    assert 'If that divides regions, pass --split "/".' in run("surprisal marked.csv --model MODEL")[2]


def test_a_command_prints_the_summary_and_saves_what_python_gives(run):
    status, output, _ = run(
        "sweep prompts.csv --model MODEL --site head --site mlp_out --layer 0-1 --at last "
        "--direction necessity --out here"
    )
    expected = interp.sweep(
        tiny.model("llama"), PROMPTS, ["head", "mlp_out"], layers=[0, 1], at="last", direction="necessity"
    )
    assert status == 0
    assert expected.finding() in output
    pd.testing.assert_frame_equal(pd.read_parquet("here/table.parquet"), expected.table, atol=1e-5)


def test_a_command_says_what_was_run_or_names_the_command_that_does(run):
    expected = interp.score(tiny.model("llama"), interp.read_pairs("prompts.csv"))
    assert f"What was run: {expected.paragraph()}" in run("score prompts.csv --model MODEL")[1]
    hint = run("score prompts.csv --model MODEL --out here")[1].rpartition("interp ")[2]
    assert run(hint)[:2] == (0, expected.describe() + "\n")
    assert run("describe nowhere")[0] == 2


def test_vectors_come_from_files_and_a_probe_from_a_script(run):
    vector = np.random.default_rng(0).normal(size=32).astype(np.float32)
    np.save("v.npy", vector)
    save_file({"any name": vector}, "v.safetensors")
    model, site = tiny.model("llama"), "prompts.csv --model MODEL --site mlp_out.1"
    edits = {
        "--add v.npy --scale -1 --scale 2": {"replace_with": interp.Add(vector, [-1, 2])},
        "--remove v.safetensors": {"replace_with": interp.Remove(vector)},
        "--set v.npy": {"replace_with": vector},
        "--source-layer 0 --source-at last": {"source": interp.Source(layer=0, at="last")},
    }
    for flags, options in edits.items():
        assert interp.patch(model, PROMPTS, "mlp_out.1", **options).finding() in run(f"patch {site} {flags}")[1]
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    for flags, message in {
        "--add objects.npy": "Cannot read",
        "--add v.npy --set v.npy": "one edit",
        "--scale 2": "--add",
    }.items():
        assert message in run(f"patch {site} {flags}")[2]
    Path("texts.txt").write_text("Dan went\nLaura gave a ring\n")
    Path("mine.py").write_text("def size(model, chunk): return [{'id': p.id, 'x': len(p.clean)} for p in chunk]")
    assert "The mean of x is 12.5" in run("run-probe mine.py:size texts.txt --model MODEL --value x")[1]
    assert "no site steered" in run("generate texts.txt --model MODEL --max-tokens 2")[1]
    assert run("collect texts.txt --model MODEL --site head --layer 1 --out found")[0] == 0
    assert interp.open_result("found")["head", 1].shape == (2, 4, 8)


@pytest.mark.slow
def test_every_other_command_runs(run):
    pd.DataFrame(RATINGS).to_csv("ratings.csv", index=False)
    Path("texts.txt").write_text("Dan went to the store\n\nLaura gave a ring\n")
    Path("corpus.txt").write_text("Hi . __eou__ I just left . __eou__ Why ? __eou__\nIt is just so . __eou__\n")
    lines = {
        "tokens prompts.csv --model MODEL": "position_clean",
        "score talk.csv --model MODEL --no-chat --out labels": "followup",
        "score talk.csv --model MODEL --surprisal --out chat": "Saved in chat",
        "score dataset:ioi --model MODEL --dry-run": "32 cells",
        "patch prompts.csv --model MODEL --site head.1.2 --site mlp_out.0@last": "head.1.2 and mlp_out.0@last",
        "sample talk.csv --model MODEL -n 2 --max-tokens 3": "advantage",
        "localize talk.csv --model MODEL --site attn_out --k 1 --out found": "held-out",
        "transfer --found a=found --on b=talk.csv --model MODEL": "tried on b",
        "path-patch prompts.csv --model MODEL --receiver q.2.0": "largest effect",
        "path-patch prompts.csv --model MODEL --receiver logits --sender mlp_out": "mlp_out",
        "circuit ioi.csv --model MODEL --edges 10 --out circuit": "held-out gap",
        "circuit ioi.csv --held-out prompts.csv --model MODEL --level node --nodes 3 --at last": "nodes",
        "export-circuit circuit circuit.json --mib --size 5": "circuit.json",
        "check-circuit one.csv --model MODEL --circuit circuit.json --out checked": "circuit of 5 edges",
        "check-circuit one.csv --model MODEL --circuit circuit --size 2": "circuit of 2 edges",
        "check-circuit one.csv --model MODEL --circuit head.1.1 --circuit mlp.0": "circuit of 2 nodes",
        "table checked members": "receiver",
        "table checked areas": "CMD",
        "logit-attribution one.csv --model MODEL": "direct effect",
        "trace dataset:facts --model MODEL --all-prompts --draws 1 --layer 0": "subject",
        "steer prompts.csv --model MODEL --site mlp_out.1 --every-step": "at every later token",
        "generate prompts.csv --model MODEL --site mlp_out.1 --max-tokens 2": "unsteered",
        "similarity words.csv --model MODEL --reading joint --correction centre": 'the correction "centre"',
        "rate words.csv --model MODEL --max-tokens 2": "0 of 4 ratings",
        "anisotropy texts.txt --model MODEL --pairs 10": "mean cosine",
        "mine corpus.txt --word just --out mined.csv": "Wrote 1 pairs",
        "agreement ratings.csv --scores chat=chat": "ICC",
        "compare labels chat": "difference",
        "score talk.csv --model MODEL --by word --where word=only --where word=not": "word      span",
        "logit-lens prompts.csv --where id=longer --model MODEL": "logit_lens on",
        "attention Quentin --layer 1 --head 0 --model MODEL": "attention on",
        "mine corpus.txt --word just=only --out replaced.csv": "Wrote 1 pairs",
        "similarity words.csv --model MODEL --reading joint --out senses": "Saved in senses",
        "table chat words --csv words-out.csv": "rows to words-out.csv",
        "table chat summary --by word": "followup",
        "combine labels own=chat --by rendering": "By accuracy",
        "report .": "report.html",
    }
    failures = []
    for line, expected in lines.items():
        status, output, errors = run(line)
        if status != 0 or expected not in output:
            failures.append(f"{line} should print {expected!r}:\n{output}{errors}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score missing.csv --model MODEL", "missing.csv"),
        ("score words.csv --model MODEL", "clean"),
        ("sweep prompts.csv --model MODEL --site heads", "resid_pre"),
        ("sweep prompts.csv --model MODEL --layer two", "not a layer"),
        ("sweep prompts.csv --model MODEL --layer 2-1", "run backwards"),
        ("localize ioi.csv --model MODEL --seed -1", "--seed must be"),
        ("score prompts.csv --model MODEL --device cpu:x", "no device"),
        ("score prompts.csv --model MODEL --bos-token nothing", "not one token"),
        ("patch prompts.csv --model MODEL", "--site"),
        ("score prompts.csv --model MODEL --columns clean", "OURS=THEIRS"),
        ("score prompts.csv --model MODEL --out talk.csv", "Cannot write"),
        ("score prompts.csv --model ./no/such/folder", "Cannot load"),
        ("score words.csv --model MODEL", 'as in --columns "clean=its name in the file"'),
        ("score talk.csv --model MODEL --top 3", "--top chooses among sampled responses"),
        ("score talk.csv --model MODEL --where word", "COLUMN=VALUE"),
        ("surprisal dataset:garden_paths --model MODEL --window 4 --stride 4", "--stride must be"),
        ("logit-lens prompts.csv --model MODEL", "--where id=longer"),
        ("mine talk.csv --word just --out talk.csv", "already there"),
        ("score prompts.csv --model MODEL --revision a --revision=b", "--revision is given 2 times"),
        ("score prompts.csv --model MODEL --chat --no-chat", "--chat or --no-chat is given 2 times"),
        ("sweep prompts.csv --model MODEL --basis 1=a.npy --basis 01=b.npy", "twice for layer 1"),
        ("explore --model MODEL --where word=only", "--where is for a pair file"),
    ],
)
def test_a_mistake_exits_2_with_one_message(run, line, message):
    status, output, errors = run(line)
    assert (status, output, errors.count("Error: ")) == (2, "", 1)
    assert message in errors


def test_every_flag_that_takes_one_value_is_refused_a_second():
    tried = set()
    for command in typer.main.get_command(cli.app).commands.values():
        for option in command.params:
            if option.opts[0].startswith("-") and not option.multiple:
                flag = option.opts[0]
                words = [flag, flag] if option.is_flag else [flag, "1", option.opts[-1], "2"]
                with pytest.raises(interp.InputError, match=f"{flag} .*is given 2 times"):
                    command.make_context(command.name, words)
                tried.add(flag)
    assert {"--revision", "--model", "--at", "--out", "--port", "--csv"} <= tried


def test_the_demo_names_every_layer_from_the_first():
    effects = {(0, 3): 2, (0, 5): 0, (1, 3): -2, (1, 5): 1, (2, 3): 0, (2, 5): 1}
    rows = [(layer, position, f" t{position}", effect) for (layer, position), effect in effects.items()]
    summary = pd.DataFrame(rows, columns=["layer", "position", "token", "effect"]).convert_dtypes()
    assert _journey(SimpleNamespace(summary=lambda: summary)).endswith(
        '"t3" (position 3) in layers 0 to 1, then at "t5" (position 5) in layer 2.'
    )


def test_the_demo_says_what_it_found_and_writes_figures(run):
    status, output, _ = run("demo --model MODEL")
    assert status == 0
    assert "The difference sits mostly at" in output
    assert output.count("as the model saw it") == 5
    assert len(list(Path("interp-demo").glob("*/figure.html"))) == 5
    assert Path("interp-demo/report.html").exists()


def test_check_says_the_route_and_the_sites(run):
    status, output = run("check MODEL")[:2]
    assert status == 0
    assert "It takes replay" in output
    assert "no mixture of experts" in output


def test_several_models_and_files_give_one_table_with_one_model_held_at_a_time(run, monkeypatch):
    expected = interp.score(tiny.model("gpt2"), IOI[:4]).table
    held = []

    def load(name):
        assert not any(reference() for reference in held)
        held.append(weakref.ref(model := interp.loading.load(name)))
        return model

    monkeypatch.setattr(interp, "load", load)
    line = f"score prompts.csv ioi.csv --model MODEL --model {tiny.folder('gpt2')} --out all"
    status, output, errors = run(line)
    assert status == 0, errors
    table = interp.open_result("all").table
    rows = table.query("model == 'gpt2' and file == 'ioi'").reset_index(drop=True)
    pd.testing.assert_frame_equal(rows[expected.columns], expected, atol=1e-4)
    assert len(table.drop_duplicates(["model", "file"])) == len(interp.open_result("all").figure().data) * 2 == 4
    assert run(line)[:2] == (0, output)


def test_the_further_tables_of_word_senses_are_printed(run):
    RATED.save("rated.csv")
    assert run("similarity rated.csv --model MODEL --out cosines")[0] == 0
    assert run("rate rated.csv --model MODEL --method expectation --out rated")[0] == 0
    assert "model rating with people" in run("table cosines three_way --ratings rated --readout final")[1]
    assert "echo" in run("table cosines held-out")[1]
    assert "needs --ratings" in run("table cosines three_way")[2]
    assert 'no table "contrast"' in run("table cosines contrast")[2]


def test_a_column_is_left_out_and_a_language_is_named_with_flags(run):
    Path("reading.csv").write_text("sentence,Question,Answer\nDan went.,Did he go?,1\n")
    assert "pass --columns answer=None" in run("score reading.csv --model MODEL")[2]
    status, shown, error = run("score reading.csv --model MODEL --columns answer=None")
    assert status == 0 and "Dan went." in shown, error
    Path("german.txt").write_text("Er denkt an nur dich . __eou__ Ja .")
    assert run("mine german.txt --word nur --language de --out german.csv")[0] == 0
    assert interp.read_pairs("german.csv")[0].corrupt == "Er denkt an dich."


def test_a_saved_table_is_printed_as_latex_or_markdown(run):
    summary = interp.score(tiny.model("llama"), PROMPTS, out="scores").summary()
    assert run("table scores --latex")[1] == interp.to_latex(summary)
    assert run("table scores --markdown")[1] == interp.to_markdown(summary)
    assert "only one of" in run("table scores --latex --csv scores.csv")[2]


DESIGN = "design.csv --split / --factor grammar --factor attractor"


def test_ratings_get_their_conditions_from_the_lists_and_are_set_beside_one_region(run):
    lists = design().lists(out="lists.csv")
    raters = [lists[["list", "item"]].assign(rater=f"{copy}" + lists["list"].astype(str)) for copy in "ab"]
    ratings = pd.concat(raters).assign(value=np.random.default_rng(0).integers(1, 8, 2 * len(lists)))
    ratings.to_csv("ratings.csv", index=False)
    scores = {"tiny": interp.surprisal(tiny.model(), design(), out="tiny")}
    status, _, error = run("agreement ratings.csv --scores tiny=tiny --lists lists.csv --region 3 --out people")
    assert status == 0, error
    expected = interp.agreement(interp.read_ratings(ratings, lists=lists), scores, region="verb")
    np.testing.assert_allclose(interp.open_result("people").table["value"], expected.table["value"])


def test_the_columns_of_wide_ratings_are_named_with_a_flag(run):
    Path("wide.csv").write_text("rater,age,cat,dog\nr1,31,2,6\nr2,45,3,7\n")
    status, _, error = run("agreement wide.csv --wide cat --wide dog --out people")
    assert status == 0, error
    assert interp.open_result("people").table.set_index("id")["human"].to_dict() == {"cat": 2.5, "dog": 6.5}


def test_a_design_goes_from_its_file_to_lists_and_to_a_curve_over_numbered_models(run):
    pd.DataFrame(design_rows()).to_csv("design.csv", index=False)
    assert run(f"lists {DESIGN} --seed 2 --out lists.csv")[1] == "Wrote 4 lists of 8 texts to lists.csv.\n"
    assert pd.read_csv("lists.csv")["text"].tolist() == design().lists(seed=2)["text"].tolist()

    models = f"--model 1000={tiny.folder(seed=1)} --model 20={tiny.folder()} --across step"
    status, shown, error = run(f"surprisal {DESIGN} --measure 3 {models} --out steps")
    assert status == 0 and "In order of step" in shown, error
    assert run("table steps effects --region 3 --csv effects.csv")[0] == 0
    expected = interp.surprisal(tiny.model(), design()).effects("verb")
    np.testing.assert_allclose(pd.read_csv("effects.csv").query("step == 20").estimate, expected.estimate, atol=1e-4)
    assert run("figure steps plot.html --kind interaction --region 3")[0] == 0
    assert "step 1000" in Path("plot.html").read_text("utf-8")
    assert "already there" in run("figure steps plot.html")[2]


def test_a_map_is_coloured_by_a_column(run):
    assert run("collect talk.csv --model MODEL --site resid_post --layer 1 --out vectors")[0] == 0
    assert run("figure vectors map.html --kind map --by word")[0] == 0
    assert run("table vectors coordinates --csv points.csv")[0] == 0
    np.testing.assert_allclose(pd.read_csv("points.csv")["pc1"], interp.open_result("vectors").coordinates()["pc1"])


def test_a_saved_result_is_run_again_on_its_own_model_or_another(run):
    assert run("patch prompts.csv --model MODEL --site mlp_out.1 --out first")[0] == 0
    assert "equal the saved ones" in run("rerun first")[1]
    assert "differs from the saved value" in run(f"rerun first --model {tiny.folder()} --out second")[1]
    assert "is for another model" in run("rerun first --dtype bfloat16")[2]
