"""Gives `cb.Array` its operators, and the methods that need the namespace's functions."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from cubelet.array import _elementwise as elementwise
from cubelet.array import _indexing
from cubelet.array import _statistics as statistics
from cubelet.array._array import Array
from cubelet.array._dispatch import Binary, are_operands, operators
from cubelet.array._errors import KindError, ShapeError, public
from cubelet.array._inspection import VERSIONS
from cubelet.array._operations import assign, require_writable
from cubelet.array._pairs import Complex, parts
from cubelet.array._products import matmul
from cubelet.array._types import astype, cast
from cubelet.array._views import matrix_transpose
from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic

_ARITHMETIC: dict[str, Binary] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
    "matmul": matmul,
}
_COMPARISONS: dict[str, Binary] = {
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
}
_UFUNCS: dict[np.ufunc, Binary] = {
    getattr(np, name): function
    for name, function in vars(elementwise).items()
    if any(function is each for each in (*_ARITHMETIC.values(), *_COMPARISONS.values()))
} | {np.matmul: matmul}


def _both_ways(function: Binary) -> tuple[Binary, Binary]:
    def declining(x1: Dynamic, x2: Dynamic) -> Dynamic:
        return function(x1, x2) if are_operands(x1, x2) else NotImplemented

    return operators.get(function) or (declining, lambda x1, x2: declining(x2, x1))


def _family(x: Array) -> int:
    dtype = x._form.dtype
    return (dtype is not dtypes.bool_) + dtype.is_signed + dtype.is_float + isinstance(x, Complex)


def _in_place(function: Binary) -> Binary:
    """As in NumPy, the result may be narrowed within its kind, but not to a lower kind."""

    @public
    def apply(self: Array, other: Dynamic) -> Dynamic:
        if (found := function(self, other)) is NotImplemented:
            return found
        if found._form is self._form and type(found) is Array:
            assign(self, found, dropped=True)
            return self
        if found.shape != self.shape:
            raise ShapeError(f"a result of shape {found.shape} does not fit the shape {self.shape}")
        if _family(found) > _family(self):
            raise KindError(f"a result of {found.dtype} cannot be kept in an array of {self.dtype}")
        require_writable(self)
        for target, value in zip(parts(self), parts(cast(found, self.dtype)), strict=True):
            assign(target, value, dropped=True)
        return self

    return apply


def _item(x: Array, wanted: type) -> Dynamic:
    if x.ndim and (wanted is not bool or x.size != 1):
        error = ShapeError if wanted is bool else KindError
        raise error(f"an array of shape {x.shape} is not one {wanted.__name__}")
    if isinstance(x, Complex) and wanted in (int, float):
        raise KindError(f"a complex number is not a real {wanted.__name__}")
    return wanted(x.numpy().item())


def _index(x: Array) -> int:
    if not x._form.dtype.is_integer:
        raise KindError(f"an array of {x.dtype} is not an index")
    return int(_item(x, int))


def _iterate(x: Array) -> Iterator[Array]:
    if not x.ndim:
        raise KindError("an array with no axes has nothing to iterate over")
    return (x[k] for k in range(x.shape[0]))


def _format(x: Array, spec: str) -> str:
    return format(x.numpy().item(), spec) if spec and not x.ndim else format(x.numpy(), spec)


def _ufunc(_: Array, ufunc: np.ufunc, method: str, *inputs: Dynamic, **options: Dynamic) -> Dynamic:
    """NumPy's operators come here, and give an array. Its other functions read one back."""
    function = _UFUNCS.get(ufunc)
    if function and method == "__call__" and not (options or isinstance(inputs[0], Array)):
        return function(*inputs)
    if any(isinstance(x, Array) for x in options.get("out", ())):
        return NotImplemented
    if isinstance(options.get("where"), Array):
        options["where"] = np.asarray(options["where"])
    hosts = (np.asarray(x) if isinstance(x, Array) else x for x in inputs)
    return getattr(ufunc, method)(*hosts, **options)


def _transposed(x: Array) -> Array:
    if x.ndim != 2:
        raise ShapeError(f"an array of shape {x.shape} is not a matrix", "use .mT or permute_dims")
    return matrix_transpose(x)


def _namespace(_: Array, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *VERSIONS):
        raise ShapeError(f"{api_version!r} is not a version of the Array API that is known")
    return sys.modules["cubelet.array"]


def _to_device(x: Array, device: Device | str, /, *, stream: None = None) -> Array:
    """The array itself if it is there already, and else a copy."""
    if stream is not None:
        raise ShapeError("a copy between devices takes no stream")
    return astype(x, x.dtype, copy=False, device=device)


_METHODS: dict[str, object] = {
    "__neg__": elementwise.negative,
    "__pos__": elementwise.positive,
    "__abs__": elementwise.abs,
    "__invert__": elementwise.bitwise_invert,
    "__hash__": None,
    "__getitem__": public(_indexing.get),
    "__setitem__": public(_indexing.put),
    "__iter__": public(_iterate),
    "__index__": public(_index),
    "__bool__": public(lambda x: _item(x, bool)),
    "__int__": public(lambda x: _item(x, int)),
    "__float__": public(lambda x: _item(x, float)),
    "__complex__": public(lambda x: _item(x, complex)),
    "__str__": lambda x: str(x.numpy()),
    "__format__": _format,
    "__contains__": lambda x, value: bool(statistics.any(elementwise.equal(x, value))),
    "__divmod__": lambda x1, x2: (x1 // x2, x1 % x2),
    "__rdivmod__": lambda x2, x1: (x1 // x2, x1 % x2),
    "__array_ufunc__": _ufunc,
    "__array_namespace__": public(_namespace),
    "to_device": public(_to_device),
    "T": property(public(_transposed)),
    "mT": property(matrix_transpose),
}
for _name, _function in _ARITHMETIC.items():
    _METHODS[f"__{_name}__"], _METHODS[f"__r{_name}__"] = _both_ways(_function)
    _METHODS[f"__i{_name}__"] = _in_place(_both_ways(_function)[0])
for _name, _function in _COMPARISONS.items():
    _METHODS[f"__{_name}__"] = _both_ways(_function)[0]
for _name, _method in _METHODS.items():
    setattr(Array, _name, _method)
