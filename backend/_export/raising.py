"""Decides whether an exception raised on a path that depends on data can become a run-time error."""

from __future__ import annotations

import ast
import dis
import types

from latebind._export import sources
from latebind._export.interruptions import Refusal, is_program_file, origin_of, program_frames


def is_deliberate(error: Exception) -> bool:
    """Whether it is sure to happen in eager too: the program's own `raise`, or its unpacking of None.

    Anything else may be tracing's fault.
    """
    step = error.__traceback__
    assert step is not None
    while step.tb_next is not None:
        step = step.tb_next
    code = step.tb_frame.f_code
    operation = dis.opname[code.co_code[step.tb_lasti]]
    unpacks_none = (
        operation == "UNPACK_SEQUENCE" and isinstance(error, TypeError) and "NoneType" in str(error)
    )
    return is_program_file(code.co_filename) and (operation == "RAISE_VARARGS" or unpacks_none)


def message_for(error: Exception) -> str:
    origin, text = origin_of(error), f"{type(error).__name__}: {error}"
    if not is_deliberate(error):
        advice = "Export traces every path that depends on data, so each must work for the example's shapes."
        raise Refusal(f"cannot trace this line, which fails with {text}", advice, origin) from error
    if any(_catches(frame, error) for frame in program_frames()):
        problem = "cannot export an exception that depends on data and is then caught."
        raise Refusal(problem, "Test the condition with `if` instead of `try` and `except`.", origin)
    return f"{text} ({origin})"


def _catches(frame: types.FrameType, error: Exception) -> bool:
    tree = sources.parse_file(frame.f_code.co_filename, frame.f_globals)
    for node in sources.try_statements(tree) if tree else ():
        if node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):
            for handler in node.handlers:
                caught = ast.unparse(handler.type) if handler.type else "BaseException"
                reraises = isinstance(handler.body[-1], ast.Raise)
                if not reraises and isinstance(error, eval(caught, frame.f_globals, frame.f_locals)):
                    return True
    return False
