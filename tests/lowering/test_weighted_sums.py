"""A normalised sum is divided once, and is still eager's where that would overflow or underflow."""

import pytest
import torch
from torch.export import Dim

import latebind
from latebind._export.flatten import flatten_program
from latebind._options import Options
from latebind._pipeline import compile_aten_graph, plan
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text
from support import assert_agrees


def softmax_weighted(x, v):
    return (x.softmax(1) * v).sum(1)


def down_columns(x, v):
    return (v * x.softmax(0)).sum(0)


def gated(x, v):
    gates = x.sigmoid()
    return (-v * (gates / (gates.sum(1, keepdim=True) + 1e-30)) * 0.5).sum(1)


def graph_of(function):
    shapes = ({0: Dim("rows"), 1: Dim("columns")},) * 2
    example = torch.ones(5, 4), torch.ones(5, 4)
    return flatten_program(latebind.export(function, example, dynamic_shapes=shapes)).graph


def calls():
    ordinary = [(torch.randn(shape), torch.rand(shape)) for shape in ((0, 3), (3, 0), (1, 1), (9, 37))]
    x, v = torch.randn(20, 20), torch.rand(20, 20) + 1
    special = v.clone()
    special[0, 0], special[1, 1], special[2, 2] = torch.inf, torch.nan, -torch.inf
    return [*ordinary, (x / 100, v * 1e38), (x - 60, v * 1e-25), (x, special)]


@pytest.mark.parametrize("function", [softmax_weighted, down_columns, gated])
def test_the_division_is_deferred_safely(function):
    program = plan(graph_of(function), ())
    assert "< inf" in program_text(program)
    assert_agrees(lambda *args: interpret(program, args), function, calls(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("function", [softmax_weighted, down_columns])
def test_native_code_takes_both_ways(function):
    compiled = compile_aten_graph(graph_of(function), Options())
    assert_agrees(lambda *args: compiled(args), function, calls(), rtol=1e-5, atol=0)


def test_cheap_terms_are_left_as_they_are():
    program = plan(graph_of(lambda x, v: (x / x.sum(1, keepdim=True) * v).sum(1)), ())
    assert "< inf" not in program_text(program)
