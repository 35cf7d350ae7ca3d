"""Compiles CUDA C++ to a cubin. It needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import importlib
import re
from types import ModuleType

from cubelet.errors import CompileError, DeviceError

# Cubelet has its own cache.
_OPTIONS = ("--minimal", "--no-cache", "--generate-line-info", "-w")
_FAST = ("--prec-div=false", "--prec-sqrt=false")
_INSTALL = "pip install 'cubelet[cuda]'"


def bindings(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise DeviceError(f"the cuda device needs cuda-bindings: {error}", _INSTALL) from None


@functools.cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = bindings("nvrtc").nvrtcVersion()
    except (OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"the cuda device needs NVRTC: {cause}", _INSTALL) from None
    return major, minor


def _pin_lines(source: str) -> str:
    """A `#line` numbers the lines after it onwards, but all of them come from that one."""
    head, *parts = re.split(r"^(#line .*\n)", source, flags=re.MULTILINE)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return head + "".join(mark + line for mark, text in pairs for line in text.splitlines(True))


def options(architecture: str, *, fast_math: bool) -> list[str]:
    """Those on which the results depend. What may be fused has been fused already."""
    return [f"-arch={architecture}", "--fmad=false", *_FAST * fast_math]


def to_cubin(source: str, architecture: str, *, fast_math: bool) -> bytes:
    version()
    nvrtc, names = bindings("nvrtc"), (*options(architecture, fast_math=fast_math), *_OPTIONS)
    _, program = nvrtc.nvrtcCreateProgram(_pin_lines(source).encode(), b"cubelet.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(names), [n.encode() for n in names])
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            said = log.decode(errors="replace").strip("\0\n")[:2000]
            unknown = status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION
            raise CompileError(
                f"NVRTC could not compile the kernel for {architecture}: {said}",
                "pip install --upgrade nvidia-cuda-nvrtc" if unknown else None,
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
