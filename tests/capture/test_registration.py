"""The backend as torch.compile sees it, and its effect on other backends: none."""

import subprocess
import sys
import threading

import pytest
import torch
from capture.harness import Compiled, check, run_in_eager
from torch._dynamo import pgo
from torch._dynamo.utils import counters

from latebind._options import Options
from latebind._registration import Backend, compile_afresh


def late_sizes(x):
    kept = x[x > 0]
    return kept.sum() * (x < 0).sum().item(), x.new_ones(2).sum().long().tolist(), kept.nonzero()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_late_sizes_stay_in_the_graph_without_flags(fullgraph):
    counters.clear()
    check(late_sizes, [(torch.randn(7),), (-torch.rand(5),)], fullgraph=fullgraph)
    assert not counters["graph_break"]
    assert not torch._dynamo.config.capture_scalar_outputs


def test_nodes_carry_values_lines_and_bindings():
    graph = check(lambda x: x[x > 0].sin(), [(torch.randn(7),)]).graphs[0].graph
    (selection,) = graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor)
    assert {"val", "unbacked_bindings"} <= selection.meta.keys()
    assert "test_registration.py" in selection.stack_trace


def test_an_unknown_option_is_refused():
    with pytest.raises(RuntimeError, match="Did you mean 'freeze'"):
        torch.compile(late_sizes, backend="latebind", options={"frieze": True})(torch.randn(3))


@pytest.mark.parametrize("freeze", [False, True])
def test_freezing_names_the_weights_that_nothing_writes(freeze):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting(3, 4)
    model.register_buffer("calls", torch.zeros(1))
    compiled = Compiled(model, options={"freeze": freeze})
    with torch.no_grad():
        compiled.call(torch.randn(5, 3))
    inputs = compiled.graphs[0].graph.find_nodes(op="placeholder")
    shapes = {tuple(inputs[position].meta["val"].shape) for position in compiled.constant_inputs[0]}
    assert shapes == ({(4, 3), (4,)} if freeze else set())


def test_hooks_are_inert_in_other_threads():
    answers = []

    def ask():
        x = torch.nested.nested_tensor_from_jagged(torch.randn(5), torch.tensor([0, 2, 5]))
        answers.extend([x._max_seqlen, x._maybe_max_seqlen])

    class Interrupted(Backend):
        def __call__(self, *args, **kwargs):
            thread = threading.Thread(target=ask)
            thread.start()
            thread.join()
            return super().__call__(*args, **kwargs)

    torch.compiler.reset()
    torch.compile(late_sizes, backend=Interrupted(run_in_eager))(torch.randn(3))
    assert answers == [3, 3]


def test_compiling_afresh_leaves_the_users_compilation_alone():
    def broken(x):
        kept = x[x > 0]
        torch._dynamo.graph_break()
        return kept.sin()

    users, seen = Compiled(broken, fullgraph=False, dynamic=None), []
    users.agrees(torch.ones(5))
    graphs, shapes = len(users.graphs), pgo.render_code_state(pgo.get_code_state())

    def compiler(graph, options, **kwargs):
        seen.append(options)
        return run_in_eager(graph, options)

    for _ in range(2):
        x = torch.randn(9)
        torch.testing.assert_close(compile_afresh(broken, Options(fallback="error"), compiler)(x), broken(x))
    users.agrees(torch.ones(5))
    assert seen == [Options(fallback="error")] * 4
    assert (len(users.graphs), pgo.render_code_state(pgo.get_code_state())) == (graphs, shapes)


INDUCTOR_AROUND_LATEBIND = """
import torch
import torch.nn.functional as F
from torch._inductor.compile_fx import compile_fx

def program(x, y, labels):
    total = F.one_hot(labels).sum() + x.sum().item()
    hidden = F.scaled_dot_product_attention(x[None, None], y[None, None], y[None, None])
    return (x[x > 0] + y[x > 0]).sum() + total, torch.cond(x.sum() > 0, torch.sin, torch.cos, (hidden,))

def selections(x, y, labels):
    return x[x > 0] + y[x.sin() > 0]

def inductor_graphs():
    graphs = []

    def record(graph, inputs, **_):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return compile_fx(graph, inputs, inner_compile=record)

    torch.compiler.reset()
    torch.compile(program, backend=backend, dynamic=True)(*args)
    torch.compile(selections, backend=backend, fullgraph=True)(*args)
    return graphs

torch._inductor.config.force_disable_caches = True
args = torch.rand(4, 4), torch.rand(4, 4), torch.tensor([0, 2])
without = inductor_graphs()

from capture.harness import Compiled

assert inductor_graphs() == without
for function in (program, selections):
    Compiled(function).call(*args)
assert inductor_graphs() == without and len(without) > 4
"""


def test_inductor_builds_the_same_graphs_before_and_after_latebind(request):
    tests = request.path.parents[1]
    subprocess.run([sys.executable, "-c", INDUCTOR_AROUND_LATEBIND], cwd=tests, check=True)


def test_a_modules_float_is_constant_until_it_changes():
    class Scale(torch.nn.Module):
        def forward(self, x, shift):
            return x * self.factor + shift

    model = Scale()
    compiled = Compiled(model)
    for factor, shift, graphs in [(0.5, 0.1, 1), (0.5, 0.2, 1), (1.5, 0.3, 2), (2.5, 0.4, 2)]:
        model.factor = factor
        compiled.agrees(torch.randn(4), shift)
        assert len(compiled.graphs) == graphs
