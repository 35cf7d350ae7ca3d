from fractions import Fraction

import numpy as np
import pytest

from cubelet.ir import ops
from cubelet.ir.attributes import Atomic, AtomicKind, Reduction
from cubelet.ir.nodes import Evaluation, Operation
from cubelet.ir.types import BOOL, F32, I32, U32

ACTIVE = np.array([False, True, False, True])
VALUES = np.array([1, 2, 3, 4], np.int32)


def evaluate(kind, type, *operands, attribute=None, active=ACTIVE):
    return kind.reference(Evaluation(type, attribute, active), *operands)


def test_only_operations_that_need_a_whole_launch_or_have_no_result_lack_a_reference():
    lacking = {
        kind.name
        for kind in vars(ops).values()
        if isinstance(kind, Operation) and not kind.reference
    }
    of_a_launch = {"position", "barrier", "fault", "words", "lead", "if", "for", "loop"}
    assert lacking == of_a_launch | {"prefetch"}


@pytest.mark.parametrize(
    ("kind", "how", "expected"),
    [
        (ops.PLANE_REDUCE, Reduction.SUM, [6, 6]),
        (ops.PLANE_REDUCE, Reduction.MIN, [2, 2]),
        (ops.PLANE_INCLUSIVE, Reduction.PROD, [2, 8]),
        (ops.PLANE_EXCLUSIVE, Reduction.SUM, [0, 2]),
        (ops.PLANE_FIRST, None, [2, 2]),
    ],
)
def test_plane_operations_combine_the_active_lanes(kind, how, expected):
    assert evaluate(kind, I32, VALUES, attribute=how)[ACTIVE].tolist() == expected


def test_votes_ignore_inactive_lanes():
    assert evaluate(ops.PLANE_ELECT, BOOL).tolist() == [False, True, False, False]
    assert not evaluate(ops.PLANE_ANY, BOOL, VALUES == 3).any()
    assert [word[1] for word in evaluate(ops.PLANE_BALLOT, U32, VALUES > 0)] == [10, 0, 0, 0]
    assert evaluate(ops.PLANE_SHUFFLE, I32, VALUES, np.array([0, 3, 0, 1]))[ACTIVE].tolist() == [
        4,
        2,
    ]


def test_memory_operations_obey_their_predicate_and_the_mask():
    memory, offsets, wanted = (
        np.arange(10, 14, dtype=np.int32),
        np.array([99, 1, 0, 99]),
        VALUES < 4,
    )
    assert evaluate(ops.LOAD, I32, memory, offsets, wanted, attribute=1)[0].tolist() == [
        0,
        11,
        0,
        0,
    ]
    evaluate(ops.STORE, I32, memory, offsets, wanted, VALUES, attribute=1)
    assert memory.tolist() == [10, 2, 12, 13]
    add, always = Atomic(AtomicKind.ADD), np.ones(1, bool)
    old = evaluate(ops.ATOMIC, I32, memory, np.zeros(1, int), always, VALUES, attribute=add)
    assert (old[ACTIVE].tolist(), memory[0]) == ([10, 12], 16)


def test_fma_rounds_once():
    a = np.float32([1 + 2**-12])
    c = np.float32([2**-60])
    exact = Fraction(float(a[0])) ** 2 + Fraction(2) ** -60
    assert exact > 1 + Fraction(2) ** -11 + Fraction(2) ** -24  # just above a tie
    assert evaluate(ops.FMA, F32, a, a, c)[0] == np.float32(1 + 2**-11 + 2**-23)
