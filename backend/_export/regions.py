"""Traces both sides of a branch, or a loop's body, and rejoins the paths in one operator."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import sympy
import torch
from torch import fx

from latebind._export import raising, watching
from latebind._export.cleanup import has_effect
from latebind._export.graphs import Region
from latebind._export.interruptions import Refusal
from latebind._export.joining import Fork
from latebind._export.operators import BRANCH, LOOP
from latebind._export.recorder import Recorder, active
from latebind._export.state import Cell, Origin, Outcome, Plan, State
from latebind._export.templates import Hole, Same, Template
from latebind._export.values import Missing
from latebind._torch_private.fake_tensors import formula
from latebind.lowering.errors import Location

Block = Callable[[], Any]
# Each pass can only widen what a loop carries, so few are ever needed.
_MOST_PASSES = 12


class Scope(Protocol):
    """The Python state of the function that holds the branch or the loop."""

    def cells(self) -> Sequence[Cell]: ...

    def roots(self) -> Sequence[Any]: ...

    def ignored(self) -> Collection[int]:
        """The ids of the cells that nothing on the current path will read."""


def decide(condition: Any) -> Any:
    """True or False if all data give that answer here, else the condition."""
    if isinstance(condition, bool):
        return condition
    recorder = active.get()
    with watching.paused():
        answer = recorder.world.decide(formula(condition), recorder.graphs.region.facts)
    return condition if answer is None else answer


def assume(condition: Any, message: str) -> None:
    """Raises when the program runs unless the condition holds, and goes on knowing that it does."""
    recorder = active.get()
    for claim in sympy.And.make_args(formula(condition)):
        if recorder.world.decide(claim, recorder.graphs.region.facts) is not True:
            recorder.graphs.require(claim, message)
            recorder.graphs.region.facts.append(claim)
            if claim.free_symbols and recorder.graphs.region.parent is None:
                torch._check(recorder.world.number(claim))


def suppose(condition: Any) -> None:
    """Goes on knowing that the condition holds, which the caller has proven."""
    if isinstance(condition, torch.SymBool):
        active.get().graphs.region.facts.append(formula(condition))
        torch._check(condition)


def _trace(state: State, scope: Scope, fact: Any, block: Block) -> tuple[Region, Outcome | Exception]:
    with state.recorder.graphs.nested(sympy.And.make_args(fact)) as region:
        try:
            with watching.extending(state.heap):
                block()
        except Exception as error:
            state.leave(region)
            return region, error
        except Refusal:
            state.leave(region)
            raise
        return region, state.leave(region, scope.ignored())


def branch(
    scope: Scope, condition: Any, then: Block, otherwise: Block, origin: Location | None = None
) -> Any:
    """`then() if condition else otherwise()`, for a condition that may depend on data."""
    condition = decide(condition)
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    with watching.paused():
        result, remaining = _branch(scope, condition, then, otherwise, origin)
    return remaining() if remaining else result


def _branch(
    scope: Scope, condition: Any, then: Block, otherwise: Block, origin: Location | None
) -> tuple[Any, Block | None]:
    """The result; or, if one side raises, the other side, which is then no branch."""
    recorder, result = active.get(), types.CellType(Missing.IGNORED)
    state = State(recorder, [result, *scope.cells()], scope.roots())
    sides = [(formula(condition), then, otherwise), (sympy.Not(formula(condition)), otherwise, then)]
    regions, outcomes = [], []
    for fact, block, other in sides:
        region, outcome = _trace(state, scope, fact, lambda: setattr(result, "cell_contents", block()))  # noqa: B023
        if isinstance(outcome, Exception):
            assume(sympy.Not(fact), raising.message_for(outcome))
            return None, other
        regions.append(region)
        outcomes.append(outcome)
    plan = state.plan(outcomes, Fork(condition, origin))
    if (logic := _as_logic(recorder, condition, plan, regions, outcomes)) is not None:
        state.receive(logic, [], [])
        return result.cell_contents, None
    if not (plan.slots or plan.written or any(has_effect(n) for each in regions for n in each.graph.nodes)):
        state.receive(plan, [], [])
        return result.cell_contents, None
    origins = []
    for region, outcome in zip(regions, outcomes, strict=True):
        with recorder.graphs.reopened(region):
            nodes, sources = state.hand_on(plan, outcome)
            region.graph.output(tuple(nodes or [_nothing(recorder)]))
        origins.append(sources)
    subgraphs, operands = recorder.graphs.close(regions)
    _call(state, plan, BRANCH, (condition, *subgraphs, *operands), origins)
    return result.cell_contents, None


def _as_logic(
    recorder: Recorder, condition: Any, plan: Plan, regions: Sequence[Region], outcomes: Sequence[Outcome]
) -> Plan | None:
    """For a branch that only chooses between conditions on known numbers: a plan that needs no region."""
    if plan.written or plan.objects or any(has_effect(n) for each in regions for n in each.graph.nodes):
        return None
    variables: list[Template] = []
    for template, *values in zip(plan.variables, *(outcome.variables for outcome in outcomes), strict=True):
        if isinstance(template, Hole):
            if not all(isinstance(x, bool | torch.SymBool) and recorder.is_in_scope(x) for x in values):
                return None
            merged = _choose(formula(condition), *map(formula, values))
            template = Same(merged, recorder.world.number(merged))
        elif not isinstance(template, Same):
            return None
        variables.append(template)
    return Plan(variables, {}, [], [], plan.uncertain)


def _choose(condition: Any, first: Any, second: Any) -> Any:
    if first is sympy.true or second is sympy.true:
        return condition | second if first is sympy.true else ~condition | first
    return (condition & first) | (~condition & second)


def _nothing(recorder: Recorder) -> fx.Node:
    """A result for a region that has none, since a saved operator needs one."""
    return recorder.node_of(torch.zeros((), dtype=torch.bool))


def _call(state: State, plan: Plan, op: Any, args: Any, origins: Sequence[Sequence[Origin]]) -> None:
    recorder = state.recorder
    tensors = state.new_tensors(plan)
    spare = [] if tensors else [recorder.world.tensor((), torch.bool, torch.device("cpu"))]
    node = recorder.graphs.call(op, args, (*tensors, *spare))
    state.receive(plan, [recorder.graphs.item(node, n) for n in range(len(tensors))], origins)


def loop(scope: Scope, condition: Any, step: Block) -> None:
    """While the condition holds, runs `step`, which returns the next condition.

    What the loop carries is found by tracing the body until that no longer changes.
    """
    with watching.paused():
        _loop(scope, condition, step)


def _loop(scope: Scope, condition: Any, step: Block) -> None:
    recorder, again = active.get(), types.CellType(Missing.IGNORED)
    state = State(recorder, scope.cells(), scope.roots())
    outcomes, origins = [state.initial], list[Sequence[Origin]]()
    plan = state.plan(outcomes)

    def body() -> None:
        region = recorder.graphs.region
        params = [region.placeholder("carried", tensor) for tensor in state.new_tensors(plan)]
        with watching.paused():
            state.receive(plan, params, [start, *origins])
        if not params:
            region.placeholder("carried", recorder.world.tensor((), torch.bool, torch.device("cpu")))
        again.cell_contents = step()

    for _ in range(_MOST_PASSES):
        initial, start = state.hand_on(plan, state.initial)
        region, outcome = _trace(state, scope, sympy.true, body)
        if isinstance(outcome, Exception):
            assume(sympy.Not(formula(condition)), raising.message_for(outcome))
            return
        outcomes.append(outcome)
        wider = state.plan(outcomes)
        if wider != plan:
            plan, origins = wider, []
            continue
        with recorder.graphs.reopened(region):
            following, end = state.hand_on(plan, outcome)
            test = torch.scalar_tensor(_as_integer(again.cell_contents), dtype=torch.bool)
            region.graph.output((*(following or [_nothing(recorder)]), recorder.node_of(test)))
        if not origins and _writes_through_alias(recorder, region, plan, end):
            origins = [end]
            continue
        initial = initial or [_nothing(recorder)]
        subgraphs, operands = recorder.graphs.close([region], len(initial))
        _call(state, plan, LOOP, (condition, *subgraphs, len(initial), *initial, *operands), [start, end])
        return
    raise Refusal(
        "cannot export this loop: what its variables hold changes in kind at every step.",
        "Give each variable one type and one number of dimensions before the loop.",
    )


def _as_integer(condition: Any) -> Any:
    return torch.sym_ite(condition, 1, 0) if isinstance(condition, torch.SymBool) else condition


def _writes_through_alias(recorder: Recorder, region: Region, plan: Plan, end: Sequence[Origin]) -> bool:
    """Whether a step may write to a tensor that the step before left sharing its memory."""
    memories = [each for memory, _ in end for each in (memory, *memory.twins)]
    is_shared = len(set(memories)) < len(memories) or any(memory.region is not region for memory in memories)
    params = region.graph.find_nodes(op="placeholder")[: len(plan.slots)]
    is_written = any(recorder.view_of(param.meta["val"]).memory.was_written for param in params)
    return is_shared and (is_written or bool(plan.written))
