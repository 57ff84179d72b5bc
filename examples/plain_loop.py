"""Watch a plain PyTorch loop, with accumulation, clipping and validation, on scikit-learn's digits.

python examples/plain_loop.py
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_probe import Probe, load

ACCUMULATE = 2


def main() -> None:
    parser = argparse.ArgumentParser(description="Watch a plain PyTorch loop.")
    parser.add_argument("--log-dir", type=Path, default=Path("runs/plain_loop"))
    log_dir = parser.parse_args().log_dir

    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    loader = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=25, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    with Probe(model, optimizer, log_dir=log_dir, every_n_steps=30) as probe:
        for epoch in range(8):
            for index, (x, y) in enumerate(loader, start=1):
                (nn.functional.cross_entropy(model(x), y) / ACCUMULATE).backward()
                if index % ACCUMULATE == 0:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
            with probe.evaluating(), torch.no_grad():  # Without this, validation is simply left out.
                accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
            print(f"epoch {epoch}: accuracy {accuracy:.1%}")

    activations = load(log_dir).stats.query("signal == 'activation'")
    print("\nThe last activation scale of each layer:")
    print(activations.groupby(["name", "stage"])["rms"].last().unstack().round(2))


if __name__ == "__main__":
    main()
