"""Export's check of its own work: the program and the model, side by side on the example."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from latebind._boundary.dense import overlap
from latebind._export.check import disturbance
from latebind._export.check.comparison import describe, distance
from latebind._export.check.eager_run import Eager, Journal, TooLong, copied, leaving_generators
from latebind._export.inputs import Leaf
from latebind._export.tracing import Traced
from latebind._torch_private.programs import tree_flatten_with_path
from latebind._torch_private.tensor_kinds import is_placeholder
from latebind._tracer.operators import LOOP, READ_CLOCK, REQUIRE_CONTIGUOUS
from latebind.lowering.errors import CaptureError

Results = dict[str, Any]  # by the name that an error gives each
# How many times further off than disturbed eager the program may be.
_MARGIN = 10
_ADVICE = (
    "The model may behave differently while it is traced, as it does if it tests "
    "torch.compiler.is_exporting().\nIf the difference is intended, pass check=False."
)


def _calls(program: ExportedProgram, target: Any) -> list[Any]:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)]
    return [node for graph in graphs for node in graph.find_nodes(op="call_function", target=target)]


def _written(program: ExportedProgram) -> set[str]:
    return {node.args[0].name for node in _calls(program, torch.ops.aten.copy_.default)}


def check_example(traced: Traced, leaves: Sequence[Leaf]) -> None:
    """Refuses an example whose memory is not as the trace assumed. It runs nothing."""
    names = traced.program.graph_signature.input_specs[-len(leaves) :] if leaves else []
    given = {
        spec.arg.name: x.example
        for spec, x in zip(names, leaves, strict=True)
        if isinstance(x.example, Tensor)
    }
    for node in _calls(traced.program, REQUIRE_CONTIGUOUS):
        if not given[node.args[0].name].is_contiguous():
            advice = "Make the argument contiguous, or use `.clone()` there, which always copies."
            raise CaptureError(f"cannot export for this example: {node.args[1]}.", traced.location, advice)
    written = _written(traced.program)
    state = [kept.in_eager() for kept in traced.state.values()]
    for name, example in given.items():
        others = (
            [*(x for other, x in given.items() if other != name), *traced.held] if name in written else state
        )
        if any(overlap(example, other) for other in others):
            raise CaptureError(
                f"cannot export for this example: `{name}` shares memory with another argument or with the "
                "model, and the model writes to that memory.",
                traced.location,
                "Pass a clone of it.",
            )


def compare_with_eager(traced: Traced, leaves: Sequence[Leaf], eager: Eager) -> list[str]:
    """Raises if the two differ by more than the example explains. Returns what to warn of."""
    if not eager.has_data or any(map(is_placeholder, traced.held)) or _calls(traced.program, READ_CLOCK):
        return []
    eager.also_held = traced.held
    try:
        expected = _run_eager(traced, leaves, eager)
    except TooLong:
        return ["the program was not checked, because the model takes too long on the example"]
    except Exception:
        return []  # The example gives only shapes, or is one that the model rejects.
    if any(isinstance(x, Tensor) and is_placeholder(x) for x in expected.values()):
        return []
    try:
        actual = _run_program(traced, leaves)
    except TooLong:
        return ["the program was not checked, because it takes too long on the example"]
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        problem = f"the exported program fails on the example, where eager does not: {cause}"
        raise CaptureError(problem, traced.location, _ADVICE) from error
    if actual.keys() != expected.keys():
        name = min(actual.keys() ^ expected.keys())
        problem = f"{name} exists only in {'the program' if name in actual else 'eager'}"
    elif (name := _unexplained(traced, leaves, eager, actual, expected)) is not None:
        problem = f"in {name}, {describe(actual[name], expected[name])}"
    else:
        return []
    raise CaptureError(
        f"the exported program differs from eager on the example: {problem}.", traced.location, _ADVICE
    )


def _unexplained(
    traced: Traced, leaves: Sequence[Leaf], eager: Eager, actual: Results, expected: Results
) -> Any:
    """The first result that is further from eager's than eager is from itself, when disturbed a little."""
    wrong = {name: far for name in expected if (far := distance(actual[name], expected[name])) > 1}
    for trial in range(disturbance.TRIALS):
        if not wrong:
            break
        # A model may well reject a disturbed value, say a probability above 1.
        with contextlib.suppress(Exception):
            other = _run_eager(traced, leaves, eager, disturbance.disturbed(trial))
            wrong = {x: far for x, far in wrong.items() if far > _MARGIN * distance(other[x], expected[x])}
    return next(iter(wrong), None)


def _named(result: Any, leaves: Sequence[Leaf], arguments: Sequence[Any]) -> Results:
    paths = tree_flatten_with_path(result)[0]
    results = {f"`output{''.join(map(str, path))}`": value for path, value in paths}
    for position, (leaf, value) in enumerate(zip(leaves, arguments, strict=True)):
        if isinstance(value, Tensor):
            name = f"the argument `{leaf.name}` after the call"
            results[f"{name} ({position})" if name in results else name] = value
    return results


def _state_name(traced: Traced, placeholder: str) -> str:
    name = traced.state[placeholder].name
    is_ambiguous = sum(kept.name == name for kept in traced.state.values()) > 1
    return f"the state `{placeholder if is_ambiguous else name}` after the call"


def _run_eager(traced: Traced, leaves: Sequence[Leaf], eager: Eager, inside: Any = None) -> Results:
    with eager.undone() as run:
        results = _named(run.call(inside), leaves, run.arguments)
        results |= {_state_name(traced, name): kept.in_eager() for name, kept in traced.state.items()}
        return {name: x.clone() if isinstance(x, Tensor) else x for name, x in results.items()}


def _run_program(traced: Traced, leaves: Sequence[Leaf]) -> Results:
    program = traced.program
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind is not InputKind.USER_INPUT]
    held = {spec.arg.name: tensors[spec.target] for spec in specs}
    held |= {name: held[name].clone() for name in traced.state}
    arguments = copied([leaf.example for leaf in leaves])
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(leaving_generators())
        for device in ("cpu", "cuda"):  # The graph has the casts already.
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if _calls(program, LOOP):
            stack.enter_context(Journal())
        flat = program.graph_module.forward(*held.values(), *arguments)
    results = _named(program.call_spec.out_spec.unflatten(flat), leaves, arguments)
    return results | {_state_name(traced, name): held[name] for name in traced.state}
