"""The physical devices that can run Cubelet's kernels, and what each of them offers.

Every feature that an `Adapter` lists is enabled on the logical devices made from it, so the
SPIR-V emitter may rely on exactly that set.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from functools import partial

from cubelet import host
from cubelet.devices.vulkan import api, loader, matrices
from cubelet.errors import DeviceError
from cubelet.ir.products import Fragments
from cubelet.targets.spirv.profile import FLEXIBLE_MATRICES

# In order of preference.
_KINDS = {
    api.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    api.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    api.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    api.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
    api.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_INDEPENDENCE = {
    api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: "all",
    api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: "32-bit",
    api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: "none",
}
_SUBGROUP_OPERATIONS = {
    api.VK_SUBGROUP_FEATURE_BASIC_BIT: "basic",
    api.VK_SUBGROUP_FEATURE_VOTE_BIT: "vote",
    api.VK_SUBGROUP_FEATURE_BALLOT_BIT: "ballot",
    api.VK_SUBGROUP_FEATURE_SHUFFLE_BIT: "shuffle",
    api.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT: "arithmetic",
}
_REQUIRED_FEATURES = (
    "bufferDeviceAddress",
    "computeFullSubgroups",
    "maintenance4",
    "subgroupSizeControl",
    "synchronization2",
    "timelineSemaphore",
    "vulkanMemoryModel",
)
_OPTIONAL_FEATURES = (
    "cooperativeMatrix",
    "cooperativeMatrixWorkgroupScope",
    *FLEXIBLE_MATRICES,
    "scalarBlockLayout",
    "shaderBFloat16CooperativeMatrix",
    "shaderBFloat16Type",
    "shaderBufferInt64Atomics",
    "shaderFloat8",
    "shaderFloat8CooperativeMatrix",
    "shaderFloat16",
    "shaderFloat64",
    "shaderInt8",
    "shaderInt16",
    "shaderInt64",
    "shaderMaximalReconvergence",
    "shaderSharedInt64Atomics",
    "shaderSubgroupExtendedTypes",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "subgroupBroadcastDynamicId",
    "vulkanMemoryModelDeviceScope",
    *(
        f"shader{space}Float{bits}{operation}"
        for space in ("Buffer", "Shared")
        for bits in (32, 64)
        for operation in ("Atomics", "AtomicAdd")
    ),
)
_FLOAT_CONTROLS = tuple(
    f"shader{control}Float{bits}"
    for control in ("SignedZeroInfNanPreserve", "DenormPreserve", "RoundingModeRTE")
    for bits in (16, 32, 64)
)
_EXTENSION_FEATURES: dict[bytes, type[api.Extensible]] = {
    api.VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME: api.VkPhysicalDeviceShaderAtomicFloatFeaturesEXT,
    api.VK_EXT_SHADER_FLOAT8_EXTENSION_NAME: api.VkPhysicalDeviceShaderFloat8FeaturesEXT,
    api.VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME: api.VkPhysicalDeviceCooperativeMatrixFeaturesKHR,
    api.VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME: api.VkPhysicalDeviceCooperativeMatrix2FeaturesNV,
    api.VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME: api.VkPhysicalDeviceShaderBfloat16FeaturesKHR,
    api.VK_KHR_SHADER_MAXIMAL_RECONVERGENCE_EXTENSION_NAME: (
        api.VkPhysicalDeviceShaderMaximalReconvergenceFeaturesKHR
    ),
}


@dataclass(frozen=True, slots=True)
class MemoryType:
    index: int
    flags: int
    heap_bytes: int


@dataclass(frozen=True, slots=True)
class Physical:
    """What the driver layer alone needs to know of a device."""

    handle: int
    extensions: tuple[bytes, ...]
    queue_family: int
    timestamp_bits: int
    tick_seconds: float
    subgroup_size_varies: bool
    max_buffer_bytes: int
    memory_types: tuple[MemoryType, ...]


@dataclass(frozen=True, slots=True)
class Adapter:
    """A usable device. `features` holds Vulkan's names for its features and float controls."""

    name: str
    kind: str
    features: frozenset[str]
    denorm_independence: str
    rounding_independence: str
    subgroup_size: int
    max_cube_dim: int
    max_group_count: int
    shared_bytes: int
    push_constant_bytes: int
    memory_bytes: int
    fixed_matrices: tuple[Fragments, ...]
    flexible_matrices: tuple[Fragments, ...]
    longest_matrix_side: int
    matrix_shared_bytes: int
    physical: Physical = field(repr=False)


