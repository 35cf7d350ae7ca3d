"""The objects that `@cb.kernel` makes, and the general path of a launch."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Never, NoReturn, overload

from cubelet.devices.device import Device
from cubelet.errors import CompileError, Error, LaunchError, hide_frames
from cubelet.ir.printer import to_text
from cubelet.ir.types import I64, index_limit
from cubelet.lang import source
from cubelet.lang.annotations import Annotation, CompileTime, interpret
from cubelet.lang.trace import Dynamic, tracing
from cubelet.passes.pipeline import optimise
from cubelet.runtime import dynamo, launcher, observers, placement, shapes, shipping, supervision
from cubelet.runtime.arguments import NARROW_LIMIT, Arguments
from cubelet.runtime.compiling import compilation, compile_lock
from cubelet.runtime.execution import Execution
from cubelet.runtime.shapes import Planes
from cubelet.runtime.specialisation import Key, Options, Specialisation
from cubelet.runtime.staging import overlap_groups
from cubelet.targets.target import Target

_MOST_KEYS = 256
_MOST_PER_KEY = 8
_MOST_LAUNCHERS = 4


@dataclass(frozen=True)
class Compiled:
    """A kernel's IR as text, and its code: bytes for SPIR-V, else text."""

    ir: str
    code: str | bytes


