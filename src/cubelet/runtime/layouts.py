"""The facts about a tensor's layout that a kernel may ask for, and so is specialised on.

Each is written once, as a Python expression. A generated launcher has it inline.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.passes.capabilities import Capabilities
from cubelet.runtime.arguments import TensorForm
from cubelet.runtime.tensors import TensorArgument

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Place:
    """The text of a tensor's numbers, and of the launch's extents. The unit stride is "1"."""

    address: str
    shape: Sequence[str]
    strides: Sequence[str]
    extents: Sequence[str]


def _packed(shape: Sequence[str], strides: Sequence[str]) -> str:
    steps = (" * ".join(shape[k + 1 :]) or "1" for k in range(len(shape)))
    axes = zip(shape, strides, steps, strict=True)
    tests = [f"({stride} == {step} or {n} == 1)" for n, stride, step in axes if stride != step]
    return " or ".join([" and ".join(tests), *(f"not {n}" for n in shape)]) if tests else "True"


def _contiguous(size: int, most: int, at: Place) -> str:
    return _packed(at.shape, at.strides)


def _follows_launch(size: int, most: int, at: Place) -> str:
    whole = f"1 if {at.extents[-1]} % {most} else {most}" if most > 1 and at.extents else "1"
    return f"({_packed(at.extents, at.strides)}) and ({whole})"


def _suits_engines(size: int, most: int, at: Place) -> str:
    numbers = [*at.shape, *(stride for stride in at.strides if stride != "1")]
    tests = [f"0 < {number} < {1 << 31}" for number in numbers]
    lengths = (n for n, stride in zip(at.shape, at.strides, strict=True) if stride == "1")
    tests += [f"{n} <= {stride}" for n in lengths for stride in at.strides if stride != "1"]
    return " and ".join([*tests, f"({_alignment(size, most, at)}) == 2"])


def _alignment(size: int, most: int, at: Place) -> str:
    """0, or 1 if the address is aligned for the widest access, or 2 if every row is too."""
    rows = " | ".join(stride for stride in at.strides if stride != "1")
    aligned = f"1 if ({rows}) % {most} else 2" if rows else "2"
    return f"0 if {at.address} % {most * size} else {aligned}"


def _vector_size(size: int, most: int, at: Place) -> str:
    """The largest power of two that divides them all is the lowest bit set in any."""
    bits = " | ".join([str(most), f"{at.address} // {size}", at.shape[-1], *at.strides[:-1]])
    return f"({bits}) & -({bits})" if at.strides[-1] == "1" else "1"


@dataclass(frozen=True)
class Question:
    """`most` is how many elements the widest access has."""

    write: Callable[[int, int, Place], str]
    form: TensorForm
    most: int

    def text(self, place: Place) -> str:
        return f"({self.write(self.form.dtype.itemsize, self.most, place)})"

    def answer(self, tensor: TensorArgument, extents: Sizes) -> int:
        return _compiled(self, len(extents))(tensor.address, tensor.shape, tensor.strides, extents)


@functools.cache
def _compiled(question: Question, rank: int) -> Callable[[int, Sizes, Sizes, Sizes], int]:
    axes, unit = range(question.form.rank), question.form.unit_axis
    place = Place(
        "address",
        [f"shape[{k}]" for k in axes],
        ["1" if k == unit else f"strides[{k}]" for k in axes],
        [f"extents[{k}]" for k in range(rank)],
    )
    function: Callable[[int, Sizes, Sizes, Sizes], int] = eval(
        f"lambda address, shape, strides, extents: {question.text(place)}"
    )
    return function


class Layout:
    """Answers a kernel's questions about one argument, and notes them in `answers`."""

    def __init__(
        self, form: TensorForm, tensor: TensorArgument, extents: Sizes, target: Capabilities
    ) -> None:
        self._form, self._tensor, self._extents = form, tensor, extents
        self._aligns, self.most = target.needs_alignment, target.vector_bytes // form.dtype.itemsize
        self.answers: dict[Question, int] = {}

    def _ask(self, write: Callable[[int, int, Place], str], most: int) -> int:
        question = Question(write, self._form, most)
        return self.answers.setdefault(question, question.answer(self._tensor, self._extents))

    def contiguous(self) -> bool:
        return bool(self._ask(_contiguous, 1))

    def suits_engines(self) -> bool:
        return bool(self._ask(_suits_engines, self.most))

    def follows_launch(self) -> int:
        alike = self._form.rank == len(self._extents)
        return alike and self._ask(_follows_launch, self.most if self._aligns else 1)

    def alignment(self) -> int:
        return self._ask(_alignment, self.most) if self._aligns else 0

    def vector_size(self) -> int:
        # Where units are SIMD lanes already, longer vectors only take more registers.
        return self._ask(_vector_size, self.most if self._aligns else min(self.most, 4))
