"""A loop appends in place to what it carries."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import latebind
from latebind._cpu import load
from latebind._export.flatten import UserInput, flatten_program
from latebind._pipeline import plan
from latebind.codegen.cpp import print_program
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text
from support import assert_agrees


def rows(x):
    kept = x[:0]
    for row in x:
        kept = torch.cat([kept, row[None]])
    return kept


def reads_its_last_item(x):
    totals = [torch.zeros(4)]
    for row in x:
        before = totals[-1]
        totals.append(before + row)
        totals.append(before * totals[-1])
    return torch.stack(totals)


def appends_on_some_paths(x):
    kept = [torch.zeros(())]
    for row in x:
        if row[0] > 0:
            kept.append(row[1])
            if row[2] > 0:
                kept.append(row[3] + kept[-2])
    return torch.stack(kept)


def pieces_of_any_length(x):
    kept = x[:0, 0].long()
    for row in x:
        kept = torch.cat([kept, (row > 0).nonzero()[:, 0]])
    return kept.cumsum(0)


def attends_to_a_cache(x):
    keys = values = torch.ones(1, 2, 1, 2)
    query = torch.ones(1, 2, 1, 2)
    for row in x:
        keys = torch.cat([keys, row.view(1, 2, 1, 2)], 2)
        values = torch.cat([values, query], 2)
        query = F.scaled_dot_product_attention(query, keys, values) + 1
    return query, keys


def returns_the_old_one_too(x):
    old = new = x[:0].T.half()
    for row in x:
        old, new = new, torch.cat([new, row[:, None].half()], 1)
    return old, new


def writes_into_it(x):
    kept = torch.zeros(2, 1)
    for row in x:
        kept = torch.cat([kept, row.view(2, 2)], 1)
        kept[:, 0] += 1
    return kept


def in_two_loops(x):
    kept = x[:0, :2].T
    for row in x:
        for value in row[row > 0]:
            kept = torch.cat([kept, value.expand(2, 1)], 1)
    return kept @ kept.T


IN_PLACE = [rows, reads_its_last_item, appends_on_some_paths, pieces_of_any_length, attends_to_a_cache]


def planned(function):
    shapes = ({0: torch.export.Dim("n")},)
    flat = flatten_program(latebind.export(function, (torch.randn(3, 4),), dynamic_shapes=shapes))
    assert all(isinstance(each, UserInput) for each in flat.inputs)
    return plan(flat.graph, flat.constant_inputs)


@pytest.mark.parametrize("function", [*IN_PLACE, returns_the_old_one_too, writes_into_it, in_two_loops])
def test_it_gives_eagers_results(function):
    program = planned(function)
    native = load(print_program(program), program.constants)
    calls = [(torch.randn(n, 4),) for n in (0, 1, 2, 37)]

    def as_tuple(x):
        return result if isinstance(result := function(x), tuple) else (result,)

    assert_agrees(lambda x: tuple(interpret(program, [x])), as_tuple, calls)
    assert_agrees(lambda x: tuple(native([x])), as_tuple, calls)


@pytest.mark.parametrize("function", IN_PLACE)
def test_no_step_copies_what_is_there(function):
    (loop,) = (op for op in planned(function).body.ops if isinstance(op, ir.Loop))
    ops = list(ir.all_ops(loop.body))
    grown = {op.result.numel for op in ops if isinstance(op, ir.Extend)}
    grown |= {op.base.numel for op in ops if isinstance(op, ir.Extend)}
    assert grown
    assert not [
        op for op in ops if isinstance(op, ir.Map) and op.result.numel in grown and op.result.rank == 4
    ]
    if function is not attends_to_a_cache:  # Its scores are as many as its keys.
        assert not [op for op in ops if isinstance(op, ir.Map) and op.result.numel in grown]


def test_the_steps_of_an_append():
    lines = program_text(planned(rows), locations=False).splitlines()
    assert_expected_inline(
        "\n".join(line.strip() for line in lines if "extend" in line or "scatter" in line),
        """\
%t7: f32[u0 + 1, 4] = extend %t5
%t8: f32[u0 + 1, 4] in %t7 = scatter(i0 < 4) %t7[u0, i0] = %x0[u2, i0]""",
    )
