"""Traces a program again each time that one of its functions has had to be converted."""

from __future__ import annotations

import contextlib
import gc
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from latebind._capture.table import REPLACEMENTS
from latebind._control_flow.conversion import Conversions
from latebind._control_flow.objects import watching
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.redirection import redirected
from latebind._control_flow.runtime import flex_attention, scans, structured_operators, transforms
from latebind._export.guard_resolver import GuardResolver
from latebind._torch_private.patches.shapes.size_listener import listening
from latebind._tracer import interruptions
from latebind._tracer.interface import Tracer, active
from latebind._tracer.interruptions import CannotRejoin, Disagreement, Interruption, NeedsConversion
from latebind._tracer.recorder import Recorder

Result = TypeVar("Result")


class Incomplete(Exception):
    def __init__(
        self,
        requests: Sequence[NeedsConversion],
        imports: Sequence[watching.NeedsImport],
        reached: Sequence[Any],
    ) -> None:
        self.requests, self.imports, self.reached = requests, imports, reached


def until_complete(
    conversions: Conversions, attempt: Callable[[AbstractContextManager[None]], Result]
) -> Result:
    """`attempt` is given what to enter for the converted functions to take the originals' place."""
    while True:
        try:
            return attempt(_converted(conversions))
        except Incomplete as incomplete:
            for each in incomplete.imports:
                each.load()
            conversions.add(incomplete.requests, incomplete.reached)
        except Disagreement:
            if conversions.keeps_apart:
                raise
            conversions.keep_apart()
        except CannotRejoin as refusal:
            if not (refusal.error.location and conversions.rejoin_later(refusal.error.location)):
                raise


@contextlib.contextmanager
def _converted(conversions: Conversions) -> Iterator[None]:
    replacements = {
        **REPLACEMENTS,
        **transforms.REPLACEMENTS,
        **scans.REPLACEMENTS,
        **flex_attention.REPLACEMENTS,
        torch.cond: structured_operators.cond,
        torch.while_loop: structured_operators.while_loop,
    }
    with redirected(replacements), conversions.installed():
        yield


@contextlib.contextmanager
def recording(
    recorder: Recorder,
    tracer: Tracer,
    resolver: GuardResolver,
    raised: list[Interruption],
    entry: types.FrameType,
    model: object,
    is_export: bool = True,
) -> Iterator[None]:
    """Around one attempt, which calls the program from the frame `entry`. Modules are named from `model`."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    with (
        _without_collection(),
        _setting(active, tracer),
        _setting(interruptions.raised, raised),
        _setting(interruptions.entry_frame, entry),
        _setting(interruptions.module_paths, {id(module): path for path, module in modules}),
        recorder.seeds.watched(),
        recorder.fake_env.entered(is_export),
        listening(resolver),
        recorder,
    ):
        yield


def review(
    raised: Sequence[Interruption], resolver: GuardResolver, snapshot: ObjectSnapshot, must_repeat: bool
) -> None:
    """Raises unless the attempt that has just ended can be used."""
    # `raised` forgets a refusal that is dismissed, but a guessed guard still spoils the trace.
    requests = [*resolver.requests, *(each for each in raised if isinstance(each, NeedsConversion))]
    imports = [each for each in raised if isinstance(each, watching.NeedsImport)]
    if must_repeat or requests or imports:
        raise Incomplete(requests, imports, list(snapshot.reached.values()))
    if raised:
        raise raised[-1]


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector runs others' callbacks and finalizers at any point, and those would be traced too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
