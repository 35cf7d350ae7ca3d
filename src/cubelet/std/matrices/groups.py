"""The planes that act together: one plane, the whole cube, or the group that has a role."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubelet.errors import CompileError
from cubelet.ir import ops, types
from cubelet.ir.attributes import Position, Scope
from cubelet.ir.tiles import IN_ROLE, MEET, Group, Meeting
from cubelet.lang import dtypes
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, current, emit, intrinsic
from cubelet.lang.values.arithmetic import constant_integer
from cubelet.lang.values.positions import position, require_cubes
from cubelet.lang.values.runtime import Scalar, describe
from cubelet.std.matrices.indices import Index

# A GPU has sixteen barriers for a cube, and one is the whole cube's.
_MOST_ROLES = 15


def _whole_planes(what: str) -> None:
    require_cubes(what)
    grid = current().grid
    if grid.units % grid.plane_dim:
        raise CompileError(
            f"{what} needs whole planes, but the cube has {grid.units} units "
            f"and a plane has {grid.plane_dim}",
            "launch the kernel as kernel[cube_count, cb.planes(n)](...)",
        )


def own_group() -> Group:
    """The planes of the role being compiled, or else of the cube."""
    return current().role or Group(0, current().grid.planes)


def holders(scope: Dynamic, what: str) -> Group | None:
    """The planes that a scope names here. None is each plane by itself."""
    _whole_planes(what)
    if not isinstance(scope, str) or scope not in ("plane", "group", "cube"):
        raise CompileError(f"a scope is 'plane', 'group' or 'cube', not {describe(scope)}")
    if scope == "cube" and current().role is not None:
        raise CompileError(f"inside a role, {what} cannot have the scope 'cube'", "use 'group'")
    return None if scope == "plane" else own_group()


def _scope(group: Group | None) -> Scope:
    return Scope.PLANE if group is None else Scope.GROUP if current().role else Scope.CUBE


def meet(group: Group | None, what: str, uniform: Sequence[Index] = ()) -> None:
    """Require that all these planes' units come here, and agree on some values."""
    _whole_planes(what)
    if group is not None and group != own_group():
        raise CompileError(
            f"{what} is for other planes than those that run it",
            "make the matrix in the role that uses it",
        )
    values = [index.varying for index in uniform if index.varying is not None]
    current().builder.emit(MEET, values, (), Meeting(_scope(group), what))


def barrier(group: Group | None) -> None:
    scope = _scope(group)
    current().builder.emit(ops.BARRIER, (), (), group if scope is Scope.GROUP else scope)


def lane() -> Index:
    width = current().grid.plane_dim
    return Index(0, position(Position.LANE), most=width - 1) if width > 1 else Index()


def plane_in(group: Group | None) -> Index:
    """The plane's place among these."""
    if group is None or group.planes == 1:
        return Index()
    place = Index(-group.first, position(Position.PLANE)).value
    return Index(0, place, most=group.planes - 1)


@intrinsic
def sync_group() -> None:
    """A barrier for the planes of this role, or outside any role for the cube."""
    meet(own_group(), "cb.sync_group")
    barrier(own_group())


@intrinsic
def _groups(parts: Sequence[Dynamic]) -> tuple[Group, ...]:
    trace = current()
    _whole_planes("cb.roles")
    if not trace.hardware.signals:
        raise CompileError(
            "this device has no roles",
            "device.has_roles says which do; a pipeline that the whole cube fills works everywhere",
        )
    if trace.role is not None:
        raise CompileError("a role cannot have roles of its own")
    if not 0 < len(parts) <= _MOST_ROLES or not all(
        isinstance(part, tuple) and len(part) == 2 for part in parts
    ):
        raise CompileError(f"cb.roles takes 1 to {_MOST_ROLES} pairs of (planes, function)")
    counts = [constant_integer(planes, "a role's number of planes") for planes, _ in parts]
    if min(counts) < 1 or sum(counts) != trace.grid.planes:
        raise CompileError(
            f"the roles have {' + '.join(map(str, counts))} planes, "
            f"but the cube has {trace.grid.planes}",
            "give each role a plane or more, and launch with cb.planes(n) for their total",
        )
    meet(own_group(), "cb.roles")
    return tuple(Group(sum(counts[:k]), count) for k, count in enumerate(counts))


@intrinsic
def _is_in(group: Group) -> Scalar:
    test = emit(IN_ROLE, position(Position.PLANE), type=types.BOOL, attribute=group)
    return Scalar(test, dtypes.bool_)


@intrinsic
def _play(group: Group, function: Callable[[], object]) -> None:
    trace = current()
    trace.role = group
    try:
        trace.inline(function)
    finally:
        trace.role = None


@func
def _choose(groups: Sequence[Group], parts: Sequence[Dynamic]) -> None:
    if _is_in(groups[0]):
        _play(groups[0], parts[0][1])
    elif len(groups) > 1:
        _choose(groups[1:], parts[1:])


@func
def roles(*parts: tuple[int, Callable[[], object]]) -> None:
    """Run each function on its own group of planes, all at once. They talk through pipelines.

    Each part is (planes, function), and the groups follow one another from plane 0.
    """
    _choose(_groups(parts), parts)
