"""Python branches on data, on late sizes and on dynamic input sizes."""

import dataclasses
import gc
import math
import runpy

import pytest
import torch
from export.harness import check, count_nodes
from export.outcomes import assert_followed
from torch.export import Dim

import latebind
from latebind._tracer.operators import BRANCH
from support import assert_agrees

ROWS = [
    [[1.0, -2.0], [3.0, 4.0], [-5.0, 0.5], [0.25, 2.0]],
    [],
    [[2.0, 1.0]],
    [[-1.0, -3.0]],
    [[-1.0, 2.0], [-4.0, -1.0], [-0.5, 9.0]],
    [[6.0, 7.0], [8.0, 9.0]],
]


def calls():
    return [(torch.tensor(rows).reshape(-1, 2),) for rows in ROWS]


def if_elif_else(x):
    if x.sum() > 10:
        y = x * 2
    elif (x < 0).any():
        y = x[x[:, 0] < 0]
    else:
        y = x.new_ones(1, 2)
    return y + 1


def early_return_on_empty_input(x):
    if not x.numel():
        return x.new_zeros(2), 0
    return x.amax(0), len(x)


def return_from_a_nested_branch(x):
    if x.shape[0] > 1:
        if x[0, 0] > 5:
            return x.sum(0)
        x = x.flatten()
    else:
        x = x.flatten() + 1
    scale = 3
    return x * scale


def boolean_operators(x):
    kept = x[x > 0]
    if (len(kept) and not kept.max() > 5) or x.shape[0] == 3:
        kept = -kept
    return kept, x * (len(kept) or 7), 1 < len(kept) <= 4


def conditional_expression(x):
    return (x.mean(0) if x.shape[0] else x.new_full((2,), -1.0)) * (0.5 if (x > 3).any() else 2.0)


def writes_in_place(x):
    result = torch.zeros_like(x)
    column = result[:, 0]
    if (x > 0).all():
        column.add_(x[:, 1])
    else:
        result[x < 0] = 5
    return result, column * 2


def writes_to_its_input(x):
    if x.sum() > 0:
        x[:, 1] *= -1
    return x + 1


def updates_a_merged_tensor(x):
    y = x + 1
    if y.sum() > 4:
        y = y * 2
    y += 1
    return y.relu_()


def optional_value(x):
    bias = None
    if x.sum() > 0:
        bias = x.mean()
    return x if bias is None else x - bias


def defined_on_one_side(x):
    if x.sum() > 0:
        extra = x * 3
    return extra


def fills_containers(x):
    found = {"rows": x, "pair": [x, 0]}
    if x.sum() > 0:
        found["rows"] = x[x[:, 0] > 1]
        found["pair"][1] = len(x)
    return found


@dataclasses.dataclass
class Summary:
    rows: torch.Tensor
    count: int


def _summarise(x):
    if len(x) > 2:
        return Summary(x[:2], 2)
    return Summary(x, len(x))


def branches_in_a_helper(x):
    def double_if_small(summary):
        return summary.rows * 2 if summary.count < 2 else summary.rows

    return double_if_small(_summarise(x))


def starts_from_a_number(x):
    loss = 0.0
    if (x < 0).any():
        loss += x[x < 0].mean()
    return loss + x.sum()


def asserts(x):
    assert x.sum() < 20, f"too large: {x.sum():.1f}"
    if len(x) == 3:
        raise ValueError("three rows")
    return x * 2


def asserts_in_a_branch(x):
    kept = x[x[:, 0] > 0]
    if x.sum() > 10:
        assert kept.shape == (2, 2)
        return kept @ kept
    return kept


def compares_shapes(x):
    kept = x[x[:, 0] > 0]
    if kept.shape != x.shape or x.shape[0] in (0, 2):
        return kept
    return kept + x


def arithmetic_on_sizes(x):
    count = len(x[x > 0])
    side = int(math.sqrt(count)) + round(count / 3) + math.ceil(count * 0.3)
    return torch.arange(max(side, 1)) * float(min(count, 3)), isinstance(count, int)


def picks_from_a_list(x):
    return x * [1.0, 10.0, 100.0][(x > 0).sum() % 3]


def within_blocks(x):
    with torch.no_grad():
        try:
            if x.sum() > 5:
                return x + 1
        finally:
            x = x * 2
    return x


def any_and_all(x):
    if any(column.sum() > 10 for column in x.T) or all(size == 2 for size in x.shape):
        return x * 0
    return x if torch.equal(x, x.abs()) else -x


