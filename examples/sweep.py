"""Train a deep ReLU network from three initialisations, and plot how scale changes with depth in each.

python examples/sweep.py
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

from lightning_probe import Probe, load

GAINS = (0.7, 1.4, 2.0)  # A gain of the square root of two keeps the scale under ReLU.
DEPTH, WIDTH, STEPS = 16, 64, 101


def train(gain: float, log_dir: Path) -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    hidden = [layer for _ in range(DEPTH) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
    for layer in hidden[::2]:
        nn.init.normal_(layer.weight, std=gain / WIDTH**0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    with Probe(model, optimizer, log_dir=log_dir, every_n_steps=20):
        for _ in range(STEPS):
            batch = torch.randint(len(images), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare initialisations.")
    parser.add_argument("--log-dir", type=Path, default=Path("runs/sweep"))
    log_dir = parser.parse_args().log_dir
    for gain in GAINS:
        train(gain, log_dir / f"gain {gain}")

    sweep = load(log_dir)
    first = sweep.stats.query("step == 0 and signal in ('activation', 'activation_grad')")
    scale = first.assign(layer=first["name"].astype(int)).pivot_table("rms", "layer", ["signal", "run"])

    figure = Figure(figsize=(12, 3.5), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    scale["activation"].plot(ax=left, logy=True, title="Activation rms at step 0")
    scale["activation_grad"].plot(ax=middle, logy=True, title="Gradient rms at step 0", legend=False)
    sweep.steps.pivot_table("loss", "step", "run").plot(ax=right, logy=True, title="Loss", legend=False)
    figure.savefig(log_dir / "sweep.png")
    print(f"The plot is in {log_dir / 'sweep.png'}.")


if __name__ == "__main__":
    main()
