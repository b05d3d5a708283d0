"""Every flag, defined once. A flag that is not given leaves the Python default in force."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.markup import escape

from interp.errors import InputError

MODEL = (
    "model",
    "device",
    "dtype",
    "revision",
    "chat",
    "bos",
    "bos_token",
    "engine",
    "device_map",
    "trust_remote_code",
    "masking",
)
FILE = ("columns", "encoding", "quotes")
JOB = ("out", "workers", "address", "dry_run")

# name: (type, help, and the flag where it is not the name)
FLAGS: dict[str, tuple[Any, ...]] = {
    "model": (str, "A hub id or a folder."),
    "models": (list[str], "A hub id or a folder. Several give one table.", "--model"),
    "masking": (str, "What a masked model has hidden as a token is scored: the rest of its word, or only that token."),
    "device": (str, "cuda, mps or cpu. By default, the best there is."),
    "dtype": (str, "float32, bfloat16 or float16."),
    "revision": (str, "A branch, tag or commit of the model."),
    "chat": (bool, "Render dialogues with the chat template. By default, if there is one.", "--chat/--no-chat"),
    "bos": (bool, "Start plain text with a BOS. By default, if there is one.", "--bos/--no-bos"),
    "bos_token": (str, "The token to start plain text with, in place of the tokenizer's BOS."),
    "engine": (str, "auto, replay or plain."),
    "device_map": (str, "Spread the model over devices: auto."),
    "trust_remote_code": (bool, "Run the model's own code from the hub.", "--trust-remote-code"),
    "columns": (list[str], "OURS=THEIRS, for a column with another name; NAME=None leaves one out. Repeats."),
    "encoding": (str, "The file's encoding, if it is not UTF-8."),
    "language": (str, "The corpus's language, such as en or de. Only in English is a/an repaired."),
    "quotes": (str, "With text, the quotes in a CSV or TSV file are part of its texts. By default, csv."),
    "join": (str, 'What joins a prompt and its answer, or two pieces: a space, or "".'),
    "where": (list[str], "COLUMN=VALUE: keep only those items. Repeats."),
    "regions": (list[str], "A column that is a region, or with --split a name for one. Repeats, in order.", "--region"),
    "split": (str, 'The mark between the regions of whole sentences, such as "/".'),
    "top": (int, "Of sampled responses: keep so many of the highest advantage."),
    "per_item": (int, "Of sampled responses: keep so many of each item."),
    "sampled_from": (str, "Of sampled responses: keep those to the clean side, as by default, or to the corrupt one."),
    "labels": (Path, "A file of T and F labels, like WiC's."),
    "out": (Path, "Save here, and resume from here."),
    "workers": (int, "Processes to share the items among, on Ray."),
    "address": (str, "The Ray cluster to join."),
    "dry_run": (bool, "Only estimate the cells, time and memory.", "--dry-run"),
    "seed": (int, "The seed of every random choice."),
    "surprisal": (bool, "Also save each token's and each word's surprisal.", "--surprisal"),
    "sites": (
        list[str],
        "A kind of site, such as head; to patch or steer, one site, such as head.9.9 or pattern.6[subject]. Repeats.",
        "--site",
    ),
    "layers": (list[str], "A layer, or a range such as 3-7. Repeat the flag for several. By default, all.", "--layer"),
    "at": (str, "each, all, prompt, answer, last, SPAN, SPAN:first, SPAN:last, or a position such as 4 or -2."),
    "direction": (str, "sufficiency (clean into corrupt) or necessity."),
    "replace_with": (str, "pair, zero, mean or resample; to steer, also shift."),
    "metric": (str, "logp, prob, prob_diff or kl."),
    "method": (
        str,
        "exact, attribution or integrated; to rate, beams, sampling or expectation; for a subspace, das, mean, "
        "probe or pca; for a circuit, integrated or learned.",
    ),
    "steps": (int, "Steps of integrated gradients."),
    "verify": (int, "Measure this many of the largest estimates exactly."),
    "window": (int, "Layers that each cell patches together; for surprisal, tokens that are read at once."),
    "stride": (int, "How far each window advances. By default, half of it."),
    "space_correction": (str, "space: count the chance that a word ends for that word.", "--correction"),
    "answer": (str, "Also follow this answer's first token."),
    "layer": (int, "The layer whose heads to show."),
    "heads": (list[int], "A head to show. Repeats. By default, all.", "--head"),
    "next_tokens": (int, "Also save this many of the likeliest next tokens."),
    "n": (int, "Distinct turns to draw from each side.", "--n", "-n"),
    "temperature": (float, "0 is greedy."),
    "top_p": (float, "The nucleus to sample from."),
    "top_k": (int, "Sample from this many tokens at most."),
    "max_tokens": (int, "New tokens at most."),
    "max_draws": (int, "Draws a side at most."),
    "k": (list[int], "How many sites to patch together. Repeats.", "--k", "-k"),
    "controls": (int, "Random sets to compare with."),
    "folds": (int, "How many folds."),
    "rank_by": (str, "effect or recovery."),
    "rank_on": (str, "all pairs, or the first of each item."),
    "interval": (str, "t, or the particle study's bootstrap."),
    "receivers": (list[str], "logits, or a site such as q.9.9. Repeats.", "--receiver"),
    "senders": (list[str], "head, attn_out or mlp_out. Repeats.", "--sender"),
    "span": (str, "The span that gets the noise."),
    "noise": (float, "In standard deviations of the embeddings."),
    "draws": (int, "Draws of the noise."),
    "only_correct": (bool, "Keep only prompts that the model gets right.", "--only-correct/--all-prompts"),
    "edges": (list[int], "A circuit size to test, in edges. Repeats."),
    "nodes": (list[int], "With --level node: a circuit size to test, in heads and MLPs. Repeats."),
    "level": (str, "edge, or node for whole heads and MLPs."),
    "updates": (int, "Of the masks of --method learned."),
    "held_out": (str, "The pairs to test on. By default, half of the groups are set aside."),
    "circuit": (list[str], "A saved circuit's folder or a JSON file; or a site or an edge, A->B, which repeats."),
    "size": (int, "Take so many of the circuit's best members."),
    "subsets": (int, "How many subsets to take out."),
    "scale": (list[float], "How many times the vector or the shift to add. With --add it repeats, for each dose."),
    "add": (Path, "Add the vector in this .npy or .safetensors file."),
    "remove": (Path, "Project out the directions in this file."),
    "set": (Path, "Set the activation to the vector in this file."),
    "source_model": (str, "Take the patch's values from this model."),
    "source_layer": (int, "Take the patch's values from this layer."),
    "source_at": (str, "Take the patch's values from these positions."),
    "keys": (str, "For the site pattern: the tokens whose weights are edited, named as in --at."),
    "basis": (
        list[str],
        "An array's file, a folder of SAELens or sparsify, or RELEASE:ID; or LAYER=that, which repeats.",
    ),
    "rank": (int, "How many directions."),
    "label": (str, "The column that holds each item's class."),
    "epochs": (int, "Passes over the pairs. By default, until the loss settles."),
    "batch_size": (int, "Pairs a step."),
    "learning_rate": (float, "Adam's."),
    "places": (list[str], "last, SPAN, SPAN:first, SPAN:last or a position. Repeats.", "--at"),
    "pool": (str, "mean gives one vector an item."),
    "side": (str, "clean or corrupt."),
    "values": (list[str], "A column of the function's rows to average. Repeats.", "--value"),
    "by": (list[str], "A column to split the summary by, such as word. Repeats."),
    "chunk_size": (int, "How many items the function gets at once."),
    "every_step": (bool, "Also edit every token after the prompt.", "--every-step"),
    "reading": (list[str], "echo, blend (recommended), plain, joint, recall, generated, … Repeats."),
    "correction": (list[str], "none, centre, standardise or remove_top. Repeats."),
    "multi_token": (str, "For words of several tokens: mean, first, last or drop."),
    "prompt": (str, "Your own wording, with {word}, {first} and {second}."),
    "pairs": (int, "Random pairs of tokens to draw."),
    "generate": (int, "Read this many generated tokens, not the texts' own."),
}


def with_flags(*flags: str | inspect.Parameter) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these flags in place of its `**flags`. A shared flag is given by its name."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters += [shared_flag(flag) if isinstance(flag, str) else flag for flag in flags]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def shared_flag(name: str) -> inspect.Parameter:
    kind, text, *spellings = FLAGS[name]
    panel = "Model" if name in (*MODEL, "models") else "Running" if name in JOB else None
    flag = flag_parameter(name, kind, text, " ".join(spellings), panel)
    return flag.replace(default=flag.empty) if name in ("model", "models") else flag


def flag_parameter(
    name: str, kind: Any, text: str, spelling: str | None = None, panel: str | None = None
) -> inspect.Parameter:
    """Make the parameter from which Typer makes a flag. It is None if the flag is not given."""
    spellings = spelling.split() if spelling else [f"--{name.replace('_', '-')}"]
    option = typer.Option(*spellings, help=escape(text), show_default=False, rich_help_panel=panel)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def take(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these flags, or all, and return those that were given as Python arguments."""
    given = {name: value for name in names or list(flags) if (value := flags.pop(name, None)) is not None}
    if "columns" in given:
        mapped = named(given["columns"], "--columns OURS=THEIRS")
        given["columns"] = {ours: None if theirs in ("", "None") else theirs for ours, theirs in mapped.items()}
    if "layers" in given:
        given["layers"] = [layer for text in given["layers"] for part in text.split(",") for layer in _range(part)]
    for flag, argument in (("places", "at"), ("space_correction", "correction")):
        if flag in given:
            given[argument] = given.pop(flag)
    if "basis" in given:
        given["basis"] = _bases(given["basis"])
    if "bos_token" in given:
        if given.get("bos") is False:
            raise InputError("Give --bos-token or --no-bos, not both.")
        given["bos"] = given.pop("bos_token")
    if given.pop("every_step", False):
        given["steps"] = "every"
    return given


