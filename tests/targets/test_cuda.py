"""The C++ that kernels become, and what NVRTC makes of it. No card is needed."""

import re

import numpy as np
import pytest

import cubelet as cb
from cubelet.targets.cuda import nvrtc
from cubelet.targets.cuda.profile import STORED

X = cb.zeros(1 << 12, cb.f32, "cpu")


def source(launch, *arguments):
    return launch.compile(*arguments, target="cuda-sm90").code


def ptx(text):
    api = nvrtc.bindings("nvrtc")
    _, program = api.nvrtcCreateProgram(nvrtc._pin_lines(text).encode(), b"k.cu", 0, [], [])
    names = *nvrtc.options("compute_90", fast_math=False), *nvrtc._OPTIONS
    options = [name.encode() for name in names]
    assert not api.nvrtcCompileProgram(program, len(options), options)[0]
    found = bytearray(api.nvrtcGetPTXSize(program)[1])
    api.nvrtcGetPTX(program, found)
    return found.decode()


@cb.kernel
def double(x, out):
    out[cb.ABSOLUTE_POS] = 2 * x[cb.ABSOLUTE_POS]


def test_the_profiles_give_the_same_source_with_no_header():
    (text,) = {double.over(len(X)).compile(X, X, target=name).code for name in STORED}
    assert "#include" not in text and "double_0(const Arguments in)" in text
    with pytest.raises(cb.DeviceError, match="cuda-sm80, cuda-sm90"):
        double.over(1).compile(X, X, target="cuda-sm12")


@pytest.mark.parametrize("dtype", [cb.f32, cb.bf16, cb.u8])
def test_an_over_launch_moves_sixteen_bytes_at_a_time(dtype):
    x = cb.zeros(1 << 12, dtype, "cpu")
    code = ptx(source(double.over(len(x)), x, x))
    assert re.search(r"ld\.global\.v4\.[a-z]32", code)
    assert re.search(r"st\.global\.v4\.[a-z]32", code)


def test_a_store_of_one_type_is_seen_by_a_load_of_another():
    @cb.kernel
    def mix(floats, words):
        floats[0] = 1.0
        words[0] = 7
        floats[1] = floats[0]

    assert "ld.global" in ptx(source(mix[1, 1], X, np.zeros(1, "i8")))


def test_only_what_the_language_fuses_is_fused():
    @cb.kernel
    def residual(x):
        product = x[0] * x[1]
        x[2], x[3] = product, product + x[4]

    code = ptx(source(residual[1, 1], X))
    assert "mul.rn.f32" in code and "fma" not in code


@pytest.mark.parametrize(("fast_math", "most_products"), [(False, 5), (True, 1)])
def test_an_exponential_is_the_hardware_s(fast_math, most_products):
    @cb.kernel(fast_math=fast_math)
    def power(x):
        x[0] = cb.exp(x[0])

    code = ptx(source(power[1, 1], X))
    assert code.count("ex2.approx") == 1
    assert len(re.findall(r"\b(?:fma|mul)\.\S*f32", code)) <= most_products


def test_each_bf16_of_a_word_is_extended_by_one_instruction():
    x = cb.zeros(1 << 12, cb.bf16, "cpu")
    assert "shr.u32" not in ptx(source(double.over(len(x)), x, X))


def test_lanes_are_counted_only_where_they_can_part():
    @cb.kernel
    def total(x, limit, varying: cb.Comptime):
        if (cb.UNIT_POS if varying else cb.CUBE_POS) < limit:
            x[cb.UNIT_POS] = cb.plane_sum(x[cb.UNIT_POS])

    uniform, divergent = (source(total[1, 64], X, 3, varying) for varying in (False, True))
    assert "__ballot_sync" not in uniform and "plane_reduce(0xffffffffu," in uniform
    assert "plane_reduce(active_0," in divergent and "activemask" not in divergent


def test_instructions_carry_their_lines_of_python():
    @cb.kernel
    def two_lines(x):
        v = cb.sqrt(x[cb.UNIT_POS])
        x[cb.UNIT_POS] = cb.floor(v)

    first = two_lines.__wrapped__.__code__.co_firstlineno + 2
    code = ptx(source(two_lines[1, 32], X))
    file = re.search(r'\.file\s+(\d+) "[^"]*test_cuda\.py"', code)[1]
    for instruction, line in (("sqrt.rn.f32", first), ("st.global", first + 1)):
        places = re.findall(r"\.loc\s+(\d+) (\d+)", code[: code.index(instruction)])
        assert places[-1] == (file, str(line))


@pytest.mark.parametrize("name", ['a"; int x = ', "back\\slash??=", "ñ 漢\n#error"])
def test_a_users_names_and_paths_stay_text(tmp_path, name):
    path, scope = tmp_path / f"{name}.py", {}
    path.write_text(
        "def main(half, template, α):\n"
        "    assert half[0] < α, '*/ \" secret'\n"
        "    print('secret', α)\n"
        "    template[0] = half[1]\n",
        encoding="utf-8",
    )
    exec(compile(path.read_bytes(), str(path), "exec"), scope)
    text = source(cb.kernel(scope["main"])[1, 1], X, X, 1.0)
    assert text.isascii() and "secret" not in text
    assert nvrtc.to_cubin(text, "sm_90a", fast_math=False).startswith(b"\x7fELF")


def test_shared_memory_goes_up_to_each_profiles_limit():
    @cb.kernel
    def large(x):
        tile = cb.shared(200 << 8, cb.f32)
        tile[0] = x[0]
        x[1] = tile[0]

    assert "extern __shared__" in source(large[1, 1], X)
    with pytest.raises(cb.LaunchError, match=f"this device has {163 << 10}"):
        large[1, 1].compile(X, target="cuda-sm80")
