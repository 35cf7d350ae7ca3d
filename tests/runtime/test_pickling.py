"""Kernels, launches, arrays and errors go to other processes, and to later releases."""

import base64
import copy
import functools
import pickle
import pickletools
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from dask.tokenize import tokenize

import cubelet as cb
from cubelet import UNIT_POS, exp
from cubelet.lang import dtypes

STORED = Path(__file__).parent / "stored"
OFFSET = 1
Wide = cb.f64


def again(value):
    return pickle.loads(pickle.dumps(value))


def result(kernel, *arguments, dtype="f4"):
    out = np.zeros(3, dtype)
    kernel.over(3)(out, *arguments)
    return out.tolist()


def scaling(factor):
    @cb.kernel
    def scale(out):
        out[cb.ABSOLUTE_POS] = factor * cb.ABSOLUTE_POS + OFFSET

    return scale


@cb.kernel
def importable(out):
    out[cb.ABSOLUTE_POS] = UNIT_POS


def test_a_kernel_that_cannot_be_imported_takes_a_snapshot(device, monkeypatch):
    kernel = scaling(2)
    pickled = pickle.dumps(kernel)
    monkeypatch.setitem(globals(), "OFFSET", 10)
    assert result(pickle.loads(pickled)) == [1, 3, 5]
    assert result(again(kernel)) == [10, 12, 14]


def test_copying_a_kernel_gives_the_kernel():
    kernel = scaling(2)
    assert copy.copy(kernel) is copy.deepcopy(kernel) is kernel


def test_a_kernel_that_arrives_many_times_compiles_once(specialisations):
    pickled = pickle.dumps(scaling(7))
    assert [result(pickle.loads(pickled)) for _ in range(3)] == [[1, 8, 15]] * 3
    assert len(specialisations) == 1


def test_helpers_of_every_shape_come_along():
    table, one = np.float32([5, 6, 7]), 1

    @cb.func
    def power(v, n=2, *, unit=one):
        return unit if n == 0 else v * power(v, n - 1)

    def shifted(v, by):
        return v + by

    # fmt: off
    steps = {"ü": lambda v: v + 1, "b": lambda v: (v
        * 2), "c": functools.partial(shifted, by=3)}
    # fmt: on

    @cb.kernel
    def kernel(out):
        v = power(table[cb.ABSOLUTE_POS])
        out[cb.ABSOLUTE_POS] = steps["c"](steps["b"](steps["ü"](v))) * exp(0.0)

    assert result(again(kernel)) == [55, 77, 103]


def test_annotations_and_options_are_kept():
    @cb.kernel(checked=False, fast_math=True)
    def kernel(out: cb.Tensor[cb.f32], n: cb.Comptime[int], k: cb.u8 = 2, *rest: cb.Comptime):
        total: Wide = 1
        out[n] = (total + 1e-12 - 1) * exp(out[k]) + len(rest)

    out = np.zeros(3, "f4")
    ours, theirs = (k.over(1).compile(out, 1).ir for k in (again(kernel), kernel))
    assert ours == theirs and "f64" in ours
    for arguments, message in [((out.astype("f8"), 1), "f32"), ((out, 1.5), "compile-time int")]:
        with pytest.raises(cb.LaunchError, match=message):
            again(kernel).over(1)(*arguments)


def test_text_given_to_from_source_pickles():
    text = """
        def twice(v): return 2 * v
        @cb.kernel
        def kernel(out): out[cb.ABSOLUTE_POS] = twice(cb.ABSOLUTE_POS) + OFFSET
    """
    assert result(again(cb.from_source(text))) == [1, 3, 5]


class Layer:
    def __init__(self, gain):
        self.gain = gain

        @cb.kernel
        def kernel(out):
            out[cb.ABSOLUTE_POS] = self.gain

        self.kernel = kernel


def test_a_kernel_that_leads_back_to_itself_pickles():
    assert result(again(Layer(4)).kernel) == [4, 4, 4]


def test_what_cannot_be_pickled_is_reported_by_the_sender():
    with pytest.raises(TypeError, match="lock"):
        pickle.dumps(scaling(threading.Lock()))
    scope = {}
    exec("def kernel(out): pass", scope)
    with pytest.raises(cb.CompileError, match="has not kept the source"):
        pickle.dumps(cb.kernel(scope["kernel"]))


