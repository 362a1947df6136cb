"""Two ways from a sample to a program. Each gives a function of the sample's tensors."""

import contextlib
import functools
import types

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from latebind._capture.decompositions import decomposition_table
from latebind._capture.mode import FormMode
from latebind._options import Options
from latebind._registration import Backend
from latebind._torch_private.patches.gate import hooks_enabled
from latebind.codegen.cpp import print_program
from latebind.lowering.frontend.registry import native_operators
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import operator_name
from latebind.lowering.tensor_ir.verifier import verify


class Engine:
    """Compiles ATen graphs, and runs them in the interpreter or, once it is given a bundle, as C++."""

    def __init__(self, prints_code):
        self.prints_code, self.sources, self.bundle = prints_code, [], None
        self.begin()

    def begin(self):
        self.was_reached, self.ran, self.fallbacks = False, False, set()

    def compile(self, graph, options=None, constant_inputs=()):
        self.was_reached = True
        program = lower_graph(graph)
        optimise(program)
        verify(program)
        code = print_program(program) if self.prints_code else None
        self.sources += [code.source] if code else []
        in_aten = {operator_name(op.target) for op in ir.all_ops(program.body) if isinstance(op, ir.Fallback)}

        def run(arguments):
            self.ran = True
            self.fallbacks |= in_aten
            return self.bundle.run(program, code, arguments) if self.bundle else interpret(program, arguments)

        return run


class Dynamic:
    """`torch.compile(dynamic=True, fullgraph=True)`. A compilation serves all that its guards take."""

    builds = True

    def __init__(self, op, engine):
        self.op, self.compiled = op, _compile(op, Backend(engine.compile, Options()))

    def ours(self, sample, may_compile=True):
        def run(tensors):
            stance = torch.compiler.set_stance("default" if may_compile else "eager_on_recompile")
            with stance, _settings(sample):
                return sample.call(self.compiled, tensors)

        return run

    def pytorchs(self, sample):
        """The same tracing with nothing of latebind."""
        return _settings(sample)(functools.partial(sample.call, _compile(self.op, "aot_eager")))


def _settings(sample):
    """Python numbers among the arguments are symbols too, except in float32, to save time."""
    are_constant = sample.dtype == "float32"
    limits = {"recompile_limit": 9999, "accumulated_recompile_limit": 9999}
    return torch._dynamo.config.patch(specialize_int=are_constant, specialize_float=are_constant, **limits)


def _compile(op, backend):
    function = op.op

    def call(*args, **kwargs):
        return function(*args, **kwargs)

    # Dynamo keeps its compilations with the code object.
    apart = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(apart, backend=backend, dynamic=True, fullgraph=True)


class Static:
    """`make_fx` with fixed sizes, and only the interpreter: ten times cheaper, for the rules' arguments."""

    builds = False

    def __init__(self, op, engine):
        self.op, self.engine = op, engine

    def ours(self, sample, may_compile=True):
        def function(*args, **kwargs):
            with FormMode():
                return self.op.op(*args, **kwargs)

        def run(tensors):
            with hooks_enabled():
                graph = _trace(sample, function, _decompositions())
            return self.engine.compile(graph)([x.detach() for x in tensors])

        return run

    def pytorchs(self, sample):
        return lambda tensors: _trace(sample, self.op.op, {})(*(x.detach() for x in tensors))


@functools.cache
def _decompositions():
    return decomposition_table(native_operators())


def _trace(sample, function, decompositions):
    def trace(traced, tensors):
        return make_fx(traced, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dispatch.python.enable_python_dispatcher())
        stack.enter_context(torch.fx._lazy_graph_module._use_lazy_graph_module(True))
        graph = trace(lambda *tensors: sample.call(function, tensors), sample.tensors())
        schemas = (getattr(node.target, "_schema", None) for node in graph.graph.nodes)
        if any(schema is not None and schema.is_mutable for schema in schemas):
            graph = trace(torch.func.functionalize(graph), [x.detach() for x in sample.tensors()])
    graph.graph.eliminate_dead_code()
    return graph


ROUTES = {"dynamic": Dynamic, "static": Static}
