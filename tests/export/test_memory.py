"""Tensors that share memory, strides that decide on a copy, and tensors that are not plain memory."""

import numpy as np
import pytest
import torch
from export.harness import Lowered, reloaded
from torch.testing import assert_close

import latebind

CALLS = [torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, 5.0, 0.5]), torch.tensor([2.0, 2.0, -7.0])]


class Model(torch.nn.Module):
    def __init__(self, setup, step):
        super().__init__()
        self.register_buffer("cache", torch.arange(9.0).view(3, 3))
        self.step = step
        vars(self).update(setup(self))

    def forward(self, x):
        return self.step(self, x)


def assign(owner, **values):
    for name, value in values.items():
        setattr(owner, name, value)


def add_to_data(self, x):
    self.cache.data += x
    self.cache.detach().mul_(0.5)
    return self.cache * 1


def assign_data(self, x):
    before = self.cache[0]
    self.cache.data = self.cache + x
    self.cache[1] += 1
    return before + self.cache


def assign_local_data(self, x):
    y, z = x * 2, x * 3
    y.data = z
    z += 1
    return y


def views_of_one_block(_):
    block = torch.arange(6.0)
    return {"a": block[1:4], "b": block[3:]}


FOLLOWED = {
    "row": (lambda m: {"row": m.cache[1]}, lambda m, x: m.row.add_(x) + m.cache.sum(0)),
    "column": (lambda m: {"column": m.cache[:, 1]}, lambda m, x: m.column.add_(x) + m.cache.sum(0)),
    "transposed": (lambda m: {"t": m.cache.T}, lambda m, x: m.cache.add_(x).sum() + m.t),
    "detached": (lambda m: {"same": m.cache.detach()}, lambda m, x: m.same.mul_(x) + m.cache),
    "no common base": (views_of_one_block, lambda m, x: m.a.add_(x) + m.b),
    "tied": (lambda m: {"tied": m.cache}, lambda m, x: m.tied.add_(x) + m.cache),
    "one of two names": (lambda m: {"h": m.cache}, lambda m, x: assign(m, h=m.h + x) or m.h * m.cache),
    "both names": (
        lambda m: dict.fromkeys("hc", torch.ones(3)),
        lambda m, x: assign(m, h=m.h + x, c=m.c * x) or m.h - m.c,
    ),
    "swap": (
        lambda m: {"a": torch.ones(3), "b": torch.zeros(3)},
        lambda m, x: assign(m, a=m.b.add_(x), b=m.a) or m.a - m.b,
    ),
    "data in place": (lambda m: {}, add_to_data),
    "data": (lambda m: {}, assign_data),
    "local data": (lambda m: {}, assign_local_data),
    "numpy()": (lambda m: {}, lambda m, x: (m.cache.numpy().fill(1), m.cache.add_(x) * 1)[1]),
    "local array": (lambda m: {}, lambda m, x: torch.from_numpy(np.ones(3, np.float32)).add_(x)),
    "conjugate": (lambda m: {"w": torch.tensor([1j, 2, 3 - 1j]).conj()}, lambda m, x: (m.w * x).imag),
    "negative": (lambda m: {"w": torch.tensor([1j, 2, 3 - 1j]).conj().imag}, lambda m, x: m.w * x),
}


@pytest.mark.parametrize("recipe", FOLLOWED.values(), ids=FOLLOWED)
def test_followed(recipe):
    model = Model(*recipe)
    program = latebind.export(model, (CALLS[0],))
    expected = [model(x) for x in CALLS]
    for run in (Lowered(reloaded(program)), program.module()):
        assert_close([run(x).clone() for x in CALLS], expected)


def data_in_a_branch(self, x):
    if x.sum() > 0:
        self.cache.data = self.cache + x
    return self.cache * 1


def with_array(_):
    array = np.ones(3, np.float32)
    return {"array": array, "tensor": torch.from_numpy(array)}


