"""Random programs of array operations, views and writes, run beside a model in NumPy.

All values are small integers, so every order of summing gives the same bits.
"""

import math
import operator

import numpy as np

import cubelet as cb

xp = cb.array
SIZES = (1, 2, 3, 4, 6, 17, 40)
REDUCTIONS = ("sum", "sum", "max", "max", "min", "argmax", "argmin", "any", "all", "count_nonzero")
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (xp.maximum, np.maximum),
    (lambda a, b: a * b % 11,) * 2,
    (lambda a, b: xp.where(a < b, a, -b), lambda a, b: np.where(a < b, a, -b)),
]


class Mirrored:
    """An array, and in the model the `places` of its elements in a `store`."""

    def __init__(self, array, store, places=None, writable=True):
        if places is None:
            places = np.arange(np.size(store)).reshape(np.shape(store))
            store = np.array(store).reshape(-1)
        self.array, self.store, self.writable = array, store, writable
        self.places = np.asarray(places)

    @property
    def model(self):
        return np.asarray(self.store[self.places])

    def viewed(self, array, places, writable=True):
        return Mirrored(array, self.store, places, self.writable and writable)


class Program:
    def __init__(self, seed, dtype, long=False):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.shape = tuple(self.pick(SIZES) for _ in range(self.random.integers(1, 4)))
        if self.random.random() < 0.3:
            # On a GPU, such lines are windows on one vector.
            self.shape = (self.pick(SIZES[:5]), self.pick(SIZES[:5]), self.pick([67, 131]))
        if long:
            # Lines that teams go over several times, or share out.
            self.shape = (self.pick([1, 2, 3, 5]), self.pick([4_096, 9_001, 20_480, 33_001]))
        self.largest = max(2 * math.prod(self.shape), 5_000)
        self.narrow = self.pick([np.int8, np.int16, np.float16])
        self.live, self.log = [], []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def some(self):
        """Mostly a recent one, so that chains grow."""
        return self.live[-min(len(self.live), self.random.geometric(0.5))]

    def new(self, shape):
        values = self.random.integers(-5, 6, shape).astype(self.dtype)
        return Mirrored(cb.asarray(values, copy=True), values)

    def partner(self, shape):
        fitting = [
            x
            for x in self.live
            if x.places.ndim <= len(shape)
            and all(a in (1, b) for a, b in zip(x.places.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.random.random() < 0.8:
            return self.pick(fitting)
        return self.new([self.pick([size, size, 1]) for size in shape])

    def key(self, shape):
        def item(size):
            start = int(self.random.integers(size))
            whole = [slice(None)] * 3
            return self.pick(
                [*whole, start, np.s_[start:], np.s_[: start + 1], np.s_[::-1], np.s_[::2]]
            )

        return (*map(item, shape), ...)

    def binary(self, x):
        ours, theirs = self.pick(BINARY)
        if self.random.random() < 0.25:
            number = int(self.random.integers(-3, 4))
            return Mirrored(ours(x.array, number), theirs(x.model, self.dtype(number)))
        y = self.partner(x.places.shape)
        x, y = (x, y) if self.random.random() < 0.5 else (y, x)
        return Mirrored(ours(x.array, y.array), theirs(x.model, y.model))

    def reduce(self, x):
        axes = tuple(k for k in range(x.places.ndim) if self.random.random() < 0.5)
        options = {"axis": axes, "keepdims": self.random.random() < 0.7}
        name = self.pick(REDUCTIONS)
        if name.startswith("arg"):
            options["axis"] = self.pick([None, *axes])
        return self.applied(lambda ns, a: getattr(ns, name)(a, **options), x)

    def rearrange(self, x):
        """Something that the library does, or that copies."""
        shape = x.places.shape
        if not shape or x.places.size > self.largest:
            return None
        axis, shift = int(self.random.integers(len(shape))), int(self.random.integers(-3, 4))
        down, picks = self.random.random() < 0.5, self.random.integers(0, shape[axis], 3)
        sign, whole = -1 if down else 1, self.pick([axis, None])

        def order(ns, a):
            if ns is np:
                return np.argsort(sign * a, axis=axis, stable=True)
            return xp.argsort(a, axis=axis, descending=down)

        def best(ns, a):
            return ns.take_along_axis(a, ns.argmin(a % 3, axis=axis, keepdims=True), axis=axis)

        options = [
            order,
            best,
            lambda ns, a: ns.sort(a, axis=axis),
            lambda ns, a: ns.cumulative_sum(a, axis=axis, include_initial=down),
            lambda ns, a: ns.diff(a, axis=axis, prepend=-a),
            lambda ns, a: ns.take(a, ns.asarray(picks.astype(np.int32)), axis=axis),
            lambda ns, a: ns.roll(a, shift, axis=whole),
            lambda ns, a: ns.flip(a, axis=whole) + a,
            lambda ns, a: ns.concat([a, a + 1], axis=whole),
            lambda ns, a: ns.repeat(a, 2, axis=whole),
            lambda ns, a: ns.tile(a, (2,)),
            lambda ns, a: ns.tril(a, k=shift) if a.ndim > 1 else ns.stack([a, -a], axis=sign),
            lambda ns, a: ns.concat([a[a > shift], ns.ones(1, dtype=a.dtype)]),
            lambda ns, a: ns.astype(a, self.narrow) * 2,
        ]
        return self.applied(self.pick(options), x)

    def applied(self, function, x):
        """The function takes a namespace and an array, and gives a new one."""
        found = xp.astype(function(xp, x.array), self.dtype, copy=False)
        return Mirrored(found, np.asarray(function(np, x.model)).astype(self.dtype))

    def normalise(self, x):
        y = self.reduce(x)
        if y.places.ndim < x.places.ndim:
            return y
        if self.random.random() < 0.3:
            self.live.append(y)
        return Mirrored(x.array - y.array, x.model - y.model)

    def multiply(self, x):
        if x.places.ndim < 2 or x.places.size > self.largest:
            return None
        y = self.new((x.places.shape[-1], self.pick(SIZES)))
        return Mirrored(x.array @ y.array, x.model @ y.model)

    def permute(self, x):
        axes = tuple(map(int, self.random.permutation(x.places.ndim)))
        return x.viewed(xp.permute_dims(x.array, axes), x.places.transpose(axes))

    def index(self, x):
        key = self.key(x.places.shape)
        return x.viewed(x.array[key], x.places[key])

    def reshape(self, x):
        size = x.places.size
        part = self.pick([k for k in SIZES if size % k == 0])
        shape = self.pick([(size,), (part, -1), (-1, part), (part, 1, -1)])
        found = xp.reshape(x.array, shape)
        if found._cell is x.array._cell:
            return x.viewed(found, x.places.reshape(shape))
        return Mirrored(found, x.model.reshape(shape))

    def broadcast(self, x):
        shape = (3, *(self.pick([1, 4]) if size == 1 else size for size in x.places.shape))
        if len(shape) > 4 or math.prod(shape) > 50_000:
            return None
        return x.viewed(xp.broadcast_to(x.array, shape), np.broadcast_to(x.places, shape), False)

    def write(self, x):
        if not x.writable:
            return
        key = self.key(x.places.shape) if self.random.random() < 0.7 else ...
        y = self.partner(x.places[key].shape)
        if self.random.random() < 0.5:
            x.array[key] = y.array
            x.store[x.places[key]] = y.model
        else:
            x.array[key] += y.array
            x.store[x.places[key]] += y.model

    def drop(self, x):
        if len(self.live) > 1:
            self.live.remove(x)

    def read(self, x):
        np.testing.assert_array_equal(x.array.numpy(), x.model, strict=True, err_msg=str(self.log))

    def run(self, steps):
        weights = {
            self.binary: 10,
            self.reduce: 3,
            self.normalise: 3,
            self.multiply: 1,
            self.rearrange: 3,
            self.permute: 2,
            self.index: 2,
            self.reshape: 2,
            self.broadcast: 1,
            self.write: 2,
            self.drop: 2,
            self.read: 0.3,
        }
        chances = np.array(list(weights.values())) / sum(weights.values())
        self.live.append(self.new(self.shape))
        for _ in range(steps):
            step, x = list(weights)[self.random.choice(len(weights), p=chances)], self.some()
            self.log.append((step.__name__, x.places.shape))
            if (found := step(x)) is not None:
                if np.abs(found.model).max() > 50:
                    found = Mirrored(found.array % 13, found.model % 13)
                if self.random.random() < 0.7:
                    self.drop(x)
                self.live.append(found)
            del x, found
        for x in self.live:
            self.read(x)
