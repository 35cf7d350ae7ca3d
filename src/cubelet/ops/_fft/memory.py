"""How a pass reads and writes global memory, and all that it does to values on the way.

Every transform is a forward, complex one between these two ends. An inverse conjugates at both.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import vector, where
from cubelet.lang.values.casts import cast
from cubelet.ops._fft.butterflies import Circle, Complex, entry, untangled


class Form(enum.Enum):
    """How the terms in memory stand to those of the complex transform."""

    PLAIN = enum.auto()
    # Memory has the first half of the terms, and the others are their conjugates.
    HALF = enum.auto()
    # Memory has half the spectrum of real numbers, which are transformed as half as many pairs.
    PACKED = enum.auto()


class Line(NamedTuple):
    """One of a pass's transforms. A cube's lines differ only in `inner`."""

    outer: tuple[Dynamic, ...]
    inner: Dynamic


@dataclass(frozen=True)
class Step:
    """A stride. One that is known while compiling lets the CPU use vector accesses."""

    given: int | None
    known: Comptime[int | None]

    @func
    def times(self, count: Dynamic) -> Dynamic:
        return count * (self.given if self.known is None else self.known)


@dataclass(frozen=True)
class Linear:
    """A number that is linear in the coordinates of a line, and in a position along it."""

    origin: int
    outer: tuple[int, ...]
    inner: Step
    along: Step

    @func
    def at(self, line: Line, k: Dynamic) -> Dynamic:
        outer = sum(a * b for a, b in zip(line.outer, self.outer, strict=True))
        return self.origin + outer + self.inner.times(line.inner) + self.along.times(k)


@dataclass(frozen=True)
class Part:
    """Where real parts, imaginary parts or pairs of both lie. Past `length` they are zeros."""

    offsets: Linear
    length: int


class Tensors(NamedTuple):
    """The stretch of memory that each part lies in."""

    memories: tuple[Dynamic, ...] = ()
    # For Bluestein's algorithm: a term that is read is multiplied by its factor, and so is the
    # conjugate of one that is written.
    factors: Dynamic = None


@dataclass(frozen=True)
class End:
    """One end of a pass. With one part, its numbers are real unless they are `paired`."""

    parts: tuple[Part, ...]
    paired: Comptime[bool]
    # Which term of the whole transform each element of a line is.
    terms: Linear
    # Later terms are read as zeros, and not written.
    length: int
    form: Form
    # Of the imaginary parts in memory. It has the type in which the transform is worked out.
    sign: Dynamic
    scale: Dynamic
    # Of twice the length, for the packed form.
    circle: Circle | None
    # The host remembers an end without them, and the kernel adds them.
    tensors: Tensors

    @func
    def get(self, line: Line, k: Dynamic, wanted: Dynamic) -> Complex:
        found = []
        for part, memory in zip(self.parts, self.tensors.memories, strict=True):
            zero = cast(vector(0, 0) if self.paired else 0, memory.dtype)
            items = memory.vectors(2) if self.paired else memory
            item = items[part.offsets.at(line, k)] if wanted & (k < part.length) else zero
            found += [item[0], item[1]] if self.paired else [item]
        real, imag = [cast(value, self.sign.dtype) for value in [*found, 0][:2]]
        return Complex(real, imag * self.sign)

    @func
    def _put(self, line: Line, k: Dynamic, z: Complex) -> None:
        values = vector(z.real * self.scale, z.imag * (self.scale * self.sign))
        for which, memory in enumerate(self.tensors.memories):
            items = memory.vectors(2) if self.paired else memory
            items[self.parts[which].offsets.at(line, k)] = values if self.paired else values[which]

    @func
    def read(self, line: Line, j: Dynamic, wanted: Dynamic) -> Complex:
        """Only the loads are conditional, so that a GPU has several of them in flight."""
        k = self.terms.at(line, j)
        wanted &= k < self.length
        if self.form is Form.HALF:
            z = self.get(line, min(k, self.length - k), wanted)
            z = Complex(z.real, where(k == 0, 0, where(k > self.length - k, -z.imag, z.imag)))
        elif self.circle is not None:
            ends = [self.get(line, each, wanted) for each in (k, self.length - k)]
            z, mirror = [Complex(each.real, where(k == 0, 0, each.imag)) for each in ends]
            z = untangled(z, mirror, self.circle.root(min(k, self.length)))
        else:
            z = self.get(line, k, wanted)
        if self.tensors.factors is not None:
            z *= entry(self.tensors.factors, k) if wanted else Complex(0, 0)
        return z

    @func
    def write(self, line: Line, j: Dynamic, fetch: Callable[[Dynamic], Complex]) -> None:
        """`fetch` gives any element of the line. The packed form needs the line to be whole."""
        k = self.terms.at(line, j)

        def term(j: Dynamic, k: Dynamic) -> Complex:
            z, factors = fetch(j), self.tensors.factors
            return z if factors is None else z.conjugate() * entry(factors, k)

        if k < self.length:
            if self.circle is None:
                self._put(line, k, term(j, k))
            elif k == 0:
                self.put_ends(line, term(j, k))
            else:
                self.put_untangled(line, k, term(j, k), term(self.length - j, self.length - k))

    @func
    def put_ends(self, line: Line, z: Complex) -> None:
        zero = cast(0, z.real.dtype)
        self._put(line, 0, Complex(z.real + z.imag, zero))
        self._put(line, self.length, Complex(z.real - z.imag, zero))

    @func
    def put_untangled(self, line: Line, k: Dynamic, z: Complex, mirror: Complex) -> None:
        assert self.circle is not None
        self._put(line, k, untangled(z, mirror, self.circle.root(k)).scaled(0.5))
