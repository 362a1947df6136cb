"""Checks each tensor that a compiled ATen graph is about to read, and converts those that are not plain."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from latebind._boundary import dense
from latebind._eager import EagerPolicy, first_location, in_aten
from latebind._torch_private import tensor_kinds
from latebind.lowering.errors import Location
from latebind.lowering.frontend.traced_sizes import traced_order
from latebind.lowering.frontend.whole_graph import is_effect_token

aten = torch.ops.aten
Run = Callable[[Sequence[Any]], list[Any]]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_READ_NO_ELEMENT = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)


@dataclass(frozen=True)
class _Input:
    """A tensor that the graph reads, as it was traced. Sizes and strides are None if they vary."""

    position: int
    dtype: torch.dtype
    device: torch.device
    is_conj: bool
    is_neg: bool
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None
    # The dimensions from the outermost in memory to the innermost, if there are no gaps.
    order: tuple[int, ...] | None
    is_written: bool
    location: Location | None

    @functools.cached_property
    def _was_plain(self) -> bool:
        is_contiguous = self.order is not None and list(self.order) == sorted(self.order)
        return is_contiguous and self.device.type == "cpu" and not (self.is_conj or self.is_neg)

    def is_plainly(self, x: Tensor) -> bool:
        """The quick test, which most of a backward pass's tensors pass."""
        if not (self._was_plain and dense.is_plain(x, self.dtype)) or tensor_kinds.may_have_tangents():
            return False
        return x.dim() == len(self.order or ()) and self.shape in (None, x.shape)

    def matches_layout(self, x: Tensor) -> bool:
        if x.stride() == self.strides:
            return True
        if self.order == tuple(range(x.dim())):
            return x.is_contiguous()
        if self.order is not None:
            return x.permute(self.order).is_contiguous()
        # Compiled code checks the strides that vary for itself.
        return self.strides is None


class CheckedCall:
    """Calls compiled code on plain dense memory, or else the graph itself in ATen.

    With `is_guarded`, Dynamo has checked that each argument is of the kind and layout that the first
    call's was, so later calls need only see that its memory is still there. Nothing guards a backward pass:
    its gradients come from any formula, and its saved tensors through any hook.
    """

    def __init__(self, run: Run, graph: GraphModule, is_guarded: bool, eager: EagerPolicy) -> None:
        self._run, self._graph, self._is_guarded, self._eager = run, graph, is_guarded, eager
        placeholders = enumerate(graph.graph.find_nodes(op="placeholder"))
        self._inputs = [_traced_input(position, node) for position, node in placeholders if _is_read(node)]
        self._are_known_plain = False

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        if not self._are_known_plain:
            return self._convert_and_call(arguments)
        for traced in self._inputs:
            x = arguments[traced.position]
            if x.untyped_storage().nbytes() < x.nbytes:
                _require_memory(x, traced)
        return self._run(arguments)

    def _convert_and_call(self, arguments: Sequence[Any]) -> list[Any]:
        unusual = [traced for traced in self._inputs if not traced.is_plainly(arguments[traced.position])]
        with tensor_kinds.without_overrides():
            obstacles = (_obstacle(arguments[traced.position], traced) for traced in unusual)
            obstacle = next(filter(None, obstacles), None)
        if obstacle is not None:
            self._eager.report("call", f"it was given {obstacle}.", first_location(self._graph))
            return self._run_in_aten(arguments)
        converted = list(arguments)
        with tensor_kinds.without_overrides():
            for traced in unusual:
                converted[traced.position] = _plain(arguments[traced.position], traced)
        self._are_known_plain = self._is_guarded and all(map(operator.is_, converted, arguments))
        return self._run(converted)

    @functools.cached_property
    def _run_in_aten(self) -> Run:
        return in_aten(self._graph)


def _is_read(node: Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), Tensor) and not is_effect_token(node)
    return is_tensor and any(user.target not in _READ_NO_ELEMENT for user in node.users)


def _traced_input(position: int, node: Node) -> _Input:
    fake = node.meta["val"]
    is_static = all(isinstance(number, int) for number in (*fake.shape, *fake.stride()))
    return _Input(
        position,
        fake.dtype,
        fake.device,
        fake.is_conj(),
        fake.is_neg(),
        shape=tuple(fake.shape) if is_static else None,
        strides=fake.stride() if is_static else None,
        order=traced_order(fake),
        is_written=any(user.target is aten.copy_.default and user.args[0] is node for user in node.users),
        location=Location.from_stack_trace(next(iter(node.users)).meta.get("stack_trace")),
    )


def _obstacle(x: Tensor, traced: _Input) -> str | None:
    """What keeps native code from reading this tensor, or a copy of it."""
    if kind := dense.special_kind(x):
        return kind
    if x.dtype != traced.dtype or x.device != traced.device or traced.shape not in (None, x.shape):
        return "a tensor of another dtype, device or shape than was traced"
    _require_memory(x, traced)
    can_copy = traced.order is not None and not (traced.is_written or traced.is_conj or traced.is_neg)
    return None if can_copy or _is_as_traced(x, traced) else "a tensor in another layout than was traced"


def _is_as_traced(x: Tensor, traced: _Input) -> bool:
    has_same_bits = x.is_conj() == traced.is_conj and x.is_neg() == traced.is_neg
    return has_same_bits and not tensor_kinds.is_zero_tensor(x) and traced.matches_layout(x)


def _plain(x: Tensor, traced: _Input) -> Tensor:
    if _is_as_traced(x, traced):
        return x if type(x) in PLAIN_TYPES else x.as_subclass(Tensor)
    copy = torch.empty_permuted(x.shape, traced.order or (), dtype=x.dtype, device=x.device)
    return copy.copy_(x.detach())


def _require_memory(x: Tensor, traced: _Input) -> None:
    if problem := dense.missing_memory(x):
        where = f"\n{traced.location.describe()}" if traced.location else ""
        raise RuntimeError(f"latebind cannot read {problem}.{where}")
