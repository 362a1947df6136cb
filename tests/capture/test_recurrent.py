"""Recurrent layers serve every length from one graph."""

import export.harness
import pytest
import torch
from capture.harness import Compiled, check, keeping
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, num_layers=2, batch_first=True),
    "projected_lstm": lambda: nn.LSTM(3, 4, proj_size=2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
}


def padded_batches():
    return [(torch.randn(len(n), 7, 3), torch.tensor(n)) for n in ([4, 6, 2, 5], [1, 1])]


@pytest.mark.parametrize("name", ["projected_lstm", "gru"])
def test_packed_sequences(name):
    layer = LAYERS[name]()

    def tag(words, lengths):
        states, last = layer(pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False))
        return *pad_packed_sequence(states, batch_first=True, padding_value=-1.0), last

    check(tag, padded_batches(), grad=True, weights=list(layer.parameters()))


@pytest.mark.parametrize("name", ["lstm", "tanh", "relu"])
def test_steps_selected_by_a_mask(name):
    layer = LAYERS[name]()
    calls = [(torch.randn(2, 6, 3), keeping(kept, 6)) for kept in (4, 1)]
    compiled = check(lambda x, keep: layer(x[:, keep]), calls, grad=True, weights=list(layer.parameters()))
    with pytest.raises(RuntimeError, match="sequence length"):
        compiled.call(torch.randn(2, 6, 3, requires_grad=True), keeping(0, 6))


def test_batch_selected_by_a_mask_with_initial_states():
    layer = nn.LSTM(3, 4, proj_size=2, bidirectional=True)
    calls = [
        (torch.randn(5, 6, 3), torch.randn(2, 6, 2), torch.randn(2, 6, 4), keeping(n, 6)) for n in (4, 1, 0)
    ]
    check(lambda x, h, c, keep: layer(x[:, keep], (h[:, keep], c[:, keep])), calls)


@pytest.mark.parametrize("lengths", [[2, 3], [2, 0]])
def test_bad_lengths_raise(lengths):
    compiled = Compiled(lambda words, lengths: pack_padded_sequence(words, lengths).data)
    compiled.agrees(torch.randn(5, 2, 3), torch.tensor([4, 2]))
    with pytest.raises(RuntimeError, match=r"[Ll]ength"):
        compiled.call(torch.randn(5, 2, 3), torch.tensor(lengths))


@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *sizes: nn.RNNCell(*sizes, False, "relu")]
)
def test_a_cell_runs_natively_on_selected_rows(make):
    cell = make(3, 4)

    def step(x, state, keep):
        state = state[keep]
        return cell(x[keep], (state, -state) if isinstance(cell, nn.LSTMCell) else state)

    calls = [(torch.randn(6, 3), torch.randn(6, 4), keeping(kept, 6)) for kept in (4, 0, 1)]
    check(step, calls, grad=True, weights=list(cell.parameters()))
    export.harness.check(step, calls)  # It fails on a fallback.
