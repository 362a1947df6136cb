"""The adapter for torch.compile.

Dynamo evaluates each call once while it builds its graph, and AOTAutograd again while it traces that
graph to ATen. Both evaluations go through the table of forms, so they agree on every size.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from latebind._boundary.arguments import CheckedCall
from latebind._boundary.whole_graph import checked_graph_call
from latebind._capture import hooks, recovery
from latebind._capture.decompositions import decomposition_table
from latebind._capture.demanded_rows import select_rows_early
from latebind._capture.eager_gradients import call_with_eager_gradient
from latebind._capture.mode import FormMode
from latebind._capture.partition import partition
from latebind._capture.refusal import refusal
from latebind._capture.table import REPLACEMENTS, Function, late
from latebind._capture.whole_call import is_repeatable
from latebind._eager import EagerPolicy, first_location, in_aten, summary_of
from latebind._torch_private import size_arguments, traced_frames
from latebind._torch_private.aot import Compiled, compile_through_aten
from latebind._torch_private.decompositions import OpOverload
from latebind._torch_private.patches.dynamo import (
    breaks_at_guards,
    breaks_in_loops,
    contiguity,
    frames,
    function_replacement,
    module_floats,
    node_evaluation,
    packed_sequences,
    random_draws,
    scalar_inputs,
    takeover,
    tensorified_floats,
)
from latebind._torch_private.patches.jagged import cached_row_lengths, jagged_tangents, row_length_attributes
from latebind._torch_private.patches.shapes import checked_factorisations, layout_guards
from latebind._torch_private.symbols import UndecidedGuard, is_late, require, tree_leaves

# From an ATen graph and the positions of its weights to a function of a list of arguments.
CompileGraph = Callable[[GraphModule, Sequence[int]], Any]
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)


def install(backend_type: type) -> None:
    hooks.install()
    node_evaluation.install(_evaluate)
    row_length_attributes.install()
    cached_row_lengths.install()
    contiguity.install()
    layout_guards.install()
    checked_factorisations.install()
    breaks_at_guards.install()
    breaks_in_loops.install()
    module_floats.install()
    jagged_tangents.install()
    function_replacement.install(REPLACEMENTS)
    packed_sequences.install()
    random_draws.install()
    scalar_inputs.install()
    takeover.install()
    tensorified_floats.install()
    frames.install(backend_type, recovery.compile_frame)


def compile_dynamo_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: CompileGraph,
    native_operators: frozenset[OpOverload],
    eager: EagerPolicy,
) -> Callable[..., Any]:
    example_inputs = size_arguments.drop_size_arguments(graph, example_inputs)
    select_rows_early(graph)

    compile_checked = functools.partial(compile_with_checks, compile_graph, eager)
    try:
        compiled, written = _compile_through_forms(graph, example_inputs, compile_checked, native_operators)
    except Exception as error:
        if not recovery.may_recover(error, eager):
            raise
        location = getattr(error, "location", None) or first_location(graph)
        eager.report("graph", f"compiling it failed with {summary_of(error.__cause__ or error)}", location)
        return graph.forward
    return checked_graph_call(compiled, graph, example_inputs, written, eager)


def compile_with_checks(
    compile_graph: CompileGraph,
    eager: EagerPolicy,
    graph: GraphModule,
    weights: Sequence[int],
    is_backward: bool,
) -> Compiled:
    try:
        run = compile_graph(graph, weights)
    except Exception as error:
        if not (is_backward and recovery.may_recover(error, eager)):
            raise
        eager.report("backward graph", f"compiling it failed with {summary_of(error)}", first_location(graph))
        return Compiled(in_aten(graph), is_native=False)
    native_run = getattr(run, "native_run", None)
    checked = CheckedCall(native_run or run, graph, not is_backward, eager)
    return Compiled(checked.run, is_native=native_run is not None)


def _compile_through_forms(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[GraphModule, Sequence[int], bool], Compiled],
    native_operators: frozenset[OpOverload],
) -> tuple[Callable[..., Any], frozenset[int]]:
    decompositions = decomposition_table(native_operators)
    with _Retrace(graph) as retrace:
        while True:
            try:
                return compile_through_aten(
                    graph, example_inputs, compile_graph, decompositions, retrace.partition
                )
            except RuntimeError as error:
                culprit, retrace.in_backward_of = retrace.in_backward_of, None
                if traced_frames.is_signal(error):
                    raise
                if culprit is not None and culprit not in retrace.eager_gradients:
                    retrace.eager_gradients.add(culprit)
                elif isinstance(error, UndecidedGuard):
                    raise refusal(error, (culprit or retrace.latest).stack_trace) from error
                else:
                    raise


def _evaluate(node: Node, operands: Sequence[Any], run: Callable[[], Any]) -> Any:
    def through_forms() -> Any:
        with FormMode():
            return run()

    return recovery.evaluate_or_break(node, operands, through_forms if _is_plain_call(node) else run)


def _is_plain_call(node: Node) -> bool:
    """Whether the node is a call that takes no subgraph. A subgraph's calls are treated one by one."""
    return node.op in ("call_function", "call_method") and not any(
        source.op == "get_attr" and "example_value" not in source.meta for source in node.all_input_nodes
    )