def uses_what_a_branch_knows(x):
    if len(x) == 1:
        return x.squeeze(0)
    if len(x) > 2:
        return x.reshape(len(x), -1, 1).sum((0, 2))
    return x.sum(0)


def structured_cond(x):
    return torch.cond(x.sum() > 0, lambda x: x[x > 1], lambda x: x.flatten() + 1, (x,))


@pytest.mark.parametrize(
    "function",
    [
        if_elif_else,
        early_return_on_empty_input,
        return_from_a_nested_branch,
        boolean_operators,
        conditional_expression,
        writes_in_place,
        writes_to_its_input,
        updates_a_merged_tensor,
        optional_value,
        fills_containers,
        branches_in_a_helper,
        starts_from_a_number,
        asserts_in_a_branch,
        compares_shapes,
        arithmetic_on_sizes,
        picks_from_a_list,
        within_blocks,
        any_and_all,
        uses_what_a_branch_knows,
        structured_cond,
    ],
)
def test_agrees_with_eager(function):
    check(function, calls(), ({0: Dim("rows")},))


def test_assert_and_raise_become_run_time_errors():
    run = latebind.export(asserts, calls()[0], dynamic_shapes=({0: Dim("rows")},)).module()
    assert run(torch.ones(0, 2)).shape == (0, 2)
    with pytest.raises(AssertionError, match=r"too large: \{x.sum\(\)\} \(test_branches.py:\d+\)"):
        run(torch.full((2, 2), 9.0))
    with pytest.raises(ValueError, match="three rows"):
        run(torch.ones(3, 2))


def test_reading_an_unbound_variable_is_a_run_time_error():
    run = latebind.export(defined_on_one_side, (torch.ones(2),)).module()
    assert run(torch.ones(2)).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="`extra` is unbound"):
        run(-torch.ones(2))


class Experts(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(count))

    def forward(self, x, choice):
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == index)
            if rows.numel() == 0:
                continue
            result.index_add_(0, rows, expert(x[rows]))
        return result


def test_paths_rejoin():
    routed = [(x, torch.randint(4, (len(x),))) for (x,) in calls()]
    small = check(Experts(4), routed)
    large = latebind.export(Experts(32), routed[0], dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert count_nodes(large, BRANCH) == 32
    assert count_nodes(large) <= 8 * count_nodes(small)


class Base(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.__scale = 3

    def forward(self, x):
        if len(x) > 1:
            x = super().forward(x) * self.__scale
        return x


def test_methods_keep_super_and_private_names_and_are_left_as_they_were():
    codes = Base.forward.__code__, Derived.forward.__code__, torch.cond.__code__
    check(Derived(), calls())
    assert codes == (Base.forward.__code__, Derived.forward.__code__, torch.cond.__code__)


class Decorated(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


def test_functions_are_found_after_a_server_froze_the_collector():
    gc.freeze()
    try:
        check(Decorated(), [(torch.ones(2),), (-torch.ones(3),)])
    finally:
        gc.unfreeze()


@pytest.mark.slow
@pytest.mark.parametrize("line", ["if x < {0}: return x * {0}", "elif x < {0}: x = x * {0}"])
def test_a_long_chain_of_decisions(line, tmp_path):
    lines = ["def chain(x):", "if x < -5: return x", *map(line.format, range(130)), "return x"]
    (tmp_path / "chain.py").write_text("\n ".join(lines))
    chain = runpy.run_path(str(tmp_path / "chain.py"))["chain"]
    calls = [(torch.tensor(x),) for x in (1.0, 24.5, 127.0, 200.0)]
    assert_agrees(latebind.export(chain, calls[0]).module(), chain, calls)


class Limit:
    def __init__(self, count):
        self.count = count

    def is_whole(self):
        return isinstance(self.count, int)


def is_whole(number):
    return isinstance(number, (int, str))


def are_whole(sizes):
    return all(isinstance(size, int) for size in sizes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + is_whole(x.shape[0]),
        lambda x: x + is_whole(x.sum().item()) + 2 * is_whole(x.sum().long().item()),
        lambda x: x + Limit((x > 0).sum().item()).is_whole(),
        lambda x: x + are_whole(x.shape),
        lambda x: x + isinstance(x.shape[0], int),
    ],
)
def test_a_function_that_only_asks_for_the_type_of_a_number(function):
    assert_followed(function)
