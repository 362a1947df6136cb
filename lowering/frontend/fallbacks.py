"""Builds the call of an operator that runs in ATen."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from latebind.lowering.frontend import complex_values, traced_sizes
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import RULES
from latebind.lowering.frontend.traced_sizes import TracedSizes
from latebind.lowering.tensor_ir import dtypes, ir, scalar, sizes
from latebind.lowering.tensor_ir.printer import operator_name
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import CPU, Value, dense_strides, same_strides
from latebind.lowering.torch_private import OpOverload, schema

_WHOLE_CALL = "latebind.eager_call"
_NUMBER_DTYPES = (
    (bool | torch.SymBool, torch.bool),
    (int | torch.SymInt, torch.int64),
    (float | torch.SymFloat, torch.float64),
)


def operand(b: Builder, value: Any, traced: Any) -> Any:
    """An argument as ATen gets it: tensors lie in memory as they did while tracing."""
    if sizes.is_size(value):
        return scalar.lift(value)
    if isinstance(value, Value) and value.dtype in dtypes.NAMES and isinstance(traced, torch.Tensor):
        order = traced_sizes.traced_order(traced)
        return value if order is None and value.strides is not None else b.dense(value, order)
    if isinstance(value, Value) and value.dtype in dtypes.COMPLEX and isinstance(traced, torch.Tensor):
        order = traced_sizes.traced_order(traced)
        if order is not None and not same_strides(
            value.shape, value.strides or (), dense_strides(value.shape, order)
        ):
            return complex_values.copy(b, value, order)
    return value


def build(b: Builder, known: TracedSizes, node: fx.Node, args: Any, kwargs: Any, reason: str) -> Any:
    """Adds the fallback, and returns its results in the structure that they were traced in."""
    tensors: list[Value] = []
    symbols: list[Symbol] = []

    def fresh(prefix: str) -> Size:
        symbols.append(b.symbol(prefix=prefix))
        return symbols[-1]

    def extent(traced: int | torch.SymInt) -> Size:
        size = known.size(traced)
        if size is not None and size.free_symbols.isdisjoint(symbols):
            return b.extent(size)
        if size is None or not isinstance(size, Symbol):
            known.bind(traced, size := fresh("u"))
        return size

    def result(traced: Any) -> Value | None:
        if isinstance(traced, torch.Tensor):
            shape, order = tuple(map(extent, traced.shape)), traced_sizes.traced_order(traced)
            strides = tuple(fresh("s") for _ in shape) if order is None else dense_strides(shape, order)
            tensors.append(Value(traced.dtype, shape, traced.device, strides))
        elif dtype := next((dtype for kind, dtype in _NUMBER_DTYPES if isinstance(traced, kind)), None):
            tensors.append(Value(dtype, (), CPU, ()))
        else:
            return None
        return tensors[-1]

    def number(value: Value | None, traced: Any) -> Any:
        if value is None or isinstance(traced, torch.Tensor):
            return value
        read = RULES["aten::item"].lower(b, value)
        if isinstance(traced, torch.SymInt) and known.size(traced) is None:
            known.bind(traced, sizes.size(read))
        return read

    traced = node.meta.get("val")
    results = ir.map_leaves(result, traced)
    target: Any = node.target
    if operator_name(target).startswith(_WHOLE_CALL):
        reason = "PyTorch cannot trace it without the value of a size that depends on data"
    b.add(ir.Fallback([*tensors, *symbols], target, args, kwargs, reason, _is_impure(target, tensors)))
    traced_leaves = ir.leaves(traced)
    return ir.map_leaves(lambda value: number(value, next(traced_leaves)), results)


def _is_impure(target: Any, results: list[Value]) -> bool:
    """Whether the operator must run even if nothing reads its results."""
    if not results or not isinstance(target, OpOverload):
        return True
    return schema(target).is_mutable or torch.Tag.nondeterministic_seeded in target.tags


def name_of(op: ir.Fallback) -> str:
    """A call that capture kept whole goes by the name of the user's function."""
    name = operator_name(op.target)
    if not name.startswith(_WHOLE_CALL):
        return name
    function = op.args[0].partition("#")[0]
    return f"the gradient of {function}" if "backward" in name else function


def listed(program: ir.Program, predicate: str = "") -> list[str]:
    """For an error: each fallback's name, then `predicate`, its reason and its source line."""
    entries = (
        f"{name_of(op)}{predicate}, because {op.reason}:\n"
        + (op.location.describe() if op.location else "  (no source line)")
        for op in ir.all_ops(program.body)
        if isinstance(op, ir.Fallback)
    )
    return list(dict.fromkeys(entries))
