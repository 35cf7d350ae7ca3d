"""`cubelet compile` writes all that another program needs to launch a kernel."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import exported
import spirv_tools
import vulkan_setup
from arrays import aligned
from cubelet.cli.command import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "export"
SAXPY = f"{EXAMPLE / 'kernels.py'}:saxpy", "a=f32"
STORED = Path(__file__).parent / "stored"
KERNELS = """
from typing import NamedTuple

import numpy as np

import cubelet as cb

SQUARES = np.arange(8, dtype="f4") ** 2


class Line(NamedTuple):
    slope: float
    start: int


@cb.func
def halve(v):
    return v / 2


@cb.kernel
def grid(x, out, line, f, power: cb.Comptime = 2):
    i, j = cb.coords()
    out[i, j] = f(x[i, j]) ** power * line.slope + SQUARES[j % 8] + line.start


@cb.kernel
def sums(x, out):
    total = 0
    for j in range(cb.UNIT_POS, x.shape[2], cb.CUBE_DIM):
        total += x[cb.CUBE_POS_Y, cb.CUBE_POS_X, j]
    total = cb.cube_sum(total)
    assert total != 7, f"a {{sum}} of {total}"
    if cb.UNIT_POS == 0:
        out[cb.CUBE_POS] = total


@cb.kernel
def product(a, b, out):
    pipe = cb.pipeline(1, (a, a.layout().slice((0, 0), (64, 64))))
    pipe.fill(0, (0, 0))
    left = cb.Matrix.load(pipe.wait(0)[0], role="a", scope="cube")
    right = cb.Matrix.load(b, shape=(64, 64), role="b", scope="cube")
    cb.mma(left, right, cb.Matrix.full((64, 64), 0, cb.f32, scope="cube")).store_async(out)


@cb.kernel
def divide(out, /, by, *numbers, start=5, shift: cb.Comptime = 0):
    out[cb.ABSOLUTE_POS] = divmod(cb.ABSOLUTE_POS + start, by)[0] + shift
    assert numbers[0] > 0, f"{numbers[0]:#x} {numbers[1]:.2f} {numbers[2:]}"


@cb.kernel
def old_style(n):
    assert n, "%d" % n


@cb.kernel
def talk(x):
    print(x[0])


if __name__ == "__main__":
    raise SystemExit("it was run as a script")
"""


@pytest.fixture
def export(tmp_path):
    """Gives the path of the description."""
    (tmp_path / "kernels.py").write_text(KERNELS)

    def export(kernel, *arguments):
        given = kernel if ":" in kernel else f"{tmp_path / 'kernels.py'}:{kernel}"
        assert main(["compile", given, *arguments, "-o", str(tmp_path / "out")]) == 0
        return tmp_path / "out" / f"{kernel.rpartition(':')[2]}.json"

    return export


@pytest.fixture(scope="module")
def run_saxpy(tmp_path_factory):
    prefix, program = vulkan_setup.PREFIX, tmp_path_factory.mktemp("c") / "run_saxpy"
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    if not (prefix / "include/jansson.h").exists():
        vulkan_setup.missing("the example in C needs what `make vulkan` installs")
    places = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    options = ["-std=c11", "-Wall", "-Werror", "-o", program, *places, "-lvulkan", "-ljansson"]
    subprocess.run(["cc", EXAMPLE / "run_saxpy.c", *options], check=True)

    def run(folder, *numbers):
        layers = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
        environment = os.environ | (layers if "VK_LAYER_PATH" in os.environ else {})
        command = [program, folder, *map(str, numbers)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    "tensor", [["x=f32[:]", "y=f32[:]"], ["x=f32[::1]", "y=f32[::1]", "--aligned"]]
)
def test_a_program_in_c_runs_the_spirv(vulkan, export, run_saxpy, tensor):
    folder = export(*SAXPY, "--target", "vulkan-minimal", *tensor).parent
    spirv_tools.validate((folder / "saxpy.spv").read_bytes())
    for n in 1, 5003:
        assert run_saxpy(folder, n) == (0, f"{n * n}\n")
    fault = "index {0} is out of bounds for 'x' of shape ({1},), with 5002 5002"
    assert run_saxpy(folder, 5003, 1) == (1, f"kernels.py:9: {fault}\n")


def test_what_was_exported_in_version_1_still_runs(vulkan, run_saxpy):
    assert run_saxpy(STORED / "export-1", 300) == (0, "90000\n")


def test_a_description_keeps_all_that_version_1_has(export):
    def keys(value):
        if isinstance(value, dict):
            return {(key, *rest) for key, inner in value.items() for rest in {(), *keys(inner)}}
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    path = export(*SAXPY, "x=f32[:]", "y=f32[:]", "--target", "vulkan-minimal")
    old, new = (json.loads(each.read_text()) for each in (STORED / "export-1/saxpy.json", path))
    assert new["version"] == 1 and keys(old) <= keys(new)
    assert {each["role"] for each in old["fields"]} == {each["role"] for each in new["fields"]}


@pytest.fixture(params=["webgpu", "cuda"])
def api(request):
    """The target, and what runs a launch for it."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda").name, exported.Launch.on_cuda
    return "webgpu-minimal", exported.Launch.on_webgpu


