"""Traces through a custom operator's Python body, and holds its fake function to what the body does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor

from latebind._control_flow.merge.raising import is_deliberate
from latebind._export.inputs import Inputs
from latebind._torch_private import schemas
from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.python_kernels import fake_function, python_kernel
from latebind._torch_private.schemas import OpOverload
from latebind._torch_private.symbols import tree_leaves, tree_map
from latebind._tracer.interruptions import Refusal, describe_line, origin_of
from latebind.lowering.errors import Location

_BUILT_IN = ("aten", "latebind", "prim", "prims", "profiler")


def trace_through(inputs: Inputs, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The results, or NotImplemented if the operator has to stay whole."""
    recorder = inputs.recorder
    if op.namespace in _BUILT_IN or op in recorder.native or schemas.is_composite(op):
        return NotImplemented
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    body = python_kernel(op, tensors[0].device.type if tensors else "cpu")
    if body is None:
        return NotImplemented
    fake = fake_function(op)
    try:
        results = body(*args, **kwargs)
    except Exception as error:
        if is_deliberate(error):
            raise
        if fake is None or schemas.is_mutating(op):
            problem = (
                f"cannot trace through {op.name()}, whose body fails with {type(error).__name__}: {error}"
            )
            raise Refusal(problem, "Write it with PyTorch's operators alone.", origin_of(error)) from error
        return NotImplemented  # It calls NumPy, say.
    if fake is not None:
        with recorder.fake_env.unrecorded():
            copies = tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, (tuple(args), kwargs))
            promised = op(*copies[0], **copies[1])
        if _disagree(inputs, promised, results):
            raise Refusal(
                f"the fake function of {op.name()} disagrees with its body.\n"
                f"The fake function returns {_describe(inputs, promised)}:\n{_place(fake)}\n"
                f"The body returns {_describe(inputs, results)}:\n{_place(body)}\nIt is called here:",
                "Make the fake function return the shapes and dtypes that the body does.",
            )
    return results


def _sizes(inputs: Inputs, tensor: Tensor) -> list[Any]:
    """For the example."""
    examples = {symbol: sympy.Integer(each.example) for symbol, each in inputs.symbols.items()}
    return [formula(size).xreplace(examples) for size in tensor.shape]


def _disagree(inputs: Inputs, promised: Any, results: Any) -> bool:
    fakes, reals = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (promised, results))
    if [(x.dtype, x.dim()) for x in fakes] != [(x.dtype, x.dim()) for x in reals]:
        return True
    columns = ([size for x in each for size in _sizes(inputs, x)] for each in (fakes, reals))
    return any(a.is_number and b.is_number and a != b for a, b in zip(*columns, strict=True))


def _describe(inputs: Inputs, results: Any) -> str:
    def one(x: Tensor) -> str:
        sizes = ", ".join(str(size) if size.is_number else "?" for size in _sizes(inputs, x))
        return f"{str(x.dtype).removeprefix('torch.')} of shape [{sizes}]"

    return " and ".join(one(x) for x in tree_leaves(results) if isinstance(x, Tensor)) or "no tensor"


def _place(function: Any) -> str:
    code = getattr(function, "__code__", None)
    line = code and describe_line(code.co_filename, code.co_firstlineno, code.co_name)
    location = Location.from_stack_trace(line)
    return location.describe() if location else "  (registered with torch.library)"
