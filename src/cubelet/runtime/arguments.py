"""A launch's arguments, as the facts that a kernel is specialised on and the rest.

The facts are a tree of forms, which is the key of a specialisation. The rest is the leaves:
tensors, numbers and compile-time values, in the order of a walk of that tree.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cubelet.errors import LaunchError
from cubelet.ir.types import I32, index_limit
from cubelet.lang import dtypes
from cubelet.lang.annotations import Annotation, CompileTime, TensorOf, interpret
from cubelet.lang.dtypes import DType
from cubelet.lang.fingerprint import fingerprint
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import describe
from cubelet.lang.values.structs import fields, is_struct
from cubelet.runtime.tensors import TensorArgument, as_tensor

_MAX_DEPTH = 32


NARROW_LIMIT = index_limit(I32)


@dataclass(frozen=True)
class TensorForm:
    dtype: DType
    rank: int
    # The last axis whose stride is 1.
    unit_axis: int | None

    def strided_axes(self) -> list[int]:
        """A tensor's parameters are its address, its shape, and its strides along these axes."""
        return [axis for axis in range(self.rank) if axis != self.unit_axis]


@dataclass(frozen=True)
class NumberForm:
    """A run-time number. Without a `dtype` it has the default float's."""

    dtype: DType | None


@dataclass(frozen=True)
class StaticForm:
    fingerprint: Hashable


@dataclass(frozen=True)
class StructForm:
    cls: type
    parts: tuple[Form, ...]


@dataclass(frozen=True)
class RecordForm:
    """A structured array: for each field, its path of names and the shape of its own array."""

    fields: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]
    parts: tuple[Form, ...]


Form: TypeAlias = TensorForm | NumberForm | StaticForm | StructForm | RecordForm


def _columns(
    array: Dynamic, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Dynamic]]:
    """A structured array's innermost fields, as views."""
    if not array.dtype.names or dtypes.find_dtype(array.dtype):
        yield path, array
        return
    for name in array.dtype.names:
        if array.dtype[name].shape and array.dtype[name].base.names:
            raise LaunchError(
                f"the field '{name}' is an array of records, which kernels cannot use"
            )
        yield from _columns(array[name], (*path, name))


@functools.lru_cache(maxsize=256)
def field_annotations(cls: type) -> dict[str, Annotation]:
    """The fields of a named tuple or a struct, with what each one's annotation says."""
    names = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    found: dict[str, Annotation] = dict.fromkeys(names)
    for base in reversed(cls.__mro__):
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, annotation in inspect.get_annotations(base).items():
            try:
                found[name] = interpret(getattr(annotation, "__forward_arg__", annotation), scope)
            except NameError as error:
                raise LaunchError(
                    f"the annotation '{error}' of {cls.__name__}.{name} "
                    "names something that is not global",
                    "use a global name, or drop 'from __future__ import annotations'",
                ) from None
    return {name: found[name] for name in names}


def _is_number(value: object) -> bool:
    if isinstance(value, int | float | np.number | np.bool_):
        return True
    small = isinstance(value, np.generic) and not isinstance(value, np.flexible)
    return small and dtypes.find_dtype(type(value)) is not None


