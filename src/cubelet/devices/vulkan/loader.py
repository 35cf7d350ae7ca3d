"""Finds the Vulkan loader and holds the process's one instance.

The instance is made on first use and destroyed at exit, after every context. A forked child
inherits neither the driver's threads nor its mappings, so it never calls the driver.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

from cubelet import host
from cubelet.devices.vulkan import api, teardown
from cubelet.errors import DeviceError

VERSION_1_3 = 1 << 22 | 3 << 12

_VALIDATION_LAYER = b"VK_LAYER_KHRONOS_validation"
# Reported as an error, though the specification allows the attempt and the pool handles a refusal.
_LARGE_ALLOCATION_ADVICE = b"UNASSIGNED-vkAllocateMemory-maxMemoryAllocationSize"

# These take well under a microsecond and never block. Giving up the GIL for one would let
# another thread keep it for a whole switch interval.
_BRIEF_COMMANDS = ("vkCmd", "vkBeginCommandBuffer", "vkEndCommandBuffer")

_Messenger = ctypes.CFUNCTYPE(
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.POINTER(api.VkDebugUtilsMessengerCallbackDataEXT),
    ctypes.c_void_p,
)

Item = TypeVar("Item", bound=ctypes.Structure)
Head = TypeVar("Head", bound=api.Extensible)


def describe(result: int) -> str:
    return api.RESULT_NAMES.get(result, f"VkResult {result}")


def require(result: int, action: str) -> None:
    """Raise unless a command succeeded. `action` completes "Vulkan could not ..."."""
    if result < 0:
        raise DeviceError(f"Vulkan could not {action} ({describe(result)})")


def chain(head: Head, *extensions: api.Extensible) -> Head:
    """Link structures through `pNext`. The caller keeps `extensions` alive."""
    links: list[api.Extensible] = [head, *extensions]
    for link, following in pairwise(links):
        link.pNext = ctypes.addressof(following)
    return head


def listing(
    kind: type[Item], query: Callable[[ctypes.c_uint32, ctypes.Array[Item] | None], object]
) -> list[Item]:
    """The items of a command that is called once for their count and again for their values."""
    count = ctypes.c_uint32()
    query(count, None)
    items = (kind * count.value)(*(kind() for _ in range(count.value)))
    query(count, items)
    return list(items)[: count.value]


def strings(names: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(names))(*names)


def no_driver() -> DeviceError:
    return DeviceError(
        "no Vulkan driver was found",
        hint="install your GPU's driver, or Mesa's lavapipe to run Vulkan on the CPU; "
        "VK_DRIVER_FILES names a driver's manifest",
    )


def forked() -> DeviceError:
    return DeviceError(
        "Vulkan cannot be used in a process forked from one that had started it",
        hint="use the 'spawn' start method: multiprocessing.get_context('spawn')",
    )


class Instance:
    """The loaded library, a `VkInstance`, and the validation errors not yet reported."""

    def __init__(self) -> None:
        self.validating = os.environ.get("CUBELET_VULKAN_VALIDATE", "0") not in ("", "0")
        self.devices: set[int] = set()
        self._errors: deque[str] = deque()
        self._messenger = ctypes.c_uint64()
        self._callback = _Messenger(self._collect)
        self._library = _load_library()
        find = self._library.vkGetInstanceProcAddr
        find.restype, find.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
        self.handle = self._create(api.GlobalCommands(self._binder(find, None)))
        self.vk = api.InstanceCommands(self._binder(find, self.handle))
        if self.validating:
            self._listen()

    def device_commands(self, device: int) -> api.DeviceCommands:
        return api.DeviceCommands(self._binder(self.vk.vkGetDeviceProcAddr, device))

    def raise_validation_errors(self) -> None:
        messages = []
        while self._errors:
            messages.append(self._errors.popleft())
        if messages:
            raise DeviceError("Vulkan validation failed:\n\n" + "\n\n".join(messages))

    def destroy(self) -> None:
        # The messenger goes in any case: it must not call into a finalised interpreter.
        if self._messenger:
            self.vk.vkDestroyDebugUtilsMessengerEXT(self.handle, self._messenger.value, None)
        if not self.devices:
            with teardown.alone():
                self.vk.vkDestroyInstance(self.handle, None)

    def _binder(self, find: Callable[[int | None, bytes], int], owner: int | None) -> api.Binder:
        def bind(name: str, result: type | None, *arguments: type) -> Callable[..., int]:
            # The validation layer calls back into Python under its own locks, and so needs the
            # GIL to be free.
            brief = name.startswith(_BRIEF_COMMANDS) and not self.validating
            prototype = (ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE)(result, *arguments)
            return prototype(find(owner, name.encode()) or 0)

        return bind

    def _create(self, vk: api.GlobalCommands) -> int:
        offered = listing(
            api.VkExtensionProperties,
            lambda count, items: vk.vkEnumerateInstanceExtensionProperties(None, count, items),
        )
        application = api.VkApplicationInfo(pEngineName=b"Cubelet", apiVersion=VERSION_1_3)
        info = api.VkInstanceCreateInfo(pApplicationInfo=ctypes.pointer(application))
        extensions: list[bytes] = []
        portability = api.VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME
        if any(extension.extensionName == portability for extension in offered):
            extensions.append(portability)
            info.flags = api.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
        checks = api.VkValidationFeaturesEXT(
            enabledValidationFeatureCount=1,
            pEnabledValidationFeatures=(ctypes.c_int32 * 1)(
                api.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
            ),
        )
        if self.validating:
            extensions.append(api.VK_EXT_DEBUG_UTILS_EXTENSION_NAME)
            extensions.append(api.VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME)
            info.enabledLayerCount, info.ppEnabledLayerNames = 1, strings([_VALIDATION_LAYER])
            chain(info, checks)
        info.enabledExtensionCount = len(extensions)
        info.ppEnabledExtensionNames = strings(extensions)
        handle = ctypes.c_void_p()
        result = vk.vkCreateInstance(info, None, handle)
        if result == api.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise no_driver()
        if result == api.VK_ERROR_LAYER_NOT_PRESENT:
            raise DeviceError(
                "the Vulkan validation layer was not found, or could not be loaded",
                hint="install it and point VK_LAYER_PATH at it, or unset CUBELET_VULKAN_VALIDATE; "
                "VK_LOADER_DEBUG=error shows the cause",
            )
        require(result, "start")
        return handle.value or 0

    def _listen(self) -> None:
        info = api.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=api.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=api.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=ctypes.cast(self._callback, ctypes.c_void_p),
        )
        result = self.vk.vkCreateDebugUtilsMessengerEXT(self.handle, info, None, self._messenger)
        require(result, "listen to the validation layer")

    def _collect(
        self,
        severity: int,
        kind: int,
        data: ctypes._Pointer[api.VkDebugUtilsMessengerCallbackDataEXT],
        user: int | None,
    ) -> int:
        name, text = data.contents.pMessageIdName or b"", data.contents.pMessage or b""
        # One mistake tends to repeat, and the first reports are those that explain it.
        if name != _LARGE_ALLOCATION_ADVICE and len(self._errors) < 4:
            self._errors.append((name + b": " + text).decode(errors="replace"))
        return 0


def _load_library() -> ctypes.CDLL:
    chosen = os.environ.get("CUBELET_VULKAN_LOADER")
    causes = []
    for name in (chosen,) if chosen else host.VULKAN_LOADERS:
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            causes.append(str(error))
            continue
        if hasattr(library, "vkGetInstanceProcAddr"):
            return library
        causes.append(f"{name} is some other library")
    raise DeviceError(
        f"the Vulkan loader was not found: {causes[0]}",
        hint="install it (libvulkan1 on Debian and Ubuntu), or give its path in "
        "CUBELET_VULKAN_LOADER",
    )


_lock = threading.Lock()
_instance: Instance | None = None
_started = False
_refusal: Callable[[], DeviceError] | None = None


def instance() -> Instance:
    global _instance, _started
    if _refusal is not None:
        raise _refusal()
    with _lock:
        if _instance is None:
            _started = True
            try:
                _instance = Instance()
            finally:
                _started = _instance is not None
            atexit.register(_shut_down, _instance)
        return _instance


def closed() -> DeviceError:
    return DeviceError("the Vulkan device has been shut down")


def _shut_down(running: Instance) -> None:
    global _refusal
    if _refusal is None:
        _refusal = closed
        running.destroy()


def _after_fork() -> None:
    global _lock, _refusal
    _lock = threading.Lock()
    if _started:
        _refusal = forked
        host.skip_native_exit_handlers()


host.after_fork(_after_fork)
