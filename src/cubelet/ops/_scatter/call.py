"""`ops.scatter`: checks the arguments, and prepares the target that a strategy works on."""

from __future__ import annotations

import functools
from collections.abc import Callable

from cubelet.devices.device import Device
from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import require_axis
from cubelet.ops._copies import copy_into
from cubelet.ops._indices import check_all, empty_axis, index_operand
from cubelet.ops._launching import quick_entry_point
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._replaying import operation
from cubelet.ops._results import overlap
from cubelet.ops._scatter import plans
from cubelet.ops._scatter.problem import Problem
from cubelet.ops._scatter.rules import Combine, Rule, rule_for
from cubelet.ops._scatter.slots import through_slots

# Narrow floats are summed in a wide copy of the whole target, unless it is larger than these.
_FEW_BINS, _BINS_A_TERM = 1 << 18, 8


@quick_entry_point
def scatter(
    x: Dynamic,
    index: Dynamic,
    src: Dynamic,
    axis: int = 0,
    op: str | Combine = "add",
    deterministic: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """Combine `src[p]` into `x` at `p` with its `axis` coordinate replaced by `index[p]`.

    `op` is "add", "or", "mul", "min", "max", "set" or a `@cb.func` of (old, new). The last two
    apply in index order. Every run gives the same bits, unless `deterministic` is false. The
    result is a new tensor unless `out` is given, which may be `x`. For a named `op`, `src` is
    first converted to the type of `x`, as by a store. An index outside the axis raises
    `cb.KernelFault`.
    """
    if (
        out is None
        and isinstance(op, str)
        and all(isinstance(v, DeviceTensor) for v in (x, index, src))
    ):
        if (later := _put_off(x, index, src, axis, op, bool(deterministic))) is not None:
            return later
    return _scatter(x, index, src, axis, op, deterministic, out)


def _put_off(
    x: Dynamic, index: Dynamic, src: Dynamic, axis: int, op: str, deterministic: bool
) -> Dynamic:
    """The indices are checked now, so that a fault comes from the call that caused it."""
    indices = index_operand(index, "index")
    axis, _ = _checked(x, indices, src, axis, op)
    if not (x.device is index.device is src.device and indices.size and x.shape[axis]):
        return None
    check_all(indices, x.shape[axis], axis)
    return x._updated(_filling(axis, op, deterministic), index, src)


@functools.cache
def _filling(axis: int, op: str, deterministic: bool) -> Callable[..., Dynamic]:
    return lambda x, index, src, out: _scatter(x, index, src, axis, op, deterministic, out)


def _checked(
    base: Dynamic, indices: Operand, values: Dynamic, axis: int, op: str | Combine
) -> tuple[int, Rule]:
    if not base.ndim == indices.ndim == values.ndim:
        raise LaunchError(
            f"'x', 'index' and 'src' must have one rank, "
            f"but their shapes are {base.shape}, {indices.shape} and {values.shape}"
        )
    axis = require_axis(axis, base.shape)
    require_within(indices, values, "src", None)
    require_within(indices, base, "x", axis)
    return axis, rule_for(op, base.dtype, values.dtype)


@operation
def _scatter(
    x: Dynamic,
    index: Dynamic,
    src: Dynamic,
    axis: int,
    op: str | Combine,
    deterministic: bool,
    out: Dynamic,
) -> Dynamic:
    base, indices, values = operand(x, "x"), index_operand(index, "index"), operand(src, "src")
    axis, rule = _checked(base, indices, values, axis, op)
    output = Output(out, base.shape, base.dtype, [base, indices, values], in_place=True)
    values = values.strided(indices.shape, values.strides)
    work = starting_from(base, output, rule, indices, values)
    scatter_into(work, indices, values, axis, rule, output.device, deterministic)
    return finished(work, output)


def require_within(index: Operand, other: Operand, name: str, free_axis: int | None) -> None:
    for k, size in enumerate(index.shape):
        if k != free_axis and size > other.shape[k]:
            raise LaunchError(
                f"'index' of shape {index.shape} is larger than '{name}' "
                f"of shape {other.shape} along axis {k}"
            )


def starting_from(x: Operand, output: Output, rule: Rule, index: Operand, src: Operand) -> Operand:
    """What to scatter into, holding the elements of `x`. It overlaps neither other input."""
    target, few_terms = output.target, x.size > max(_BINS_A_TERM * src.size, _FEW_BINS)
    dtype = x.dtype if few_terms else rule.target_type
    if dtype is not x.dtype or any(overlap(target.whole, y.whole) for y in (index, src)):
        return copy_into(target.new(x.shape, dtype), x)
    return target if overlap(target.whole, x.whole) else copy_into(target, x)


def finished(work: Operand, output: Output) -> Dynamic:
    if work is not output.target:
        copy_into(output.target, work)
    return output.finish()


def scatter_into(
    target: Operand,
    index: Operand,
    src: Operand,
    axis: int,
    rule: Rule,
    device: Device,
    deterministic: bool,
    scale: Dynamic = None,
) -> None:
    """`index` and `src` have one shape, and `target` is at least as large off the axis."""
    if not index.size:
        return
    if not target.shape[axis]:
        raise empty_axis(axis)
    problem = Problem(target, index, src, axis, rule, scale, device, axis)
    if target.dtype is rule.target_type:
        plans.choose(problem, deterministic)(problem)
    else:
        through_slots(problem, deterministic)
