"""A name loads the model that it stands for, with all of its own weights, or is refused."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import interp
from interp.loading import Recipe
from tests import tiny
from tests.backend.test_loading import TEXT, adapted, logits_of


def assert_is(model, network):
    run = model.run(TEXT)
    torch.testing.assert_close(run.logits, logits_of(network, run.ids), atol=1e-4, rtol=0)


def saved(network, folder, family="llama"):
    network.save_pretrained(folder)
    tiny.original(family)[1].save_pretrained(folder)
    return folder


def rewrite_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def rewrite_weights(file, change):
    save_file(change(load_file(file)), file, {"format": "pt"})


def without(part):
    return lambda weights: {key: weight for key, weight in weights.items() if part not in key}


def with_another_head(kind, family):
    return kind.from_pretrained(tiny.folder(family))


def tiny_bert(kind):
    return kind.from_config(hf.BertConfig(vocab_size=len(tiny.original("llama")[1]), **tiny.SHAPE))


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["gpt2", "gpt2-small", "pythia-70m", "gelu-1l", "NeelNanda/GELU_1L512W_C4_Code"])
def test_a_folder_that_is_named_like_another_model_gives_its_own(name, here):
    shutil.copytree(tiny.folder("llama"), name)
    model = interp.load(name)
    assert_is(model, tiny.original("llama")[0])
    assert model.name == name
    assert model.bridge.tokenizer.get_vocab() == tiny.original("llama")[1].get_vocab()


def test_a_worker_finds_the_folder_from_another_working_directory(here, monkeypatch):
    shutil.copytree(tiny.folder(), "gpt2-small")
    shutil.copytree(tiny.folder(seed=1), "other/gpt2-small")
    model = interp.load(Path("gpt2-small"))
    monkeypatch.chdir("other")
    assert_is(interp.Model(Recipe.for_runner(model._runner).load()), tiny.original()[0])


def test_a_name_that_cannot_mean_what_it_says_is_refused(here):
    with pytest.raises(interp.InputError, match="there is no folder"):
        interp.load(Path("gpt2"))
    Path("gpt2").mkdir()
    with pytest.raises(interp.InputError, match=r"has no config\.json.*on the hub"):
        interp.load("gpt2")
    with pytest.raises(interp.InputError, match='has no revision "step1000"'):
        interp.load(tiny.folder(), revision="step1000")


def test_a_path_is_refused_with_its_true_cause_and_may_start_at_home(here, monkeypatch):
    shutil.copytree(tiny.folder(), "run/checkpoint-500")
    for name, message in {
        "run": "one of the folders in it, such as .*checkpoint-500",
        "run/checkpoint-500/model.safetensors": "it is a file",
        "./run/checkpoint-600": "there is no folder",
    }.items():
        with pytest.raises(interp.InputError, match=message):
            interp.load(name)
    monkeypatch.setenv("HOME", str(here))
    assert_is(interp.load("~/run/checkpoint-500"), tiny.original()[0])


def test_a_folder_that_holds_two_sets_of_weights_is_refused(tmp_path):
    saved(tiny.random_network("llama", seed=1), tmp_path)
    (later := tiny.random_network("llama")).save_pretrained(tmp_path, max_shard_size="50KB")
    with pytest.raises(interp.InputError, match="two sets of weights"):
        interp.load(tmp_path)
    # Saved as one file again, it loses its shards but keeps their index.
    later.save_pretrained(tmp_path)
    assert_is(interp.load(tmp_path), later)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.original()[0].save_pretrained(tmp_path)
    with pytest.raises(interp.InputError, match="has no tokenizer"):
        interp.load(tmp_path)
    assert_is(interp.load(tmp_path, tokenizer=tiny.original()[1]), tiny.original()[0])


def test_an_adapters_base_is_the_folder_of_that_name_and_a_doubt_is_refused(here, monkeypatch):
    shutil.copytree(tiny.folder("llama"), "runs/pythia-70m")
    (network := adapted("llama")).save_pretrained("runs/adapter")
    rewrite_json(here / "runs/adapter/adapter_config.json", base_model_name_or_path="pythia-70m")
    with pytest.raises(interp.InputError, match=r"may mean .*pythia-70m or the model on the hub"):
        interp.load("runs/adapter")
    monkeypatch.chdir("runs")
    assert_is(interp.load("adapter"), network)
    shutil.copytree(tiny.folder("llama", seed=1), "adapter", dirs_exist_ok=True)
    with pytest.raises(interp.InputError, match="may mean the weights that are saved with it"):
        interp.load("adapter")


@pytest.mark.parametrize("family", ["llama", "neox"])
@pytest.mark.parametrize("kind", [hf.AutoModel, hf.AutoModelForSequenceClassification])
def test_a_checkpoint_without_its_head_is_refused_however_it_comes(kind, family, tmp_path):
    folder = saved(network := with_another_head(kind, family), tmp_path, family)
    for source in (folder, network, hf.AutoModelForCausalLM.from_pretrained(folder)):
        with pytest.raises(interp.InputError, match="no language-model head"):
            interp.load(source)


def test_tied_embeddings_are_the_head_of_a_bare_model_but_not_of_a_reward_model(tmp_path):
    bare = saved(with_another_head(hf.AutoModel, "gpt2"), tmp_path / "bare", "gpt2")
    assert_is(interp.load(bare), tiny.original()[0])
    reward = saved(with_another_head(hf.AutoModelForSequenceClassification, "gpt2"), tmp_path / "reward", "gpt2")
    with pytest.raises(interp.InputError, match="saved as a GPT2ForSequenceClassification"):
        interp.load(reward)
    assert_is(interp.load(hf.AutoModelForCausalLM.from_pretrained(reward)), tiny.original()[0])


@pytest.mark.parametrize(
    ("family", "part", "message"),
    [
        ("llama", "lm_head", "no language-model head.*lm_head.weight"),
        ("gpt2", "h.1.mlp.c_fc.bias", "lacks weights.*h.1.mlp.c_fc.bias"),
        ("gpt2", "wte", "lacks weights"),
        ("qwen3_moe", "layers.1.mlp.experts.2.up_proj", "missing|do not fit"),
    ],
)
def test_a_checkpoint_that_lacks_a_weight_is_refused(family, part, message, tmp_path):
    shutil.copytree(tiny.folder(family), tmp_path, dirs_exist_ok=True)
    rewrite_weights(tmp_path / "model.safetensors", without(part))
    with pytest.raises(interp.InputError, match=message):
        interp.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 40}, r"has the shape \[32, 48\], where the config asks for \[32, 40\]"),
        ({"num_hidden_layers": 4}, "lacks weights.*layers.3"),
        ({"num_hidden_layers": 2}, "would leave out model.layers.2"),
        ({"attention_bias": False}, "would leave out .*k_proj.bias"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(changes, message, tmp_path):
    shutil.copytree(tiny.folder("llama", attention_bias=True), tmp_path, dirs_exist_ok=True)
    rewrite_json(tmp_path / "config.json", **changes)
    with pytest.raises(interp.InputError, match=message):
        interp.load(tmp_path)


def test_weights_for_other_tasks_may_go_unused_and_a_file_that_is_cut_short_is_refused(tmp_path):
    shutil.copytree(tiny.folder(), tmp_path, dirs_exist_ok=True)
    unused = {key: torch.ones(1) for key in ("v_head.summary.weight", "transformer.h.0.attn.masked_bias")}
    rewrite_weights(file := tmp_path / "model.safetensors", lambda weights: weights | unused)
    assert_is(interp.load(tmp_path), tiny.original()[0])
    start = file.read_bytes()[:-100]
    file.unlink()
    file.write_bytes(start)
    with pytest.raises(interp.InputError, match="damaged"):
        interp.load(tmp_path)


def test_a_masked_model_needs_all_its_weights_too(tmp_path):
    classifier = saved(tiny_bert(hf.AutoModelForSequenceClassification), tmp_path / "classifier")
    for source in (classifier, hf.AutoModelForMaskedLM.from_pretrained(classifier)):
        with pytest.raises(interp.InputError, match="no language-model head"):
            interp.load(source)
    whole = saved(tiny_bert(hf.AutoModelForMaskedLM), tmp_path / "whole")
    rewrite_weights(whole / "model.safetensors", without("layer.1.output.dense.weight"))
    with pytest.raises(interp.InputError, match="lacks weights"):
        interp.load(whole)
    rewrite_json(whole / "config.json", intermediate_size=40)
    with pytest.raises(interp.InputError, match="do not fit its config"):
        interp.load(whole)


def test_an_adapter_needs_all_its_weights_and_a_whole_language_model(tmp_path):
    adapted("llama").save_pretrained(folder := tmp_path / "adapter")
    config = folder / "adapter_config.json"
    rewrite_json(config, r=4)
    with pytest.raises(interp.InputError, match="size mismatch"):
        interp.load(folder)
    rewrite_json(config, r=8)
    rewrite_weights(folder / "adapter_model.safetensors", without("layers.1.self_attn.q_proj"))
    with pytest.raises(interp.InputError, match="missing adapter keys"):
        interp.load(folder)
    bare = saved(with_another_head(hf.AutoModel, "llama"), tmp_path / "bare")
    rewrite_json(config, base_model_name_or_path=str(bare))
    with pytest.raises(interp.InputError, match="no language-model head"):
        interp.load(folder)
    classifier = with_another_head(hf.AutoModelForSequenceClassification, "llama")
    peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "reward")
    with pytest.raises(interp.InputError, match="gives labels or scores"):
        interp.load(tmp_path / "reward")


@pytest.mark.parametrize("head", [torch.nn.Identity(), torch.nn.Linear(32, 2)])
def test_a_model_in_memory_whose_head_gives_no_tokens_is_refused(head):
    network = tiny.random_network("llama")
    network.lm_head = head
    with pytest.raises(interp.InputError, match="does not give a logit for each"):
        interp.load(network, tokenizer=tiny.original("llama")[1])


def test_a_model_in_memory_without_values_is_refused():
    with pytest.raises(interp.InputError, match="has no values for"):
        interp.load(tiny.random_network("llama").to("meta"), tokenizer=tiny.original("llama")[1])