class Arguments:
    def __init__(
        self,
        names: Sequence[str],
        notes: Sequence[Annotation],
        values: Sequence[Dynamic],
        extents: tuple[int, ...],
    ) -> None:
        self.values, self.extents = values, extents
        self.leaves: list[Dynamic] = []
        self.names: list[str] = []
        self.tensors: list[TensorArgument] = []
        # The object that was given for each leaf that is a number.
        self.numbers: dict[int, object] = {}
        self.magnitude = 0
        self.forms = tuple(map(self._form, names, notes, values))

    def with_leaves(self, leaves: list[Dynamic]) -> Arguments:
        """A copy with other leaves. It does not keep the values that were given."""
        other = Arguments((), (), (), self.extents)
        other.names, other.magnitude, other.forms = self.names, self.magnitude, self.forms
        other.leaves = leaves
        other.tensors = [leaf for leaf in leaves if type(leaf) is TensorArgument]
        return other

    def _leaf(self, name: str, value: Dynamic, form: Form) -> Form:
        self.leaves.append(value)
        self.names.append(name)
        return form

    def _form(self, name: str, note: Annotation, value: Dynamic, depth: int = 0) -> Form:
        if isinstance(note, CompileTime):
            return self._static(name, note, value)
        if value is None:
            return self._leaf(name, None, StaticForm(None))
        is_number = _is_number(value)
        if note is not None and not isinstance(note, TensorOf):
            if not is_number:
                raise LaunchError(f"'{name}' is annotated as a number, but it is {describe(value)}")
            return self._number(name, note, value)
        structured = isinstance(value, np.ndarray) and value.dtype.names
        if structured and dtypes.find_dtype(value.dtype) is None and note in (None, TensorOf(None)):
            return self._records(name, value)
        parts = fields(value)
        tensor = None if is_number or parts is not None else as_tensor(value, f"'{name}'")
        if tensor is not None:
            return self._tensor(name, note, tensor)
        if note is not None:
            hint = "make an array of it first" if parts is not None or is_number else None
            raise LaunchError(
                f"'{name}' is annotated as a tensor, but it is {describe(value)}", hint
            )
        if parts is not None:
            return self._struct(name, value, parts, depth)
        if isinstance(value, str | np.dtype | enum.Enum | range) or callable(value):
            return self._static(name, CompileTime(None), value)
        if is_number:
            return self._number(name, None, value)
        if dtypes.find_dtype(value) is not None and type(value).__module__ == "torch":
            return self._static(name, CompileTime(None), value)
        mutable = dataclasses.is_dataclass(value)
        raise LaunchError(
            f"'{name}' is {describe(value)}, which a kernel cannot take",
            "make the dataclass frozen"
            if mutable
            else "pass a tensor, a number, a tuple or a frozen dataclass, "
            "or annotate it with cb.Comptime",
        )

    def _records(self, name: str, array: Dynamic) -> Form:
        columns = dict(_columns(array))
        if not all(column.flags.aligned for column in columns.values()):
            raise LaunchError(
                f"'{name}' is a structured array whose fields are not aligned",
                "make its dtype with numpy.dtype(fields, align=True)",
            )
        parts = [self._form(".".join([name, *path]), None, c) for path, c in columns.items()]
        shapes = tuple((path, column.shape[array.ndim :]) for path, column in columns.items())
        return RecordForm(shapes, tuple(parts))

    def _struct(self, name: str, value: Dynamic, parts: list[Dynamic], depth: int) -> Form:
        if depth > _MAX_DEPTH:
            raise LaunchError(f"'{name.partition('[')[0]}' is nested more than {_MAX_DEPTH} deep")
        cls: type = type(value)
        if is_struct(value) or hasattr(value, "_fields"):
            labels = [(f"{name}.{field}", note) for field, note in field_annotations(cls).items()]
        else:
            labels = [(f"{name}[{k}]", None) for k in range(len(parts))]
        forms = [
            self._form(*label, part, depth + 1) for label, part in zip(labels, parts, strict=True)
        ]
        return StructForm(cls, tuple(forms))

    def _tensor(self, name: str, note: TensorOf | None, tensor: TensorArgument) -> Form:
        if (
            note is not None
            and note.dtype is not None
            and dtypes.reinterprets(note.dtype, tensor.dtype)
        ):
            tensor.dtype = note.dtype
        if note is not None and note.dtype not in (None, tensor.dtype):
            raise LaunchError(
                f"'{name}' is annotated as a tensor of {note.dtype}, but it holds {tensor.dtype}"
            )
        self.tensors.append(tensor)
        self.magnitude = max(self.magnitude, tensor.magnitude())
        units = [axis for axis, stride in enumerate(tensor.strides) if stride == 1]
        return self._leaf(
            name, tensor, TensorForm(tensor.dtype, len(tensor.shape), max(units, default=None))
        )

    def _static(self, name: str, note: CompileTime, value: Dynamic) -> Form:
        try:
            hash(value)
        except TypeError:
            raise LaunchError(
                f"'{name}' is a compile-time argument, so it must be immutable, "
                f"but it is {describe(value)}",
                "use a tuple in place of a list, and a frozen dataclass in place of a dict",
            ) from None
        wanted = (int, float) if note.cls is float else note.cls
        checkable = isinstance(note.cls, type) and not getattr(note.cls, "_is_protocol", False)
        if (
            checkable
            and type(note.cls) is type
            and isinstance(wanted, type | tuple)
            and value is not None
        ):
            if not isinstance(value.item() if isinstance(value, np.generic) else value, wanted):
                cls = getattr(note.cls, "__name__", note.cls)
                raise LaunchError(
                    f"'{name}' is annotated as a compile-time {cls}, but it is {describe(value)}"
                )
        return self._leaf(name, value, StaticForm(fingerprint(value, closures=True)))

    def _number(self, name: str, note: Annotation, value: Dynamic) -> Form:
        dtype, self.numbers[len(self.leaves)] = note if isinstance(note, DType) else None, value
        if isinstance(value, np.generic):
            own = dtypes.find_dtype(value.dtype)
            if own is None:
                raise LaunchError(f"'{name}' has the dtype {value.dtype}, which kernels cannot use")
            dtype, value = (
                dtype or (own if note is None or own.is_float == (note is float) else None),
                value.item(),
            )
        if dtype is None and note is not float and (note is int or not isinstance(value, float)):
            dtype = dtypes.bool_ if isinstance(value, bool) and note is None else dtypes.index
        if dtype is dtypes.e2m1x2:
            raise LaunchError(f"'{name}' cannot be a single e2m1x2", "pass a u8, and bitcast it")
        if dtype is None or dtype.is_float:
            if isinstance(value, int) and abs(value) > sys.float_info.max:
                raise LaunchError(f"'{name}' is an int too large to convert to a float")
            return self._leaf(name, value, NumberForm(dtype))
        if isinstance(value, float):
            raise LaunchError(f"'{name}' is annotated as {dtype}, but it is the float {value!r}")
        if not dtype.min <= value <= dtype.max:
            bits = int(value).bit_length()
            shown = value if bits <= 128 else f"an int of {bits} bits"
            hint = (
                "pass it as numpy.uint64" if dtype is dtypes.index and 0 < value < 1 << 64 else None
            )
            raise LaunchError(f"'{name}' is {shown}, which does not fit {dtype}", hint)
        if dtype is dtypes.index:
            self.magnitude = max(self.magnitude, min(abs(value), NARROW_LIMIT))
        return self._leaf(name, int(value), NumberForm(dtype))
