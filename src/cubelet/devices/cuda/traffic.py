"""Chooses the stream for a launch, and orders it with the other users of its tensors.

| Tensor | Ordered by | Kept by |
|---|---|---|
| `cb.Array` | The streams that its block names | The same, for the block's next owner |
| PyTorch's | PyTorch's current stream | PyTorch's allocator, once told of the stream |
| CuPy's | CuPy's current stream | The keeper |
| Any other | The default stream, which it was exported to | The keeper |
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from cubelet.devices.cuda.driver import Result
from cubelet.devices.cuda.keeper import Keeper
from cubelet.devices.cuda.pool import Block, Buffer, Users
from cubelet.devices.cuda.queues import Queue, Queues
from cubelet.devices.tensor import Borrowed, DeviceTensor
from cubelet.devices.work import Uses
from cubelet.errors import LaunchError


@dataclass
class Party:
    """Some tensors, by kind. Each block has whether it is written."""

    blocks: dict[Block, bool] = field(default_factory=dict)
    of_torch: list[Result] = field(default_factory=list)
    of_cupy: list[object] = field(default_factory=list)
    imported: list[object] = field(default_factory=list)

    @classmethod
    def of(cls, uses: Uses) -> Party:
        party = cls()
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        for written, tensors in zip((False, True), uses, strict=True):
            for tensor in tensors:
                held = tensor._allocation if isinstance(tensor, DeviceTensor) else tensor
                held = held.owner if isinstance(held, Borrowed) else held
                if isinstance(held, Buffer):
                    party.blocks[held.block] = written
                elif torch is not None and isinstance(held, torch.Tensor):
                    party.of_torch.append(held)
                elif cupy is not None and isinstance(held, cupy.ndarray):
                    party.of_cupy.append(held)
                else:
                    party.imported.append(held)
        return party


class Traffic:
    """`changes` grows whenever the users of any memory do."""

    def __init__(self, queues: Queues) -> None:
        self.queues, self._keeper = queues, Keeper(queues)
        self.changes = 0

    def clear_way(self, uses: Uses) -> Queue | None:
        """The current stream, if a launch can go on it with nothing else done. It must be quick."""
        queues = self.queues
        queue, own = queues.current(), False
        for tensors in uses:
            for tensor in tensors:
                buffer = getattr(tensor, "_allocation", None)
                if type(buffer) is Buffer:
                    users, own = buffer.block.users, True
                    if users.writer is not queue or users.readers:
                        return None
                elif not queue.of_torch or not hasattr(tensor, "untyped_storage"):
                    return None
                else:
                    tell_torch(tensor, queue)
        if queue.owner is None:
            return None if queue is not queues.default and queues.in_capture() else queue
        return None if own and queues.capturing(queue) else queue

    def queue_for(self, party: Party) -> Queue:
        return self.queues.chosen() or next(self._hosts(party), None) or self.queues.current()

    def _hosts(self, party: Party) -> Iterator[Queue]:
        """The current streams of the libraries whose tensors these are."""
        queues = self.queues
        found = party.of_torch and queues.of_torch(), party.of_cupy and queues.of_cupy()
        return (queue for queue in found if isinstance(queue, Queue))

    @contextlib.contextmanager
    def ordered(self, party: Party) -> Iterator[Queue]:
        """The stream on which to queue work that uses these tensors."""
        queues, queue = self.queues, self.queue_for(party)
        captured, hosts = queues.capturing(queue), list(self._hosts(party))
        if not captured and queues.in_capture():
            raise LaunchError(
                "this work is not on the stream that is being captured, so the graph would lack it",
                "inside a capture use no cb.Stream, and only the capturing library's tensors",
            )
        hosts += [queues.default] * bool(party.imported)
        queues.follow(queue, hosts)
        for block, written in party.blocks.items():
            block.captured |= captured
            self.join(block.users, queue, written=written)
        try:
            yield queue
        finally:
            # PyTorch's stream follows this one, so its allocator need only hear of that.
            for host in hosts:
                queues.follow(host, [queue])
            for tensor in party.of_torch:
                tell_torch(tensor, hosts[0])
            if (party.of_cupy or party.imported) and not captured:
                self._keeper.keep([*party.of_cupy, *party.imported], queue)

    def join(self, users: Users, queue: Queue, *, written: bool) -> None:
        writer = users.writer
        if written or writer is None or (writer == queue and not users.readers):
            if writer is not queue or users.readers:
                self.queues.follow(queue, [*([writer] if writer else []), *list(users.readers)])
                users.writer, users.readers = queue, set()
                self.changes += 1
        elif writer != queue and queue not in users.readers:
            self.queues.follow(queue, [writer])
            users.readers.add(queue)
            self.changes += 1

    def lend(self, party: Party, consumer: Queue | None) -> None:
        """Let another library use these tensors, on a stream that may not outlive this call."""
        for block in party.blocks:
            block.lent = True
        if consumer is not None:
            with self.ordered(party) as queue:
                self.queues.follow(consumer, [queue])


def tell_torch(tensor: Result, queue: Queue) -> None:
    """Its allocator then holds the memory, once freed, until the stream has finished with it."""
    storage, told = tensor.untyped_storage(), queue.told
    if (key := storage._cdata) not in told:
        tensor.record_stream(queue.owner)
        # `torch.compile` would trace a callback that was Python. The reference is `pop`'s default.
        told[key] = weakref.ref(storage, functools.partial(told.pop, key))