def adapters() -> list[Adapter]:
    """The usable devices: discrete GPUs first, software last."""
    instance = loader.instance()
    count = ctypes.c_uint32()
    instance.vk.vkEnumeratePhysicalDevices(instance.handle, count, None)
    handles = (ctypes.c_void_p * count.value)()
    result = instance.vk.vkEnumeratePhysicalDevices(instance.handle, count, handles)
    if result < 0 or not count.value:
        raise loader.no_driver()
    found = [_inspect(instance.vk, handle) for handle in handles[: count.value] if handle]
    usable = [adapter for adapter in found if isinstance(adapter, Adapter)]
    if not usable:
        raise DeviceError(
            "no Vulkan device is usable: " + "; ".join(map(str, found)),
            hint="update the GPU's driver",
        )
    return sorted(usable, key=lambda adapter: list(_KINDS.values()).index(adapter.kind))


def create_device(instance: loader.Instance, adapter: Adapter) -> int:
    """A `VkDevice` with one compute queue and all of the adapter's features."""
    physical = adapter.physical
    features = _Features(physical.extensions)
    features.enable(adapter.features)
    queue = api.VkDeviceQueueCreateInfo(
        queueFamilyIndex=physical.queue_family,
        queueCount=1,
        pQueuePriorities=(ctypes.c_float * 1)(1.0),
    )
    info = api.VkDeviceCreateInfo(
        pNext=ctypes.addressof(features.head),
        queueCreateInfoCount=1,
        pQueueCreateInfos=ctypes.pointer(queue),
        enabledExtensionCount=len(physical.extensions),
        ppEnabledExtensionNames=loader.strings(list(physical.extensions)),
    )
    device = ctypes.c_void_p()
    result = instance.vk.vkCreateDevice(physical.handle, info, None, device)
    loader.require(result, f"open {adapter.name}")
    return device.value or 0


class _Features:
    """The chain of feature structures for Vulkan 1.3 and some extensions, all false at first."""

    def __init__(self, extensions: tuple[bytes, ...]) -> None:
        links = [
            api.VkPhysicalDeviceVulkan11Features(),
            api.VkPhysicalDeviceVulkan12Features(),
            api.VkPhysicalDeviceVulkan13Features(),
            *(kind() for name, kind in _EXTENSION_FEATURES.items() if name in extensions),
        ]
        self.head = loader.chain(api.VkPhysicalDeviceFeatures2(), *links)
        self._parts: list[api.VkPhysicalDeviceFeatures | api.Extensible] = [
            self.head.features,
            *links,
        ]

    def has(self, name: str) -> bool:
        return any(getattr(part, name, False) for part in self._parts)

    def enable(self, names: frozenset[str]) -> None:
        for part in self._parts:
            for name in names:
                if hasattr(part, name):
                    setattr(part, name, True)


