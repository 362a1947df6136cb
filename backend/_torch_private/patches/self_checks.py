"""Small programs that show whether PyTorch still calls the functions that we hook."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo import convert_frame, trace_rules, utils
from torch._dynamo.variables import TensorVariable, UserFunctionVariable, builder, higher_order_ops
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.utils.rnn import pack_padded_sequence

Program = Callable[[Tensor, Tensor], Tensor]  # of five floats, and the offsets of rows among them
Targets = dict[str, tuple[Any, str]]  # what each hook replaces, by the name of its file

_COND = importlib.import_module("torch._higher_order_ops.cond")


def _selection(x: Tensor, offsets: Tensor) -> Tensor:
    return x[x > 0].max() + x[x > 0].is_contiguous() + x[: int(len(x) / 1.5)].sum()


def _branch(x: Tensor, offsets: Tensor) -> Tensor:
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def _longest_row(x: Tensor, offsets: Tensor) -> Tensor:
    rows: Any = torch.nested.nested_tensor_from_jagged(x, offsets)
    return x * rows._max_seqlen


def _packed_sequence(x: Tensor, offsets: Tensor) -> Tensor:
    return pack_padded_sequence(x[:, None], torch.tensor([3])).data + F.one_hot(offsets).sum()


# Each program, whether it takes a gradient, and the hooks that compiling it must reach.
CHECKS: list[tuple[Program, bool, Targets]] = [
    (
        _selection,
        False,
        {
            "frames": (convert_frame, "_compile"),
            "fake_dispatch": (FakeTensorMode, "dispatch"),
            "node_evaluation": (utils, "run_node"),
            "late_guards": (SymNode, "expect_true"),
            "layout_guards": (ShapeEnv, "evaluate_sym_node"),
            "size_listener": (ShapeEnv, "evaluate_expr"),
            "contiguity": (TensorVariable, "call_method"),
            "cached_row_lengths": (builder, "_automatic_dynamic"),
            "random_draws": (torch.fx.Node, "is_impure"),
        },
    ),
    (
        _branch,
        True,
        {
            "branch_results": (higher_order_ops, "speculate_subgraph"),
            "branch_scope": (HigherOrderOperator, "__call__"),
            "branch_merge": (_COND, "_merge_output"),
            "jagged_tangents": (MemoryFormatMeta, "from_tensor"),
        },
    ),
    (
        _longest_row,
        False,
        {
            "row_length_attributes": (TensorVariable, "dynamic_getattr"),
            "row_lengths": (NestedTensor, "_get_max_seqlen"),
            "ragged_size_guards": (ShapeEnv, "produce_guards_verbose"),
        },
    ),
    (
        _packed_sequence,
        False,
        {
            "packed_sequences": (trace_rules, "lookup_inner"),
            "function_replacement": (UserFunctionVariable, "call_function"),
        },
    ),
]


@contextlib.contextmanager
def watching(targets: Targets) -> Iterator[list[str]]:
    """Yields the hooks that PyTorch has not called yet."""
    waiting = list(targets)

    def watched(hook: str, installed: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if hook in waiting:
                waiting.remove(hook)
            return installed(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for hook, (owner, name) in targets.items():
            stack.enter_context(mock.patch.object(owner, name, watched(hook, getattr(owner, name))))
        yield waiting
