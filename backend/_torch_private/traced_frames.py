"""The Python frames that Dynamo is in the middle of, and how it may leave them."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator, graph_break_log
from torch._dynamo.utils import counters
from torch._guards import TracingContext
from torch.utils._sympy.value_ranges import ValueRangeError

from latebind._torch_private.symbols import UndecidedGuard
from latebind.lowering.errors import Location

_ASK_FOR_EAGER = ("DisableContext.", "get_nonrecursive_disable_wrapper.", "graph_break", "skip_frame")


class TracedLine(NamedTuple):
    code: CodeType
    line: int
    names: Mapping[str, Any]


def must_be_one_graph() -> bool:
    """Whether `fullgraph=True` or `error_on_graph_break` forbids a graph break here."""
    frame = InstructionTranslator.current_tx()
    return bool(frame.one_graph or frame.output.current_tx.error_on_graph_break)


def current_location() -> Location | None:
    return Location.from_stack_trace("".join(traceback.format_list(TracingContext.extract_stack())))


def stack_trace_of(error: BaseException | None) -> str:
    """Where Dynamo was in the user's code when this error, or the one that it replaced, was raised."""
    while error is not None and not getattr(error, "real_stack", None):
        error = error.__cause__ or error.__context__
    return "".join(traceback.format_list(getattr(error, "real_stack", [])))


def break_graph(reason: str) -> NoReturn:
    raise exc.Unsupported(reason)


def count_break(error: BaseException) -> None:
    """Dynamo leaves out of its count a break at a jump, and one after which it does not resume."""
    if isinstance(error, exc.Unsupported):
        error.remove_from_stats()
        error.add_to_stats("graph_break")
    else:
        counters["graph_break"][str(error)] += 1


def log_break(reason: str, location: Location | None) -> None:
    """For `TORCH_LOGS=graph_breaks`."""
    graph_break_log.debug(
        "Graph break in user code at %s\nGraph Break Reason: latebind: %s", location, reason
    )


def is_signal(error: BaseException) -> bool:
    """Whether Dynamo raised this to steer itself: to restart, to break the graph or to skip the frame."""
    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame | exc.Unsupported | exc.ObservedException)


def is_a_break_to_dynamo(error: BaseException) -> bool:
    """Whether Dynamo breaks the graph by itself when a call on fake tensors raises this."""
    causes = (*exc.exceptions_allowed_to_be_fallback, UndecidedGuard, ValueRangeError, TypeError)
    return is_signal(error) or isinstance(error, causes) or isinstance(error.__cause__, causes)


def asks_for_eager(frame: FrameType) -> bool:
    """Whether it is a call of `graph_break`, or of a function that compiling is disabled for."""
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
    return module.startswith("torch._dynamo.") and name.startswith(_ASK_FOR_EAGER)


def lines_in_try() -> Iterator[TracedLine]:
    """The line of each frame that is inside a `try` or `with`. A generator that `with` entered is one."""
    for frame in _frames():
        generators = filter(
            None, (_generator_of(frame, each) for each in frame.active_generic_context_managers)
        )
        for each in (frame, *generators):
            instruction = each.current_instruction
            if instruction.exn_tab_entry and instruction.positions:
                yield TracedLine(each.f_code, instruction.positions.lineno, each.f_globals)


def entered_managers() -> Iterator[object]:
    """The context managers written as Python classes that the traced line is inside."""
    for frame in _frames():
        managers = frame.active_generic_context_managers
        yield from (each.cm_obj for each in managers if _generator_of(frame, each) is None)


def _frames() -> Iterator[Any]:
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        yield frame
        frame = frame.parent


def _generator_of(frame: Any, manager: Any) -> Any:
    effects = frame.output.side_effects
    is_generator = isinstance(manager.cm_obj, contextlib._GeneratorContextManager)
    if is_generator and effects.has_pending_mutation_of_attr(manager, "gen"):
        return getattr(effects.load_attr(manager, "gen"), "inline_tracer", None)
    return None
