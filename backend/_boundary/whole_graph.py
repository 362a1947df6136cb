"""Catches the calls that Dynamo's guards let through although the traced graph does not describe them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import GraphModule

from latebind._boundary import dense
from latebind._boundary.arguments import PLAIN_TYPES
from latebind._eager import EagerPolicy, first_location
from latebind._torch_private.tensor_kinds import inner_tensors, may_have_tangents


class _Overlap(NamedTuple):
    positions: tuple[int, int]
    storage_offsets: tuple[int, int]
    shares_storage: bool


def checked_graph_call(
    compiled: Callable[..., Any],
    graph: GraphModule,
    example_inputs: Sequence[Any],
    written: Collection[int],
    eager: EagerPolicy,
) -> Callable[..., Any]:
    """Calls `compiled`, or Dynamo's own `graph` for dual tensors and for writes to overlapping arguments.

    `written` are the positions of the arguments that the graph updates in place.
    """
    # AOTAutograd compiles for the overlaps that it can see, which are those within one storage.
    traced_overlaps = {each for each in overlaps(example_inputs, written) if each.shares_storage}

    def run_in_eager(arguments: Sequence[Any], reason: str) -> Any:
        eager.report("call", reason, first_location(graph))
        return graph(*arguments)

    def call(*arguments: Any) -> Any:
        if may_have_tangents() and any(map(_has_tangent, arguments)):
            return run_in_eager(arguments, "it was given a dual tensor of forward-mode differentiation.")
        if written and not overlaps(arguments, written) <= traced_overlaps:
            return run_in_eager(arguments, "it writes to an argument that overlaps another.")
        return compiled(*arguments)

    return call


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def overlaps(arguments: Sequence[Any], written: Collection[int]) -> set[_Overlap]:
    """Each pair of tensors whose elements meet, and of which one is written."""
    if not written:
        return set()
    spans = []
    for position, argument in enumerate(arguments):
        for x in (argument,) if type(argument) in PLAIN_TYPES else inner_tensors(argument):
            storage = x.untyped_storage()
            if start := storage.data_ptr():
                spans.append((start, start + storage.nbytes(), position, x))
    spans.sort(key=operator.itemgetter(0))
    found = set()
    for index, (_, end, position, x) in enumerate(spans):
        for later in range(index + 1, len(spans)):
            other_start, _, other_position, other = spans[later]
            if other_start >= end:
                break
            if (position in written or other_position in written) and dense.overlap(x, other):
                offsets = int(x.storage_offset()), int(other.storage_offset())
                is_shared = x.untyped_storage() is other.untyped_storage()
                found.add(_Overlap((position, other_position), offsets, is_shared))
    return found
