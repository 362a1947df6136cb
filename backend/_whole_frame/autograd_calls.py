"""Intercepts `autograd.Function.apply` and `checkpoint`, which no mode is told of."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import Function

from latebind._control_flow.redirection import redirected, reentrant
from latebind._export.ambient.patching import StandIn, methods_replaced, module_namespaces, replace_references
from latebind._gradients.recording import GradientRecorder, GradientTracer
from latebind._torch_private.autograd_state import is_operator_formula, without_saved_tensors_hooks
from latebind._tracer.interface import active

_CHECKPOINT_OPTIONS = ("context_fn", "debug", "determinism_check", "early_stop", "preserve_rng_state")


class _Apply(StandIn):
    __slots__ = ("_apply",)

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tracer := active.get(None), GradientTracer):
            return tracer.recorder.apply_function(self._apply, args, kwargs)
        return self._apply(*args, **kwargs)  # on another thread


class _ApplyMethod:
    def __init__(self) -> None:
        self._method = inspect.getattr_static(Function, "apply")

    def __get__(self, instance: Any, owner: type) -> Any:
        apply = self._method.__get__(instance, owner)
        return apply if active.get(None) is None or is_operator_formula(owner) else _Apply(apply)


def aliases_of_apply(objects: Collection[Any]) -> list[Any]:
    """Such as `quantise = Quantise.apply`."""
    methods = (x for x in objects if type(x) in (types.MethodType, types.BuiltinMethodType))
    owners = (x for x in methods if isinstance(x.__self__, type) and issubclass(x.__self__, Function))
    return [x for x in owners if x.__name__ == "apply"]


@contextlib.contextmanager
def intercepted(recorder: GradientRecorder, reached: Collection[Any]) -> Iterator[None]:
    """`reached` has the objects that an earlier trace of the frame could get at."""

    def checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
        options = {name: x for name, x in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
        has_input = use_reentrant is False or any(isinstance(x, Tensor) and x.requires_grad for x in args)
        with reentrant(), torch.set_grad_enabled(torch.is_grad_enabled() and has_input):
            return recorder.checkpoint(functools.partial(function, *args, **options))

    with contextlib.ExitStack() as stack:
        if aliases := aliases_of_apply(reached):
            stand_ins = {id(each): _Apply(each) for each in aliases}
            holders = replace_references([*module_namespaces(), *reached], stand_ins)
            stack.callback(replace_references, holders, {id(stand_ins[id(x)]): x for x in aliases})
        stack.enter_context(methods_replaced({(Function, "apply"): _ApplyMethod()}))
        stack.enter_context(redirected({torch.utils.checkpoint.checkpoint: checkpoint}))
        # The caller's own hooks, such as those of a checkpoint around it, are for real tensors.
        stack.enter_context(without_saved_tensors_hooks())
        yield
