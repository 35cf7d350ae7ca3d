"""A device that needs no hardware, to show what the library would compile."""

from cubelet.devices.device import Device
from cubelet.runtime import placement


class Written(Exception):
    pass


class Profiled(Device):
    """Chooses as a card would, and raises the code of the first kernel."""

    def __init__(self, profile):
        super().__init__(profile, profile, placement.target(profile, debug_names=False), None)
        self.processors = 4

    def _sync(self):
        pass

    def _program(self, function):
        raise Written(self._target.code(function))
