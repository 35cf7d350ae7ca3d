"""`ops.matmul`: checks its arguments, prepares the operands and launches a schedule."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cubelet.errors import CompileError, LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._launching import kernel_for, quick_entry_point
from cubelet.ops._matmul import blocked, partitioned, plans, thin, whole
from cubelet.ops._matmul.plans import Plan, Problem, Schedule
from cubelet.ops._matmul.tasks import Epilogue, Product, add_parts
from cubelet.ops._packing import contiguous_axis, distinct_shape, packed
from cubelet.ops._planning import LINE_BYTES, processors
from cubelet.ops._recipes import Recipes
from cubelet.ops._results import (
    as_kind_of,
    copy,
    empty_like,
    overlap,
    require_output,
    require_tensor,
)
from cubelet.runtime.kernel import Launch
from cubelet.runtime.placement import place
from cubelet.runtime.shapes import Planes
from cubelet.runtime.tensors import TensorArgument, as_tensor
from cubelet.runtime.tuning.regions import leaves
from cubelet.runtime.tuning.tuned import autotune

_SCHEDULES = {
    Schedule.SPECIALISED: whole.specialised,
    Schedule.DIRECT: whole.direct,
    Schedule.PIPELINED: partitioned.pipelined,
    Schedule.BLOCKED: blocked.blocked,
    Schedule.THIN: thin.thin,
    Schedule.INTERLEAVED: thin.thin,
}
# The axes that a pipeline can move along, beside those of a matrix.
_MOST_BATCH_AXES = 3
_MOST_CHOICES = 6
_PLAIN = Epilogue(None, ())


@quick_entry_point
def matmul(
    x1: Dynamic,
    x2: Dynamic,
    /,
    *,
    out: Dynamic = None,
    dtype: Dynamic = None,
    epilogue: Callable[..., Dynamic] | None = None,
    epilogue_arguments: Sequence[Dynamic] = (),
    autotune: bool = False,
) -> Dynamic:
    """The matrix product, over the last two axes. The others broadcast, and a vector drops its own.

    Sums have at least 32 bits. The result has the type of `out`, or else `dtype`, or else the one
    that the operands promote to. `epilogue(sum, index, *epilogue_arguments)` is a `@cb.func` that
    gives each of its elements. With `autotune`, the first call of each kind times the schedules.
    """
    wanted = None if dtype is None else dtypes.find_dtype(dtype)
    if dtype is not None and wanted is None:
        raise LaunchError(f"{dtype!r} is not a number type", "use one such as cb.f32")
    if not isinstance(epilogue_arguments, tuple | list):
        raise LaunchError("'epilogue_arguments' must be a tuple", "write (x,) for one argument")
    if not (callable(epilogue) or (epilogue is None and not epilogue_arguments)):
        raise LaunchError(f"'epilogue' must be a function, not {epilogue!r}")
    if autotune:
        # Bad arguments are no fault of a candidate.
        _RECIPES.find((out, x1, x2), wanted, epilogue is None, 0)
    finish = _PLAIN if epilogue is None else Epilogue(epilogue, tuple(epilogue_arguments))
    return (_tuned() if autotune else _multiply)(x1, x2, out, wanted, finish)


@dataclass(frozen=True)
class _Recipe:
    """`left` and `right` prepare the operands. An empty result has no `launch`."""

    shape: tuple[int, ...]
    dtype: DType
    launch: Launch | None
    plan: Plan
    parts: int
    left: Callable[[Dynamic], Dynamic] | None
    right: Callable[[Dynamic], Dynamic] | None
    turned: bool


def _multiply(
    x1: Dynamic, x2: Dynamic, out: Dynamic, dtype: DType | None, epilogue: Epilogue, choice: int = 0
) -> Dynamic:
    how, covered = _RECIPES.find((out, x1, x2), dtype, epilogue.function is None, choice)
    if out is not None and epilogue.arguments:
        target, others = require_tensor(out, "out"), leaves(epilogue.arguments)
        covered |= any(overlap(target, x) for v in others if (x := as_tensor(v, "an argument")))
    like = x1 if out is None else out
    result = empty_like(like, how.shape, how.dtype) if out is None or covered else out
    if how.launch is not None:
        a, b = how.left(x1) if how.left else x1, how.right(x2) if how.right else x2
        if how.plan.splits:
            sums = empty_like(like, (how.parts, *how.shape), how.plan.sums)
            how.launch(Product(a, b, sums, how.turned, how.plan.flipped, _PLAIN), how.plan)
            add_parts.over(how.shape)(sums, result, epilogue)
        else:
            how.launch(Product(a, b, result, how.turned, how.plan.flipped, epilogue), how.plan)
    return as_kind_of(x1, result) if out is None else copy(result, out) if covered else out


@functools.cache
def _tuned() -> Callable[..., Dynamic]:
    return autotune({"choice": range(_MOST_CHOICES)})(_multiply)


def _recipe(
    out: Dynamic, x1: Dynamic, x2: Dynamic, wanted: DType | None, plain: bool, choice: int
) -> _Recipe:
    a, b = require_tensor(x1, "x1"), require_tensor(x2, "x2")
    (batch, rows, columns), dtype = _shape(a.shape, b.shape), _promoted(a.dtype, b.dtype)
    shape = (*batch, *[rows] * (len(a.shape) > 1), *[columns] * (len(b.shape) > 1))
    targets = [] if out is None else [require_output(out, shape, wanted)]
    stored = targets[0].dtype if targets else wanted or dtype
    if stored is dtypes.bool_ or (plain and dtype.is_float and not stored.is_float):
        raise LaunchError(f"a product of {dtype} cannot be stored as {stored}")
    dtype = _working_type(dtype, stored, a.dtype, b.dtype)
    if plain and stored.is_float and _may_wrap(dtype, a.shape[-1]):
        dtype = dtypes.widened(stored)
    device, sides = place([*targets, a, b]), ((a, -1), (b, -2))
    deep_a, deep_b = (_has_deep_lines(x, deep, in_rows=x.dtype is not dtype) for x, deep in sides)
    taken = [len(x.shape) > 1 and _as_it_is(x, dtype, deep) for x, deep in sides]
    straddles = taken[0] and _straddles(a), taken[1] and _straddles(b)
    count, m, n = (max(size, 1) for size in (math.prod(batch), rows, columns))
    sums = dtypes.widened(dtype)
    problem = Problem(
        count, m, n, a.shape[-1], dtype, sums, (deep_a, deep_b), all(taken), straddles
    )
    plan, parts = (found := plans.choices(problem, device))[min(choice, len(found) - 1)]
    tasks = parts * problem.tiles(plan)
    resident = max(processors(device) * plan.residents // plan.together, 1) * plan.together
    cubes = min(tasks, resident) if plan.producers else tasks
    launch = kernel_for(_SCHEDULES[plan.schedule], plan)[
        cubes, Planes(plan.planes + plan.producers)
    ]
    (left, _), (right, turned) = (_operand(x, dtype, plan, deep) for x, deep in sides)
    return _Recipe(shape, stored, None if 0 in shape else launch, plan, parts, left, right, turned)


_RECIPES = Recipes(_recipe)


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


def _working_type(promoted: DType, stored: DType, *operands: DType) -> DType:
    """One that holds integers that meet a narrow float, and is as wide as a 64-bit result."""
    if stored.itemsize == 8 and stored.is_float == promoted.is_float and promoted.itemsize < 8:
        return dtypes.f64 if stored.is_float else dtypes.i64
    mixed = promoted.is_float and any(each.is_integer for each in operands)
    return dtypes.widened(promoted) if mixed else promoted


def _may_wrap(dtype: DType, depth: int) -> bool:
    """Whether a sum of so many products of integers can pass the end of its type."""
    return dtype.is_integer and depth * max(-dtype.min, dtype.max) ** 2 > dtypes.widened(dtype).max


def _has_deep_lines(x: TensorArgument, deep: int, in_rows: bool) -> bool:
    """`in_rows` says that it will be copied row by row first."""
    if len(x.shape) == 1 or x.shape[-3 - deep] == 1:
        return True
    return deep == -1 if in_rows else abs(x.strides[deep]) <= abs(x.strides[-3 - deep])


def _as_it_is(x: TensorArgument, dtype: DType, deep: int) -> bool:
    """Whether Hopper can take it. Its tensor cores read only 16 bits across their lines."""
    return x.dtype is dtype and contiguous_axis(x) in ((-1, -2) if dtype.itemsize == 2 else (deep,))


def _straddles(x: TensorArgument) -> bool:
    return max(x.strides[-2:]) * x.dtype.itemsize % LINE_BYTES != 0


def _operand(
    x: TensorArgument, dtype: DType, plan: Plan, deep: int
) -> tuple[Callable[[Dynamic], Dynamic] | None, bool]:
    """What makes the operand suit the plan, and whether it transposes. `deep` is summed over."""
    if len(shape := x.shape) == 1:
        return None if x.dtype is dtype else lambda v: copy(v, empty_like(v, shape, dtype)), False
    tile, axis, turned = (1, 1), contiguous_axis(x), False
    if plan.schedule is Schedule.SPECIALISED and 0 not in shape:
        turned = deep == -2 and (dtype.itemsize != 2 or axis == deep)
        suits, tile = _as_it_is(x, dtype, deep), (1, LINE_BYTES // dtype.itemsize)
    else:
        fed = plan.schedule is Schedule.DIRECT and 0 not in shape
        if plan.pads:
            tile = (plan.rows, plan.depth) if deep == -1 else (plan.depth, plan.columns)
        whole = not (shape[-2] % tile[0] or shape[-1] % tile[1])
        suits = x.dtype is dtype and whole and not (fed and axis is None)
    if suits:
        return None, False
    pack = functools.partial(packed, shape=distinct_shape(x), dtype=dtype, turned=turned, tile=tile)
    return pack, turned
