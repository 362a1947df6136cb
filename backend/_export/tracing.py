"""Traces a model, and traces it again each time that one of its functions has had to be converted."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from latebind._capture import hooks
from latebind._capture.mode import FormMode
from latebind._control_flow.conversion import Conversions
from latebind._control_flow.merge import raising
from latebind._control_flow.objects import watching
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.objects.settings import Settings
from latebind._export import attempts, outputs
from latebind._export.ambient import interception, unpredictable
from latebind._export.ambient.readings import Readings, SimulatedClock
from latebind._export.assembly import Convention, Held, assemble
from latebind._export.check.eager_run import Eager
from latebind._export.guard_resolver import GuardResolver
from latebind._export.inputs import Inputs, Leaf
from latebind._export.mode import ExportMode
from latebind._export.state import dropped_state, ownership, sharing
from latebind._export.state.assignments import assignments, replaced_tensors
from latebind._export.state.first_call import FirstCall
from latebind._export.state.resizing import Resizing
from latebind._tracer.interruptions import (
    Interruption,
    Refusal,
    describe_line,
    origin_of,
)
from latebind._tracer.recorder import Recorder
from latebind._tracer.region_tracer import RegionTracer
from latebind.lowering.errors import CaptureError, Location

# Converted functions are swapped in for the whole process.
_LOCK = threading.RLock()
# Offsets and steps in nanoseconds: the real time, a future that races, and the past.
_SIMULATED_CLOCKS = ((0, 0), (31_415_926_535_897_932, 27_182_818_284_590_451), (-161_803_398_874_989_485, 1))


@dataclass(frozen=True)
class Traced:
    program: ExportedProgram
    location: Location | None  # the model's
    notices: list[str]
    dropped: list[dropped_state.Change]
    state: dict[str, sharing.Kept]  # by placeholder
    held: list[Tensor]  # all the real tensors that the model used


@contextlib.contextmanager
def exporting(model: Callable[..., Any]) -> Iterator[interception.References]:
    """Around all the traces and eager calls of a model that is written in Python."""
    with _LOCK, interception.intercepted(ObjectSnapshot([model]).reached.values()) as references:
        yield references


def trace(
    model: Callable[..., Any],
    leaves: Sequence[Leaf],
    held: Sequence[Held],
    convention: Convention,
    references: interception.References | None = None,
) -> Traced:
    """`references` is what `exporting` gave. A graph reads no clock through Python, and needs none."""
    hooks.install()
    readings = Readings()
    try:
        with _LOCK:
            traced = _Attempts(model, leaves, held, convention, readings, references).trace()
    except CaptureError:
        if not readings.has_read_clock:
            raise
        # Perhaps the time is only shown or logged, by code that needs a plain number.
        with _LOCK, contextlib.suppress(CaptureError):
            clocks = (Readings(SimulatedClock(*each)) for each in _SIMULATED_CLOCKS)
            first, *others = (
                _Attempts(model, leaves, held, convention, each, references).trace() for each in clocks
            )
            if all(_is_same(first.program, other.program) for other in others):
                return first
        raise
    return traced


def _is_same(first: ExportedProgram, second: ExportedProgram) -> bool:
    def code(program: ExportedProgram) -> list[str]:
        return [each.code for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)]

    constants: Any = zip(first.constants.values(), second.constants.values(), strict=True)
    return code(first) == code(second) and all(a is b or torch.equal(a, b) for a, b in constants)


class _Attempts:
    """Traces until a trace needs no further conversion, import or eager call."""

    def __init__(
        self,
        model: Callable[..., Any],
        leaves: Sequence[Leaf],
        held: Sequence[Held],
        convention: Convention,
        readings: Readings,
        references: interception.References | None,
    ) -> None:
        self._model, self._leaves, self._held, self._convention = model, leaves, held, convention
        self._location, self._is_method = _location_of(model), inspect.ismethod(model)
        self._eager = Eager(model, convention.example)
        # What one attempt leaves for the next.
        self._conversions = Conversions()
        self._first_call = FirstCall(self._eager)
        self._sharing = sharing.Sharing(self._location)
        self._resizing = Resizing()
        self._readings, self._references = readings, references

    def trace(self) -> Traced:
        try:
            return attempts.until_complete(self._conversions, self._prepared_attempt)
        except Refusal as refusal:
            raise refusal.error from refusal.__cause__
        except CaptureError:
            raise
        except Exception as error:
            if raising.is_deliberate(error) and self._eager.may_raise(type(error)):
                raise
            raise self._failure(error) from error

    def _prepared_attempt(self, converted: AbstractContextManager[None]) -> Traced:
        self._first_call.run()
        with converted, self._sharing.separated():
            return self._attempt()

    def _attempt(self) -> Traced:
        recorder = Recorder(raising.check_handlers)
        snapshot = ObjectSnapshot([self._model])
        inputs, raised = Inputs(recorder), list[Interruption]()
        resolver = GuardResolver(inputs)
        with contextlib.ExitStack() as stack:
            stack.callback(snapshot.restore)
            stack.callback(Settings().restore)
            self._first_call.preset()
            owner = ownership.owner_of(self._model)
            stack.enter_context(
                attempts.recording(recorder, RegionTracer(recorder), resolver, raised, sys._getframe(), owner)
            )
            args, kwargs = self._convention.in_spec.unflatten([inputs.add(leaf) for leaf in self._leaves])
            inputs.check_declarations()
            self._sharing.make_views(recorder)
            if self._is_method:
                self._resizing.add_empty_tensors(snapshot)
            self._resizing.make_inputs(inputs)
            for each in self._held:
                recorder.fake(each.tensor, each.name)
            watched = dropped_state.Watch(
                snapshot, self._convention.argument_names, [*args, *kwargs.values()]
            )
            state_differs = False
            try:
                with FormMode(), ExportMode(resolver):
                    with (
                        self._readings.traced(recorder),
                        watching.watching(snapshot, self._conversions.keeps_apart),
                    ):
                        result = self._model(*args, **kwargs)
                    recorder.seeds.refuse_if_set(self._location)
                    assigned = list(assignments(recorder, snapshot, self._is_method, self._location))
                    replaced = [old for _, old, _ in replaced_tensors(recorder, snapshot)]
                    dropped = watched.changes(recorder, assigned)
                    state_differs = self._sharing.review(recorder, snapshot, assigned)
                    state_differs = state_differs or self._resizing.review(assigned)
                    new_values = {each.memory: each.new for each in assigned}
                    out_spec = outputs.finish(recorder, result, new_values, self._location)
            except Interruption as interruption:
                raised.append(interruption)
            except Exception:
                if not (raised or resolver.requests):
                    raise
            again = [self._first_call.review(snapshot), self._readings.review(), state_differs]
            attempts.review(raised, resolver, snapshot, must_repeat=any(again))
            notices = list(resolver.notices)
            if recorder.seeds.were_set():
                notices.append("the model seeds PyTorch's generator, but the exported program does not")
        if self._references is not None:
            # The snapshot has grown by what the functions that ran can reach, such as their defaults.
            if self._references.replace_in(snapshot.reached.values()):
                raise attempts.Incomplete([], [], [])
            self._references.refuse_if_in_tuples(snapshot.reached.values(), self._location)
        sharing.require_at_run_time(inputs, self._held)
        program = assemble(inputs, self._held, self._convention, out_spec)
        unpredictable.refuse_if_used(program.graph_module)
        state = sharing.kept_tensors(recorder, snapshot, assigned, self._held)
        if owner is not None:
            kept = [each.tensor for each in state.values()]
            lost = [old for old in replaced if not any(old is each for each in kept)]
            held = {node.name: tensor for node, tensor in recorder.held.items()}
            ownership.record(program, owner, held, kept, lost)
        return Traced(program, self._location, notices, dropped, state, list(recorder.held.values()))

    def _failure(self, error: Exception) -> CaptureError:
        problem = f"cannot trace this line, which fails with {type(error).__name__}: {error}"
        advice = (
            "Export runs the model on tensors that have no data, so only PyTorch's operators can use them."
        )
        if (origin := self._readings.last_opaque) is not None:
            advice += f"\nNor can it follow `{origin.call}` ({origin.location}). {origin.advice}"
        return CaptureError(problem, origin_of(error) or self._location, advice)


def _location_of(model: Any) -> Location | None:
    code = getattr(inspect.unwrap(getattr(model, "forward", model)), "__code__", None)
    return Location.from_stack_trace(
        code and describe_line(code.co_filename, code.co_firstlineno, code.co_name)
    )
