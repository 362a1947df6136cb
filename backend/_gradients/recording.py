"""Records, beside the graph, what its gradient depends on: whole operators, and where gradients stop.

The recorder decomposes an operator, but the gradient of the parts may differ from the operator's own, as
that of a norm does at 0. So the results of such a call pass through `alias` nodes that name it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private import autograd_state
from latebind._torch_private.schemas import OpOverload
from latebind._torch_private.symbols import tree_leaves, tree_map
from latebind._tracer.graphs import CallCheck
from latebind._tracer.interruptions import Refusal, current_location
from latebind._tracer.pruning import subgraphs
from latebind._tracer.recorder import Recorder
from latebind._tracer.region_tracer import RegionTracer
from latebind.lowering.errors import Location

aten = torch.ops.aten
# Keys of a node's `meta`.
CALL, IN_CHECKPOINT = "latebind_call", "latebind_in_checkpoint"


@dataclass(frozen=True, eq=False)
class Call:
    """What autograd takes for one step. Nodes stand for its tensors."""

    # An operator, or the context of a `torch.autograd.Function`.
    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence[Any]
    has_one_result: bool

    @property
    def operands(self) -> list[fx.Node]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, fx.Node)]


@dataclass(eq=False)
class Saved:
    """A tensor that a `torch.autograd.Function` keeps for its backward."""

    node: fx.Node


def has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class GradientRecorder(Recorder):
    def __init__(self, check_call: CallCheck, follows_gradients: bool) -> None:
        super().__init__(check_call)
        self.follows_gradients = follows_gradients
        self.has_missed_gradient = False  # whether autograd has followed a call that this has not
        self._follows_nothing = not follows_gradients
        self.has_met_source = False  # an input that requires a gradient
        # What a tensor held before and after a write that autograd did not see, and that write's line.
        self.hidden_writes: list[tuple[fx.Node, Location | None]] = []
        self._open_functions = 0
        self._answer: tuple[OpOverload, Any] | None = None

    def _like_input(self, real: Tensor, shape: Sequence[Any]) -> Tensor:
        return self.as_autograd_sees(real, super()._like_input(real, shape))

    def as_autograd_sees(self, real: Tensor, fake: Tensor) -> Tensor:
        self.has_met_source |= real.requires_grad
        if real.requires_grad:
            return fake.requires_grad_() if real.is_leaf else self.with_history(fake)
        return fake

    def with_history(self, fake: Tensor) -> Tensor:
        """Makes it require a gradient. Unlike a leaf, it may then be written to."""
        with self.fake_env.unrecorded(), torch.enable_grad():
            return _with_history(fake, torch.empty((), requires_grad=True))

    @contextlib.contextmanager
    def not_following(self) -> Iterator[None]:
        before, self.follows_gradients = self.follows_gradients, False
        try:
            yield
        finally:
            self.follows_gradients = before

    # Operators

    def _apply(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._answer is not None and self._answer[0] is op:
            (_, result), self._answer = self._answer, None
            return result
        if self._follows_nothing and torch.is_grad_enabled():
            self.has_missed_gradient |= any(
                isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(args)
            )
        if not self.follows_gradients:
            return super()._apply(op, args, kwargs)
        is_followed = torch.is_grad_enabled() or self._is_custom_operator_with_formula(args)
        if op is aten.detach.default:  # PyTorch also calls it on what a factory has made.
            return (
                self._record(op, args, kwargs) if args[0].requires_grad else super()._apply(op, args, kwargs)
            )
        if op.is_view:
            if has_gradient(args[0]) and not is_followed:
                args = (self._record(aten.detach.default, args[:1], {}), *args[1:])
            return super()._apply(op, args, kwargs)
        args = tree_map(self._as_operand, args)
        with self.not_following():
            result = super()._apply(op, args, kwargs)
        if not is_followed:
            for tensor in filter(has_gradient, tree_leaves(result)):
                self._pass_through(aten.detach.default, tensor)
        elif op in self._decompositions and any(map(has_gradient, tree_leaves(result))):
            self._note_call(op, self._nodes(args), self._nodes(kwargs), result)
        return result

    def _as_operand(self, value: Any) -> Any:
        """A write through another tensor may have given its memory a gradient that it does not share."""
        if has_gradient(value) and not value.requires_grad and self.view_of(value).memory.was_written:
            return self._record(aten.detach.default, [value], {})
        return value

    def _is_custom_operator_with_formula(self, args: Sequence[Any]) -> bool:
        """For a call with grad mode off. Refuses one in an `autograd.Function` that was not seen to start."""
        if self._open_functions or not autograd_state.is_inside_function():
            return False
        if autograd_state.is_inside_operator_formula():
            return True
        if any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(args)):
            raise Refusal("cannot differentiate this autograd.Function.", "Call its `apply` by that name.")
        return False

    def _nodes(self, values: Any) -> Any:
        return tree_map(lambda x: self.graphs.local(self.node_of(x)) if isinstance(x, Tensor) else x, values)

    def _pass_through(self, op: OpOverload, tensor: Tensor) -> fx.Node:
        node = self.graphs.call(op, [self.node_of(tensor)], tensor)
        self.view_of(tensor).memory.contents = node
        return node

    def _note_call(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        values = result if isinstance(result, tuple | list) else [result]
        nodes = [self._pass_through(aten.alias.default, x) if isinstance(x, Tensor) else x for x in values]
        call = Call(target, args, kwargs, nodes, values is not result)
        for node in nodes:
            if isinstance(node, fx.Node):
                node.meta[CALL] = call

    def overwrite(self, target: Tensor, new: Tensor) -> None:
        if self.follows_gradients and (not torch.is_grad_enabled() or self._is_detached(target)):
            nodes = self.view_of(target).memory.contents, self.node_of(new)
            self.hidden_writes += [(node, current_location()) for node in nodes if isinstance(node, fx.Node)]
        super().overwrite(target, new)

    def _is_detached(self, tensor: Tensor) -> bool:
        view = self.view_of(tensor)
        while view.parent is not None and view.op is not aten.detach.default:
            view = view.parent
        return view.parent is not None

    def replay(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """Shows autograd a call whose result the graph has already."""
        self._answer = op, result
        try:
            with torch.enable_grad():
                return op(*args, **kwargs)
        finally:
            self._answer = None

    def tensor_for(self, node: fx.Node) -> Tensor:
        """A new tensor that holds the node, and has no history."""
        with self.fake_env.unrecorded():
            return self.track(node.meta["val"].detach(), node)

    # What the program says about its own gradient

    def apply_function(
        self, apply: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Calls a `torch.autograd.Function`, whose own backward is traced later."""
        args = [self.fake(x) for x in args]
        if any(isinstance(x, Tensor) for x in kwargs.values()):
            raise Refusal("cannot differentiate an autograd.Function that takes a tensor by keyword.", "")
        is_followed = self.follows_gradients and torch.is_grad_enabled()
        operands = [self._nodes(x) if is_followed and isinstance(x, Tensor) else None for x in args]
        self._open_functions += 1
        try:
            if not is_followed:
                return apply(*args, **kwargs)
            with torch.autograd.graph.saved_tensors_hooks(self._save, self.load):
                result = apply(*args, **kwargs)
        finally:
            self._open_functions -= 1
        tensors = [x for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, Tensor)]
        context = next((x.grad_fn for x in tensors if x.grad_fn is not None), None)
        if context is not None:
            if any(x is operand for x in tensors for operand in args):
                raise Refusal("cannot differentiate an autograd.Function that works in place.", "")
            for name, value in vars(context).items():
                vars(context)[name] = tree_map(self._save, value)
            for tensor in tensors:
                self.track(tensor, self.node_of(tensor))
            self._note_call(context, operands, {}, result)
        return result

    def _save(self, value: Any) -> Any:
        return Saved(self._nodes(value)) if isinstance(value, Tensor) else value

    def load(self, value: Any) -> Any:
        return self.tensor_for(value.node) if isinstance(value, Saved) else value

    def checkpoint(self, function: Callable[[], Any]) -> Any:
        """Calls it, and marks its intermediate results as ones that backward should compute again."""
        graph = self.graphs.region.graph
        earlier = set(graph.nodes)
        result = function()
        kept = {self.node_of(x) for x in tree_leaves(result) if isinstance(x, Tensor)}
        pending = [node for node in graph.nodes if node not in earlier and node not in kept]
        while pending:
            node = pending.pop()
            node.meta[IN_CHECKPOINT] = node.op != "placeholder"
            pending += [inner for subgraph in subgraphs(node) for inner in subgraph.nodes]
        return result


class _Unknown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


_with_history = _Unknown.apply


class GradientTracer(RegionTracer):
    """Whether a region's result requires a gradient may depend on the path, so all of them are said to."""

    def __init__(self, recorder: GradientRecorder) -> None:
        super().__init__(recorder)
        self.recorder = recorder

    def bind(self, node: fx.Node) -> Tensor:
        tensor, recorder = super().bind(node), self.recorder
        may_need = recorder.follows_gradients and recorder.has_met_source and has_gradient(tensor)
        return recorder.with_history(tensor) if may_need else tensor

    def in_new_memory(self, tensor: Tensor) -> Tensor:
        twin = super().in_new_memory(tensor)
        return self.recorder.with_history(twin) if tensor.requires_grad else twin