def test_launches_keep_their_shape(device):
    out = np.full(2 * device.plane_dim, -1, "i4")
    again(importable[2, cb.planes(1)])(out)
    assert out.tolist() == 2 * list(range(device.plane_dim))
    again(importable[(1, 1), (2, 2)])(out := np.zeros(5, "i4"))
    assert out.tolist() == [0, 1, 2, 3, 0]
    again(scaling(2).over((2, 2)))(out)
    assert out.tolist() == [1, 3, 5, 7, 0]


def test_devices_dtypes_and_divisors(device):
    for value in (device, cb.device("check", plane_dim=4), UNIT_POS, *dtypes._BY_NAME.values()):
        assert again(value) is value
    assert again(cb.FastDivmod(7)) == cb.FastDivmod(7)


@pytest.mark.parametrize("dtype", [cb.tf32, cb.flex32, cb.e2m1x2, cb.bf16, cb.e2m1, cb.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_an_array_keeps_its_type_its_bits_and_its_device(device, dtype, shape):
    values = np.arange(np.prod(shape)).reshape(shape).astype("u1").T
    x = cb.asarray(values, dtype)
    other = again(x)
    assert (other.dtype, other.shape, other.device) == (dtype, x.shape, device)
    assert other.numpy().tobytes() == x.numpy().tobytes()


@pytest.mark.parametrize("received", [bytes, lambda data: memoryview(bytearray(1) + data)[1:]])
def test_an_array_from_a_read_only_or_unaligned_buffer_can_be_written(device, received):
    buffers = []
    pickled = pickle.dumps(cb.zeros(3), 5, buffer_callback=buffers.append)
    x = pickle.loads(pickled, buffers=[received(bytes(buffer)) for buffer in buffers])
    scaling(1).over(3)(x)
    assert len(buffers) == 1 and x.numpy().tolist() == [1, 2, 3]


def test_a_token_follows_what_the_kernel_says_and_reads():
    token = functools.partial(tokenize, ensure_deterministic=True)
    kernel = scaling(2)
    before = token(kernel)
    result(kernel)
    assert before == token(kernel) == token(scaling(2)) == token(again(kernel))
    others = scaling(3), scaling(2.0), importable, kernel.over(2), kernel.over(3)
    assert len({before, *map(token, others)}) == 6


def test_a_token_is_the_same_in_every_process(python):
    script = """
        from dask.tokenize import tokenize
        @cb.func
        def pick(v, mode="a"):
            return v if mode in {"a", "b", "c"} else -v
        @cb.kernel
        def kernel(out):
            out[0] = pick(1)
        print(tokenize(kernel, ensure_deterministic=True))
    """
    assert python(script, PYTHONHASHSEED=1) == python(script, PYTHONHASHSEED=2)


SENDER = """
    import cloudpickle, dataclasses, enum, typing, xml.sax.saxutils
    from cubelet import ABSOLUTE_POS
    Wide = cb.f64

    class Mode(enum.Enum):
        UP, DOWN = 1, 2

    class Pair(typing.NamedTuple):
        a: float
        b: float

    def halved(v):
        return v / 2

    @dataclasses.dataclass(frozen=True)
    class Line:
        slope: float
        mode: Mode

        @property
        def half(self):
            return halved(self.slope)

        def at(self, v):
            return self.half * v if self.mode is Mode.UP else -v

    @cb.func
    def tiny():
        total: Wide = 1
        return (total + 2.0**-40 - 1) * 2.0**40 + ABSOLUTE_POS

    @cb.kernel
    def kernel(out, line, f):
        assert isinstance(line, Line) and line == Line(line.slope, Mode.UP)
        pair = Pair(line.at(f()), len(xml.sax.saxutils.escape("<")))
        out[ABSOLUTE_POS] = pair.a + pair.b

    def task(n):
        out = np.zeros(3, "f4")
        kernel.over(n)(out, line, tiny)
        return out.tolist()

    line = Line(4.0, Mode.UP)
    # The class comes before the kernel, and then again without it.
    with open("sent", "wb") as file:
        cloudpickle.dump((line, task), file)
        cloudpickle.dump(line, file)
    print(task(3))
"""
RECEIVER = """
    import pickle
    with open("sent", "rb") as file:
        _, task = pickle.load(file)
        pickle.load(file)
    print(task(3))
    try:
        task(4)
    except cb.KernelFault as fault:
        with open("fault", "wb") as file:
            pickle.dump((fault, str(fault)), file)
"""


def test_a_script_sends_its_kernel_to_a_process_without_the_file(python):
    # The receiver overwrites the sender's file.
    assert python(SENDER) == python(RECEIVER) == "[6.0, 8.0, 10.0]"
    fault, text = pickle.loads((python.folder / "fault").read_bytes())
    assert type(fault) is cb.KernelFault and str(fault) == text
    assert "script.py:40, in kernel\n      out[ABSOLUTE_POS] = pair.a + pair.b\n      ^^^" in text


EDITED = """
    import cloudpickle, dataclasses, marshal, pickle, types

    class Naming(cloudpickle.Pickler):
        "Keeps the file's name in bytecode, as cloudpickle 3.1.1 does."
        def reducer_override(self, value):
            if isinstance(value, types.CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    @dataclasses.dataclass(frozen=True)
    class Line:
        slope: int

        def at(self, v):
            return self.slope * v + {0}

    @cb.func
    def shifted(v):
        return v + {0}0

    @cb.kernel
    def kernel(out, line, f):
        out[0] = f(line.at(out[0])) + Line(0).at(out[0]) + {0}00

    def task():
        kernel.over(1)(out := np.zeros(1, "i4"), Line(3), shifted)
        return out[0]

    if os.path.exists("sent"):
        with open("sent", "rb") as file:
            print(pickle.load(file)(), task())
    else:
        with open("sent", "wb") as file:
            Naming(file).dump(task)
"""


def test_the_receivers_own_edition_of_the_senders_file_is_not_taken_for_it(python):
    python(EDITED.format(1))
    assert python(EDITED.format(2)) == "112 224"


def test_a_module_registered_with_cloudpickle_goes_by_value():
    module = sys.modules[__name__]
    cloudpickle.register_pickle_by_value(module)
    try:
        assert again(importable) is not importable
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@pytest.mark.parametrize("kind", [cb.CompileError, cb.LaunchError, cb.DeviceError])
def test_errors_keep_their_parts(kind):
    error = again(kind("what", "how"))
    assert (type(error), error.message, error.hint) == (kind, "what", "how")


def sample():
    """What `stored/` holds, in each version of the format. Those files are never rewritten."""
    table, bias = (1, 2, 3), lambda v: v + OFFSET

    @cb.func
    def looked_up(i):
        return bias(table[i])

    @cb.kernel(fast_math=True)
    def kernel(out: cb.Tensor[cb.f32], gain: cb.Comptime[int] = 2, k: cb.u8 = 0):
        out[UNIT_POS] = gain * looked_up(UNIT_POS) * exp(0.0) + k

    with pytest.raises(cb.KernelFault) as caught:
        kernel[1, 3](np.zeros(2, "f4"))
    return {
        "kernel": kernel,
        "launch": kernel[1, 3],
        "array": cb.asarray([[1.0, 2.5]], cb.tf32, "cpu"),
        "values": (cb.e2m1x2, cb.device("check", plane_dim=4), cb.FastDivmod(7), cb.planes(2)),
        "fault": caught.value,
    }


@pytest.mark.parametrize("version", range(1, cb.pickles._VERSION + 1))
def test_stored_pickles_open(version):
    stored = pickle.loads(base64.b64decode((STORED / f"pickle-{version}.txt").read_text()))
    out = np.zeros(3, "f4")
    stored["launch"](out)
    assert out.tolist() == [4, 6, 8]
    stored["kernel"][1, 3](out, 1, 5)
    assert out.tolist() == [7, 8, 9]
    assert (stored["array"].dtype, stored["array"].numpy().tolist()) == (cb.tf32, [[1, 2.5]])
    assert stored["values"] == sample()["values"]
    assert "out[UNIT_POS] = gain" in str(stored["fault"])


def test_a_pickle_names_no_private_module():
    def strings(data):
        for _, argument, _ in pickletools.genops(data):
            if isinstance(argument, bytes) and argument.startswith(b"\x80\x05"):
                yield from strings(argument)
            elif isinstance(argument, str):
                yield argument

    found = set(strings(pickle.dumps(sample())))
    assert {"_unpickle", "exp"} <= found
    assert not [name for name in found if name.startswith("cubelet.")]


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(cb.Error, match="later release"):
        cb._unpickle(cb.pickles._VERSION + 1, "dtype", "f32")
