"""For machines with no NVIDIA card: each launch is compiled for its Vulkan, then interpreted.

Every module goes through spirv-val, so this validates cube-wide fragments and tensor addressing.
"""

import functools
import types

from cubelet.devices.check.device import CheckDevice
from cubelet.runtime import launcher
from cubelet.runtime.kernel import Launch
from cubelet.targets.spirv.target import stored


class Modules(CheckDevice):
    has_roles = False

    def __init__(self):
        super().__init__(32)
        self.name = "modules"
        # The library then chooses its schedules as it would on that card.
        card = types.SimpleNamespace(_target=stored("vulkan-nvidia"))
        self.matrix_scope = functools.partial(CheckDevice.matrix_scope, card)
        self.max_shared_bytes = card._target.capabilities.shared_bytes
        self._reserved_shared_bytes = card._target.capabilities.matrices.reserved_bytes


def compile_every_launch(monkeypatch):
    run = Launch._general

    def compile_and_run(launch, arguments):
        launch.compile(*arguments, target="vulkan-nvidia")
        run(launch, arguments)

    monkeypatch.setattr(Launch, "_general", compile_and_run)
    monkeypatch.setattr(launcher, "generate", lambda *_: None)


device = functools.cache(Modules)