class _Retrace:
    """While entered, sends the calls of Dynamo's graph through the forms, and notes the latest one."""

    def __init__(self, graph: GraphModule) -> None:
        self.latest: Node = graph.graph.output_node()
        self.in_backward_of: Node | None = None
        self.eager_gradients: set[Node] = set()
        self._modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
        nodes = (node for module in self._modules for node in module.graph.nodes)
        self._calls = {node: (node.op, node.target) for node in filter(_is_plain_call, nodes)}

    def __enter__(self) -> _Retrace:
        self._set_calls({node: ("call_function", self._through_forms(node)) for node in self._calls})
        return self

    def __exit__(self, *_: object) -> None:
        self._set_calls(self._calls)

    def _set_calls(self, calls: Mapping[Node, tuple[str, Any]]) -> None:
        for node, call in calls.items():
            node.op, node.target = call
        for module in self._modules:
            module.recompile()

    def partition(self, joint: GraphModule, _: object, *, num_fwd_outputs: int, **__: Any) -> Any:
        self.in_backward_of = None
        # Between the graphs of a function that breaks, anything may be written in place.
        return partition(joint, num_fwd_outputs, expects_writes=not traced_frames.must_be_one_graph())

    def _through_forms(self, node: Node) -> Function:
        function = _method(node.target) if isinstance(node.target, str) else node.target

        def call(*args: Any, **kwargs: Any) -> Any:
            self.latest = node
            if function in _DIVISIONS and isinstance(args[0], int | SymInt) and isinstance(args[1], SymInt):
                _require_nonzero(args[1])
            if node in self.eager_gradients:
                return call_with_eager_gradient(function, args, kwargs)
            with FormMode():
                result = function(*args, **kwargs)
            self._follow_backward(node, args, kwargs, tree_leaves(result))
            return result

        call.__name__ = call.__qualname__ = f"call_{node.name}"
        return call

    def _follow_backward(self, node: Node, args: Any, kwargs: Any, results: list[Any]) -> None:
        operands = tree_leaves((args, kwargs))
        steps = [x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn is not None]
        # A call that only takes one of several results adds no step of its own.
        if not steps or (
            args and isinstance(args[0], tuple | list) and any(results[0] is x for x in args[0])
        ):
            return
        makes_new_tensors = all(isinstance(x, Tensor) and all(x is not y for y in operands) for x in results)
        can_defer = makes_new_tensors and late([*operands, *results]) and is_repeatable(args, kwargs)

        def enter(_: object) -> None:
            self.latest, self.in_backward_of = node, node if can_defer else None

        for step in steps:
            step.register_prehook(enter)


def _require_nonzero(divisor: SymInt) -> None:
    """sympy cancels `n // n` and the like, and the error with it."""
    if is_late(divisor):
        require(divisor != 0, "division by zero", ZeroDivisionError)


def _method(name: str) -> Function:
    def call(receiver: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    call.__name__ = name
    return call
