"""Judges a compiled sample against eager.

Each sample is compiled as one graph. Its results must have eager's values, types and shapes, share
memory with the inputs as eager's do, and leave the inputs as eager does. Their strides must be
eager's, or else those that PyTorch traced. An operator is counted under its worst sample.

A float is right if it is within `torch.testing`'s default tolerance of eager's. If not, it must be
that close to the result in f64, give or take four times eager's own largest error.
"""

import enum

import torch

from tools.op_db.runs import as_traced, run, tensors

TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


class Verdict(enum.StrEnum):
    """From the least to the most telling."""

    UNTRACEABLE = "not traceable by PyTorch"
    PASS = "pass"
    RANDOM = "pass, with PyTorch's random numbers"
    FALLBACK = "fall back"
    FAILURE = "fail loudly"
    WRONG = "WRONG"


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


def is_uninitialised(op):
    """PyTorch 2.11 does not mark all of them."""
    return getattr(op, "has_nondeterministic_output", False) or "empty" in op.name.split("_")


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
        if is_result and is_uninitialised(op):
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
