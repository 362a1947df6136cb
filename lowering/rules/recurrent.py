"""Recurrent layers: a loop over the steps, around one matrix product and the cell's gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import permute
from latebind.lowering.rules.control import counted_loop
from latebind.lowering.rules.matmul import product_with_bias
from latebind.lowering.tensor_ir import scalar
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class _Unit:
    """What one element of the state sees in one step. The first two have an entry for each gate."""

    fed: Sequence[Expr]
    recurred: Sequence[Expr]
    hidden: Expr
    memory: Expr

    def gate(self, number: int, function: str = "sigmoid") -> Expr:
        return apply(function, self.fed[number] + self.recurred[number])


@dataclass(frozen=True)
class _Gradients:
    """The gradients of a unit's fields. That of `hidden` leaves out what passes through `recurred`."""

    fed: Sequence[Expr]
    recurred: Sequence[Expr]
    hidden: ExprLike
    memory: Expr


@dataclass(frozen=True)
class _Cell:
    gates: int
    step: Callable[[_Unit], tuple[Expr, Expr]]
    backward: Callable[[_Unit, Expr, Expr], _Gradients]


def _lstm(unit: _Unit) -> tuple[Expr, Expr]:
    memory = unit.gate(1) * unit.memory + unit.gate(0) * unit.gate(2, "tanh")
    return unit.gate(3) * apply("tanh", memory), memory


def _lstm_backward(unit: _Unit, by_hidden: Expr, by_memory: Expr) -> _Gradients:
    admit, keep, candidate, emit = unit.gate(0), unit.gate(1), unit.gate(2, "tanh"), unit.gate(3)
    shown = apply("tanh", _lstm(unit)[1])
    by_memory = by_memory + by_hidden * emit * (1 - shown * shown)
    gates = [
        by_memory * candidate * admit * (1 - admit),
        by_memory * unit.memory * keep * (1 - keep),
        by_memory * admit * (1 - candidate * candidate),
        by_hidden * shown * emit * (1 - emit),
    ]
    return _Gradients(gates, gates, 0, by_memory * keep)


def _gru_candidate(unit: _Unit) -> Expr:
    return apply("tanh", unit.fed[2] + unit.gate(0) * unit.recurred[2])


def _gru(unit: _Unit) -> tuple[Expr, Expr]:
    candidate = _gru_candidate(unit)
    return candidate + unit.gate(1) * (unit.hidden - candidate), unit.memory


def _gru_backward(unit: _Unit, by_hidden: Expr, by_memory: Expr) -> _Gradients:
    reset, keep, candidate = unit.gate(0), unit.gate(1), _gru_candidate(unit)
    by_candidate = by_hidden * (1 - keep) * (1 - candidate * candidate)
    shared = [
        by_candidate * unit.recurred[2] * reset * (1 - reset),
        by_hidden * (unit.hidden - candidate) * keep * (1 - keep),
    ]
    return _Gradients([*shared, by_candidate], [*shared, by_candidate * reset], by_hidden * keep, by_memory)


def _plain(activation: Callable[[Expr], Expr], gradient: Callable[[Expr, Expr], Expr]) -> _Cell:
    def step(unit: _Unit) -> tuple[Expr, Expr]:
        return activation(unit.fed[0] + unit.recurred[0]), unit.memory

    def backward(unit: _Unit, by_hidden: Expr, by_memory: Expr) -> _Gradients:
        gates = [gradient(step(unit)[0], by_hidden)]
        return _Gradients(gates, gates, 0, by_memory)

    return _Cell(1, step, backward)


_CELLS = {
    "lstm": _Cell(4, _lstm, _lstm_backward),
    "gru": _Cell(3, _gru, _gru_backward),
    "tanh": _plain(lambda x: apply("tanh", x), lambda y, grad: grad * (1 - y * y)),
    "relu": _plain(lambda x: scalar.maximum(x, 0), lambda y, grad: scalar.where(y > 0, grad, 0)),
}


def _gates(cell: _Cell, x: Value, indices: Sequence[ExprLike], width: Size) -> list[Expr]:
    return [x[(*indices[:-1], scalar.lift(indices[-1]) + gate * width)] for gate in range(cell.gates)]


def _with_step(b: Builder, history: Value, step: Size, now: Value) -> Value:
    return b.scatter(history, now.shape, lambda i: ((step, *i), now[i]), unique=True)


