"""What the recorded graph tells about a test on tensors, whose values are otherwise unknown."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private import tensor_kinds
from latebind._torch_private.schemas import OpOverload
from latebind._torch_private.symbols import is_late
from latebind._tracer.graphs import Graphs

aten = torch.ops.aten
# Given one element, each gives it back.
_KEEPING = (aten.select, aten.slice, aten.reshape, aten.squeeze, aten.unsqueeze, aten.clone, aten.alias)
_KEEPING_TRUTH = (aten.any, aten.all)
# Each as `<` or `==`: whether the operands are swapped, and whether the result is negated.
_COMPARISONS: dict[Any, tuple[str, bool, bool]] = {
    aten.lt: ("<", False, False),
    aten.ge: ("<", False, True),
    aten.gt: ("<", True, False),
    aten.le: ("<", True, True),
    aten.eq: ("==", False, False),
    aten.ne: ("==", False, True),
}
_MOST_NODES, _MOST_ELEMENTS = 32, 1024  # for evaluating while tracing


def comparison_of(graphs: Graphs, node: fx.Node) -> tuple[Any, bool] | None:
    """For a test of two integers: a key that all its spellings share, and whether this one negates it."""
    node = _source_of(graphs, node)
    if _packet(node) not in _COMPARISONS or not _has_one_element(node):
        return None
    relation, is_swapped, is_negated = _COMPARISONS[_packet(node)]
    operands = [_source_of(graphs, x) if isinstance(x, fx.Node) else x for x in node.args]
    if not all(map(_is_integer, operands)):  # NaN is neither less nor greater.
        return None
    return (relation, *(reversed(operands) if is_swapped else operands)), is_negated


def _source_of(graphs: Graphs, node: Any) -> Any:
    node = graphs.outermost(node)
    while _packet(node) in (*_KEEPING, *_KEEPING_TRUTH) and _has_one_element(node):
        source = graphs.outermost(node.args[0])
        if not _has_one_element(source) or source.meta["val"].dtype != node.meta["val"].dtype:
            break
        if _packet(node) in _KEEPING_TRUTH and node.meta["val"].dtype != torch.bool:
            break
        node = source
    return node


def _packet(node: fx.Node) -> Any:
    return node.target.overloadpacket if isinstance(node.target, OpOverload) else None


def _has_one_element(node: fx.Node) -> bool:
    return not is_late(value := node.meta["val"]) and value.numel() == 1


def _is_integer(operand: Any) -> bool:
    value = operand.meta["val"] if isinstance(operand, fx.Node) else operand
    return value.dtype == torch.int64 if isinstance(value, Tensor) else type(value) in (int, torch.SymInt)


def constant_value(graphs: Graphs, node: fx.Node) -> Any:
    """That of a node which a few operators compute from integer constants alone, else None."""
    values: dict[fx.Node, Any] = {}
    entered = set()

    def evaluate(each: Any) -> Any:
        if (each := graphs.outermost(each)) not in values:
            entered.add(each)
            if len(entered) > _MOST_NODES or not _is_exact(each):
                raise LookupError
            args, kwargs = fx.node.map_arg((each.args, each.kwargs), evaluate)
            values[each] = each.target(*args, **kwargs)
        return values[each]

    try:
        with tensor_kinds.real_tensors():
            return evaluate(node)
    except (LookupError, RuntimeError, ArithmeticError):  # The program will raise its own errors.
        return None


def _is_exact(node: fx.Node) -> bool:
    value, target = node.meta.get("val"), node.target
    if not isinstance(target, OpOverload):
        return target in (operator.eq, operator.ne) and all(map(_is_integer, node.args))
    if (
        target.namespace != "aten"
        or "empty" in target.name()
        or torch.Tag.nondeterministic_seeded in target.tags
    ):
        return False
    if not isinstance(value, Tensor):
        return isinstance(value, torch.SymInt)
    is_small = not is_late(value) and value.numel() <= _MOST_ELEMENTS
    return is_small and value.is_cpu and value.dtype in (torch.bool, torch.int32, torch.int64)