def _inspect(vk: api.InstanceCommands, handle: int) -> Adapter | str:
    """The adapter for a physical device, or the reason why there is none."""
    basic = api.VkPhysicalDeviceProperties()
    vk.vkGetPhysicalDeviceProperties(handle, basic)
    name = basic.deviceName.decode(errors="replace")
    if basic.apiVersion < loader.VERSION_1_3:
        return f"{name} has Vulkan 1.{basic.apiVersion >> 12 & 0x3FF}, not 1.3"

    v11 = api.VkPhysicalDeviceVulkan11Properties()
    v12 = api.VkPhysicalDeviceVulkan12Properties()
    v13 = api.VkPhysicalDeviceVulkan13Properties()
    extensions = _extensions(vk, handle)
    features = _Features(extensions)
    vk.vkGetPhysicalDeviceFeatures2(handle, features.head)
    flexible = all(map(features.has, FLEXIBLE_MATRICES))
    matrix = api.VkPhysicalDeviceCooperativeMatrix2PropertiesNV()
    properties = loader.chain(
        api.VkPhysicalDeviceProperties2(), v11, v12, v13, *[matrix] * flexible
    )
    vk.vkGetPhysicalDeviceProperties2(handle, properties)
    families = loader.listing(
        api.VkQueueFamilyProperties, partial(vk.vkGetPhysicalDeviceQueueFamilyProperties, handle)
    )
    compute = [i for i, f in enumerate(families) if f.queueFlags & api.VK_QUEUE_COMPUTE_BIT]
    varies = v13.minSubgroupSize != v13.maxSubgroupSize

    lacks = [feature for feature in _REQUIRED_FEATURES if not features.has(feature)]
    for bit, operations in _SUBGROUP_OPERATIONS.items():
        if not v11.subgroupSupportedOperations & bit:
            lacks.append(f"subgroup {operations} operations")
    if varies and not v13.requiredSubgroupSizeStages & api.VK_SHADER_STAGE_COMPUTE_BIT:
        lacks.append("a fixed subgroup size")
    if not compute:
        lacks.append("a compute queue")
    if lacks:
        return f"{name} lacks {', '.join(lacks)}"

    limits = basic.limits
    kind = _KINDS.get(basic.deviceType, "other")
    # Where there is a choice, 32 matches NVIDIA, and so what most kernels were tuned on.
    subgroup_size = min(max(32, v13.minSubgroupSize), v13.maxSubgroupSize)
    max_cube_dim = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    if varies:  # This limit binds only a pipeline that asks for a subgroup size.
        max_cube_dim = min(max_cube_dim, v13.maxComputeWorkgroupSubgroups * subgroup_size)
    memory_types = _memory_types(vk, handle, kind)
    local = [t for t in memory_types if t.flags & api.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT]
    return Adapter(
        name=name,
        kind=kind,
        features=frozenset(filter(features.has, _REQUIRED_FEATURES + _OPTIONAL_FEATURES))
        | {control for control in _FLOAT_CONTROLS if getattr(v12, control)},
        denorm_independence=_INDEPENDENCE[v12.denormBehaviorIndependence],
        rounding_independence=_INDEPENDENCE[v12.roundingModeIndependence],
        subgroup_size=subgroup_size,
        max_cube_dim=max_cube_dim // subgroup_size * subgroup_size,
        max_group_count=limits.maxComputeWorkGroupCount[0],
        shared_bytes=limits.maxComputeSharedMemorySize,
        push_constant_bytes=min(limits.maxPushConstantsSize, 256),
        memory_bytes=max(memory.heap_bytes for memory in local),
        fixed_matrices=matrices.fixed(vk, handle) if features.has("cooperativeMatrix") else (),
        flexible_matrices=matrices.flexible(vk, handle) if flexible else (),
        longest_matrix_side=matrix.cooperativeMatrixFlexibleDimensionsMaxDimension,
        matrix_shared_bytes=matrix.cooperativeMatrixWorkgroupScopeReservedSharedMemory,
        physical=Physical(
            handle=handle,
            extensions=extensions,
            queue_family=compute[0],
            timestamp_bits=families[compute[0]].timestampValidBits,
            tick_seconds=limits.timestampPeriod * 1e-9,
            subgroup_size_varies=varies,
            max_buffer_bytes=v13.maxBufferSize,
            memory_types=memory_types,
        ),
    )


def _extensions(vk: api.InstanceCommands, handle: int) -> tuple[bytes, ...]:
    offered = loader.listing(
        api.VkExtensionProperties, partial(vk.vkEnumerateDeviceExtensionProperties, handle, None)
    )
    # A device that offers the portability subset must have it enabled.
    wanted = {*_EXTENSION_FEATURES, api.VK_KHR_PORTABILITY_SUBSET_EXTENSION_NAME}
    return tuple(sorted(wanted & {extension.extensionName for extension in offered}))


def _memory_types(vk: api.InstanceCommands, handle: int, kind: str) -> tuple[MemoryType, ...]:
    memory = api.VkPhysicalDeviceMemoryProperties()
    vk.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    host_bytes = host.memory_bytes()
    types = []
    for index, entry in enumerate(memory.memoryTypes[: memory.memoryTypeCount]):
        size = memory.memoryHeaps[entry.heapIndex].size
        local = entry.propertyFlags & api.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        if kind == "software" or not local:
            # The system grants such memory lazily, and kills the process when it runs out.
            size = min(size, host_bytes // 4 * 3)
        types.append(MemoryType(index, entry.propertyFlags, size))
    return tuple(types)
