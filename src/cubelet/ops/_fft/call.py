"""The four public transforms: checks their arguments, and states each as a complex transform."""

from __future__ import annotations

from typing import NamedTuple

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType, e2m1x2, f32, f64
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import Shape, require_axis, require_choice, require_integer
from cubelet.ops._copies import fill
from cubelet.ops._fft import passes, views
from cubelet.ops._fft.launches import Signal
from cubelet.ops._fft.memory import Form
from cubelet.ops._fft.tables import Home
from cubelet.ops._launching import quick_entry_point
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output, outputs
from cubelet.runtime.placement import place

# The power of the length that a forward transform is divided by. An inverse has the rest.
_NORMS = {"backward": 0, "ortho": 0.5, "forward": 1}


class _Input(NamedTuple):
    """`tensors` are as given, and `parts` are the real part and any imaginary one."""

    tensors: list[Operand]
    parts: tuple[Operand, ...]
    sign: int = 1


def _unpaired(x: Operand) -> tuple[Operand, ...]:
    return x.select(-1, 0), x.select(-1, 1)


def _read(x: Dynamic, form: str | None) -> _Input:
    if isinstance(x, tuple):
        parts = [operand(each, "x") for each in x]
        if len(parts) != 2 or len({(each.shape, each.dtype) for each in parts}) > 1:
            raise LaunchError(
                "a tuple 'x' must be a real and an imaginary part of one shape and type"
            )
        return _Input(parts, tuple(parts))
    if views.is_complex(x):
        whole = operand(views.as_pairs(x), "x")
        return _Input([whole], _unpaired(whole), -1 if views.is_conjugated(x) else 1)
    whole = operand(x, "x")
    if form == "pairs" and whole.shape[-1:] != (2,):
        raise LaunchError(
            f"with form='pairs', the shape of 'x' must end in 2, not be {whole.shape}"
        )
    return _Input([whole], _unpaired(whole) if form == "pairs" else (whole,))


def _precision(dtype: DType) -> DType:
    if dtype is e2m1x2:
        raise LaunchError("a transform needs one number in each element, so not e2m1x2")
    return f64 if dtype is f64 or (dtype.is_integer and dtype.itemsize >= 4) else f32


def _results(
    given: _Input, out: Dynamic, shape: Shape, form: str | None, in_place: bool
) -> tuple[list[Output], tuple[Operand, ...]]:
    """The outputs, and the parts that they hold. `form` is also "real" for a real result."""
    dtype, inputs = _precision(given.parts[0].dtype), given.tensors
    if form in ("real", "split"):
        count = 1 if form == "real" else 2
        out = (out,) if form == "real" and out is not None else out
        found = outputs(out, [(shape, dtype)] * count, inputs, in_place=in_place)
        return found, tuple(each.target for each in found)
    if form is None and out is not None:
        plain = views.is_complex(out) and not views.is_conjugated(out)
        out = views.as_pairs(out) if plain else out
        if not plain or (operand(out, "out").dtype, tuple(out.shape)) != (dtype, (*shape, 2)):
            raise LaunchError(
                f"'out' must be a plain complex tensor of shape {shape}, with parts of {dtype}"
            )
    elif form is None and not views.has_complex_types(inputs[0].base):
        raise LaunchError(
            f"{describe(inputs[0].base)} cannot hold the complex result",
            "pass form='split' for a tuple of two tensors, or form='pairs' for a last axis of 2, "
            "which a complex input must then have too",
        )
    result = Output(out, (*shape, 2), dtype, inputs, in_place=in_place)
    return [result], _unpaired(result.target)


