"""Writes the part of a launcher that reads one tensor, for each kind that launchers take.

The variable `x` gives `xp`, its address; `xn0`, ..., its shape; and `xs0`, ..., its strides in
elements. The stride of the form's unit axis is checked, and need not be given.
"""

from __future__ import annotations

import sys

import numpy as np

from cubelet import host
from cubelet.devices.device import Device
from cubelet.devices.scripts import Script
from cubelet.devices.tensor import DeviceTensor
from cubelet.lang.trace import Dynamic
from cubelet.runtime import dlpack, torch_records
from cubelet.runtime.arguments import TensorForm
from cubelet.runtime.tensors import is_torch

# NumPy's flags for a writable array, and for one that is about to become read-only.
_WRITABLE, _WARN_ON_WRITE = 0x400, 1 << 31
_WORDS = host.array_words()
# The offsets of the fields in NumPy's array struct, which is part of its stable ABI.
_DATA, _RANK, _SHAPE, _STRIDES, _FLAGS = (object.__basicsize__ + 8 * k for k in (0, 1, 2, 3, 6))


class TensorReader:
    """The variable has already been checked to be of the same class as `sample`."""

    def __init__(
        self, script: Script, name: str, form: TensorForm, sample: Dynamic, written: bool
    ) -> None:
        self.script, self.numbers, self.name = script, script.numbers, name
        self.form, self.sample, self.written = form, sample, written
        self.address = f"{name}p"
        self.shape = [f"{name}n{k}" for k in range(form.rank)]
        self.strides = [f"{name}s{k}" for k in range(form.rank)]
        self.storage: str | None = None

    def read(self, device: Device) -> bool:
        """Whether this kind can be read."""
        sample = self.sample
        if isinstance(sample, DeviceTensor):
            self._array(device)
        elif type(sample) is np.ndarray and _WORDS is not None and device._memory is None:
            self._ndarray()
        elif is_torch(sample):
            torch = sys.modules["torch"]
            self._torch_tensor(plain=type(sample) in (torch.Tensor, torch.nn.Parameter))
        else:
            return False
        return True

    def _same_dtype(self) -> None:
        # Equal dtypes can be different objects, as after unpickling.
        dtype = self.script.name(self.sample.dtype)
        self.script.require(f"({self.name}.dtype is {dtype} or {self.name}.dtype == {dtype})")

    def _from_attributes(self, strides: str) -> None:
        self.script.unpack(self.shape, f"{self.name}.shape")
        self.script.unpack(self.strides, f"{self.name}.{strides}")

    def _from_memory(self, shape: str, strides: str) -> None:
        for names, start in (self.shape, shape), (self.strides, strides):
            self.numbers.assign(f"{n} = word({start} + {8 * k})" for k, n in enumerate(names))

    def _unit_stride(self, reads_as: int = 1) -> None:
        if self.form.unit_axis is not None:
            self.numbers.require(f"{self.strides[self.form.unit_axis]} == {reads_as}")

    def _array(self, device: Device) -> None:
        script, name = self.script, self.name
        self._same_dtype()
        script.require(f"{name}.device is {script.name(device)}")
        script.require(*[f"{name}._writable"] * self.written)
        script.assign([f"{self.address} = {name}._address"])
        self._from_attributes("strides")
        self._unit_stride()

    def _ndarray(self) -> None:
        script, numbers, name = self.script, self.numbers, self.name
        self._same_dtype()
        if script.native:
            numbers.require(f"half(id({name}) + {_RANK}) == {self.form.rank}")
            numbers.assign([f"{self.address} = word(id({name}) + {_DATA})"])
            self._from_memory(f"word(id({name}) + {_SHAPE})", f"word(id({name}) + {_STRIDES})")
            flags = f"half(id({name}) + {_FLAGS})"
        else:
            script.assign([f"{self.address} = {script.name(_WORDS)}[id({name}) >> 3]"])
            self._from_attributes("strides")
            flags = f"{name}.flags.num"
        size = self.form.dtype.itemsize
        self._unit_stride(size)
        others = [stride for k, stride in enumerate(self.strides) if k != self.form.unit_axis]
        numbers.require(
            f"not ({' | '.join([self.address, *others])}) % {size}",
            *[f"{flags} & {_WRITABLE | _WARN_ON_WRITE} == {_WRITABLE}"] * self.written,
        )
        numbers.assign(f"{stride} = {stride} // {size}" for stride in others)

    def _torch_tensor(self, plain: bool) -> None:
        """A subclass may answer for itself, so only Python reads one."""
        script, name, sample = self.script, self.name, self.sample
        script.require(*[f"not {name}.requires_grad"] * self.written)
        exchange = dlpack.Exchange.of(sample) if script.native and plain else None
        if exchange is not None and (records := torch_records.find()):
            self.numbers.require(f"not {records.is_negated(name)}")
            self.storage = records.storage_of(name)
        else:
            script.require(f"not {name}.is_neg()")
            script.assign([f"{name}b = {name}.untyped_storage()._cdata"] * sample.is_cuda)
            self.storage = f"{name}b"
        if exchange is not None:
            self._exchanged(exchange)
            if self.form.dtype.itemsize == 1:
                # PyTorch describes its integers of under 8 bits as bytes.
                self._same_dtype()
        else:
            place = f"is_cuda and {name}.get_device() == {sample.get_device()}"
            script.require(f"{name}.{place if sample.is_cuda else 'is_cpu'}")
            self._same_dtype()
            script.assign([f"{self.address} = {name}.data_ptr()"])
            self._from_attributes("stride()")
        self._unit_stride()
        self.numbers.require(self.address, f"not {self.address} % {self.form.dtype.itemsize}")

    def _exchanged(self, exchange: dlpack.Exchange) -> None:
        def field(name: str) -> str:
            return f"word({self.name}d + {dlpack.OFFSETS[name]})"

        fill = f"filled({exchange.function}, {self.name}, {dlpack.TENSOR_BYTES})"
        self.numbers.assign([f"{self.name}d = {fill}"])
        self.numbers.require(*(f"{field(name)} == {word}" for name, word in exchange.kind.items()))
        self.numbers.assign([f"{self.address} = {field('data')} + {field('byte_offset')}"])
        self._from_memory(field("shape"), field("strides"))
