"""A device for machines with no NVIDIA card: it builds each kernel's cubins, then interprets it."""

import functools

import cubelet as cb
from cubelet.devices.device import Device
from cubelet.ir.printer import to_text
from cubelet.targets.cuda import nvrtc
from cubelet.targets.cuda.profile import STORED
from cubelet.targets.cuda.target import stored


class Cubins(Device):
    _dlpack_type = 1

    def __init__(self, profile):
        super().__init__("cubins", "NVRTC, then the interpreter", stored(profile), None)
        self._built = set()

    def _sync(self):
        pass

    def _program(self, function):
        if (text := to_text(function)) not in self._built:
            # What is written for one card compiles for any later one.
            source = self._target.code(function)
            for profile in (
                p for p in STORED.values() if p.version >= self._target.profile.version
            ):
                cubin = nvrtc.to_cubin(source, profile.architecture, fast_math=function.fast_math)
                assert cubin.startswith(b"\x7fELF")
            self._built.add(text)
        return cb.device("check")._program(function)


device = functools.cache(Cubins)
