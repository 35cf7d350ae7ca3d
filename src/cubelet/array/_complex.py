"""Element-wise functions of complex arrays, as operations on their parts.

Each function here makes what `_dispatch.py` calls off the usual path. That leaves real operands
to the real operation.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence

import numpy as np

from cubelet.array import _complex_kernels as kernels
from cubelet.array._array import Array
from cubelet.array._conversion import asarray
from cubelet.array._dispatch import Kernel, Otherwise
from cubelet.array._errors import KindError
from cubelet.array._forms import fresh
from cubelet.array._operations import Operation, broadcast, copied, operands_of
from cubelet.array._pairs import Complex, paired, parts
from cubelet.array._signatures import of_parts
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._numbers import working_type

# A real and an imaginary part, each an array or a number. A real operand has None for the second.
Split = tuple[Dynamic, Dynamic]

_negative = Operation(operator.neg, of_parts)


def is_complex(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return bool(x.dtype.kind == "c")
    return isinstance(x, Complex | numbers.Complex) and not isinstance(x, numbers.Real)


def split(operands: Sequence[Dynamic]) -> list[Split]:
    first = next((x for x in operands if isinstance(x, Array)), None)
    if first is None:
        raise KindError("this takes a cb.Array, not only numbers", "use asarray first")
    found: list[Split] = []
    for x in operands:
        x = asarray(x, device=first.device) if isinstance(x, np.ndarray | np.complexfloating) else x
        if isinstance(x, Complex):
            found.append((x._real, x._imag))
        elif is_complex(x):
            number: Dynamic = x
            found.append((float(number.real), float(number.imag)))
        else:
            found.append((operands_of([parts(first)[0], x])[1], None))
    return found


def joined(real: Array, imag: Array | float) -> Complex:
    """A new array. `imag` is cast and broadcast as `real` is, which must be new itself."""
    shape = broadcast([real.shape, getattr(imag, "shape", ())])
    form = real._form
    if form.shape != shape or working_type(form.dtype) is not form.dtype:
        real = copied(real, form := fresh(form.device, working_type(form.dtype), shape))
    return paired(real, copied(imag, form))


def _given(compute: Callable[..., Array]) -> Otherwise:
    """`compute` gets the real operation and each operand split."""

    def otherwise(operation: Operation, *operands: Dynamic) -> Array:
        if any(map(is_complex, operands)):
            return compute(operation, *split(operands))
        return operation(*operands)

    return otherwise


def _filled(operands: Sequence[Split]) -> list[Dynamic]:
    return [0.0 if part is None else part for pair in operands for part in pair]


@functools.cache
def _both(kernel: Kernel, costly: bool) -> Callable[..., Array]:
    """The two operations fuse, and the compiler then computes what they share once."""

    @func
    def real(*values: Dynamic) -> Dynamic:
        return kernel(*values)[0]

    @func
    def imag(*values: Dynamic) -> Dynamic:
        return kernel(*values)[1]

    both = [Operation(part, of_parts, costly=costly) for part in (real, imag)]
    return lambda *operands: paired(*(part(*_filled(operands)) for part in both))


def by(kernel: Kernel) -> Otherwise:
    """From a kernel that gives both parts."""
    return _given(lambda _, *operands: _both(kernel, True)(*operands))


def real_by(kernel: Kernel, signature: Dynamic) -> Otherwise:
    """From a kernel that gives one real number or bool."""
    operation = Operation(kernel, signature)
    return _given(lambda _, *operands: operation(*_filled(operands)))


def _wide(operation: Operation) -> Operation:
    return _widened(operation.function)


@functools.cache
def _widened(kernel: Kernel) -> Operation:
    return Operation(kernel, of_parts)


@_given
def each_part(operation: Operation, x: Split) -> Array:
    return paired(*map(operation, x))


@_given
def conjugate(operation: Operation, x: Split) -> Array:
    return paired(operation(x[0]), _negative(x[1]))


@_given
def term_by_term(operation: Operation, a: Split, b: Split) -> Array:
    """A sum or a difference, in which a real operand leaves the imaginary part as it is."""
    combine = _wide(operation)
    if a[1] is not None and b[1] is not None:
        return paired(combine(a[0], b[0]), combine(a[1], b[1]))
    imag = a[1] if b[1] is None else b[1]
    subtracted = a[1] is None and operation.function is operator.sub
    return joined(combine(a[0], b[0]), -imag if subtracted else imag)


@_given
def product(operation: Operation, a: Split, b: Split) -> Array:
    """A real factor scales each part, so an infinity does not meet a zero that is not there."""
    if a[1] is not None and b[1] is not None:
        return _both(kernels.multiply, False)(a, b)
    pair, factor = (a, b[0]) if b[1] is None else (b, a[0])
    return paired(*(_wide(operation)(part, factor) for part in pair))


@_given
def quotient(operation: Operation, a: Split, b: Split) -> Array:
    if b[1] is None:
        return paired(*(_wide(operation)(part, b[0]) for part in a))
    return _both(kernels.divide, True)(a, b)


@_given
def square(_: Operation, x: Split) -> Array:
    return _both(kernels.multiply, False)(x, x)


@_given
def reciprocal(_: Operation, x: Split) -> Array:
    return _both(kernels.divide, True)((1.0, 0.0), x)


@_given
def power(_: Operation, a: Split, b: Split) -> Array:
    """A small whole exponent is taken by squaring, which is exact where it can be."""
    count = b[0]
    if isinstance(count, Array) or b[1] or not (1 < abs(count) <= 64 and count == int(count)):
        return _both(kernels.power, True)(a, b)
    times, found = _both(kernels.multiply, False), a
    for bit in bin(abs(int(count)))[3:]:
        found = split([times(found, found)])[0]
        found = split([times(found, a)])[0] if bit == "1" else found
    return paired(*found) if count > 0 else _both(kernels.divide, True)((1.0, 0.0), found)
