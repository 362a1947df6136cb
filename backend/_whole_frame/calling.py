"""Runs a traced frame's compiled graphs, as one step of autograd if they have a gradient."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._eager import EagerPolicy, summary_of
from latebind._torch_private import autograd_state
from latebind._torch_private.aot import Compiled
from latebind._torch_private.direct_call import mark_dynamic
from latebind._whole_frame.outputs import Graphs
from latebind._whole_frame.rebuilding import Scope
from latebind._whole_frame.tracing import TracedFrame
from latebind.lowering.errors import CompileError

Run = Callable[[Sequence[Any]], list[Any]]


class CompiledFrame:
    """Dynamo asks `applies` before each call, and then `run` takes the place of the function's code."""

    def __init__(
        self, traced: TracedFrame, forward: Compiled, backward: Compiled | None, policy: EagerPolicy
    ) -> None:
        graphs = traced.graphs
        self._policy, self._in_eager = policy, traced.in_eager
        self._guard, self._writes, self._result = traced.guard, traced.writes, traced.result
        self._with_gaps, self._floats = graphs.with_gaps, graphs.floats
        self._updated, self._assigned = graphs.updated, graphs.assigned
        self._run, self._has_gradient = _as_written(forward), backward is not None
        if traced.in_eager is not None:
            self._run = _marking_failures(self._run)
        if backward is not None:
            self._run = _with_gradient(graphs, self._run, torch.compiler.disable(_as_written(backward)))
        results: Any = graphs.forward.graph.output_node().args[0]
        shapes = [getattr(node.meta["val"], "shape", ()) for node in results[: graphs.count]]
        varying = [{dim for dim, size in enumerate(shape) if not isinstance(size, int)} for shape in shapes]
        self._varying = [(n, dims) for n, dims in enumerate(varying) if dims]
        self._checked = threading.local()  # what the guard found, for the call that follows it

    def applies(self, variables: Mapping[str, Any]) -> str | None:
        """None if it does, or else what has changed."""
        found = self._guard(variables)
        self._checked.found = None if isinstance(found, str) else found
        return found if isinstance(found, str) else None

    def run(self, variables: Mapping[str, Any], cells: Sequence[Any]) -> Any:
        grad_mode = torch.is_grad_enabled()
        if grad_mode or not self._has_gradient:
            return self._call(variables, cells, grad_mode)
        with torch.enable_grad():  # The function turns it on itself.
            return self._call(variables, cells, grad_mode)

    def _call(self, variables: Mapping[str, Any], cells: Sequence[Any], grad_mode: bool) -> Any:
        found, self._checked.found = getattr(self._checked, "found", None) or self._guard(variables), None
        if isinstance(found, str):
            raise RuntimeError(f"latebind was told to skip its guards, but {found} has changed.")
        given, objects = found
        inputs = given.copy()
        for n in self._with_gaps:
            inputs[n] = inputs[n].contiguous()
        for n in self._floats:
            inputs[n] = torch.tensor(inputs[n], dtype=torch.float64, device="cpu")
        try:
            results = self._run(inputs)
        except _Failure as error:
            failure = str(error)
        else:
            return self._finish(given, Scope(results, objects, cells))
        assert self._in_eager is not None
        # Eager raises the program's own exception, with its message, after the writes that come before it.
        with torch.set_grad_enabled(grad_mode):
            result = self._in_eager(variables, cells)
        self._policy.report("call", f"its graph failed with {failure}", None)
        return result

    def _finish(self, given: Sequence[Any], scope: Scope) -> Any:
        results = scope.results
        if self._updated:
            torch.autograd.graph.increment_version([given[n] for n in self._updated])
        for n, result in self._assigned.items():
            with torch.set_grad_enabled(results[result].requires_grad):
                given[n].copy_(results[result])
        for n, dims in self._varying:
            mark_dynamic(results[n], dims)
        for write in self._writes:
            write(scope)
        return self._result(scope)


class _Failure(Exception):
    """The forward graph has rejected its data."""


def _marking_failures(forward: Run) -> Run:
    def run(arguments: Sequence[Any]) -> list[Any]:
        try:
            return forward(arguments)
        except (MemoryError, torch.OutOfMemoryError, CompileError, Warning):
            raise
        except Exception as error:
            raise _Failure(summary_of(error)) from error

    return run


def _as_written(compiled: Compiled) -> Run:
    """The graph has its casts and its gradient already, so an operator that runs in ATen must add none."""
    if compiled.is_native:
        return compiled.run

    def run(arguments: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), autograd_state.without_autocast():
            return compiled.run(arguments)

    return run


def _with_gradient(graphs: Graphs, forward: Run, backward: Run) -> Run:
    count, sources, differentiable = graphs.count, graphs.sources, graphs.differentiable

    class CompiledControlFlow(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, inputs: Sequence[Any], *with_gradient: Tensor) -> tuple[Any, ...]:
            outputs = forward(inputs)
            # Autograd forbids a write to a view that a function returns.
            results = [x.detach() if isinstance(x, Tensor) else x for x in outputs[:count]]
            saved = outputs[count:]
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
            ctx.numbers = [None if isinstance(x, Tensor) else x for x in saved]
            others = (x for n, x in enumerate(results) if n not in differentiable)
            ctx.mark_non_differentiable(*(x for x in others if isinstance(x, Tensor)))
            ctx.set_materialize_grads(False)
            ctx.kinds = [(results[n].shape, results[n].dtype, results[n].device) for n in differentiable]
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
            given = [incoming[n] for n in differentiable]
            if all(each is None for each in given):  # A later call took a path that did not use the results.
                return (None,) * len(ctx.needs_input_grad)
            arguments = [
                torch.zeros(shape, dtype=dtype, device=device) if each is None else each
                for each, (shape, dtype, device) in zip(given, ctx.kinds, strict=True)
            ]
            arguments += [n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
            if torch.is_grad_enabled():
                outputs = _Final.apply(backward, torch.empty((), requires_grad=True), *arguments)
            else:
                outputs = backward(arguments)
            pairs = zip(outputs[: len(sources)], outputs[len(sources) :], strict=True)
            return None, *(gradient if exists else None for gradient, exists in pairs)

    return lambda inputs: list(CompiledControlFlow.apply(inputs, *(inputs[n] for n in sources)))


class _Final(torch.autograd.Function):
    """Under `create_graph=True` the gradients exist, but theirs do not."""

    @staticmethod
    def forward(ctx: Any, backward: Run, source: Tensor, *arguments: Any) -> tuple[Any, ...]:
        return tuple(backward(arguments))

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise RuntimeError("latebind does not support double backward through a compiled graph.")
