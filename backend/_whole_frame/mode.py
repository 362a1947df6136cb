"""How a trace for `torch.compile` differs from one for export, call by call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from latebind._boundary import dense
from latebind._export.mode import ExportMode
from latebind._gradients.activity import is_region
from latebind._gradients.recording import GradientRecorder, has_gradient
from latebind._torch_private import schemas, tensor_kinds
from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.graphs import CallCheck
from latebind._tracer.pruning import ancestors
from latebind._whole_frame.effects import refusal

_PROPERTIES = vars(Tensor.__base__)
# These act on the autograd graph of one call, which a compiled call does not build.
_REFUSED = {
    Tensor.backward: "calls `backward`",
    torch.autograd.backward: "calls `backward`",
    Tensor.register_hook: "registers a hook on a tensor",
    Tensor.register_post_accumulate_grad_hook: "registers a hook on a tensor",
    Tensor.retain_grad: "calls `retain_grad`",
    Tensor.detach_: "calls `detach_`",
    _PROPERTIES["grad"].__get__: "reads `.grad`",
    _PROPERTIES["grad"].__set__: "sets `.grad`",
    _PROPERTIES["data"].__set__: "assigns to `.data`",
    Tensor.data_ptr: "reads an address",
}
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, _PROPERTIES["requires_grad"].__set__)


def _memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Its dimensions from the outermost in memory to the innermost. None if it has gaps or repeats."""
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


class FrameRecorder(GradientRecorder):
    """Its inputs keep the order that their dimensions have in memory, and so its results have eager's."""

    def __init__(self, check_call: CallCheck, follows_gradients: bool, any_strides: Collection[int]) -> None:
        """`any_strides` has the ids of the inputs that each call is to make contiguous."""
        super().__init__(check_call, follows_gradients)
        self.orders: dict[int, tuple[int, ...] | None] = dict.fromkeys(any_strides)  # by id

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:  # Every process has to make the same calls, in the same order.
            raise refusal("communicates with other processes")
        return super().__torch_dispatch__(op, kinds, args, kwargs)

    def _like_input(self, real: Tensor, shape: Sequence[Any]) -> Tensor:
        with tensor_kinds.real_tensors():
            if dense.is_lazy(real) or real.is_meta or type(real) not in (Tensor, torch.nn.Parameter):
                raise refusal("uses a tensor that is not plain memory")
            order = self.orders.setdefault(id(real), _memory_order(real)) or tuple(range(real.dim()))
        fake = torch.empty_permuted(shape, order, dtype=real.dtype, device=real.device)
        return self.as_autograd_sees(real, fake)


class FrameMode(ExportMode):
    recorder: FrameRecorder

    def __torch_function__(
        self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _REFUSED:
            raise refusal(_REFUSED[func])
        if (
            func in _SET_REQUIRES_GRAD
            and not tensor_kinds.is_transformed(args[0])
            and self._is_input(args[0])
        ):
            raise refusal("sets `requires_grad` of a tensor that it did not make")
        if func is torch.autograd.grad and not any(map(tensor_kinds.is_transformed, tree_leaves(args[:2]))):
            self._check_inner_gradient(*args[:2], **(kwargs or {}))
        if any(is_jagged(x) and not self._is_traced(x) for x in tree_leaves((args, kwargs))):
            raise refusal("is given a jagged tensor")
        return super().__torch_function__(func, kinds, args, kwargs)

    def _call_operator(self, op: schemas.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A custom operator stays whole, with the gradient formula that was registered for it."""
        return NotImplemented

    def _is_traced(self, jagged: Tensor) -> bool:
        return all(map(tensor_kinds.is_placeholder, tensor_kinds.inner_parts(jagged)))

    def _is_input(self, tensor: Tensor) -> bool:
        view = self.recorder.view_of(tensor)
        return view.memory.like is self.recorder.fake(tensor) and view.memory in self.recorder.inputs.values()

    def _check_inner_gradient(self, outputs: Any, inputs: Any, create_graph: bool = False, **_: Any) -> None:
        """Autograd itself follows this one, and it cannot see through a region."""
        if create_graph and self.recorder.follows_gradients:
            raise refusal("takes a gradient with `create_graph=True`")
        graphs, node_of = self.recorder.graphs, self.recorder.node_of
        sources = {graphs.outermost(node_of(x)) for x in tree_leaves(inputs)}
        pending, seen = [node_of(x) for x in tree_leaves(outputs)], set[fx.Node]()
        while pending:
            reached = ancestors(pending, beyond=lambda node: node not in sources) - seen - sources
            seen |= reached
            params = [x for x in reached if x.op == "placeholder" and x.graph is not graphs.root.graph]
            pending = [outer for x in params if (outer := graphs.outermost(x)) is not x]
            carried = (x for x in params if graphs.outermost(x) is x and has_gradient(x.meta["val"]))
            if any(map(is_region, reached)) or any(carried):
                raise refusal("takes a gradient through a branch or a loop on data")