@lowers("latebind::recurrent_layer")
def recurrent_layer(
    b: Builder,
    inputs: Value,
    lengths: Value,
    hidden: Value,
    memory: Value,
    weight: Value,
    bias: Value,
    kind: str,
    reverse: bool,
) -> list[Value]:
    cell, dtype, steps, shape = _CELLS[kind], b.dtype, inputs.shape[0], hidden.shape
    batch, width = shape
    expected = [
        (inputs.shape[1:], [batch, cell.gates * width]),
        (weight.shape, [cell.gates * width, width]),
        (bias.shape, [cell.gates * width]),
        (lengths.shape, [batch]),
        (memory.shape, shape),
    ]
    for found, needed in expected:
        for pair in zip(found, needed, strict=True):
            b.check_equal(*pair, "a recurrent layer got size {} where it needs {}")

    def advance(count: Size, carried: Sequence[Value]) -> list[Value]:
        hidden, memory, *histories = carried
        step = steps - 1 - count if reverse else count
        recurred = product_with_bias(b, hidden, permute(b, weight, [1, 0]), bias)

        def next_state(part: int) -> Value:
            def element(i: Indices) -> Expr:
                gates = _gates(cell, inputs, (step, *i), width), _gates(cell, recurred, i, width)
                new = cell.step(_Unit(*gates, hidden[i], memory[i]))[part]
                return scalar.where(lengths[i[0]] > step, new, carried[part][i])

            return b.map(shape, dtype, element)

        states = [next_state(0), next_state(1)]
        return [
            *states,
            *(_with_step(b, all_, step, now) for all_, now in zip(histories, states, strict=True)),
        ]

    histories = [b.empty([steps, *shape], dtype) for _ in range(2)]
    initial = [hidden, b.map(shape, dtype, lambda i: memory[i]), *histories]
    return counted_loop(b, steps, initial, advance)[2:]


@lowers("latebind::recurrent_layer_backward")
def recurrent_layer_backward(
    b: Builder,
    grad_hiddens: Value,
    grad_memories: Value,
    inputs: Value,
    recurred: Value,
    lengths: Value,
    hiddens: Value,
    memories: Value,
    weight: Value,
    kind: str,
    reverse: bool,
) -> list[Value]:
    cell, dtype, steps, shape = _CELLS[kind], b.dtype, inputs.shape[0], hiddens.shape[1:]
    width = shape[1]

    def retreat(count: Size, carried: Sequence[Value]) -> list[Value]:
        by_inputs, by_recurred, later_hidden, later_memory = carried
        step = count if reverse else steps - 1 - count

        def arriving(i: Indices) -> tuple[Expr, Expr]:
            return later_hidden[i] + grad_hiddens[(step, *i)], later_memory[i] + grad_memories[(step, *i)]

        def gradients(i: Indices) -> _Gradients:
            at = (step, *i)
            gates = _gates(cell, inputs, at, width), _gates(cell, recurred, at, width)
            return cell.backward(_Unit(*gates, hiddens[at], memories[at]), *arriving(i))

        def if_active(i: Indices, then: ExprLike, otherwise: ExprLike) -> Expr:
            return scalar.where(lengths[i[0]] > step, then, otherwise)

        def with_gate(history: Value, gate: int, field: Callable[[_Gradients], Sequence[Expr]]) -> Value:
            def write(i: Indices) -> tuple[Sequence[ExprLike], Expr]:
                return (step, i[0], i[1] + gate * width), if_active(i, field(gradients(i))[gate], 0)

            return b.scatter(history, shape, write, unique=True)

        for gate in range(cell.gates):
            by_inputs = with_gate(by_inputs, gate, lambda found: found.fed)
            by_recurred = with_gate(by_recurred, gate, lambda found: found.recurred)
        recalled = product_with_bias(
            b, b.map(inputs.shape[1:], dtype, lambda i: by_recurred[(step, *i)]), weight
        )
        return [
            by_inputs,
            by_recurred,
            b.map(shape, dtype, lambda i: if_active(i, recalled[i] + gradients(i).hidden, arriving(i)[0])),
            b.map(shape, dtype, lambda i: if_active(i, gradients(i).memory, arriving(i)[1])),
        ]

    zeros = b.full(shape, dtype, 0)
    return counted_loop(b, steps, [*(b.empty(inputs.shape, dtype) for _ in range(2)), zeros, zeros], retreat)
