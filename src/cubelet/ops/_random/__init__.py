"""Counter-based random numbers."""

from cubelet.ops._random.call import bernoulli, rand, randint, randn
from cubelet.ops._random.distributions import bernoulli_at, rand_at, randint_at, randn_at
from cubelet.ops._random.stream import philox

__all__ = [
    "bernoulli",
    "bernoulli_at",
    "philox",
    "rand",
    "rand_at",
    "randint",
    "randint_at",
    "randn",
    "randn_at",
]
