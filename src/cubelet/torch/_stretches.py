"""Lowers a stretch of a graph to one fused program, for inputs of one outline.

Inside a stretch, values lie in memory as suits them. What leaves it has the strides that PyTorch
traced, and shares memory as PyTorch's would.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from cubelet.array._array import Array, wrap
from cubelet.array._forms import Form, dense_order, form, fresh
from cubelet.array._fusion.nodes import Input, Layout
from cubelet.array._fusion.programs import Program
from cubelet.array._operations import converted, copied
from cubelet.array._tape import Cell, Trace, Untraceable
from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import stretch
from cubelet.torch._homes import Home, room_of, storage_of
from cubelet.torch._legs import Runner
from cubelet.torch._lowering import LOWERINGS
from cubelet.torch._lowering.registry import Unsupported
from cubelet.torch._sizes import Sizes

Values = dict[Node, Dynamic]

_aten = torch.ops.aten
_MEASURES = (
    _aten.sym_size.int,
    _aten.sym_stride.int,
    _aten.sym_numel.default,
    _aten.sym_storage_offset.default,
)


@dataclass(frozen=True)
class _View:
    """A tensor that leaves: part of what is in a slot."""

    slot: int
    layout: Layout


class Stretch(NamedTuple):
    """The nodes up to `stop`. `refusal` says why the one there is not among them."""

    stop: int
    refusal: str | None
    sizes: Sizes
    runner: Runner
    slots: int
    inputs: list[tuple[int, Node]]
    constants: dict[int, Dynamic]
    outputs: dict[Node, Dynamic]
    # The inputs of which an output is a view, and the nodes that nothing later uses.
    viewed: frozenset[int]
    dropped: list[Node]

    def run(self, values: Values, home: Home) -> None:
        tensors: list[Dynamic] = [None] * self.slots
        addresses, made = [0] * self.slots, {}
        for slot, node in self.inputs:
            tensors[slot], addresses[slot] = home.taken(values[node])
            if slot in self.viewed:
                made[slot] = values[node]
        for slot, buffer in self.constants.items():
            tensors[slot], addresses[slot] = buffer, buffer._address
        for node in self.dropped:
            del values[node]
        with home.host:
            self.runner.run(tensors, addresses, home)

        def finished(value: Dynamic) -> Dynamic:
            if type(value) is not _View:
                return value
            if (base := made.get(value.slot)) is None:
                base = made[value.slot] = home.given(tensors[value.slot])
            shape, strides, offset = value.layout
            # Autograd forbids changing in place a view that one of its functions returned.
            return base.as_strided(shape, strides, base.storage_offset() + offset).detach()

        for node, value in self.outputs.items():
            values[node] = map_aggregate(value, finished)


def lower(nodes: Sequence[Node], start: int, values: Values, sizes: Sizes, home: Home) -> Stretch:
    """As many of the nodes from `start` as can be."""
    tracer = _Tracer(values, sizes, home)
    stop, refusal = start, None
    with tracer.trace.current():
        while stop < len(nodes) and (refusal := tracer.add(nodes[stop])) is None:
            stop += 1
        return tracer.finish(set(nodes[:stop]), stop, refusal)


def _is_pure(target: object) -> bool:
    """Whether a node of plain numbers can be evaluated once. PyTorch's checks of sizes can."""
    if isinstance(target, torch._ops.OperatorBase):
        return str(target).startswith(("aten._assert", "aten.sym_constrain"))
    return True


def _has_tensor(node: Node) -> bool:
    return any(isinstance(x, torch.Tensor) for x in tree_leaves(node.meta.get("val")))


