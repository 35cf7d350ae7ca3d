"""Ready kernels. Each takes any kind of tensor and returns the same kind, on the same device."""

from cubelet.ops._activations import elu, gelu, leaky_relu, relu, sigmoid, silu, softplus, tanh
from cubelet.ops._attention.call import scaled_dot_product_attention
from cubelet.ops._convolution import *  # noqa: F403
from cubelet.ops._elementwise import astype, map, where
from cubelet.ops._fft import *  # noqa: F403
from cubelet.ops._indexing import *  # noqa: F403
from cubelet.ops._layout import (
    assign,
    concat,
    contiguous,
    flip,
    matrix_transpose,
    pad,
    permute_dims,
    roll,
    stack,
    tile,
    transpose,
)
from cubelet.ops._matmul.call import matmul
from cubelet.ops._normalisation.functions import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from cubelet.ops._order import *  # noqa: F403
from cubelet.ops._quantisation import *  # noqa: F403
from cubelet.ops._random import *  # noqa: F403
from cubelet.ops._reduction.functions import (
    all,
    any,
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    prod,
    reduce,
    std,
    sum,
    var,
)
from cubelet.ops._repeating import repeat
from cubelet.ops._sampling import *  # noqa: F403
from cubelet.ops._scan.functions import cummax, cummin, cumulative_prod, cumulative_sum, scan
from cubelet.ops._scatter import scatter

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "assign",
    "astype",
    "batch_norm",
    "concat",
    "contiguous",
    "cummax",
    "cummin",
    "cumulative_prod",
    "cumulative_sum",
    "elu",
    "flip",
    "gelu",
    "group_norm",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "map",
    "matmul",
    "matrix_transpose",
    "max",
    "mean",
    "min",
    "pad",
    "permute_dims",
    "prod",
    "reduce",
    "relu",
    "repeat",
    "rms_norm",
    "roll",
    "scaled_dot_product_attention",
    "scan",
    "scatter",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "stack",
    "std",
    "sum",
    "tanh",
    "tile",
    "transpose",
    "var",
    "where",
]
