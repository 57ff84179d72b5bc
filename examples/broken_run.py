"""Train a network that does not learn, read the probe's finding, and train it again with the fix.

python examples/broken_run.py
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_probe import ActivationProbe


class Classifier(L.LightningModule):
    """Eight hidden layers. PyTorch's default weights shrink a gradient about sevenfold at each sigmoid."""

    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(8):
            linear = nn.Linear(64, 64)
            if fixed:
                nn.init.kaiming_normal_(linear.weight)
            self.layers.extend([linear, nn.ReLU() if fixed else nn.Sigmoid()])
        self.layers.append(nn.Linear(64, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def train(name: str, log_dir: Path) -> None:
    """Train the broken or the fixed network, and print its accuracy on digits that it has not seen."""
    L.seed_everything(0, verbose=False)
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(classes)
    model = Classifier(fixed=name == "fixed")
    trainer = L.Trainer(
        callbacks=[ActivationProbe()],
        logger=TensorBoardLogger(log_dir, name=name, default_hp_metric=False),
        devices=1,
        max_steps=300,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    print(f"\n--- The {name} run ---", flush=True)
    trainer.fit(model, DataLoader(TensorDataset(images[:1500], labels[:1500]), 50, shuffle=True))
    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"Accuracy of the {name} run: {accuracy:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log-dir", type=Path, default=Path("lightning_logs"))
    options = parser.parse_args()
    train("broken", options.log_dir)
    train("fixed", options.log_dir)


if __name__ == "__main__":
    main()