class _Tracer:
    def __init__(self, values: Values, sizes: Sizes, home: Home) -> None:
        self.values, self.sizes, self.home, self.trace = values, sizes, home, Trace()
        self.lowered: Values = {}
        self.adopted: Values = {}
        self.inputs: list[tuple[int, Node]] = []
        # For each traced storage, the first tensor that had it, as traced and as lowered. One that
        # an input has is None. A base is `settled` once it has its own memory, laid out as traced.
        self.bases: dict[int, tuple[torch.Tensor, Array] | None] = {}
        self.settled: dict[int, Array] = {}
        self.claimed: set[Cell] = set()

    def add(self, node: Node) -> str | None:
        """None, or why the node cannot be lowered."""
        try:
            if node not in self.values:
                self.lowered[node] = self._lowered(node)
        except (Unsupported, LaunchError) as error:
            return error.message if isinstance(error, LaunchError) else str(error)
        except Untraceable:
            return "it needs values on the host"
        return None

    def _lowered(self, node: Node) -> Dynamic:
        traced, target = node.meta.get("val"), node.target
        assert callable(target)
        if target in _MEASURES:
            return self.sizes.of([traced])[0]
        plain = target is operator.getitem or not any(
            map(_has_tensor, [node, *node.all_input_nodes])
        )
        if (lowering := LOWERINGS.get(target)) is None and not (plain and _is_pure(target)):
            raise Unsupported("Cubelet has no kernel for it")
        arguments, keywords = map_arg((node.args, node.kwargs), self._value)
        if lowering is None:
            return target(*arguments, **keywords)
        return self._checked(traced, lowering(_Traced(self, node, traced), *arguments, **keywords))

    def _checked(self, traced: Dynamic, found: Dynamic) -> Dynamic:
        """A lowering may leave the last cast to this, but its shapes must be PyTorch's."""
        if isinstance(traced, tuple | list):
            return [self._checked(*pair) for pair in zip(traced, found, strict=True)]
        if not isinstance(traced, torch.Tensor) or found is None:
            return None
        if found.shape != self.sizes.of(traced.shape):
            raise Unsupported(f"Cubelet's result has the shape {found.shape}")
        if found.device is not self.device(traced):
            raise Unsupported("it moves a tensor between devices")
        found = converted(found, self.dtype(traced))
        self.bases.setdefault(storage_of(traced), (traced, found))
        return found

    def dtype(self, tensor: torch.Tensor) -> DType:
        found, device = dtypes.find_dtype(tensor.dtype), self.device(tensor)
        if found is None or found is dtypes.e2m1x2 or not device.supports(found):
            raise Unsupported(f"{device} has no {tensor.dtype}")
        return found

    def device(self, tensor: torch.Tensor) -> Device:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise Unsupported("a tensor is not a plain strided one")
        if (found := self.home.device(tensor.device)) is None:
            raise Unsupported(f"a tensor is on {tensor.device}")
        return found

    def _value(self, node: Node) -> Dynamic:
        if node in self.lowered:
            return self.lowered[node]
        if node not in self.adopted:
            self.adopted[node] = self._adopt(node)
        return self.adopted[node]

    def _adopt(self, node: Node) -> Dynamic:
        if not isinstance(value := self.values[node], torch.Tensor):
            return value
        device, dtype, room = self.device(value), self.dtype(value), room_of(value)
        # The interpreter keeps a stretch for each alignment, so the node need not say which.
        cell = self.trace.placeholder(Input(device, dtype, (room,), (), 0))
        self.inputs.append((cell.slot, node))
        self.claimed.add(cell)
        if isinstance(traced := node.meta.get("val"), torch.Tensor):
            self.bases[storage_of(traced)] = None
        layout = Layout(tuple(value.shape), value.stride(), 0)
        return wrap(form(device, dtype, layout, room, False), cell)

    def form(self, traced: torch.Tensor) -> Form:
        """That of a new array, in the order that the traced one has in memory."""
        shape = self.sizes.of(traced.shape)
        order = dense_order(shape, self.sizes.of(traced.stride()))
        return fresh(self.device(traced), self.dtype(traced), shape, order)

    def lies_as(self, x: Array, traced: torch.Tensor) -> bool:
        steps = zip(x.shape, x.strides, self.sizes.of(traced.stride()), strict=True)
        return not x.size or all(size == 1 or a == b for size, a, b in steps)

    def viewed(self, x: Array, known: torch.Tensor, traced: torch.Tensor) -> Array | None:
        """`x` lies as the `known` tensor does. This is another on its storage, if it is inside."""
        shape, strides = self.sizes.of(traced.shape), self.sizes.of(traced.stride())
        start, offset = self.sizes.of((known.storage_offset(), traced.storage_offset()))
        first, reach = x._form.offset + offset - start, stretch(shape, strides)[1]
        if known.dtype != traced.dtype or not (0 in shape or 0 <= first < x._form.room - reach):
            return None
        return wrap(x._form.viewed(shape, strides, offset - start), x._cell)

    def in_storage(self, traced: torch.Tensor) -> Array | None:
        """A tensor as it was traced, on its settled base if it can have one."""
        if (found := self.bases.get(key := storage_of(traced))) is None:
            return None
        first, base = found
        if key not in self.settled:
            alone = base._form.order is not None and base._cell not in self.claimed
            if not (alone and base._cell.tape is self.trace and self.lies_as(base, first)):
                base = copied(base, self.form(first))
            if not self.lies_as(base, first):
                return None
            self.claimed.add(base._cell)
            self.settled[key] = base
        return self.viewed(self.settled[key], first, traced)

    def finish(self, done: set[Node], stop: int, refusal: str | None) -> Stretch:
        slots: set[int] = set()

        def described(traced: Dynamic, value: Dynamic) -> Dynamic:
            if isinstance(value, tuple | list) and isinstance(traced, tuple | list):
                return [described(*pair) for pair in zip(traced, value, strict=True)]
            if not isinstance(value, Array):
                return value
            if (found := self.in_storage(traced)) is None:
                of_input = self.bases.get(storage_of(traced)) is None
                plain = value._cell.tape is self.trace and min(value.strides, default=0) >= 0
                found = value if of_input and plain else copied(value, self.form(traced))
            slots.add(found._cell.slot)
            return _View(found._cell.slot, found._form.layout)

        outputs = {
            node: described(node.meta.get("val"), value)
            for node, value in self.lowered.items()
            if not done.issuperset(node.users)
        }
        entries = self.trace.entries
        kept = [k in slots or isinstance(entry[0], Input) for k, entry in enumerate(entries)]
        return Stretch(
            stop,
            refusal,
            self.sizes,
            Runner(Program(entries, kept), self.trace.numbers),
            len(entries),
            self.inputs,
            {slot: buffer for buffer, slot in self.trace.inputs.items()},
            outputs,
            frozenset(slots.intersection(slot for slot, _ in self.inputs)),
            [node for node in self.values if done.issuperset(node.users)],
        )


