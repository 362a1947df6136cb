"""The gradient of a branch is a branch on the same condition. That of a loop takes its steps in reverse.

Both are handed each operand's gradient so far and add to it, in place where they can.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._gradients import residuals
from latebind._gradients.gradient import Gradient
from latebind._gradients.sweep import Gradients, Sweep
from latebind._gradients.tapes import Results, Tapes
from latebind._torch_private.fake_tensors import formula
from latebind._tracer.operators import BRANCH
from latebind._tracer.pruning import FIRST_OPERAND, subgraphs
from latebind._tracer.region_editing import results_of
from latebind._tracer.region_tracer import RegionTracer

_CPU = torch.device("cpu")


def through_region(sweep: Sweep, node: Any, gradients: Gradients) -> None:
    incoming = {user.args[1]: gradients.pop(user) for user in list(node.users) if user in gradients}
    if incoming:
        (_Branch if node.target is BRANCH else _Loop)(sweep, node, gradients).differentiate(incoming)


class _Backward:
    def __init__(self, sweep: Sweep, node: Any, gradients: Gradients) -> None:
        self.sweep, self.node, self.gradients = sweep, node, gradients
        self.tracer, self.graphs = RegionTracer(sweep.recorder), sweep.recorder.graphs
        self.operands: Sequence[fx.Node] = node.args[FIRST_OPERAND:]

    def like(self, node: fx.Node) -> Tensor:
        value = node.meta["val"]
        return self.tracer.new_tensor(value.shape, value.dtype, value.device)

    def flag(self) -> Tensor:
        return self.tracer.new_tensor((), torch.bool, _CPU)

    def handed_on(self, gradient: Gradient | None, of: fx.Node, has_flag: bool) -> list[fx.Node]:
        gradient = gradient or Gradient.absent(of.meta["val"])
        tensors = [gradient.masked(), gradient.flag()] if has_flag else [gradient.value]
        return list(map(self.tracer.read, tensors))

    def received(self, nodes: list[fx.Node], has_flag: bool) -> Gradient:
        """Takes its nodes from the front of the list."""
        value = self.tracer.bind(nodes.pop(0))
        return Gradient(value, self.tracer.bind(nodes.pop(0)) if has_flag else True, is_masked=True)


def _always_exists(gradient: Gradient | None) -> bool:
    return gradient is not None and gradient.exists is True


class _Branch(_Backward):
    def differentiate(self, incoming: Mapping[int, Gradient]) -> None:
        sides, found = [], []
        for graph in subgraphs(self.node):
            forward, results = self.graphs.closed[graph], results_of(graph)
            params = dict(zip(self.operands, graph.find_nodes(op="placeholder"), strict=True))
            inner = {param: self.gradients[x] for x, param in params.items() if x in self.gradients}
            with self.sweep.backward_of(forward) as side:
                for n, gradient in incoming.items():
                    self.sweep.add(inner, results[n], gradient)
                self.sweep.run(forward, inner)
            sides.append(side)
            found.append({operand: inner.get(param) for operand, param in params.items()})
        has_flag = {
            operand: not all(_always_exists(each[operand]) for each in found)
            for operand in self.operands
            if any(each[operand] is not self.gradients.get(operand) for each in found)
        }
        if not has_flag:
            return
        for side, gradients in zip(sides, found, strict=True):
            with self.graphs.reopened(side):
                parts = (self.handed_on(gradients[x], x, flagged) for x, flagged in has_flag.items())
                self.tracer.end_branch([node for part in parts for node in part])
                assert side.forward is not None
                residuals.supply(self.graphs, (), Results(self.graphs, self.node, side.forward).restore)
        likes = [
            like for x, flagged in has_flag.items() for like in [self.like(x), self.flag()][: 1 + flagged]
        ]
        nodes = self.tracer.add_branch(self.node.args[0], sides, likes)
        for operand, flagged in has_flag.items():
            self.gradients[operand] = self.received(nodes, flagged)


class _Loop(_Backward):
    """It carries the step's number, the gradient of what forward carries, and that of the other operands."""

    def differentiate(self, incoming: Mapping[int, Gradient]) -> None:
        (graph,) = subgraphs(self.node)
        self.body, self.count = self.graphs.closed[graph], self.node.args[2]
        self.params, self.results = graph.find_nodes(op="placeholder"), results_of(graph)
        self.finals = self.node.meta["val"]
        before = dict(incoming)
        for n, operand in list(enumerate(self.operands))[self.count :]:
            if operand in self.gradients:
                before[n] = self.gradients[operand]
        # By position among the operands. Each pass can only add to it, or set a flag.
        has_flag = {n: each.exists is not True for n, each in before.items()}
        has_flag |= {
            n: True
            for n, x in enumerate(self.params)
            if n >= self.count and x in self.sweep.active and n not in before
        }
        while True:
            with self.sweep.backward_of(self.body) as region:
                step, given, found = self._trace_step(has_flag)
                wider = {
                    n: has_flag.get(n, True) or not _always_exists(found[n])
                    for n in range(len(self.params))
                    if n in has_flag or found[n]
                }
                if wider == has_flag:
                    tapes = Tapes(self.graphs, self.node, self.body)
                    self._end_step(step, found, has_flag, tapes)
                    break
            has_flag = wider
        steps = self.sweep.value_of(tapes.count_steps())
        initial = [self.tracer.read(torch.scalar_tensor(steps, dtype=torch.int64, device=_CPU))]
        ends = {user.args[1]: user for user in self.node.users}
        for n, flagged in sorted(has_flag.items()):
            initial += self.handed_on(before.get(n), ends[n] if n < self.count else self.operands[n], flagged)
        nodes = self.tracer.add_loop(steps > 0, region, initial, self._carried(has_flag))[1:]
        after = {n: self.received(nodes, flagged) for n, flagged in sorted(has_flag.items())}
        for n in (n for n in after if n >= self.count and found[n] is not given[n]):
            self.gradients[self.operands[n]] = after[n]
        for n in (n for n in after if n < self.count):
            self.sweep.add(self.gradients, self.operands[n], after[n])

    def _carried(self, has_flag: Mapping[int, bool]) -> list[Tensor]:
        """With a new name for each size that changes from step to step."""
        tensors = [self.tracer.new_tensor((), torch.int64, _CPU)]
        for n, flagged in sorted(has_flag.items()):
            value = self.params[n].meta["val"]
            sizes = zip(value.shape, (self.finals[n] if n < self.count else value).shape, strict=True)
            shape = [a if formula(a) == formula(b) else self.tracer.new_size(0) for a, b in sizes]
            tensors += [self.tracer.new_tensor(shape, value.dtype, value.device), self.flag()][: 1 + flagged]
        return tensors

    def _trace_step(self, has_flag: Mapping[int, bool]) -> tuple[Any, dict[int, Gradient], list[Any]]:
        """The step's number, the gradients that it is given, and those that it leaves for each operand."""
        counter, *nodes = self.tracer.start_loop_body(self._carried(has_flag))
        step = self.tracer.bind(counter).item() - 1
        given = {n: self.received(nodes, flagged) for n, flagged in sorted(has_flag.items())}
        inner = {self.params[n]: each for n, each in given.items() if n >= self.count}
        for n in (n for n in given if n < self.count):
            self.sweep.add(inner, self.results[n], given[n])
        self.sweep.run(self.body, inner)
        return step, given, [inner.get(param) for param in self.params]

    def _end_step(self, step: Any, found: Sequence[Any], has_flag: Mapping[int, bool], tapes: Tapes) -> None:
        following = [self.tracer.read(torch.scalar_tensor(step, dtype=torch.int64, device=_CPU))]
        for n, flagged in sorted(has_flag.items()):
            following += self.handed_on(found[n], self.params[n], flagged)
        self.tracer.end_loop_body(following, step > 0)
        tapes.step = step
        residuals.supply(self.graphs, self.params[: self.count], tapes.restore)
