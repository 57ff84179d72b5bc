"""Process-wide changes that several probes need at once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Generic, TypeVar

T = TypeVar("T")
Undo = Callable[[], None]


class Listeners(Generic[T]):
    """Makes ``change`` for the first listener, and undoes it when the last has gone, in whatever order they go."""

    def __init__(self, change: Callable[[], Undo]) -> None:
        self._change, self._made = change, ExitStack()
        self._listeners: dict[object, T] = {}

    def add(self, listener: T) -> Undo:
        """Keep ``listener`` until the returned function is called."""
        if not self._listeners:
            self._made.callback(self._change())
        key = object()
        self._listeners[key] = listener

        def remove() -> None:
            self._listeners.pop(key, None)
            if not self._listeners:
                self._made.close()

        return remove

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._listeners.values()))
