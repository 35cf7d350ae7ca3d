"""`ops.scaled_dot_product_attention`: checks its arguments, prepares them and launches."""

from __future__ import annotations

import math
import numbers

import numpy as np

from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.ops._attention import online, plans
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
from cubelet.runtime.tensors import TensorArgument
from cubelet.runtime.tracebacks import entry_point

_LARGEST_HEAD = 256
_TYPES = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)
_ALIGNMENTS = ("top-left", "bottom-right")


@entry_point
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
    q, k, v = map(require_tensor, (query, key, value), ("query", "key", "value"))
    shape = _result_shape(q, k, v, enable_gqa)
    masks = [] if attn_mask is None else [require_tensor(attn_mask, "attn_mask")]
    for mask in masks:
        _check_mask(mask, (*shape[:-1], k.shape[-2]))
    if dropout_p != 0:
        raise LaunchError("attention has no dropout", "pass dropout_p=0")
    if not isinstance(causal_alignment, str) or causal_alignment not in _ALIGNMENTS:
        raise LaunchError(f"'causal_alignment' is one of {_ALIGNMENTS}, not {causal_alignment!r}")
    if scale is not None and not isinstance(scale, numbers.Real):
        raise LaunchError(f"'scale' must be a number, not {scale!r}")
    result = empty_like(query, shape, q.dtype) if out is None else out
    target = require_output(result, shape, q.dtype)
    device = place([target, q, k, v, *masks])
    if 0 not in shape:
        covered = out is not None and any(overlap(target, each) for each in (q, k, v, *masks))
        work = empty_like(result, shape, q.dtype) if covered else result
        plan = plans.choose(shape[-2] <= 64, q.shape[-1], v.shape[-1], q.dtype, device)
        factor = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
        diagonal = 0 if causal_alignment == "top-left" else k.shape[-2] - shape[-2]
        given = zip((query, key, value), (q, k, v), strict=True)
        a, b, c = (_operand(x, tensor, plan, device) for x, tensor in given)
        problem = online.Problem(
            a, b, c, attn_mask, work, factor, diagonal if is_causal else None, 1e-30 < factor < 1e30
        )
        cubes = math.prod(shape[:-2]) * -(-shape[-2] // plan.queries)
        kernel = online.rough if dtypes.is_narrow(q.dtype) else online.exact
        kernel[cubes, Planes(plan.planes + plan.producers)](problem, plan)
        if covered:
            copy(work, result)
    return as_kind_of(query, result) if out is None else out


def _operand(x: Dynamic, tensor: TensorArgument, plan: plans.Plan, device: Device) -> Dynamic:
    suits = not plan.producers or 0 in tensor.shape or contiguous_axis(tensor) is not None
    return x if suits else packed(x, tensor.shape, tensor.dtype)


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
