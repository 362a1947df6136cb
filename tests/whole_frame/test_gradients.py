"""Gradients through branches and loops on data, against eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from whole_frame.harness import Compiled, check, observe, signed

from latebind.lowering.errors import CaptureError
from latebind.lowering.tensor_ir import ir


def either_side(x):
    return x.sin() * x if x.sum() > 0 else x.exp()


def sides_of_different_sizes(x):
    kept = x[x[:, 0] > 0]
    if len(kept) > 1:
        kept = kept[1:].softmax(0) * kept[:-1]
    return kept * 2, x.tanh()


def early_return(x):
    y = x * x
    if (x < 0).all():
        return y.sum(0)
    return (y @ x.T).relu().sum(0)[:1].expand(3)


def halving(x):
    while x.abs().max() > 0.3:
        x = (x / 2).sin()
    return x


def shrinking(x):
    total = x.new_zeros(3)
    while len(x) > 0:
        total = total.tanh() + x.mean(0)
        x = x[x[:, 0] > x[:, 0].min()].sin()
    return total


def appending(x):
    rows = [x[0]]
    for row in x[x[:, 0] > 0]:
        if row[1] > 1.5:
            break
        if row[2] < -0.5:
            continue
        rows.append((rows[-1] * row).tanh())
    return torch.stack(rows)


def nested_loops(x):
    total = x[0]
    for n in (x[:, 0] > 0).long().tolist():
        for m in range(n + (x[0, 1] > 0).sum().item()):
            total = (total * x[m % 2]).cos() + x[: m + 1].sum(0)
    return total


def swapping(x):
    a, b, c = x[0], x[1], torch.ones(3)
    for _ in range((x > 0).sum().item() % 5):
        a, b, c = c, a * b, b.sin()
    return a


def writing_in_place(x):
    y = x * 2
    for n in (x[:, 0] > 0).nonzero()[:, 0].tolist():
        y[n] = y[n - 1].clone().sin()
        y[:, 1].add_(1)
    return y


def writing_to_the_argument(x):
    y = x * 3
    if x.sum() > 0:
        x.mul_(2)
    return y.exp()


def stopped_gradients(x):
    y = x * x.detach()
    if x.sum() > 0:
        with torch.no_grad():
            scale = y.abs().max()
            row = y[0]
        y = y / scale + row * x.data
    return y, y.detach()


def written_through_a_detached_twin(x):
    plain = torch.zeros(3)
    twin = plain.detach()
    if x.sum() > 0:
        twin += x[0]
    return twin * x[1] + plain * x[0]


def results_that_share_memory(x):
    y = x.sin() if x.sum() > 0 else x.cos()
    return y, y[1:], x[0], y.T.detach()


def norm_at_zero(x):
    y = x * 0
    return y.norm(dim=1) + F.normalize(x).sum(1) if x.sum() > 0 else F.layer_norm(x, [3]).var(1)


def result_that_one_path_drops(x):
    root = (x * 0).sqrt()  # Its gradient is NaN, even from zeros.
    return x + (root if x.sum() > 100 else x.cos())


def dropout_in_a_loop(x):
    for _ in range((x[0] > 0).sum().item()):
        x = F.dropout(x, 0.5).tanh()
    return x


def growing_cache(x):
    keys = x[:1]
    while len(keys) < (x > 0).sum() % 5:
        query = keys[-1:].tanh()
        keys = torch.cat([keys, F.scaled_dot_product_attention(query, keys, keys) + x[:1]])
    return keys


def causal_for_some_data(x):
    x = x[None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=len(x[x > 0]) > 4 and x.dim() == 3)


def masked_assignment(x):
    x, low = x.clone(), x[:, 0] < 0
    if low.any():
        x[low] = x[low].exp() - x[low].amax(0)
    return x


def scaled_by_a_number(x):
    peak = x.max().item()
    if peak > 0:
        x = x / peak * x[0, 0].item()
    return x


def with_cond(x):
    y = torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x,))
    return y * 2 if y.sum() > 1 else y


PROGRAMS = [
    *(either_side, sides_of_different_sizes, early_return, halving, shrinking, appending, nested_loops),
    *(swapping, writing_in_place, writing_to_the_argument, stopped_gradients, norm_at_zero),
    *(result_that_one_path_drops, dropout_in_a_loop, growing_cache, masked_assignment, scaled_by_a_number),
    *(with_cond, causal_for_some_data, written_through_a_detached_twin, results_that_share_memory),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_are_eagers(program):
    assert check(program, signed(5, 2, 9)).ops(ir.If | ir.Loop)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        gate, choice = x.softmax(1).max(1)
        result = torch.zeros_like(x)
        for n in choice.unique().tolist():
            (tokens,) = torch.where(choice == n)
            result.index_add_(0, tokens, self.expert(n, x[tokens]) * gate[tokens, None])
        return result

    def expert(self, n, x):
        return self.experts[n](x)


class StackedExperts(Experts):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 3, 3))

    def expert(self, n, x):
        return F.linear(x, self.experts[n]).relu()


def routed(*choices):
    return [((torch.rand(len(each), 3) + 2 * torch.eye(3)[each]).requires_grad_(),) for each in choices]


@pytest.mark.parametrize("kind", [Experts, StackedExperts])
def test_an_idle_expert_gets_no_gradient(kind):
    check(kind(), routed([0, 1, 2, 1], [2, 2], [0, 2, 0, 0, 2]))


def test_an_optimiser_skips_idle_experts_as_in_eager():
    model = Experts()
    reference = copy.deepcopy(model)
    for module, run in ((model, Compiled(model, dynamic=True)), (reference, reference)):
        optimiser = torch.optim.AdamW(module.parameters(), lr=0.1, weight_decay=0.5)
        torch.manual_seed(0)
        for (x,) in routed([0, 1, 2], [2, 2], [0, 0, 2]):
            optimiser.zero_grad()
            run(x).square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_loop_saves_no_copy_of_the_weight_that_it_picks():
    compiled = check(StackedExperts(), routed([0, 1, 2, 1]))
    tapes = [op.result for op in compiled.ops(ir.Extend)]
    assert tapes
    assert all(tape.rank == 1 for tape in tapes)


class SkippedExperts(StackedExperts):
    def expert(self, n, x):
        return x if n == 1 else super().expert(n, x)


def test_a_step_adds_to_its_own_part_of_a_weights_gradient_and_copies_none_of_it():
    compiled = check(SkippedExperts(), routed([0, 1, 2, 1], [1, 1], [2, 0]))
    steps = [op for loop in compiled.ops(ir.Loop) for op in ir.all_ops(loop.body)]
    whole = [type(op) for op in steps if isinstance(op, ir.Kernel) and op.result.shape == (3, 3, 3)]
    assert whole == [ir.Scatter]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.convolution, self.cell = (
            nn.BatchNorm1d(3),
            nn.Conv1d(3, 3, 3, padding=1),
            nn.GRUCell(3, 3),
        )
        self.embed, self.lstm = nn.Embedding(4, 3), nn.LSTM(3, 3)

    def forward(self, x):
        state = self.norm(x)
        for n in range((x[0] > 0).sum().item()):
            state = self.cell(self.convolution(state.T[None])[0].T + self.embed(torch.tensor([n])), state)
        return self.lstm(state)[0] if x[1, 0] > 0 else F.gelu(state)


def test_layers_inside_regions():
    check(Layers(), signed(5, 8), tolerance=1e-3)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor, context.sign = factor, x.sign()
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient * context.saved_tensors[0] + context.sign, None


reverse = Reversal.apply


def custom_function(x):
    for _ in range((x[0] > 0).sum().item()):
        x = Reversal.apply(x * 1.7, 2.0).sin()
    return x


def custom_function_by_another_name(x):
    return reverse(x, 3.0) if x.sum() > 0 else x


@pytest.mark.parametrize("program", [custom_function, custom_function_by_another_name])
def test_a_custom_function_keeps_its_own_backward(program):
    check(program, signed(4, 6))
    assert reverse == Reversal.apply


@torch.library.custom_op("whole_frame::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda context, gradient: gradient * 5)


def test_a_custom_operator_keeps_its_own_formula():
    def program(x):
        return twice(x) if x.sum() > 0 else x.sin()

    compiled = Compiled(program)
    for args in signed(4):
        torch.testing.assert_close(observe(compiled, None, args), observe(program, None, args))


class Checkpointed(nn.Module):
    def __init__(self, place, use_reentrant=False):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3), nn.Tanh())
        self.place, self.use_reentrant = place, use_reentrant

    def steps(self, x):
        for _ in range((x[0] > 0).sum().item()):
            x = self.maybe("inside", self.block, x)
        return x

    def maybe(self, place, function, x):
        return (
            checkpoint(function, x, use_reentrant=self.use_reentrant) if place == self.place else function(x)
        )

    def forward(self, x):
        return self.maybe("around", self.steps, x)


@pytest.mark.parametrize("place", ["inside", "around"])
def test_a_checkpoint_makes_a_loop_keep_less(place):
    def float_tapes(model):
        return sum(op.result.dtype == torch.float32 for op in check(model, signed(4, 6)).ops(ir.Extend))

    with_checkpoint = float_tapes(Checkpointed(place))
    torch._dynamo.reset()
    assert 0 < with_checkpoint < float_tapes(Checkpointed(None))


def test_a_compiled_function_inside_a_checkpoint():
    compiled = Compiled(halving)
    for args in signed(4):
        actual = observe(lambda x: checkpoint(compiled, x, use_reentrant=False), None, args)
        torch.testing.assert_close(actual, observe(halving, None, args))


class Mixed(nn.Module):
    def __init__(self, is_inside):
        super().__init__()
        self.layer, self.is_inside = nn.Linear(3, 3), is_inside

    def forward(self, x):
        if x.sum() > 0:
            with torch.autocast("cpu", enabled=self.is_inside or torch.is_autocast_enabled("cpu")):
                x = self.layer(x).float()
        return self.layer(x)


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(is_inside):
    with torch.autocast("cpu", enabled=not is_inside):
        check(Mixed(is_inside), signed(4, 6), tolerance=0.03)


def test_backward_may_run_twice_but_cannot_be_differentiated():
    x = torch.full((3, 3), 2.0, requires_grad=True)
    loss = Compiled(halving)(x).sum()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    (second,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close([first, second], [*torch.autograd.grad(halving(x).sum(), x)] * 2)
    with pytest.raises(RuntimeError, match="double backward"):
        second.sum().backward()


def test_a_result_may_be_written_to_before_backward():
    def run(function):
        x = torch.ones(3, 3, requires_grad=True)
        return torch.autograd.grad(function(x).mul_(2).sum(), x)

    def program(x):
        return (x + 1).exp() + 1 if x.sum() > 0 else x

    torch.testing.assert_close(run(Compiled(program)), run(program))


def test_a_result_of_an_earlier_call_that_a_path_does_not_use_is_left_alone():
    def mixed(x, earlier):
        return (x * earlier).tanh() if x.sum() > 0 else x.exp()

    def run(function):
        x, earlier, gradients = -torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True), []
        for _ in range(3):
            earlier = function(leaf := x.detach().requires_grad_(), earlier)
            earlier.sum().backward()
            gradients.append(leaf.grad)
        return gradients

    torch.testing.assert_close(run(Compiled(mixed)), run(mixed))


def descent(x):
    while x.abs().max() > 0.5:
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(point.square().sum(), point)
        x = x - 0.2 * slope
    return x


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_gradient_taken_inside_a_loop(has_gradients):
    with torch.set_grad_enabled(has_gradients):
        check(descent, signed(4, 6))


def test_a_function_may_turn_grad_mode_on_or_off():
    layer = nn.Linear(3, 3)
    turned_on, turned_off = (
        mode(lambda x: either_side(layer(x))) for mode in (torch.enable_grad(), torch.no_grad())
    )
    x = torch.ones(2, 3)
    with torch.no_grad():
        results = [run(x) for run in (Compiled(turned_on), turned_on)]
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), layer.weight) for result in results))
    assert not Compiled(turned_off)(x).requires_grad


def test_a_sparse_gradient_stays_sparse():
    embed = nn.Embedding(4, 3, sparse=True)
    Compiled(lambda ids: embed(ids) * (2 if ids.sum() > 0 else 3), fullgraph=False)(
        torch.tensor([1])
    ).sum().backward()
    assert embed.weight.grad.is_sparse
    assert embed.weight.grad.to_dense()[1].tolist() == [2, 2, 2]


def forces(x):
    with torch.enable_grad():
        point = x.detach().requires_grad_()
        return -torch.autograd.grad(point[point[:, 0] > 0].norm(dim=1).sum(), point)[0]


def scaled_by_a_count(x):
    rows = (x[:, 0] > 0).nonzero()[:, 0]
    scale = 1 / max(len(rows), 1)
    return x.index_add(0, rows, x[rows], alpha=scale).add(x, alpha=scale).addcmul(x, x, value=scale)


@pytest.mark.parametrize("program", [forces, scaled_by_a_count])
def test_gradients_that_need_no_region(program):
    check(program, signed(4, 6))


def hidden_write(x):
    y = x * 2
    if x.sum() > 0:
        with torch.no_grad():
            y.clamp_(max=1)
    return y


def hook(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 7)
    return y if x.sum() > 0 else -y


def gradient_through_a_branch(x):
    point = x.detach().requires_grad_()
    energy = point.sin() if x.sum() > 0 else point.cos()
    return x * torch.autograd.grad((energy * point).sum(), point)[0]


def second_derivative(x):
    y = x.sin() if x.sum() > 0 else x * 1
    return torch.autograd.grad(y.exp().sum(), y, create_graph=True)[0]


@pytest.mark.parametrize("program", [hidden_write, hook, gradient_through_a_branch, second_derivative])
def test_what_has_no_compiled_gradient_is_refused(program):
    with pytest.raises(CaptureError, match=r"test_gradients\.py"):
        Compiled(program)(*signed(4)[1])
