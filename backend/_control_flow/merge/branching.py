"""Traces both sides of a branch, or a loop's body, and rejoins the paths in one operator."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import sympy
import torch

from latebind._control_flow.merge import carried_memory, raising, sketching
from latebind._control_flow.merge.joining import Fork
from latebind._control_flow.merge.path_state import Cell, Origin, Outcome, Plan, State
from latebind._control_flow.merge.templates import Hole, Same, Template
from latebind._control_flow.objects import watching
from latebind._control_flow.values import Missing
from latebind._torch_private.fake_tensors import formula
from latebind._tracer.interface import Region, Tracer, active
from latebind._tracer.interruptions import CannotRejoin, Refusal
from latebind.lowering.errors import Location

Block = Callable[[], Any]
Survivors = Callable[[], Collection[int]]
# Each pass can only widen what a loop carries, so few are ever needed.
_MOST_PASSES = 14


class FunctionState(Protocol):
    """The Python state of the function that holds the branch or the loop."""

    def cells(self) -> Sequence[Cell]: ...

    def roots(self) -> Sequence[Any]: ...

    def variables(self) -> dict[str, Any]:
        """By name, for messages."""

    def ignored(self) -> Collection[int]:
        """The ids of the cells that nothing on the current path will read."""


def decide(condition: Any) -> Any:
    """True or False if all data give that value here, else the condition."""
    if isinstance(condition, bool):
        return condition
    with watching.paused():
        value = active.get().decide(formula(condition))
    return condition if value is None else value


def assume(condition: Any, message: str) -> None:
    """Raises when the program runs unless the condition holds, and goes on knowing that it does."""
    tracer = active.get()
    for claim in sympy.And.make_args(formula(condition)):
        if tracer.decide(claim) is not True:
            tracer.require(claim, message)


def suppose(condition: Any) -> None:
    """Goes on knowing that the condition holds, which the caller has proven."""
    if isinstance(condition, torch.SymBool):
        active.get().suppose(formula(condition))


def note(condition: Any) -> None:
    """Goes on knowing that the condition holds, as far as branches on it are concerned."""
    if isinstance(condition, torch.SymBool):
        active.get().note(formula(condition))


def _trace(
    state: State, function: FunctionState, fact: Any, block: Block, survivors: Survivors | None = None
) -> tuple[Region, Outcome | Exception]:
    with state.tracer.new_region(sympy.And.make_args(fact)) as region:
        try:
            with watching.extending(state.snapshot):
                block()
        except Exception as error:
            state.leave(region)
            return region, error
        except Refusal:
            state.leave(region)
            raise
        return region, state.leave(region, function.ignored(), survivors() if survivors else None)


def branch(
    function: FunctionState,
    condition: Any,
    then: Block,
    otherwise: Block,
    origin: Location | None = None,
    survivors: Survivors | None = None,
) -> Any:
    """`then() if condition else otherwise()`, for a condition that may depend on data.

    `survivors` gives the ids of the objects that outlive a path. Without it, all do.
    """
    condition = decide(condition)
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    with watching.paused():
        result, remaining = _branch(function, condition, then, otherwise, origin, survivors)
    return remaining() if remaining else result


def _branch(
    function: FunctionState,
    condition: Any,
    then: Block,
    otherwise: Block,
    origin: Location | None,
    survivors: Survivors | None,
) -> tuple[Any, Block | None]:
    """The result; or, if one side raises, the other side, which is then no branch."""
    tracer, result = active.get(), types.CellType(Missing.IGNORED)
    state = State(tracer, [result, *function.cells()], function.roots(), function.variables)
    sides = [(formula(condition), then, otherwise), (sympy.Not(formula(condition)), otherwise, then)]
    regions, outcomes = [], []
    for fact, block, other in sides:
        region, outcome = _trace(
            state, function, fact, functools.partial(_keep_result, block, result), survivors
        )
        if isinstance(outcome, Exception):
            assume(sympy.Not(fact), raising.message_for(outcome))
            return None, other
        regions.append(region)
        outcomes.append(outcome)
    plan = state.plan(outcomes, Fork(condition, origin))
    if (logic := _as_logic(tracer, condition, plan, regions, outcomes)) is not None:
        state.receive(logic, [], [])
        return result.cell_contents, None
    if not (plan.slots or plan.written or any(map(tracer.has_effect, regions))):
        state.receive(plan, [], [])
        return result.cell_contents, None
    origins = []
    for region, outcome in zip(regions, outcomes, strict=True):
        with tracer.reopened(region):
            nodes, sources = state.hand_on(plan, outcome)
            tracer.end_branch(nodes)
        origins.append(sources)
    state.receive(plan, tracer.add_branch(condition, regions, state.new_tensors(plan)), origins)
    return result.cell_contents, None


def rehearse(function: FunctionState, block: Block) -> tuple[Any, bool]:
    """Traces the block and undoes it. Returns its result, and whether it changed an object or a tensor."""
    results: list[Any] = []
    with watching.paused():
        state = State(active.get(), function.cells(), function.roots(), function.variables)
        _, outcome = _trace(state, function, sympy.true, lambda: results.append(block()))
    if isinstance(outcome, Exception):
        raise outcome
    return results[0], bool(outcome.objects or outcome.memory)


def _keep_result(block: Block, result: Cell) -> None:
    result.cell_contents = block()


def _as_logic(
    tracer: Tracer, condition: Any, plan: Plan, regions: Sequence[Region], outcomes: Sequence[Outcome]
) -> Plan | None:
    """For a branch that only chooses between conditions on known numbers: a plan that needs no region."""
    if plan.written or plan.objects or any(map(tracer.has_effect, regions)):
        return None
    variables: list[Template] = []
    for template, *values in zip(plan.variables, *(outcome.variables for outcome in outcomes), strict=True):
        if isinstance(template, Hole):
            if not all(isinstance(x, bool | torch.SymBool) and tracer.is_in_scope(x) for x in values):
                return None
            merged = _choose(formula(condition), *map(formula, values))
            template = Same(merged, tracer.number(merged))
        elif not isinstance(template, Same):
            return None
        variables.append(template)
    return Plan(variables, {}, [], [], plan.uncertain)


def _choose(condition: Any, first: Any, second: Any) -> Any:
    if first is sympy.true or second is sympy.true:
        return condition | second if first is sympy.true else ~condition | first
    return (condition & first) | (~condition & second)


def loop(function: FunctionState, condition: Any, step: Block) -> None:
    """While the condition holds, runs `step`, which returns the next condition.

    What the loop carries is found by tracing the body until that no longer changes. If the first step sets
    an object up, as it does an empty cache, and is sure to be taken, it is unrolled.
    """
    try:
        with watching.paused():
            if isinstance(condition, torch.SymBool) and active.get().always_holds(formula(condition)):
                note(condition)
            return _loop(function, condition, step)
    except CannotRejoin as refusal:
        if decide(condition) is not True:
            raise
        refusal.dismiss()
    if (condition := step()) is not False:
        with watching.paused():
            _loop(function, condition, step)


def _loop(function: FunctionState, condition: Any, step: Block) -> None:
    tracer, again = active.get(), types.CellType(Missing.IGNORED)
    state = State(tracer, function.cells(), function.roots(), function.variables)
    outcomes, origins = [state.initial], list[Sequence[Origin]]()
    plan = state.plan(outcomes)
    carried: list[torch.Tensor] = []

    def body() -> None:
        params = tracer.start_loop_body(state.new_tensors(plan))
        with watching.paused():
            carried[:] = state.receive(plan, params, [start, *origins])
        again.cell_contents = step()

    may_sketch = True
    for _ in range(_MOST_PASSES):
        initial, start = state.hand_on(plan, state.initial)
        with sketching.new_pass(may_sketch) as this:
            region, outcome = _trace(state, function, sympy.true, body)
        if isinstance(outcome, Exception):
            if this.has_stand_ins and not sketching.is_thrown_away():
                may_sketch = False
                continue
            assume(sympy.Not(formula(condition)), raising.message_for(outcome))
            return
        outcomes.append(outcome)
        wider = state.plan(outcomes)
        if sketching.is_thrown_away():
            sketching.note_stand_ins()
            _, start = state.hand_on(wider, state.initial)
            state.receive(wider, tracer.start_loop_body(state.new_tensors(wider)), [start])
            return
        if wider != plan:
            plan, origins = wider, []
            continue
        if this.has_stand_ins:
            may_sketch = False
            continue
        with tracer.reopened(region):
            following, end = state.hand_on(plan, outcome)
            tracer.end_loop_body(following, again.cell_contents)
            filled = state.positive_sizes(plan, following)
        parameters = list(map(tracer.memory_of, carried))
        ends = carried_memory.ends_of_any_step(region, parameters, end)
        is_written = bool(plan.written) or any(memory.was_written for memory in parameters)
        may_write_alias = not origins and is_written and carried_memory.leaves_aliases(region, end)
        if may_write_alias or carried_memory.stale(ends) - carried_memory.stale([start, *origins]):
            origins += ends  # The next step may write or read those, so the body is traced with them.
            continue
        tensors = state.new_tensors(plan, filled if decide(condition) is True else ())
        results = tracer.add_loop(condition, region, initial, tensors)
        state.receive(plan, results, [start, *ends])
        return
    raise Refusal(
        "cannot export this loop: what its variables hold changes in kind at every step.",
        "Give each variable one type and one number of dimensions before the loop.",
    )
