"""Sizes of cube for the tests of matrices."""

import cubelet as cb


def like_a_card(planes):
    """As many units as this many of a card's planes.

    Lavapipe's planes are narrow, and it takes minutes to compile hundreds of elements a lane.
    """
    device = cb.device()
    narrow = device.name in ("vulkan", "webgpu")
    return cb.planes(planes * max(32 // device.plane_dim, 1) if narrow else planes)
