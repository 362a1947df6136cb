"""`latebind_branch` and `latebind_loop`, the higher-order operators of an exported program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.region_operator import RegionOperator
from latebind._torch_private.symbols import Size, new_size


def _branch(condition: bool, then: Any, otherwise: Any, *operands: Any) -> tuple[Tensor, ...]:
    """Unlike `cond`, a branch may return its operands, and the two may return different sizes."""
    return (then if condition else otherwise)(*operands)


def _loop(condition: bool, body: Any, count: int, *operands: Any) -> tuple[Tensor, ...]:
    """Carries the first `count` operands, whose sizes may change. The body returns them and the condition."""
    carried = list(operands[:count])
    while condition:
        *carried, condition = body(*carried, *operands[count:])
    return tuple(carried)


def _traced_values(subgraph: fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """Its parameters and its results, as export traced them."""
    results: Any = subgraph.graph.output_node().args[0]
    params = subgraph.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in params], [node.meta["val"] for node in results]


def _sizes_by_formula(params: Sequence[Any], operands: Sequence[Any]) -> dict[Any, Size]:
    sizes: dict[Any, Size] = {}
    for param, operand in zip(params, operands, strict=True):
        if isinstance(param, Tensor):
            sizes.update(zip(map(formula, param.shape), operand.shape, strict=True))
        elif isinstance(param, torch.SymInt):
            sizes[formula(param)] = operand
    return sizes


def _like_both(first: Tensor, second: Tensor, known: dict[Any, Size]) -> Tensor:
    """A size that is neither constant nor an operand's, or that differs between the two, is new."""

    def size(a: Size, b: Size) -> Size:
        if formula(a) != formula(b):
            return new_size()
        if isinstance(a, int):
            return a
        return known[formula(a)] if formula(a) in known else new_size()

    return torch.empty(list(map(size, first.shape, second.shape)), dtype=first.dtype, device=first.device)


def _fake_branch(condition: Any, then: Any, otherwise: Any, *operands: Any) -> tuple[Tensor, ...]:
    (params, firsts), (_, seconds) = _traced_values(then), _traced_values(otherwise)
    known = _sizes_by_formula(params, operands)
    return tuple(_like_both(a, b, known) for a, b in zip(firsts, seconds, strict=True))


def _fake_loop(condition: Any, body: Any, count: int, *operands: Any) -> tuple[Tensor, ...]:
    params, results = _traced_values(body)
    known = _sizes_by_formula(params, operands)
    return tuple(_like_both(params[n], results[n], known) for n in range(count))


BRANCH = RegionOperator("latebind_branch", _branch, _fake_branch)
LOOP = RegionOperator("latebind_loop", _loop, _fake_loop)
