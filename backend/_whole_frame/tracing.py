"""Traces one frame of `torch.compile`, with its branches and loops on data and with its gradient."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from latebind._capture.mode import FormMode
from latebind._control_flow.conversion import Conversions
from latebind._control_flow.merge import raising
from latebind._control_flow.objects import watching
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.objects.settings import Settings
from latebind._export import attempts
from latebind._export.ambient import interception, unpredictable
from latebind._export.ambient.readings import Readings
from latebind._export.inputs import Inputs
from latebind._export.tracing import exporting
from latebind._gradients.recording import GradientTracer
from latebind._torch_private.patches.shapes.late_guards import preferring_guards
from latebind._tracer.interruptions import Interruption, Refusal
from latebind._whole_frame import autograd_calls, effects, failures, guards
from latebind._whole_frame.effects import refusal
from latebind._whole_frame.guards import Guard, NumberInput, TensorInput
from latebind._whole_frame.lazy_settings import LazySettings
from latebind._whole_frame.log_messages import LogMessages
from latebind._whole_frame.mode import FrameMode, FrameRecorder
from latebind._whole_frame.outputs import Graphs, Outputs
from latebind._whole_frame.paths import Place, Walk
from latebind._whole_frame.reads import Reads
from latebind._whole_frame.rebuilding import Make, Rebuilder
from latebind._whole_frame.size_guards import GuardingResolver
from latebind._whole_frame.varying import History, Varying
from latebind._whole_frame.varying_inputs import VaryingInputs

_MOST_UNROLLED_STEPS = 16


@dataclass(frozen=True)
class TracedFrame:
    guard: Guard
    graphs: Graphs
    writes: Sequence[Make]
    result: Make
    # Takes the variables and the closure. None if a call that has failed cannot be made again.
    in_eager: Callable[[Any, Any], Any] | None
    was_converted: bool  # whether any function had to be


@dataclass(frozen=True)
class _Trace:
    """A finished trace, whose guards can be written once the program's objects are its own again."""

    reads: Reads
    inputs: list[TensorInput | NumberInput]
    conditions: list[Any]
    older: list[Any]
    written: set[int]
    graphs: Graphs
    writes: list[Make]
    result: Make


@dataclass(frozen=True)
class Frame:
    function: types.FunctionType
    variables: dict[str, Any]  # its arguments, and the values in its closure
    expects_writes: bool  # whether code outside may write to tensors before backward runs

    def put(self, place: Place, value: Any) -> None:
        place.holder[place.key] = value
        free = self.function.__code__.co_freevars
        if place.holder is self.variables and place.key in free:
            (self.function.__closure__ or ())[free.index(place.key)].cell_contents = value

    def call(self) -> Any:
        code, variables = self.function.__code__, self.variables
        names = iter(code.co_varnames)
        args = [variables[name] for name in itertools.islice(names, code.co_argcount)]
        kwargs = {name: variables[name] for name in itertools.islice(names, code.co_kwonlyargcount)}
        args += variables[next(names)] if code.co_flags & inspect.CO_VARARGS else ()
        kwargs |= variables[next(names)] if code.co_flags & inspect.CO_VARKEYWORDS else {}
        return self.function(*args, **kwargs)


def trace_frame(frame: Frame, varying: Varying, prefers_regions: bool, history: History) -> TracedFrame:
    """Raises a `Refusal`, or the program's error."""
    if sys.getprofile() is not None:
        raise refusal("is compiled while a profiler runs")
    # A function that is compiled by itself is traced as part of this one.
    with torch.compiler.set_stance("force_eager"), exporting(frame.call) as references:
        attempt = _Attempts(frame, varying, prefers_regions, references)
        trace = attempts.until_complete(attempt.conversions, attempt)
    walk = Walk(frame.variables, trace.reads, varying.numbers.keys())
    guard = guards.write_guard(walk, trace.inputs, trace.conditions, trace.older, trace.written)
    if isinstance(changed := guard(frame.variables), str):
        raise refusal(f"reads `{changed}`, which is never the same twice")
    code, namespace = frame.function.__code__, frame.function.__globals__

    def in_eager(variables: dict[str, Any], cells: Any) -> Any:
        return Frame(
            types.FunctionType(code, namespace, closure=cells), variables, expects_writes=True
        ).call()

    can_repeat = failures.can_be_repeated(trace.graphs)
    if not can_repeat and (name := failures.own_exception(trace.graphs)):
        raise refusal(f"may raise {name}, while it also writes in place or draws random numbers")
    history.note(walk, trace.reads)
    was_converted = bool(attempt.conversions)
    return TracedFrame(
        guard, trace.graphs, trace.writes, trace.result, in_eager if can_repeat else None, was_converted
    )


