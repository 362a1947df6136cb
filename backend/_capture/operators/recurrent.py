"""One direction of one recurrent layer, over any number of steps.

`inputs` is [steps, batch, gates * width]: the layer's input after its own weight and bias. `cell` is
"lstm" (gates i, f, g, o), "gru" (r, z, n), "tanh" or "relu". Sequence b takes part in the steps below
`lengths[b]`, and its state passes unchanged through the others, so the final state is that of the last
step visited. Only an LSTM changes `memory`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _step(cell: str, fed: Tensor, recurred: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    if cell == "lstm":
        admit, keep, candidate, emit = (fed + recurred).chunk(4, -1)
        memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * memory.tanh(), memory
    if cell == "gru":
        reset, keep, _ = (fed + recurred).sigmoid().chunk(3, -1)
        candidate = (fed.chunk(3, -1)[2] + reset * recurred.chunk(3, -1)[2]).tanh()
        return candidate.lerp(hidden, keep), memory
    return {"tanh": torch.tanh, "relu": torch.relu}[cell](fed + recurred), memory


def _step_backward(
    cell: str, fed: Tensor, recurred: Tensor, hidden: Tensor, memory: Tensor, dh: Tensor, dm: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `_step`'s four tensors, given those of its results."""
    new_hidden, new_memory = _step(cell, fed, recurred, hidden, memory)
    if cell == "lstm":
        admit, keep, _, emit = (fed + recurred).sigmoid().chunk(4, -1)
        candidate, shown = (fed + recurred).chunk(4, -1)[2].tanh(), new_memory.tanh()
        dm = dm + dh * emit * (1 - shown**2)
        by_gate = [
            dm * candidate * admit * (1 - admit),
            dm * memory * keep * (1 - keep),
            dm * admit * (1 - candidate**2),
            dh * shown * emit * (1 - emit),
        ]
        gates = torch.cat(by_gate, -1)
        return gates, gates, torch.zeros_like(dh), dm * keep
    if cell == "gru":
        reset, keep, _ = (fed + recurred).sigmoid().chunk(3, -1)
        recalled = recurred.chunk(3, -1)[2]
        candidate = (fed.chunk(3, -1)[2] + reset * recalled).tanh()
        dc = dh * (1 - keep) * (1 - candidate**2)
        shared = [dc * recalled * reset * (1 - reset), dh * (hidden - candidate) * keep * (1 - keep)]
        return torch.cat([*shared, dc], -1), torch.cat([*shared, dc * reset], -1), dh * keep, dm
    gates = dh * (1 - new_hidden**2 if cell == "tanh" else new_hidden > 0)
    return gates, gates, torch.zeros_like(dh), dm


def _states_before(states: Tensor, initial: Tensor, reverse: bool) -> Tensor:
    steps = states.shape[0]
    if reverse:
        return torch.cat([states, initial[None]]).narrow(0, 1, steps)
    return torch.cat([initial[None], states]).narrow(0, 0, steps)


def _order(steps: int, reverse: bool) -> range:
    return range(steps)[::-1] if reverse else range(steps)


@torch.library.custom_op("latebind::recurrent_layer", mutates_args=())
def recurrent_layer(
    inputs: Tensor,
    lengths: Tensor,
    hidden: Tensor,
    memory: Tensor,
    weight: Tensor,
    bias: Tensor,
    cell: str,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """The hidden state and the memory after every step, each [steps, batch, width]."""
    hiddens, memories = (hidden.new_empty(len(inputs), *hidden.shape) for _ in range(2))
    for step in _order(len(inputs), reverse):
        active = (step < lengths)[:, None]
        new_hidden, new_memory = _step(cell, inputs[step], hidden @ weight.T + bias, hidden, memory)
        hiddens[step] = hidden = torch.where(active, new_hidden, hidden)
        memories[step] = memory = torch.where(active, new_memory, memory)
    return hiddens, memories


@torch.library.custom_op("latebind::recurrent_layer_backward", mutates_args=())
def recurrent_layer_backward(
    grad_hiddens: Tensor,
    grad_memories: Tensor,
    inputs: Tensor,
    recurred: Tensor,
    lengths: Tensor,
    hiddens_before: Tensor,
    memories_before: Tensor,
    weight: Tensor,
    cell: str,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `inputs`, of `recurred` and of the two initial states.

    The states are those that enter each step, and `recurred` is `hiddens_before @ weight.T + bias`.
    """
    grad_inputs, grad_recurred = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
    dh, dm = (inputs.new_zeros(hiddens_before.shape[1:]) for _ in range(2))
    for step in _order(len(inputs), not reverse):
        active = (step < lengths)[:, None]
        dh, dm = dh + grad_hiddens[step], dm + grad_memories[step]
        operands = inputs[step], recurred[step], hiddens_before[step], memories_before[step]
        by_input, by_recurred, by_hidden, by_memory = _step_backward(cell, *operands, dh, dm)
        grad_inputs[step] = torch.where(active, by_input, 0)
        grad_recurred[step] = torch.where(active, by_recurred, 0)
        dh = torch.where(active, by_hidden + by_recurred @ weight, dh)
        dm = torch.where(active, by_memory, dm)
    return grad_inputs, grad_recurred, dh, dm


@recurrent_layer.register_fake
def _(inputs: Tensor, lengths: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*inputs.shape[:2], hidden.shape[1])
    return hidden.new_empty(shape), hidden.new_empty(shape)


@recurrent_layer_backward.register_fake
def _(grad_hiddens: Tensor, grad_memories: Tensor, inputs: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shapes = (inputs.shape, inputs.shape, grad_hiddens.shape[1:], grad_hiddens.shape[1:])
    return tuple(inputs.new_empty(shape) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.cell, ctx.reverse = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, grad_hiddens: Tensor, grad_memories: Tensor) -> tuple[Tensor | None, ...]:
    inputs, lengths, hidden, memory, weight, bias, hiddens, memories = ctx.saved_tensors
    before = _states_before(hiddens, hidden, ctx.reverse), _states_before(memories, memory, ctx.reverse)
    recurred = torch.nn.functional.linear(before[0], weight, bias)
    grad_inputs, grad_recurred, grad_hidden, grad_memory = recurrent_layer_backward(
        grad_hiddens, grad_memories, inputs, recurred, lengths, *before, weight, ctx.cell, ctx.reverse
    )
    grad_weight = grad_recurred.flatten(0, 1).T @ before[0].flatten(0, 1)
    return grad_inputs, None, grad_hidden, grad_memory, grad_weight, grad_recurred.sum((0, 1)), None, None


recurrent_layer.register_autograd(_backward, setup_context=_save)
