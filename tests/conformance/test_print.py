import collections
import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytest

import cubelet as cb
from conformance.oracles import assert_as_python


class Point(NamedTuple):
    x: float
    y: int


def test_print_shows_what_python_would(device, capsys):
    @cb.func
    def report(i, v):
        print("unit", i, v > 0, None, (i, [v]), Point(v, i), {"v": v})
        print(f"{i:>3}|{v:8.3f}|{i:#x}|{v!r}|{v=}", "%d %.1f" % (i, v), "{}-{k}".format(i, k=v))  # noqa: UP031, UP032
        print(i, "a" + str(i) + "b", ", ".join(str(i + k) for k in (1, 2)), sep="\t", end="!\n")

    @cb.kernel
    def show(x):
        report(cb.ABSOLUTE_POS, x[cb.ABSOLUTE_POS])

    values = [0.5, -2.25, float("inf")] * 7
    for i, v in enumerate(values):
        report(i, v)
    expected = capsys.readouterr().out
    show.over(len(values))(np.array(values, "f4"))
    assert capsys.readouterr().out == expected


def test_print_shows_a_mutable_value_as_it_was(device, capsys):
    @cb.func
    def report(v):
        items, seen, table, counts = [0, 0], {1}, np.zeros(2), collections.Counter("aa")
        named = {"v": v, "items": items}
        for j in cb.unroll(range(2)):
            print((j, items), Point(items, j), seen, [seen], table, (table,), counts)
            text = f"{v} {items} " + "{[1]} {}".format(items, v)  # noqa: UP032
            print(named.values(), named.items(), named.keys())
            items[j], table[j], counts["b"] = v + j, 3, j
            seen.add(j + 2)
            print(text)

    @cb.kernel
    def show(x):
        report(x[0])

    report(5)
    expected = capsys.readouterr().out
    show.over(1)(np.int32([5]))
    assert capsys.readouterr().out == expected


def test_a_format_that_fails_on_the_host_hides_nothing(device, capsys):
    @cb.kernel
    def show(x, n):
        print("a", "%d" % x[0], f"{n:c}", n)  # noqa: UP031
        print(f"{n + 0xD801:c}")
        assert x[0] > 0, "x is %d" % x[0]  # noqa: UP031

    with pytest.raises(cb.KernelFault, match="assertion failed: <ValueError: cannot convert"):
        show.over(1)(np.float32([np.nan]), -1)
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("a <ValueError: ") and "> <OverflowError: " in first
    assert first.endswith("> -1") and second == "\\ud800"


def test_run_time_values_have_the_classes_that_they_would_in_python():
    def classes(n):
        text, span, function = f"{n}", range(n), lambda: n
        match text:
            case str():
                matched = True
            case _:
                matched = False
        kinds = isinstance(text, Sequence), isinstance(span, range), hasattr(text, "upper")
        return matched, *kinds, isinstance(text, int), function == function

    assert_as_python(classes)


def matches_text(x):
    match str(x[0]):
        case "1.0":
            x[0] = 2


def test_each_type_prints_its_own_value(device, capsys):
    @cb.kernel
    def show(numbers, v):
        print(
            *[x[0] for x in numbers],
            f"{numbers[3][0]:.10f}",
            f"{v.vectors(2)[0]:.1f}",
            v.vectors(2)[0],
        )

    numbers = [np.array([n], t) for n, t in ((-5, "i1"), (2**64 - 1, "u8"), (-(2**40), "i8"))]
    numbers += [np.array([0.1], t) for t in ("f4", "f8", "f2", cb.e4m3)]
    show.over(1)(numbers, np.array([1, 2.5], "f4"))
    assert capsys.readouterr().out.split() == [
        "-5", str(2**64 - 1), str(-(2**40)), "0.1", "0.1", "0.1", "0.1015625",
        "0.1000000015", "[1.0,", "2.5]", "[1.0,", "2.5]",
    ]  # fmt: skip


def test_print_acts_at_run_time_on_every_launch_in_order_within_a_cube(device, capsys):
    @cb.kernel
    def phases():
        if cb.UNIT_POS == 39:
            print("before", cb.CUBE_POS)
        cb.sync_cube()
        if cb.UNIT_POS == 0:
            for _ in range(2):
                print("after")

    for _ in range(2):
        phases[3, 40]()
        assert capsys.readouterr().out == "".join(f"before {k}\nafter\nafter\n" for k in range(3))


def test_what_was_printed_before_a_fault_is_shown(device, capsys):
    @cb.kernel
    def late(x):
        print("reached", file=sys.stderr)
        assert x[0] < 1, f"x is {x[0]:.2f}"

    with pytest.raises(cb.KernelFault, match=r"assertion failed: x is 2\.50"):
        late.over(1)(cb.asarray(np.array([2.5], "f4")))
    assert capsys.readouterr().err == "reached\n"


@pytest.mark.sampled
def test_lines_that_do_not_fit_the_log_are_counted(device, capsys):
    @cb.kernel
    def flood():
        print(*[cb.ABSOLUTE_POS] * 61)

    flood.over(17_000)()
    out, err = capsys.readouterr()
    shown = len(out.splitlines())
    assert shown > 16_000 and f"{17_000 - shown} more lines" in err


@pytest.mark.parametrize(
    ("show", "message"),
    [
        (lambda x: print(x), "a tensor cannot be shown as text"),
        (lambda x: print(f"{x[0]:d}"), "Unknown format code 'd'"),
        (lambda x: print(1, sep=x[0]), "sep and end must be strings"),
        (lambda x: str(x[0]) == "1", "text with run-time values in it cannot be compared"),
        (lambda x: f"{x[0]}" != f"{x[0]}", "cannot be compared"),
        (lambda x: f"{x[0]}" in ("1", "2"), "cannot be compared"),
        (lambda x: (f"{x[0]}",) == ("1",), "cannot be compared"),
        (lambda x: x[0] in "123", "'in' cannot look for a run-time f32"),
        (matches_text, "cannot be compared"),
        (lambda x: x.flat == 1, "a flat view cannot be compared"),
        (lambda x: range(len(x)) == range(1), "cannot be compared"),
        (lambda x: str({"a": x[0]}.values()), "f32 cannot be shown from inside"),
        (lambda x: print(functools.partial(max, x[0])), "f32 cannot be shown from inside"),
    ],
)
def test_what_cannot_be_printed_or_compared_is_a_compile_error(show, message):
    @cb.kernel
    def run(x, show):
        show(x)

    with pytest.raises(cb.CompileError, match=message):
        run.over(1)(np.zeros(1, "f4"), show)


def test_a_users_text_is_never_code_or_a_format(device, capsys):
    text = '*/ "); } // %s %n {0} {} \\\n#error ??/ \0 é漢'

    @cb.kernel
    def speak(x):
        print(text, x[0])
        assert x[0] == 0, text
        x[1] = 1

    with pytest.raises(cb.KernelFault) as caught:
        speak.over(1)(np.array([7, 0], "i4"))
    assert text in caught.value.message
    assert capsys.readouterr().out == f"{text} 7\n"
