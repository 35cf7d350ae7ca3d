"""`ops.scaled_dot_product_attention`: checks its arguments, prepares them and launches."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._attention import decoding, online, plans, units
from cubelet.ops._attention.plans import Schedule
from cubelet.ops._attention.problem import Problem
from cubelet.ops._launching import kernel_for, quick_entry_point
from cubelet.ops._packing import contiguous_axis, distinct_shape, packed
from cubelet.ops._recipes import Recipes
from cubelet.ops._results import (
    as_kind_of,
    copy,
    empty_like,
    require_output,
    require_tensor,
)
from cubelet.runtime.kernel import Launch
from cubelet.runtime.placement import place
from cubelet.runtime.shapes import Planes
from cubelet.runtime.tensors import TensorArgument

_LARGEST_HEAD = 256
_TYPES = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)
_ALIGNMENTS = ("top-left", "bottom-right")
_SCHEDULES = {
    Schedule.ONLINE: online.attend,
    Schedule.UNITS: units.attend,
    Schedule.DECODING: decoding.decode,
}


@quick_entry_point
def scaled_dot_product_attention(
    query: Dynamic,
    key: Dynamic,
    value: Dynamic,
    attn_mask: Dynamic = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_alignment: str = "top-left",
    out: Dynamic = None,
) -> Dynamic:
    """`softmax(query @ key.mT * scale + mask) @ value`, with no matrix of scores in memory.

    A bool mask is true where a query may see a key, and any other is added to the scores. With
    `is_causal` the first query sees only the first key; or, aligned "bottom-right", the last query
    sees all. A query that sees no key gives zeros. With `enable_gqa`, neighbouring heads of the
    query share one of the key and the value.
    """
    if dropout_p != 0:
        raise LaunchError("attention has no dropout", "pass dropout_p=0")
    if not isinstance(causal_alignment, str) or causal_alignment not in _ALIGNMENTS:
        raise LaunchError(f"'causal_alignment' is one of {_ALIGNMENTS}, not {causal_alignment!r}")
    if scale is not None and not isinstance(scale, numbers.Real):
        raise LaunchError(f"'scale' must be a number, not {scale!r}")
    how, covered = _RECIPES.find((out, query, key, value, attn_mask), bool(enable_gqa))
    like = query if out is None else out
    result = empty_like(like, how.shape, how.dtype) if out is None or covered else out
    if how.launch is not None:
        a, b, c = (
            x if shape is None else packed(x, shape, how.dtype)
            for x, shape in zip((query, key, value), how.packs, strict=True)
        )
        factor = how.scale if scale is None else float(scale)
        diagonal = how.surplus * (causal_alignment != "top-left") if is_causal else None
        plain = attn_mask is None and 1e-30 < factor < 1e30
        problem = Problem(a, b, c, attn_mask, result, factor, diagonal, plain, how.repeats)
        if how.plan.decodes:
            parts = empty_like(like, how.parts, dtypes.widened(how.dtype))
            how.launch(problem, parts, how.plan)
            decoding.join.over(how.shape)(parts, result, factor if plain else 1.0)
        else:
            how.launch(problem, how.plan)
    return as_kind_of(query, result) if out is None else copy(result, out) if covered else out


@dataclass(frozen=True)
class _Recipe:
    """An empty result has no `launch`. `packs` has the shape of each operand to be copied."""

    shape: tuple[int, ...]
    dtype: DType
    launch: Launch | None
    plan: plans.Plan
    packs: list[tuple[int, ...] | None]
    # The shape of decoding's partial results.
    parts: tuple[int, int, int]
    scale: float
    # How many more keys there are than queries.
    surplus: int
    repeats: tuple[bool, ...]


def _recipe(
    out: Dynamic, query: Dynamic, key: Dynamic, value: Dynamic, mask: Dynamic, grouped: bool
) -> _Recipe:
    q, k, v = map(require_tensor, (query, key, value), ("query", "key", "value"))
    shape = _result_shape(q, k, v, grouped)
    others = [] if mask is None else [require_tensor(mask, "attn_mask")]
    scores = (*shape[:-1], k.shape[-2])
    for each in others:
        _check_mask(each, scores)
    repeats = _repeats(others[0], scores) if others else ()
    others += [] if out is None else [require_output(out, shape, q.dtype)]
    device, (*batch, length, _) = place([q, k, v, *others]), shape
    heads = math.prod(batch)
    plan = plans.choose(length, k.shape[-2], q.shape[-1], v.shape[-1], heads, q.dtype, device)
    blocks = heads * -(-length // plan.queries)
    groups = plans.groups(plan, max(blocks, 1), k.shape[-2], device) if plan.decodes else 1
    # The hardware's own exponential is far closer than a narrow result can show.
    rough = dtypes.is_narrow(q.dtype)
    chosen = kernel_for(_SCHEDULES[plan.schedule], plan, rough)
    launch = None if 0 in shape else chosen[blocks * groups, Planes(plan.planes + plan.producers)]
    fed = not plan.decodes and device.matrix_scope(q.dtype) in ("group", "cube")
    packs = [
        distinct_shape(x) if fed and 0 not in x.shape and contiguous_axis(x) is None else None
        for x in (q, k, v)
    ]
    parts = blocks, groups * plan.planes, plan.width + 2
    scale = max(q.shape[-1], 1) ** -0.5
    surplus = k.shape[-2] - length
    return _Recipe(shape, q.dtype, launch, plan, packs, parts, scale, surplus, repeats)


_RECIPES = Recipes(_recipe)


def _result_shape(
    q: TensorArgument, k: TensorArgument, v: TensorArgument, grouped: bool
) -> tuple[int, ...]:
    problem = f"the shapes of the query, key and value are {q.shape}, {k.shape} and {v.shape}"
    if not (q.dtype is k.dtype is v.dtype and q.dtype in _TYPES):
        raise LaunchError(
            f"the query, key and value must share one of the types {', '.join(map(str, _TYPES))}, "
            f"but they are {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not all(2 + grouped <= len(x.shape) <= 5 for x in (q, k, v)):
        raise LaunchError(f"{problem}, but each needs {2 + grouped} to 5 axes")
    if q.shape[-1] != k.shape[-1]:
        raise LaunchError(f"{problem}, but the query's and the key's last axes must match")
    if k.shape[-2] != v.shape[-2]:
        raise LaunchError(f"{problem}, but there must be a value for each key")
    if max(q.shape[-1], v.shape[-1]) > _LARGEST_HEAD:
        raise LaunchError(f"{problem}, but a head's size is at most {_LARGEST_HEAD}")
    batches = [x.shape[:-2] for x in (q, k, v)]
    if grouped:
        heads = q.shape[-3]
        if any(heads % own[-1] if own[-1] else heads for own in batches):
            raise LaunchError(f"{problem}, but the query's heads must be a multiple of the others'")
        batches = [(*own[:-1], heads) for own in batches]
    try:
        return (*np.broadcast_shapes(*batches), q.shape[-2], v.shape[-1])
    except ValueError:
        hint = None if grouped else "for grouped heads, pass enable_gqa=True"
        raise LaunchError(f"{problem}, whose batch axes do not broadcast", hint) from None


def _check_mask(mask: TensorArgument, scores: tuple[int, ...]) -> None:
    if mask.dtype is not dtypes.bool_ and mask.dtype not in _TYPES:
        raise LaunchError(f"'attn_mask' must hold bools or floats, not {mask.dtype}")
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if len(mask.shape) > len(scores) or any(own not in (1, size) for own, size in pairs):
        raise LaunchError(f"'attn_mask' of shape {mask.shape} does not broadcast to {scores}")


def _repeats(mask: TensorArgument, scores: tuple[int, ...]) -> tuple[bool, ...]:
    """An axis of one score does not count, so that a growing sequence keeps its kernel."""
    shape, strides = (1, 1, *mask.shape), (0, 0, *mask.strides)
    return tuple(scores[k] > 1 and (shape[k] == 1 or strides[k] == 0) for k in (-2, -1))
