"""Which weights a routine may pack once."""

import torch

from latebind import export
from latebind._export.flatten import flatten_program
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.tensor_ir import ir


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x, choice):
        return x @ self.weights[1].T, x @ self.weights[choice.item()].T


def test_a_part_chosen_at_run_time_is_not_packed():
    flat = flatten_program(export(Experts(), (torch.randn(3, 8), torch.tensor(2))))
    program = lower_graph(flat.graph, flat.constant_inputs)
    calls = [op for op in program.body.ops if isinstance(op, ir.Call)]
    assert [call.arguments["frozen"] for call in calls] == [True, False]
