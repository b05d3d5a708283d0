"""Time `explain` on a prompt of 15 tokens in GPT-2: `python -m benchmarks.explain [component|neuron] [text|pair]`.

The first call also checks the model's sites, which is done once for a loaded model. Before each later call the cached
runs are dropped. Run each case in a process of its own, so that the first call and the peak memory are that case's.
"""

import sys
import time

import torch

import interp
from benchmarks.harness import peak_gigabytes

TEXT = "When Kevin and Laura went to the store, Kevin gave a ring to"
ITEMS = {
    "text": TEXT,
    "pair": {"clean": TEXT, "corrupt": TEXT.replace(", Kevin", ", Laura"), "answer": "Laura", "foil": "Kevin"},
}
CALLS = 3


def main(units: str = "component", item: str = "text") -> None:
    model = interp.load("openai-community/gpt2", device="cpu")
    for call in range(1, CALLS + 1):
        model.clear_cache()
        wall, cpu = time.perf_counter(), time.process_time()
        graph = interp.explain(model, ITEMS[item], units=units, progress=False)
        print(f"call {call}: {time.perf_counter() - wall:.2f} s, {time.process_time() - cpu:.2f} CPU-seconds")
    peak = peak_gigabytes()
    print(
        f"{len(graph.tokens)} tokens, {len(graph.nodes)} nodes and {len(graph.edges)} edges, on "
        f"{torch.get_num_threads()} threads. Peak memory: {peak:.2f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