REFUSED = {
    "other dtype": (lambda m: {"bits": m.cache.view(torch.int32)}, lambda m, x: m.cache.add_(x) + m.bits),
    "reassigned view": (
        lambda m: {"row": m.cache[0]},
        lambda m, x: assign(m, row=m.row + x) or m.cache.add_(1),
    ),
    "shared from now on": (
        lambda m: {"last": torch.zeros(3, 3)},
        lambda m, x: (m.cache.add_(x) - m.last, assign(m, last=m.cache)),
    ),
    "data in a branch": (lambda m: {}, data_in_a_branch),
    "data of another shape": (lambda m: {}, lambda m, x: assign(m.cache, data=x)),
    "set_": (lambda m: {}, lambda m, x: m.cache.set_(x)),
    "resize_": (lambda m: {}, lambda m, x: m.cache.resize_(2)),
    "array written": (with_array, lambda m, x: torch.from_numpy(m.array).add_(x)),
    "array read": (with_array, lambda m, x: m.tensor.add_(x) * float(m.array[0])),
    "array updated": (with_array, lambda m, x: (m.array.__iadd__(1), m.tensor * x)[1]),
    "strided state": (lambda m: {"t": torch.ones(3, 3).T}, lambda m, x: m.t.contiguous().add_(x)),
}


@pytest.mark.parametrize("recipe", REFUSED.values(), ids=REFUSED)
def test_refused(recipe):
    with pytest.raises(latebind.CaptureError, match=r"test_memory\.py"):
        latebind.export(Model(*recipe), (CALLS[0],), check=False)


def test_arguments_that_overlap_one_that_is_written():
    def model(a, b):
        return a.add_(1) + b

    x = torch.zeros(3, 2)
    with pytest.raises(latebind.CaptureError, match="`a` shares memory"):
        latebind.export(model, (x[:, 0], x[:, 0]), check=False)
    run = reloaded(latebind.export(model, x.unbind(1))).module()
    assert_close(run(*x.unbind(1)), torch.ones(3))
    with pytest.raises(RuntimeError, match="memory of its own"):
        run(x[:, 0], x[:, 0])


def test_an_argument_that_is_the_state():
    model = Model(lambda m: {}, lambda m, x: m.cache.add_(1) + x)
    with pytest.raises(latebind.CaptureError, match="`x` shares memory"):
        latebind.export(model, (model.cache[0],), check=False)
    run = latebind.export(model, (CALLS[0],)).module()
    with pytest.raises(RuntimeError, match="memory of its own"):
        run(run.cache[0])


def writes_source(x):
    y = x * 2
    flat = y.flatten()
    y += 1
    return flat


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.contiguous().add_(1) + x,
        lambda x: x.reshape(-1).add_(1),
        lambda x: x.T.contiguous().add_(1),
        lambda x: x.as_strided((2,), (1,)) * 1,
        writes_source,
    ],
)
def test_a_result_that_depends_on_strides_needs_contiguous_arguments(model):
    x = torch.arange(4.0).view(2, 2)
    with pytest.raises(latebind.CaptureError, match="`x` must be contiguous"):
        latebind.export(model, (x.T,), check=False)
    run = reloaded(latebind.export(model, (x,))).module()
    assert_close(run(x.clone()), model(x.clone()))
    with pytest.raises(RuntimeError, match="`x` must be contiguous"):
        run(x.T)


def writes_a_product(x):
    y = x @ x
    y.reshape(-1)[0] = 9
    return y


@pytest.mark.parametrize(
    "model", [lambda x: (x * 2).reshape(-1).add_(1), lambda x: x.contiguous() + x, writes_a_product]
)
def test_any_strides_do_where_a_copy_cannot_be_told_from_a_view(model):
    x = torch.arange(4.0).view(2, 2).T
    assert_close(latebind.export(model, (x,)).module()(x), model(x))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, kinds, args=(), kwargs=None):
        return super().__torch_function__(torch.add if func is torch.mul else func, kinds, args, kwargs)


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3).to_sparse(), "sparse_coo"),
        (lambda: torch.ones(3).as_subclass(Doubling), "a Doubling"),
        (freed, "freed or shrunk"),
        (torch.nn.UninitializedBuffer, "lazy module"),
    ],
)
def test_an_example_or_a_weight_that_is_not_plain_memory(make, message):
    tensor = make()
    with pytest.raises(latebind.CaptureError, match=f"argument `x` is .*{message}"):
        latebind.export(lambda x: torch.mul(x, 3), (tensor,))
    with pytest.raises(latebind.CaptureError, match=message):
        latebind.export(lambda x: torch.mul(tensor, x), (CALLS[0],))


def test_a_conjugate_example():
    z = torch.tensor([1j, 2 - 1j]).conj()
    assert_close(latebind.export(lambda z: z.imag * 2, (z,)).module()(z), z.imag * 2)
