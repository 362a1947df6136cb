"""Walks an ATen graph and lowers each node by its rule, or as a fallback."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from latebind.lowering.errors import Location, Unsupported
from latebind.lowering.frontend import complex_values, fallbacks
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import COMPLEX_RULES, NUMBER_RULES, RULES, Rule
from latebind.lowering.frontend.traced_sizes import TracedSizes
from latebind.lowering.tensor_ir import dtypes, ir, sizes
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Value, dense_strides
from latebind.lowering.torch_private import HigherOrderOperator, OpOverload, schema

Environment = ChainMap[fx.Node, Any]
# Lowers a node from the graph around it, where an ordinary rule sees only its arguments.
NodeRule = Callable[["Importer", fx.Node], None]

LAZY_INPUT = "it has a lazily conjugated or negated input"


@dataclass(frozen=True)
class Subgraph:
    """A branch or a loop body. Calling it lowers it into the block being built."""

    module: fx.GraphModule
    importer: Importer

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self.importer.inline(self.module, arguments)


@dataclass
class Importer:
    native_devices: frozenset[str]
    freezes: bool  # whether weights are constants, so that the graph's own tensors may be packed too
    node_rules: Mapping[Any, NodeRule]
    b: Builder = field(default_factory=Builder)
    traced: TracedSizes = field(default_factory=TracedSizes)
    env: Environment = field(default_factory=ChainMap)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    # Nodes that ran in ATen, and so have the layout and aliasing that ATen gave them.
    in_aten: set[fx.Node] = field(default_factory=set)
    # Placeholders of branches and loop bodies, which are not the caller's memory.
    inlined_params: set[fx.Node] = field(default_factory=set)
    # Counts that a backward graph both receives and computes again. Using the computed one lets
    # its filter fuse.
    received_counts: set[Symbol] = field(default_factory=set)
    recomputed: ChainMap[Symbol, Symbol] = field(default_factory=ChainMap)

    def inline(self, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        outer_names = self.env, self.traced.known, self.recomputed
        outer_operator = self.b.location, self.b.device, self.b.traced
        self.env, self.recomputed = self.env.new_child(), self.recomputed.new_child()
        self.traced.known = self.traced.known.new_child()
        try:
            for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
                self.inlined_params.add(node)
                self.env[node] = self.conform(argument, node.meta.get("val"))
            for node in module.graph.nodes:
                if node.op in ("get_attr", "call_function"):
                    self.run(node)
            return list(ir.leaves(self.fetch(module.graph.output_node().args[0])))
        finally:
            self.env, self.traced.known, self.recomputed = outer_names
            self.b.location, self.b.device, self.b.traced = outer_operator

    def run(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self.env[node] = self._attribute(node)
            return
        self.enter(node)
        if node.target in self.node_rules:
            self.node_rules[node.target](self, node)
            return
        args, kwargs = self.fetch(node.args), self.fetch(node.kwargs)
        if node.target is operator.getitem:
            self.env[node] = args[0][args[1]]
            if node.args[0] in self.in_aten:
                self.in_aten.add(node)
            return
        try:
            with self.b.attempt():
                result = self._lower(node, args, kwargs)
        except Unsupported as refusal:
            self.fall_back(node, str(refusal))
        else:
            self.env[node] = self.conform(result, node.meta.get("val"))

    def enter(self, node: fx.Node) -> None:
        """Tells the builder which operator it is building."""
        b = self.b
        b.location = Location.of(node) or b.location
        b.traced = node.meta.get("val")
        tensors = _traced_results(node) or _traced_inputs(node)
        b.device = tensors[0].device if tensors else b.device

    def fall_back(self, node: fx.Node, reason: str) -> None:
        def prepared(argument: fx.Node) -> Any:
            value = self.fetch(argument)
            if isinstance(value, Subgraph):
                return value.module
            return fallbacks.operand(self.b, value, argument.meta.get("val"))

        args, kwargs = fx.map_arg(node.args, prepared), fx.map_arg(node.kwargs, prepared)
        self.env[node] = fallbacks.build(self.b, self.traced, node, args, kwargs, reason)
        self.in_aten.add(node)

    def is_native(self, tensor: torch.Tensor | Value, any_dtype: bool = False) -> bool:
        return tensor.device.type in self.native_devices and (any_dtype or tensor.dtype in dtypes.NAMES)

    def is_complex(self, tensor: torch.Tensor | Value) -> bool:
        """Whether it is complex, with planes that are native."""
        return tensor.device.type in self.native_devices and tensor.dtype in dtypes.COMPLEX

    def _lower(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.target in NUMBER_RULES:
            return NUMBER_RULES[node.target](self.b, *args, **kwargs)
        rule = rule_for(node)
        if rule is None:
            raise Unsupported(
                "it has no rule for complex numbers" if _has_complex(node) else "it has no rule"
            )
        for tensor in _traced_tensors(node):
            if not (self.is_native(tensor, rule.any_dtype) or self.is_complex(tensor)):
                raise Unsupported(f"it has a {dtypes.name(tensor.dtype)} tensor on {tensor.device.type}")
        if any(map(is_lazy_input, node.all_input_nodes)):
            raise Unsupported(LAZY_INPUT)
        if isinstance(node.target, OpOverload):
            return rule.lower(self.b, *_in_schema_order(node.target, args, kwargs))
        return rule.lower(self.b, *args, **kwargs)

    def _attribute(self, node: fx.Node) -> Any:
        held = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if isinstance(held, fx.GraphModule):
            return Subgraph(held, self)
        if not isinstance(held, torch.Tensor):
            return held
        shape = tuple(map(sizes.size, held.shape))
        value = Value(held.dtype, shape, held.device, dense_strides(shape), frozen=self.freezes)
        self.constants[value] = held
        return value

    def fetch(self, argument: Any) -> Any:
        """An argument of a node, with our values in place of the nodes inside it."""
        return ir.map_leaves(
            lambda leaf: ir.map_leaves(self._current, self.env[leaf]) if isinstance(leaf, fx.Node) else leaf,
            argument,
        )

    def _current(self, value: Any) -> Any:
        if sizes.is_size(value):
            size = sizes.size(value.xreplace(self.recomputed)) if self.recomputed else value
            return int(size) if size.is_Integer else size
        if isinstance(value, Value) and self.recomputed:
            return self._relabelled(value, [sizes.size(self._current(extent)) for extent in value.shape])
        return value

    def conform(self, ours: Any, traced: Any) -> Any:
        """Gives a result the shape that was traced for it, checking at run time that it has it.

        Tracing knows of equalities that rules do not, and with one name for each size, later rules
        see them too. Where the traced size is new, it takes ours.
        """
        if isinstance(ours, list | tuple) and isinstance(traced, list | tuple):
            return [self.conform(a, b) for a, b in zip(ours, traced, strict=True)]
        if (
            isinstance(traced, torch.SymInt)
            and isinstance(ours, Size | int)
            and self.traced.size(traced) is None
        ):
            self.traced.bind(traced, sizes.size(ours))
        if not (isinstance(ours, Value) and isinstance(traced, torch.Tensor)):
            return ours
        if (ours.dtype, ours.rank) != (traced.dtype, traced.dim()):
            raise AssertionError(f"a rule made {ours} where tracing made {traced}, at {self.b.location}")
        pairs = zip(ours.shape, traced.shape, strict=True)
        return self._relabelled(ours, [self._agreed_extent(extent, expected) for extent, expected in pairs])

    def _agreed_extent(self, extent: Size, traced: int | torch.SymInt) -> Size:
        expected = self.traced.size(traced)
        if expected is None:
            self.traced.bind(traced, extent)
            return self.b.extent(extent)
        expected = sizes.size(self._current(expected))
        if expected == extent:
            return self.b.extent(extent)
        self.b.check_equal(extent, expected, "a dimension has size {}, but the program needs it to be {}")
        if expected in self.received_counts and isinstance(extent, Symbol) and extent.upper is not None:
            self.recomputed[expected] = extent
            return extent
        return self.b.extent(expected)

    def _relabelled(self, value: Value, shape: Sequence[Size]) -> Value:
        if tuple(shape) == value.shape:
            return value
        if self.is_complex(value):
            planes = complex_values.planes(self.b, value)
            return complex_values.from_planes(self.b, *(self._relabelled(plane, shape) for plane in planes))
        if not self.is_native(value):
            return self.b.view(value, shape, value.strides or (), sizes.ZERO)
        outer, self.b.device = self.b.device, value.device
        relabelled = self.b.map(shape, value.dtype, lambda i: value[i])
        self.b.device = outer
        return relabelled


def rule_for(node: fx.Node) -> Rule | None:
    target = node.target
    if isinstance(target, HigherOrderOperator):
        name = f"{target.namespace}::{target.name()}"
    elif isinstance(target, OpOverload):
        name = target.name()
    else:
        return None
    rule = RULES.get(name)
    return COMPLEX_RULES.get(name) if _has_complex(node) and not (rule and rule.any_dtype) else rule


def _has_complex(node: fx.Node) -> bool:
    numbers = (isinstance(leaf, complex) for leaf in ir.leaves([node.args, node.kwargs]))
    return any(tensor.is_complex() for tensor in _traced_tensors(node)) or any(numbers)


def _traced_tensors(node: fx.Node) -> list[torch.Tensor]:
    return [*_traced_inputs(node), *_traced_results(node)]


def _traced_results(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in ir.leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def is_lazy_input(node: Any) -> bool:
    """Only an input's memory can differ from its values: rules and fallbacks resolve their results."""
    traced = node.meta.get("val")
    return (
        node.op == "placeholder"
        and isinstance(traced, torch.Tensor)
        and (traced.is_conj() or traced.is_neg())
    )


def _traced_inputs(node: fx.Node) -> list[torch.Tensor]:
    traced = ir.leaves([argument.meta.get("val") for argument in node.all_input_nodes])
    return [leaf for leaf in traced if isinstance(leaf, torch.Tensor)]


def _in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    rest = schema(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]
