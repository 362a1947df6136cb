"""Lets us compile a frame ourselves once Dynamo meets a decision on data in it, and tells us of each break.

Dynamo starts the frame again, and this time runs none of its bytecode. It still guards on grad mode, autocast
and the like, and keeps the result in its cache.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch._dynamo import exc
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.guards import recompiles_log
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import counters
from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TupleVariable,
    UnspecializedNNModuleVariable,
)
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._device import DeviceContext

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.symbols import UndecidedGuard

# Dynamo has no class for these errors. The later ones are calls that need a tensor's value as a number.
_ABOUT_DATA = re.compile(
    r"data.dependent|depends on data|Tensor\.tolist|DelayGraphBreakVariable|SymInt|SymNodeVariable"
    r"|sparse",
    re.IGNORECASE,
)


class Replacement(Protocol):
    def applies(self, variables: Mapping[str, Any]) -> str | None: ...

    def run(self, variables: Mapping[str, Any], cells: Sequence[Any]) -> Any: ...


class Cause(enum.Enum):
    DATA = enum.auto()
    # Any other break where none is allowed. It may only be the first obstacle before a decision on data.
    OTHER_BREAK = enum.auto()
    # Dynamo would compile the function again for each number that it stores in a module.
    REMEMBERED_NUMBER = enum.auto()
    # Dynamo would compile its parts while its clock runs, so it is ours or nobody's.
    TIME_LIMIT = enum.auto()


class Handler(Protocol):
    def compile(
        self, function: types.FunctionType, variables: dict[str, Any], cause: Cause
    ) -> Replacement | None:
        """None leaves the frame to Dynamo."""

    def note_remembered_number(self) -> None: ...

    def note_break(self, error: BaseException) -> None: ...

    def outlined(self, line: int) -> types.CodeType | None:
        """Code to run in eager in the function's place, whose calls Dynamo can compile."""


@dataclass
class _Offer:
    handler: Handler
    modes: Sequence[Any]
    cause: Cause | None  # once there is one
    is_open: bool
    is_inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    outlined: types.CodeType | None = None


_offer: ContextVar[_Offer | None] = ContextVar("latebind_takeover", default=None)


@contextlib.contextmanager
def offered_to(handler: Handler, cause: Cause | None) -> Iterator[None]:
    """Around the compilation of one frame. With a `cause`, the handler is asked before Dynamo starts."""
    modes = torch.overrides._get_current_function_mode_stack()
    # A default device can be put back for our trace. Any other mode would not see the compiled calls.
    is_open = all(isinstance(mode, DeviceContext) for mode in modes)
    token = _offer.set(_Offer(handler, modes, cause, is_open))
    try:
        yield
    finally:
        _offer.reset(token)


def install() -> None:
    intercept(InstructionTranslator, "run", _run)
    intercept(InstructionTranslatorBase, "log_graph_break", _log_graph_break)
    intercept(SideEffects, "store_attr", _store_attribute)


def _is_about_data(error: BaseException | None) -> bool:
    while error is not None:
        headline = str(error).partition("from user code")[0]
        if isinstance(error, UndecidedGuard | DataDependentOutputException) or _ABOUT_DATA.search(headline):
            return True
        error = error.__cause__ or error.__context__
    return False


def _consider(translator: Any, error: BaseException | None) -> None:
    if not ((offer := _offer.get()) and offer.is_open):
        return
    if _is_about_data(error):
        offer.cause = Cause.DATA
    elif translator.one_graph and isinstance(error, exc.Unsupported):
        offer.cause = Cause.OTHER_BREAK
    else:
        return
    _restart(translator)


def request(translator: Any) -> None:
    """For a call that only our tracer compiles well. It returns if that has had its turn."""
    if (offer := _offer.get()) and offer.is_open:
        offer.cause = Cause.DATA
        _restart(translator)


def _restart(translator: Any) -> NoReturn:
    translator.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason="a decision on data") from None


def _log_graph_break(original: Hook, translator: Any, *args: Any, **kwargs: Any) -> None:
    error = next((x for x in (*args, *kwargs.values()) if isinstance(x, BaseException)), None)
    _consider(translator, error)
    is_new = not getattr(error, "logged", False)
    original(translator, *args, **kwargs)
    if (offer := _offer.get()) and error is not None and is_new:
        offer.handler.note_break(error)
        offer.outlined = offer.handler.outlined(translator.output.root_tx.lineno)
        if offer.outlined is not None:
            _restart(translator)


