"""The maths library. Each function is an IR operation, defined beside its expansion.

A name in the `__all__` of one of these files is public, as `cb.<name>`.

Every function is within 4 ulp in f32 and f64, with NumPy's special values, on a device where:

- `fma` may round once or twice. Where a product must be exact, its factors are short.
- `/` may be 2.5 ulp out and `sqrt` 2, and a divisor past 2**126 may give anything.
- subnormals may be read as zero, and subnormal results flushed.
- there may be no 64-bit types, so the f32 expansions use none.

The exceptions are `logaddexp` where it cancels, and `erf` of a subnormal that is read as zero.
"""

import typing as _typing

from cubelet.std.maths.error_function import *  # noqa: F403
from cubelet.std.maths.exponentials import *  # noqa: F403
from cubelet.std.maths.hyperbolic import *  # noqa: F403
from cubelet.std.maths.inverse_trigonometry import *  # noqa: F403
from cubelet.std.maths.logarithms import *  # noqa: F403
from cubelet.std.maths.powers import *  # noqa: F403
from cubelet.std.maths.remainders import *  # noqa: F403
from cubelet.std.maths.trigonometry import *  # noqa: F403

# A type checker cannot follow this, and takes the names from the imports.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name, value in vars().items() if callable(value) and name[0] != "_"]
