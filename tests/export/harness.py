"""Runs an exported program in each way that it can be run, and compares every call with eager."""

import copy
import functools
import io

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map

import latebind
from latebind._export.flatten import Dimension, State, UserInput, flatten_program
from latebind._options import Options
from latebind._pipeline import compile_aten_graph
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.verifier import verify
from support import assert_agrees, runs_as_cpp


class Lowered:
    """Called like the model. Runs the flattened program in the IR's interpreter, or as C++."""

    def __init__(self, program):
        self.flat = flat = flatten_program(program)
        if runs_as_cpp():
            self.run = compile_aten_graph(flat.graph, Options(), constant_inputs=flat.constant_inputs)
            self.ir = self.run.program
        else:
            self.ir = lower_graph(flat.graph, flat.constant_inputs)
            verify(self.ir)
            optimise(self.ir)
            self.run = functools.partial(interpret, self.ir)
        fallbacks = [(op.target, op.reason) for op in ir.all_ops(self.ir.body) if isinstance(op, ir.Fallback)]
        assert not fallbacks, fallbacks
        self.held = {each.name: each.tensor.clone() for each in flat.inputs if isinstance(each, State)}

    def __call__(self, *args, **kwargs):
        leaves, sizes = tree_leaves((args, kwargs)), {}
        arguments = [self._argument(each, leaves, sizes) for each in self.flat.inputs]
        returned = self.run(arguments)
        for each in self.flat.inputs:
            if isinstance(each, State) and each.output is not None:
                self.held[each.name] = returned[each.output].clone(memory_format=torch.contiguous_format)
        results, outputs = iter(returned), []
        for leaf in range(self.flat.out_spec.num_leaves):
            result = next(results)
            if layout := self.flat.jagged_outputs.get(leaf):
                offsets, lengths = next(results), next(results) if layout.has_lengths else None
                result = torch.nested.nested_tensor_from_jagged(result, offsets, lengths, layout.ragged_dim)
            outputs.append(result)
        return self.flat.out_spec.unflatten(outputs)

    def _argument(self, each, leaves, sizes):
        if not isinstance(each, UserInput):
            return self.held.get(each.name, each.tensor)
        value = leaves[each.leaf]
        if each.part in ("values", "offsets", "lengths"):
            value = getattr(value, each.part)()
        for expected, actual in zip(each.shape, getattr(value, "shape", ()), strict=True):
            if isinstance(expected, Dimension):
                root = sizes.setdefault(expected.name, (actual - expected.offset) // expected.scale)
                low, high = self.flat.ranges[expected.name]
                expected = (
                    min(max(root, low), root if high is None else high) * expected.scale + expected.offset
                )
            if actual != expected:
                raise ValueError(f"{each.name} has size {actual} where {expected} was expected")
        return value.contiguous() if isinstance(value, torch.Tensor) else value


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def varying(calls):
    """dynamic_shapes in which the dimensions that differ between calls are dynamic."""

    def spec(first, *others):
        if not isinstance(first, torch.Tensor) or first.is_nested:
            return None
        return {d: Dim.AUTO for d in range(first.dim()) if any(x.shape[d] != first.shape[d] for x in others)}

    return tuple(tree_map(spec, *column) for column in zip(*calls, strict=True))


def check(model, calls, dynamic_shapes=None):
    """Exports on the first call. Runs the program as it is, and lowered after being saved and loaded."""
    program = latebind.export(model, calls[0], dynamic_shapes=dynamic_shapes or varying(calls))
    lowered = Lowered(reloaded(program))
    for run in (lowered, program.module()):
        assert_agrees(run, copy.deepcopy(model), calls)
    return program


def count_nodes(program, target=None):
    nodes = [node for module in program.graph_module.modules() for node in module.graph.nodes]
    return sum(target is None or node.target is target for node in nodes)
