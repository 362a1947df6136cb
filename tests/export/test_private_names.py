"""Each private PyTorch name that export relies on still does what export needs."""

import inspect

import pytest
import sympy
import torch
from torch.export import Dim
from torch.utils._pytree import tree_structure

import latebind
from latebind._capture import hooks
from latebind._torch_private import fake_tensors, programs, schemas
from latebind._torch_private.fake_tensors import FakeEnv, formula
from latebind._torch_private.patches import lazy_namespace
from latebind._torch_private.patches.shapes.size_listener import listening
from latebind._torch_private.python_kernels import fake_function, python_kernel
from latebind._tracer.operators import BRANCH

aten = torch.ops.aten


def test_sizes_are_decided_only_by_their_ranges_and_facts():
    fake_env = FakeEnv()
    n, m = fake_env.size(0, 9), fake_env.size()
    assert fake_env.decide(formula(n < 10)) is True
    assert fake_env.decide(formula(n != 1)) is None
    assert fake_env.decide(formula(n > 0), [formula(n == 3)]) is True
    fake_env.identify(formula(m), formula(n))
    assert formula(m) == formula(n)


def test_a_remembered_count_can_be_forgotten():
    fake_env = FakeEnv()
    with fake_env.entered():
        assert torch.compiler.is_exporting()
        mask = fake_env.tensor([4], torch.bool, torch.device("cpu"))
        count = formula(mask.nonzero().shape[0])
        assert list(map(formula, fake_tensors.remembered_counts(mask))) == [count]
        fake_tensors.forget_value(mask)
        assert formula(mask.nonzero().shape[0]) != count


def test_guards_and_assertions_reach_the_listener():
    claims = []

    class Listener:
        def resolve(self, guard):
            return sympy.true

        def asserted(self, claim, learn):
            claims.append(claim)
            return learn()

    hooks.install()
    fake_env = FakeEnv()
    size = fake_env.size()
    with fake_env.entered(), listening(Listener()):
        assert size == 7
        torch._check(size < 5)
    assert claims == [formula(size) < 5]


def test_declared_sizes():
    declared = programs.declared_size
    assert declared(Dim.STATIC) is None
    assert declared(Dim.DYNAMIC(max=8)) == programs.Declared(high=8, may_fix=False)
    assert declared(2 * Dim("n", min=1) + 1) == programs.Declared("n", 1, None, 2, 1, False, False)
    signature, spec = inspect.signature(lambda x, y: None), tree_structure(((), {"y": 0, "x": 0}))
    assert programs.specs_by_leaf(signature, spec, ("of x", "of y")) == ["of y", "of x"]


@pytest.mark.parametrize(
    ("mutating", "pure"),
    [
        (aten.add_.Tensor, aten.add.Tensor),
        (aten.add.out, aten.add.Tensor),
        (aten.normal_.default, aten.normal_functional.default),
        (aten._native_batch_norm_legit.default, aten._native_batch_norm_legit_functional.default),
    ],
)
def test_functional_variants(mutating, pure):
    assert schemas.functional_variant(mutating) is pure


def test_python_kernels_are_told_from_native_ones():
    def body(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    torch.library.custom_op("export_tests::successor", body, mutates_args=()).register_fake(torch.empty_like)
    assert python_kernel(torch.ops.export_tests.successor.default, "cpu") is body
    assert fake_function(torch.ops.export_tests.successor.default) is torch.empty_like
    assert python_kernel(aten.sin.default, "cpu") is None


def test_a_region_operator_is_found_by_name():
    assert torch.ops.higher_order.latebind_branch is BRANCH


def test_a_lazy_namespace_imports_only_for_its_prefix():
    lazy_namespace.install("export_tests_lazy", "ours_", "no_such_module")
    assert not hasattr(torch.ops.export_tests_lazy, "theirs")
    with pytest.raises(ModuleNotFoundError):
        _ = torch.ops.export_tests_lazy.ours_first


def test_the_nodes_of_a_graph_module_keep_the_users_lines():
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x.sin()
            return y.cos()

    args = (torch.ones(2),)
    program = latebind.export(torch.export.export(Model(), args).module(), args)
    traces = {node.target: node.meta.get("stack_trace") for node in program.graph.nodes}
    assert "y = x.sin()" in traces[aten.sin.default]
    assert "return y.cos()" in traces[aten.cos.default]
