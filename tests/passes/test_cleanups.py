import numpy as np
import pytest

import cubelet as cb

X = np.zeros(8, "f4")


def ir(kernel, *arguments):
    return kernel.over(8).compile(*arguments, target="vulkan-nvidia").ir


def test_unused_work_and_unused_loop_variables_go():
    @cb.kernel
    def wasteful(x, n):
        used = unused = 0.0
        for _ in range(n):
            used += x[0]
            unused = cb.sqrt(unused + used)
        x[cb.ABSOLUTE_POS] = used

    text = ir(wasteful, X, 3)
    assert "sqrt" not in text and "unused" not in text and "%used" in text


def test_a_load_is_repeated_only_after_a_store():
    @cb.kernel
    def rereading(x, y):
        i = cb.ABSOLUTE_POS
        y[i] = x[i] * x[i]
        y[i] = x[i] + 1

    assert ir(rereading, X, X).count("load %x") == 2


def test_division_of_what_cannot_be_negative_needs_no_flooring():
    @cb.kernel
    def dividing(x, n):
        x[cb.ABSOLUTE_POS] = cb.ABSOLUTE_POS // 3 + n // 3

    text = ir(dividing, X, 3)
    assert (text.count("quotient"), text.count("floor_div")) == (1, 1)


def test_a_product_that_is_used_twice_is_not_fused():
    @cb.kernel
    def products(x, y):
        i = cb.ABSOLUTE_POS
        p = x[i] * y[i]
        x[i], y[i] = p + 1, p - x[i] * 3

    assert ir(products, X, X).count("fma") == 1


@cb.kernel
def divide_rows(x, divisors, shared: cb.Comptime):
    first = divisors[0]
    for j in range(cb.UNIT_POS, len(x), cb.CUBE_DIM):
        x[j] /= first if shared else divisors[j]


@pytest.mark.parametrize("dtype", [cb.bf16, cb.f16, cb.f32])
@pytest.mark.parametrize("shared", [True, False])
def test_only_a_shared_divisor_of_halves_becomes_a_reciprocal(dtype, shared):
    x = X.astype(dtype.dtype)
    code = divide_rows[1, 32].compile(x, x.copy(), shared, target="cuda-sm90").code
    assert ("1.0f / " in code) == (shared and dtype is not cb.f32)


@pytest.mark.parametrize("apart", [True, False])
def test_quotients_outside_loops_share_a_reciprocal_only_on_one_path(apart):
    @cb.kernel
    def divide(x, divisors):
        divisor = divisors[0]
        for k in cb.unroll(range(4)):
            if not apart or x[k] > 0:
                x[k] /= divisor

    x, divisors = np.float16([3, 6, 1, 12]), np.float16([3])
    assert ("1.0f / " in divide[1, 1].compile(x, divisors, target="cuda-sm90").code) != apart
    divide[1, 1](x, divisors)
    np.testing.assert_array_equal(x, np.float16([1, 2, 1 / 3, 4]))


@pytest.mark.parametrize(("other", "tests"), [(cb.bf16, False), (cb.f32, True)])
def test_the_cpu_rounds_arithmetic_on_bf16_with_no_test_for_nan(other, tests):
    @cb.kernel
    def scale(x, y):
        x[cb.ABSOLUTE_POS] *= y[cb.ABSOLUTE_POS] + 1

    code = scale.over(8).compile(X.astype(cb.bf16.dtype), X.astype(other.dtype), target="cpu").code
    assert ("fcmp uno" in code) == tests
