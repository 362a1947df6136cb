"""The `Tracer` that export gives control flow. Its regions become `latebind_branch` and `latebind_loop`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private.symbols import Size
from latebind._tracer import conditions, pruning
from latebind._tracer.interface import Formula, Memory, Uncertain
from latebind._tracer.operators import BRANCH, LOOP
from latebind._tracer.recorder import Recorder


class RegionTracer:
    """A saved operator needs at least one result, so a region that has none is given an unused flag."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._graphs, self._env = recorder, recorder.graphs, recorder.fake_env

    # Numbers

    def decide(self, condition: Formula) -> bool | None:
        return self._env.decide(condition, self._graphs.region.facts)

    def require(self, claim: Formula, message: str) -> None:
        self._graphs.require(claim, message)
        self._graphs.region.facts.append(claim)
        if claim.free_symbols and self._graphs.region.parent is None:
            torch._check(self.number(claim))

    def suppose(self, claim: Formula) -> None:
        self._graphs.region.facts.append(claim)
        torch._check(self.number(claim))

    def note(self, fact: Formula) -> None:
        self._graphs.region.facts.append(fact)

    def always_holds(self, condition: Formula) -> bool:
        return conditions.constant_value(self._graphs, self._graphs.number(condition)) is True

    def number(self, formula: Formula) -> Any:
        return self._env.number(formula)

    def can_compute(self, formula: Formula) -> bool:
        return self._graphs.knows(formula)

    def is_valid_size(self, formula: Formula) -> bool:
        return formula.is_polynomial() is True and self._env.decide(formula >= 0) is True

    def new_size(self, least: int) -> Size:
        return self._env.size(least)

    # Tensors

    def new_tensor(self, shape: Sequence[Size], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._env.tensor(shape, dtype, device)

    def is_in_scope(self, value: Any) -> bool:
        return self._recorder.is_in_scope(value)

    def read(self, tensor: Tensor) -> fx.Node:
        return self._recorder.node_of(tensor)

    def test(self, tensor: Tensor) -> Any:
        if (found := conditions.comparison_of(self._graphs, self.read(tensor))) is None:
            return tensor.item()
        (key, is_negated), region = found, self._graphs.region
        earlier = next((each.tests[key] for each in region.outwards() if key in each.tests), None)
        outcome, was_negated = earlier or region.tests.setdefault(key, (tensor.item(), is_negated))
        return outcome if was_negated == is_negated else torch.sym_not(outcome)

    def bind(self, node: fx.Node) -> Tensor:
        self._graphs.define_from(node)
        return self._recorder.track(node.meta["val"], node)

    def in_new_memory(self, tensor: Tensor) -> Tensor:
        return self._recorder.track(tensor.detach(), self.read(tensor))

    def memory_of(self, tensor: Tensor) -> Memory:
        return self._recorder.view_of(tensor).memory

    def overwrite(self, memory: Memory, contents: fx.Node | Uncertain) -> None:
        self._recorder.memories.replace(memory, contents)

    def undo_writes(self, region: Any) -> dict[Memory, fx.Node | Uncertain]:
        return self._recorder.memories.undo(region)

    # Regions

    def before_unrolling(self, steps: int) -> None:
        pass

    def new_region(self, facts: Sequence[Formula]) -> AbstractContextManager[Any]:
        return self._graphs.nested(facts)

    def reopened(self, region: Any) -> AbstractContextManager[None]:
        return self._graphs.reopened(region)

    def has_effect(self, region: Any) -> bool:
        return any(map(pruning.has_effect, region.graph.nodes))

    def start_loop_body(self, carried: Sequence[Tensor]) -> list[fx.Node]:
        params = [self._graphs.region.placeholder("carried", like) for like in carried or [self._flag()]]
        return params[: len(carried)]

    def end_loop_body(self, carried: Sequence[fx.Node], goes_on: Any) -> None:
        nodes = self._at_least_one(carried)
        as_integer = torch.sym_ite(goes_on, 1, 0) if isinstance(goes_on, torch.SymBool) else goes_on
        test = torch.scalar_tensor(as_integer, dtype=torch.bool)
        self._graphs.region.graph.output((*nodes, self.read(test)))

    def end_branch(self, results: Sequence[fx.Node]) -> None:
        self._graphs.region.graph.output(tuple(self._at_least_one(results)))

    def add_branch(self, condition: Any, sides: Sequence[Any], results: Sequence[Tensor]) -> list[fx.Node]:
        subgraphs, operands = self._graphs.close(sides)
        return self._call(BRANCH, (condition, *subgraphs, *operands), results)

    def add_loop(
        self, condition: Any, body: Any, initial: Sequence[fx.Node], results: Sequence[Tensor]
    ) -> list[fx.Node]:
        carried = self._at_least_one(initial)
        subgraphs, operands = self._graphs.close([body], len(carried))
        return self._call(LOOP, (condition, *subgraphs, len(carried), *carried, *operands), results)

    def _call(self, operator: Any, args: Sequence[Any], results: Sequence[Tensor]) -> list[fx.Node]:
        node = self._graphs.call(operator, args, tuple(results or [self._flag()]))
        return [self._graphs.item(node, n) for n in range(len(results))]

    def _flag(self) -> Tensor:
        return self.new_tensor((), torch.bool, torch.device("cpu"))

    def _at_least_one(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        if not nodes:
            return [self.read(torch.zeros((), dtype=torch.bool))]
        return [self._graphs.local(node) for node in nodes]
