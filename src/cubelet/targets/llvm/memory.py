"""Loads, stores, atomics and faults. The offset's stride picks a scalar, a vector or a gather."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Sequence

from cubelet.ir.attributes import Atomic, AtomicKind, Order
from cubelet.ir.nodes import TRUE, Op, Value
from cubelet.ir.ops import FAULT_VALUES, STORE
from cubelet.ir.queries import split_offset
from cubelet.ir.types import BOOL, Space, Type
from cubelet.targets.llvm.arithmetic import column
from cubelet.targets.llvm.guessing import Attempt
from cubelet.targets.llvm.lanes import Lanes
from cubelet.targets.llvm.prefetching import FURTHEST_BYTES, LINE_BYTES, Relay
from cubelet.targets.llvm.text import Operand, Phi, element_type, number, numbers, zero

# A fault record is the site's number plus one, then its values, all as 64-bit words.
RECORD_BYTES = 8 * (1 + FAULT_VALUES)
# Up to this stride, loading everything in between and shuffling beats a gather.
_DENSE_STRIDE = 4
# For AVX-512, LLVM merges a truncation to one of these into a masked store. If it then finds that
# the mask has just one lane, it stores that lane at its old width, over the elements after it.
_TRUNCATED = ("i8", "i16", "i32")


def _stored_type(type: Type) -> str:
    return "i8" if type is BOOL else element_type(type)


def _to_memory(lanes: Lanes, value: Operand) -> Operand:
    return lanes.writer.convert("zext", value, value.of("i8")) if value.element == "i1" else value


def _from_memory(lanes: Lanes, value: Operand, type: Type) -> Operand:
    return lanes.writer.compare("icmp ne", value, zero(value)) if type is BOOL else value


def _ask_for(lanes: Lanes, pointer: Operand, nbytes: int, writing: bool) -> None:
    # Whether to write, how long to keep the line, and that it holds data.
    writer, how = lanes.writer, [number(int(writing)), number(3), number(1)]
    for start in range(0, nbytes, LINE_BYTES):
        writer.call("llvm.prefetch.p0", None, [writer.offset("i8", pointer, number(start)), *how])


def prefetch(lanes: Lanes, op: Op) -> list[Operand]:
    """Only if the lanes have one element or neighbours. Others would cost as much as a gather."""
    memory, offset = op.operands
    if (stride := lanes.strides[offset]) is not None and 0 <= stride <= 1:
        type = memory.memory.element
        first = lanes.writer.offset(_stored_type(type), lanes.held(memory), lanes.held(offset))
        _ask_for(lanes, first, lanes.count**stride * type.size, op.detail(bool))
    return []


class _Access:
    def __init__(self, lanes: Lanes, op: Op) -> None:
        self.lanes, self.writer = lanes, lanes.writer
        memory, self.offset, self.predicate = op.operands[:3]
        self.type, self.local = memory.memory.element, memory.memory.space is Space.LOCAL
        self.element, self.align = _stored_type(self.type), number(self.type.size)
        self.base, self.stride = lanes.held(memory), lanes.strides[self.offset]
        self.vector = Operand(self.element, lanes.count, "")
        # Lane 0's offset, where the stride is a guess that has been tested.
        self.start: Operand | None = None

    def by_cases(
        self, make: Callable[[_Access], list[Operand]], strides: Container[int | None]
    ) -> list[Operand]:
        """Spare a gather in the planes whose offsets turn out to have one of these strides."""
        lanes, writer = self.lanes, self.writer
        if self.stride is not None or self.local or lanes.guesses[self.offset] not in strides:
            return make(self)
        usual, offsets = copy.copy(self), writer.frozen(lanes.vector(self.offset))
        usual.stride, usual.start = lanes.guesses[self.offset], writer.extract(offsets, number(0))
        attempt = Attempt(lanes, lanes.where(self.predicate))
        guessed = lanes.stepped(usual.start, usual.stride)
        attempt.give_up_if(writer.compare("icmp ne", offsets, guessed))
        return attempt.finish(make(usual), lambda: make(self))

    def prefetch(self, op: Op) -> None:
        writer = self.writer
        if ahead := self.lanes.ahead.get(op):
            far = number(ahead.number, "i64")
            if ahead.factor is not None:
                factor = writer.convert("sext", self.lanes.held(ahead.factor), far)
                far = writer.binary("mul", factor, far)
            later = writer.offset(self.element, self.first(), far)
        elif relay := self.lanes.relays.get(op):
            later = writer.offset("i8", self.first(), self.relayed(op, relay))
        else:
            return
        nbytes = self.lanes.count * op.detail(int) * self.type.size
        _ask_for(self.lanes, later, nbytes, op.kind is STORE)

    def relayed(self, op: Op, relay: Relay) -> Operand:
        """The bytes from this access to the same one of a later plane, or 0 if that is unknown."""
        writer, trails, word = self.writer, self.lanes.trails, number(0, "i64")
        if relay not in trails:
            trails[relay] = self.lanes.allocate(16, zeroed=True)
        last, far = (writer.offset("i64", trails[relay], number(k)) for k in range(2))
        if op is relay.first:
            address = writer.convert("ptrtoint", self.first(), word)
            step = writer.binary("sub", address, writer.load(word, last))
            near = writer.compare("icmp ule", step, word.like(FURTHEST_BYTES // relay.turns))
            ahead = writer.binary("mul", step, word.like(relay.turns))
            writer.store(address, last)
            writer.store(writer.select(near, ahead, word), far)
        return writer.load(word, far)

    def first(self, more: int = 0) -> Operand:
        """The address of lane 0's element, or of one `more` further on."""
        if (start := self.start) is None:
            value, beyond = split_offset(self.offset)
            start, more = self.lanes.held(value), more + beyond
        pointer = self.writer.offset(self.element, self.base, start)
        return self.writer.offset(self.element, pointer, number(more)) if more else pointer

    def each(self, more: int = 0) -> Operand:
        """The address of every lane's element."""
        writer, index = self.writer, self.lanes.vector(self.offset)
        if self.local:
            index = writer.binary("mul", index, index.like(index.lanes))
            index = writer.binary("add", index, numbers(range(index.lanes), index.element))
        base = writer.offset(self.element, self.base, number(more)) if more else self.base
        return writer.offset(self.element, base, index)

    def row(self) -> Operand:
        """The address of all lanes' copies of one local element."""
        index = self.lanes.held(self.offset)
        if self.predicate is not TRUE:
            index = self.writer.select(self.wanted(), index, zero(index))
        return self.writer.offset(f"[{self.lanes.count} x {self.element}]", self.base, index)

    def wanted(self) -> Operand:
        """Whether the predicate holds on any active lane."""
        if self.lanes.strides[self.predicate] == 0:
            return self.lanes.held(self.predicate)
        return self.lanes.any(self.lanes.restrict(self.lanes.vector(self.predicate)))

    def zeroed(self, value: Operand) -> Operand:
        if self.predicate is TRUE:
            return value
        return self.writer.select(self.lanes.vector(self.predicate), value, zero(value))

    def read(self, like: Operand, pointer: Operand, mask: Operand | None) -> Operand:
        if mask is None:
            return self.writer.load(like, pointer, self.type.size)
        name = f"llvm.masked.{'gather' if pointer.lanes else 'load'}.{like.suffix}.{pointer.suffix}"
        return self.writer.call(name, like, [pointer, self.align, mask, zero(like)])

    def write(self, value: Operand, pointer: Operand, mask: Operand | None) -> None:
        writer, lanes = self.writer, self.lanes
        if mask is None:
            writer.store(value, pointer, self.type.size)
            return
        name = (
            f"llvm.masked.{'scatter' if pointer.lanes else 'store'}.{value.suffix}.{pointer.suffix}"
        )
        if lanes.machine.cheap_masks and not pointer.lanes and value.element in _TRUNCATED:
            value = writer.fenced(value)
        arguments = [value, pointer, self.align, mask]
        if pointer.lanes or lanes.machine.cheap_masks:
            writer.call(name, None, arguments)
            return
        # Without mask registers a masked store is many times slower than a plain one.
        bits, labels = lanes.bits(mask), [writer.label(stem) for stem in ("all", "some", "after")]
        writer.branch(writer.compare("icmp eq", bits, bits.like(-1)), labels[0], labels[1])
        writer.start(labels[0])
        writer.store(value, pointer, self.type.size)
        writer.jump(labels[2])
        writer.start(labels[1])
        writer.call(name, None, arguments)
        writer.jump(labels[2])
        writer.start(labels[2])

    def spread(self, mask: Operand | None, stride: int, used: int) -> Operand | None:
        """The mask for `stride` elements a lane, of which the first `used` are wanted."""
        if stride == 1 or (mask is None and stride == used):
            return mask
        count = self.lanes.count
        order = (k // stride if k % stride < used else count for k in range(count * stride))
        return self.writer.shuffle(mask or self.lanes.everyone(), order)


def load(lanes: Lanes, op: Op) -> list[Operand]:
    access, count = _Access(lanes, op), len(op.results)
    access.prefetch(op)
    values = access.by_cases(lambda case: _load(lanes, case, count), (0, count))
    return [_from_memory(lanes, value, access.type) for value in values]


def _load(lanes: Lanes, access: _Access, count: int) -> list[Operand]:
    if access.stride == 0 and access.local:
        return [access.zeroed(lanes.writer.load(access.vector, access.row(), access.type.size))]
    if access.stride == 0:
        return _load_uniform(lanes, access, count)
    if access.stride is not None and count <= access.stride <= max(count, _DENSE_STRIDE):
        return _load_varying(lanes, access, 0, count)
    # Neighbouring lanes' runs overlap, or lie far apart, so each element goes by itself.
    return [_load_varying(lanes, access, k, 1)[0] for k in range(count)]


def _load_varying(lanes: Lanes, access: _Access, first: int, count: int) -> list[Operand]:
    writer, like, mask = lanes.writer, access.vector, lanes.where(access.predicate)
    stride = None if access.local else access.stride
    if stride == -1:
        backwards = range(lanes.count - 1, -1, -1)
        pointer = access.first(first + 1 - lanes.count)
        whole = access.read(like, pointer, mask and writer.shuffle(mask, backwards))
        return [writer.shuffle(whole, backwards)]
    if stride is None or not 0 < stride <= max(count, _DENSE_STRIDE):
        return [access.read(like, access.each(first), mask or lanes.everyone())]
    wide = Operand(like.element, like.lanes * stride, "")
    whole = access.read(wide, access.first(first), access.spread(mask, stride, count))
    parts = (range(k, whole.lanes, stride) for k in range(count))
    return [whole] if stride == 1 else [writer.shuffle(whole, part) for part in parts]


def _load_uniform(lanes: Lanes, access: _Access, count: int) -> list[Operand]:
    writer, pointer = lanes.writer, access.first()
    if access.predicate is not TRUE:
        writer.globals["@zeros"] = "@zeros = private constant [16 x i64] zeroinitializer"
        pointer = writer.select(access.wanted(), pointer, Operand("ptr", 0, "@zeros"))
    places = [writer.offset(access.element, pointer, number(k)) for k in range(count)]
    values = [writer.load(number(0, access.element), place, access.type.size) for place in places]
    uniform = lanes.strides[access.predicate] == 0 and access.start is None
    return values if uniform else [access.zeroed(lanes.splat(value)) for value in values]


def store(lanes: Lanes, op: Op) -> list[Operand]:
    access, items = _Access(lanes, op), op.operands[3:]
    access.prefetch(op)
    return access.by_cases(lambda case: _store(lanes, case, items), (len(items),))


def _store(lanes: Lanes, access: _Access, items: Sequence[Value]) -> list[Operand]:
    writer, mask = lanes.writer, lanes.where(access.predicate)
    if access.stride == 0 and not access.local:
        with writer.when(access.wanted()):
            for k, item in enumerate(items):
                value = _to_memory(lanes, lanes.on_first(item, mask or lanes.everyone()))
                writer.store(value, access.first(k), access.type.size)
        return []
    values = [_to_memory(lanes, lanes.vector(item)) for item in items]
    if access.stride == 0:
        row, (value,) = access.row(), values
        if mask is not None:
            value = writer.select(mask, value, writer.load(value, row, access.type.size))
        writer.store(value, row, access.type.size)
    elif access.stride == -1 and len(items) == 1 and not access.local:
        backwards = range(lanes.count - 1, -1, -1)
        value, mask = writer.shuffle(values[0], backwards), mask and writer.shuffle(mask, backwards)
        access.write(value, access.first(1 - lanes.count), mask)
    elif access.stride == len(items) and not access.local:
        access.write(
            _interleave(lanes, values), access.first(), access.spread(mask, len(items), len(items))
        )
    else:
        for k, value in enumerate(values):
            access.write(value, access.each(k), mask or lanes.everyone())
    return []


def _interleave(lanes: Lanes, values: list[Operand]) -> Operand:
    count, parts = len(values), values
    if count == 1:
        return values[0]
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], None], strict=False)
        parts = [lanes.writer.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
    return lanes.writer.shuffle(
        parts[0], (k % count * lanes.count + k // count for k in range(count * lanes.count))
    )


_ORDERS = {
    Order.RELAXED: "monotonic",
    Order.ACQUIRE: "acquire",
    Order.RELEASE: "release",
    Order.ACQ_REL: "acq_rel",
}
_UPDATES = {
    AtomicKind.STORE: ("xchg", "xchg", "xchg"),
    AtomicKind.EXCHANGE: ("xchg", "xchg", "xchg"),
    AtomicKind.ADD: ("fadd", "add", "add"),
    AtomicKind.MIN: ("", "min", "umin"),
    AtomicKind.MAX: ("", "max", "umax"),
    AtomicKind.AND: ("", "and", "and"),
    AtomicKind.OR: ("", "or", "or"),
    AtomicKind.XOR: ("", "xor", "xor"),
}


def atomic(lanes: Lanes, op: Op) -> list[Operand]:
    """One scalar operation for each active lane, in order."""
    access, writer = _Access(lanes, op), lanes.writer
    bits = lanes.bits(lanes.where(access.predicate) or lanes.everyone())
    # Reading a lane by a run-time number goes through memory, so that is done once, here.
    sources = [_LaneSource(lanes, value) for value in (op.operands[1], *op.operands[3:])]
    olds = lanes.allocate(access.type.size * lanes.count)
    writer.store(zero(access.vector), olds)
    head, body, after = (writer.label(stem) for stem in ("lanes", "lane", "after"))
    before = writer.jump(head)
    writer.start(head)
    left = Phi(writer, bits)
    left.add(bits, before)
    writer.branch(writer.compare("icmp ne", left.value, zero(bits)), body, after)
    writer.start(body)
    lane = lanes.lowest(left.value)
    lane = writer.convert("zext", lane, number(0, "i64"))
    offset, *values = (source.read(lane) for source in sources)
    pointer = writer.offset(access.element, access.base, offset)
    private = op.operands[0].memory.space is Space.SHARED
    old = (_update_private if private else _update)(
        lanes, op.detail(Atomic), access, pointer, values
    )
    writer.store(old, writer.offset(access.element, olds, lane))
    rest = writer.binary("and", left.value, writer.binary("sub", left.value, bits.like(1)))
    left.add(rest, writer.jump(head))
    writer.start(after)
    return [_from_memory(lanes, writer.load(access.vector, olds), access.type)]


class _LaneSource:
    def __init__(self, lanes: Lanes, value: Value) -> None:
        self.writer, self.pointer = lanes.writer, None
        self.value = _to_memory(
            lanes, lanes.held(value) if lanes.strides[value] == 0 else lanes.vector(value)
        )
        if self.value.lanes:
            self.pointer = lanes.allocate(value.type.size * lanes.count)
            self.writer.store(self.value, self.pointer)

    def read(self, lane: Operand) -> Operand:
        if self.pointer is None:
            return self.value
        element = self.value.element
        return self.writer.load(number(0, element), self.writer.offset(element, self.pointer, lane))


def _update(
    lanes: Lanes, how: Atomic, access: _Access, pointer: Operand, values: list[Operand]
) -> Operand:
    writer, like, size = lanes.writer, number(0, access.element), access.type.size
    order = _ORDERS[how.order]
    reading = "acquire" if how.order in (Order.ACQUIRE, Order.ACQ_REL) else "monotonic"
    if how.kind is AtomicKind.LOAD:
        return writer.value(like, f"load atomic {like.type}, {pointer} {reading}, align {size}")
    if how.kind is not AtomicKind.CAS:
        name = _UPDATES[how.kind][column(access.type)]
        return writer.value(like, f"atomicrmw {name} {pointer}, {values[0]} {order}, align {size}")
    word = number(0, f"i{8 * size}")
    expected, new = (writer.convert("bitcast", value, word) for value in values)
    pair = writer.value(
        word, f"cmpxchg {pointer}, {expected}, {new} {order} {reading}, align {size}"
    )
    return writer.convert(
        "bitcast", writer.value(word, f"extractvalue {{{word.type}, i1}} {pair.name}, 0"), like
    )


def _update_private(
    lanes: Lanes, how: Atomic, access: _Access, pointer: Operand, values: list[Operand]
) -> Operand:
    """A cube runs on one thread, so its shared memory needs no atomic instruction."""
    writer, size = lanes.writer, access.type.size
    old = writer.load(number(0, access.element), pointer, size)
    if how.kind is AtomicKind.LOAD:
        return old
    if how.kind is AtomicKind.CAS:
        bits = (
            writer.convert("bitcast", value, number(0, f"i{8 * size}"))
            for value in (old, values[0])
        )
        new = writer.select(writer.compare("icmp eq", *bits), values[1], old)
    elif how.kind in (AtomicKind.MIN, AtomicKind.MAX):
        new = writer.intrinsic(f"{'s' if access.type.is_signed else 'u'}{how.kind}", old, values[0])
    else:
        name = _UPDATES[how.kind][column(access.type)]
        new = values[0] if name == "xchg" else writer.binary(name, old, values[0])
    writer.store(new, pointer, size)
    return old


def fault(lanes: Lanes, op: Op) -> list[Operand]:
    writer, condition, word = lanes.writer, op.operands[0], number(0, "i64")
    # The second half takes what faults after the first write.
    record = lanes.fault_record = lanes.fault_record or lanes.allocate(2 * RECORD_BYTES)
    uniform = lanes.strides[condition] == 0
    mask = lanes.everyone() if uniform else lanes.restrict(lanes.vector(condition))
    with writer.when(lanes.held(condition) if uniform else lanes.any(mask), rarely=True):
        taken = writer.compare("icmp ne", writer.load(word, record), word)
        record = writer.offset(
            f"[{RECORD_BYTES} x i8]", record, writer.convert("zext", taken, word)
        )
        writer.store(number(op.detail(int) + 1, "i64"), record)
        for k, value in enumerate(op.operands[1:], start=1):
            found = writer.convert("zext", lanes.on_first(value, mask), word)
            writer.store(found, writer.offset("i64", record, number(k)))
    return []