def _ends(
    source: Signal, target: Signal, n: int, real: bool, inverse: bool
) -> tuple[Signal, Signal, int]:
    """An even number of reals is transformed as half as many pairs."""
    if not real:
        return source, target, n
    if n % 2:
        if inverse:
            return Signal(source.parts, n, Form.HALF, source.sign), target, n
        return source, Signal(target.parts, n // 2 + 1, scale=target.scale), n
    half, (reals,) = n // 2, (target if inverse else source).parts
    if inverse:
        spectrum = Signal(source.parts, half, Form.PACKED, source.sign)
        return spectrum, Signal(passes.pairs(reals), half, sign=-1, scale=target.scale), half
    parts = passes.pairs(reals.narrow(-1, 0, min(reals.shape[-1], n)))
    spectrum = Signal(target.parts, half, Form.PACKED, scale=target.scale)
    return Signal(parts if parts[1].size else parts[:1], half), spectrum, half


def _call(
    x: Dynamic,
    n: int | None,
    axis: int,
    norm: str | None,
    form: str | None,
    out: Dynamic,
    *,
    real: bool,
    inverse: bool,
) -> Dynamic:
    require_choice(form, "form", (None, "pairs", "split"))
    require_choice(norm, "norm", (None, *_NORMS))
    from_real, to_real = real and not inverse, real and inverse
    given = _read(x, None if from_real else form)
    if from_real and len(given.parts) > 1:
        raise LaunchError("rfft needs real numbers", "use fft for complex ones")
    shape = given.parts[0].shape
    axis = require_axis(axis, shape)
    n = (2 * shape[axis] - 2 if to_real else shape[axis]) if n is None else require_integer(n, "n")
    if n < 1:
        raise LaunchError(f"a transform needs at least 1 point, not {n}; 'x' has the shape {shape}")
    form = "real" if to_real else form or ("split" if isinstance(x, tuple) else None)
    shape = *shape[:axis], n // 2 + 1 if from_real else n, *shape[axis + 1 :]
    device, dtype = place([each.whole for each in given.tensors]), _precision(given.parts[0].dtype)
    in_place = not real and passes.takes_one_pass(device, dtype, n)
    results, parts = _results(given, out, shape, form, in_place)
    if given.parts[0].size:
        power, sign = _NORMS[norm or "backward"], -1 if inverse else 1
        scale = float(n) ** -(1 - power if inverse else power)
        source = Signal(
            tuple(each.move(axis, -1) for each in given.parts), n, sign=sign * given.sign
        )
        target = Signal(tuple(each.move(axis, -1) for each in parts), n, sign=sign, scale=scale)
        passes.transform(
            Home.of(results[0].device, parts[0]), *_ends(source, target, n, real, inverse)
        )
    else:
        for each in results:
            fill(each.target, 0)
    found = tuple(each.finish() for each in results)
    if form is None:
        return views.as_complex(found[0]) if out is None else out
    return found if form == "split" else found[0]


@quick_entry_point
def fft(
    x: Dynamic,
    /,
    *,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    form: str | None = None,
    out: Dynamic = None,
) -> Dynamic:
    """The discrete Fourier transform along an axis, which is cut or padded with zeros to `n`."""
    return _call(x, n, axis, norm, form, out, real=False, inverse=False)


@quick_entry_point
def ifft(
    x: Dynamic,
    /,
    *,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    form: str | None = None,
    out: Dynamic = None,
) -> Dynamic:
    """The inverse of `fft`."""
    return _call(x, n, axis, norm, form, out, real=False, inverse=True)


@quick_entry_point
def rfft(
    x: Dynamic,
    /,
    *,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    form: str | None = None,
    out: Dynamic = None,
) -> Dynamic:
    """The first `n // 2 + 1` terms of the transform of real numbers."""
    return _call(x, n, axis, norm, form, out, real=True, inverse=False)


@quick_entry_point
def irfft(
    x: Dynamic,
    /,
    *,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    form: str | None = None,
    out: Dynamic = None,
) -> Dynamic:
    """The `n` real numbers whose `rfft` this is. By default `n` is even."""
    return _call(x, n, axis, norm, form, out, real=True, inverse=True)
