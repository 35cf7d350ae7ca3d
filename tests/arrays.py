"""Host arrays with the same values in different layouts."""

import numpy as np


def aligned(x):
    """Each row starts on 16 bytes, as a copy engine needs. NaN lies between them, if it can."""
    if x.size == 0:
        return x
    width = (x.shape[-1] // 16 + 1) * 16
    raw = np.full(x.size // x.shape[-1] * width * x.itemsize + 16, 255, "u1")
    start = -raw.ctypes.data % 16
    room = raw[start : start + len(raw) - 16].view(x.dtype).reshape(*x.shape[:-1], width)
    room[..., : x.shape[-1]] = x
    return room[..., : x.shape[-1]]


def by_columns(x):
    return aligned(x.swapaxes(-1, -2)).swapaxes(-1, -2)


def odd(x):
    """The rows are in reverse order, and no axis is contiguous."""
    return np.stack([x, x], -1)[..., ::-1, :, :].copy()[..., ::-1, :, 1]


LAYOUTS = {"C": aligned, "F": by_columns, "odd": odd}
