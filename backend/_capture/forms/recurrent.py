"""Recurrent layers and packed sequences, without unrolling over the steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.operators.recurrent import recurrent_layer
from latebind._capture.precision import autocast_operand, widened
from latebind._capture.table import Function, dense, form, late_or_on_cuda, replaces
from latebind._torch_private import builtins
from latebind._torch_private.symbols import Size, read_size, require, require_all

_CELLS: dict[Function, str] = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "tanh",
    torch.rnn_relu: "relu",
}


@replaces(torch.nn.RNNBase.check_hidden_size)
def _check_hidden_size(layer: torch.nn.RNNBase, hx: Tensor, expected: Sequence[Size], msg: str = "") -> None:
    torch._check(hx.dim() == len(expected))
    for dim in range(hx.dim()):
        torch._check(hx.shape[dim] == expected[dim])


def _occupied(batch_sizes: Tensor, batch: Size) -> Tensor:
    """[steps, batch]: which sequences are still running at each step."""
    return torch.arange(batch, device=batch_sizes.device) < batch_sizes[:, None]


def _unpack(data: Tensor, batch_sizes: Tensor, batch: Size, fill: float) -> tuple[Tensor, Tensor]:
    occupied = _occupied(batch_sizes, batch)
    starts = batch_sizes.cumsum(0) - batch_sizes
    rows = torch.where(occupied, starts[:, None] + torch.arange(batch, device=starts.device), 0)
    is_real = occupied.reshape(*occupied.shape, *[1] * (data.dim() - 1)).to(data.device)
    return data[rows].masked_fill(~is_real, fill), occupied.sum(0)


@form(builtins.pack_padded_sequence, when=dense)
def pack_padded_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    require(input.numel() > 0, "Cannot pack empty tensors.")
    torch._check(lengths.shape[0] == padded.shape[1], lambda: "Expected one length for each sequence")
    require_all(lengths > 0, "Length of all samples has to be greater than 0")
    previous = (torch.arange(lengths.shape[0], device=lengths.device) - 1).clamp_min(0)
    require_all(lengths <= lengths[previous], "`lengths` must decrease when `enforce_sorted` is True")
    occupied = torch.arange(read_size(lengths.max()), device=lengths.device)[:, None] < lengths
    return padded[occupied.nonzero(as_tuple=True)], occupied.sum(1)


@form(builtins.pad_packed_sequence, when=dense)
def pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Size
) -> tuple[Tensor, Tensor]:
    batch_sizes = F.pad(batch_sizes, (0, total_length - batch_sizes.shape[0]))
    padded, lengths = _unpack(data, batch_sizes, read_size(batch_sizes.max()), padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _direction(
    cell: str,
    x: Tensor,
    lengths: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer: its outputs and its final states."""
    input_weight, weight, *rest = weights
    input_bias, bias = rest[:2] if biased else (None, weight.new_zeros(weight.shape[0]))
    inputs = F.linear(x, input_weight, input_bias)
    hidden, memory = states[0], states[-1]
    projection = rest[-1] if len(rest) % 2 else None
    if projection is not None:
        # Run on the unprojected state. The initial state has no such form, so it joins the first input.
        first = (lengths - 1) * int(reverse)
        is_first = torch.arange(x.shape[0], device=x.device)[:, None] == first
        inputs = inputs + is_first[..., None] * F.linear(hidden, weight)
        hidden, weight = torch.zeros_like(memory), weight @ projection
    hiddens, memories = recurrent_layer(inputs, lengths, hidden, memory, weight, bias, cell, reverse)
    if projection is not None:
        hiddens = F.linear(hiddens, projection)
    last = 0 if reverse else x.shape[0] - 1
    return hiddens, [hiddens[last], memories[last]][: len(states)]


def _layers(
    cell: str,
    x: Tensor,
    lengths: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    require(x.shape[0] > 0, "Expected sequence length to be larger than 0 in RNN")
    dtype = x.dtype
    directions = 2 if bidirectional else 1
    each = len(params) // (layers * directions)
    initial = [widened(state) for state in (hx if cell == "lstm" else [hx])]
    x, finals = widened(x), []
    with torch.autocast(x.device.type, enabled=False):
        for layer in range(layers):
            outputs = []
            for unit in range(layer * directions, (layer + 1) * directions):
                weights = [widened(weight) for weight in params[unit * each : (unit + 1) * each]]
                states = [state[unit] for state in initial]
                output, final = _direction(cell, x, lengths, states, weights, biased, unit % directions == 1)
                outputs.append(output)
                finals.append(final)
            x = torch.cat(outputs, -1)
            if dropout and layer < layers - 1:
                x = F.dropout(x, dropout, train)
    return x.to(dtype), *(torch.stack(states).to(dtype) for states in zip(*finals, strict=True))


def _register(function: Function, cell: str) -> None:
    @form(function, when=dense)
    def recurrent(input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        if isinstance(rest[3], bool):  # has_biases, which follows the batch sizes of a packed input
            batch_sizes, hx, *settings = rest
            batch = (hx[0] if cell == "lstm" else hx).shape[1]
            padded, lengths = _unpack(input, batch_sizes, batch, 0)
            output, *states = _layers(cell, padded, lengths.to(input.device), hx, *settings)
            packed = output[_occupied(batch_sizes, batch)]
            torch._check(packed.shape[0] == input.shape[0])
            return packed, *states
        *settings, batch_first = rest
        x = input.transpose(0, 1) if batch_first else input
        # Eager's only fused kernel on the CPU is also its only recurrent layer under autocast.
        x = autocast_operand(x) if cell == "lstm" else x
        lengths = torch.full((x.shape[1],), x.shape[0], device=x.device)
        output, *states = _layers(cell, x, lengths, *settings)
        return output.transpose(0, 1) if batch_first else output, *states


for _function, _cell in _CELLS.items():
    _register(_function, _cell)


def _gates(
    x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> tuple[Tensor, Tensor]:
    torch._check(x.shape[0] == hidden.shape[0], lambda: "Input batch size doesn't match hidden batch size")
    return F.linear(x, w_ih, b_ih), F.linear(hidden, w_hh, b_hh)


@form(torch.lstm_cell, when=late_or_on_cuda)
def lstm_cell(
    input: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    """PyTorch's cells compare the batch sizes in C++, which needs their values. On CUDA they are opaque."""
    torch._check(input.shape[0] == hx[1].shape[0], lambda: "Input batch size doesn't match hidden batch size")
    admit, keep, candidate, emit = torch.add(*_gates(input, hx[0], w_ih, w_hh, b_ih, b_hh)).chunk(4, 1)
    memory = keep.sigmoid() * hx[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


@form(torch.gru_cell, when=late_or_on_cuda)
def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    given, held = (gates.chunk(3, 1) for gates in _gates(input, hx, w_ih, w_hh, b_ih, b_hh))
    reset, update = ((given[n] + held[n]).sigmoid() for n in range(2))
    candidate = (given[2] + reset * held[2]).tanh()
    return (hx - candidate) * update + candidate


def _register_plain_cell(function: Function, activation: Function) -> None:
    @form(function)
    def cell(
        input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Tensor:
        return activation(torch.add(*_gates(input, hx, w_ih, w_hh, b_ih, b_hh)))


_register_plain_cell(torch.rnn_tanh_cell, torch.tanh)
_register_plain_cell(torch.rnn_relu_cell, torch.relu)
