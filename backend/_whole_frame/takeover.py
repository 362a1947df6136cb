"""Takes over a frame in which Dynamo has met a decision on data.

Every frame passes here, so the tracer is imported only for one that needs it.
"""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from latebind._capture import recovery
from latebind._eager import EagerPolicy, summary_of
from latebind._torch_private import traced_frames
from latebind._torch_private.aot import Compiled
from latebind._torch_private.patches.dynamo import frames
from latebind._torch_private.patches.dynamo.takeover import Cause, Replacement
from latebind._torch_private.patches.gate import hooks_enabled
from latebind.lowering.errors import CaptureError, Location

# From an ATen graph, the positions of its weights and whether it is a backward graph.
CompileGraph = Callable[[GraphModule, Sequence[int], bool], Compiled]
# For a loop's body that is compiled by itself. Past Dynamo's own limit, its calls would not be compiled.
_MOST_COMPILATIONS_OF_A_BODY = 5


@dataclass
class Record:
    """What is remembered of one function."""

    attempts: int = 0  # Dynamo's
    remembers_number: bool = False  # whether Dynamo has seen it keep a size or a count in a module
    history: Any = None  # of our own compilations


class Records:
    def __init__(self) -> None:
        self._by_code = WeakIdKeyDictionary()
        # The calls, by file and name, that led to the latest refusal and would meet it again.
        self.doomed: list[tuple[str, str, CaptureError]] = []

    def __getitem__(self, code: types.CodeType) -> Record:
        return self._by_code.setdefault(code, Record())


class Takeover:
    """For one attempt of Dynamo's to compile a frame."""

    def __init__(
        self, frame: frames.Frame, records: Records, compile_graph: CompileGraph, policy: EagerPolicy
    ) -> None:
        self._frame, self._compile_graph, self._policy = frame, compile_graph, policy
        self._record, self._doomed = records[frame.code], records.doomed
        self.refusal: CaptureError | None = None
        self._record.attempts += 1

    def cause(self) -> Cause | None:
        return Cause.REMEMBERED_NUMBER if self._record.remembers_number else None

    def is_worn_out(self) -> bool:
        if self._record.attempts <= _MOST_COMPILATIONS_OF_A_BODY:
            return False
        from latebind._control_flow.conversion import is_outlined

        return is_outlined(self._frame.code)

    def compile(
        self, function: types.FunctionType, variables: dict[str, Any], cause: Cause
    ) -> Replacement | None:
        try:
            return self._compile(function, variables, cause)
        except CaptureError as error:
            refusal = error
        except Exception as error:
            is_needed = cause is Cause.DATA and not recovery.may_recover(error, self._policy)
            if is_needed or not recovery.is_failure(error):
                raise
            refusal = CaptureError(f"compiling it as one graph failed with {summary_of(error)}")
        # Export's tracer speaks of exporting.
        refusal.args = (re.sub("^cannot export", "cannot compile", str(refusal)),)
        self.refusal = refusal if cause is Cause.DATA else None
        return None

    def _compile(self, function: types.FunctionType, variables: dict[str, Any], cause: Cause) -> Any:
        from latebind._whole_frame import compiling

        may_break, record = not self._frame.must_be_one_graph(), self._record
        record.history = record.history or compiling.History()
        frame = compiling.Frame(function, variables, expects_writes=may_break)
        traced = compiling.trace(frame, record.history, record.remembers_number, self._doomed)
        if cause is Cause.OTHER_BREAK and not traced.was_converted:
            return None
        graphs = traced.graphs
        with hooks_enabled(False):
            forward = self._compile_graph(graphs.forward, graphs.weights, False)
            backward = self._compile_graph(graphs.backward, (), True) if graphs.backward else None
        return compiling.CompiledFrame(traced, forward, backward, self._policy)

    def note_remembered_number(self) -> None:
        self._record.remembers_number = True

    def note_break(self, error: BaseException) -> None:
        location = Location.from_stack_trace(traced_frames.stack_trace_of(error))
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        traced_frames.count_break(error)
        if self.refusal is not None:
            traced_frames.log_break(str(self.refusal), location)
            problem = str(self.refusal).partition("\n")[0].rstrip(".")
            reason += f"; {problem}" + (f" ({self.refusal.location})" if self.refusal.location else "")
        self._policy.log.breaks.setdefault(location, reason)

    def outlined(self, line: int) -> types.CodeType | None:
        if self.refusal is None:
            return None
        from latebind._control_flow.conversion import with_loops_outlined

        return with_loops_outlined(self._frame.code, self._frame.globals, line)
