"""Traces a program of `torch.export` again, so that it becomes one of ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from latebind._capture.table import CALL_FORMS, function_variants
from latebind._control_flow.merge.branching import assume
from latebind._export.assembly import Convention, Held
from latebind._export.inputs import Leaf
from latebind._export.tracing import trace
from latebind._torch_private import schemas
from latebind._torch_private.fake_tensors import example_of, formula
from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.programs import Declared, guards_of, size_ranges
from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.interruptions import replayed_trace
from latebind.lowering.errors import CaptureError

aten = torch.ops.aten
_HELD = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def export_again(program: ExportedProgram) -> ExportedProgram:
    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    for spec in specs:
        if spec.kind not in (InputKind.USER_INPUT, *_HELD):
            problem = (
                f"latebind cannot take a program with a {spec.kind.name.lower()} input, `{spec.arg.name}`."
            )
            raise CaptureError(problem, advice="Export the model with latebind.export.")
    held = {
        id(tensors[spec.target]): Held(
            str(spec.target), spec.kind, tensors[spec.target], spec.target in program.state_dict
        )
        for spec in specs
        if spec.kind in _HELD
    }
    ranges = size_ranges(program)
    users = [
        node for node, spec in zip(placeholders, specs, strict=True) if spec.kind is InputKind.USER_INPUT
    ]
    leaves = [_leaf(node, ranges) for node in users]
    in_spec, out_spec = program.call_spec
    example = in_spec.unflatten([leaf.example for leaf in leaves])
    signature: Any = program.module_call_graph[0].signature
    names = signature.forward_arg_names or [*(f"arg_{n}" for n in range(len(example[0]))), *example[1]]

    def run(*args: Any, **kwargs: Any) -> Any:
        flat = tree_leaves((args, kwargs))
        _check_guards(program, {**dict(zip(names, args, strict=False)), **kwargs, "flat_args": flat})
        given = iter(flat)
        values = [next(given) if x.kind is InputKind.USER_INPUT else tensors[x.target] for x in specs]
        by_name = {spec.target or spec.arg.name: value for spec, value in zip(specs, values, strict=True)}
        results = list(
            zip(program.graph_signature.output_specs, _Replay(program.graph_module).run(*values), strict=True)
        )
        returned = [value for spec, value in results if spec.kind is OutputKind.USER_OUTPUT]
        # What a functional program returns may be a view of what it then overwrites.
        updates = [
            (by_name[x.target], value.clone()) for x, value in results if x.kind.name.endswith("MUTATION")
        ]
        returned = [x.clone() if updates and isinstance(x, Tensor) else x for x in returned]
        for target, value in updates:
            target.copy_(value)
        return out_spec.unflatten(returned)

    return trace(run, leaves, list(held.values()), Convention(example, in_spec, names)).program


def _leaf(node: fx.Node, ranges: Mapping[str, tuple[int, int | None]]) -> Leaf:
    value = node.meta["val"]
    if is_jagged(value):
        return Leaf(node.name, value, [])
    if isinstance(value, torch.SymInt):
        return Leaf(node.name, example_of(value), [_declared(value, ranges)])
    if not isinstance(value, Tensor):
        return Leaf(node.name, value, [])
    example = torch.empty((), dtype=value.dtype, device=value.device).expand([*map(example_of, value.shape)])
    return Leaf(node.name, example, [_declared(size, ranges) for size in value.shape])


def _declared(size: Any, ranges: Mapping[str, tuple[int, int | None]]) -> Declared | None:
    expr = formula(size)
    if expr.is_number:
        return None
    symbol, *others = expr.free_symbols
    if others or not expr.is_polynomial() or expr.as_poly().degree() != 1:
        return Declared()
    low, high = ranges.get(symbol.name, (0, None))
    scale, offset = int(expr.coeff(symbol)), int(expr.subs(symbol, 0))
    # A lower bound of 2 is what torch.export assumes of every size, and its own programs do not check it.
    return Declared(symbol.name, max(0, -(offset // scale)) if low == 2 else low, high, scale, offset)


def _check_guards(program: ExportedProgram, arguments: Mapping[str, Any]) -> None:
    """The program holds only the paths that its example took."""
    token = replayed_trace.set("")
    try:
        for text, guard in guards_of(program).items():
            assume(guard(arguments), f"the program was exported for inputs with {text}")
    finally:
        replayed_trace.reset(token)


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        token = replayed_trace.set(node.meta.get("stack_trace") or replayed_trace.get() or "")
        try:
            return super().run_node(node)
        finally:
            replayed_trace.reset(token)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        held = super().get_attr(target, args, kwargs)
        return (lambda *operands: _Replay(held).run(*operands)) if isinstance(held, fx.GraphModule) else held

    def call_function(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if target is aten._assert_scalar.default:
            return assume(*args, **kwargs)
        if target in (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default):
            return None  # The program also asserts the range.
        if isinstance(target, schemas.OpOverload) and target.namespace == "aten":
            # The forms are registered for the Python functions that these operators were recorded from.
            name = target.overloadpacket.__name__
            others = (getattr(torch.nn.functional, name, None), schemas.nn_function(name))
            for function in (*function_variants(name), *filter(None, others)):
                for form in CALL_FORMS.get(function, ()):
                    if (result := form(*args, **kwargs)) is not NotImplemented:
                        return result
        return target(*args, **kwargs)
