"""A launch never runs code that was compiled for values which have since changed."""

import array
import collections
import dataclasses
import enum
import fractions
import functools
import importlib
import math
import os
import runpy
import sys
import textwrap
import types

import numpy as np
import pytest
import torch

import cubelet as cb

LIBRARIES = {
    module.__name__: module
    for module in (array, collections, dataclasses, enum, functools, math, torch, types)
}


def value_of(kernel, *arguments, dtype="f4"):
    """What the kernel stores. The second launch takes the fast path, and must agree."""
    out = np.zeros(2, dtype)
    for k in range(2):
        kernel.over(1)(out[k:], *arguments)
    assert out[:1].tobytes() == out[1:].tobytes()
    return out[0]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def make(name, text):
        imports = f"import {', '.join(LIBRARIES)}, numpy as np, cubelet as cb\n"
        (tmp_path / f"{name}.py").write_text(imports + textwrap.dedent(text))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield make
    for name in names:
        sys.modules.pop(name, None)


BOX = "class Box:\n def __init__(self, k): self.k = k\n def get(self): return self.k\n"
# What a module holds; an expression that is 10; and a statement that makes it 20.
CHANGES = {
    "global": ("K = 10", "K", "K = 20"),
    "builtin shadowed": ("", "abs(-10)", "abs = lambda v: 20"),
    "item": ("C = {'k': 10}", "C['k']", "C['k'] = 20"),
    "nested item": ("C = {'a': [1, {'k': 10}]}", "C['a'][1]['k']", "C['a'][1]['k'] = 20"),
    "tuple key": ("C = {(1, 2): 10}", "C[1, 2]", "C[1, 2] = 20"),
    "new key": ("C = {}", "C.get('k', 10)", "C['k'] = 20"),
    "membership": ("S = set()", "20 if 1 in S else 10", "S.add(1)"),
    "length": ("L = [0]", "10 * len(L)", "L.append(0)"),
    "truth": ("L = []", "20 if L else 10", "L.append(0)"),
    "last": ("L = [10]", "L[-1]", "L.append(20)"),
    "slice": ("L = [1, 10]", "sum(L[1:])", "L[1] = 20"),
    "iteration": ("L = [4, 6]", "sum(v for v in L)", "L[0] = 14"),
    "unpacking": ("L = [4, 10]", "max(*L)", "L[0] = 20"),
    "list in a tuple": ("T = ([10],)", "sum(v[0] for v in T)", "T[0][0] = 20"),
    "formatting": ("L = [10]", "int(f'{L}'[1:3])", "L[0] = 20"),
    "dict view": ("C = {1: 10}; V = C.values()", "sum(V)", "C[1] = 20"),
    "deque": ("D = collections.deque([10])", "D[0]", "D[0] = 20"),
    "user list": ("D = collections.UserList([10])", "D[0]", "D[0] = 20"),
    "bytearray": ("B = bytearray([10])", "B[0]", "B[0] = 20"),
    "array.array": ("B = array.array('i', [10])", "B[0]", "B[0] = 20"),
    "array element": ("A = np.array([10])", "A[0]", "A[0] = 20"),
    "array method": ("A = np.array([4, 6])", "A.sum()", "A[0] = 14"),
    "array view": ("A = np.array([[0, 10]]); V = A[0]", "V.T[1]", "A[0, 1] = 20"),
    "array shape": ("A = np.zeros(10)", "A.shape[0]", "A.resize(20, refcheck=False)"),
    "torch element": ("A = torch.tensor([10])", "int(A[0])", "A[0] = 20"),
    "namespace": ("N = types.SimpleNamespace(k=10)", "N.k", "N.k = 20"),
    "getattr": ("N = types.SimpleNamespace()", "getattr(N, 'k', 10)", "N.k = 20"),
    "hasattr": ("N = types.SimpleNamespace()", "10 + 10 * hasattr(N, 'k')", "N.k = 0"),
    "attribute": (BOX + "B = Box(Box(10))", "B.k.k", "B.k.k = 20"),
    "method": (BOX + "B = Box(10)", "B.get()", "B.k = 20"),
    "bound method": (BOX + "B = Box(10); get = B.get", "get()", "B.k = 20"),
    "replaced method": (BOX + "B = Box(10)", "B.get()", "Box.get = lambda self: 20"),
    "hidden method": (BOX + "B = Box(10)", "B.get()", "B.get = lambda: 20"),
    "slot": ("class S:\n __slots__ = 'key'\nB = S(); B.key = 10", "B.key", "B.key = 20"),
    "private slot": (
        "class S:\n __slots__ = ('__k',)\n def get(self): return self.__k\nB = S(); B._S__k = 10",
        "B.get()",
        "B._S__k = 20",
    ),
    "class attribute": ("class C: k = 10", "C.k", "C.k = 20"),
    "private class attribute": ("class C: _k = 10", "C._k", "C._k = 20"),
    "inherited": ("class B: k = 10\nclass C(B): pass", "C.k", "C.k = 20"),
    "through an instance": ("class C: k = 10\nI = C()", "I.k", "C.k = 20"),
    "class of a new object": ("class C: k = 10", "C().k", "C.k = 20"),
    "property": ("K = 10\nclass C:\n k = property(lambda self: K)\nI = C()", "I.k", "K = 20"),
    "class method": (
        "class C:\n k = 10\n @classmethod\n def get(cls): return cls.k",
        "C.get()",
        "C.k = 20",
    ),
    "named tuple's method": (
        "K = 10\nclass T(collections.namedtuple('T', 'a')):\n"
        " def get(self): return self.other()\n def other(self): return K\nI = T(0)",
        "I.get()",
        "K = 20",
    ),
    "enum's method": (
        "K = 10\nclass E(enum.Enum):\n A = 1\n"
        " def get(self): return self.other()\n def other(self): return K\nI = E.A",
        "I.get()",
        "K = 20",
    ),
    "subclass of int": ("class I(int): pass\nL = [I(10)]", "sum(L)", "L[0] = I(20)"),
    "frozen dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass F:\n k: list\nI = F([10])",
        "I.k[0]",
        "I.k[0] = 20",
    ),
    "replaced helper": ("f = lambda: 10", "f()", "f = lambda: 20"),
    "helper's global": ("K = 10\ndef f(): return g()\ndef g(): return K", "f()", "K = 20"),
    "helper's comprehension": ("K = 5\ndef f(): return sum(K for _ in 'ab')", "f()", "K = 10"),
    "helper's default": ("def f(k=10): return k", "f()", "f.__defaults__ = (20,)"),
    "mutable default": ("L = [10]\ndef f(*, k=L): return k[0]", "f()", "L[0] = 20"),
    "default helper": ("K = 10\ndef f(g=lambda: K): return g()", "f()", "K = 20"),
    "helper's attribute": ("def f(): pass\nf.k = 10\nT = (f,)", "[g.k for g in T][0]", "f.k = 20"),
    "helper's code": ("def f(): return 10\ndef g(): return 20", "f()", "f.__code__ = g.__code__"),
    "func's code": (
        "@cb.func\ndef f(): return 10\ndef g(): return 20",
        "f()",
        "f.__code__ = g.__code__",
    ),
    "helper's cell": (
        "def make(k): return lambda: k\nf = make(10)",
        "f()",
        "f.__closure__[0].cell_contents = 20",
    ),
    "helper in a table": ("K = 10\nT = {'f': lambda: K}", "T['f']()", "K = 20"),
    "key function": ("K = 10\ndef f(v): return v * K", "sum(map(f, [1]))", "K = 20"),
    "partial": ("L = [10]\nf = functools.partial(sum, L)", "f()", "L[0] = 20"),
    "module's attribute": ("import settings", "settings.K", "settings.K = 20"),
    "module's item": ("import settings", "settings.C['k']", "settings.C['k'] = 20"),
    "module in a variable": (
        "import settings\ndef f(module): return module.K",
        "f(settings)",
        "settings.K = 20",
    ),
    "module by getattr": ("import settings", "getattr(settings, 'K')", "settings.K = 20"),
    "import in a helper": (
        "def f():\n from settings import K\n return K",
        "f()",
        "import settings; settings.K = 20",
    ),
}


