"""The peak memory of `top_examples` for all neurons of a layer, on 2,000 texts and on 20,000, each in a new process.

    python -m benchmarks.top_examples

It fails if the larger job takes over 15% more than the smaller.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import peak_gigabytes

MODEL, SITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "neuron.1"
COUNTS, MOST_GROWTH = (2_000, 20_000), 1.15
# Model-written. A text takes one entry from each list.
PARTS = (
    ["Anna", "The doctor", "A child", "My uncle", "Nobody", "The crew", "Omar", "Her cat", "One guest", "The judge"],
    ["found", "sold", "painted", "lost", "counted", "hid", "washed", "ordered", "dropped", "shared", "built", "ate"],
    ["two", "some", "seven", "those", "our", "many", "twelve", "no", "both", "several"],
    ["red", "old", "tiny", "French", "broken", "warm", "heavy", "cheap", "wild", "square"],
    ["boats", "apples", "letters", "keys", "maps", "shoes", "coins", "lamps", "songs", "bricks", "eggs", "files"],
    ["today.", "again!", "twice.", "outside.", "there?", "slowly.", "online.", "first."],
)


def measure(count: int) -> tuple[float, float, float, float]:
    """Give the process's peak memory after loading and after the job, the saved size (all in MB), and CPU seconds."""
    import interp

    choice = random.Random(0).choice
    texts = [" ".join(map(choice, PARTS)) for _ in range(count)]
    model = interp.load(MODEL, device="cpu", bos=True)
    model.run(texts[0])
    loaded, start = 1000 * peak_gigabytes(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        interp.top_examples(model, texts, SITE, out=folder, progress=False)
        saved = sum(path.stat().st_size for path in Path(folder).rglob("*")) / 1e6
    return loaded, 1000 * peak_gigabytes(), saved, time.process_time() - start


def main() -> None:
    peaks = []
    for count in COUNTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            loaded, peak, saved, seconds = process.submit(measure, count).result()
        peaks.append(peak)
        print(
            f"{count:>6,} texts: a peak of {peak:,.0f} MB ({loaded:,.0f} MB before the job), {saved:.1f} MB saved, "
            f"{seconds:.0f} CPU seconds"
        )
    growth = peaks[1] / peaks[0]
    print(f"Ten times the texts take {growth:.3f} times the memory. The target is at most {MOST_GROWTH}.")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
