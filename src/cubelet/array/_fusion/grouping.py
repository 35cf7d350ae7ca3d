"""Decides which operations share a kernel.

It goes through the tape backwards. An operation joins the first group to use it, if that needs it
at just one placement, and else starts a group of its own. So groups run in the order of their
roots. One whose value is also wanted later is stored by the group that it joins.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cubelet.array._fusion import rows
from cubelet.array._fusion.nodes import (
    Call,
    Entry,
    Layout,
    Map,
    Node,
    Product,
    Reduce,
    Result,
    Store,
)
from cubelet.array._fusion.placements import Placement, row_major, through
from cubelet.lang.dtypes import bf16, f16, f32
from cubelet.ops._axes import Shape, restrided

# A kernel's operations, of which a costly one counts for several; and its tensors.
_MOST_WEIGHT, _COSTLY_WEIGHT = 96, 4
_MOST_TENSORS, _MOST_BOUND_TENSORS = 24, 7
# A costly operation is not repeated this many times over in a domain as large as this.
_REPEATS, _LARGE_DOMAIN = 16, 1 << 18
# Beside its own, the types that a product can store. It takes no bools, and widens for 64 bits.
_EPILOGUE_TYPES = f16, bf16, f32
# Hopper's tensor cores idle during an epilogue, which is repeated in the code for each of a unit's
# sums. A heavier one than this takes less time, and far less to compile, as a kernel of its own.
_MOST_TENSOR_CORE_WEIGHT, _FEW_ROWS = 10, 64


class Access(NamedTuple):
    """A value as a group sees it. A number has no placement."""

    slot: int
    place: Placement | None


@dataclass(eq=False)
class Group:
    """Operations that one kernel does at each point of a `domain`, whose sizes are above 1.

    Reductions go along the axes of the `line`. A group with no members is a call.
    """

    root: int
    domain: list[int]
    line: Shape = ()
    # Whether each line can have a team of its own, and so be gone over several times.
    by_rows: bool = False
    # The operands of each member, and what the members read that is not among them.
    members: dict[Access, tuple[Access, ...]] = field(default_factory=dict)
    reads: set[Access] = field(default_factory=set)
    stored: list[Access] = field(default_factory=list)
    product: Access | None = None
    weight: int = 0

    def in_product(self, place: Placement, shape: Shape) -> Shape | None:
        """A placement's strides along the axes of the group's product, which has this shape."""
        assert self.product is not None and self.product.place is not None
        return _along(self.product.place, place, self.domain, shape)


def _along(lead: Placement, place: Placement, domain: Sequence[int], shape: Shape) -> Shape | None:
    order = [axis for axis, _ in sorted(lead.steps, key=lambda step: -step[1])]
    strides = place.strides(len(domain))
    return restrided([domain[k] for k in order], [strides[k] for k in order], shape)


class _Use(NamedTuple):
    """With no `place`, the value must be in memory. An `inner` use feeds a reduction."""

    group: Group
    place: Placement | None
    inner: bool


def group(entries: Sequence[Entry], wanted: Sequence[bool]) -> list[Group]:
    """The groups that give the `wanted` values and make any store, in the order to run them."""
    grouper = _Grouper(entries, wanted)
    for slot in reversed(range(len(entries))):
        grouper.visit(slot)
    return grouper.groups[::-1]


class _Grouper:
    def __init__(self, entries: Sequence[Entry], wanted: Sequence[bool]) -> None:
        self.entries, self.wanted = entries, list(wanted)
        self.groups: list[Group] = []
        self.uses: list[list[_Use]] = [[] for _ in entries]
        self.readers = Counter(slot for _, *operands in entries for slot in set(operands))
        # For each value: a reduction of its size that it comes from; whether it reads no memory.
        self.origins: list[Reduce | None] = []
        self.constant: list[bool] = []
        for node, *operands in entries:
            slots = [k for k in operands if k >= 0] if _is_map(node) else None
            found = (self.origins[k] for k in slots or ())
            inherited = next((r for r in found if r is not None and r.size == node.size), None)
            self.origins.append(node if isinstance(node, Reduce) else inherited)
            self.constant.append(slots is not None and all(self.constant[k] for k in slots))

    def visit(self, slot: int) -> None:
        node, *operands = self.entries[slot]
        uses, wanted = self.uses[slot], self.wanted[slot]
        if not (uses or wanted or isinstance(node, Store)):
            return
        if isinstance(node, Result):
            self.wanted[operands[0]] = True
        elif isinstance(node, Call):
            self._require(self._start(slot, []), operands)
        elif isinstance(node, Map | Reduce | Product):
            if self._is_free(slot):
                uses = [use for use in dict.fromkeys(uses) if not self._join(slot, use, False)]
            if uses:
                first = min((use.group for use in uses), key=lambda each: each.root)
                own = [use for use in uses if use.group is first]
                use = own[0]._replace(inner=any(each.inner for each in own))
                agree = all(each.place == use.place for each in own)
                if agree and self._join(slot, use, wanted or len(own) < len(uses)):
                    return
            elif not (wanted or isinstance(node, Store)) or self._accompany(slot):
                return
            self._lead(slot)

    def _start(self, slot: int, domain: list[int]) -> Group:
        self.groups.append(Group(slot, domain))
        return self.groups[-1]

    def _require(self, group: Group, operands: Sequence[int]) -> None:
        for operand in operands:
            self.uses[operand].append(_Use(group, None, False))

    def _lead(self, slot: int) -> None:
        node = self.entries[slot][0]
        group = self._start(slot, [size for size in node.shape if size != 1])
        if node.size:
            place = row_major(range(len(group.domain)), group.domain)
            joined = self._join(slot, _Use(group, place, False), True)
            assert joined

    def _is_free(self, slot: int) -> bool:
        """Whether to do it again wherever it is used: it is a constant, or a cast that widens."""
        node, *operands = self.entries[slot]
        if not _is_map(node) or node.costly:
            return False
        if self.constant[slot]:
            return True
        source = self.entries[operands[0]][0] if node.function is None else None
        return source is not None and source.dtype.itemsize < node.dtype.itemsize

    def _accompany(self, slot: int) -> bool:
        """Join a result that nothing uses to a later one of its shape, which shares an operand."""
        node, *operands = self.entries[slot]
        if not _is_map(node):
            return False
        domain = [size for size in node.shape if size != 1]
        place = row_major(range(len(domain)), domain)
        near = (use.group for k in operands if k >= 0 for use in self.uses[k])
        found = next((g for g in near if g.members and g.domain == domain and not g.line), None)
        return found is not None and self._join(slot, _Use(found, place, False), True)

    def _join(self, slot: int, use: _Use, stored: bool) -> bool:
        """Make it a member of the group, if it can be. `stored` says that memory needs it too."""
        (group, place, inner), (node, *operands) = use, self.entries[slot]
        if place is None:
            return False
        access = Access(slot, place)
        if access in group.members:
            return not stored
        if isinstance(node, Product):
            return self._join_product(group, access, stored)
        if group.members and self._suits_its_product_better(group, slot, stored):
            return False
        found = self._line_for(group, slot, place, inner)
        if found is None or (stored and not self._can_store(group, node.size, place, *found)):
            return False
        domain, line, by_rows = found
        reads = reads_of(node, operands, place, domain, line)
        if group.members and not self._has_room(group, access, reads, stored):
            return False
        if any(read.place is None and read.slot >= 0 for read in reads):
            return False
        group.domain, group.line, group.by_rows = domain, line, by_rows
        group.members[access] = tuple(reads)
        group.weight += _weight(node)
        group.stored += [access] * stored
        group.reads.discard(access)
        group.reads.update(read for read in reads if read.slot >= 0)
        for k, read in enumerate(reads):
            if read.slot >= 0:
                is_target = isinstance(node, Store) and k == 1
                feeds = inner or (isinstance(node, Reduce) and k == 0)
                self.uses[read.slot].append(_Use(group, None if is_target else read.place, feeds))
        return True

    def _suits_its_product_better(self, group: Group, slot: int, stored: bool) -> bool:
        """Whether it narrows a product that this group would have to read, wide, from memory."""
        node, *operands = self.entries[slot]
        if not _is_map(node) or node.dtype not in _EPILOGUE_TYPES:
            return False
        for k, layout in zip(operands, node.operands, strict=True):
            if not isinstance(layout, Layout) or layout.offset or self.readers[k] > 1:
                continue
            source, *factors = self.entries[k]
            narrows = source.size == node.size and source.dtype.itemsize > node.dtype.itemsize
            if isinstance(source, Product) and narrows and not self.wanted[k]:
                weight = group.weight + _weight(node)
                return stored or not self._may_follow(group, weight, source, factors)
        return False

    def _line_for(
        self, group: Group, slot: int, place: Placement, inner: bool
    ) -> tuple[list[int], Shape, bool] | None:
        """The group's domain, line and `by_rows` with the value in it, if it suits them."""
        node, origin = self.entries[slot][0], self.origins[slot]
        domain, line, by_rows = group.domain, group.line, group.by_rows
        absent = tuple(axis for axis in range(len(domain)) if axis not in place.axes)
        repeats = math.prod(domain[axis] for axis in absent)
        if origin is None or not (absent or origin is node):
            wasteful = node.costly and repeats >= _REPEATS and absent != line
            return (
                None if wasteful and math.prod(domain) >= _LARGE_DOMAIN else (domain, line, by_rows)
            )
        if group.product is not None:
            return None
        if line:
            fits = absent == line and repeats == origin.length
            return (domain, line, by_rows) if fits and (by_rows or not inner) else None
        by_rows = rows.suits(origin)
        if not absent:
            added = [size for axis in origin.axes if (size := origin.source.shape[axis]) != 1]
            return domain + added, tuple(range(len(domain), len(domain) + len(added))), by_rows
        together = absent[-1] - absent[0] == len(absent) - 1
        return (domain, absent, True) if by_rows and together and repeats == origin.length else None

    def _can_store(
        self, group: Group, size: int, place: Placement, domain: list[int], line: Shape, rows: bool
    ) -> bool:
        """It must be met once at each point, or once on each line."""
        absent = tuple(axis for axis in range(len(domain)) if axis not in place.axes)
        allowed = absent == line or (rows and not absent)
        return allowed and group.product is None and place.covers(size, domain)

    def _has_room(self, group: Group, access: Access, reads: list[Access], stored: bool) -> bool:
        node = self.entries[access.slot][0]
        after = group.reads.union(reads) - {access}
        tensors = sum(read.slot >= 0 and not self.constant[read.slot] for read in after)
        tensors += len(group.stored) + stored + 2 * (group.product is not None)
        bound = node.device._target.capabilities.binds_tensors
        if tensors > (_MOST_BOUND_TENSORS if bound else _MOST_TENSORS):
            return False
        if group.product is not None:
            shape = self.entries[group.product.slot][0].shape
            if any(r.place and group.in_product(r.place, shape) is None for r in reads):
                return False
        return group.weight + _weight(node) <= _MOST_WEIGHT

    def _join_product(self, group: Group, access: Access, stored: bool) -> bool:
        """The rest of the group becomes its epilogue, which has one result."""
        (node, *operands), place = self.entries[access.slot], access.place
        assert place is not None
        if group.members:
            if stored or not self._may_follow(group, group.weight, node, operands):
                return False
            if len(place.steps) < len(group.domain) or not place.covers(node.size, group.domain):
                return False
            places = [each.place for each in (*group.reads, *group.stored) if each.place]
            if any(_along(place, each, group.domain, node.shape) is None for each in places):
                return False
            bound = node.device._target.capabilities.binds_tensors
            if bound and len(places) + 2 > _MOST_BOUND_TENSORS:
                return False
        group.product, group.members[access] = access, ()
        group.stored += [access] * stored
        group.reads.discard(access)
        self._require(group, operands)
        return True

    def _may_follow(self, group: Group, weight: int, node: Product, factors: Sequence[int]) -> bool:
        """Whether a group of this weight is of a kind that can be the product's epilogue."""
        root = self.entries[group.root][0]
        if group.line or group.product is not None or len(group.stored) > 1:
            return False
        if isinstance(root, Store) or root.dtype not in (node.dtype, *_EPILOGUE_TYPES):
            return False
        scope = node.device.matrix_scope(self.entries[factors[0]][0].dtype)
        large = scope == "group" and min(node.shape[-2:], default=0) >= _FEW_ROWS
        return weight <= _MOST_TENSOR_CORE_WEIGHT or not large


def _is_map(node: Node) -> bool:
    """Whether it is element-wise, and has a value."""
    return isinstance(node, Map) and not isinstance(node, Store)


def _weight(node: Map | Reduce) -> int:
    return _COSTLY_WEIGHT if isinstance(node, Reduce) or node.costly else 1


def reads_of(
    node: Map | Reduce, operands: Sequence[int], place: Placement, domain: list[int], line: Shape
) -> list[Access]:
    """Where a value at a placement reads its operands. A reduction goes along the line."""
    first = [_reduced(node, operands[0], place, domain, line)] if isinstance(node, Reduce) else []
    return first + [
        Access(slot, through(place, domain, *layout) if isinstance(layout, Layout) else None)
        for slot, layout in zip(operands[len(first) :], node.operands[len(first) :], strict=True)
    ]


def _reduced(node: Reduce, slot: int, place: Placement, domain: list[int], line: Shape) -> Access:
    (outer, (across,)), (inner, (along,)) = (node.split(reduced=flag) for flag in (False, True))
    start = through(place, domain, outer, across, node.source.offset)
    step = through(row_major(line, domain), domain, inner, along)
    return Access(slot, None if start is None or step is None else start.plus(step))
