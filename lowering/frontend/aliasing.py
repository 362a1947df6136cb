"""Follows views back to the memory that they share, for the few places where that can be observed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from latebind.lowering.frontend import complex_values, traced_sizes
from latebind.lowering.frontend.importer import LAZY_INPUT, Importer, NodeRule, is_lazy_input
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Load, Var, indices_of
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value
from latebind.lowering.torch_private import OpOverload

aten = torch.ops.aten


class Aliasing:
    def __init__(self, importer: Importer) -> None:
        self.importer, self.b = importer, importer.b

    def view_chain(self, node: fx.Node) -> list[fx.Node]:
        """The tensor whose memory `node` is a view of, and then the views that lead to `node`."""
        chain = [node]
        while chain[0] not in self.importer.in_aten and _is_view(chain[0]):
            source = chain[0].args[0]
            assert isinstance(source, fx.Node)
            chain.insert(0, source)
        return chain

    def in_traced_layout(self, node: fx.Node) -> Value:
        """The node's tensor in memory of its own, laid out as in eager."""
        value = self.importer.env[node]
        if node in self.importer.in_aten or not (
            self.importer.is_native(value) or self.importer.is_complex(value)
        ):
            return value
        if node.op == "placeholder" and node not in self.importer.inlined_params:
            return value
        order = traced_sizes.traced_order(node.meta["val"]) if "val" in node.meta else None
        return self.b.once(("traced layout", node, value), lambda: complex_values.copy(self.b, value, order))

    def as_strided(self, node: fx.Node) -> None:
        """Unlike every other operator, `as_strided` sees the memory behind its argument."""
        importer, b = self.importer, self.b
        source: Any = node.args[0]
        if is_lazy_input(source):
            importer.fall_back(node, LAZY_INPUT)
            return
        base_node = self.view_chain(source)[0]
        shape, strides, *given = importer.fetch([*node.args[1:], node.kwargs.get("storage_offset")])
        start = self._storage_offset(source) if given[0] is None else given[0]
        base_start = importer.traced.size(base_node.meta["val"].storage_offset())
        if start is None or base_start is None or not importer.is_native(source.meta["val"]):
            importer.fall_back(node, "its place in memory is not known")
            return
        base, start = self.in_traced_layout(base_node), sizes.size(start - base_start)
        shape, strides = [b.extent(extent) for extent in shape], [b.extent(stride) for stride in strides]
        if base_node.op != "placeholder":  # An input may be a window on more memory, which tracing checked.
            end = scalar.lift(start + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)))
            inside = (scalar.lift(start) >= 0) & (end < base.numel)
            b.check(inside | scalar.eq(sizes.product(shape), 0), "as_strided reaches outside its tensor")
        importer.env[node] = importer.conform(b.view(base, shape, strides, start), node.meta["val"])

    def as_view(self, base: fx.Node, views: Sequence[fx.Node]) -> Value | None:
        """Lowers the views again, on the base in its final memory, and reads strides off the result."""
        importer = self.importer
        outer, importer.env = importer.env, importer.env.new_child({base: self.in_traced_layout(base)})
        for view in views:
            if view.target is aten.copy_.default:
                importer.env[view] = importer.env[base]
            else:
                importer.run(view)
        value, importer.env = importer.env[views[-1]], outer
        if not isinstance(value.formula, Load):
            return value if value.strides is not None else None
        source, indices = value.formula.value, value.formula.indices
        if source.strides is None:  # A conjugate is computed, though it is a view in eager.
            return None
        position = positions.address(indices, source.strides)
        terms, start = positions.split(position)
        if not all(isinstance(atom, Var) for atom in terms):
            return None
        strides = [
            terms.get(index, sizes.ZERO) if isinstance(index, Var) else importer.traced.stride(traced) or 1
            for index, traced in zip(indices_of(value.shape), views[-1].meta["val"].stride(), strict=True)
        ]
        return self.b.view(source, value.shape, [*map(sizes.size, strides)], start)

    def _storage_offset(self, node: fx.Node) -> Size | None:
        if (known := self.importer.traced.size(node.meta["val"].storage_offset())) is not None:
            return known
        base, *views = self.view_chain(node)
        base_start = self.importer.traced.size(base.meta["val"].storage_offset())
        view = self.as_view(base, views) if views else None
        definition = next((op for op in reversed(self.b.block.ops) if view in op.results), None)
        if base_start is None or not isinstance(definition, ir.View):
            return None
        return base_start + definition.start

    def layout_query(self, node: fx.Node) -> None:
        """Answers `stride` and `storage_offset` as eager would, however we lay the tensor out."""
        importer, traced = self.importer, node.meta["val"]
        source: Any = node.args[0]
        answer = importer.traced.size(traced)
        if answer is None and node.target is aten.sym_storage_offset.default:
            answer = self._storage_offset(source)
        if answer is None:
            importer.fall_back(node, "it asks how a tensor lies in memory")
        else:
            importer.env[node] = importer.conform(answer, traced)


# The operators whose result depends on where their argument lies in memory.
LAYOUT_RULES: dict[Any, NodeRule] = {
    aten.as_strided.default: lambda importer, node: Aliasing(importer).as_strided(node),
    aten.sym_stride.int: lambda importer, node: Aliasing(importer).layout_query(node),
    aten.sym_storage_offset.default: lambda importer, node: Aliasing(importer).layout_query(node),
}


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and _is_view(node.args[0])
    if node.target is aten.copy_.default:
        return True
    return isinstance(node.target, OpOverload) and node.target.is_view
