"""Raises `KeyboardInterrupt` at a chosen one of the places where Python would for Ctrl-C.

Those are the start of a function, the return from a call of native code, and a jump backwards.
Only places in Cubelet's own code count.
"""

import dis
import sys
from pathlib import Path

import cubelet

PACKAGE = str(Path(cubelet.__file__).parent)
CALLS = {
    code for name, code in dis.opmap.items() if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
}
JUMP_BACKWARD = dis.opmap["JUMP_BACKWARD"]


class Interruption:
    """`passed` counts the places, and `where` names the one that raised."""

    def __init__(self, place):
        self.place, self.passed, self.where = place, 0, None
        self._calling = None

    def _arrive(self, frame):
        self.passed += 1
        if self.passed == self.place:
            self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt

    def _trace(self, frame, event, _):
        calling, self._calling = self._calling, None
        if event == "call":
            if not frame.f_code.co_filename.startswith((PACKAGE, "<string>")):
                return None
            frame.f_trace_opcodes, frame.f_trace_lines = True, False
            self._arrive(frame)
        elif event == "opcode":
            code = frame.f_code.co_code[frame.f_lasti]
            if calling is frame or code == JUMP_BACKWARD:
                self._arrive(frame)
            self._calling = frame if code in CALLS else None
        return self._trace

    def run(self, function):
        before = sys.gettrace()
        try:
            sys.settrace(self._trace)
            function()
        except KeyboardInterrupt:
            if self.where is None:
                raise
        finally:
            sys.settrace(before)
        return self
