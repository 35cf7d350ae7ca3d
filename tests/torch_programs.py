"""Random PyTorch functions of views, writes, reductions and gathers, as source text.

All values are small integers, so every order of summing gives the same bits, in gradients too.
"""

import math
import random

import torch
from torch.nn import functional

SIZES = (1, 2, 3, 4, 6, 17, 40)
# x and y are earlier values, d and e are axes of x, k is a small number and b is True or False.
VALUES = [
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {k} + 1", "-{x}"] * 3,
    "torch.where({x} < {y}, {x}, -{y})",
    "{x}.relu()",
    "{x}.abs()",
    "{x}.clamp(-2, 3)",
    "{x}.masked_fill({y} > 0, {k})",
    "{x}.half().to({x}.dtype)",
    "{x}.sum({d}, keepdim={b})",
    "{x}.sum(({d}, {e}), keepdim={b})",
    "{x}.sum()",
    "{x} - {x}.sum({d}, keepdim=True)",
    "{x} - {x}.max({d}, keepdim=True).values",
    "{x}.detach().amin(({d}, {e}), keepdim={b})",
    "{x}.min({d}, keepdim={b}).indices",
    "{x}.argmax()",
    "{x}.argmin({d}, keepdim={b})",
    "({x} > {k}).any({d}).long()",
    "{x}.cumsum({d})",
    "{x}.cummax({d}).indices",
    "{x}.sort(dim={d}, descending={b}, stable=True).values",
    "{x}.argsort(dim={d}, descending={b}, stable=True)",
    "{x}.detach().topk(2, {d}, largest={b}).values",
    "{x}.gather({d}, {y}.long() % {x}.shape[{d}])",
    "{x}.index_select({d}, {y}.flatten()[:5].long() % {x}.shape[{d}])",
    "{x}[{y}.flatten()[:3].long() % {x}.shape[0]]",
    "{x}.scatter_add({d}, {y}.long() % {x}.shape[{d}], {y})",
    "{x}.index_add({d}, {y}.flatten()[:1].long() % {x}.shape[{d}], {x}.narrow({d}, 0, 1))",
    "torch.cat([{x}, {y}], {d})",
    "torch.stack([{x}, {y}], {d})",
    "{x}.flip({d})",
    "{x}.roll({k}, {d})",
    "{x}.roll({k})",
    "{x}.repeat_interleave(2, {d})",
    "{x}.tril({k})",
    "functional.pad({x}, (1, {k}), value=2)",
    "{x} @ {y}.mT",
    "{x}.mT @ {y}",
    "{x}.clone()",
    "{x}.contiguous()",
]
VIEWS = [
    *["{x}.transpose({d}, {e})"] * 3,
    "{x}.movedim({d}, {e})",
    "{x}.reshape(-1)",
    "{x}.reshape(2, -1)",
    "{x}.reshape(-1, 3)",
    "{x}.unsqueeze({d})",
    "{x}.select({d}, {k})",
    "{x}[..., 1:]",
    "{x}[::2]",
    "{x}[n : n + {x}.shape[0]] if {x}.shape[0] > 5 else {x}[:]",
    "{x}.as_strided({x}.shape[::-1], {x}.stride()[::-1])",
    "{x}.chunk(2, {d})[-1]",
    "{x}.diagonal({k}, {d}, {e})",
    "{x}.unfold({d}, 2, 2)",
    "{x}.expand(2, *{x}.shape) * 1",
]
WRITES = [
    "{x}.add_({y} * 1)",
    "{x}.copy_(-{y})",
    "{x}.neg_()",
    "{x}.fill_({k})",
    "{x}.masked_fill_({y} < 0, {k})",
    "{x}[..., 1:].add_({x}[..., :-1].clone())",
    "{x}.select({d}, {k}).zero_()",
]


class Program:
    """Each line is tried on eager tensors, and kept if PyTorch takes it."""

    def __init__(self, seed):
        self.random, self.trains = random.Random(seed), seed % 3 == 0
        self.shape = tuple(self.random.choices(SIZES, k=self.random.randint(1, 3)))
        self.seed, self.step = seed, self.random.randint(1, 2)
        while not self.write():
            pass

    def write(self):
        """Whether eager PyTorch runs the new text. A write can spoil a gradient."""
        self.lines = []
        self.values = {name: x for name, x in self.inputs(0)[1].items() if name != "n"}
        while len(self.lines) < 14:
            self.extend()
        names = dict.fromkeys([*self.random.sample(list(self.values), 2), *list(self.values)[-2:]])
        body = "\n    ".join([*self.lines, f"return {', '.join(names)}"])
        self.text = f"def function(v0, v1, n):\n    {body}"
        try:
            return all(self.outcome(self.function(), turn) for turn in range(3))
        except (RuntimeError, IndexError):
            return False

    def inputs(self, turn):
        """Each turn has other values and another number. The second tensor is part of a storage."""
        generator, size = (
            torch.Generator("cpu").manual_seed(self.seed + turn),
            math.prod(self.shape),
        )
        values = torch.randint(-5, 6, (3 * size + 9,), generator=generator, device="cpu").float()
        values = values.to(torch.get_default_device()).requires_grad_(self.trains)
        a, b = (values[:size] * 1).view(self.shape), (values[size:] * 1)[2 * turn + 2 :: self.step]
        b = b[:size].view(self.shape[::-1]).permute(*range(len(self.shape))[::-1])
        return values, {"v0": a, "v1": b, "n": turn % 3}

    def extend(self):
        pick, names = self.random.choice, list(self.values)
        x = names[-min(len(names), 1 + int(self.random.expovariate(0.7)))]
        rank = max(self.values[x].ndim, 1)
        d, e = (self.random.randrange(rank) for _ in range(2))
        kind = pick([VALUES] * 4 + [VIEWS] * 2 + [WRITES])
        k, b = self.random.randint(-2, 2), pick([False, True])
        line = pick(kind).format(x=x, y=pick(names), d=d, e=e, k=k, b=b)
        try:
            found = eval(line, _names() | {"n": 0}, self.values)
        except (RuntimeError, IndexError, ValueError):
            return
        if kind is WRITES:
            self.lines.append(line)
        elif 0 < found.numel() < 20_000 and found.ndim < 5:
            # The next turn's inputs may give larger values than these.
            if "@" in line or "sum" in line or "} * {" in line or found.abs().max() > 50:
                line, found = f"({line}) % 13", found % 13
            self.values[name := f"v{len(names)}"] = found
            self.lines.append(f"{name} = {line}")

    def function(self):
        exec(self.text, names := _names())
        return names["function"]

    def outcome(self, function, turn):
        """The results, the inputs afterwards, and any gradients."""
        leaf, inputs = self.inputs(turn)
        results = function(**inputs)
        losses = [(x * k).sum() for k, x in enumerate(results, 1) if x.requires_grad]
        return results, inputs, losses and torch.autograd.grad(sum(losses), leaf)


def _names():
    return {"torch": torch, "functional": functional}
