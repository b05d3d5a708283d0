"""Train a small top-k sparse autoencoder with SAELens, on one layer's activations over DailyDialog."""

from collections.abc import Iterator
from pathlib import Path

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer

import interp

BATCH = 512


def trained(model: interp.Model, layer: int, folder: Path, steps: int = 1500, every: int = 1) -> Path:
    """The folder of the autoencoder, which `basis=` takes. It has four times the stream's width, and 32 active."""
    if (folder / "cfg.json").exists():
        return folder
    lines = interp.datasets.dailydialog().read_text("utf-8").splitlines()[::every]
    texts = [" ".join(line.replace("__eou__", "").split()[:200]) for line in lines if line.strip()]
    # "full" leaves out the BOS, whose activation is unlike all others.
    rows = torch.tensor(interp.collect(model, texts, "resid_post", layers=layer, at="full")["resid_post", layer])

    def batches() -> Iterator[torch.Tensor]:
        while True:
            yield rows[torch.randint(len(rows), [BATCH])]

    torch.manual_seed(0)
    metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_resid_post", prepend_bos=True)
    width = rows.shape[1]
    coder = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=width, d_sae=4 * width, k=32, metadata=metadata))
    coder.b_dec.data = rows.mean(0)
    schedule = SAETrainerConfig(steps * BATCH, BATCH, lr=1e-3, lr_end=1e-4, lr_decay_steps=steps // 5)
    SAETrainer(schedule, coder, batches()).fit().save_inference_model(folder)
    return folder
