"""The library at shapes far from the usual ones, to show where its speed holds and where not."""

from collections.abc import Collection

from benchmarks import library
from benchmarks.library import Case, Shape

NAME = "shapes"
_CPU_MATRICES: list[Shape] = [
    (1_000_003, 7),
    (500_009, 24),
    (30011, 300),
    (64, 200_003),
    (1000, 1000),
]
_GPU_MATRICES: list[Shape] = [
    (16_000_003, 7),
    (5_000_009, 24),
    (300_011, 300),
    (64, 2_000_003),
    (5000, 5000),
]
_VOCABULARIES: list[Shape] = [(4096, 32000), (4096, 50257), (2048, 128256)]
_GPU_ROWS: list[Shape] = [*_GPU_MATRICES[:2], *_VOCABULARIES, (64, 2_000_003)]
_REDUCTIONS = ["sum-rows", "sum-columns", "argmax-rows", "argmax-columns"]
_NORMS = ["softmax-f32", "softmax-bf16", "layer-norm-f32"]
_OF_MATRICES = [*_REDUCTIONS, *_NORMS, "cumsum-rows", "transpose"]
_ON_GPU = dict.fromkeys(_OF_MATRICES, _GPU_MATRICES) | dict.fromkeys(_NORMS, _GPU_ROWS)
_LINES: list[Shape] = [
    (3, 1 << 22, 1 << 19),
    (256, 1 << 16, 1 << 12),
    (1 << 21, 8, 100),
    (1024, 16384, 50000),
]
_COLUMNS: list[Shape] = [(1 << 22, 3, 1 << 18), (1 << 20, 16, 1000), (4096, 4096, 1000)]
_SHAPES: dict[str, dict[str, list[Shape]]] = {
    "cpu": {
        **dict.fromkeys(_OF_MATRICES, _CPU_MATRICES),
        "top-k": [(1, 50257), (64, 5000), (20011, 100), (1, 4_000_037)],
        "scatter": [(1 << 16, 1000), (1 << 18, 1 << 16), (1 << 22, 256), (1 << 20, 1 << 25)],
        "scatter-whole-rows": [
            (1 << 20, 3, 1 << 19),
            (1 << 17, 40, 50000),
            (4096, 768, 50257),
            (4096, 4096, 4096),
        ],
        "scatter-rows": [
            (1 << 20, 3, 1 << 18),
            (1 << 18, 16, 1000),
            (1 << 16, 64, 1 << 15),
            (1000, 4096, 1000),
        ],
        "scatter-lines": [
            (3, 1 << 20, 1 << 19),
            (64, 1 << 16, 1 << 12),
            (4096, 1024, 1024),
            (1 << 18, 8, 100),
        ],
        "convolution": [
            (4, 3, 224, 224, 64),
            (2, 3, 224, 224, 64),
            (4, 3, 224, 224),
            (2, 64, 112, 112, 3),
            (16, 16, 32, 32),
            (4, 72, 56, 56),
            (8, 128, 28, 28),
            (1, 512, 7, 7),
        ],
    },
    "vulkan": _ON_GPU,
    "cuda": {
        **_ON_GPU,
        "top-k": [(1, 50257), (64, 5000), (200_011, 100), (1, 40_000_037)],
        **{f"scatter-rows{mode}": _COLUMNS for mode in ("", "-atomic")},
        **{f"scatter-lines{mode}": _LINES for mode in ("", "-atomic")},
        "convolution": [
            (64, 3, 224, 224, 64),
            (16, 32, 224, 224),
            (16, 16, 224, 224),
            (16, 24, 112, 112),
            (16, 40, 112, 112),
            (16, 72, 112, 112),
            (16, 104, 112, 112),
            (16, 256, 28, 28),
            (64, 64, 56, 56),
            (64, 128, 28, 28),
            (256, 512, 7, 7),
        ],
    },
}


def run(device: str, wanted: Collection[str], sizes: int | None, rounds: int) -> None:
    if NAME in (wanted or [NAME]) and device in _SHAPES:
        known = library.CASES["cuda"] | library.CASES[device]
        cases: dict[str, Case] = {
            name: (known[name][0], None, shapes) for name, shapes in _SHAPES[device].items()
        }
        library.run_cases(device, "the library at other shapes", cases, sizes, rounds)
