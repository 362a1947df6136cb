"""An ExportedProgram as a graph over dense tensors that lowering accepts, with its calling convention."""

from __future__ import annotations

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from latebind._boundary import dense
from latebind._export.assembly import is_ours
from latebind._export.inputs import DIM_NAMES
from latebind._export.relabelling import Relabelling
from latebind._export.stock_program import export_again
from latebind._torch_private.fake_tensors import formula, symbols_in
from latebind._torch_private.programs import TreeSpec, size_ranges
from latebind._tracer import operators

aten = torch.ops.aten
Part = Literal["tensor", "values", "offsets", "lengths", "integer", "constant"]


@dataclass(frozen=True)
class Dimension:
    """The size `scale * n + offset`, where `n` is the same wherever `name` appears."""

    name: str
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class UserInput:
    """A leaf of the call's arguments, or one part of a jagged leaf."""

    name: str
    leaf: int  # its position among the leaves of `in_spec`
    part: Part
    dtype: torch.dtype | None = None
    shape: tuple[int | Dimension, ...] = ()
    value: Any = None  # what a "constant" must equal; the Dimension of an "integer"
    mutated: bool = False
    not_contiguous: str | None = None  # the error for an argument that is not, if the results depend on that


@dataclass(frozen=True)
class Weight:
    """A parameter, a buffer or a constant that no call changes."""

    name: str
    tensor: Tensor


@dataclass(frozen=True)
class State:
    """A buffer that calls mutate, with its first value."""

    name: str
    tensor: Tensor
    varying_dims: tuple[int, ...] = ()  # those whose sizes differ between calls
    # If it has such, it is not written to. Its next value is this result of the graph, if it gets one.
    output: int | None = None


@dataclass(frozen=True)
class JaggedLayout:
    """A jagged leaf stands in the graph as values, offsets and, if its rows leave holes, lengths."""

    ragged_dim: int
    has_lengths: bool


@dataclass(frozen=True)
class FlatProgram:
    """`lower_graph(graph, constant_inputs)` compiles it.

    The graph takes contiguous tensors, and trusts its caller to have checked each `UserInput`'s dtype,
    shape and value, and `ranges`. It ends by copying into the inputs that it mutates. It returns the
    leaves of `out_spec` in order: tensors, numbers and constants such as None. The next values of
    resized state follow them.
    """

    graph: fx.GraphModule
    inputs: list[UserInput | Weight | State]  # one for each placeholder
    ranges: dict[str, tuple[int, int | None]]  # by Dimension.name; both ends are included
    in_spec: TreeSpec  # of (args, kwargs)
    out_spec: TreeSpec
    jagged_inputs: dict[int, JaggedLayout]  # by leaf
    jagged_outputs: dict[int, JaggedLayout]
    dim_names: dict[str, str]  # by Dimension.name, the name of the user's `Dim` where there was one

    @property
    def constant_inputs(self) -> list[int]:
        return [position for position, each in enumerate(self.inputs) if isinstance(each, Weight)]


def flatten_program(program: ExportedProgram) -> FlatProgram:
    """Takes a program from `latebind.export`, or from `torch.export`, which is traced again first."""
    if not is_ours(program):
        program = export_again(program)
    labels = Relabelling(_input_ranges(program))
    module = labels.module(program.graph_module)
    graph = module.graph
    mutated = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    contiguous = _take_out_memory_checks(graph)
    jagged_outputs = _return_parts(graph)
    assigned = _return_assigned(graph)
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    inputs: list[UserInput | Weight | State] = []
    jagged_inputs, leaf = {}, 0
    for node, spec in zip(
        graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    ):
        if spec.kind is not InputKind.USER_INPUT:
            if not (node.users or node in assigned):
                graph.erase_node(node)
                continue
            target, tensor = str(spec.target), dense.resolved(tensors[spec.target]).detach().contiguous()
            varying = tuple(
                dim for dim, size in enumerate(node.meta["val"].shape) if formula(size).free_symbols
            )
            is_state = node in mutated or varying
            inputs.append(
                State(target, tensor, varying, assigned.get(node)) if is_state else Weight(target, tensor)
            )
            continue
        if split := next((user for user in node.users if user.target is operators.JAGGED_PARTS), None):
            parts = _take_parts_as_inputs(node, split)
            jagged_inputs[leaf] = JaggedLayout(split.args[1], len(parts) == 3)
            inputs += [_describe(part, node.name, leaf, name, part in mutated) for name, part in parts]
            graph.erase_node(split)
            graph.erase_node(node)
        else:
            described = _describe(node, node.name, leaf, "tensor", node in mutated)
            inputs.append(dataclasses.replace(described, not_contiguous=contiguous.get(node)))
        leaf += 1
    module.recompile()
    sizes = [size for each in inputs if isinstance(each, UserInput) for size in (*each.shape, each.value)]
    names = {size.name for size in sizes if isinstance(size, Dimension)}
    ranges = {name: bounds for name, bounds in labels.ranges.items() if name in names}
    in_spec, out_spec = program.call_spec
    return FlatProgram(
        module, inputs, ranges, in_spec, out_spec, jagged_inputs, jagged_outputs, _dim_names(graph)
    )


