"""Lowers a whole graph: its inputs, its mutations, and outputs with eager's strides and aliasing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from latebind.lowering.errors import CompileError
from latebind.lowering.frontend import complex_values, traced_sizes
from latebind.lowering.frontend.aliasing import LAYOUT_RULES, Aliasing
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.importer import Importer, is_lazy_input
from latebind.lowering.frontend.tensor_operations import broadcast_to
from latebind.lowering.tensor_ir import expr, ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import CPU, Value, dense_strides
from latebind.lowering.torch_private import formula, is_data_dependent

aten = torch.ops.aten


def lower_graph(
    module: fx.GraphModule,
    constant_inputs: Collection[int] = (),
    native_devices: Collection[str] = ("cpu",),
    missing_routines: Collection[str] = (),
    is_gpu: bool = False,
) -> ir.Program:
    """The IR of a functional ATen graph, which may end by copying into its inputs."""
    importer = Importer(
        frozenset(native_devices), bool(constant_inputs), LAYOUT_RULES, Builder(missing_routines, is_gpu)
    )
    return _Boundary(importer).lower(module, constant_inputs)


class _Boundary:
    def __init__(self, importer: Importer) -> None:
        self.importer, self.b, self.aliasing = importer, importer.b, Aliasing(importer)

    def lower(self, module: fx.GraphModule, constant_inputs: Collection[int]) -> ir.Program:
        importer, b = self.importer, self.b
        placeholders = module.graph.find_nodes(op="placeholder")
        params = self._parameters(placeholders)
        mutations = [
            n for n in module.graph.nodes if n.target is aten.copy_.default and n.args[0] in placeholders
        ]
        for position in constant_inputs:
            if isinstance(params[position], Value):
                params[position].frozen = all(n.args[0] is not placeholders[position] for n in mutations)
        for node in module.graph.nodes:
            if node in mutations:
                importer.env[node] = importer.env[node.args[0]]
            elif node.op in ("get_attr", "call_function"):
                importer.run(node)
        outputs = self._outputs(list(ir.leaves(module.graph.output_node().args[0])), bool(mutations))
        self._stores(mutations)
        b.add(ir.Yield([], outputs))
        # Some integers that a graph is given, such as a jagged dimension's, are not numbers at all.
        read = ir.layout_symbols([p for p in params if isinstance(p, Value)]).union(
            *map(ir.symbols_read, b.block.ops)
        )
        used = [None if isinstance(param, Symbol) and param not in read else param for param in params]
        b.block.params = [*used, *importer.constants]
        return ir.Program(b.block, [tensor.contiguous() for tensor in importer.constants.values()])

    # Inputs

    def _parameters(self, placeholders: Sequence[fx.Node]) -> list[Any]:
        importer, b, known = self.importer, self.b, self.importer.traced
        traced = [None if is_effect_token(node) else node.meta.get("val") for node in placeholders]
        tensors = [value for value in traced if isinstance(value, torch.Tensor)]

        def bind(size: int | torch.SymInt, floor: int | None) -> Size:
            if known.size(size) is None:
                lower = traced_sizes.guarded_minimum(size)
                known.bind(size, symbol := b.symbol(floor if lower is None else lower, prefix="s"))
                if is_data_dependent(size):
                    importer.received_counts.add(symbol)
            return known.size(size)

        # Plain symbols first, so that the sizes written in terms of them stay so.
        extents = [extent for tensor in tensors for extent in tensor.shape]
        for extent in extents:
            if formula(extent).is_Symbol:
                bind(extent, 0)
        params: list[Any] = [None] * len(traced)
        for position, value in enumerate(traced):
            if isinstance(value, torch.SymInt) and known.size(value) is None:
                params[position] = bind(value, None)
                if not is_data_dependent(value):
                    b.integer_arguments.add(params[position])
        for position, (node, value) in enumerate(zip(placeholders, traced, strict=True)):
            if isinstance(value, torch.Tensor):
                if value.layout != torch.strided:
                    raise CompileError(
                        f"latebind cannot take a {value.layout} tensor.", advice="Pass a dense one."
                    )
                shape = tuple(bind(extent, 0) for extent in value.shape)
                params[position] = Value(value.dtype, shape, value.device, self._input_strides(value, shape))
                importer.env[node] = params[position]
            elif isinstance(value, torch.SymFloat | torch.SymBool):
                dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.bool
                params[position] = Value(dtype, (), CPU, ())  # The host passes a number's address.
                importer.env[node] = params[position][()]
            else:
                importer.env[node] = known.size(value) if isinstance(value, torch.SymInt) else value
        return params

    def _input_strides(self, tensor: torch.Tensor, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        if (order := traced_sizes.traced_order(tensor)) is not None:
            return dense_strides(shape, order)
        strides = [self.importer.traced.stride(stride) for stride in tensor.stride()]
        return tuple(self.b.symbol(prefix="s") if stride is None else stride for stride in strides)

    # Outputs

    def _outputs(self, nodes: Sequence[Any], before_stores: bool) -> list[Any]:
        tensors = dict.fromkeys(
            n for n in nodes if isinstance(n, fx.Node) and isinstance(self.importer.env[n], Value)
        )
        sharers = Counter(self.aliasing.view_chain(node)[0] for node in tensors)
        outputs = {node: self._tensor_output(node, sharers) for node in tensors}
        return [
            outputs[node]
            if isinstance(node, fx.Node) and node in outputs
            else self._number(node, before_stores)
            for node in nodes
        ]

    def _number(self, node: Any, before_stores: bool) -> Any:
        value = self.importer.fetch(node)
        if not isinstance(value, Expr | Size | bool | int | float):
            return value
        number = scalar.lift(value)
        if before_stores and expr.loads([number]):
            return self.b.copy(self.b.full((), number.dtype, number))[()]
        return number

    def _tensor_output(self, node: fx.Node, sharers: Counter[fx.Node]) -> Value:
        self.importer.enter(node)
        base, *views = self.aliasing.view_chain(node)
        if not views:
            return self.aliasing.in_traced_layout(base)
        order = traced_sizes.traced_order(node.meta["val"])
        aliased = base.op == "placeholder" or sharers[base] > 1 or base in self.importer.in_aten
        if (aliased or order is None) and (view := self.aliasing.as_view(base, views)) is not None:
            return view if aliased else self._alone_in_memory(self.importer.fetch(node), view)
        return complex_values.copy(self.b, self.importer.fetch(node), order)

    def _alone_in_memory(self, elements: Value, view: Value) -> Value:
        """A small slice keeps eager's strides, but what lies in its gaps is never computed."""
        b, place = self.b, self.b.block.ops[-1]
        if not (isinstance(place, ir.View) and place.result is view and place.source.dtype == view.dtype):
            return view
        strides, room = view.strides or (), place.source.numel
        is_small = 2 * sizes.estimate(view.numel) <= sizes.estimate(room)
        if not is_small or not isinstance(elements.formula, expr.Load) or sizes.ZERO in strides:
            return view
        elements = b.copy(elements, fixed=False)  # A demand starts at a map.
        memory = b.scatter(
            b.empty([room], view.dtype),
            view.shape,
            lambda i: ([positions.address(i, strides) + place.start], elements[i]),
        )
        return b.view(b.dense(memory), view.shape, strides, place.start)

    def _stores(self, mutations: Sequence[fx.Node]) -> None:
        importer, b = self.importer, self.b
        stores: list[ir.Op] = []
        for node in mutations:  # Every source is computed before any input changes.
            importer.enter(node)
            target, source = importer.fetch(node.args[:2])
            if importer.is_native(target) and importer.is_native(source) and not is_lazy_input(node.args[0]):
                converted = broadcast_to(b, source, target.shape, target.dtype)
                stores.append(ir.Store([], target, b.copy(converted, fixed=False)))
            else:
                if importer.is_native(source) or importer.is_complex(source):
                    source = complex_values.copy(b, source)
                stores.append(ir.Fallback([], aten.copy_.default, (target, source), {}, "its dtype", True))
        for store in stores:
            b.add(store)


def is_effect_token(node: fx.Node) -> bool:
    """It is traced as a tensor, to order operators with effects, but the caller passes None."""
    return any(
        user.target is torch.ops.higher_order.with_effects and user.args[0] is node for user in node.users
    )
