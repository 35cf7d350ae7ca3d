"""The normal distribution's quantile function, with the same bits on every device.

For x = |2u - 1| and w = -log2(1 - x**2), the quantile of u has the size x * Q(w), and Q is smooth.
Only sums and products are used, since only those round alike everywhere. The polynomials
interpolate at Chebyshev nodes, and their coefficients are part of the stream.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cubelet.lang.dtypes import DType, f32, f64, i32, i64, u32, u64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast

# fmt: off
# log2(1 + s) / s, for 1 + s between the square roots of 1/2 and 2.
_LOGARITHM = {
    f32: (
        1.442695, -0.72135293, 0.4809167, -0.36022517, 0.28728887, -0.24927182, 0.23265257,
        -0.14275974,
    ),
    f64: (
        1.4426950408889634, -0.7213475204444594, 0.4808983469630432, -0.36067376023334324,
        0.2885390081764844, -0.24044917186896417, 0.20609928993778295, -0.18033698475403873,
        0.16029963883768322, -0.14426596746621373, 0.1311451137670102, -0.12028918018980896,
        0.11119352484099647, -0.1024662905839585, 0.09339108726434998, -0.09145627948836205,
        0.10231610673190701, -0.09530987731862185, 0.043157810072091136,
    ),
}
# Q as a polynomial in w less the middle of each range.
_PIECES = {
    (f32, 0, 8): (
        2.2179198, 0.23928216, -0.00346931, -0.00048027435, 6.797704e-05, -2.2196261e-06,
        -4.062928e-07, 5.157654e-08, 4.737813e-10, -3.7163855e-10,
    ),
    (f32, 8, 32): (
        5.035408, 0.13276595, -0.0016330573, 3.9290295e-05, -1.1606435e-06, 3.6621575e-08,
        -9.876634e-10, 2.288964e-11, -1.5963202e-12, -1.6015236e-14, 1.5257416e-14, -6.6045356e-16,
    ),
    (f64, 0, 8): (
        2.217919810404922, 0.23928215611150003, -0.0034691469974186305, -0.00048026524021428825,
        6.789359971377675e-05, -2.224096192765688e-06, -3.9094849266356887e-07,
        5.232682836960109e-08, -7.443719479111098e-10, -4.195687550558884e-10,
        4.0597336907767166e-11, 6.649351615016063e-13, -4.343617379769411e-13,
        2.842778516039602e-14, 1.870261241770561e-15, -4.2465356470967218e-16,
        1.4685375719462622e-17, 3.1315835654422212e-18, -3.268746139335749e-19,
        -1.0421291997289404e-20, 2.201085050447505e-21,
    ),
    (f64, 8, 24): (
        4.475361754080206, 0.14806711900693686, -0.0022437633394518453, 6.525424397163532e-05,
        -2.1958206730329552e-06, 6.740981958429845e-08, -9.318856664020705e-10,
        -1.0476049271878748e-10, 1.3612038981292971e-11, -1.042595715813183e-12,
        6.08179392048415e-14, -2.725986658328981e-15, 7.887925649121692e-17, 5.338738290289968e-19,
        -2.771053539383667e-19, 2.418460447599032e-20, -1.4197072106018007e-21,
        6.111999636155184e-23, -2.1108687752004166e-24, 4.052822033470304e-26,
        7.314849452967701e-27, -9.003789016204162e-28, 3.0700061011331404e-29,
    ),
    (f64, 24, 64): (
        7.605312131948963, 0.08963957413004152, -0.0005114045237463366, 5.7767441638691866e-06,
        -8.109983562432823e-08, 1.2702126946374513e-09, -2.1253535218363668e-11,
        3.717014879386335e-13, -6.709651433869872e-15, 1.2401963562648625e-16,
        -2.3342553607470364e-18, 4.455709754200412e-20, -8.611323670691355e-22,
        1.6694191517714764e-23, -3.1065656414681056e-25, 5.8740243062910556e-27,
        -1.5482044328806407e-28, 2.8394844387286113e-30, 8.039130292537109e-32,
        -2.3139021282205882e-33, -1.4594823332458515e-34, 3.02723963270879e-36,
        1.4169193121195848e-37, -3.5150799118943e-39,
    ),
}
# fmt: on
_SIGNED = {f32: i32, f64: i64}
_FRACTION_BITS = {f32: 23, f64: 52}


def _bits_of(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype.dtype).view(_SIGNED[dtype].dtype))


@func
def _settled(x: Dynamic) -> Dynamic:
    """Without its last bit, so that no compiler can fuse what makes it with what uses it."""
    return bitcast(bitcast(x, _SIGNED[x.dtype]) & -2, x.dtype)


@func
def _polynomial(x: Dynamic, coefficients: Sequence[float]) -> Dynamic:
    *lower, result = coefficients
    for coefficient in lower[::-1]:
        result = _settled(result * x) + coefficient
    return result


@func
def _factor(whole: Dynamic, rest: Dynamic, ranges: Sequence[tuple[int, int]]) -> Dynamic:
    """Q(whole - rest). All but one value in 500 is in the first range."""
    (start, end), dtype = ranges[0], rest.dtype
    if len(ranges) > 1 and dtype(whole - end) >= rest:
        return _factor(whole, rest, ranges[1:])
    return _polynomial(dtype(whole - (start + end) // 2) - rest, _PIECES[dtype, start, end])


@func
def normal_quantile(bits: Dynamic) -> Dynamic:
    """Of u = (bits + 1/2) / 2**width: an f32 for a u32, and an f64 for a u64."""
    dtype, width = {u32: (f32, 32), u64: (f64, 64)}[bits.dtype]
    upper = bits >> width - 1 != 0
    # 1 - x comes from the integer too, or the tails would have few digits.
    tail = where(upper, ~bits, bits) << 1 | 1
    x = _settled(dtype(~tail + 1) * 2.0**-width)
    code = bitcast(dtype(tail) * 2.0**-width * (1 + x), _SIGNED[dtype])
    exponent = code - _bits_of(math.sqrt(0.5), dtype) >> _FRACTION_BITS[dtype]
    s = _settled(bitcast(code - (exponent << _FRACTION_BITS[dtype]), dtype) - 1)
    rest = _settled(s * _polynomial(s, _LOGARITHM[dtype]))
    ranges = [key[1:] for key in _PIECES if key[0] is dtype]
    return _settled(where(upper, x, -x) * _factor(-i32(exponent), rest, ranges))
