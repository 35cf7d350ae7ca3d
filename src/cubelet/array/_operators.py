"""Gives `cb.Array` its operators."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.array import _elementwise as elementwise
from cubelet.array._array import Array, wrap
from cubelet.array._errors import public
from cubelet.array._operations import assign
from cubelet.array._products import matmul
from cubelet.array._views import sliced
from cubelet.lang.trace import Dynamic

Function = Callable[[Dynamic, Dynamic], Array]

_ARITHMETIC: dict[str, Function] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "matmul": matmul,
}
_OTHERS: dict[str, object] = {
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "neg": elementwise.negative,
    "abs": elementwise.abs,
    "invert": elementwise.bitwise_invert,
    "hash": None,
}


def _reflected(function: Function) -> Function:
    return lambda self, other: function(other, self)


def _in_place(function: Function) -> Function:
    def apply(self: Array, other: Dynamic) -> Array:
        assign(self, function(self, other), dropped=True)
        return self

    return apply


@public
def _get(self: Array, key: Dynamic) -> Array:
    return wrap(sliced(self._form, key if type(key) is tuple else (key,)), self._cell)


@public
def _set(self: Array, key: Dynamic, value: Dynamic) -> None:
    assign(_get(self, key), value)


for _name, _function in _ARITHMETIC.items():
    _OTHERS |= {
        _name: _function,
        f"r{_name}": _reflected(_function),
        f"i{_name}": _in_place(_function),
    }
for _name, _method in (_OTHERS | {"getitem": _get, "setitem": _set}).items():
    setattr(Array, f"__{_name}__", _method)
