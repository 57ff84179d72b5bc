"""What a full backward hook reports, without the nodes that it adds to the graph.

Those nodes forbid in-place edits, and reorder sums of gradients, which changes bits. Instead the forward pass leaves a
tag on the node that made each tensor. When a backward pass starts, one walk finds the nodes that consumed the tensor.
Autograd numbers nodes in forward order, which tells the consumers inside a module's call (``grad_input``) from those
after it (``grad_output``). A tag holds no node or tensor, so it dies with the graph.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from lightning_probe.hooks.passes import Pass
from lightning_probe.internals.torch import is_traceable_wrapper, next_sequence_nr, sequence_nr, view_base

Report = Callable[[Tensor], None]
Guard = Callable[..., Callable[..., None]]
"""Like ``functools.partial``, but may also catch errors."""


class Window(NamedTuple):
    """Where a view lies in its base: the arguments of ``as_strided``."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, base_gradient: Tensor) -> Tensor:
        return base_gradient.as_strided(self.size, self.stride, base_gradient.storage_offset() + self.offset)


@dataclass(eq=False)
class Tag:
    """Asks for the gradient that a tensor gets from the nodes numbered from ``start`` up to ``end``.

    Editing a view in place cuts the view's node out of the graph, and puts a ``CopySlices`` node on its base.
    ``window`` finds the tensor in the gradient that such a node gives the base. ``passed_on`` are the windows of the
    outputs that alias an input: what later edits give to those also flows through the module.
    When several outputs of a compiled graph are views of one base, their gradients arrive at the base. They all
    belong to a view that ``stands_for_base``.
    """

    report: Report
    start: float
    end: float
    window: Window | None
    is_view: bool
    passed_on: tuple[Window, ...] = ()
    stands_for_base: bool = False


class Entry(NamedTuple):
    """An input of a module call that has not returned yet."""

    tensor: Tensor
    edge: GradientEdge
    tag: Tag


class _Share(NamedTuple):
    """One term of a gradient: what ``node`` gives its input ``slot``, or, with no node, what that root is given."""

    node: Node | None
    slot: int
    cut: Callable[[Tensor], Tensor] | None = None


class GradientTags:
    """Tags tensors in the forward pass, and hooks their gradients for the length of a backward pass."""

    def __init__(self) -> None:
        self._key = object()
        self._leaves: list[Node] = []
        self._in_use = False

    def tag_output(self, tensor: Tensor, report: Report, exposed: Sequence[Tensor] = ()) -> None:
        """Report the gradient that ``tensor`` gets from everything that uses it from now on.

        ``exposed`` are the call's inputs and outputs. If no other of them shares its base, only the view leads there.
        """
        _, tag = self._tag(tensor, report, math.inf)
        if exposed and (base := view_base(tensor)) is not None:
            tag.stands_for_base = all(other is tensor or _owner(other) is not base for other in exposed)

    def enter(self, tensor: Tensor, report: Report) -> Entry:
        """Report the gradient that ``tensor`` gets from the call that starts now and ends with ``leave``."""
        return Entry(tensor, *self._tag(tensor, report, -math.inf))

    def leave(self, entry: Entry, outputs: list[Tensor]) -> None:
        """End the call that ``enter`` began."""
        unchanged = any(output is entry.tensor for output in outputs) and _same_edge(entry.tensor, entry.edge)
        entry.tag.end = math.inf if unchanged else next_sequence_nr()
        base = _owner(entry.tensor)
        if _owner_edge_is_tagged(base, entry.tag, self._key):
            views = [output for output in outputs if view_base(output) is base]
            entry.tag.passed_on = tuple(window for view in views if (window := _window(view)) is not None)

    def clear(self) -> None:
        """Forget all tags, also those on graphs that live on."""
        for node in self._leaves:
            _notes(node).pop(self._key, None)
        self._key, self._leaves, self._in_use = object(), [], False

    def hook(self, backward: Pass, guard: Guard) -> None:
        """Hook the pass, for every tagged tensor that it reaches. ``guard`` wraps each hook."""
        if not self._in_use:
            return
        shares: dict[Tag, list[_Share]] = {}
        whole: dict[Tag, tuple[Node, int]] = {}
        for node, output_nr, tag, on_base, users in self._walk(backward):
            mine = [share for user in users if (share := _share(tag, user, on_base))]
            if mine:
                if tag not in shares and len(mine) == len(users) and not any(share.cut for share in mine):
                    whole[tag] = (node, output_nr)
                else:
                    whole.pop(tag, None)
                shares.setdefault(tag, []).extend(mine)
        # One callback for all, since each object that lasts through the pass hastens a full garbage collection.
        handles: list[RemovableHandle] = []
        backward.cleanup.callback(_remove_all, handles)
        for tag, terms in shares.items():
            # Autograd has the sum already, but `autograd.grad` does not run the nodes of its own inputs.
            if tag in whole and backward.trains:
                node, output_nr = whole[tag]
                handles.append(node.register_prehook(guard(_report, tag, output_nr)))
                continue
            total = _Sum(tag.report, len(terms))
            for term in terms:
                add = guard(total.add, term)
                if term.node is None:
                    add(backward.gradients)
                else:
                    handles.append(term.node.register_hook(add))
            backward.cleanup.callback(guard(total.flush))  # With `inputs=`, autograd leaves nodes out.

    def _tag(self, tensor: Tensor, report: Report, end: float) -> tuple[GradientEdge, Tag]:
        edge = get_gradient_edge(tensor)  # First: for a stale view this makes a node.
        base, self._in_use = view_base(tensor), True
        tag = Tag(report, next_sequence_nr(), end, _window(tensor), base is not None)
        _notes(edge.node).setdefault(self._key, []).append((edge.output_nr, tag, False))
        if tensor.grad_fn is None:  # A leaf holds its node weakly, and may outlive the step.
            self._leaves.append(edge.node)
        if base is not None and base.grad_fn is not None and tag.window is not None:
            _notes(base.grad_fn).setdefault(self._key, []).append((base.output_nr, tag, True))
        return edge, tag

    def _walk(self, backward: Pass) -> Iterator[tuple[Node, int, Tag, bool, list[_Share]]]:
        """Each tag that the pass reaches, after its node and output, and before that output's consumers."""
        consumers: dict[Node, list[tuple[int, _Share]] | None] = {}  # None for a node without tags.
        stack: list[Node] = []

        def reach(node: Node, output_nr: int, consumer: Node | None, slot: int) -> None:
            if node not in consumers:
                consumers[node] = [] if self._key in _notes(node) else None
                stack.append(node)
            if (found := consumers[node]) is not None:
                found.append((output_nr, _Share(consumer, slot)))

        for slot, edge in _root_edges(backward):
            reach(edge.node, edge.output_nr, None, slot)
        while stack:
            node = stack.pop()
            for slot, (child, output_nr) in enumerate(node.next_functions):
                if child is not None:
                    reach(child, output_nr, node, slot)
        for node, found in consumers.items():
            for output_nr, tag, on_base in _notes(node)[self._key] if found else ():
                yield node, output_nr, tag, on_base, [share for used, share in found or () if used == output_nr]


