"""How long it takes to check the faithfulness of a published circuit on GPT-2, and how much memory."""

import argparse
import os
import time
from pathlib import Path

import interp
from benchmarks import inputs
from benchmarks.harness import peak_gigabytes


def main() -> None:
    usual = Path(os.environ.get("INTERP_DATA_DIR", "."), "mib/ioi-eap-ig.json")
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("circuit", nargs="?", type=Path, default=usual, help=f"in MIB's format; by default {usual}")
    flags.add_argument("--check", action="append", help="by default faithful; repeats")
    flags.add_argument("--repeats", type=int, default=3)
    given = flags.parse_args()
    if not given.circuit.is_file():
        raise SystemExit(f"There is no {given.circuit}. Name a circuit's file, or set INTERP_DATA_DIR.")

    model, pairs = interp.load(inputs.GPT2, device="cpu"), inputs.prompts()
    print("| call | edges | pairs | faithfulness | seconds | CPU seconds | peak memory (GB) |\n" + "| --- " * 7 + "|")
    # The first call also pays for the model's self-check.
    for call in range(1, given.repeats + 1):
        model.clear_cache()
        start, cpu_start = time.perf_counter(), time.process_time()
        checked = interp.check_circuit(model, pairs, given.circuit, checks=given.check or "faithful", progress=False)
        value = checked.summary()["value"][0]
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        peak = peak_gigabytes()
        sizes = f"{checked.arguments['size']} | {len(pairs)}"
        print(f"| {call} | {sizes} | {value:.3f} | {seconds:.1f} | {cpu_seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
