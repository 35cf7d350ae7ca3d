"""Runs PyTorch's own operator samples through `torch.compile(backend="cubelet")`, against eager.

Each sample is compiled as one graph. Its results must have eager's values, types and shapes, share
memory with the inputs as eager's do, and leave the inputs as eager does. Their strides must be
eager's, or else those that PyTorch traced. An operator is counted under its worst sample.

A float is right if it is within `torch.testing`'s default tolerance of eager's. If not, it must be
that close to the result in f64, give or take four times eager's own largest error.
"""

import argparse
import collections
import copy
import enum
import json
import logging
import multiprocessing
import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves, tree_map_only

from cubelet.torch._backend import _decompositions

TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
# These may give the position of any of several equal elements, so the element there is compared.
ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian")
FALLBACK = re.compile(r"cubelet falls back to PyTorch for (.*)")
SECONDS_AN_OPERATOR = 600


class Verdict(enum.StrEnum):
    """From the least to the most telling."""

    UNTRACEABLE = "not traceable by PyTorch"
    PASS = "pass"
    RANDOM = "pass, with PyTorch's random numbers"
    FALLBACK = "fall back"
    FAILURE = "fail loudly"
    WRONG = "WRONG"


@dataclass(frozen=True)
class Settings:
    dtype: str
    device: str
    inputs: str
    samples: int
    skip: int
    backward: bool
    dynamic: bool


class Run(NamedTuple):
    """`inputs` are as the call left them."""

    results: list
    inputs: list
    draws: bool
    fallbacks: list[str]


def operators():
    """Importing the samples changes PyTorch's global state, so only a worker does."""
    from torch.testing._internal import common_methods_invocations as samples

    # It seeds inside the call, which cannot be traced. `run` seeds outside.
    samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in samples.op_db}


