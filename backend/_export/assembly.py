"""Makes an ExportedProgram of a finished trace."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.export.graph_signature import InputKind, OutputKind

from latebind._boundary import dense
from latebind._export.inputs import Inputs
from latebind._export.state.ownership import owner_of
from latebind._torch_private.fake_tensors import symbols_in, value_range
from latebind._torch_private.programs import TreeSpec, new_program, rename
from latebind._torch_private.tensor_kinds import wrapped_tensors
from latebind._tracer.graphs import as_module
from latebind._tracer.pruning import prune

_MARK = {"latebind": 1}
_PREFIXES = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b", InputKind.CONSTANT_TENSOR: "c"}


@dataclasses.dataclass(frozen=True)
class Held:
    """A tensor of the model's own."""

    name: str
    kind: InputKind
    tensor: Tensor
    persistent: bool = True


@dataclasses.dataclass(frozen=True)
class Convention:
    example: tuple[tuple[Any, ...], dict[str, Any]]
    in_spec: TreeSpec
    argument_names: list[str]


def is_ours(program: ExportedProgram) -> bool:
    return (program.graph_module.meta.get("custom") or {}).items() >= _MARK.items()


def held_tensors(model: Any) -> list[Held]:
    """Those of a module, or of the module whose method this is."""
    if not isinstance(model := owner_of(model), torch.nn.Module):
        return []
    saved = model.state_dict(keep_vars=True)
    own = [
        *(Held(name, InputKind.PARAMETER, tensor) for name, tensor in model.named_parameters()),
        *(Held(name, InputKind.BUFFER, tensor, name in saved) for name, tensor in model.named_buffers()),
    ]
    return [part for each in own for part in _unwrapped(each)]


def _unwrapped(held: Held) -> list[Held]:
    """A quantised weight is held as its integers, its scales and so on."""
    parts = wrapped_tensors(held.tensor).items()
    inner = (Held(f"{held.name}.{name}", InputKind.BUFFER, part, held.persistent) for name, part in parts)
    return [each for part in inner for each in _unwrapped(part)] or [held]


def assemble(
    inputs: Inputs, held: Sequence[Held], convention: Convention, out_spec: TreeSpec
) -> ExportedProgram:
    graph = inputs.graphs.root.graph
    prune(graph)
    lifted = _lift(inputs, held)
    for node in reversed([*lifted, *inputs.placeholders]):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    module = as_module(graph, itertools.count())
    module.meta["custom"] = dict(_MARK)
    input_specs = [
        specs.InputSpec(
            each.kind, _argument(node), each.name, each.persistent if each.kind is InputKind.BUFFER else None
        )
        for node, each in lifted.items()
    ]
    input_specs += [
        specs.InputSpec(InputKind.USER_INPUT, _argument(node), None) for node in inputs.placeholders
    ]
    results: Any = graph.output_node().args[0]
    output_specs = [specs.OutputSpec(OutputKind.USER_OUTPUT, _argument(result), None) for result in results]
    state, constants = (
        {x.name: x.tensor for x in lifted.values() if x.persistent is kept} for kept in (True, False)
    )
    call = ModuleCallSignature([], [], convention.in_spec, out_spec, convention.argument_names)
    signature = specs.ExportGraphSignature(input_specs, output_specs)
    return new_program(
        module,
        signature,
        (state, constants),
        _ranges(inputs, module),
        [ModuleCallEntry("", call)],
        convention.example,
    )


def _ranges(inputs: Inputs, module: fx.GraphModule) -> dict[Any, Any]:
    """An input's range is the declared one. Whatever tracing has learnt beyond that, the graph checks."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    symbols = symbols_in([node.meta.get("val") for graph in graphs for node in graph.nodes])
    ranges = {symbol: inputs.fake_env.bounds(symbol) for symbol in sorted(symbols, key=str)}
    for symbol in symbols & inputs.symbols.keys():
        ranges[symbol] = value_range(
            inputs.symbols[symbol].declared.low, inputs.symbols[symbol].declared.high
        )
    return ranges


def _lift(inputs: Inputs, held: Sequence[Held]) -> dict[fx.Node, Held]:
    """Names the placeholders of the model's tensors, in the order that a signature requires."""
    recorder = inputs.recorder
    by_identity = {id(each.tensor): each for each in held}
    lifted = {}
    for number, (node, tensor) in enumerate(recorder.held.items()):
        each = by_identity.get(id(tensor))
        if each is None and not node.users:
            node.graph.erase_node(node)
            continue
        each = each or Held(
            f"constant_{number}", InputKind.CONSTANT_TENSOR, tensor.detach(), persistent=False
        )
        if recorder.inputs[node].was_written:  # so that running the program leaves the model as it is
            kind = InputKind.BUFFER
            each = dataclasses.replace(each, kind=kind, tensor=tensor.detach().clone())
        elif dense.is_lazy(tensor):  # `torch.export.save` would write its memory and drop the flag.
            plain = dense.resolved(tensor.detach())
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            each = dataclasses.replace(each, tensor=torch.nn.Parameter(plain) if is_parameter else plain)
        rename(node, re.sub(r"\W", "_", f"{_PREFIXES[each.kind]}_{each.name}").lower())
        node.target = node.name
        lifted[node] = each
    return dict(sorted(lifted.items(), key=lambda pair: list(_PREFIXES).index(pair[1].kind)))


def _argument(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return specs.ConstantArgument("", node)
    value = node.meta["val"]
    kinds = {
        Tensor: specs.TensorArgument,
        torch.SymInt: specs.SymIntArgument,
        torch.SymFloat: specs.SymFloatArgument,
        torch.SymBool: specs.SymIntArgument,  # A saved signature has no kind for it.
    }
    kind = next((argument for each, argument in kinds.items() if isinstance(value, each)), None)
    return kind(node.name) if kind else specs.ConstantArgument(node.name, value)
