"""Takes over a frame in which Dynamo has met a decision on data."""

from __future__ import annotations

import copy
import re
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from latebind._capture import recovery
from latebind._control_flow.conversion import is_outlined, with_loops_outlined
from latebind._eager import EagerPolicy, summary_of
from latebind._torch_private import traced_frames
from latebind._torch_private.aot import Compiled
from latebind._torch_private.patches.dynamo import frames
from latebind._torch_private.patches.dynamo.takeover import Cause
from latebind._torch_private.patches.gate import hooks_enabled
from latebind._tracer.interruptions import CONVERTED, Refusal, is_program_file, origin_of
from latebind._whole_frame.calling import CompiledFrame
from latebind._whole_frame.effects import Unrepeatable
from latebind._whole_frame.tracing import Frame, TracedFrame, trace_frame
from latebind._whole_frame.varying import Histories, History, Varying
from latebind.lowering.errors import CaptureError, Location

# From an ATen graph, the positions of its weights and whether it is a backward graph.
CompileGraph = Callable[[GraphModule, Sequence[int], bool], Compiled]
# A function whose guards fail more often is left to Dynamo, while its limit on recompiling has room for that.
_MOST_COMPILATIONS = 6
# The same for a loop's body that is compiled by itself. Past Dynamo's limit, its calls would not be compiled.
_MOST_COMPILATIONS_OF_A_BODY = 5


class Takeover:
    """For one attempt of Dynamo's to compile a frame."""

    def __init__(
        self, frame: frames.Frame, histories: Histories, compile_graph: CompileGraph, policy: EagerPolicy
    ) -> None:
        self._frame, self._compile_graph, self._policy = frame, compile_graph, policy
        self._history, self._doomed = histories[frame.code], histories.doomed
        self.refusal: CaptureError | None = None
        self._history.attempts += 1

    def cause(self) -> Cause | None:
        return Cause.REMEMBERED_NUMBER if self._history.remembers_number else None

    def is_worn_out(self) -> bool:
        return is_outlined(self._frame.code) and self._history.attempts > _MOST_COMPILATIONS_OF_A_BODY

    def compile(
        self, function: types.FunctionType, variables: dict[str, Any], cause: Cause
    ) -> CompiledFrame | None:
        frame = Frame(function, variables, expects_writes=not self._frame.must_be_one_graph())
        try:
            return self._compile(frame, cause)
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

    def _compile(self, frame: Frame, cause: Cause) -> CompiledFrame | None:
        history = self._history
        if history.compilations >= _MOST_COMPILATIONS and frame.expects_writes:
            raise CaptureError("the Python state that this function reads has changed too often.")
        code, doomed = frame.function.__code__, self._doomed.copy()
        self._doomed.clear()
        for n, (file, name, refusal) in enumerate(doomed if frame.expects_writes else ()):
            if (file, name) == (code.co_filename, code.co_name):
                self._doomed += doomed[n + 1 :]
                raise copy.copy(refusal)
        try:
            traced = _trace(frame, history.varying(frame.variables), history)
        except CaptureError as refusal:
            plain = CaptureError(str(refusal))  # Its traceback would keep the model alive.
            plain.location = refusal.location
            self._doomed += [
                (each.co_filename, each.co_name, plain) for each in _calls_on_the_way(refusal)[1:]
            ]
            raise
        if cause is Cause.OTHER_BREAK and not traced.was_converted:
            return None
        graphs = traced.graphs
        with hooks_enabled(False):
            forward = self._compile_graph(graphs.forward, graphs.weights, False)
            backward = self._compile_graph(graphs.backward, (), True) if graphs.backward else None
        return CompiledFrame(traced, forward, backward, self._policy)

    def note_remembered_number(self) -> None:
        self._history.remembers_number = True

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
        frame = self._frame
        return with_loops_outlined(frame.code, frame.globals, line) if self.refusal else None


def _calls_on_the_way(refusal: CaptureError) -> list[types.CodeType]:
    """From the frame down to the first function that decides. Each would be traced just as it has been."""
    cause = refusal.__cause__ or refusal.__context__
    frames_passed = traceback.walk_tb(cause.__traceback__ if cause else None)
    codes = [frame.f_code for frame, _ in frames_passed if is_program_file(frame.f_code.co_filename)]
    first = next((n for n, code in enumerate(codes) if code.co_qualname.endswith(CONVERTED)), None)
    return [] if first is None else codes[: first + 1]


def _trace(frame: Frame, varying: Varying, history: History) -> TracedFrame:
    """An input's size may decide what no region can, such as a rank. It is then guarded on, or else fixed."""
    plans = [(varying, True), (varying, False), (Varying(may_grow=False), False)]
    while True:
        try:
            return trace_frame(frame, *plans.pop(0), history)
        except Refusal as refusal:
            if isinstance(refusal, Unrepeatable) or not (varying and plans):
                raise refusal.error from refusal.__cause__
        except Exception as error:
            if varying and plans:
                continue
            if isinstance(error, CaptureError):
                raise
            problem = f"cannot trace this line, which fails with {type(error).__name__}: {error}"
            raise CaptureError(problem, origin_of(error)) from error
