"""The order in which to show rows."""

from collections.abc import Callable

from lightning_probe.store.sample import PARAMETER_SIGNALS, Structure


def forward_order(structure: Structure) -> Callable[[str, str], int]:
    """A sort key for a signal and a name that puts rows in the order in which their layers ran."""
    positions = {layer.name: position for position, layer in enumerate(structure.layers)}
    # A module that is used only through its weight, or not watched, goes beside the parameter defined before it.
    # One that holds a parameter beside its children, such as a position embedding, returns last but uses it early.
    composite = {layer.name for layer in structure.layers if layer.composite}
    parameters, previous = {}, -1
    for parameter in structure.parameters:
        if parameter.layer not in composite:
            previous = positions.get(parameter.layer, previous)
        parameters[parameter.name] = previous

    def position(signal: str, name: str) -> int:
        if signal in PARAMETER_SIGNALS and name in parameters:
            return parameters[name]
        return positions.get(structure.layer_of(signal, name), len(positions))

    return position
