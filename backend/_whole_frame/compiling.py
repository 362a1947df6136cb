"""Traces a frame in each way that may succeed, until one does."""

from __future__ import annotations

import copy
import traceback
import types

from latebind._tracer.interruptions import CONVERTED, Refusal, is_program_file, origin_of
from latebind._whole_frame.calling import CompiledFrame
from latebind._whole_frame.effects import Unrepeatable
from latebind._whole_frame.tracing import Frame, TracedFrame, trace_frame
from latebind._whole_frame.varying import History, Varying
from latebind.lowering.errors import CaptureError

__all__ = ["CompiledFrame", "Frame", "History", "trace"]

# A function whose guards fail more often is left to Dynamo, while its limit on recompiling has room for that.
_MOST_COMPILATIONS = 6


def trace(
    frame: Frame, history: History, expects_new_sizes: bool, doomed: list[tuple[str, str, CaptureError]]
) -> TracedFrame:
    """Raises `CaptureError` if it cannot be one graph. `doomed` has the calls that would be refused too."""
    if history.compilations >= _MOST_COMPILATIONS and frame.expects_writes:
        raise CaptureError("the Python state that this function reads has changed too often.")
    code, earlier = frame.function.__code__, doomed.copy()
    doomed.clear()
    for n, (file, name, refusal) in enumerate(earlier if frame.expects_writes else ()):
        if (file, name) == (code.co_filename, code.co_name):
            doomed += earlier[n + 1 :]
            raise copy.copy(refusal)
    try:
        return _trace(frame, history.varying(frame.variables, expects_new_sizes), history)
    except CaptureError as error:
        plain = copy.copy(error)  # Its traceback would keep the model alive.
        doomed += [(each.co_filename, each.co_name, plain) for each in _calls_on_the_way(error)[1:]]
        raise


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
