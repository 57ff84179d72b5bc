"""Checks on what a layer's units put out."""

import re

import numpy as np

from lightning_probe.diagnosis.history import RECTIFIERS, History
from lightning_probe.diagnosis.suspicion import Suspicion, likewise
from lightning_probe.diagnosis.view import Table, View, is_expert, largest

DEAD_SHARE = 0.8
DEAD_VALUES = 64
ENOUGH_UNITS = 128
SATURATED_SLOPE = 0.1
EARNED_SLOPE = 0.02  # For a layer that has sharpened as the network learned.
COLLAPSED_RANGE = 1e-3
COLLAPSED_VALUES = 4
SHARP_ENTROPY = 0.1
SHARP_LOGIT = 100.0
RUNAWAY_LOGIT = 1e3
RUNAWAY_GROWTH = 10.0

GATE = re.compile(r"gat(e|ing)|scale_activation|mask|attention|attn|(^|[._])se\d*($|[._])", re.IGNORECASE)


def dead_units(history: History) -> Suspicion | None:
    """Rectified layers in which few units ever fire."""
    now = history.now
    outputs = now["activation"]
    if outputs and outputs["rms"][0] > 0 and _movement(outputs, 0) < COLLAPSED_RANGE:
        return None  # With one input, every unit is either always on or always off.
    dead = {}
    for name, silence in history.silences.items():
        off = int(np.count_nonzero(silence >= DEAD_VALUES))
        # A wide layer can be very sparse and still have all the units that it needs.
        if off >= DEAD_SHARE * silence.size and silence.size - off < ENOUGH_UNITS and _should_fire(now, name):
            dead[name] = off, silence.size
    if not dead:
        return None
    name, *others = dead
    off, width = dead[name]
    evidence = (
        "stay off for every input, so they pass on no signal and no gradient"
        if outputs.layers[outputs.index[name]].type in RECTIFIERS
        else "are never positive and get no gradient, as when a ReLU after them stays off for every input"
    )
    return Suspicion(
        name,
        f"{off} of the {width} units of {name} {evidence}.{likewise(others)}",
        "Lower the learning rate or add warm-up, check this layer's bias and the scale of its input, or use a "
        "normalisation layer, LeakyReLU or GELU.",
        {"dead": off, "units": width},
        list(dead),
    )


def _should_fire(view: View, name: str) -> bool:
    """The narrow layer of a squeeze-and-excitation gate is often idle in a healthy network."""
    parent = name.rpartition(".")[0]
    gates = (each.name for each in view["activation"].layers if each.type.endswith(("Sigmoid", "sigmoid")))
    in_gate = any(gate.rpartition(".")[0] == parent and GATE.search(gate) for gate in gates)
    return view.learns(name) and not is_expert(name) and not in_gate


def saturated(history: History) -> Suspicion | None:
    """Hidden tanh and sigmoid layers that are flat for nearly all of their inputs."""
    now = history.now
    flat = []
    for name, slope in now.slopes.items():
        earned = history.has_learned and history.baseline.first_slopes[name] >= SATURATED_SLOPE
        if slope < (EARNED_SLOPE if earned else SATURATED_SLOPE) and _is_hidden(now, name):
            flat.append(name)
    if not flat:
        return None
    name, *others = flat
    slope = now.slopes[name]
    return Suspicion(
        name,
        f"The outputs of {name} are stuck at its ends: its mean slope is {slope:.1%} of its steepest, so "
        f"little gradient gets through.{likewise(others)}",
        "Scale the inputs to about unit variance, start the layer before it with smaller weights, or normalise.",
        {"slope": slope},
        [name, *others],
    )


def _is_hidden(view: View, name: str) -> bool:
    """Gates, and a network's last layer, are meant to reach their ends. A GAN's networks differ by optimizer."""
    if GATE.search(name) or not view.learns(name):
        return False
    owners, layers, row = view.matrix_layers, view["activation"].layers, view["activation"].index[name]
    before = [owners[layer.name] for layer in layers[:row] if layer.name in owners]
    after = [owners[layer.name] for layer in layers[row:] if layer.name in owners]
    return bool(after) and (not before or before[-1] == after[0])


def collapsed(history: History) -> Suspicion | None:
    """Layers, up to the last one, that give the same output for every input.

    Constant layers elsewhere are common and harmless: a token-type embedding, or a branch that starts at zero.
    """
    outputs = history.now["activation"]
    constant: list[tuple[str, float]] = []
    for row in reversed(range(len(outputs))):
        if outputs.units(row) is None or outputs.layers[row].composite or not history.now.learns(outputs.names[row]):
            continue
        if not (share := _movement(outputs, row)) < COLLAPSED_RANGE:
            break
        constant.insert(0, (outputs.names[row], share))
    if len(constant) < 2:
        return None
    name, share = constant[0]
    at_input = name == outputs.names[0]
    return Suspicion(
        name,
        f"From {name} on, the output no longer depends on the input: over a batch, its units move by {share:.2g} of "
        "their size.",
        "This is the first watched layer, so check that the examples in a batch differ, and their scale."
        if at_input
        else "Check what this layer is given and that its weights have not shrunk to zero. If a constant satisfies "
        "the loss, add a stop-gradient, negative pairs or a variance term.",
        {"range": share},
        [name for name, _ in constant],
    )


def _movement(outputs: Table, row: int) -> float:
    """The mean range of a layer's units over the batch, as a share of their size. NaN if there are too few values."""
    units, size = outputs.units(row), outputs["rms"][row]
    if units is None or outputs["count"][row] < COLLAPSED_VALUES * units.shape[1]:
        return np.nan
    return float(np.mean(units[1] - units[0], dtype=np.float64) / size) if size else 0.0


def attention_collapse(history: History) -> Suspicion | None:
    """Attention whose logits have run away.

    Healthy pretrained models have single heads that attend to one position, and some have huge logits from the start.
    """
    found = {}
    for name, heads in history.now.sample.attention.items():
        logit = largest(heads.max_logit)
        if not logit > SHARP_LOGIT:
            continue
        sharp = (heads.entropy < SHARP_ENTROPY) & (heads.max_logit > SHARP_LOGIT)
        grown = logit > max(RUNAWAY_LOGIT, RUNAWAY_GROWTH * history.baseline.first_logits[name])
        if sharp.mean() > 0.5 or (grown and sharp.any()):
            found[name] = logit, int(sharp.sum()), sharp.size
    if not found:
        return None
    name, *others = found
    logit, sharp_heads, all_heads = found[name]
    return Suspicion(
        name,
        f"The attention logits of {name} reach {logit:.3g}, and {sharp_heads} of its {all_heads} heads put nearly all "
        f"their weight on one position.{likewise(others)}",
        "Normalise queries and keys, check the scaling by 1/sqrt(head size), or lower the learning rate.",
        {"max_logit": logit, "sharp_heads": sharp_heads},
        list(found),
    )
