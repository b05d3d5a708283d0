"""Time each workload beside its peers: in turn, on the CPU, once their values agree."""

import argparse
import os
from functools import partial
from statistics import median

import numpy as np

from benchmarks import inputs
from benchmarks.harness import Contender, set_up

# workload: (how far values may differ, {peer: (its module, its function, arguments)})
WORKLOADS = {
    "resid": (
        2e-3,
        {
            "TransformerLens": ("with_transformer_lens", "sweep", "get_act_patch_resid_pre"),
            "nnsight": ("with_nnsight", "sweep", False),
        },
    ),
    "heads": (
        2e-3,
        {
            "TransformerLens": ("with_transformer_lens", "sweep", "get_act_patch_attn_head_out_all_pos"),
            "nnsight": ("with_nnsight", "sweep", True),
        },
    ),
    "dialogue": (
        1e-4,
        {
            "TransformerLens, batched": ("with_transformer_lens", "dialogue", True),
            "TransformerLens, single": ("with_transformer_lens", "dialogue", False),
            "nnsight": ("with_nnsight", "dialogue"),
        },
    ),
    "few-shot": (2e-3, {"TransformerLens": ("with_transformer_lens", "few_shot")}),
    "bert-resid": (2e-3, {"TransformerLens": ("with_transformer_lens", "bert_resid")}),
    "cross-heads": (2e-3, {"TransformerLens": ("with_transformer_lens", "cross_heads")}),
    # The tolerance is a few times the noise floor of bfloat16.
    "bfloat16": (0.1, {"our float32": ("ours", "large_dialogue", "float32")}),
    "blimp": (2e-3, {"minicons": ("with_minicons", "blimp")}),
    "similarity": (1e-4, {"transformers": ("with_transformers", "similarity")}),
    "sample": (1e-4, {"transformers": ("with_transformers", "sample")}),
    "collect": (2e-3, {"TransformerLens": ("with_transformer_lens", "collect")}),
    "suites": (2e-3, {"minicons": ("with_minicons", "suites")}),
    "masked-word": (1e-3, {"minicons": ("with_minicons", "masked", "within_word_l2r")}),
    "masked-token": (1e-3, {"minicons": ("with_minicons", "masked", "original")}),
    "edges": (0, {"TransformerLens": ("with_transformer_lens", "edges")}),
    "das": (2e-3, {"TransformerLens": ("with_transformer_lens", "das")}),
    **{name: (1e-4, {"our plain sweep": ("ours", "edit", "pair")}) for name in ("add", "remove")},
}

# workload: (our function and its arguments), where that is not the function of its name
OURS = {f"resid-{name}": ("resid", name) for name in inputs.RANDOM}
WORKLOADS |= {
    workload: (2e-3, {"TransformerLens": ("with_transformer_lens", "sweep", "get_act_patch_resid_pre", name)})
    for workload, (_, name) in OURS.items()
}
OURS |= {"few-shot": ("few_shot",), "bfloat16": ("large_dialogue", "bfloat16")}
OURS |= {"bert-resid": ("bert_resid",), "cross-heads": ("cross_heads",)}
OURS |= {name: ("edit", name) for name in ("add", "remove")}
OURS |= {f"masked-{masking}": ("masked", masking) for masking in ("word", "token")}
for name, ours in {"resid": ("resid", inputs.GPT2), "heads": ("heads",), "dialogue": ("dialogue",)}.items():
    tolerance, peers = WORKLOADS[name]
    OURS[f"{name}-whole"] = (*ours, "plain")
    WORKLOADS[f"{name}-whole"] = tolerance, {peer: contender for peer, contender in peers.items() if peer != "nnsight"}


def compare(workload: str, repeats: int, only: list[str] | None) -> None:
    tolerance, peers = WORKLOADS[workload]
    peers = {name: setup for name, setup in peers.items() if not only or name.partition(",")[0] in only}
    setups = (
        {"interp": ("ours", *OURS.get(workload, [workload]))}
        | ({"multiply": ("multiply", "rate")} if workload == "heads" else {})
        | peers
    )
    contenders = {name: Contender(partial(set_up, *setup)) for name, setup in setups.items()}
    for contender in contenders.values():
        contender.ready.result()
    runs = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            # Before every run, as the system may page out a process's weights while the others run.
            contender.run(little=True)
            runs[name].append(contender.run())
            if name in peers:
                np.testing.assert_allclose(
                    runs["interp"][-1].values, runs[name][-1].values, rtol=0, atol=tolerance, err_msg=name
                )
    for contender in contenders.values():
        contender.close()

    seconds = {name: median(run.seconds for run in repeats) for name, repeats in runs.items()}
    for peer in peers:
        times = f"{seconds['interp']:.2f} | {seconds[peer]:.3g} | {seconds[peer] / seconds['interp']:.3g}×"
        print(
            f"| {workload} | {peer} | {times} | {runs['interp'][-1].peak_gb:.2f} | {runs[peer][-1].peak_gb:.2f} |",
            flush=True,
        )
    if "multiply" in runs:
        best, needed = (max(float(run.values) for run in runs["multiply"]), set_up("multiply", "head_sweep_gflop"))
        print(
            f"| heads | {needed:.0f} GFLOP at {best:.0f} GFLOP/s | | {needed / best:.2f} "
            f"| {needed / best / seconds['interp']:.0%} | | |",
            flush=True,
        )


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workload", action="append", choices=list(WORKLOADS), help="by default all; repeats")
    flags.add_argument("--peer", action="append", help="such as TransformerLens; by default all; repeats")
    flags.add_argument("--repeats", type=int, default=3)
    given = flags.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    print("| workload | peer | interp (s) | peer (s) | speed-up | interp (GB) | peer (GB) |\n" + "| --- " * 7 + "|")
    for workload in given.workload or WORKLOADS:
        compare(workload, given.repeats, given.peer)


if __name__ == "__main__":
    main()
