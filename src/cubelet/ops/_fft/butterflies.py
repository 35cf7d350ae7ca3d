"""Complex numbers in kernels, roots of unity, and the transforms of a few values."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cubelet.lang.dtypes import DType, f32, f64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.std.maths.polynomials import odd_series, polynomial

# Taylor's series, with enough terms for an eighth of a turn.
_TERMS = {f32: 4, f64: 8}
_SINE = {
    t: [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, n + 1)] for t, n in _TERMS.items()
}
_COSINE = {t: [(-1) ** k / math.factorial(2 * k) for k in range(n + 2)] for t, n in _TERMS.items()}


@dataclass(frozen=True)
class Complex:
    real: Dynamic
    imag: Dynamic

    @func
    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    @func
    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    @func
    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    @func
    def scaled(self, factor: Dynamic) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    @func
    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    @func
    def turned(self) -> Complex:
        """Times -i."""
        return Complex(self.imag, -self.real)


@func
def entry(table: Dynamic, k: Dynamic) -> Complex:
    """From a table whose real and imaginary parts alternate."""
    pair = table.vectors(2)[k]
    return Complex(pair[0], pair[1])


@dataclass(frozen=True)
class Circle:
    """The roots of unity of one order."""

    order: int
    # As an argument, this makes `cb.index` wide enough to count quarter steps.
    reach: int
    quarter_step: Dynamic

    @classmethod
    def of(cls, order: int, dtype: DType) -> Circle:
        return cls(order, 4 * order, dtype.dtype.type(math.pi / 2 / order))

    @func
    def root(self, k: Dynamic) -> Complex:
        """exp(-2πik / order), for k below the order.

        Whole quarter turns come off as integers, so the error does not grow with the order.
        """
        step = self.quarter_step
        quarters = int(cast(k, step.dtype) * (step * (8 / math.pi)) + 0.5)
        angle = cast(quarters * self.order - 4 * k, step.dtype) * step
        z = Complex(polynomial(angle * angle, _COSINE), odd_series(angle, _SINE))
        odd = quarters & 1 != 0
        z = Complex(where(odd, z.imag, z.real), where(odd, -z.real, z.imag))
        return z.scaled(where(quarters & 2 != 0, -1, 1))


@func
def _twiddled(z: Complex, k: int, n: int) -> Complex:
    """Times exp(-2πik / n), for a k in the first half turn of an n that divides 8."""
    eighths = 8 * k // n
    if eighths % 2:
        z = (z + z.turned()).scaled(math.sqrt(0.5))
    return z.turned() if eighths >= 2 else z


@func
def _odd_dft(x: list[Complex]) -> list[Complex]:
    """Results k and n - k have the same cosines, and opposite sines."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[n - j] for j in half], [x[j] - x[n - j] for j in half]
    cosines, sines = [], []
    for k in tuple(half):
        angles = [2 * math.pi * (j * k % n) / n for j in half]
        cosines.append(_total([x[0], *(sums[j - 1].scaled(math.cos(angles[j - 1])) for j in half)]))
        sines.append(_total([differences[j - 1].scaled(math.sin(angles[j - 1])) for j in half]))
    low = [cosines[k - 1] + sines[k - 1].turned() for k in half]
    high = [cosines[k - 1] - sines[k - 1].turned() for k in half]
    return [_total([x[0], *sums]), *low, *high[::-1]]


@func
def _total(terms: list[Complex]) -> Complex:
    return terms[0] if len(terms) == 1 else _total(terms[:-1]) + terms[-1]


@func
def dft(x: list[Complex]) -> list[Complex]:
    """The transform of 2, 4, 8 or an odd number of values."""
    n = len(x)
    if n % 2:
        return _odd_dft(x)
    even, odd = dft(x[::2]), dft(x[1::2])
    odd = [_twiddled(z, k, n) for k, z in enumerate(odd)]
    return [even[k] + odd[k] for k in range(n // 2)] + [even[k] - odd[k] for k in range(n // 2)]


@func
def untangled(z: Complex, mirror: Complex, root: Complex) -> Complex:
    """Twice term k of the transform of 2m reals, from terms k and m - k of that of their m pairs.

    `root` is exp(-πik / m). On conjugates, the same formula undoes itself.
    """
    return z + mirror.conjugate() + ((z - mirror.conjugate()) * root).turned()
