"""Where the tiles of one line post their totals for the tiles after them.

The totals form a tree, in which a node has as many children as a plane has lanes. What precedes a
tile is, at each level, the earlier siblings of its ancestor. So no tile waits along a chain, and
the order of combining does not depend on which tiles happen to be ready.

A word of zero has not been posted, so relaxed atomics are enough. The rare state that is spelt
with a zero word only makes its readers give up, and the repair does not look for zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType, u32, u64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import positions
from cubelet.lang.values.atomics import atomic_load, atomic_or, atomic_store
from cubelet.lang.values.casts import bitcast, cast
from cubelet.lang.values.planes import plane_all, plane_any
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._teams import State, choose, plane_scan

# The bits that are posted as zero: an unlikely integer, and a NaN that no arithmetic makes.
BLANK = 0xFFA5_C3D2
MARKS_PER_WORD = 32
# All of a line's tiles share its alarm, so they seldom look at it.
_POLLS_PER_LOOK = 16


def words_in(types: tuple[DType, ...]) -> int:
    return sum(-(-dtype.itemsize // 4) for dtype in types)


@func
def _spelt(state: State) -> list[Dynamic]:
    words = []
    for value in state:
        if value.dtype.itemsize == 8:
            words += [cast(bitcast(value, u64) >> shift, u32) for shift in (0, 32)]
        else:
            words.append(bitcast(value, u32) if value.dtype.is_float else cast(value, u32))
    return [word ^ BLANK for word in words]


@func
def _understood(words: list[Dynamic], types: tuple[DType, ...]) -> State:
    state, left = [], [word ^ BLANK for word in words]
    for dtype in types:
        low = left.pop(0)
        if dtype.itemsize == 8:
            state.append(bitcast(cast(low, u64) | cast(left.pop(0), u64) << 32, dtype))
        else:
            state.append(bitcast(low, dtype) if dtype.is_float else cast(low, dtype))
    return tuple(state)


@dataclass(frozen=True)
class Plan:
    """A board is an alarm, a bit for each tile that gave up, and a tree for each state word."""

    tiles: int
    marks: int
    nodes: int

    @staticmethod
    def of(tiles: int, lanes: int) -> Plan:
        return Plan(tiles, -(-tiles // MARKS_PER_WORD), tiles + tiles // (lanes - 1))

    def size(self, types: tuple[DType, ...]) -> int:
        return 1 + self.marks + self.nodes * words_in(types)


@dataclass(frozen=True)
class Board:
    """Whole planes call `post` and `earlier`. `words` starts as zeros."""

    reducer: Reducer
    words: Tensor
    plan: Plan

    @property
    @func
    def alarm(self) -> Dynamic:
        """Whether any tile gave up, in an earlier launch."""
        return self.words[0] != 0

    @func
    def marks(self, word: Dynamic) -> Dynamic:
        return self.words[1 + word]

    @func
    def give_up(self, tile: Dynamic) -> None:
        atomic_store(self.words, 0, 1)
        word, bit = divmod(tile, MARKS_PER_WORD)
        atomic_or(self.words, 1 + word, cast(1, u32) << bit)

    @func
    def post(self, level: Dynamic, node: Dynamic, state: State) -> None:
        if positions.UNIT_POS_PLANE == 0:
            for place, word in zip(self._places(level, node), _spelt(state), strict=True):
                atomic_store(self.words, place, word)

    @func
    def total(self, level: Dynamic, node: Dynamic) -> State:
        """That of a node, which must have been posted."""
        words = [atomic_load(self.words, place) for place in self._places(level, node)]
        return _understood(words, self.reducer.types)

    @func
    def earlier(self, level: Dynamic, node: Dynamic, patience: Dynamic) -> tuple[State, Dynamic]:
        """What a node's earlier siblings combine to, and whether they were all posted in time.

        `patience` is how often to look again, or None if they are known to be there.
        """
        rank, identity = node % positions.PLANE_DIM, self.reducer.start()
        needed = positions.UNIT_POS_PLANE < rank
        places = self._places(level, node - rank + positions.UNIT_POS_PLANE)

        def look() -> tuple[list[Dynamic], Dynamic]:
            words = [atomic_load(self.words, at) if needed else cast(1, u32) for at in places]
            return words, patience is None or plane_all(min(*words, 1) != 0)

        words, posted = look()
        for poll in range(patience) if patience is not None else ():
            if posted or (poll % _POLLS_PER_LOOK == _POLLS_PER_LOOK - 1 and self._is_ringing()):
                break
            words, posted = look()
        state = choose(needed, _understood(words, self.reducer.types), identity)
        state = choose(posted, state, identity)
        return plane_scan(state, identity, self.reducer.combine)[2], posted

    @func
    def _is_ringing(self) -> Dynamic:
        return plane_any(atomic_load(self.words, 0) != 0)

    @func
    def _places(self, level: Dynamic, node: Dynamic) -> list[Dynamic]:
        """Each level follows the one below it, and holds only nodes with all their children."""
        first, count = 1 + self.plan.marks, self.plan.tiles
        for _ in range(level):
            first, count = first + count, count // positions.PLANE_DIM
        return [first + node + k * self.plan.nodes for k in range(words_in(self.reducer.types))]