def _notes(node: Any) -> dict[object, list[tuple[int, Tag, bool]]]:
    """Under each owner's key: the node's output that is tagged, the tag, and whether that is the base of its view."""
    return node.metadata


def _root_edges(backward: Pass) -> Iterator[tuple[int, GradientEdge]]:
    for slot, root in enumerate(backward.roots):
        if isinstance(root, GradientEdge):
            yield slot, root
        elif root.requires_grad:
            yield slot, get_gradient_edge(root)


def _share(tag: Tag, user: _Share, on_base: bool) -> _Share | None:
    """``user``'s part in the tag's gradient, if it has one."""
    number = math.inf if user.node is None else sequence_nr(user.node)
    inside = tag.start <= number < tag.end or number == tag.end == math.inf
    if inside and not on_base:
        return user
    if not (on_base or tag.passed_on) or tag.window is None or on_base != tag.is_view:
        return None
    if user.node is None:
        return user._replace(cut=tag.window.of) if tag.stands_for_base else None
    if user.slot != 0 or not user.node.name().endswith("CopySlices"):
        return None
    if inside:
        return user._replace(cut=tag.window.of)
    if tag.passed_on and number >= tag.end:
        return user._replace(cut=partial(_through, tag.passed_on, tag.window))
    return None


def _through(outputs: tuple[Window, ...], window: Window, base_gradient: Tensor) -> Tensor:
    kept = torch.zeros_like(base_gradient)
    for output in outputs:
        output.of(kept).copy_(output.of(base_gradient))
    return window.of(kept)


def _remove_all(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _report(tag: Tag, output_nr: int, gradients: tuple[Tensor | None, ...]) -> None:
    if (gradient := gradients[output_nr]) is not None:
        tag.report(gradient)


class _Sum:
    """Adds up the terms of one gradient, and reports it when the last has come."""

    def __init__(self, report: Report, terms: int) -> None:
        self._report, self._missing = report, terms
        self._total: Tensor | None = None

    def add(self, term: _Share, gradients: tuple[Tensor | None, ...], *_: Any) -> None:
        self._missing -= 1
        if (gradient := gradients[term.slot]) is not None:
            gradient = term.cut(gradient.detach()) if term.cut else gradient.detach()
            if self._total is not None:
                self._total = self._total + gradient
            else:  # Autograd adds into a gradient in place when nothing else holds it.
                self._total = gradient.clone() if self._missing else gradient
        if not self._missing:
            self.flush()

    def flush(self) -> None:
        total, self._total = self._total, None
        if total is not None:
            self._report(total)


def _owner(tensor: Tensor) -> Tensor:
    base = view_base(tensor)
    return tensor if base is None else base


def _window(tensor: Tensor) -> Window | None:
    base = _owner(tensor)
    if tensor.layout != torch.strided or base.dtype != tensor.dtype or base.is_nested:
        return None
    if is_traceable_wrapper(tensor):
        return None
    return Window(tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - base.storage_offset())  # type: ignore[arg-type]


def _same_edge(tensor: Tensor, edge: GradientEdge) -> bool:
    return get_gradient_edge(tensor).node is edge.node


def _owner_edge_is_tagged(base: Tensor, tag: Tag, key: object) -> bool:
    """False once the module has edited its input in place: later edits then reach the input through that one."""
    return base.grad_fn is not None and any(entry[1] is tag for entry in _notes(base.grad_fn).get(key, ()))
