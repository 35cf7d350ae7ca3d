"""The passes that every GPU needs, in order."""

from __future__ import annotations

import dataclasses

from cubelet.ir.nodes import Function, Value
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.coalescing import coalesce
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.expand import check_types, expand
from cubelet.passes.hiding import hide_ranges
from cubelet.passes.hoisting import hoist_repeats
from cubelet.passes.loops import lower_counted_loops
from cubelet.passes.narrowing import narrow_comparisons
from cubelet.passes.padding import pad_cubes
from cubelet.passes.pipeline import checked
from cubelet.passes.portability import check_orders, dissolve_planes
from cubelet.passes.quotients import group_quotients
from cubelet.passes.reporting import report_faults
from cubelet.passes.separating import separate_constants
from cubelet.passes.threads import branch_on_predicates, check_nesting
from cubelet.passes.unrolling import unroll_short_loops
from cubelet.passes.widening import widen
from cubelet.passes.words import pack_into_words


def lower_for_gpu(
    function: Function, target: Capabilities, claim: Value, record: Value, kernel: Value
) -> tuple[Function, dict[str, int]]:
    """A function of explicit cubes, and for an `over` launch the fields of its `Tiling`.

    It has no counted loop, fault or predicate. `report_faults` describes the last three arguments.
    """
    facts = {}
    check_types(function, target)
    check_orders(function, target)
    function = checked(dissolve_planes(function))
    function = checked(unroll_short_loops(checked(expand(function, target))))
    if function.grid.cube_dim is None:
        function, tiling = widen(function, target)
        facts = {name: int(value) for name, value in dataclasses.asdict(tiling).items()}
    if target.wide_shared:
        function = checked(separate_constants(function))
    function = checked(pack_into_words(checked(coalesce(function, target)), target))
    # Its branches would part neighbouring stores, so it comes after they are joined.
    if target.divides_exactly and not function.fast_math:
        function = checked(group_quotients(function))
    # Clamps would give a driver that misuses ranges more of them.
    if not target.misuses_ranges:
        function = checked(narrow_comparisons(function))
    function = checked(hoist_repeats(function))
    function = report_faults(checked(lower_counted_loops(function)), claim, record, kernel)
    if target.whole_planes:
        function = checked(pad_cubes(function))
    if target.misuses_ranges:
        function = hide_ranges(function)
    function = checked(remove_dead_code(branch_on_predicates(function)))
    check_types(function, target)
    check_nesting(function.body, target)
    return function, facts