@pytest.mark.parametrize("reader", ["@cb.func", ""], ids=["in the kernel", "in plain Python"])
@pytest.mark.parametrize(("state", "read", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_recompiles_once(module, specialisations, reader, state, read, change):
    module("settings", "K = 10\nC = {'k': 10}")
    kernel = "@cb.kernel\ndef kernel(out): out[0] = read()"
    user = module("user", f"{state}\n{reader}\ndef read(): return {read}\n{kernel}")
    assert value_of(user.kernel) == 10
    exec(change, vars(user))
    assert value_of(user.kernel) == 20
    assert len(specialisations) == 2


def test_a_closure_cell_is_rechecked(device):
    @cb.kernel
    def store(out):
        out[0] = k

    for k in (10, 20, 10):
        assert value_of(store) == k


@pytest.mark.parametrize(
    "table", [np.arange(3000, dtype="f4"), [0, 1, 2], list(range(20))], ids=len
)
def test_a_table_indexed_at_run_time_is_rechecked_by_value(device, table):
    table = table.copy()

    @cb.kernel
    def look_up(out, i):
        out[0] = table[i]

    middle = len(table) // 2
    assert value_of(look_up, middle) == middle
    table[middle] = -1
    assert value_of(look_up, middle) == -1


@pytest.mark.parametrize("route", ["cell", "item", "list", "tuple", "argument"])
def test_values_that_only_compare_equal_are_told_apart(route):
    holder = {}

    @cb.kernel
    def describe(out, argument: cb.Comptime):
        if route == "cell":
            seen = cell
        elif route == "item":
            seen = holder["item"]
        else:
            seen = argument[0] if route == "argument" else list(holder[route])[0]  # noqa: RUF015
        out[0] = code(seen)

    def code(value):
        return sum(map(ord, repr(value)))

    ones = [1, 1.0, True, np.float32(1), np.int64(1), np.uint64(1), fractions.Fraction(1)]
    alike = [range(0, 10, 4), range(0, 12, 4), range(0), range(5, 5)]
    alike += [np.dtype("i4,i4"), np.dtype("i4,i4", align=True)]
    for cell in [*alike, *ones, 0.0, -0.0, 0, False, np.float32(0), -np.float32(0), 0j, -0j]:
        holder.update(item=cell, list=[cell], tuple=(cell,))
        assert value_of(describe, (cell,) if route == "argument" else None) == code(cell)


def test_the_sign_of_a_zero_reaches_the_compiled_code(device):
    @cb.kernel
    def store(out):
        out[0] = zero

    for zero in (0.0, -0.0, 0.0):
        assert np.signbit(value_of(store)) == np.signbit(zero)


def test_an_equal_value_or_an_unread_one_recompiles_nothing(specialisations):
    config = types.SimpleNamespace(steps=0, table={"other": 0})

    @cb.kernel
    def store(out, ratio: cb.Comptime):
        out[0] = config.table["k"] + config.shape[1] + float(ratio) + (config.nan != config.nan)

    for step in range(4):
        config.steps = config.table["other"] = step
        config.table["k"], config.nan, config.shape = float("1.5"), float("nan"), (1, int("2"))
        assert value_of(store, fractions.Fraction(1, 2)) == 5
    assert len(specialisations) == 1


def test_a_deleted_global_is_a_compile_error(module):
    user = module("user", "K = 1\n@cb.kernel\ndef kernel(out): out[0] = K")
    assert value_of(user.kernel) == 1
    del user.K
    with pytest.raises(cb.CompileError, match="'K' is not defined"):
        value_of(user.kernel)


def test_the_environment_is_read_once_per_specialisation(monkeypatch):
    @cb.kernel
    def store(out):
        out[0] = int(os.environ["SOME_SETTING"])

    monkeypatch.setenv("SOME_SETTING", "1")
    assert value_of(store) == 1
    monkeypatch.setenv("SOME_SETTING", "2")
    assert (value_of(store), value_of(store, dtype="i4")) == (1, 2)


def make_apply():
    @cb.kernel
    def apply(out, f: cb.Comptime):
        out[0] = f(cb.ABSOLUTE_POS)

    return apply


def adder(k):
    def change(new):
        nonlocal k
        k = new

    return (lambda v: v + k), change


def test_functions_with_the_same_code_and_captures_share_a_specialisation(specialisations):
    apply = make_apply()
    assert [value_of(apply, adder(k)[0]) for k in (1, 1, 2, 1, 2)] == [1, 1, 2, 1, 2]
    assert len(specialisations) == 2


@pytest.mark.parametrize("changed", [0, 1])
def test_functions_that_shared_a_specialisation_can_part(changed):
    apply, pairs = make_apply(), [adder(1), adder(1)]
    # A buffer has no fast path, so the launcher is made for the function that was not compiled.
    apply.over(1)(array.array("f", [0]), pairs[0][0])
    assert value_of(apply, pairs[1][0]) == 1
    pairs[changed][1](5)
    assert [value_of(apply, f) for f, _ in pairs[::-1]] == [1 + 4 * changed, 5 - 4 * changed]


def test_a_compile_time_object_is_taken_by_value():
    class Shift:
        def __call__(self, v):
            return v + self.k

    apply, shift = make_apply(), Shift()
    for shift.k in (1, 2, 1):
        assert value_of(apply, shift) == value_of(apply, shift.__call__) == shift.k


def test_a_helper_two_imports_deep_is_rechecked(module):
    deep = module("deep", "K = 3\n@cb.func\ndef scale(x): return x * K")
    module("middle", "import deep\ndef outer(x): return deep.scale(x)")
    user = module("user", "from middle import outer\n@cb.kernel\ndef k(out, x): out[0] = outer(x)")
    assert value_of(user.k, 2) == 6
    deep.K = 5
    assert value_of(user.k, 2) == 10


def test_an_edit_counts_only_once_the_module_is_reloaded(module, tmp_path):
    deep = module("deep", "@cb.func\ndef scale(x): return x * 3")
    user = module("user", "import deep\n@cb.kernel\ndef k(out, x): out[0] = deep.scale(x)")
    path = tmp_path / "deep.py"
    path.write_text(path.read_text().replace("x * 3", "x * 5"))
    assert value_of(user.k, 2) == 6
    importlib.reload(deep)
    assert value_of(user.k, 2) == 10


@pytest.mark.parametrize("shift", ["", "\n\n"])
@pytest.mark.parametrize(
    "text",
    [
        "def scale(x): return x * 3\n@cb.kernel\ndef k(out, x): out[0] = scale(x)\nget = lambda: k",
        "scale = lambda x: x * 3\n@cb.kernel\ndef k(out, x): out[0] = scale(x)\nget = lambda: k",
        "@cb.func\ndef other(): pass\n"
        "def get():\n    @cb.kernel\n    def k(out, x): out[0] = x * 3\n    return k",
    ],
    ids=["helper", "lambda", "factory"],
)
def test_an_edit_does_not_reach_what_was_not_decorated_at_import(module, tmp_path, text, shift):
    user, path = module("user", text), tmp_path / "user.py"
    path.write_text(shift + path.read_text().replace("x * 3", "x * 5"))
    assert value_of(user.get(), 2) == 6
    assert value_of(importlib.reload(user).get(), 2) == 10


def test_a_helper_whose_text_is_lost_to_an_edit_is_refused(module, tmp_path):
    deep = module("deep", "def scale(x): return x * 3\ndef shift(x): return x + 1")
    user = module("user", "@cb.kernel\ndef k(out, f, x): out[0] = f(x)")
    path = tmp_path / "deep.py"
    path.write_text(path.read_text().replace("x * 3", "x * 5"))
    assert value_of(user.k, deep.shift, 2) == 3
    with pytest.raises(cb.CompileError, match=r"deep.py no longer has .* 'scale'"):
        value_of(user.k, deep.scale, 2)
    assert value_of(user.k, importlib.reload(deep).scale, 2) == 10


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        ("def f(x):\n    a: cb.f32 = 2049\n    return a + x", "cb.f32", "cb.f16", (2051, 2050)),
        ("f = [lambda x: x * 3][0]", "[lambda", "[lambda x: x * 7, lambda", (6, 14)),
    ],
    ids=["annotation", "neighbour"],
)
def test_an_edit_that_keeps_the_bytecode_waits_too(module, tmp_path, text, old, new, expected):
    user = module("user", f"{text}\n@cb.kernel\ndef k(out, x): out[0] = f(x)")
    (path := tmp_path / "user.py").write_text(path.read_text().replace(old, new))
    assert (value_of(user.k, 2), value_of(importlib.reload(user).k, 2)) == expected


def test_an_edited_script_that_was_run_by_its_path_is_refused(module, tmp_path):
    user = module("user", "@cb.kernel\ndef k(out, f, x): out[0] = f(x)")
    (path := tmp_path / "script.py").write_text("def scale(x): return x * 3")
    scale = runpy.run_path(str(path))["scale"]
    path.write_text("def scale(x): return x * 5")
    with pytest.raises(cb.CompileError, match="no longer has"):
        value_of(user.k, scale, 2)


def test_a_method_compiled_alone_is_not_taken_for_its_twin(module, tmp_path):
    method = "def f(x):\n        a: cb.{} = {}\n        return a + x\n"
    text = f"class A:\n    {method.format('f16', 2049)}class B:\n    {method.format('f32', 2047)}"
    user = module("user", f"{text}@cb.kernel\ndef k(out, x): out[0] = B.f(x)")
    (path := tmp_path / "user.py").write_text(path.read_text().replace("2047", "2049"))
    # As IPython's `%autoreload` does.
    exec(compile(method.format("f32", 2049), str(path), "exec"), scope := {})
    user.B.f.__code__ = scope["f"].__code__
    with pytest.raises(cb.CompileError, match="no longer has"):
        value_of(user.k, 2)
