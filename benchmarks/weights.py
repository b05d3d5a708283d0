"""What the check for edited weights costs a call, beside one pass of transformers, on one torch thread."""

import sys
import time
from collections.abc import Callable
from statistics import median
from timeit import repeat

import torch
from transformers import AutoModelForCausalLM

import interp

TEXT = "The capital of France is Paris"


def milliseconds(work: Callable[[], object]) -> float:
    return 1000 * median(repeat(work, timer=time.process_time, repeat=9, number=1))


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names:
        network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        print(f"{name}: {costs(network)}")


@torch.no_grad()
def costs(network: torch.nn.Module) -> str:
    model = interp.load(network)
    ids = torch.tensor([model.run(TEXT).ids])
    # The run is cached by now, so asking for it again does little but check the model.
    check, one_pass = milliseconds(lambda: model.run(TEXT)), milliseconds(lambda: network(ids))
    return f"the check takes {check:.0f} ms, and a pass over {ids.shape[1]} tokens {one_pass:.0f} ms."


if __name__ == "__main__":
    main(sys.argv[1:] or ["distilbert/distilgpt2"])