class Kernel:
    """A function that many units run. Give it a shape with `[count, dim]` or `.over(shape)`."""

    __module__ = "cubelet"

    def __init__(self, function: Dynamic, options: Options, scope: Mapping[str, object]) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(f"only a Python function can be a kernel, not {function!r}")
        functools.update_wrapper(self, source.func(function))
        self._function, self._options = function, options
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._names = [parameter.name for parameter in parameters]
        scope = collections.ChainMap(dict(scope), function.__globals__)
        self._notes = [self._interpret(parameter, scope) for parameter in parameters]
        simple = all(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
        self._arity = len(parameters) if simple else -1
        self._specialisations: dict[tuple[Device, Key], list[Specialisation]] = {}
        self._launchers: list[launcher.Run] = []
        # The latest launch of each form. Most programs repeat a shape, and a launch never changes.
        self._last_over, self._last_cubes = Launch(self, (0,), 0, None), Launch(self, (0,), 0, (1,))

    def _interpret(self, parameter: inspect.Parameter, scope: Mapping[str, object]) -> Annotation:
        where = f"of '{parameter.name}' in kernel '{self._function.__name__}'"
        if parameter.kind is parameter.VAR_KEYWORD:
            raise CompileError(f"the ** {where} cannot be used", "name each parameter")
        try:
            note = interpret(parameter.annotation, scope)
        except NameError as error:
            raise CompileError(f"the annotation '{error}' {where} cannot be evaluated") from None
        starred = parameter.kind is parameter.VAR_POSITIONAL
        return None if starred and not isinstance(note, CompileTime) else note

    def __repr__(self) -> str:
        return f"<cubelet kernel {self._function.__qualname__}>"

    def __reduce__(self) -> tuple[object, ...]:
        return shipping.reduce_kernel(self)

    def __deepcopy__(self, memo: object = None) -> Kernel:
        return self  # As for a function: a copy still follows its globals.

    __copy__ = __deepcopy__

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        if tracing():
            raise CompileError(
                "one kernel cannot call another", "decorate the helper with @cb.func"
            )
        name = self._function.__name__
        raise LaunchError(
            f"kernel '{name}' needs a shape before its arguments",
            f"write {name}.over(n)(...) or {name}[cube_count, cube_dim](...)",
        )

    def __getitem__(
        self, shape: tuple[int | Sequence[int], int | Sequence[int] | Planes]
    ) -> Launch:
        try:
            if type(shape) is not tuple or len(shape) != 2:
                raise LaunchError(
                    f"a launch is kernel[cube_count, cube_dim], not kernel[{shape!r}]",
                    "choose a stream with 'with stream:', and size shared memory in the kernel"
                    if type(shape) is tuple and len(shape) > 2
                    else None,
                )
            count, dim = shape
            if type(count) is int and type(dim) is int and count >= 0 < dim:
                last = self._last_cubes
                if last._count != count or last._cube_dim != (dim,):
                    last = self._last_cubes = Launch(self, (count,), count, (dim,))
                return last
            if supervision.skipping():
                return Launch(self, (0,), 0, (1,))
            counts = shapes.sizes(count, "the cube count", most_axes=3)
            size = (
                dim
                if isinstance(dim, Planes)
                else shapes.sizes(dim, "the cube size", least=1, most_axes=3)
            )
        except Error as error:
            hide_frames(error)
            raise
        return Launch(self, counts, math.prod(counts), size)

    def over(self, shape: int | Sequence[int], *extra: Never) -> Launch:
        """A launch with exactly one unit for each index of `shape`."""
        if type(shape) is int and shape >= 0 and not extra:
            last = self._last_over
            if last._count != shape:
                last = self._last_over = Launch(self, (shape,), shape, None)
            return last
        try:
            if extra:
                raise LaunchError("over() takes one shape", "write kernel.over((m, n))(arguments)")
            extents = () if supervision.skipping() else shapes.sizes(shape, "the shape of a launch")
        except Error as error:
            hide_frames(error)
            raise
        return Launch(self, extents, math.prod(extents), None)

    @functools.cached_property
    def _binder(self) -> Callable[..., tuple[Dynamic, ...]]:
        """A function with the kernel's parameters that returns them, so that Python binds them."""
        function = self._function
        signature = inspect.signature(function, follow_wrapped=False)
        bare = [
            p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()
        ]
        results = "".join(f"{name}, " for name in self._names)
        binder: FunctionType = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({results})")
        binder.__defaults__, binder.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        binder.__qualname__ = function.__name__
        return binder

    def _bind(
        self, arguments: Sequence[Dynamic], keywords: Mapping[str, Dynamic]
    ) -> tuple[Dynamic, ...]:
        try:
            return self._binder(*arguments, **keywords)
        except TypeError as error:
            raise LaunchError(str(error)) from None

    def _specialise(self, key: Key, arguments: Arguments, target: Target) -> Specialisation:
        return Specialisation(self._function, self._names, self._options, key, arguments, target)

    def _find(self, device: Device, key: Key, arguments: Arguments) -> Specialisation:
        def known() -> Specialisation | None:
            return next(
                (s for s in self._specialisations.get((device, key), ()) if s.suits(arguments)),
                None,
            )

        if (special := known()) is None:
            with compilation():
                if (special := known()) is None:
                    special, table = (
                        self._specialise(key, arguments, device._target),
                        self._specialisations,
                    )
                    table[device, key] = [special, *table.pop((device, key), ())][:_MOST_PER_KEY]
                    if len(table) > _MOST_KEYS:
                        del table[next(iter(table))]
        return special

    @contextlib.contextmanager
    def _traced(self, device: Device, *values: Dynamic) -> Iterator[Specialisation]:
        """Runs only the front end, unless its last result is good. No other thread compiles."""
        arguments = Arguments(self._names, self._notes, values, (1,))
        with compile_lock():
            yield self._find(device, self.over(1)._key(arguments, device._target), arguments)


class Launch:
    """A kernel with a shape. Call it with the kernel's arguments."""

    __module__ = "cubelet"
    __slots__ = ("_count", "_cube_dim", "_extents", "_kernel")

    def __init__(
        self,
        kernel: Kernel,
        extents: tuple[int, ...],
        count: int,
        cube_dim: tuple[int, ...] | Planes | None,
    ) -> None:
        self._kernel = kernel
        self._extents = extents
        self._count = count
        self._cube_dim = cube_dim

    def __reduce__(self) -> tuple[object, ...]:
        return shipping.reduce_launch(self)

    def __call__(self, /, *arguments: Dynamic, **keywords: Dynamic) -> None:
        if dynamo.MODULE in sys.modules and dynamo.tracing():
            return dynamo.untraced(self, *arguments, **keywords)
        kernel = self._kernel
        try:
            if keywords or len(arguments) != kernel._arity:
                arguments = kernel._bind(arguments, keywords)
            for run in kernel._launchers:
                if run(self, arguments):
                    return
            dynamo.untraced(self._general, arguments)
        except Error as error:
            hide_frames(error)
            raise

    def _general(self, arguments: Sequence[Dynamic]) -> None:
        kernel = self._kernel
        if supervisor := supervision.skipping():
            return supervisor.skipped(kernel._function.__name__)
        self._run(Arguments(kernel._names, kernel._notes, arguments, self._extents))

    def compile(
        self,
        /,
        *arguments: Dynamic,
        target: str | Device | None = None,
        debug_names: bool = False,
        **keywords: Dynamic,
    ) -> Compiled:
        """Compile for these arguments without running. `target` is a device or a stored profile."""
        kernel = self._kernel
        try:
            given = Arguments(
                kernel._names, kernel._notes, kernel._bind(arguments, keywords), self._extents
            )
            chosen = placement.target(
                target or placement.place(given.tensors), debug_names=debug_names
            )
            with compilation():
                special = kernel._specialise(self._key(given, chosen), given, chosen)
                met = special.conditions_met(special.values(given)) if self._count else 0
                function = special.proofs.discharge(met)
                return Compiled(to_text(optimise(function), lines=True), chosen.code(function))
        except Error as error:
            hide_frames(error)
            raise

    def _key(self, arguments: Arguments, target: Target) -> Key:
        cube = (
            None
            if self._cube_dim is None
            else shapes.cube_shape(self._cube_dim, target.capabilities)
        )
        magnitude = max(arguments.magnitude, self._count * math.prod(cube or ()))
        if magnitude >= index_limit(I64):
            raise LaunchError(
                f"a launch or a tensor of {magnitude} elements is past the limit of 2**62"
            )
        groups = overlap_groups(arguments.tensors) if target.capabilities.binds_tensors else ()
        return Key(arguments.forms, cube, len(self._extents), magnitude >= NARROW_LIMIT, groups)

    def _run(self, arguments: Arguments) -> None:
        if tracing():
            raise CompileError("a kernel cannot launch another")
        kernel, device = self._kernel, placement.place(arguments.tensors)
        key = self._key(arguments, device._target)
        if not self._count:
            return
        special = kernel._find(device, key, arguments)
        supervision.require_permitted(kernel._function.__name__, arguments, special.written)
        special.require_writable(arguments)
        met = special.conditions_met(special.values(arguments))
        if (rehearsal := observers.rehearsal.get()) is not None:
            with compilation():
                rehearsal.compile(special, met, device)
            return
        if (program := special.known_program(met)) is None:
            with compilation():
                program = special.program(met, device)
        execution = Execution(device, special, program, arguments, self._count)
        if execution.direct:
            self._remember(execution, met)
        if (tape := observers.tape.get()) is not None:
            tape.launched(execution)
        execution.start()

    def _remember(self, execution: Execution, met: int) -> None:
        """Put a launcher for this kind of launch first in line."""
        arguments, known, kernel = execution.arguments, execution.special.launchers, self._kernel
        classes = launcher.classes(arguments.values, arguments.forms)
        kind = met, self._cube_dim, launcher.default_state(), *classes
        old = new = known.get(kind)
        if kind not in known:
            if len(known) >= _MOST_KEYS:
                known.clear()
            old = new = known.setdefault(kind, launcher.generate(self, execution, met))
        elif old is not None and old.spent:
            new = known[kind] = launcher.replace(self, execution, met)
        if new is not None:
            others = (run for run in kernel._launchers if old is None or run is not old.run)
            kernel._launchers = [new.run, *others][:_MOST_LAUNCHERS]


@overload
def kernel(
    function: Callable[..., None], /, *, checked: bool = True, fast_math: bool = False
) -> Kernel: ...
@overload
def kernel(
    *, checked: bool = True, fast_math: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, checked: bool = True, fast_math: bool = False
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Make a function a kernel.

    `checked=False` drops the checks for faults, and `fast_math=True` allows approximate maths.
    """
    # Annotations that are strings may name the variables of the function around the kernel.
    scope = sys._getframe(1).f_locals

    def decorate(function: Callable[..., None]) -> Kernel:
        try:
            return Kernel(function, Options(bool(checked), bool(fast_math)), scope)
        except Error as error:
            hide_frames(error)
            raise

    return decorate if function is None else decorate(function)
