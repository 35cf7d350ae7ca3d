"""Ready kernels. Each takes any kind of tensor and returns the same kind, on the same device."""

from cubelet.ops._attention.call import scaled_dot_product_attention
from cubelet.ops._convolution import *  # noqa: F403
from cubelet.ops._fft import *  # noqa: F403
from cubelet.ops._indexing import *  # noqa: F403
from cubelet.ops._matmul.call import matmul
from cubelet.ops._order import *  # noqa: F403
from cubelet.ops._quantisation import *  # noqa: F403
from cubelet.ops._random import *  # noqa: F403
from cubelet.ops._sampling import *  # noqa: F403
from cubelet.ops._scatter import scatter

__all__ = ["matmul", "scaled_dot_product_attention", "scatter"]