@dataclass(frozen=True)
class _Traced:
    """See `registry.Traced`."""

    tracer: _Tracer
    node: Node
    value: Dynamic

    @property
    def dtype(self) -> DType:
        return self.tracer.dtype(self.value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tracer.sizes.of(self.value.shape)

    @property
    def form(self) -> Form:
        return self.tracer.form(self.value)

    def __getitem__(self, position: int) -> _Traced:
        return _Traced(self.tracer, self.node, self.value[position])

    def is_used(self, position: int) -> bool:
        return any(
            user.target is not operator.getitem or (user.args[1] == position and bool(user.users))
            for user in self.node.users
        )

    def fills_storage(self) -> bool:
        x, of = self.argument(0), self.tracer.sizes.of
        nbytes, size = of((x.untyped_storage().nbytes(), x.numel()))
        return (
            nbytes == size * x.element_size()
            and dense_order(of(x.shape), of(x.stride())) is not None
        )

    def argument(self, position: int) -> Dynamic:
        return map_arg(self.node.args[position], lambda node: node.meta["val"])

    def restrided(self, x: Array) -> Array:
        tracer, known = self.tracer, self.argument(0)
        if tracer.bases.get(storage_of(self.value)) is not None:
            found = tracer.in_storage(self.value)
        else:
            is_view = any(x._cell.slot == slot for slot, _ in tracer.inputs)
            found = (
                tracer.viewed(x, known, self.value)
                if is_view and tracer.lies_as(x, known)
                else None
            )
        if found is None:
            raise Unsupported("it reaches memory outside its operand")
        return found