@pytest.mark.parametrize(
    ("axes", "view", "flags"),
    [
        (":, :", np.s_[::-2, 1::2], []),
        (":, :", np.s_[:4, :32], []),
        (":, ::1", np.s_[1:, 3:], []),
        (":, ::1", np.s_[::-1, 4:35], ["--aligned"]),
    ],
)
def test_any_layout_that_was_allowed_can_be_launched(export, api, axes, view, flags):
    tensors = f"x=f32[{axes}]", f"out=f32[{axes}]", "line=Line(f32, i32)", "f=halve"
    path = export("grid", *tensors, "--over", "2", "--target", api[0], *flags)
    x, whole = (
        aligned(np.arange(360, dtype="f4").reshape(9, 40))[view],
        aligned(np.zeros((9, 40), "f4")),
    )
    values = {"x": x, "out": whole[view], "line.slope": 4.0, "line.start": -3}
    api[1](exported.Launch(path, x.shape, **values))
    wanted = np.zeros((9, 40))
    wanted[view] = x**2 + (np.arange(x.shape[1]) % 8) ** 2 - 3
    np.testing.assert_array_equal(whole, wanted)


def test_cubes_can_be_launched_and_their_faults_read(export, api):
    path = export("sums", "x=i32[:, :, ::1]", "out=i32[:]", "--cube-dim", "64", "--target", api[0])
    x, out = np.arange(600, dtype="i4").reshape(2, 3, 100), np.zeros(6, "i4")
    api[1](exported.Launch(path, (3, 2, 1), x=x, out=out))
    np.testing.assert_array_equal(out, x.sum(-1).ravel())
    with pytest.raises(exported.Fault, match=r"a \{sum\} of 7"):
        api[1](exported.Launch(path, (1, 1, 1), x=np.ones((1, 1, 7), "i4"), out=out))