def samples_of(op, settings):
    """At most so many, evenly spread over all that it has, with their positions."""
    dtype = getattr(torch, settings.dtype)
    torch.manual_seed(0)
    supported = op.supported_backward_dtypes if settings.backward else op.supported_dtypes
    make = op.reference_inputs if settings.inputs == "references" else op.sample_inputs
    if settings.inputs == "errors":
        found = [x.sample_input for x in op.error_inputs("cpu")] if op.error_inputs_func else []
    elif dtype in supported("cpu"):
        found = list(make("cpu", dtype, requires_grad=settings.backward))
    else:
        found = []
    count = min(len(found), settings.samples)
    for k in range(count):
        position = ((2 * k + 1) * len(found) // (2 * count) + settings.skip) % len(found)
        sample = found[position]
        yield position, sample.noncontiguous() if settings.inputs == "strided" else sample


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def copied(arguments, wide):
    """Whole storages are copied, which keeps strides, offsets and overlaps."""
    memo = {}

    def tensor(x):
        if id(x) not in memo:
            plain = x.detach()
            memo[id(plain), "kept"] = plain
            found = copy.deepcopy(plain, memo) if x.layout == torch.strided else plain.clone()
            found = found.double() if wide and x.is_floating_point() else found
            memo[id(x)] = found.requires_grad_(x.requires_grad)
        return memo[id(x)]

    return tree_map_only(torch.Tensor, tensor, arguments)


def gradients(results, inputs):
    results = [x for x in tensors(results) if x.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    if not (results and inputs):
        return []
    # In 16 bits, so that they are the same for the reference in f64.
    seeds = torch.Generator().manual_seed(1)
    pulls = [torch.randn(x.shape, generator=seeds).bfloat16().to(x.dtype) for x in results]
    return list(torch.autograd.grad(results, inputs, pulls, materialize_grads=True))


def run(op, sample, settings, backend=None, *, wide=False):
    given = copied((sample.input, sample.args, sample.kwargs), wide)

    def function(first, args, kwargs):
        return op.op(first, *args, **kwargs)

    if backend is not None:
        torch.compiler.reset()
        options = {"device": settings.device} if backend == "cubelet" else None
        function = torch.compile(
            function, backend=backend, options=options, fullgraph=True, dynamic=settings.dynamic
        )
    state = torch.manual_seed(0).get_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = function(*given)
        draws = not torch.equal(state, torch.get_rng_state())
        results = tree_leaves(tuple(found) if isinstance(found, tuple) else found)
        if op.name in ANY_OF_EQUALS and len(results) == 2:
            results[1] = elements_at(results[1], *given, op.name)
        if settings.backward:
            results += gradients(sample.output_process_fn_grad(found), tensors(given))
    fallbacks = (FALLBACK.match(str(each.message)) for each in caught)
    return Run(results, tensors(given), draws, [each[1] for each in fallbacks if each])


def elements_at(positions, x, args, kwargs, name):
    with_count = name in ("topk", "kthvalue")
    axis = args[with_count] if len(args) > with_count else kwargs.get("dim", -1)
    positions = positions if positions.ndim == x.ndim else positions.unsqueeze(axis)
    assert positions.dtype == torch.int64
    assert not x.ndim or positions.sort(axis).values.diff(dim=axis).all(), "a position repeats"
    return x.detach().gather(axis, positions).contiguous()


def as_traced(module, examples):
    """A back end that computes nothing. Its results have just the strides that PyTorch traced."""

    def compile_part(part, _):
        outputs = [node and node.meta["val"] for node in part.graph.output_node().args[0]]

        def blank(x):
            room = x.untyped_storage().nbytes() // x.element_size()
            place = [*map(int, x.shape)], [*map(int, x.stride())], int(x.storage_offset())
            return torch.zeros(int(room), dtype=x.dtype).as_strided(*place)

        return lambda *_: tree_map_only(torch.Tensor, blank, outputs)

    return aot_autograd(fw_compiler=compile_part, decompositions=_decompositions())(
        module, examples
    )


def numbers(x):
    x = torch.as_tensor(x).detach()
    x = x.to_dense().resolve_conj().resolve_neg()
    return torch.view_as_real(x) if x.is_complex() else x


def is_close(found, expected, dtype, slack=0.0):
    relative, absolute = TOLERANCES.get(dtype, (0, 0))
    return torch.isclose(found.double(), expected.double(), relative, absolute + slack, True)


def value_difference(found, expected, exact):
    """`exact()` is the same in f64."""
    found, expected = numbers(found), numbers(expected)
    dtype = found.dtype
    close = is_close(found, expected, dtype) if found.is_floating_point() else found == expected
    if not close.all() and found.is_floating_point() and (best := exact()) is not None:
        if (best := numbers(best)).shape == expected.shape:
            errors = (expected.double() - best).abs().nan_to_num(0, 0, 0)
            close |= is_close(found, best, dtype, 4 * errors.max().item())
    if close.all():
        return None
    first = tuple((~close).nonzero()[0].tolist())
    return (
        f"{int((~close).sum())} of {close.numel()} values differ, "
        f"such as {found[first].item()} for {expected[first].item()} at {first}"
    )


def shared(x, inputs):
    """Which inputs it has the memory of."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.numel():
        return []
    others = ((k, y) for k, y in enumerate(inputs) if y.layout == torch.strided)
    return [k for k, y in others if y.untyped_storage()._cdata == x.untyped_storage()._cdata]


def difference(op, found, expected, wide):
    """What is wrong with a run, strides aside. `wide()` is the run in f64, if there is one."""
    ours, theirs = found.results + found.inputs, expected.results + expected.inputs
    if len(ours) != len(theirs):
        return f"it has {len(found.results)} results for {len(expected.results)}"
    for k, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        is_result = k < len(found.results)
        name = f"result {k}" if is_result else f"input {k - len(found.results)}"
        if isinstance(a, torch.Tensor) != isinstance(b, torch.Tensor):
            return f"{name} is {type(a)} for {type(b)}"
        if not isinstance(b, torch.Tensor | float):
            if a != b:
                return f"{name} is {a!r} for {b!r}"
            continue
        if isinstance(b, torch.Tensor) and (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{name} is {a.dtype} {tuple(a.shape)} for {b.dtype} {tuple(b.shape)}"
        if is_result and op.has_nondeterministic_output:
            continue

        def exact(k=k):
            return (best := wide()) and (best.results + best.inputs)[k]

        if problem := value_difference(a, b, exact):
            return f"{name}: {problem}"
    return None


def sharing(done):
    return [shared(x, done.inputs) for x in done.results]


def strides(done):
    plain = (x for x in tensors(done.results) if x.layout == torch.strided and x.numel())
    return [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in plain]


def first_line(error):
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def judge(op, sample, settings):
    """A verdict and its reasons, or None for a sample that tests nothing."""

    def attempt(backend=None, **options):
        try:
            return run(op, sample, settings, backend, **options)
        except Exception:
            return None

    expected = attempt()
    if (expected is None) != (settings.inputs == "errors"):
        return None
    try:
        found = run(op, sample, settings, "cubelet")
    except Exception as error:
        if expected is None:
            return Verdict.PASS, []
        return Verdict.FAILURE if attempt("aot_eager") else Verdict.UNTRACEABLE, [first_line(error)]
    if expected is None:
        if attempt("aot_eager"):
            return Verdict.UNTRACEABLE, ["aot_eager raises no error either"]
        return Verdict.WRONG, ["it raises no error"]

    def wide():
        return None if expected.draws else attempt(wide=True)

    if problem := difference(op, found, expected, wide):
        plain = attempt("aot_eager")
        if plain and not difference(op, found, plain, lambda: None):
            return Verdict.UNTRACEABLE, [f"as with aot_eager, {problem}"]
        return Verdict.WRONG, [problem]
    if sharing(found) != sharing(expected):
        if not ((plain := attempt("aot_eager")) and sharing(found) == sharing(plain)):
            return Verdict.WRONG, [f"it shares inputs {sharing(found)} for {sharing(expected)}"]
    if found.fallbacks:
        return Verdict.FALLBACK, found.fallbacks
    if strides(found) != strides(expected):
        if not ((traced := attempt(as_traced)) and strides(found) == strides(traced)):
            return Verdict.WRONG, [f"its strides are {strides(found)} for {strides(expected)}"]
    return Verdict.RANDOM if expected.draws else Verdict.PASS, []


def record(name, verdicts):
    """`verdicts` has each sample's position, verdict and reasons."""
    worst = max((each[1] for each in verdicts), key=list(Verdict).index, default=None)
    reasons = {}
    for position, verdict, texts in verdicts:
        for text in texts if verdict is worst else ():
            reasons.setdefault(text, position)
    counts = collections.Counter(each[1] for each in verdicts)
    return {"name": name, "verdict": worst, "samples": counts, "reasons": reasons}


def work(connection, settings):
    """Sends every operator's name, and then a record for each name that it is sent."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    known = operators()
    connection.send(list(known))
    while (name := connection.recv()) is not None:
        op = known[name]
        verdicts = ((k, judge(op, sample, settings)) for k, sample in samples_of(op, settings))
        connection.send(record(name, [(k, *found) for k, found in verdicts if found]))


class Worker:
    """A process, so that the sweep outlives an operator that crashes or hangs."""

    def __init__(self, settings):
        context = multiprocessing.get_context("spawn")
        self.connection, far = context.Pipe()
        self.process = context.Process(target=work, args=(far, settings), daemon=True)
        self.process.start()
        far.close()
        self.names = self.connection.recv()

    def ask(self, name):
        """None if the process is lost."""
        self.connection.send(name)
        try:
            return self.connection.recv() if self.connection.poll(SECONDS_AN_OPERATOR) else None
        except EOFError:
            return None

    def stop(self):
        self.connection.send(None)
        self.process.join()


def sweep(settings, pattern, done):
    """A record for each operator whose whole name matches, and is not done."""
    worker = Worker(settings)
    for name in worker.names:
        if name not in done and re.fullmatch(pattern, name):
            if (found := worker.ask(name)) is None:
                worker.process.kill()
                found = record(name, [(0, Verdict.FAILURE, ["the process crashed or hung"])])
                worker = Worker(settings)
            yield found
    worker.stop()


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("names", nargs="*", help="regular expressions for whole names; by default, every operator")
    add("--dtype", default="float32", help="such as int64, bool or bfloat16")
    add("--device", default="cpu", help="Cubelet's device; the tensors are on the host")
    add("--samples", type=int, default=6, help="the most for one operator")
    add("--skip", type=int, default=0, help="take the samples this far after the usual ones")
    add("--backward", action="store_true", help="compare gradients too")
    add("--dynamic", action="store_true", help="trace with symbolic sizes")
    add(
        "--inputs",
        choices=("samples", "strided", "references", "errors"),
        default="samples",
        help="or the same with gaps, PyTorch's harder ones, or those that must raise an error",
    )
    add("--output", type=Path, help="a line of JSON for each operator; those in it are not rerun")
    add("--retry", action="store_true", help="rerun those in it that did not pass")
    return parser.parse_args(arguments)


def main(arguments=None):
    given = parse(arguments)
    settings = Settings(**{name: getattr(given, name) for name in Settings.__annotations__})
    lines = given.output.read_text().splitlines() if given.output and given.output.exists() else []
    records = {each["name"]: each for each in map(json.loads, lines)}
    if any(each["settings"] != vars(settings) for each in records.values()):
        sys.exit(f"{given.output} was written with other options")
    retried = (Verdict.FALLBACK, Verdict.FAILURE, Verdict.WRONG) if given.retry else ()
    done = {name for name, each in records.items() if each["verdict"] not in retried}
    for found in sweep(settings, "|".join(given.names) or ".*", done):
        records[found["name"]] = found
        if given.output:
            with given.output.open("a") as file:
                print(json.dumps(found | {"settings": vars(settings)}), file=file)
        if found["reasons"]:
            reasons = (f"[{k}] {text}" for text, k in found["reasons"].items())
            print(f"{found['verdict']}: {found['name']}", *reasons, sep="\n    ", flush=True)
    verdicts = collections.Counter(each["verdict"] for each in records.values() if each["verdict"])
    samples = sum(
        (collections.Counter(x["samples"]) for x in records.values()), collections.Counter()
    )
    print(f"{'':36}{'operators':>10}{'samples':>10}")
    for verdict in Verdict:
        print(f"{verdict:36}{verdicts[verdict]:10}{samples[verdict]:10}")
    print(f"{'all':36}{verdicts.total():10}{samples.total():10}")
    return bool(verdicts[Verdict.WRONG] or verdicts[Verdict.FAILURE] or not verdicts)


if __name__ == "__main__":
    sys.exit(main())
