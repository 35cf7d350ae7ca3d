"""Kernels whose text is not in a file, or is in an unusual form."""

import pickle
import runpy
import textwrap

import numpy as np
import pytest

import cubelet as cb

OFFSET = 1
PROGRAM = """\
import numpy as np, cubelet as cb
double = lambda v: 2 * v
@cb.kernel
def fill(x):
    x[cb.ABSOLUTE_POS] = double(cb.ABSOLUTE_POS)
x = np.zeros(3, "i4")
fill.over({units})(x)
print(x)
"""


@pytest.mark.parametrize(
    "command",
    [
        lambda text: ["-c", text],
        lambda text: ["-c", text, "-c", "extra"],
        lambda text: ["-uc", text],
        lambda text: ["-X", "utf8", f"-c{text}"],
        lambda text: [f"-uc{text}"],
        lambda text: ["-c", f"import sys; sys.argv.pop()\n{text}", "taken"],
    ],
    ids=["plain", "arguments", "flags", "joined", "flags joined", "argv changed"],
)
def test_a_kernel_can_be_given_on_the_command_line(python, command):
    assert python.output(python.start(*command(PROGRAM.format(units=3)))) == "[0 2 4]"


def test_a_fault_quotes_the_command_line(python):
    done = python.finish(python.start("-c", PROGRAM.format(units=4)))
    assert "<string>:5, in fill\n      x[cb.ABSOLUTE_POS] = " in done.stderr


def test_a_kernel_made_by_exec_points_to_from_source():
    scope = {"cb": cb}
    exec("@cb.kernel\ndef fill(x):\n    x[0] = 1", scope)
    with pytest.raises(cb.CompileError, match=r"cb\.from_source"):
        scope["fill"].over(1)(np.zeros(1))


def test_from_source_gives_the_last_function_and_sees_the_callers_globals(device, monkeypatch):
    fill = cb.from_source(
        """
        def shifted(v):
            return v + OFFSET

        @cb.kernel
        def fill(x: cb.Tensor[cb.i32]):
            x[0], x[1] = shifted(x[0]), shifted(0)
        """
    )
    x = np.array([10, 0], "i4")
    fill.over(1)(x)
    assert x.tolist() == [11, 1]
    monkeypatch.setitem(globals(), "OFFSET", 5)
    fill.over(1)(x)
    assert x.tolist() == [16, 5]
    assert "shifted" not in globals()


def test_from_source_takes_a_namespace_and_quotes_its_text():
    text = textwrap.dedent(
        """\
        @cb.kernel
        def poke(x):
            x[WHERE] = 1
        """
    )
    x = np.zeros(2, "i4")
    cb.from_source(text, {"WHERE": 1}).over(1)(x)
    assert x.tolist() == [0, 1]
    with pytest.raises(cb.KernelFault, match=r":3, in poke\n +x\[WHERE\] = 1"):
        cb.from_source(text, {"WHERE": 2}).over(1)(x)


@pytest.mark.parametrize(("text", "message"), [("def (", "not Python"), ("1", "no function")])
def test_from_source_refuses_text_without_a_function(text, message):
    with pytest.raises(cb.CompileError, match=message):
        cb.from_source(text)


FOREIGN = """\
import cubelet as cb
@cb.func
def größe(v):
    return v + len('''a
b''')
@cb.kernel
def ядро(données, 索引):
    値 = größe(2);\tdonnées[索引] = 値
"""
FORMS = {
    "plain": FOREIGN,
    "tabs": FOREIGN.replace("    ", "\t"),
    "CRLF": FOREIGN.replace("\n", "\r\n"),
    "CR": FOREIGN.replace("\n", "\r"),
    "BOM": "\N{BYTE ORDER MARK}" + FOREIGN,
    "form feed": FOREIGN.replace("as cb", "as cb  # \f and \N{LINE SEPARATOR} end no line"),
}
QUOTED = """:8, in ядро
      値 = größe(2); données[索引] = 値
                     ^^^^^^^^^^^^^
"""


def assert_runs_and_is_quoted(kernel):
    x = np.zeros(2, "i4")
    kernel.over(1)(x, 索引=1)
    assert x.tolist() == [0, 5]
    with pytest.raises(cb.KernelFault, match="'données'") as caught:
        kernel.over(1)(x, 2)
    assert QUOTED in f"{caught.value}\n"


@pytest.mark.parametrize("form", [*FORMS, "GB 18030"])
def test_a_file_may_have_any_form_that_python_reads(device, tmp_path, form):
    path = tmp_path / "ñ 漢.py"
    declared = FOREIGN.replace("import cubelet as cb", "# coding: gb18030").encode("gb18030")
    path.write_bytes(FORMS[form].encode() if form in FORMS else declared)
    kernel = runpy.run_path(str(path), {"cb": cb})["ядро"]
    assert_runs_and_is_quoted(kernel)
    assert_runs_and_is_quoted(pickle.loads(pickle.dumps(kernel)))


@pytest.mark.parametrize("form", FORMS)
def test_from_source_takes_any_form_that_a_file_may_have(form):
    assert_runs_and_is_quoted(cb.from_source(FORMS[form]))


def test_from_source_takes_indented_text_with_crlf_and_blank_lines():
    x = np.zeros(1, "i4")
    cb.from_source("  @cb.kernel\r\n  def poke(x):\r\n\r\n    x[0] = 1\r\n").over(1)(x)
    assert x[0] == 1
