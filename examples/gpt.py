"""Train a small GPT on the text of Python's own help pages, and see what its attention heads learn.

python examples/gpt.py
python examples/gpt.py --steps 2000
"""

import argparse
import math
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from lightning_probe import ActivationProbe, load

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 64, 4, 2, 16
BYTES = 256


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        # The probe finds this call by itself, and files its figures under this module's name.
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), SelfAttention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(L.LightningModule):
    """Predicts each next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.positions(torch.arange(text.shape[1], device=text.device))
        return self.head(self.norm(self.blocks(x)))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        (text,) = batch
        loss = nn.functional.cross_entropy(self(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        steps = self.trainer.max_steps
        optimizer = torch.optim.AdamW(self.parameters(), lr=6e-3)

        def warm_up_then_cosine(step: int) -> float:
            return min(1, (step + 1) / 30) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def passages() -> TensorDataset:
    """Every stretch of ``CONTEXT + 1`` bytes in the pages that ``help()`` shows."""
    text = " ".join(" ".join(topics.values()).split())
    return TensorDataset(torch.tensor(list(text.encode())).unfold(0, CONTEXT + 1, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=301)
    parser.add_argument("--log-dir", type=Path, default=Path("lightning_logs"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")

    L.seed_everything(0, verbose=False)
    data = passages()
    logger = TensorBoardLogger(options.log_dir, name="", default_hp_metric=False)
    trainer = L.Trainer(
        callbacks=[ActivationProbe(every_n_steps=25)],
        logger=logger,
        devices=1,
        max_epochs=1,
        max_steps=options.steps,
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    trainer.fit(GPT(), DataLoader(data, BATCH, sampler=RandomSampler(data, num_samples=BATCH * options.steps)))

    attention = load(logger.log_dir).attention
    ends = attention[attention.step.isin([attention.step.min(), attention.step.max()])]
    print(
        f"\nA head that looks evenly at all earlier bytes has an entropy of {math.lgamma(CONTEXT + 1) / CONTEXT:.2f}."
    )
    print(ends.pivot(index=["name", "head"], columns="step", values=["entropy", "max_logit"]).round(2))
    print("\nTo see the run, open the address that this command prints:\n")
    print(shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(options.log_dir.resolve())]))


if __name__ == "__main__":
    main()
