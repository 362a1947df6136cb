"""Connectionist temporal classification: a loop over time, around one kernel over every target's states."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import check_all, flatten
from latebind.lowering.rules.control import counted_loop
from latebind.lowering.tensor_ir import scalar
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.scalar import apply, cast, eq, guard, ne, where
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class _Trellis:
    """A target's states are its labels, with a blank before, between and after them."""

    log_probs: Value  # [time, batch, classes]
    durations: Value  # [batch]
    last_states: Value  # [batch]
    labels: Value  # [batch, states]

    def paths(self, b: Builder, backwards: bool) -> list[Value]:
        """The log probability of reaching each state, at each time and at the last.

        Going backwards, times and states count from the end.
        """
        (steps, batch, classes), states = self.log_probs.shape, self.labels.shape[1]

        def label(row: Expr, state: Expr) -> Expr:
            own = self.last_states[row] - state if backwards else state
            return self.labels[row, scalar.minimum(scalar.maximum(own, 0), states - 1)]

        def step(time: Size, carried: Sequence[Value]) -> list[Value]:
            history, before = carried

            def reached(i: Indices) -> Expr:
                row, state = i
                skips = (state >= 2) & ne(label(row, state), label(row, state - 2))
                moved = [guard(state >= 1, before[row, state - 1], -math.inf)]
                moved += [guard(skips, before[row, state - 2], -math.inf)]
                frame = self.durations[row] - 1 - time if backwards else time
                emitted = self.log_probs[frame, row, b.index(label(row, state), classes, False, RuntimeError)]
                is_live = (self.durations[row] > time) & (state <= self.last_states[row])
                return guard(is_live, _log_sum(before[i], *moved) + emitted, before[i])

            now = b.map(before.shape, before.dtype, reached)
            return [b.scatter(history, now.shape, lambda i: ((i[0], time, i[1]), now[i]), unique=True), now]

        dtype = self.log_probs.dtype
        start = b.map([batch, states], dtype, lambda i: where(eq(i[1], 0), 0.0, -math.inf))
        return counted_loop(b, steps, [b.full([batch, steps, states], dtype, -math.inf), start], step)


def _log_sum(*terms: Expr) -> Expr:
    top = functools.reduce(scalar.maximum, terms)
    shift = where(eq(top, -math.inf), 0, top)
    return apply("log", functools.reduce(Expr.__add__, (apply("exp", x - shift) for x in terms))) + shift


def _as_vector(b: Builder, lengths: Value, batch: Size) -> Value:
    vector = flatten(b, lengths)
    b.check_equal(vector.numel, batch, "ctc_loss got {} lengths for a batch of {}")
    return b.map([batch], torch.int64, lambda i: vector[i])


def _label_reader(b: Builder, targets: Value, counts: Value) -> Callable[[Expr, Expr], Expr]:
    """Targets are either padded rows or all in one run."""
    room, batch = targets.shape[-1], counts.numel
    check_all(b, counts, lambda n: (n >= 0) & (n <= room), "a target's length does not fit the targets")
    if targets.rank == 2:
        b.check_equal(targets.shape[0], batch, "ctc_loss got {} targets for a batch of {}")
        return lambda row, place: targets[row, place]
    ends = b.scan("add", counts.shape, torch.int64, 0, lambda i: counts[i])
    b.check(eq(ends[batch - 1], room), "the targets' lengths do not add up to {}", room)
    return lambda row, place: targets[ends[row] - counts[row] + place]


def _trellis(b: Builder, log_probs: Value, targets: Value, lengths: Sequence[Value], blank: int) -> _Trellis:
    steps, batch, classes = log_probs.shape
    b.check(scalar.lift(log_probs.numel) > 0, "ctc_loss got no probabilities")
    b.check(
        (scalar.lift(blank) >= 0) & (scalar.lift(blank) < classes), "the blank must be one of the classes"
    )
    durations, counts = (_as_vector(b, each, batch) for each in lengths)
    check_all(b, durations, lambda n: (n >= 0) & (n <= steps), "an input's length does not fit the input")
    read = _label_reader(b, targets, counts)
    longest = b.full((), torch.int64, scalar.reduce("maximum", batch, lambda k: counts[k]))

    def label(i: Indices) -> Expr:
        place = apply("floor_div", i[1], 2)
        is_label = eq(apply("remainder", i[1], 2), 1) & (place < counts[i[0]])
        return guard(is_label, cast(read(i[0], place), torch.int64), blank)

    labels = b.map([batch, 2 * b.define(longest[()], lower=0) + 1], torch.int64, label)
    return _Trellis(log_probs, durations, b.map([batch], torch.int64, lambda i: 2 * counts[i]), labels)


@lowers("_ctc_loss.Tensor")
def ctc_loss(
    b: Builder, log_probs: Value, targets: Value, durations: Value, counts: Value, blank: int, _zero: bool
) -> list[Value]:
    trellis = _trellis(b, log_probs, targets, (durations, counts), blank)
    history, final = trellis.paths(b, backwards=False)

    def loss(i: Indices) -> Expr:
        last = trellis.last_states[i]
        return -_log_sum(final[i[0], last], guard(last > 0, final[i[0], last - 1], -math.inf))

    return [b.map(final.shape[:1], final.dtype, loss), history]


@lowers("_ctc_loss_backward.Tensor")
def ctc_loss_backward(
    b: Builder,
    grad: Value,
    log_probs: Value,
    targets: Value,
    durations: Value,
    counts: Value,
    losses: Value,
    before: Value,
    blank: int,
    zero_infinity: bool,
) -> Value:
    """As in eager, this is the gradient by the logits that `log_softmax` took."""
    trellis = _trellis(b, log_probs, targets, (durations, counts), blank)
    after = trellis.paths(b, backwards=True)[0]
    b.check_equal(before.shape[2], after.shape[2])

    def share(log_paths: Expr, place: Sequence[Expr]) -> Expr:
        return apply("exp", log_paths + losses[place[1]] - log_probs[place])

    def write(i: Indices) -> tuple[Sequence[Expr], Expr]:
        row, time, state = i
        place = time, row, b.index(trellis.labels[row, state], log_probs.shape[2], False, RuntimeError)
        mirrored = row, trellis.durations[row] - 1 - time, trellis.last_states[row] - state
        return place, share(before[i] + after[mirrored], place)

    def is_live(i: Indices) -> Expr:
        return (i[1] < trellis.durations[i[0]]) & (i[2] <= trellis.last_states[i[0]])

    # Zero, or eager's NaN where a target is impossible.
    no_paths = b.map(log_probs.shape, b.dtype, lambda i: share(cast(-math.inf, b.dtype), i))
    shares = b.scatter(no_paths, after.shape, write, "add", only=is_live)

    def element(i: Indices) -> Expr:
        is_counted = (i[0] < trellis.durations[i[1]]) & ~(eq(losses[i[1]], math.inf) & zero_infinity)
        return where(is_counted, (apply("exp", log_probs[i]) - shares[i]) * grad[i[1]], 0)

    return b.map(log_probs.shape, b.dtype, element)