def test_known_numbers_are_described_and_messages_keep_their_types(export, api):
    given = "out=i32[:]", "by=cb.FastDivmod(7)", "numbers=i32, f32, f16, u8, i8, bool"
    path, out = export("divide", *given, "--target", api[0]), np.zeros(40, "i4")
    fields = json.loads(path.read_text())["fields"]
    names = [f"numbers[{k}]" for k in range(6)]
    assert [f["argument"] for f in fields if f.get("value", 0) is None] == names
    numbers = dict(zip(names, [1, 1.5, 0.25, 200, -3, 1], strict=True))
    api[1](exported.Launch(path, (40,), out=out, **numbers))
    np.testing.assert_array_equal(out, np.arange(5, 45) // 7)
    with pytest.raises(exported.Fault) as caught:
        api[1](exported.Launch(path, (40,), out=out, **numbers | {"numbers[0]": -17}))
    assert str(caught.value) == "assertion failed: -0x11 1.50 (0.25, 200, -3, True)"


def test_a_message_with_no_template_lists_its_words(export):
    (fault,) = json.loads(export("old_style", "n=i64", "--target=cuda-sm80").read_text())["faults"]
    assert fault["message"] == "a check failed, with {0}, {1}"
    assert [each["words"] for each in fault["values"]] == [[2], [4]]


def test_64_bit_indices_and_tensor_cores_on_cuda(export, cuda):
    tensors = "a=f16[:, ::1]", "b=f16[:, ::1]", "out=f32[:, ::1]"
    path = export("product", *tensors, "--cube-dim=128", "--target=cuda", "--aligned", "--wide")
    a, b = (aligned(np.random.default_rng(k).integers(0, 9, (64, 64)).astype("f2")) for k in (0, 1))
    out = aligned(np.zeros((64, 64), "f4"))
    exported.Launch(path, (1, 1, 1), a=a, b=b, out=out).on_cuda()
    np.testing.assert_array_equal(out, a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize("target", ["cuda-sm90", "vulkan-nvidia"])
def test_the_description_says_what_a_kernel_needs(export, target):
    tensors = "a=f16[:, ::1]", "b=f16[:, :]", "out=f32[::1, :]"
    path = export("product", *tensors, "--cube-dim=128", "--target", target, "--aligned", "--wide")
    kernel = json.loads(path.read_text())
    needs = [(t["unit_axis"], t["alignment"], t["written"]) for t in kernel["tensors"]]
    assert needs == [(1, 16, False), (None, 2, False), (0, 16, True)]
    assert {f["type"] for f in kernel["fields"] if f["role"] in ("shape", "stride")} == {"i64"}
    if target == "cuda-sm90":
        assert kernel["cuda"]["shared_bytes"] >= 8192 and kernel["cuda"]["block_size"] == 128
        assert "-arch=sm_90a" in kernel["cuda"]["options"]
    else:
        assert "CooperativeMatrixKHR" in kernel["vulkan"]["capabilities"]
        assert "SPV_KHR_cooperative_matrix" in kernel["vulkan"]["extensions"]
        assert kernel["vulkan"]["subgroup_size"] == 32


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("kernels.py x=f32[:]", "does not name a kernel"),
        ("absent.py:talk", "there is no Python file absent.py"),
        ("kernels.py:halve", "'halve' is not a kernel in kernels.py\n\nhint: its kernels are grid"),
        ("leaves.py:talk", "leaves.py could not be imported"),
        ("kernels.py:divide out=i32[:] by=1 shift=index", "'shift' is a compile-time argument"),
        ("kernels.py:divide out=i32[:] by=1 shift=(1,f32)", "'shift' is a compile-time argument"),
        ("kernels.py:talk x=SQUARES", "'x' is an array"),
        ("kernels.py:divide out=i32[:] by=2**30", "add --wide"),
        ("kernels.py:talk x=f32[:] --wide", "leave out --wide"),
        ("kernels.py:talk x=f32[:] --target metal", "cuda-sm80"),
        ("kernels.py:talk", "missing 1 required positional argument: 'x'"),
        ("kernels.py:talk y=f32", "unexpected keyword argument 'y'"),
        ("kernels.py:talk f32[:]", "must be NAME=VALUE"),
        ("kernels.py:talk x=f33[:]", "'x=f33[:]' cannot be evaluated: NameError"),
        ("kernels.py:talk x=f32[3]", "each axis of a tensor is ':'"),
        ("kernels.py:talk x=f32[:]", "a kernel that prints cannot be exported"),
        ("kernels.py:talk x=f32[:] --over 0", "a rank of at least 1"),
        ("kernels.py:talk x=f32[:] --target cpu", "runs only inside Cubelet"),
        ("kernels.py:talk x=f32[:] --target webgpu-best", "there is no profile named"),
        ("kernels.py:sums x=i32[:,:,:] out=i32[:]", "see --over and --cube-dim"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys, command, message):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "leaves.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    assert main(["compile", "--target", "vulkan-minimal", "-o", "out", *command.split()]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
