"""`torch.func` over rows that a mask keeps."""

import functools

import pytest
import torch
import torch.nn.functional as F
from families.routes import ROUTES, TOLERANCE, check, masked_calls
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from whole_frame.harness import Compiled

import latebind
from support import assert_agrees

NET = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Tanh()).requires_grad_(False)
TABLE = torch.randn(3, 3)


def project(point):
    flat = point[:2] / (point[2] + 5)
    return flat * (1 + flat.square().sum())


def energy(x):
    return (x @ TABLE).tanh().square().sum()


def pulled_back(x):
    y, pull_back = vjp(lambda a: (a @ TABLE).softmax(-1), x)
    return pull_back(y.sin())


def gradient_of_each_row(x):
    def loss(weights, row):
        return functional_call(NET, weights, (row,)).sum()

    return vmap(grad(loss), (None, 0))(dict(NET.named_parameters()), x)["0.weight"]


TRANSFORMS = {
    "grad and vjp": lambda x: (grad(energy)(x), pulled_back(x)),
    "jvp": lambda x: jvp(lambda a: NET[0](a).tanh().sum(0), (x,), (x.cos(),)),
    "vmap as it is": lambda x: vmap(lambda column: column.softmax(0), 1, 1)(x),
    "vmap in chunks": lambda x: vmap(lambda row: (NET(row), TABLE[row.argmax()]), out_dims=(0, 1))(x),
    "vmap of jacfwd": lambda x: vmap(jacfwd(project))(x),
    "vmap of hessian": lambda x: vmap(hessian(energy))(x),
    "jacobians of a late size": lambda x: [
        jac(lambda w: (x @ w).sin())(TABLE[0]) for jac in (jacfwd, jacrev)
    ],
    "per-row gradients": gradient_of_each_row,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, route):
    # Eager's own batching rules fail on an empty batch.
    calls = [*masked_calls(counts=(5, 1)), (torch.randn(150, 3), torch.rand(150) > 0.1)]
    check(lambda x, keep: TRANSFORMS[name](x[keep]), route, calls)


def test_a_tangent_through_a_layer_norm_has_its_true_gradient():
    """Eager's own is wrong here, so the reference spells the norm out."""

    def tangent(norm, x, keep):
        return jvp(lambda a: norm(a).tanh(), (x[keep],), (x[keep].cos(),))[1]

    def spelt_out(a):
        return (a - a.mean(1, keepdim=True)) / (a.var(1, correction=0, keepdim=True) + 1e-5).sqrt()

    compiled = Compiled(lambda x, keep: tangent(lambda a: F.layer_norm(a, (3,)), x, keep))
    assert_agrees(compiled, functools.partial(tangent, spelt_out), masked_calls()[:1], True, **TOLERANCE)


def test_an_empty_batch_gives_an_empty_result():
    calls = masked_calls(counts=(5, 0))
    run = latebind.export(lambda x, keep: vmap(jacfwd(project))(x[keep]), calls[0]).module()
    assert run(calls[0][0], torch.zeros(6, dtype=torch.bool)).shape == (0, 2, 3)


def test_a_function_with_an_effect_is_not_repeated_for_each_chunk():
    seen = torch.zeros(())

    def counted(row):
        seen.add_(1)
        return F.avg_pool1d(row[None], 2)

    with pytest.raises(latebind.CaptureError, match="changes something outside it"):
        latebind.export(lambda x, keep: vmap(counted)(x[keep]), masked_calls()[0])
