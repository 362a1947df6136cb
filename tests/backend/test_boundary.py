"""Native code reads only plain dense memory. Any other tensor is converted, run in eager or refused."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import latebind
from latebind._boundary.frozen import InstancePerModel


def compiled(function, **settings):
    return torch.compile(function, backend="latebind", **settings)


def waves(x):
    return x.sin(), x.cos()


def test_each_frozen_model_runs_on_its_own_weights():
    x = torch.randn(32, 64)
    for _ in range(12):
        models = [nn.Sequential(nn.Linear(64, 64), nn.ReLU()).eval() for _ in range(2)]
        with torch.no_grad():
            for model in models * 2:
                assert_close(compiled(model, options={"freeze": True})(x), model(x), atol=1e-4, rtol=1e-4)
            # The second new weight may get the address of the one that the first replaced.
            for _ in range(2):
                model[0].weight.data = torch.randn(64, 64)
            assert_close(compiled(model, options={"freeze": True})(x), model(x), atol=1e-4, rtol=1e-4)
        del model, models
        gc.collect(0)


def test_packed_weights_are_freed_with_the_weights():
    instances = []

    def new_instance():
        def instance(arguments):
            return arguments

        instances.append(weakref.ref(instance))
        return instance

    run, weight = InstancePerModel(new_instance, [0]), torch.ones(3)
    run([weight]), run([weight.detach()])
    assert len(instances) == 1 and instances[0]() is not None
    del weight
    assert instances[0]() is None


@pytest.mark.parametrize("lazy", [torch.conj, lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_an_input_with_a_lazy_bit_is_read_and_written_by_its_values(lazy):
    def update(x):
        return x.as_strided((2,), (1,)) * 2, x.add_(1) * 3

    ours = torch.randn(4, dtype=torch.complex64)
    eagers = ours.clone()
    assert_close((compiled(update)(lazy(ours)), ours), (update(lazy(eagers)), eagers))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, a, b: (z.conj() * torch.tensor([1 + 2j, 3 - 1j, 2j])).real.sum() + (a * b).sum(),
        lambda z, a, b: z.abs().sum() + (a.sgn() * b).sum(),
        lambda z, a, b: z.abs().sum() + (torch.complex(a, b).conj() * (1 + 2j)).real.sum(),
    ],
    ids=["conjugate", "zero", "negative"],
)
def test_gradients_whose_memory_is_not_their_value(loss):
    def spectrum(x):
        return torch.fft.rfft(x), *waves(x)

    x = torch.randn(5, requires_grad=True)
    assert_close(*(torch.autograd.grad(loss(*each(x)), x) for each in (compiled(spectrum), spectrum)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_tensor_may_come_back_in_another_layout(dynamic):
    x, weights = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    fast = compiled(waves, dynamic=dynamic)
    fast(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.T.contiguous(), lambda x: x.T):
        result = fast(x)[0]
    assert_close(torch.autograd.grad(result, x, weights), (x.cos() * weights,))


@pytest.mark.parametrize("start", [0, 2])
def test_freed_storage_raises_and_the_next_call_works(start):
    fast, x = compiled(waves), torch.randn(5 + start)[start:]
    fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"(?s)freed or shrunk.*test_boundary.py"):
        fast(x)
    x = torch.randn(5)
    assert_close(fast(x), waves(x))


def test_a_saved_tensor_that_was_freed_raises():
    x = torch.randn(5, requires_grad=True)
    result = compiled(waves)(x)[0].sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        result.backward()


def test_a_zero_tensor_as_an_argument():
    fast = compiled(waves)
    for x in (torch.randn(5), torch._efficientzerotensor(5), torch._efficientzerotensor(5)):
        assert_close(fast(x), waves(torch.zeros(5) + x))


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(5).as_subclass(Tagged)
    results = compiled(waves)(x)
    assert_close(results, waves(x))
    assert type(results[0]) is Tagged


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dual_tensor_keeps_its_tangent(requires_grad):
    fast, x = compiled(waves), torch.randn(5, requires_grad=requires_grad)
    fast(x)
    with forward_ad.dual_level():
        assert_close(fast(x), waves(x))
        with pytest.warns(UserWarning, match="runs in eager.*dual tensor"):
            result = fast(forward_ad.make_dual(x, torch.ones(5)))[0]
        assert_close(forward_ad.unpack_dual(result).tangent, x.cos())


def test_batched_gradients_run_in_eager_unless_fallbacks_are_errors():
    x = torch.randn(5, requires_grad=True)
    with pytest.warns(UserWarning, match="runs in eager.*vmap"):
        (jacobian,) = torch.autograd.grad(compiled(waves)(x)[0], x, torch.eye(5), is_grads_batched=True)
    assert_close(jacobian, x.cos().diag())
    result = compiled(waves, options={"fallback": "error"})(x)[0]
    with pytest.raises(latebind.CompileError, match="vmap"):
        torch.autograd.grad(result, x, torch.eye(5), is_grads_batched=True)


def add_reversed(target, source):
    target.add_(source.flip(0))
    return source * 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: (x[:4].clone(), x[4:8].clone()), lambda x: (x[:4], x[:4])),
        (lambda x: (x[:4], x[4:8]), lambda x: (x[:4], x[2:6])),
        (lambda x: (x[:4], x[1:5]), lambda x: (x[:4], x[2:6])),
        (lambda x: (x[:4], torch.from_numpy(x.numpy()[1:5])),) * 2,
    ],
    ids=["separate", "disjoint", "shifted", "two_storages"],
)
def test_arguments_that_overlap_otherwise_than_in_the_first_call(first, second):
    fast = compiled(add_reversed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for pair in (first, second, second):
            ours, eagers = torch.arange(9.0), torch.arange(9.0)
            assert_close((fast(*pair(ours)), ours), (add_reversed(*pair(eagers)), eagers))
    assert sum("overlaps another" in str(each.message) for each in caught) == 1


def test_disjoint_parts_of_one_tensor_stay_native():
    ours, eagers = torch.arange(9.0), torch.arange(9.0)
    fast = compiled(add_reversed, options={"fallback": "error"})
    assert_close((fast(ours[:4], ours[4:8]), ours), (add_reversed(eagers[:4], eagers[4:8]), eagers))
