"""Inputs, outputs and state of exported programs, and what `flatten_program` says of them."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from export.harness import Lowered, check, reloaded
from torch.export import Dim

import latebind
from latebind._export.flatten import Dimension, JaggedLayout, State, UserInput, Weight, flatten_program
from latebind.lowering.frontend.traced_sizes import guarded_minimum
from support import assert_agrees


def rows(*sizes):
    return [(torch.randn(size, 4),) for size in sizes]


def jagged(*lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(torch.randn(sum(lengths), 4), offsets)


@pytest.mark.parametrize("example", [0, 1, 5])
def test_the_example_fixes_no_size(example):
    def model(x):
        return x.T.reshape(-1), x.softmax(0) @ x.T, x[1:] - x[:-1]

    check(model, rows(example, 0, 1, 7))


def test_views_see_writes():
    def model(x):
        y = x.clone()
        left, right = y.chunk(2, dim=1)
        left.mul_(2)
        y.T[3].zero_()
        y.view(-1)[::3] += 1
        y.diagonal().fill_(7)
        torch.add(right, 1, out=left)
        x[:, 0] = right[:, 0]
        return y.unsqueeze_(0), right * 1

    check(model, rows(5, 0, 1))


def test_inputs_may_have_any_strides():
    run = latebind.export(lambda x: x.reshape(-1) * 2, rows(4)[0]).module()
    x = torch.randn(4, 4).T
    torch.testing.assert_close(run(x), x.reshape(-1) * 2)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.register_buffer("last", torch.zeros(4))
        self.hits = torch.zeros(())

    def forward(self, x):
        before = self.last
        if len(x) > 1:
            self.last = self.norm(x).amax(0)
            self.hits += 1
        return before, self.hits * self.norm.running_mean


def test_buffers_are_state_of_the_program_and_not_of_the_model():
    model = Stateful()
    before = copy.deepcopy(model)
    flat = flatten_program(check(model, rows(5, 0, 1, 3, 2)))
    torch.testing.assert_close([model.state_dict(), model.hits], [before.state_dict(), before.hits])
    assert {"last", "norm.running_mean"} <= {each.name for each in flat.inputs if isinstance(each, State)}
    assert [each.name for each in flat.inputs if isinstance(each, Weight)] == ["norm.weight", "norm.bias"]


def test_keywords_constants_and_nested_structures():
    def model(pair, *, options, repeat):
        return {"sum": (pair[0] + pair[1][1:]) * options["scale"], "rest": [None, pair[0].repeat(repeat)]}

    def call(size, repeat):
        return ([torch.randn(size), torch.randn(size + 1)],), {"options": {"scale": 2.0}, "repeat": repeat}

    n = Dim("n", max=9)
    shapes = {"pair": [{0: n}, {0: n + 1}], "options": {"scale": None}, "repeat": Dim.DYNAMIC}
    program = reloaded(latebind.export(model, *call(3, 2), shapes))
    for args, kwargs in (call(0, 1), call(1, 0), call(9, 3)):
        for run in (program.module(), Lowered(program)):
            torch.testing.assert_close(run(*args, **kwargs), model(*args, **kwargs))
    flat = flatten_program(program)
    assert flat.inputs == [
        UserInput("pair_0", 0, "tensor", torch.float32, (Dimension("s0"),)),
        UserInput("pair_1", 1, "tensor", torch.float32, (Dimension("s0", 1, 1),)),
        UserInput("options_scale", 2, "constant", value=2.0),
        UserInput("repeat", 3, "integer", value=Dimension("s1")),
    ]
    assert flat.ranges == {"s0": (0, 9), "s1": (0, None)}


def test_a_declared_minimum_is_checked():
    program = latebind.export(lambda x: x if len(x) else x + 1, rows(3)[0], None, ({0: Dim("n", min=1)},))
    with pytest.raises(RuntimeError, match=r"x.shape\[0\] must be at least 1"):
        program.module()(*rows(0)[0])


class Pooling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, items, weights):
        hidden = self.linear(items).softmax(dim=1) * weights
        if hidden.values().sum() > 0:
            hidden = hidden + 1
        return hidden, hidden.sum(dim=1)


def test_jagged_inputs_and_outputs_are_dynamic_in_batch_and_length():
    batches = [jagged(3, 1, 4), jagged(1), jagged(0, 2, 0, 7, 1)]
    flat = flatten_program(check(Pooling(), [(each, each.cos()) for each in batches]))
    assert flat.jagged_inputs == {0: JaggedLayout(1, False), 1: JaggedLayout(1, False)}
    assert flat.jagged_outputs == {0: JaggedLayout(1, False)}


def test_a_jagged_tensor_built_inside_the_model():
    def model(values, offsets):
        return F.layer_norm(torch.nested.nested_tensor_from_jagged(values, offsets), (4,)).values()

    check(model, [(each.values(), each.offsets()) for each in (jagged(3, 1, 4), jagged(1), jagged(0, 2))])


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            y = F.layer_norm(self.linear(x), (4,))
        y[:, 0] = self.calls
        y = torch.cond(y.sum() > 1, torch.sin, torch.cos, (y,))
        x.mul_(2)
        return y[y[:, 1] > 0].flatten()


@pytest.mark.parametrize("functional", [False, True])
def test_plain_programs_are_flattened_for_sizes_0_and_1_too(functional):
    model, calls = Plain(), rows(5, 0, 1, 8)
    program = torch.export.export(model, calls[0], dynamic_shapes=({0: Dim.AUTO},))
    run = Lowered(reloaded(program.run_decompositions() if functional else program))
    assert list(run.flat.ranges.values()) == [(0, None)]
    assert guarded_minimum(run.flat.graph.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]) == 0
    assert_agrees(run, copy.deepcopy(model), calls)


def test_a_plain_program_keeps_its_guards():
    class Guarded(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 2 else x

    run = Lowered(torch.export.export(Guarded(), rows(3)[0], dynamic_shapes=({0: Dim.AUTO},)))
    assert_agrees(run, Guarded(), rows(5, 1))
    with pytest.raises(RuntimeError, match="was exported for"):
        run(*rows(4)[0])


def test_a_saved_program_loads_once_latebind_is_imported(tmp_path):
    def model(x):
        while x.sum() > 1:
            x = x / 2 if x[0] > 0 else x - 1
        return x

    torch.export.save(latebind.export(model, (torch.ones(2),)), tmp_path / "model.pt2")
    script = (
        "import sys, torch, latebind; assert 'sympy' not in sys.modules;"
        "print(torch.export.load(sys.argv[1]).module()(torch.full((2,), 4.0)).tolist())"
    )
    output = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.pt2"], capture_output=True, text=True
    )
    assert output.stdout == "[0.5, 0.5]\n", output.stderr


def test_sizes_from_float_arithmetic_survive_saving():
    def model(image):
        scale = 12 / max(image.shape[2:])
        size = [int(round(side * scale, 7)) for side in image.shape[2:]]
        return F.interpolate(image, size, mode="nearest").flatten(2)

    check(model, [(torch.randn(1, 2, *sides),) for sides in ((5, 8), (1, 1), (30, 7))])


def test_a_number_kept_between_calls_is_reported():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    model = Counting()
    with pytest.warns(UserWarning, match="changes `steps`"):
        latebind.export(model, rows(2)[0])
    assert model.steps == 0


def test_a_number_that_a_call_clears_is_reported():
    class ScalesOnce(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 2

        def forward(self, x):
            scale, self.scale = self.scale, None
            return x * (scale or 1)

    with pytest.warns(UserWarning, match="changes `scale`"):
        latebind.export(ScalesOnce(), rows(2)[0])


class GrowsItsTable(torch.nn.Module):
    def __init__(self, grown):
        super().__init__()
        self.table, self.grown = torch.arange(2.0).sin(), grown

    def forward(self, x):
        kept = x[x > 0]
        if len(kept) > len(self.table):
            self.table = self.grown(self.table, kept)
        return kept + self.table[: len(kept)]


@pytest.mark.parametrize(
    "grown",
    [
        lambda table, x: torch.arange(len(x)).to(table.dtype).sin(),
        lambda table, x: (x.new_full((len(x),), 1).cumsum(0) - torch.ones_like(x)).sin(),
    ],
)
def test_a_table_that_is_rebuilt_for_a_longer_input(grown):
    model = GrowsItsTable(grown)
    with pytest.warns(UserWarning, match="changes `table`"):
        check(model, [(torch.ones(n),) for n in (2, 0, 9, 1, 5)])


@pytest.mark.parametrize("grown", [lambda table, x: x.cos(), lambda table, x: table.repeat(len(x))])
def test_a_table_that_grows_from_data_is_state(grown):
    check(GrowsItsTable(grown), [(torch.rand(n) + 1,) for n in (3, 0, 9, 1, 5)])


def test_writing_into_part_of_a_tensor_that_is_empty_both_ways():
    def model(x):
        kept = x[:, x.sum(0) > 0]
        kept[1:, ::2] = 0
        return kept

    check(model, [(torch.randn(4, 5),), (torch.ones(0, 3),), (-torch.ones(1, 2),), (torch.ones(3, 0),)])


FILTERS = torch.randn(2, 3, 3, 3)


def by_last_line(images):
    features = F.conv2d(images, FILTERS, stride=2, padding=1)
    return features - features[:, :, -1:]


def convolved_if_large(images):
    return F.conv2d(images, FILTERS).sum() if images.shape[2] >= 3 else images.sum() + max(images.shape[2], 2)


def test_a_convolved_image_is_known_not_to_be_empty_only_on_that_path():
    calls = [(torch.randn(1, 3, height, 5),) for height in (6, 0, 1, 2, 9)]
    assert "Min" not in str(check(by_last_line, calls))
    check(convolved_if_large, calls)
