"""Whole models through `torch.compile`, beside eager PyTorch and Inductor.

Where a model's weights cannot be downloaded, it gets seeded random ones, and its row says so.
`python -m benchmarks.models NAME DEVICE BACKEND` prints the seconds of one first call.
"""

import copy
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

import cubelet as cb
from benchmarks import gpu, measure, scratch
from benchmarks.measure import OURS, report

NAMES = ("forward", "first-forward")
_SHAPES = {"cpu": ((32, 128), (29, 113)), "cuda": ((32, 128), (29, 113), (320, 128))}
_TYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
_TARGETS = {"cpu": {"eager": 1.0}, "cuda": {"eager": 1.2, "Inductor": 0.9}}
_MOST_MEMORY = 1.1
_MINI = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_MODELS: dict[str, tuple[str, Any, dict[str, int]]] = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", transformers.BertModel, _MINI),
    "GPT-2": ("openai-community/gpt2", transformers.GPT2LMHeadModel, {}),
}


def build(name: str) -> tuple[Any, str]:
    """The model on the host, and where its weights are from."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path, kind, sizes = _MODELS[name]
    torch.manual_seed(0)
    try:
        model, source = kind.from_pretrained(path), "published weights"
    except OSError:
        model, source = kind(kind.config_class(**sizes)), "random weights"
    return model.eval().requires_grad_(False), source


def _forward(model: Any, backend: str | None, tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
    options = {"fallback": False} if backend == "cubelet" else None
    if backend is not None:
        model = torch.compile(model, backend=backend, dynamic=False, options=options)

    def run() -> torch.Tensor:
        with torch.no_grad():
            found: torch.Tensor = model(tokens, use_cache=False)[0]
        if found.is_cuda:
            torch.cuda.synchronize()
        return found

    return run


def _tokens(shape: tuple[int, int], place: str) -> torch.Tensor:
    return torch.randint(30_000, shape, generator=torch.Generator().manual_seed(0)).to(place)


def _steady(name: str, place: str, shape: tuple[int, int], rounds: int) -> None:
    torch.compiler.reset()
    (model, source), tokens = build(name), _tokens(shape, place)
    model.to(place, _TYPES[place])
    reference = _forward(copy.deepcopy(model).double(), None, tokens[:1])()[0]
    backends = {OURS: "cubelet", "eager": None, "Inductor": "inductor"}
    runs = {who: _forward(model, backends[who], tokens) for who in (OURS, *_TARGETS[place])}
    errors = {
        who: float((run()[0] - reference).square().mean().sqrt()) for who, run in runs.items()
    }
    if not errors[OURS] <= 3 * errors["eager"]:
        raise SystemExit(f"{OURS} is wrong: the root mean square errors are {errors}")
    held = sum(x.nbytes for x in model.parameters())
    ours, theirs = (held + scratch.peak(runs[who], place) for who in (OURS, "eager"))
    timings = measure.interleaved({who: measure.on_host(run) for who, run in runs.items()}, rounds)
    size = f"{shape[0]}×{shape[1]}, {source}"
    report.rows(name, size, timings, _TARGETS[place])
    report.memory(f"{name}, peak memory", size, "eager", ours, theirs, _MOST_MEMORY)


def _first(name: str, place: str, backend: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        names = "CUBELET_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
        command = [sys.executable, "-m", __name__, name, place, backend]
        return float(subprocess.check_output(command, env=os.environ | dict.fromkeys(names, cache)))


def _print_first(name: str, place: str, backend: str) -> None:
    """Both back ends are imported before the clock starts."""
    import torch._inductor.compile_fx  # noqa: F401

    import cubelet.torch._backend  # noqa: F401

    cb.device(place)
    run = _forward(
        build(name)[0].to(place, _TYPES[place]), backend, _tokens(_SHAPES[place][0], place)
    )
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)


def run(place: str, wanted: Collection[str], sizes: int | None, rounds: int) -> None:
    names = set(wanted or NAMES) & set(NAMES)
    if names:
        report.heading(place, "torch.compile", gpu.setting(cb.device(place)))
    for name in _MODELS:
        for shape in _SHAPES[place][:sizes] if "forward" in names else ():
            _steady(name, place, shape, rounds)
        if "first-forward" in names:
            backends = {OURS: "cubelet", "Inductor": "inductor"}
            samplers = {k: functools.partial(_first, name, place, v) for k, v in backends.items()}
            timings = measure.interleaved(samplers, 2)
            report.rows(f"{name}, first call", "32×128", timings, {"Inductor": 3.0})


if __name__ == "__main__":
    _print_first(*sys.argv[1:])
