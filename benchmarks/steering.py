"""What a steered text costs: beside an unsteered one, and beside transformers' batched `generate` with a hook.

A steered call of `interp.generate` writes each text twice, so a steered text costs that call less an unsteered one.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import interp

MODEL, LAYER, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 32
TOPICS = ("rain", "an old lighthouse", "how bread is made at home", "a journey by train through the high mountains")
REQUESTS = (
    *("Write a story about {}.", "Write a long essay on {}.", "Tell me all that you know about {}."),
    *("Describe {} in detail.", "Write a letter to a friend about {}.", "Give a lecture on {} for young students."),
    *("Write a poem about {}.", "List ten facts about {}, and explain each of them."),
)
CHATS = [[{"role": "user", "content": request.format(topic)}] for request in REQUESTS for topic in TOPICS]


def ours(model: interp.Model, vector: torch.Tensor | None, at: str) -> list[str]:
    model.clear_cache()
    items = interp.chat(CHATS)
    if vector is None:
        return interp.generate(model, items, max_tokens=TOKENS, progress=False).table["unsteered"].tolist()
    edit = {"replace_with": interp.Add(vector), "at": at, "steps": "every"}
    found = interp.generate(model, items, f"resid_post.{LAYER}", **edit, max_tokens=TOKENS, progress=False)
    return found.table["steered"].tolist()


def with_a_hook(network: torch.nn.Module, tokenizer: object, vector: torch.Tensor, at: str) -> list[str]:
    def add(module: torch.nn.Module, inputs: object, stream: torch.Tensor) -> None:
        stream[:, -1 if at == "last" else slice(None)] += vector

    inputs = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, padding=True, return_tensors="pt")
    with network.model.layers[LAYER].register_forward_hook(add):
        written = network.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)
    return tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU seconds, for a machine that is busy.")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    model = interp.load(MODEL, device="cpu")
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    vector = torch.randn(network.config.hidden_size, generator=torch.Generator().manual_seed(0))
    calls: dict[str, Callable[[], list[str]]] = {"unsteered": partial(ours, model, None, "last")}
    for at in ("last", "all"):
        calls |= {
            at: partial(ours, model, vector, at),
            f"hook {at}": partial(with_a_hook, network, tokenizer, vector, at),
        }

    # A model's first use chooses its route, which is not timed.
    interp.generate(
        model, interp.chat(CHATS[:1]), f"resid_post.{LAYER}", replace_with=interp.Add(vector), progress=False
    )
    texts, times = {}, {name: [] for name in calls}
    for _ in range(arguments.repeats):
        for name, call in calls.items():
            start = clock()
            texts[name] = call()
            times[name].append(clock() - start)
    seconds = {name: median(values) for name, values in times.items()}

    unsteered = seconds["unsteered"]
    print(f"{len(CHATS)} prompts, {TOKENS} tokens, {torch.get_num_threads()} threads. Unsteered: {unsteered:.2f} s.")
    for at in ("last", "all"):
        steered, hooked = seconds[at] - unsteered, seconds[f"hook {at}"]
        equal = sum(map(str.__eq__, texts[at], texts[f"hook {at}"]))
        changed = sum(map(str.__ne__, texts[at], texts["unsteered"]))
        print(
            f'at="{at}": the call takes {seconds[at]:.2f} s, so the steered texts {steered:.2f} s. That is '
            f"{steered / unsteered:.2f} times the unsteered ones (target 1.15), and {steered / hooked:.2f} times "
            f"transformers' {hooked:.2f} s (target 1). Texts as theirs: {equal}. Changed: {changed}."
        )


if __name__ == "__main__":
    main()
