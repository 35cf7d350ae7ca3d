"""A logical device, and whether it may still be called.

Once a connection has failed (lost, shut down, or inherited through `fork`) it stays so. Every
way into the driver checks that before it takes a lock, since a fork can leave a lock held.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from cubelet.devices.vulkan import api, loader, teardown
from cubelet.devices.vulkan.adapter import Adapter, create_device
from cubelet.errors import DeviceError


class Connection:
    """A `VkDevice` and its commands. `with connection:` keeps it from being destroyed."""

    def __init__(self, adapter: Adapter) -> None:
        teardown.enrol()
        self.adapter = adapter
        self.instance = loader.instance()
        self.handle = create_device(self.instance, adapter)
        self.instance.devices.add(self.handle)
        self.vk = self.instance.device_commands(self.handle)
        self.failure: Callable[[], DeviceError] | None = None
        # A list, because `append` and `pop` are atomic and `+=` is not.
        self._callers: list[None] = []

    def __enter__(self) -> None:
        teardown.enrol()
        self._callers.append(None)
        if self.failure is not None:
            self._callers.pop()
            raise self.failure()

    def __exit__(self, *exception: object) -> None:
        self._callers.pop()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure()

    def require(self, result: int, action: str) -> None:
        """Raise unless a command succeeded. `action` completes "Vulkan could not ..."."""
        if result == api.VK_ERROR_DEVICE_LOST:
            raise self.lose(result)
        loader.require(result, action)

    def lose(self, result: int) -> DeviceError:
        """Give the device up, because recorded work will never finish."""
        self.failure = lambda: DeviceError(
            f"the Vulkan device {self.adapter.name} was lost ({loader.describe(result)})",
            hint="a kernel may have run past the system's time limit, or an unchecked one out of "
            "bounds; the device is usable again in a new process",
        )
        return self.failure()

    def refuse_callers(self) -> bool:
        """Turn new callers away, and return whether those in other threads left in good time."""
        self.failure = loader.closed
        deadline = time.monotonic() + 2
        while self._callers and time.monotonic() < deadline:
            time.sleep(0.001)
        return not self._callers

    def destroy(self) -> None:
        with teardown.alone():
            self.vk.vkDestroyDevice(self.handle, None)
        self.instance.devices.discard(self.handle)
