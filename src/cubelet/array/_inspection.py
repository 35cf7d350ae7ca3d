"""What the namespace can do, and on which devices."""

from __future__ import annotations

from cubelet.array._errors import public
from cubelet.array._forms import MOST_AXES
from cubelet.array._pairs import complex64, complex128
from cubelet.array._promotion import default_integer
from cubelet.array._types import Element, isdtype, part_of
from cubelet.devices.device import Device
from cubelet.lang.dtypes import bool_, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from cubelet.runtime import placement

# Of the standard. The last is the one that the namespace follows.
VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"
_TYPES: tuple[Element, ...] = (
    *(bool_, i8, i16, i32, i64, u8, u16, u32, u64),
    *(f32, f64, complex64, complex128),
)


class Info:
    """The standard's inspection API."""

    def capabilities(self) -> dict[str, bool | int]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> Device:
        return placement.device(None)

    @public
    def default_dtypes(self, *, device: Device | str | None = None) -> dict[str, Element]:
        whole = default_integer(placement.device(device))
        floats: dict[str, Element] = {"real floating": f32, "complex floating": complex64}
        return floats | {"integral": whole, "indexing": whole}

    def devices(self) -> tuple[Device, ...]:
        return tuple(placement.devices())

    @public
    def dtypes(
        self, *, device: Device | str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, Element]:
        """Those of the standard that the device has."""
        found = [dtype for dtype in _TYPES if placement.device(device).supports(part_of(dtype))]
        return {dtype.dtype.name: dtype for dtype in found if kind is None or isdtype(dtype, kind)}
