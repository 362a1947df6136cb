"""Traces a model, and traces it again each time that one of its functions has had to be converted."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.export import ExportedProgram

from latebind._capture import hooks
from latebind._capture.mode import FormMode
from latebind._capture.table import REPLACEMENTS
from latebind._export import interruptions, outputs, structured
from latebind._export.answers import Answers
from latebind._export.assembly import Convention, Held, assemble
from latebind._export.conversion import Conversions
from latebind._export.first_call import FirstCall
from latebind._export.heap import Heap
from latebind._export.inputs import Inputs, Leaf
from latebind._export.interruptions import (
    Disagreement,
    Interruption,
    NeedsConversion,
    Refusal,
    describe_line,
    origin_of,
)
from latebind._export.mode import ExportMode
from latebind._export.raising import is_deliberate
from latebind._export.recorder import Recorder, active
from latebind._export.redirection import redirected
from latebind._torch_private.size_listener import listening
from latebind.lowering.errors import CaptureError, Location

# Converted functions are swapped in for the whole process.
_LOCK = threading.RLock()


class _Incomplete(Exception):
    def __init__(self, requests: Sequence[NeedsConversion]) -> None:
        self.requests = requests


def trace(
    model: Callable[..., Any], leaves: Sequence[Leaf], held: Sequence[Held], convention: Convention
) -> tuple[ExportedProgram, Answers]:
    hooks.install()
    conversions, first_call = Conversions(), FirstCall(model, convention.example)
    replacements = {**REPLACEMENTS, torch.cond: structured.cond, torch.while_loop: structured.while_loop}
    with _LOCK, redirected(replacements):
        while True:
            first_call.run([each.tensor for each in held])
            try:
                with conversions.installed():
                    answers, out_spec = _attempt(
                        model, leaves, held, convention, first_call, conversions.keeps_apart
                    )
            except _Incomplete as incomplete:
                conversions.add(incomplete.requests)
            except Refusal as refusal:
                if conversions.keeps_apart or not isinstance(refusal, Disagreement):
                    raise refusal.error from refusal.__cause__
                conversions.keep_apart()
            else:
                break
    return assemble(answers.inputs, held, convention, out_spec), answers


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _attempt(
    model: Callable[..., Any],
    leaves: Sequence[Leaf],
    held: Sequence[Held],
    convention: Convention,
    first_call: FirstCall,
    keeps_apart: bool,
) -> tuple[Answers, Any]:
    recorder, heap, raised = Recorder(keeps_apart), Heap([model]), list[Interruption]()
    inputs = Inputs(recorder)
    answers = Answers(inputs)
    with contextlib.ExitStack() as stack:
        stack.callback(heap.restore)
        first_call.preset()
        for context in (
            _setting(active, recorder),
            _setting(interruptions.raised, raised),
            _setting(interruptions.entry_frame, sys._getframe()),
            recorder.world.entered(),
            listening(answers),
            recorder,
        ):
            stack.enter_context(context)
        args, kwargs = convention.in_spec.unflatten([inputs.add(leaf) for leaf in leaves])
        inputs.check_declarations()
        for each in held:
            recorder.fake(each.tensor)
        try:
            with FormMode(), ExportMode(answers):
                result = model(*args, **kwargs)
                forgotten = outputs.forgotten_attributes(recorder, heap)
                out_spec = outputs.finish(recorder, result, heap, _location_of(model))
            for name in forgotten:
                answers.notices[
                    f"the model changes `{name}`, but each exported call starts from its present value"
                ] = None
        except Interruption as interruption:
            raised.append(interruption)
        except Exception as error:
            if not (raised or answers.requests):
                if is_deliberate(error):
                    raise
                raise _failure(error) from error
        # `raised` forgets when a refusal is dismissed, but a guessed answer spoils the trace all the same.
        requests = [*answers.requests, *(each for each in raised if isinstance(each, NeedsConversion))]
        if first_call.review(heap) or requests:
            raise _Incomplete(requests)
        if raised:
            raise raised[-1]
    return answers, out_spec


def _failure(error: Exception) -> Exception:
    problem = f"cannot trace this line, which fails with {type(error).__name__}: {error}"
    advice = "Export runs the model on tensors that have no data, so only PyTorch's operators can use them."
    return CaptureError(problem, origin_of(error), advice)


def _location_of(model: Any) -> Location | None:
    code = getattr(inspect.unwrap(getattr(model, "forward", model)), "__code__", None)
    return Location.from_stack_trace(
        code and describe_line(code.co_filename, code.co_firstlineno, code.co_name)
    )