def _store_attribute(
    original: Hook, effects: Any, owner: Any, name: str, value: Any, *args: Any, **kwargs: Any
) -> None:
    original(effects, owner, name, value, *args, **kwargs)
    is_modules = isinstance(owner, UnspecializedNNModuleVariable) and owner.source is not None
    if is_modules and (offer := _offer.get()) and value.is_realized() and _is_integer(value.realize()):
        offer.handler.note_remembered_number()


def _is_integer(value: Any) -> bool:
    """Or a shape."""
    if isinstance(value, TupleVariable):
        return bool(value.items) and all(map(_is_integer, value.items))
    return isinstance(value, ConstantVariable | SymNodeVariable) and value.python_type() is int


def _run(original: Hook, translator: Any) -> None:
    offer = _offer.get()
    if offer and offer.outlined:
        return _run_in_eager(translator, offer.outlined)
    if offer and offer.cause and offer.is_open:
        offer.is_open = False
        if _take_over(translator, offer, offer.cause):
            return
    if offer and offer.cause is Cause.TIME_LIMIT:
        raise exc.SkipFrame
    try:
        original(translator)
    except (exc.RestartAnalysis, exc.BackendCompilerFailed):
        raise
    except Exception as error:
        _consider(translator, error)
        raise


def _parameters(code: types.CodeType) -> Sequence[str]:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _run_in_eager(translator: Any, code: types.CodeType) -> None:
    names, namespace = _parameters(code), translator.f_globals
    # Every parameter is passed by position, as the frame has bound it.
    flags = code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    code = code.replace(co_argcount=len(names), co_kwonlyargcount=0, co_flags=flags)

    def call(values: Sequence[Any], cells: Any) -> Any:
        return types.FunctionType(code, namespace, closure=cells)(*values)

    skip_code(code)
    skip_code(call.__code__)
    _call_instead(translator, call, names)


def _take_over(translator: Any, offer: _Offer, cause: Cause) -> bool:
    code = translator.f_code
    names = [*_parameters(code), *(name for name in code.co_freevars if name in translator.f_locals)]
    function = types.FunctionType(code, translator.f_globals, closure=translator.closure or None)
    with contextlib.ExitStack() as modes:
        # Dynamo leaves these modes while it traces.
        if offer.is_inference:
            modes.enter_context(torch.inference_mode())
        for mode in offer.modes:
            modes.enter_context(torch.device(mode.device))
        replacement = offer.handler.compile(
            function, {name: translator.f_locals[name] for name in names}, cause
        )
    if replacement is None:
        return False
    counters["stats"]["unique_graphs"] += 1
    _guard_with(translator, replacement)

    @torch.compiler.disable
    def call(values: Sequence[Any], cells: Sequence[Any]) -> Any:
        return replacement.run(dict(zip(names, values, strict=True)), cells)

    _call_instead(translator, call, names)
    return True


def _guard_with(translator: Any, replacement: Replacement) -> None:
    name = translator.f_code.co_name

    def applies(variables: Mapping[str, Any]) -> bool:
        if (changed := replacement.applies(variables)) is not None:
            recompiles_log.debug("latebind: a guard of %s fails on %s", name, changed)
        return changed is None

    def add(builder: Any, guard: Any) -> None:
        text = ["latebind: the Python state and the tensors that the function read are as they were"]
        builder.guard_manager.root.add_lambda_guard(applies, text, guard.user_stack)

    translator.output.guards.add(GlobalStateSource().make_guard(add))


def _call_instead(translator: Any, call: Callable[..., Any], names: Sequence[str]) -> None:
    """Makes the frame's code pass these variables, and the cells of its closure."""
    code, codegen = translator.f_code, PyCodegen(translator)
    translator.output.mark_bytecode_tracing_stop()
    codegen.add_push_null(lambda: codegen.append_output(codegen.create_load_const_unchecked(call)))
    for name in names:
        load = "LOAD_DEREF" if name in code.co_freevars else "LOAD_FAST"
        codegen.append_output(create_instruction(load, argval=name))
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(names)))
    codegen.extend_output([codegen.create_load_closure(name) for name in code.co_freevars])
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)))
    codegen.extend_output([*create_call_function(2, False), create_instruction("RETURN_VALUE")])
    start = [create_instruction("COPY_FREE_VARS", arg=len(code.co_freevars))] if code.co_freevars else []
    translator.output.add_output_instructions(
        [*start, create_instruction("RESUME", arg=0), *codegen.get_instructions()]
    )
