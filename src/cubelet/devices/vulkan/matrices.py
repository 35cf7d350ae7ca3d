"""Asks a driver which cooperative matrices it multiplies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from cubelet.devices.vulkan import api, loader
from cubelet.ir import types
from cubelet.ir.products import Fragments

_TYPES = {
    api.VK_COMPONENT_TYPE_FLOAT16_KHR: types.F16,
    api.VK_COMPONENT_TYPE_BFLOAT16_KHR: types.BF16,
    api.VK_COMPONENT_TYPE_FLOAT32_KHR: types.F32,
    api.VK_COMPONENT_TYPE_SINT8_KHR: types.I8,
    api.VK_COMPONENT_TYPE_UINT8_KHR: types.U8,
    api.VK_COMPONENT_TYPE_SINT32_KHR: types.I32,
    api.VK_COMPONENT_TYPE_UINT32_KHR: types.U32,
    api.VK_COMPONENT_TYPE_FLOAT8_E4M3_EXT: types.E4M3,
    api.VK_COMPONENT_TYPE_FLOAT8_E5M2_EXT: types.E5M2,
}
_Entry = (
    api.VkCooperativeMatrixPropertiesKHR | api.VkCooperativeMatrixFlexibleDimensionsPropertiesNV
)


def _described(entry: _Entry, shape: tuple[int, int, int], units: int) -> Iterator[Fragments]:
    """Nothing, unless it has one type of operand, and one of sums, which wrap."""
    operands, sums = _TYPES.get(entry.AType), _TYPES.get(entry.CType)
    alike = (entry.AType, entry.CType) == (entry.BType, entry.ResultType)
    if operands and sums and alike and not entry.saturatingAccumulation:
        # Wrapping sums have the same bits whatever their sign.
        yield Fragments(operands, types.I32 if sums is types.U32 else sums, shape, units)


def fixed(vk: api.InstanceCommands, handle: int) -> tuple[Fragments, ...]:
    query = partial(vk.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR, handle)
    return tuple(
        found
        for entry in loader.listing(api.VkCooperativeMatrixPropertiesKHR, query)
        if entry.scope == api.VK_SCOPE_SUBGROUP_KHR
        for found in _described(entry, (entry.MSize, entry.NSize, entry.KSize), 0)
    )


def flexible(vk: api.InstanceCommands, handle: int) -> tuple[Fragments, ...]:
    query = partial(vk.vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV, handle)
    return tuple(
        found
        for entry in loader.listing(api.VkCooperativeMatrixFlexibleDimensionsPropertiesNV, query)
        if entry.scope in (api.VK_SCOPE_SUBGROUP_KHR, api.VK_SCOPE_WORKGROUP_KHR)
        for found in _described(
            entry,
            (entry.MGranularity, entry.NGranularity, entry.KGranularity),
            entry.workgroupInvocations,
        )
    )
