"""`ops.matmul`: checks its arguments, prepares the operands and launches a schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from cubelet.devices.device import Device
from cubelet.errors import CompileError, LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._matmul import plans
from cubelet.ops._matmul.pipelined import pipelined, specialised
from cubelet.ops._matmul.plans import Plan, Problem
from cubelet.ops._matmul.tasks import Epilogue, Product, add_parts
from cubelet.ops._packing import contiguous_axis, packed
from cubelet.ops._results import (
    as_kind_of,
    copy,
    empty_like,
    overlap,
    require_output,
    require_tensor,
)
from cubelet.runtime.placement import place
from cubelet.runtime.shapes import Planes
from cubelet.runtime.tensors import TensorArgument, as_tensor
from cubelet.runtime.tracebacks import entry_point

Chooser = Callable[[Problem, Device], tuple[Plan, int]]

# The axes that a pipeline can move along, beside those of a matrix.
_MOST_BATCH_AXES = 3


@entry_point
def matmul(
    x1: Dynamic,
    x2: Dynamic,
    /,
    *,
    out: Dynamic = None,
    dtype: Dynamic = None,
    epilogue: Callable[..., Dynamic] | None = None,
    epilogue_arguments: Sequence[Dynamic] = (),
) -> Dynamic:
    """The matrix product, over the last two axes. The others broadcast, and a vector drops its own.

    Sums have at least 32 bits. The result has the type of `out`, or else `dtype`, or else the one
    that the operands promote to. `epilogue(sum, index, *epilogue_arguments)` is a `@cb.func` that
    gives each of its elements.
    """
    return multiply(x1, x2, out, dtype, epilogue, tuple(epilogue_arguments), plans.choose)


def multiply(
    x1: Dynamic,
    x2: Dynamic,
    out: Dynamic,
    dtype: Dynamic,
    function: Callable[..., Dynamic] | None,
    arguments: tuple[Dynamic, ...],
    choose: Chooser,
) -> Dynamic:
    a, b = require_tensor(x1, "x1"), require_tensor(x2, "x2")
    (batch, rows, columns), operands = _shape(a.shape, b.shape), _promoted(a.dtype, b.dtype)
    vectors = len(a.shape) == 1, len(b.shape) == 1
    shape = (*batch, *[rows] * (not vectors[0]), *[columns] * (not vectors[1]))
    if dtype is not None and dtypes.find_dtype(dtype) is None:
        raise LaunchError(f"{dtype!r} is not a number type", "use one such as cb.f32")
    wanted = None if dtype is None else dtypes.find_dtype(dtype)
    result = empty_like(x1, shape, wanted or operands) if out is None else out
    target = require_output(result, shape, wanted)
    if operands.is_float and not target.dtype.is_float:
        raise LaunchError(f"a product of {operands} cannot be stored as {target.dtype}")
    device = place([target, a, b])
    if 0 not in shape:
        others = [tensor for value in arguments if (tensor := as_tensor(value, "an argument"))]
        covered = out is not None and any(overlap(target, each) for each in (a, b, *others))
        work = empty_like(result, shape, target.dtype) if covered else result
        problem = Problem(
            math.prod(batch), rows, columns, a.shape[-1], operands, dtypes.widened(operands)
        )
        plan, parts = choose(problem, device)
        (left, _), (right, turned) = (
            _operand(x1, a, problem, device, -1),
            _operand(x2, b, problem, device, -2),
        )
        epilogue = Epilogue(function, arguments)
        sums = empty_like(result, (parts, *shape), plan.sums) if plan.splits else work
        product = Product(
            left, right, sums, turned, Epilogue(None, ()) if plan.splits else epilogue
        )
        _launch(product, plan, parts * problem.tiles(plan.rows, plan.columns), device)
        if plan.splits:
            add_parts.over(shape)(sums, work, epilogue)
        if covered:
            copy(work, result)
    return as_kind_of(x1, result) if out is None else out


def _launch(product: Product, plan: Plan, tasks: int, device: Device) -> None:
    planes = Planes(plan.planes + plan.producers)
    if plan.schedule == "specialised":
        specialised[min(tasks, device.processors), planes](product, plan)
    else:
        pipelined[tasks, planes](product, plan)


def _shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    """The result's batch, rows and columns."""
    problem = f"tensors of shapes {a} and {b} cannot be multiplied"
    if not a or not b:
        raise LaunchError(problem, "a number has no axis to sum over; use * instead")
    if a[-1] != b[max(-2, -len(b))]:
        raise LaunchError(
            f"{problem}: the first has {a[-1]} columns, and the second {b[max(-2, -len(b))]} rows"
        )
    try:
        batch = a[:-2] if a[:-2] == b[:-2] else np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise LaunchError(f"{problem}: {a[:-2]} and {b[:-2]} do not broadcast") from None
    if max(len(a), len(b)) > _MOST_BATCH_AXES + 2:
        raise LaunchError(f"{problem}: each may have up to 5 axes", "merge some of the batch axes")
    return batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1


def _promoted(a: DType, b: DType) -> DType:
    if dtypes.bool_ in (a, b):
        raise LaunchError("bools cannot be multiplied as matrices", "convert them to integers")
    try:
        dtypes.promote([a, b], arithmetic=True)
        mixed = a.is_integer and b.is_integer and a.is_signed != b.is_signed
        return (
            dtypes.as_dtype(np.promote_types(a.dtype, b.dtype)) if mixed else dtypes.promote([a, b])
        )
    except CompileError as error:
        raise LaunchError(error.message, "convert the operands first") from None


def _operand(
    x: Dynamic, tensor: TensorArgument, problem: Problem, device: Device, deep: int
) -> tuple[Dynamic, bool]:
    """The operand for a schedule, and whether it is transposed. `deep` is the summed axis."""
    dtype = problem.dtype
    if len(tensor.shape) == 1:
        return x if tensor.dtype is dtype else copy(x, empty_like(x, tensor.shape, dtype)), False
    fed, axis = device.matrix_scope(dtype) == "group" and problem.depth > 0, contiguous_axis(tensor)
    # Tensor cores read only 16-bit operands across their lines.
    suits = not fed or axis == deep or (axis is not None and dtype.itemsize == 2)
    if suits and tensor.dtype is dtype:
        return x, False
    turned = fed and dtype.itemsize != 2 and deep == -2
    return packed(x, tensor.shape, dtype, turned=turned), turned
