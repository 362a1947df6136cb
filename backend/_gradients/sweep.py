"""Goes through one region's nodes in reverse, and records their gradients in a region of their own."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from latebind._gradients import formulas
from latebind._gradients.activity import is_region
from latebind._gradients.gradient import Gradient, any_of
from latebind._gradients.recording import CALL, Call, GradientRecorder
from latebind._torch_private import fake_tensors
from latebind._torch_private.fake_tensors import SYMBOLIC, formula
from latebind._torch_private.schemas import OpOverload
from latebind._tracer.graphs import Region
from latebind._tracer.interruptions import Refusal, replayed_trace

Gradients = dict[fx.Node, Gradient]


@dataclass
class Sweep:
    recorder: GradientRecorder
    active: set[fx.Node]
    # Updates the gradients for a branch or a loop.
    through_region: Callable[[Sweep, fx.Node, Gradients], None]
    # Around a backward that the program wrote.
    as_program: Callable[[], contextlib.AbstractContextManager[Any]]

    @contextlib.contextmanager
    def backward_of(self, forward: Region) -> Iterator[Region]:
        """A new region that may read the forward one's nodes and numbers."""
        # Whatever forward turns out to have to compute goes before its end.
        forward.graph.inserting_before(forward.graph.output_node())
        with self.recorder.graphs.nested(forward.facts) as region:
            region.forward, region.sources = forward, dict(forward.sources)
            region.required = set(forward.required)
            yield region

    def run(self, forward: Region, gradients: Gradients) -> None:
        """Leaves the gradients of the region's placeholders."""
        for node in reversed(list(forward.graph.nodes)):
            if node.op != "call_function" or node not in self.active:
                continue
            token = replayed_trace.set(node.meta["stack_trace"])
            try:
                if is_region(node):
                    self.through_region(self, node, gradients)
                elif node.target is not operator.getitem:
                    self._through_call(node, gradients)
            finally:
                replayed_trace.reset(token)

    def add(self, gradients: Gradients, node: fx.Node, gradient: Gradient) -> None:
        if gradient.value.layout != torch.strided:
            raise Refusal("cannot differentiate a function with a sparse gradient.", "Make it dense.")
        if node in self.active:
            gradient = Gradient(self.shaped_as(gradient.value, node), gradient.exists, gradient.is_masked)
            gradients[node] = gradients[node] + gradient if node in gradients else gradient

    def shaped_as(self, tensor: Tensor, node: fx.Node) -> Tensor:
        """The same tensor, with the node's names for its sizes."""
        shape, recorder = node.meta["val"].shape, self.recorder
        if list(map(formula, tensor.shape)) == list(map(formula, shape)):
            return tensor
        like = recorder.fake_env.tensor(shape, tensor.dtype, tensor.device)
        renamed = recorder.graphs.call(torch.ops.aten.alias.default, [recorder.node_of(tensor)], like)
        recorder.graphs.define_from(renamed)
        return recorder.track(like, renamed)

    def value_of(self, argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            return argument
        value, graphs = argument.meta["val"], self.recorder.graphs
        if isinstance(value, SYMBOLIC):
            graphs.define(formula(value), lambda: argument)
            return value
        if not isinstance(value, Tensor):
            return value
        tensor = self.recorder.tensor_for(argument)
        fake_tensors.share_count(value, tensor)
        return tensor

    def _through_call(self, node: fx.Node, gradients: Gradients) -> None:
        if node not in gradients and not (_has_several_results(node) and gradients.keys() & node.users):
            return
        call = node.meta.get(CALL) or self._call_of(node)
        incoming = [gradients.pop(x, None) if isinstance(x, fx.Node) else None for x in call.results]
        exists = any_of(each.exists for each in incoming if each)
        values = [None if x is None else x.value if x.exists is exists else x.masked() for x in incoming]
        wanted = [x for x in dict.fromkeys(call.operands) if x in self.active]
        outgoing: Sequence[Tensor | None]
        if not isinstance(call.target, OpOverload):
            with self.as_program():
                wanted, outgoing = list(call.args), formulas.of_function(self.recorder, call, values)
        elif formulas.picks_a_part(call) and incoming[0] and wanted[0] in gradients:
            total = gradients[wanted[0]]
            value = formulas.added_to_part(call, total.masked(), incoming[0].masked(), self.value_of)
            gradients[wanted[0]] = Gradient(value, any_of([total.exists, exists]), is_masked=True)
            return
        else:
            outgoing = formulas.of_operator(self.recorder, call, values, wanted, self.value_of)
        for operand, gradient in zip(wanted, outgoing, strict=True):
            if gradient is not None:
                self.add(gradients, operand, Gradient(gradient, exists))

    def _call_of(self, node: Any) -> Call:
        if not _has_several_results(node):
            return Call(node.target, node.args, node.kwargs, [node], has_one_result=True)
        items = {user.args[1]: user for user in node.users}
        for n, value in enumerate(node.meta["val"]):
            if n not in items and value is not None:
                items[n] = node.graph.call_function(operator.getitem, (node, n))
                items[n].meta.update(val=value, stack_trace=node.meta["stack_trace"])
        results = [items.get(n) for n in range(len(node.meta["val"]))]
        return Call(node.target, node.args, node.kwargs, results, has_one_result=False)


def _has_several_results(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], tuple | list)
