"""One test for each hook, which fails when a PyTorch release moves or stops using the private name.

A name that is gone already fails the import of the backend. These show that PyTorch still calls it.
"""

import importlib

import pytest
import torch
import torch.nn.functional as F
from capture.harness import Compiled
from torch._dynamo import convert_frame, trace_rules, utils
from torch._dynamo.variables import TensorVariable, UserFunctionVariable, builder, higher_order_ops
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.utils.rnn import pack_padded_sequence

from latebind._torch_private import empty_strided_cpu
from latebind._torch_private.autograd_state import autograd_restored
from latebind._torch_private.patches.gate import intercept
from latebind._torch_private.probing import outside_tracing, was_written

COND = importlib.import_module("torch._higher_order_ops.cond")
OFFSETS = torch.tensor([0, 2, 2, 5])


def select(x):
    return x[x > 0].max() + x[x > 0].is_contiguous()


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def longest(x):
    return x * torch.nested.nested_tensor_from_jagged(x, OFFSETS)._max_seqlen


def pack(x):
    return pack_padded_sequence(x[:, None], torch.tensor([3])).data + F.one_hot(OFFSETS).sum()


# By the file that installs the hook: its target, and a program that must reach it.
HOOKS = {
    "branch_merge": (COND, "_merge_output", branch),
    "branch_results": (higher_order_ops, "speculate_subgraph", branch),
    "branch_scope": (HigherOrderOperator, "__call__", branch),
    "branch_scope_aliasing": (torch._higher_order_ops.utils, "has_potential_input_alias_or_mutation", branch),
    "branch_scope_backward": (COND, "materialize_as_graph", branch),
    "cached_row_lengths": (builder, "_automatic_dynamic", select),
    "contiguity": (TensorVariable, "call_method", select),
    "fake_dispatch": (FakeTensorMode, "dispatch", select),
    "frames": (convert_frame, "_compile", select),
    "function_replacement": (UserFunctionVariable, "call_function", pack),
    "jagged_tangents": (MemoryFormatMeta, "from_tensor", branch),
    "layout_guards": (ShapeEnv, "evaluate_sym_node", select),
    "node_evaluation": (utils, "run_node", select),
    "packed_sequences": (trace_rules, "lookup_inner", pack),
    "size_listener_guards": (ShapeEnv, "evaluate_expr", select),
    "late_guards": (SymNode, "expect_true", select),
    "ragged_size_guards": (ShapeEnv, "produce_guards_verbose", longest),
    "random_draws": (torch.fx.Node, "is_impure", select),
    "row_length_attributes": (TensorVariable, "dynamic_getattr", longest),
    "row_lengths": (NestedTensor, "_get_max_seqlen", longest),
    "size_listener": (SymNode, "trunc", lambda x: x[: int(len(x) / 1.5)]),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_pytorch_still_calls(hook, monkeypatch):
    owner, name, program = HOOKS[hook]
    installed, calls = getattr(owner, name), []
    assert "_torch_private" in installed.__code__.co_filename

    def counted(*args, **kwargs):
        calls.append(name)
        return installed(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    Compiled(program).call((torch.rand(5) + 1).requires_grad_(program is branch))
    assert calls


def test_a_function_cannot_be_patched_twice():
    with pytest.raises(RuntimeError, match="already patched evaluate_expr"):
        intercept(ShapeEnv, "evaluate_expr", lambda original, *args: original(*args))


def test_empty_strided_cpu():
    x = empty_strided_cpu((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.int16, "cpu")


def test_autograd_can_be_restored_below_the_dispatcher():
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), autograd_restored():
        assert x.sin().requires_grad


def test_probing_leaves_fake_tensors_and_sees_writes_and_random_draws():
    with FakeTensorMode(), outside_tracing() as observer:
        x = torch.ones(2)
        assert type(x) is torch.Tensor
        assert not was_written(x)
        assert was_written(x.uniform_())
    assert torch.Tag.nondeterministic_seeded in observer.tags
