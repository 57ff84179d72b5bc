"""Train a small convolutional network with the probe on, and say how to look at the result.

python examples/demo.py                   # scikit-learn's digits, which need no download
python examples/demo.py --fashion-mnist   # Debian's files: apt install dataset-fashion-mnist
python examples/demo.py --devices 2       # two processes, pooled into one run
"""

import argparse
import gzip
import shlex
import sys
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

from lightning_probe import ActivationProbe

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Net(L.LightningModule):
    """Two conv-batchnorm-ReLU-pool blocks and a linear layer, for grey images of ``side`` x ``side`` pixels."""

    def __init__(self, side: int = 8) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.classifier = nn.Linear(32 * (side // 4) ** 2, 10)
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).flatten(1))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        self.accuracy.update(self(images), labels)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,797 handwritten digits of 8 x 8 pixels, split for training and validation."""
    data = load_digits()
    images, labels = torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)
    return TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])


def fashion_mnist(directory: Path = FASHION_MNIST) -> tuple[TensorDataset, TensorDataset]:
    """70,000 pictures of clothes of 28 x 28 pixels, from the four ``*-ubyte.gz`` files in ``directory``."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((directory / name).read_bytes()), np.uint8, offset=header))

    def split(prefix: str) -> TensorDataset:
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
        return TensorDataset(images, read(f"{prefix}-labels-idx1-ubyte.gz", 8).long())

    return split("train"), split("t10k")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fashion-mnist", nargs="?", const=FASHION_MNIST, type=Path, metavar="DIRECTORY")
    parser.add_argument("--devices", type=int, default=1, help="GPUs, or else processes on the CPU")
    parser.add_argument("--epochs", type=int, help="default: 20 for digits, 1 for Fashion-MNIST")
    parser.add_argument("--log-dir", type=Path, default=Path("lightning_logs"))
    options = parser.parse_args()

    L.seed_everything(0, verbose=False)
    try:
        train, val = fashion_mnist(options.fashion_mnist) if options.fashion_mnist else digits()
    except FileNotFoundError as error:
        parser.error(
            f"{error.filename} does not exist. Run `apt install dataset-fashion-mnist`, "
            "or give --fashion-mnist a directory with the data set's four .gz files."
        )
    trainer = L.Trainer(
        # The runs are short, so they are sampled more often than the default of every 50 steps.
        callbacks=[ActivationProbe(every_n_steps=20, draw_inputs=True)],
        logger=TensorBoardLogger(options.log_dir, name="", default_hp_metric=False),
        accelerator="cpu" if options.devices > max(1, torch.cuda.device_count()) else "auto",
        devices=options.devices,
        max_epochs=options.epochs or (1 if options.fashion_mnist else 20),
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    trainer.fit(Net(side=train[0][0].shape[-1]), DataLoader(train, 64, shuffle=True), DataLoader(val, 256))

    if trainer.is_global_zero:
        print(f"\nValidation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")
        print("To see the run, open the address that this command prints:\n")
        print(shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(options.log_dir.resolve())]))


if __name__ == "__main__":
    main()
