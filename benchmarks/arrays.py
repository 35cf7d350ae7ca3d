"""`cubelet.array`: fused expressions, the host's cost of one operation, and GPT-2's decoding.

Each call of an expression makes its result, and then waits for the device.
"""

import time
from collections.abc import Callable, Collection
from typing import Any

import ml_dtypes
import numpy as np
import torch

import cubelet as cb
from benchmarks import gpu, measure, models
from benchmarks.measure import OURS, report
from cubelet import array as xp
from cubelet import ops
from examples import gpt2

NAMES = ("chain", "written-out", "operation", "decoding")
_CHAIN_SIZES = {
    "cpu": (1 << 24, 16_000_003, 10 << 24),
    "cuda": (1 << 28, 250_000_003, 10 << 28),
}
_ROW_SHAPES = {
    "cpu": ((4096, 1024), (4001, 1003), (40960, 1024), (128, 50257), (4, 1_000_003)),
    "cuda": (
        (65536, 4096),
        (60001, 4099),
        (655360, 4096),
        (4096, 50257),
        (2048, 128256),
        (64, 2_000_003),
    ),
}
# These have no target: short rows, and small calls.
_OTHER_ROW_SHAPES = {
    "cpu": ((100_003, 24), (256, 768)),
    "cuda": ((5_000_009, 24), (8, 128_256)),
}
_ELSEWHERE = "written out, at other shapes"
# The type in memory, and that of each operation's result.
_ROW_TYPES = {
    "written out": (cb.f32, cb.f32),
    "written out in f32, of bf16": (cb.bf16, cb.f32),
    "written out in bf16": (cb.bf16, cb.bf16),
    "written out in f16": (cb.f16, cb.f16),
    _ELSEWHERE: (cb.f32, cb.f32),
}
_DECODING_TARGETS = {"cpu": 1.2, "cuda": 4.0, "vulkan": 2.0}
_PROMPT, _NEW_TOKENS = 16, 64
_STEPS = 2000
_SMALL: dict[str, Callable[[Any, Any], Any]] = {
    "x + x": lambda _, x: x + x,
    "x * 2.0": lambda _, x: x * 2.0,
    "x[1:3]": lambda _, x: x[1:3],
    "sum(x)": lambda xp, x: xp.sum(x),
    "x @ x": lambda _, x: x @ x,
    "ones_like(x)": lambda xp, x: xp.ones_like(x),
    "concat([x, x])": lambda xp, x: xp.concat([x, x]),
}
_CHECKED = 1 << 16


def _finished(run: Callable[[], object], wait: Callable[[], object]) -> measure.Sampler:
    return measure.on_host(lambda: (run(), wait()))


def _ten_operations(xp: Any, a: Any, b: Any) -> Any:
    c = (a * 1.5 + b) * (a - 0.25)
    return xp.sqrt(xp.abs(c) + 1) / (b * b + 2)


def _chain(device: cb.Device, size: int, rounds: int) -> None:
    place = "cpu" if device.name == "cpu" else "cuda"
    tensors = torch.randn(size, device=place), torch.randn(size, device=place)
    arrays = [cb.asarray(x, copy=True) for x in tensors]
    reference = _ten_operations(np, *(x[-_CHECKED:].cpu().double().numpy() for x in tensors))
    measure.require_close(OURS, _ten_operations(xp, *arrays)[-_CHECKED:].numpy(), reference, 1e-5)
    if place == "cpu":
        hosts = [x.numpy() for x in tensors]
        peer, target, theirs = "NumPy", 8.0, measure.on_host(lambda: _ten_operations(np, *hosts))
    else:
        compiled = torch.compile(_ten_operations, dynamic=False)
        peer, target = "Inductor", 0.95
        theirs = _finished(lambda: compiled(torch, *tensors), torch.cuda.synchronize)
    ours = _finished(lambda: _ten_operations(xp, *arrays), device.sync)
    timings = measure.interleaved({OURS: ours, peer: theirs}, rounds)
    report.rows("chain of ten", str(size), timings, {peer: target})


def _layer_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * weight + bias


def _softmax(xp: Any, x: Any) -> Any:
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def _written_out(device: cb.Device, how: str, shape: tuple[int, int], rounds: int) -> None:
    stored, working = _ROW_TYPES[how]
    tolerance = max(1e-5, 8 * float(ml_dtypes.finfo(stored.dtype).eps))
    x, weight, bias = (
        ops.randn(sizes, seed=seed, out=cb.empty(sizes, stored))
        for seed, sizes in enumerate([shape, shape[1:], shape[1:]])
    )

    def compare(name: str, function: Any, library: Callable[[], object], *others: Any) -> None:
        def ours() -> Any:
            if working is stored:
                return function(xp, x, *others)
            return xp.astype(function(xp, xp.astype(x, working), *others), stored)

        hosts = (each.numpy().astype(np.float64) for each in (x[-64:], *others))
        found, wanted = ours()[-64:].numpy().astype(np.float64), function(np, *hosts)
        # A long row's shares are subnormal in f16, where rounding is not relative.
        rounding = float(ml_dtypes.finfo(stored.dtype).smallest_subnormal) / 2
        nearest = np.clip(wanted, found - rounding, found + rounding)
        measure.require_close(OURS, nearest, wanted, tolerance)
        samplers = {
            OURS: _finished(ours, device.sync),
            "cubelet.ops": _finished(library, device.sync),
        }
        timings = measure.interleaved(samplers, rounds)
        target = None if how == _ELSEWHERE else 0.85
        report.rows(f"{name}, {how}", "×".join(map(str, shape)), timings, {"cubelet.ops": target})

    compare("softmax", _softmax, lambda: ops.softmax(x, axis=-1))
    compare(
        "layer norm", _layer_norm, lambda: ops.layer_norm(x, shape[1], weight, bias), weight, bias
    )