class _ClocksOnly(Readings):
    """A draw from Python's generators would not be repeated, even if nothing came of it."""

    def _handle(self, reading: interception.Reading) -> Any:
        if reading.is_the_programs() and not reading.name.startswith("time."):
            raise effects.refuse_reading(reading)
        return super()._handle(reading)


class _HasLongLoop(Interruption):
    """A size has been made dynamic, so that a loop need not be unrolled."""


class _Tracer(GradientTracer):
    def __init__(self, recorder: FrameRecorder, make_dynamic: Callable[[int], bool]) -> None:
        super().__init__(recorder)
        self._make_dynamic = make_dynamic

    def before_unrolling(self, steps: int) -> None:
        if steps > _MOST_UNROLLED_STEPS and self._make_dynamic(steps):
            raise _HasLongLoop


class _Attempts:
    def __init__(
        self, frame: Frame, varying: Varying, prefers_regions: bool, references: interception.References
    ) -> None:
        self._frame, self._varying, self._references = frame, varying, references
        self._prefers_regions = prefers_regions
        # What one attempt leaves for the next.
        self.conversions = Conversions()
        self._lazy_settings = LazySettings(frame.call)
        self._reached: list[Any] = []
        self._follows_gradients = torch.is_grad_enabled()  # or whether the program turns grad mode on
        self._has_set_up = False  # whether a library has changed its own state in a complete trace

    def __call__(self, converted: AbstractContextManager[None]) -> _Trace:
        self._lazy_settings.settle()
        recorder = FrameRecorder(raising.check_handlers, self._follows_gradients, self._varying.replaced)
        inputs, raised = Inputs(recorder), list[Interruption]()
        resolver = GuardingResolver(inputs, self._prefers_regions)
        with contextlib.ExitStack() as stack:
            stack.enter_context(converted)
            stack.enter_context(autograd_calls.intercepted(recorder, self._reached))
            stack.enter_context(_without_cached_casts())
            undo = stack.enter_context(contextlib.ExitStack())
            make_dynamic = functools.partial(self._varying.add_length, variables=self._frame.variables)
            tracer, entry = _Tracer(recorder, make_dynamic), sys._getframe()
            owner = self._frame.variables.get("self")
            stack.enter_context(
                attempts.recording(recorder, tracer, resolver, raised, entry, owner, is_export=False)
            )
            stack.enter_context(preferring_guards(resolver.guard_on))
            symbols = VaryingInputs(self._varying, inputs, self._frame.put, undo)
            snapshot = ObjectSnapshot([self._frame.function, *self._frame.variables.values()])
            undo.callback(snapshot.restore)
            try:
                trace = self._trace(resolver, snapshot, symbols, raised)
            except Interruption as interruption:
                raised.append(interruption)
            except Exception:
                if not (raised or resolver.requests):
                    raise
            is_refused = any(isinstance(each, Refusal) for each in raised)
            self._follows_gradients |= recorder.has_missed_gradient
            again = [
                recorder.has_missed_gradient,
                self._note_reached(snapshot),
                any(isinstance(each, _HasLongLoop) for each in raised),
                not is_refused and self._varying.add_what_a_call_changes(snapshot),
                not (is_refused or recorder.follows_gradients) and self._lazy_settings.review(snapshot),
            ]
            attempts.review(raised, resolver, snapshot, must_repeat=any(again))
            self._review_libraries(snapshot)
        if self._references.replace_in(snapshot.reached.values()):
            raise attempts.Incomplete([], [], [])
        self._references.refuse_if_in_tuples(snapshot.reached.values(), None)
        assert trace is not None
        unpredictable.refuse_if_used(trace.graphs.forward)
        return trace

    def _trace(
        self,
        resolver: GuardingResolver,
        snapshot: ObjectSnapshot,
        symbols: VaryingInputs,
        raised: Sequence[Interruption],
    ) -> _Trace | None:
        """None if another attempt is due."""
        recorder: Any = resolver.inputs.recorder
        settings, reads, logged = Settings(), Reads(), LogMessages()
        grad_mode = torch.is_grad_enabled()
        as_program = functools.partial(self._as_program, resolver, snapshot, reads, logged)
        try:
            with as_program():
                result = self._frame.call()
        finally:
            changed_settings = settings.restore()
        if changed_settings or torch.is_grad_enabled() != grad_mode:
            raise refusal("changes a setting of the process")
        _refuse_what_cannot_be_repeated(recorder, snapshot)
        if raised or resolver.requests:
            return None
        outputs, changes = Outputs(recorder, reads.names), snapshot.changes()
        rebuilder = Rebuilder(snapshot, self._frame.function.__closure__ or (), outputs.add)
        with FormMode(), FrameMode(resolver):
            make_result = rebuilder.value(result)
            writes = [rebuilder.write(key, after) for key, after in changes.items()]
            writes += logged.writes(outputs.add)
        graphs = outputs.finish(resolver.inputs, rebuilder.existing, self._frame.expects_writes, as_program)
        if not _are_same(changes, snapshot.changes()):
            raise refusal("writes to Python's objects in a backward pass")
        reads.identified.update((id(key), key) for key in rebuilder.keys)
        described = [symbols.describe(node, node in graphs.placeholders) for node in graphs.all_inputs]
        conditions = [*symbols.conditions(), *resolver.guards]
        written = {id(each) for each in rebuilder.changed}
        return _Trace(reads, described, conditions, rebuilder.older, written, graphs, writes, make_result)

    @contextlib.contextmanager
    def _as_program(
        self, resolver: GuardingResolver, snapshot: ObjectSnapshot, reads: Reads, logged: LogMessages
    ) -> Iterator[None]:
        def listen(frame: types.FrameType, event: str, argument: Any) -> None:
            effects.refuse_effects(frame, event, argument)
            reads.on_event(frame, event, argument)
            logged.on_event(frame, event, argument)

        with (
            FormMode(),
            FrameMode(resolver),
            logged.intercepted(),
            _ClocksOnly().traced(resolver.inputs.recorder),
            watching.watching(snapshot, self.conversions.keeps_apart, listen),
        ):
            yield

    def _note_reached(self, snapshot: ObjectSnapshot) -> bool:
        known = set(map(id, self._reached))
        self._reached += (new := [x for key, x in snapshot.reached.items() if key not in known])
        return bool(autograd_calls.aliases_of_apply(new))

    def _review_libraries(self, snapshot: ObjectSnapshot) -> None:
        """What a library sets up in its first call is not undone, and has to be in place for the guards."""
        if snapshot.has_lasting_changes():
            if self._has_set_up:
                raise refusal("changes a library's own state")
            self._has_set_up = True
            raise attempts.Incomplete([], [], [])


def _refuse_what_cannot_be_repeated(recorder: FrameRecorder, snapshot: ObjectSnapshot) -> None:
    if recorder.seeds.were_set():
        raise refusal("seeds PyTorch's generator")
    if snapshot.moved_iterators():
        raise refusal("advances an iterator that it did not make")
    if any(memory.was_written for _, _, memory, _ in recorder.from_arrays):
        raise refusal("writes to memory that a tensor shares with a NumPy array")


def _are_same(first: Mapping[int, Any], second: Mapping[int, Any]) -> bool:
    return first.keys() == second.keys() and all(first[key].is_same(second[key]) for key in first)


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast would use, after a branch, the copy of a weight that one side made."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
