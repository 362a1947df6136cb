"""One call of a converted function: its variables, and how it is leaving the current block."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from latebind._control_flow.merge import branching
from latebind._control_flow.merge.branching import Block, decide
from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.merge.path_state import Cell
from latebind._control_flow.merge.templates import identity
from latebind._control_flow.objects import iterators, watching
from latebind._control_flow.objects.holders import ATOMS, read_cell
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot, reachable_from
from latebind._control_flow.runtime import callers
from latebind._control_flow.runtime.sequences import (
    Counted,
    CountedIterator,
    as_counted,
    has_late_length,
    iter_,
)
from latebind._control_flow.runtime.variables import fork_of, is_none, negation, read, truth
from latebind._control_flow.values import Missing
from latebind._tracer.interface import active
from latebind._tracer.interruptions import Refusal, current_location
from latebind.lowering.errors import Location

Body = Callable[[Any], None]
# A loop of known length that breaks on data stays a loop if more steps than this remain.
_MOST_UNROLLED_STEPS = 4
_MOST_GUARDED_STEPS = 2000


def _nothing() -> None:
    return None


def _is_shared(cell: Cell) -> bool:
    value = read_cell(cell)
    # The cell, `value` and this call's argument are three.
    return not isinstance(value, (*ATOMS, torch.Tensor)) and sys.getrefcount(value) > 3


class Frame:
    def __init__(self, own: Any = _nothing, shared: Any = _nothing, has_finally: bool = False) -> None:
        """Takes closures over the function's variables, and over those that it shares with an outer one."""
        caller, self._has_finally = sys._getframe(1), has_finally
        self._code, self._closures = caller.f_code, (own, shared)
        self._own, self._shared = list(own.__closure__ or ()), shared.__closure__ or ()
        # The caller keeps these, whatever becomes of the variables.
        self._arguments = [cell.cell_contents for cell in self._own if _is_shared(cell)]
        self._leaving = types.CellType(False)  # the rest of the block is skipped
        self._broke = types.CellType(False)  # and so is the rest of the loop
        self._returned = types.CellType(False)  # and so is the rest of the function
        self._flags = self._leaving, self._broke, self._returned
        self._result = types.CellType(Missing.IGNORED)
        self._last_return: Location | None = None
        self._older: ObjectSnapshot | None = None  # of the objects that were there before this call

    # What regions save and join

    def cells(self) -> Sequence[Cell]:
        return [*self._flags, self._result, *self._own]

    def roots(self) -> Sequence[Any]:
        return [*self._shared, *self._arguments]

    def ignored(self) -> Collection[int]:
        is_over = self._returned.cell_contents is True and not self._has_finally
        return set(map(id, self._own)) if is_over else ()

    def variables(self) -> dict[str, Any]:
        cells = (zip(x.__code__.co_freevars, x.__closure__ or (), strict=True) for x in self._closures)
        return {name: read_cell(cell) for pairs in cells for name, cell in pairs}

    def noting_older_objects(self, body: Block) -> None:
        """Runs the function's body, so that `last_branch` can tell which objects the callers may hold."""
        if watching.current.get() is None:  # on another thread
            return body()
        with watching.paused():
            self._older = ObjectSnapshot([*map(read_cell, self._own), tuple(self.roots())], self.cells())
            with watching.extending(self._older):
                return body()

    def _survivors(self) -> Collection[int]:
        """The ids of the objects that anything can still get at, from the end of the current path."""
        assert self._older is not None
        ignored, cells = self.ignored(), set(map(id, self.cells()))
        older = [each for key, each in self._older.reached.items() if key not in cells]
        stored = [value for new in self._older.changes().values() for value in new.values]
        held = [read_cell(cell) for cell in self.cells() if id(cell) not in ignored]
        return reachable_from([*older, *stored, *held, *watching.watcher_now().managers])

    @contextlib.contextmanager
    def _variable(self, value: Any) -> Iterator[Cell]:
        self._own.append(cell := types.CellType(value))
        del value
        try:
            yield cell
        finally:
            self._own.pop()

    # Exits

    def continue_(self) -> None:
        self._leaving.cell_contents = True

    def break_(self) -> None:
        self._leaving.cell_contents = self._broke.cell_contents = True

    def return_(self, value: Any) -> None:
        self.break_()
        self._returned.cell_contents = True
        self._result.cell_contents = value
        if value is not None:
            self._last_return = current_location()

    def finish(self) -> Any:
        result, self._result.cell_contents = self._result.cell_contents, None
        if fork_of(result) and callers.accepts_either(sys._getframe(2)):
            return result
        return read(result, f"the result of `{self._code.co_name}`", location=self._last_return)

    def unless_leaving(self, block: Block) -> None:
        self._unless(self._leaving, block)

    def _unless(self, flag: Cell, block: Block) -> None:
        skipped = flag.cell_contents

        def go_on() -> None:
            self._start_block()
            block()

        branching.branch(self, skipped, lambda: self._know_set(skipped), go_on)

    def _know_set(self, condition: Any) -> None:
        for flag in self._flags:
            if identity(flag.cell_contents) == identity(condition):
                flag.cell_contents = True

    def _start_block(self) -> None:
        for flag in self._flags:
            flag.cell_contents = False
        self._result.cell_contents = Missing.IGNORED

    # Branches

    def branch(self, condition: Any, then: Block, otherwise: Block) -> None:
        branching.branch(self, condition, then, otherwise)

    def last_branch(self, condition: Any, then: Block, otherwise: Block) -> None:
        """A branch that ends its block. Objects that nothing can read after it need not be joined."""
        branching.branch(self, condition, then, otherwise, survivors=self._survivors)

    def choose(self, condition: Any, then: Block, otherwise: Block) -> Any:
        """The result is like a variable's value: it has to be `read`."""
        return branching.branch(self, condition, then, otherwise)

    def for_each_kind(self, operands: Any, statement: Block) -> None:
        """Traces a statement once for each kind of value that it may read. `operands` closes over those."""

        def split(done: frozenset[Any]) -> None:
            forks = filter(None, (fork_of(read_cell(cell)) for cell in operands.__closure__))
            if (fork := next((x for x in forks if identity(x.condition) not in done), None)) is None:
                return statement()
            side = functools.partial(split, done | {identity(fork.condition)})
            return branching.branch(self, fork.condition, side, side, fork.origin)

        split(frozenset())

    def both(self, first: Any, second: Block) -> Any:
        condition = truth(first)
        return self.choose(condition, second, lambda: False if isinstance(first, torch.SymBool) else first)

    def either(self, first: Any, second: Block) -> Any:
        condition = truth(first)
        return self.choose(condition, lambda: True if isinstance(first, torch.SymBool) else first, second)

    def variable_truth(self, value: Any, name: str) -> Any:
        return self.both(negation(is_none(value, name)), lambda: truth(read(value, name)))

    # Loops

    def _goes_on(self, test: Block) -> Any:
        return truth(self.both(negation(self._broke.cell_contents), test))

    def _step(self, body: Callable[[], None]) -> None:
        self._start_block()
        body()
        self._leaving.cell_contents = self._broke.cell_contents

    def _end_loop(self, otherwise: Block) -> None:
        broke = self._broke.cell_contents
        self._leaving.cell_contents = self._broke.cell_contents = self._returned.cell_contents

        def finish() -> None:
            self._start_block()
            otherwise()

        if otherwise is not _nothing:
            branching.branch(self, broke, _nothing, finish)

    def repeat(self, test: Block, body: Block, otherwise: Block = _nothing, operands: Any = None) -> None:
        """`while`: steps are unrolled for as long as the test is decided while tracing.

        `operands` closes over the variables of a test that only compares them.
        """
        outcomes = []

        def recorded_test() -> Any:
            outcomes.append(truth(test()))
            return outcomes[-1]

        def step() -> Any:
            self._step(body)
            return self._goes_on(recorded_test)

        def step_knowing_test() -> Any:
            cells = operands.__closure__ if operands else ()
            if cells and all(isinstance(read_cell(x), torch.Tensor | torch.SymInt | int) for x in cells):
                branching.note(truth(test()))
            return step()

        with self._own_flags():
            condition = recorded_test()
            while condition is True:
                condition = step()
            if condition is not False:
                branching.loop(self, condition, step_knowing_test)
                if all(outcome is True for outcome in outcomes):
                    self._know_set(self._broke.cell_contents)
            self._end_loop(otherwise)

    @contextlib.contextmanager
    def _own_flags(self) -> Iterator[None]:
        """A loop in a `finally` block runs while the function may already be leaving."""
        cells = [*self._flags, self._result]
        pending = [cell.cell_contents for cell in cells]
        yield
        if pending[0] is not False:
            for cell, value in zip(cells, pending, strict=True):
                cell.cell_contents = value

    def iterate(self, items: Any, body: Body, otherwise: Block = _nothing) -> None:
        if isinstance(items, Generated) and has_late_length(items.items):
            return self.iterate(items.items, functools.partial(self._if_kept, items, body), otherwise)
        counted = as_counted(items)
        with self._own_flags():
            if isinstance(items, CountedIterator) and counted is not None:
                start, items.position = items.position, None
                items.position = start + self._go_through(counted, counted, body)
            else:
                self._go_through(items, counted, body)
            self._end_loop(otherwise)

    def _if_kept(self, generated: Generated, body: Body, item: Any) -> None:
        test, value = generated.each(item)
        self.branch(test(), lambda: body(value()), _nothing)

    def _go_through(self, items: Any, counted: Counted | None, body: Body) -> Any:
        """Returns the number of steps taken, if the items are counted."""
        if counted is not None and has_late_length(counted):
            return self._count(counted, 0, body)
        if counted is not None and counted.length is not None and (tracer := active.get(None)):
            tracer.before_unrolling(counted.length)
        guarded, steps = 0, 0
        watched: iterators.Watched | None = None
        self._start_block()
        for item in items:
            if (
                guarded == 1
                and counted is not None
                and (end := self._as_loop(counted, steps, body)) is not None
            ):
                return end
            self._unless(self._broke, lambda: self._step(lambda: body(item)))  # noqa: B023
            steps += 1
            broke = decide(self._broke.cell_contents)
            if broke is True:
                break
            guarded += broke is not False
            if guarded and watched is None and isinstance(items, Iterator):
                watched = self._watch_iterators()
            if guarded > _MOST_GUARDED_STEPS:
                raise Refusal(
                    "cannot export a loop over a very long iterator that breaks on data.", "Use `while`."
                )
        if watched is not None:
            watched.spoil_moved()
        return steps

    def _watch_iterators(self) -> iterators.Watched:
        """Unrolling takes the items that a `break` on data would have left."""
        held = ObjectSnapshot([*map(read_cell, self._own), tuple(self.roots())], self.cells()).held_iterators
        return iterators.Watched(self._own, held)

    def _as_loop(self, counted: Counted, start: int, body: Body) -> Any:
        """Traces the remaining steps as one loop and returns its count, or None to go on unrolling."""
        if counted.length is not None and counted.length - start <= _MOST_UNROLLED_STEPS:
            return None
        try:
            return self._count(counted, start, body)
        except Refusal as refusal:  # The body may need its position as a Python int.
            if counted.length is None:
                raise
            refusal.dismiss()
            return None

    def _count(self, counted: Counted, start: int, body: Body) -> Any:
        def has_more() -> Any:
            return counted.length is None or truth(position.cell_contents < counted.length)

        def step() -> Any:
            index = position.cell_contents
            branching.suppose(index >= start)
            branching.suppose(counted.length is None or index < counted.length)
            self._step(lambda: body(counted.item(index)))
            position.cell_contents = index + 1
            return self._goes_on(has_more)

        with self._variable(start) as position:
            if (condition := self._goes_on(has_more)) is not False:
                branching.loop(self, condition, step)
        if counted.length is None:
            self._know_set(self._broke.cell_contents)
        return position.cell_contents

    # Comprehensions. `each(item)` gives two functions: whether to keep the item, and what to make of it.

    def collect(self, items: Any, each: Callable[[Any], tuple[Block, Block]]) -> list[Any]:
        def add(item: Any) -> None:
            test, value = each(item)
            tests.append(test())
            inner.branch(tests[-1], lambda: append(value()), _nothing)

        def append(value: Any) -> None:
            read(collected.cell_contents, "this list").append(read(value, "this list's item"))

        inner, tests, counted = Frame(), list[Any](), as_counted(items)
        inner._shared, inner._arguments = (*self._shared, *self._own), self._arguments
        with inner._variable([]) as collected:
            inner.iterate(items, add)
            result = read(collected.cell_contents, "this list")
        if isinstance(result, GrowingList) and has_late_length(counted) and all(x is True for x in tests):
            result.length = counted.length - len(result.tail)  # type: ignore[union-attr, operator]
        return result

    def generate(self, items: Any, each: Callable[[Any], tuple[Block, Block]]) -> Any:
        return Generated(self, iter_(resolved(items)), each)


class Generated:
    """A generator expression. Functions that take all of it collect it, so that it may filter on data."""

    def __init__(
        self, frame: Frame, items: Iterator[Any], each: Callable[[Any], tuple[Block, Block]]
    ) -> None:
        self.frame, self.items, self.each = frame, items, each

    def __iter__(self) -> Generated:
        return self

    def __next__(self) -> Any:
        while True:
            test, value = self.each(next(self.items))
            if test():
                return value()

    def collected(self) -> list[Any]:
        return self.frame.collect(self.items, self.each)


def resolved(items: Any) -> Any:
    """For a reader that counts: a generator of unknown length makes all its items now."""
    if not (isinstance(items, Generated) and has_late_length(items.items)):
        return items
    if items.each is not as_it_is:
        items.items, items.each = iter_(items.collected()), as_it_is
    return items.items


def as_it_is(item: Any) -> tuple[Block, Block]:
    return lambda: True, lambda: item