def _torch_wait(place: str) -> Callable[[], object]:
    return torch.cuda.synchronize if place == "cuda" else int


def _operation(device: cb.Device, rounds: int) -> None:
    """In a loop, whose steps fuse; and alone, with a wait after each."""
    place = "cpu" if device.name == "cpu" else "cuda"
    waits = {OURS: device.sync, "PyTorch": _torch_wait(place)}
    steps = {OURS: xp.ones(16), "PyTorch": torch.ones(16, device=place)}

    def sampler(who: str, alone: bool) -> measure.Sampler:
        def sample() -> float:
            step, wait = steps[who], waits[who]
            total, start = step * 0, time.perf_counter()
            for _ in range(_STEPS):
                total = total + step
                if alone:
                    wait()
            wait()
            seconds = time.perf_counter() - start
            measure.require_close(who, float(total[0]), _STEPS, 0)
            return seconds / _STEPS

        for _ in range(3):
            sample()
        return sample

    for name, alone in ("an addition in a loop", False), ("an addition, then a wait", True):
        timings = measure.interleaved({who: sampler(who, alone) for who in steps}, rounds)
        report.rows(name, "16", timings, {"PyTorch": None if alone else 0.33})


def _unfused(device: cb.Device, rounds: int) -> None:
    """Every result is kept, so each operation also pays for its own memory and launch."""
    place = "cpu" if device.name == "cpu" else "cuda"
    sides = {
        OURS: (xp, xp.ones((4, 4)), device.sync),
        "PyTorch": (torch, torch.ones(4, 4, device=place), _torch_wait(place)),
    }

    def sampler(function: Callable[[Any, Any], Any], who: str) -> measure.Sampler:
        module, x, wait = sides[who]

        def sample() -> float:
            start = time.perf_counter()
            results = [function(module, x) for _ in range(_STEPS)]
            wait()
            seconds = time.perf_counter() - start
            found, wanted = module.sum(results[-1]), np.sum(function(np, np.ones((4, 4))))
            measure.require_close(who, float(found), wanted, 0)
            return seconds / _STEPS

        for _ in range(3):
            sample()
        return sample

    for name, function in _SMALL.items():
        timings = measure.interleaved({who: sampler(function, who) for who in sides}, rounds)
        report.rows(f"{name}, each result kept", "4×4", timings, {"PyTorch": 0.33})


def _decoding(device: cb.Device, rounds: int) -> None:
    """The time for each new token, with the prompt's share, and the recording of the graph."""
    place = "cpu" if device.name == "cpu" else "cuda"
    peer, source = models.build("GPT-2")
    config = peer.config
    weights = {k: xp.asarray(v.numpy()) for k, v in peer.transformer.state_dict().items()}
    model = gpt2.Model(weights, config.n_layer, config.n_head, config.layer_norm_epsilon)
    prompt = torch.randint(config.vocab_size, (1, _PROMPT))
    peer.to(place)

    def theirs() -> list[int]:
        options = {"do_sample": False, "max_new_tokens": _NEW_TOKENS, "eos_token_id": None}
        found = peer.generate(prompt.to(place), pad_token_id=0, **options)
        return list(found[0, _PROMPT:].tolist())

    def ours() -> list[int]:
        return list(model.generate(prompt[0].tolist(), _NEW_TOKENS))

    if ours() != theirs():
        raise SystemExit(f"{OURS} is wrong: its tokens are not those of transformers")

    def per_token(run: Callable[[], object]) -> measure.Sampler:
        def sample() -> float:
            time.sleep(0.1)
            start = time.perf_counter()
            run()
            return (time.perf_counter() - start) / _NEW_TOKENS

        return sample

    samplers = {OURS: per_token(ours), "transformers": per_token(theirs)}
    size = f"{_PROMPT} + {_NEW_TOKENS} tokens, {source}"
    targets = {"transformers": _DECODING_TARGETS[device.name]}
    report.rows("a token of GPT-2", size, measure.interleaved(samplers, rounds), targets)


def run(device_name: str, wanted: Collection[str], sizes: int | None, rounds: int) -> None:
    names = set(wanted or NAMES) & ({"decoding"} if device_name == "vulkan" else set(NAMES))
    if not names:
        return
    with cb.device(device_name) as device:
        report.heading(device_name, "arrays", gpu.setting(device))
        for size in _CHAIN_SIZES[device_name][:sizes] if "chain" in names else ():
            _chain(device, size, rounds)
        torch.cuda.empty_cache()
        for how in _ROW_TYPES if "written-out" in names else ():
            shapes = _OTHER_ROW_SHAPES if how == _ELSEWHERE else _ROW_SHAPES
            for shape in shapes[device_name][:sizes]:
                _written_out(device, how, shape, rounds)
        device.release_memory()
        if "operation" in names:
            _operation(device, rounds)
            _unfused(device, rounds)
        if "decoding" in names:
            _decoding(device, rounds)
