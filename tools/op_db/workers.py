"""Judges operators in another process, so that a sweep outlives one that crashes or hangs."""

import collections
import contextlib
import logging
import multiprocessing
import re
import sys
import warnings

from tools.op_db.runs import operators, samples_of
from tools.op_db.verdicts import Verdict, judge

SECONDS_AN_OPERATOR = 180
MOST_BYTES = 6 << 30


def record(name, verdicts):
    """`verdicts` has each sample's position, verdict and reasons."""
    worst = max((each[1] for each in verdicts), key=list(Verdict).index, default=None)
    reasons = {}
    for position, verdict, texts in verdicts:
        for text in texts if verdict is worst else ():
            reasons.setdefault(text, position)
    counts = collections.Counter(each[1] for each in verdicts)
    return {"name": name, "verdict": worst, "samples": counts, "reasons": reasons}


def limit_memory():
    """A sample that asks for too much then fails alone. Only Linux counts mapped memory."""
    if sys.platform == "linux":
        import resource

        # It fails if the limit is lower already.
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))


def work(connection, settings):
    """Sends every operator's name, and then a record for each name that it is sent."""
    limit_memory()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    known = operators()
    connection.send(list(known))
    while True:
        op = known[name := connection.recv()]
        verdicts = ((k, judge(op, sample, settings)) for k, sample in samples_of(op, settings))
        connection.send(record(name, [(k, *found) for k, found in verdicts if found]))


class Worker:
    def __init__(self, settings):
        context = multiprocessing.get_context("spawn")
        self.connection, far = context.Pipe()
        self.process = context.Process(target=work, args=(far, settings), daemon=True)
        self.process.start()
        far.close()
        self.names = self.connection.recv()

    def ask(self, name):
        """None if the process is lost."""
        self.connection.send(name)
        try:
            return self.connection.recv() if self.connection.poll(SECONDS_AN_OPERATOR) else None
        except EOFError:
            return None

    def stop(self):
        self.process.kill()
        self.process.join()


def sweep(settings, pattern=".*", done=(), part=(1, 1)):
    """A record for each operator whose whole name matches, and is not done.

    The part `(k, n)` is every nth of those that match, from the kth.
    """
    worker = Worker(settings)
    names = [name for name in worker.names if re.fullmatch(pattern, name)]
    try:
        for name in names[part[0] - 1 :: part[1]]:
            if name in done:
                continue
            if (found := worker.ask(name)) is None:
                worker.stop()
                found = record(name, [(0, Verdict.FAILURE, ["the process crashed or hung"])])
                worker = Worker(settings)
            yield found
    finally:
        worker.stop()
