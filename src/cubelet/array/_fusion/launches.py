"""Makes a group's formula, and launches the kernel that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from cubelet.array._fusion import reductions, rows
from cubelet.array._fusion.formulas import Formula, Role, Term, formula, placed
from cubelet.array._fusion.grouping import Access, Group
from cubelet.array._fusion.nodes import (
    Call,
    Entry,
    Layout,
    Map,
    Product,
    Reduce,
    ReduceThenMap,
    Store,
)
from cubelet.array._fusion.placements import Placement
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._copies import copy_into
from cubelet.ops._map import map_into
from cubelet.ops._matmul.call import matmul
from cubelet.ops._operands import Operand

Tensors = dict[int, Operand]


class Work:
    """The launches of a group. It `reads` and `makes` the values in some slots.

    `numbers` has the type of each of the tape's that it takes. `twins` pairs a slot that it makes
    with one that it reads, where the two could be the same memory.
    """

    def __init__(self, reads: Sequence[int], makes: Sequence[int]) -> None:
        self.reads, self.makes = tuple(dict.fromkeys(reads)), tuple(makes)
        self.numbers: dict[int, DType] = {}
        self.twins: list[tuple[int, int]] = []
        # Whether it only copies a twin, and whether it changes memory that it does not make.
        self.copies = self.stores = False
        # Whether just its last launch writes a tensor that it is given.
        self.single = False

    def launch(self, tensors: Tensors, numbers: dict[int, Dynamic]) -> None:
        """With nothing to do, as for an empty result, it is just this class."""


def work_for(group: Group, entries: Sequence[Entry]) -> Work:
    if isinstance(entries[group.root][0], Call):
        return _Called(group.root, entries)
    return _Fused(group, entries) if group.members else Work((), (group.root,))


def _viewed(x: Operand, layout: Layout) -> Dynamic:
    """The library takes an axis of one element as it would lie in a packed tensor."""
    shape, strides, after = layout.shape, list(layout.strides), 1
    for axis in reversed(range(len(shape))):
        strides[axis] = after if shape[axis] == 1 else strides[axis]
        after = max(after, shape[axis] * abs(strides[axis]))
    return x.strided(shape, strides, layout.offset).value


class _Called(Work):
    def __init__(self, slot: int, entries: Sequence[Entry]) -> None:
        self.node, *self.operands = entries[slot]
        super().__init__(self.operands, range(slot + 1, slot + 1 + len(self.node.results)))
        if self.node.updates and self.operands.count(first := self.operands[0]) == 1:
            self.twins = [(self.makes[0], first)] * (self.node.results[0] == self.node.operands[0])

    def launch(self, tensors: Tensors, numbers: dict[int, Dynamic]) -> None:
        sides = (self.makes, self.node.results), (self.operands, self.node.operands)
        results, operands = (
            [_viewed(tensors[slot], layout) for slot, layout in zip(*side, strict=True)]
            for side in sides
        )
        self.node.function(results, operands)


class _Fused(Work):
    def __init__(self, group: Group, entries: Sequence[Entry]) -> None:
        self.group, self.entries, self.root = group, entries, entries[group.root][0]
        self.sources: list[Access] = []
        self.targets = list(group.stored)
        numbers: dict[int, DType] = {}
        self.formula = self._formula(numbers)
        factors = () if group.product is None else entries[group.product.slot][1:]
        if stores := isinstance(self.root, Store):
            self.targets[0] = group.members[group.stored[0]][1]
        reads = [*(x.slot for x in self.sources + self.targets[:stores]), *factors]
        super().__init__(reads, [x.slot for x in self.targets[stores:]])
        self.numbers, self.stores = numbers, stores
        spread = [bool(_place(x).axes.intersection(group.line)) for x in self.targets]
        self.by_rows = bool(group.line) and (
            any(spread) or not reductions.takes_one_pass(self.formula)
        )
        # A plain copy of one tensor, in any order or type.
        self.plain = len(self.targets) == len(self.sources) == len(self.formula.terms) - 1 == 1
        self.plain &= isinstance(self.root, Map) and self.root.function is None
        self.plain = self.plain and self.formula.terms[1].casts[0] is self.root.dtype
        self.copies = self.plain and not stores
        if group.product is None:
            pairs = zip(self.targets[stores:], spread[stores:], strict=True)
            self.twins = [
                (target.slot, source.slot)
                for target, own in pairs
                for source in self.sources
                if (own or not group.line) and self._only_at(source.slot, target.place)
            ]
        self.staged = stores and self._reads_what_it_stores(spread[0])
        self.single = not self.staged

    def _formula(self, numbers: dict[int, DType]) -> Formula:
        terms: list[Term] = []
        known: dict[Access, int] = {}

        def term_of(access: Access, number: Dynamic = None) -> int:
            if access not in known:
                terms.append(new_term(access, number))
                known[access] = len(terms) - 1
            return known[access]

        def new_term(access: Access, number: DType) -> Term:
            if access.slot < 0:
                numbers[~access.slot] = number
                return Term(Role.NUMBER, number, position=len(numbers) - 1)
            node, reads = self.entries[access.slot][0], self.group.members.get(access)
            if reads is None:
                self.sources.append(access)
                return Term(Role.TENSOR, node.dtype, position=len(self.sources) - 1)
            if isinstance(node, Product):
                return Term(Role.PRODUCT, node.dtype)
            operands = tuple(
                map(term_of, reads[:1] if isinstance(node, Store) else reads, node.operands)
            )
            if isinstance(node, ReduceThenMap):
                return mapped_state(node, operands)
            if isinstance(node, Reduce):
                return Term(Role.REDUCTION, node.dtype, operands, reducer=node.reducer)
            return Term(
                Role.MAP,
                node.dtype,
                operands,
                0,
                node.function,
                node.casts[: len(operands)],
                None,
                node.costly,
            )

        def mapped_state(node: ReduceThenMap, operands: tuple[int, ...]) -> Term:
            first = len(terms)
            for k, dtype in enumerate(node.reducer.types):
                reducer = None if k else node.reducer
                terms.append(Term(Role.REDUCTION, dtype, operands[:1], reducer=reducer))
            given = (*range(first, len(terms)), *operands[1:])
            return Term(Role.MAP, node.dtype, given, 0, node.function, (node.dtype,) * len(given))

        results = tuple(map(term_of, self.group.stored))
        return formula(tuple(terms), results)

    def _only_at(self, slot: int, place: Placement | None) -> bool:
        return all(source.place == place for source in self.sources if source.slot == slot)

    def _reads_what_it_stores(self, spread: bool) -> bool:
        """Whether one unit may read an element that another writes."""
        (slot, place), domain = self.targets[0], self.group.domain
        written, alone = _place(self.targets[0]).span(domain), spread or not self.group.line
        others = (x for x in self.sources if x.slot == slot and not (alone and x.place == place))
        spans = (_place(x).span(domain) for x in others)
        return any(span.start < written.stop and written.start < span.stop for span in spans)

    def launch(self, tensors: Tensors, numbers: dict[int, Dynamic]) -> None:
        group, given = self.group, [numbers[k] for k in self.numbers]
        if group.product is not None:
            return self._multiply(tensors, given)
        sources, targets = (
            [_over(group.domain, tensors[x.slot], _place(x)) for x in side]
            for side in (self.sources, self.targets)
        )
        final = targets[0]
        if self.staged:
            own = [
                1 if not stride else size
                for size, stride in zip(final.shape, final.strides, strict=True)
            ]
            targets[0] = final.new(own).broadcast(final.shape)
        if self.by_rows:
            rows.launch(self.formula, targets, sources, given, group.line, self.root.device)
        elif group.line:
            reductions.launch(self.formula, targets, sources, given, group.line)
        elif self.plain:
            copy_into(targets[0], sources[0])
        else:
            map_into(self.formula.evaluate, targets, *sources, *given, kind=self.formula)
        if self.staged:
            copy_into(*(x.strided(own, x.strides) for x in (final, targets[0])))

    def _multiply(self, tensors: Tensors, numbers: list[Dynamic]) -> None:
        assert self.group.product is not None
        node, *factors = self.entries[self.group.product.slot]
        a, b = (
            _viewed(tensors[k], layout) for k, layout in zip(factors, node.operands, strict=True)
        )

        def layout(access: Access) -> Layout:
            strides = cast(Shape, self.group.in_product(_place(access), node.shape))
            return Layout(node.shape, strides, _place(access).offset)

        out = _viewed(tensors[self.targets[0].slot], layout(self.targets[0]))
        if len(self.formula.terms) == 1:
            matmul(a, b, out=out)
            return
        sources = []
        for access in self.sources:
            x = tensors[access.slot].strided(*layout(access))
            axes = tuple(axis for axis, stride in enumerate(x.strides) if stride)
            sources.append(_Source(x.permute(axes).value, axes))
        finish = _Finish(self.formula, tuple(sources), tuple(numbers))
        matmul(a, b, out=out, epilogue=_epilogue, epilogue_arguments=(finish,))


def _place(access: Access) -> Placement:
    assert access.place is not None
    return access.place


def _over(domain: Sequence[int], x: Operand, place: Placement) -> Operand:
    return x.strided(domain, place.strides(len(domain)), place.offset)


class _Source(NamedTuple):
    """It has just those of the product's axes along which it changes."""

    tensor: Tensor
    axes: Comptime[Shape]


@dataclass(frozen=True)
class _Finish:
    formula: Comptime[Formula]
    sources: tuple[_Source, ...]
    numbers: tuple[Dynamic, ...]


@func
def _epilogue(total: Dynamic, index: tuple[Dynamic, ...], finish: _Finish) -> Dynamic:
    own = finish.formula
    (product,) = [k for k, term in enumerate(own.terms) if term.role is Role.PRODUCT]
    loaded = [x.tensor[tuple(index[axis] for axis in x.axes)] for x in finish.sources]
    news = [own.terms[product].rounded(total), *loaded, *finish.numbers]
    known = placed(own.nothing, (product, *own.tensors, *own.numbers), news)
    return own.computed(known, own.maps)[own.results[0]]
