"""Checks that a program is well formed: typed, in SSA form, and with every use dominated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.lowering.library import ROUTINES
from latebind.lowering.tensor_ir import dtypes, ir
from latebind.lowering.tensor_ir.expr import Expr, Guard, Load, Reduce, Require, vars_of, walk
from latebind.lowering.tensor_ir.values import Value, dense_strides, same_strides


class InvalidProgram(AssertionError):
    """A fault in a rule or a pass, never in the user's program."""


def verify(program: ir.Program) -> None:
    _verify_block(program.body, set(ir.input_symbols(program)), set())
    _verify_bounds(program)


def _verify_bounds(program: ir.Program) -> None:
    defined = set(ir.defined_symbols(program))
    for symbol in defined:
        if symbol.upper is not None and (missing := symbol.upper.free_symbols - defined):
            names = sorted(each.name for each in missing)
            raise InvalidProgram(f"the bound of {symbol.name} names {names}, which is not defined")


def _require(holds: Any, op: ir.Op, problem: str) -> None:
    if not holds:
        raise InvalidProgram(f"{type(op).__name__} from {op.location} {problem}")


def _verify_block(block: ir.Block, outer: set[Any], everywhere: set[Any]) -> None:
    visible = outer | set(block.params)
    for op in block.ops:
        _require(
            isinstance(op, ir.Yield) == (op is block.ops[-1]), op, "is out of place: one Yield ends a block"
        )
        _require(visible.issuperset(ir.own_tensors_read(op)), op, "reads a tensor that is not defined there")
        missing = ir.own_symbols_read(op) - visible
        _require(not missing, op, f"reads {sorted(s.name for s in missing)}, which is not defined there")
        _require(everywhere.isdisjoint(op.results), op, "defines something a second time")
        _verify_expressions(op)
        _verify_kind(op)
        for inner in op.blocks:
            _verify_block(inner, visible, everywhere)
        visible.update(op.results)
        everywhere.update(op.results)


def _verify_expressions(op: ir.Op) -> None:
    loops = set(op.vars if isinstance(op, ir.Kernel) else ())
    for root in op.expressions:
        _require(root.free <= loops, op, "uses a loop variable that it does not have")
    for expr in walk(op.expressions):
        if isinstance(expr, Load):
            _require(expr.value.dtype in dtypes.NAMES, op, f"loads from a {expr.value.dtype} tensor")
            _require(_are_indices(expr.indices, expr.value), op, "loads with the wrong indices")
        elif isinstance(expr, Guard | Require | Reduce):
            test = expr.where if isinstance(expr, Reduce) else expr.condition
            _require(test.dtype == torch.bool, op, "has a condition that is not a bool")


def _are_indices(indices: Sequence[Expr], value: Value) -> bool:
    return len(indices) == value.rank and all(index.dtype == torch.int64 for index in indices)


def _kind(item: Any) -> Any:
    return (item.dtype, item.rank) if isinstance(item, Value) else "integer"


def _verify_kind(op: ir.Op) -> None:
    match op:
        case ir.Map():
            for result, body in zip(op.results, op.bodies, strict=True):
                own = vars_of(result.shape)
                _require(body.dtype == dtypes.computed(result.dtype), op, "has a body of the wrong dtype")
                _require(
                    own == op.vars[: len(own)] and body.free <= set(own),
                    op,
                    "has results that share no loops",
                )
        case ir.Scatter():
            _require(_are_indices(op.indices, op.base), op, "stores with the wrong indices")
            _require(
                (op.base.shape, op.base.dtype) == (op.result.shape, op.result.dtype), op, "changes its base"
            )
            _require(
                op.update.dtype == dtypes.computed(op.base.dtype), op, "has an update of the wrong dtype"
            )
        case ir.Extend(base=base):
            grown = [dim for dim in range(base.rank) if base.shape[dim] != op.result.shape[dim]]
            _require(len(grown) == 1, op, "does not grow in one dimension")
            for value in (base, op.result):
                order = [*grown, *(dim for dim in range(base.rank) if dim not in grown)]
                is_laid_out = same_strides(
                    value.shape, value.strides or (), dense_strides(value.shape, order)
                )
                _require(is_laid_out, op, "grows in a dimension that is not the outermost")
        case ir.Filter(predicate=test) | ir.Check(condition=test):
            _require(test.dtype == torch.bool, op, "has a condition that is not a bool")
        case ir.Call():
            _require(op.routine in ROUTINES, op, f"calls the unknown routine {op.routine}")
        case ir.If() | ir.Loop():
            if isinstance(op, ir.Loop):
                handed = [op.initial, op.body.params, op.body.yielded[:-1]]
            else:
                handed = [block.yielded for block in op.blocks]
            expected = [_kind(result) for result in op.results]
            for items in handed:
                _require(
                    [_kind(item) for item in items] == expected, op, "is handed values unlike its results"
                )