def _take_out_memory_checks(graph: fx.Graph) -> dict[Any, Any]:
    """Only the caller sees the arguments' memory. Returns the error for each that must be contiguous."""
    contiguous = graph.find_nodes(op="call_function", target=operators.REQUIRE_CONTIGUOUS)
    messages = {node.args[0]: node.args[1] for node in contiguous}
    for node in (*contiguous, *graph.find_nodes(op="call_function", target=operators.REQUIRE_DISJOINT)):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.resolve_conj.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    return messages


def _dim_names(graph: fx.Graph) -> dict[str, str]:
    names = {}
    for node in graph.find_nodes(op="placeholder"):
        declared, value = node.meta.get("custom", {}).get(DIM_NAMES, ()), node.meta["val"]
        for name, size in zip(declared, getattr(value, "shape", [value]), strict=False):
            if name and isinstance(dimension := _dimension(size), Dimension):
                names[dimension.name] = name
    return names


def _input_ranges(program: ExportedProgram) -> dict[Any, tuple[int, int | None]]:
    graph, ranges = program.graph, size_ranges(program)
    given = (
        *graph.find_nodes(op="placeholder"),
        *graph.find_nodes(op="call_function", target=operators.JAGGED_PARTS),
    )
    symbols = symbols_in([node.meta["val"] for node in given])
    return {symbol: ranges[symbol.name] for symbol in sorted(symbols, key=lambda x: (len(x.name), x.name))}


def _take_parts_as_inputs(node: fx.Node, split: Any) -> list[tuple[Part, fx.Node]]:
    names: tuple[Part, ...] = ("values", "offsets", "lengths")
    parts = []
    with node.graph.inserting_before(node):
        for name, value in zip(names, split.meta["val"], strict=False):
            parts.append((name, node.graph.placeholder(f"{node.name}_{name}")))
            parts[-1][1].meta["val"] = value
    for user in list(split.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(parts[user.args[1]][1])
        node.graph.erase_node(user)
    return parts


def _return_parts(graph: fx.Graph) -> dict[int, JaggedLayout]:
    output: Any = graph.output_node()
    layouts, results = {}, []
    for leaf, result in enumerate(output.args[0]):
        if getattr(result, "target", None) is operators.JAGGED:
            values, offsets, lengths, ragged_dim = result.args[:4]
            layouts[leaf] = JaggedLayout(ragged_dim, lengths is not None)
            results += [values, offsets] if lengths is None else [values, offsets, lengths]
        else:
            results.append(result)
    output.args = (tuple(results),)
    for node in graph.find_nodes(op="call_function", target=operators.JAGGED):
        graph.erase_node(node)
    return layouts


def _return_assigned(graph: fx.Graph) -> dict[Any, int]:
    """Makes each new value of resized state a result. Returns their positions, by placeholder."""
    output: Any = graph.output_node()
    positions = {}
    for state in graph.find_nodes(op="placeholder"):
        for node in [user for user in state.users if user.target is operators.ASSIGN]:
            positions[state] = len(output.args[0])
            output.args = ((*output.args[0], node.args[1]),)
            graph.erase_node(node)
    return positions


def _describe(node: fx.Node, name: str, leaf: int, part: Part, mutated: bool) -> UserInput:
    value = node.meta["val"]
    if isinstance(value, Tensor):
        return UserInput(name, leaf, part, value.dtype, tuple(map(_dimension, value.shape)), None, mutated)
    if isinstance(value, torch.SymInt):
        return UserInput(name, leaf, "integer", value=_dimension(value))
    return UserInput(name, leaf, "constant", value=value)


def _dimension(size: Any) -> int | Dimension:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    (symbol,) = size.node.expr.free_symbols
    return Dimension(symbol.name, int(size.node.expr.coeff(symbol)), int(size.node.expr.subs(symbol, 0)))
