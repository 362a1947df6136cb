"""What a failure while compiling leads to: the smallest part that Dynamo can leave out runs in eager.

| What failed                         | What runs in eager                                  |
| Tracing one call on fake tensors    | That call, between two graphs                       |
| Compiling a backward graph          | That graph, in ATen                                 |
| Tracing to ATen, or compiling       | Dynamo's graph                                      |
| Anything else, such as a guard      | The function's own lines; what it calls is compiled |

A function that keeps a time limit runs in eager too, with what it calls, unless it can be one graph.

None of this applies under `fullgraph=True` or `fallback="error"`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from torch.fx import Node

from latebind._capture import deadlines, handlers
from latebind._capture.refusal import refusal
from latebind._eager import EagerPart, EagerPolicy, summary_of
from latebind._torch_private import traced_frames
from latebind._torch_private.patches.dynamo import frames, takeover
from latebind._torch_private.symbols import UndecidedGuard
from latebind.lowering.errors import CaptureError, Location, SetupError

# Dynamo has no way to hand a backend's state to the hooks that it calls while it traces a frame.
_policy: ContextVar[EagerPolicy] = ContextVar("latebind_eager_policy")
_TIME_LIMIT = (
    "it keeps a time limit, which compiling would use up. Nothing that it calls is compiled either, "
    "unless you pass that to torch.compile itself."
)


class Takeover(takeover.Handler, Protocol):
    """What may compile one frame in Dynamo's place."""

    refusal: CaptureError | None  # why it could not

    def cause(self) -> takeover.Cause | None:
        """Why it should try before Dynamo does."""

    def is_worn_out(self) -> bool:
        """Whether the frame has been compiled so often that only what it calls should be."""


def _leave_in_eager(policy: EagerPolicy, reason: str, location: Location | None) -> None:
    """For a whole function, of which Dynamo's own log and count of graph breaks would say nothing."""
    policy.report("function", reason, location)
    traced_frames.count_break(RuntimeError(reason))
    traced_frames.log_break(f"the function runs in eager, because {reason}", location)


def compile_frame(frame: frames.Frame) -> Any:
    policy = frame.backend.eager_policy(**frame.settings)
    may_skip = policy.is_allowed and not (frame.must_be_one_graph() or frame.is_resumed)
    line = deadlines.line_of_time_limit(frame.code, frame.globals) if may_skip else None
    whole: Takeover = frame.backend.takeover(frame)
    if whole.is_worn_out():
        return frames.compile_only_calls()
    token = _policy.set(policy)
    try:
        with takeover.offered_to(whole, takeover.Cause.TIME_LIMIT if line else whole.cause()):
            compiled = frame.compile()
        if not line or frames.has_code(compiled):
            return compiled
        _leave_in_eager(policy, _TIME_LIMIT, Location(frame.code.co_filename, line, frame.code.co_name))
        return frames.compile_nothing_inside()
    except Exception as error:
        inner, stack_trace = frames.raised_by_backend(error), traced_frames.stack_trace_of(error)
        if frame.must_be_one_graph():
            if whole.refusal is not None and inner is None:
                raise whole.refusal from whole.refusal.__cause__
            guard = _guard_behind(error)
            if guard is None or inner is not None:
                raise
            raise refusal(guard, stack_trace) from None
        if not frames.is_graph_break(error):
            if not (policy.is_allowed and is_failure(inner or error)):
                raise
            start = Location(frame.code.co_filename, frame.code.co_firstlineno, frame.code.co_name)
            location = Location.from_stack_trace(stack_trace) or start
            _leave_in_eager(policy, f"tracing it failed with {summary_of(inner or error)}", location)
        elif traced_frames.is_signal(error):
            raise
        traced_frames.break_graph(summary_of(error))
    finally:
        _policy.reset(token)


def may_recover(error: Exception, policy: EagerPolicy) -> bool:
    """Whether a part may run in eager after this error, in the frame that Dynamo is compiling."""
    return policy.is_allowed and is_failure(error) and not traced_frames.must_be_one_graph()


def evaluate_or_break(node: Node, operands: Sequence[Any], evaluate: Callable[[], Any]) -> Any:
    """The value of a call on fake tensors, unless the call has to run in eager."""
    policy = _policy.get(None)
    if policy is None or traced_frames.must_be_one_graph():
        return evaluate()
    if _is_inside_handler() and handlers.may_fail_on_data(node.target, operands):
        reason = "the program catches the errors that it may raise."
        policy.log.add(EagerPart("line", reason, traced_frames.current_location()), warns=False)
        traced_frames.break_graph(f"This call runs in eager, because {reason}")
    try:
        return evaluate()
    except Exception as error:
        if traced_frames.is_a_break_to_dynamo(error) or not policy.is_allowed or _is_inside_handler():
            raise
        reason = f"tracing it failed with {summary_of(error.__cause__ or error)}"
    policy.report("line", reason, traced_frames.current_location())
    traced_frames.break_graph(f"This call runs in eager, because {reason}")


def _is_inside_handler() -> bool:
    in_try = any(handlers.is_caught(*line) for line in traced_frames.lines_in_try())
    return in_try or any(map(handlers.may_swallow, traced_frames.entered_managers()))


def is_failure(error: BaseException) -> bool:
    """As against a signal of Dynamo's, a fault of the machine, or a warning that the user made an error."""
    return not (traced_frames.is_signal(error) or isinstance(error, SetupError | Warning))


def _guard_behind(error: BaseException | None) -> UndecidedGuard | None:
    while error is not None and not isinstance(error, UndecidedGuard):
        error = error.__cause__ or error.__context__
    return error
