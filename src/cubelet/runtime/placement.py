"""Which device, or which target, a launch or a tensor belongs to."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence

from cubelet.devices import registry
from cubelet.devices.device import Device
from cubelet.errors import DeviceError, LaunchError
from cubelet.lang.values.runtime import describe
from cubelet.runtime.tensors import TensorArgument, as_tensor
from cubelet.runtime.tracebacks import entry_point
from cubelet.targets.target import Target

_PROFILES = {
    "vulkan": "cubelet.targets.spirv.target",
    "cuda": "cubelet.targets.cuda.target",
    "webgpu": "cubelet.targets.wgsl.target",
}


@entry_point
def device(
    which: object = None, *, plane_dim: int | None = None, without: Iterable[str] = ()
) -> Device:
    """The device with this name, or where launches on this tensor run, or else the default.

    `plane_dim` is the plane width of a `check` device. `without` names optional features that a
    GPU is to do without, so that their emulations run; "all" names every one that has one.
    """
    several = isinstance(without, Iterable) and not isinstance(without, str)
    features = frozenset(map(str, without if several else [without]))
    given = {"plane_dim": plane_dim, "without": features or None}
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(which, str):
        return registry.open_device(which, **options)
    if options:
        raise DeviceError("options go with a device's name, as in cb.device('check', plane_dim=4)")
    if which is None or isinstance(which, Device):
        return which or registry.default_device()
    tensor = as_tensor(which, "the tensor")
    if tensor is None:
        raise DeviceError(
            f"a device is chosen by its name or by a tensor, not by {describe(which)}"
        )
    return place([tensor])


def devices() -> list[Device]:
    """The devices that work on this machine."""
    return registry.all_devices()


def place(tensors: Sequence[TensorArgument]) -> Device:
    homes = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.device is not None))
    if not homes:
        return registry.default_device()
    if homes[0]._memory is not None and any(tensor.device is None for tensor in tensors):
        homes += [default] if (default := registry.default_device()) is not homes[0] else []
    if len(homes) > 1:
        raise LaunchError(
            f"the tensors of one launch are on both {homes[0]} and {homes[1]}",
            f"move them together with cb.asarray(x, device={homes[0].name!r})",
        )
    return homes[0]


def target(which: object, *, debug_names: bool) -> Target:
    """A device's target, or a stored profile, which needs no hardware."""
    kind, dash, _ = which.partition("-") if isinstance(which, str) else ("", "", "")
    if dash and kind in _PROFILES:
        found: Target = importlib.import_module(_PROFILES[kind]).stored(which)
    else:
        found = device(which)._target
    return found.with_debug_names() if debug_names else found
