"""Compares rows of the table with eager. Many rows share one graph, since compiling is what takes time."""

import functools
import inspect
from dataclasses import dataclass

import torch
from operators.operands import OPERANDS
from torch.utils._pytree import tree_leaves

from latebind import _pipeline
from latebind._options import Options
from latebind._registration import Backend
from latebind.lowering.frontend.importer import rule_for
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.verifier import verify

MANY, SIZES = 19, (0, 1, 19)
REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)


@dataclass(frozen=True)
class Case:
    """A row of the table at one dtype."""

    row: object
    dtype: torch.dtype
    with_gradients: bool = False

    def __str__(self):
        return f"{inspect.getsource(self.row).strip()} in {self.dtype}"

    @property
    def makers(self):
        return [OPERANDS[name] for name in inspect.signature(self.row).parameters]

    @functools.cached_property
    def varying_dims(self):
        """For each operand, the dimension whose size is `n`, if it has one."""
        shapes = (list(make(self.dtype, MANY).shape) for make in self.makers)
        return [shape.index(MANY) if MANY in shape else None for shape in shapes]

    def operands(self, n):
        """The operands for size `n`, each at the start of a tensor that has room for `MANY`."""
        dims = self.varying_dims
        torch.manual_seed(n)
        rooms = [make(self.dtype, MANY) for make in self.makers]
        for make, part in zip(self.makers, _cut(rooms, dims, n), strict=True):
            part.copy_(make(self.dtype, n))
        return [x.requires_grad_(self.with_gradients and x.is_floating_point()) for x in rooms]

    def eager(self, n):
        """The results and gradients, or None where eager raises."""
        try:
            operands = self.operands(n)
            return _with_gradients([self.row(*_cut(operands, self.varying_dims, n))], [operands])[0]
        except REJECTIONS:
            return None

    def exact(self, n):
        """The results without the rounding of half precision."""
        operands = [x.float() if x.dtype == self.dtype else x for x in self.operands(n)]
        return _tensors(self.row(*_cut(operands, self.varying_dims, n)))


def _cut(operands, dims, n):
    return [x if dim is None else x.narrow(dim, 0, n) for x, dim in zip(operands, dims, strict=True)]


def _tensors(results):
    return [torch.as_tensor(leaf) for leaf in tree_leaves(results)]


def _with_gradients(results, operands):
    """For each row, its results followed by the gradients of its operands."""
    results = [_tensors(each) for each in results]
    outputs = [x for each in results for x in each if x.requires_grad]
    inputs = [x for each in operands for x in each if x.requires_grad]
    if not outputs:
        return results
    seeds = [(torch.arange(x.numel()) % 5 - 1.5).view(x.shape).to(x.dtype) for x in outputs]
    gradients = iter(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True))
    return [
        [*each, *(next(gradients) for x in given if x.requires_grad)]
        for each, given in zip(results, operands, strict=True)
    ]


def _assert_close(case, n, found, expected):
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=False)):
        ours, theirs, tolerances = ours.detach(), theirs.detach(), {}
        if theirs.dtype in (torch.float32, torch.complex64):  # Sums may run in another order.
            tolerances = {
                "rtol": 1e-5,
                "atol": 1e-5 * max([1, *theirs.abs().nan_to_num(0, 0).flatten().tolist()]),
            }
        if (
            ours.dtype == theirs.dtype == case.dtype in (torch.float16, torch.bfloat16)
            and ours.shape == theirs.shape
        ):
            # Eager rounds inside some operators. An element that is nearer the truth than eager's is right.
            exact = case.exact(n)[number].float()
            ours = torch.where((ours - exact).abs() <= (theirs - exact).abs(), theirs, ours)
        torch.testing.assert_close(
            ours, theirs, equal_nan=True, **tolerances, msg=lambda text, k=number: f"result {k}: {text}"
        )


class Batch:
    """One graph for many cases, which runs both in the interpreter and as native code."""

    def __init__(self, cases, engines=("interpreter", "native"), late=True):
        self.cases, self.engines, self.late, self.graphs = cases, engines, late, []
        self.expected = [{n: case.eager(n) for n in (SIZES if late else [MANY])} for case in cases]
        # Rows that accept every size share the first. Each of the others must be able to fail alone.
        places = [1 + k if None in expected.values() else 0 for k, expected in enumerate(self.expected)]
        rows = [(case.row, case.varying_dims, place) for case, place in zip(cases, places, strict=True)]

        def run_rows(operands, sizes):
            read = {place: sizes[place].item() if late else MANY for place in set(places)}
            pairs = zip(rows, operands, strict=True)
            return [row(*_cut(given, dims, read[place])) for (row, dims, place), given in pairs]

        backend = Backend(self._compile, Options(fallback="error"))
        self.compiled = torch.compile(run_rows, backend=backend, fullgraph=True, dynamic=False)

    def _compile(self, graph, options, constant_inputs):
        self.graphs.append(graph)
        program = lower_graph(graph)
        verify(program)
        runners = {"interpreter": lambda arguments: interpret(program, arguments)}
        if "native" in self.engines:
            runners["native"] = _pipeline.compile_aten_graph(graph, options)
        return lambda arguments: runners[self.engine](arguments)

    def _run(self, n, sizes):
        operands = [case.operands(size) for case, size in zip(self.cases, sizes, strict=True)]
        return _with_gradients(self.compiled(operands, torch.tensor([n, *sizes])), operands)

    def rules_used(self):
        traced = self
        if not self.graphs:  # A twin is traced, since this one may be asked for its faults later.
            torch.compiler.reset()
            traced = Batch(self.cases, ["interpreter"], self.late)
            traced.engine = "interpreter"
            traced._run(MANY, [MANY] * len(self.cases))
        modules = (module for graph in traced.graphs for module in graph.modules())
        return {rule.lower for module in modules for node in module.graph.nodes if (rule := rule_for(node))}

    def faults(self):
        torch.compiler.reset()
        for engine in self.engines:
            self.engine = engine
            for n in reversed(self.expected[0]):
                yield from (f"{self.engine}, n = {n}: {fault}" for fault in self._faults_at(n))
        if len(self.graphs) > 1 + any(case.with_gradients for case in self.cases):
            yield "the sizes did not share one compilation"

    def _faults_at(self, n):
        sizes = [MANY if expected[n] is None else n for expected in self.expected]
        for case, size, found, expected in zip(
            self.cases, sizes, self._run(n, sizes), self.expected, strict=True
        ):
            try:
                _assert_close(case, size, found, expected[size])
            except AssertionError as error:
                yield f"{case}: {error}"
        for number in (number for number, size in enumerate(sizes) if size != n):
            try:
                self._run(n, [*sizes[:number], n, *sizes[number + 1 :]])
            except REJECTIONS:
                continue
            yield f"{self.cases[number]}: eager raises, but the compiled function does not"
