"""On an accelerator, with no network: check replay against whole passes, then time it beside TransformerLens.

The model has random float32 weights in the shape of Llama 3 8B, which take 32 GB.
"""

import argparse
import re
import timeit
from statistics import median

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer_lens import patching

import interp
from benchmarks import inputs

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
LARGE = {"hidden_size": 4096, "intermediate_size": 14_336, "vocab_size": 128_256, **HEADS}
SMALL = {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 256, "initializer_range": 0.2, **HEADS}
TOLERANCE = 2e-3
# workload: (the site, its positions, the column that tells a layer's cells apart, and TransformerLens's loop)
SWEEPS = {
    "resid": ("resid_pre", "each", "position", patching.get_act_patch_resid_pre),
    "heads": ("head", "all", "unit", patching.get_act_patch_attn_head_out_all_pos),
}


def random_llama(shape: dict[str, float], layers: int, device: str, pairs: interp.Pairs) -> "interp.Model":
    """Its tokenizer has a token for each word of the pairs."""
    text = " ".join(f"{pair.clean} {pair.corrupt} {pair.answer} {pair.foil}" for pair in pairs)
    words = ["<s>", "<unk>", *sorted(set(re.findall(r"\w+|[^\w\s]+", text)))]
    splitter = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, bos_token="<s>", eos_token="<s>")
    config = transformers.LlamaConfig(**shape, num_hidden_layers=layers, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return interp.load(network.eval(), tokenizer=tokenizer, engine="replay")


def ours(model: "interp.Model", pairs: interp.Pairs, workload: str) -> np.ndarray:
    site, at, column, _ = SWEEPS[workload]
    model.clear_cache()
    table = interp.sweep(model, pairs, site, at=at, progress=False).table
    return table.groupby(["layer", column])["metric_patched"].mean().to_numpy()


@torch.no_grad()
def theirs(model: "interp.Model", pairs: interp.Pairs, workload: str) -> np.ndarray:
    bridge = model.bridge
    clean, corrupt, answer, foil = (ids.to(bridge.cfg.device) for ids in inputs.prompt_tokens(bridge.tokenizer, pairs))

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, -1].gather(1, answer) - logits[:, -1].gather(1, foil)).mean()

    return SWEEPS[workload][-1](bridge, corrupt, bridge.run_with_cache(clean)[1], metric).flatten().cpu().numpy()


def compare(model: "interp.Model", pairs: interp.Pairs, workload: str, repeats: int) -> str:
    """The check warms both up. Each answer comes to the host, so a time includes all of the device's work."""
    replayed = ours(model, pairs, workload)
    others = {
        "whole passes": ours(interp.load(model.bridge, engine="plain"), pairs, workload),
        "TransformerLens": theirs(model, pairs, workload),
    }
    for name, values in others.items():
        np.testing.assert_allclose(replayed, values, rtol=0, atol=TOLERANCE, err_msg=name)
    distance = max(np.abs(replayed - values).max() for values in others.values())
    seconds, peer = (
        median(timeit.repeat(lambda run=run: run(model, pairs, workload), number=1, repeat=repeats))
        for run in (ours, theirs)
    )
    return (
        f"| {workload} | {np.ptp(replayed):.3g} | {distance:.1e} | {seconds:.2f} | {peer:.3g} | {peer / seconds:.3g}× |"
    )


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", default="cuda")
    flags.add_argument("--layers", type=int, default=32, help="fewer fit a smaller GPU; each takes 0.9 GB")
    flags.add_argument("--small", action="store_true", help="a width of 64, to try the command")
    flags.add_argument("--repeats", type=int, default=3)
    given, pairs = flags.parse_args(), inputs.prompts()
    if given.device.startswith("cuda") and not torch.cuda.is_available():
        flags.error("torch finds no CUDA device. To try the command without one, add --device cpu --small.")
    model = random_llama(SMALL if given.small else LARGE, given.layers, given.device, pairs)
    print(
        "| workload | range of the values | largest distance | interp (s) | peer (s) | speed-up |\n"
        + "| --- " * 6
        + "|"
    )
    for workload in SWEEPS:
        print(compare(model, pairs, workload, given.repeats), flush=True)


if __name__ == "__main__":
    main()
