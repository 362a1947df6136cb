"""Decides whether an error that depends on data can become a run-time error of the exported program.

It cannot if the model would catch it: a program has no handlers.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._control_flow.objects import watching
from latebind._control_flow.source import definitions, syntax, usage
from latebind._torch_private.schemas import OpOverload, returns_nothing
from latebind._torch_private.symbols import known
from latebind._tracer.interruptions import Refusal, is_program_file, origin_of, program_frames
from latebind.lowering.errors import Location

Kinds = tuple[type[BaseException], ...]
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_NEED_ITEMS = "max min amax amin aminmax argmax argmin median mode kthvalue topk"
_CHECK_VALUES = "linalg_ _linalg_ cholesky multinomial bernoulli binary_cross histc normal"  # prefixes
# Operators that take any integers. To the others, an integer tensor may be an index or a count.
_TAKE_INTEGERS = """
    _local_scalar_dense _to_copy _unique2 all any bmm cat constant_pad_nd copy cumprod cumsum empty_like
    flip full_like isin mm nonzero prod repeat reshape roll searchsorted select_scatter slice_scatter sort
    stack sum sym_size sym_stride tril triu unique_consecutive unique_dim where
"""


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
    refuse_if_caught((type(error),), origin)
    return f"{text} ({origin})"


def check_handlers(target: Any, args: Sequence[Any]) -> None:
    """For each call that is recorded."""
    if isinstance(target, OpOverload) and (kinds := _errors_of(target, args)):
        refuse_if_caught(kinds)


def _errors_of(op: OpOverload, args: Sequence[Any]) -> Kinds:
    """What the call may raise for some data, in eager."""
    if returns_nothing(op):
        named, colon, _ = next((x for x in args if isinstance(x, str)), "").partition(": ")
        if colon and named.isidentifier():  # A class of the program's own has been through `message_for`.
            kind = getattr(builtins, named, None)
            return (kind,) if isinstance(kind, type) else ()
        return (RuntimeError, IndexError, ValueError)
    name = op.overloadpacket.__name__
    values: list[Any] = [x.meta.get("val") if isinstance(x, fx.Node) else x for x in _flat(args)]
    tensors = [x for x in values if isinstance(x, Tensor)]
    integers = [x for x in tensors if x.dtype in (torch.int64, torch.int32)]
    if name in _DIVISIONS:
        is_exact = not any(x.is_floating_point() for x in tensors) and op is not torch.ops.aten.div.Tensor
        may_fail = is_exact and not isinstance(values[1], int | float)
    elif name in _NEED_ITEMS.split():
        may_fail = name in ("topk", "kthvalue") or not all(known(size > 0) for size in tensors[0].shape)
    elif name == "select":
        size, index = tensors[0].shape[values[1]], values[2]
        may_fail = not known((index < size) & (index >= -size))
    elif op.namespace not in ("aten", "prims"):
        may_fail = bool(tensors)
    else:
        is_harmless = op.is_view or torch.Tag.pointwise in op.tags or name in _TAKE_INTEGERS.split()
        may_fail = name.startswith(tuple(_CHECK_VALUES.split())) or (bool(integers) and not is_harmless)
    return (torch.linalg.LinAlgError if "linalg" in name else RuntimeError, IndexError) if may_fail else ()


def _flat(args: Sequence[Any]) -> list[Any]:
    return [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]


def refuse_if_caught(kinds: Kinds, origin: Location | None = None) -> None:
    watcher = watching.current.get()
    for frame in program_frames():
        kinds = _raised_past(frame, kinds)
    if not kinds or any(_may_swallow(each, kinds) for each in (watcher.managers if watcher else ())):
        raise Refusal(
            "cannot export an exception that depends on data and is then caught.",
            "This line can raise for some inputs, and a program has no handlers. Test the condition with "
            "`if` instead of `try` and `except` or `with`.",
            origin,
        )


def _raised_past(frame: types.FrameType, kinds: Kinds) -> Kinds:
    """What these exceptions may be once they leave the frame. Nothing, if it may catch one for good."""
    if not frame.f_code.co_exceptiontable:
        return kinds
    tree = definitions.parse_file(frame.f_code.co_filename, frame.f_globals)
    if tree is None:  # Without the source, any handler may be the one.
        return () if _has_except(frame.f_code) else kinds
    for node in reversed(_tries_around(tree, frame.f_lineno)):
        if any(map(syntax.may_exit, node.finalbody)):
            return ()
        for handler in node.handlers if frame.f_lineno <= (node.body[-1].end_lineno or 0) else ():
            if not _matches(kinds, _caught_by(handler, frame)):
                continue
            last = handler.body[-1]
            if not isinstance(last, ast.Raise) or any(map(syntax.may_exit, handler.body)):
                return ()
            if last.exc and getattr(last.exc, "id", "") != handler.name:
                raised = _evaluate(getattr(last.exc, "func", last.exc), frame)
                kinds = (*kinds, raised) if isinstance(raised, type) else kinds
    return kinds


def _has_except(code: types.CodeType) -> bool:
    """A `with` also has a handler, which goes on with WITH_EXCEPT_START."""
    pairs = itertools.pairwise(step.opname for step in dis.get_instructions(code))
    return any(first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" for first, second in pairs)


@functools.lru_cache(maxsize=4096)
def _tries_around(tree: ast.Module, line: int) -> list[ast.Try | ast.TryStar]:
    """Outermost first. A function that is only defined inside one is not."""
    tries = (x for x in definitions.try_statements(tree) if x.body[0].lineno <= line <= (x.end_lineno or 0))
    return [x for x in tries if not any(_is_inside(node, line) for node in syntax.own_nodes([x]))]


def _is_inside(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.FunctionDef) and node.body[0].lineno <= line <= (node.end_lineno or 0)


def _caught_by(handler: ast.ExceptHandler, frame: types.FrameType) -> Any:
    return (handler.type and _evaluate(handler.type, frame)) or BaseException


def _evaluate(node: ast.expr, frame: types.FrameType) -> Any:
    """Reading `f_locals` would keep the variables' values alive, so it is done only if one is named."""
    code, names = frame.f_code, {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    is_local = names & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    try:
        return eval(ast.unparse(node), frame.f_globals, frame.f_locals if is_local else {})
    except Exception:
        return None


def _matches(kinds: Kinds, caught: Any) -> bool:
    return any(issubclass(kind, caught) for kind in kinds)


def _may_swallow(manager: Any, kinds: Kinds) -> bool:
    if isinstance(manager, contextlib.suppress):
        return any(_matches(kinds, each) for each in vars(manager).values())
    if frame := getattr(vars(manager).get("gen") if hasattr(manager, "__dict__") else None, "gi_frame", None):
        return is_program_file(frame.f_code.co_filename) and not _raised_past(frame, kinds)
    leave = type(manager).__exit__
    is_ours = usage.owner_of(getattr(leave, "__globals__", vars(builtins))) is usage.Owner.SYSTEM
    return not is_ours and _may_return_true(leave.__code__)


@functools.lru_cache(maxsize=256)
def _may_return_true(code: types.CodeType) -> bool:
    return any(
        step.argval
        if step.opname == "RETURN_CONST"
        else before.opname != "LOAD_CONST" or before.argval or step.is_jump_target
        for before, step in itertools.pairwise(dis.get_instructions(code))
        if step.opname in ("RETURN_CONST", "RETURN_VALUE")
    )
