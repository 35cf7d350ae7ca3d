"""The public names that are both values and annotations, as in `cb.u32(n)` and `n: cb.u32`.

Type checkers read `spellings.pyi` in place of this file.
"""

from cubelet.lang import annotations, dtypes

Tensor = annotations.Tensor


def __getattr__(name: str) -> dtypes.DType:
    if not isinstance(found := vars(dtypes).get(name), dtypes.DType):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return found