def named(entries: list[str], usage: str) -> dict[str, str]:
    if wrong := [entry for entry in entries if "=" not in entry]:
        raise InputError(f'"{wrong[0]}" has no "=". Write {usage}.')
    names = [entry.partition("=")[0] for entry in dict.fromkeys(entries)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'"{twice[0]}" is given twice. Write {usage} once for each.')
    return dict(entry.split("=", 1) for entry in entries)


def _bases(entries: list[str]) -> str | dict[int, str]:
    """Read the values of --basis, which are one name for all layers, or a LAYER=NAME for each layer."""
    by_layer: dict[int, str] = {}
    for entry in entries:
        match = re.fullmatch(r"(\d{1,4})=(.+)", entry)
        if match is None and len(entries) == 1:
            return entry
        if match is None:
            raise InputError("Give one --basis, or each as --basis LAYER=NAME.")
        if int(match[1]) in by_layer:
            raise InputError(f"--basis is given twice for layer {int(match[1])}. Give each layer one basis.")
        by_layer[int(match[1])] = match[2]
    return by_layer


def _range(text: str) -> range:
    if not (match := re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", text)):
        raise InputError(f'"{text}" is not a layer. Write a number from 0, or a range such as 3-7.')
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise InputError(f'The layers "{text}" run backwards. Write {last}-{first}.')
    return range(first, last + 1)
