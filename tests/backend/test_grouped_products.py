"""Grouped matrix products, which is how a mixture of experts runs in one call."""

import pytest
import torch

SIZES = [[3, 0, 1, 5], [0, 0, 0, 2], [400, 7, 0, 30], [0, 0, 0, 0]]


def compiled(function, **options):
    options = {"fallback": "error", **options}
    return torch.compile(function, backend="latebind", dynamic=True, fullgraph=True, options=options)


def ends_of(sizes):
    return torch.tensor(sizes).cumsum(0).int()


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 136, 72) / 8)

    def forward(self, tokens, ends):
        return torch._grouped_mm(tokens[: ends[-1]], self.weight.mT, ends)

    def one_by_one(self, tokens, sizes):
        parts = tokens[: sum(sizes)].split(sizes)
        return torch.cat([part @ weight.T for part, weight in zip(parts, self.weight, strict=True)])


def test_results_and_gradients():
    model, tokens = Experts(), torch.randn(450, 72, requires_grad=True)
    fast = compiled(model)
    for sizes in SIZES:
        results = fast(tokens, ends_of(sizes)), model.one_by_one(tokens, sizes)
        seed = torch.randn_like(results[0])
        found, expected = ((x, *torch.autograd.grad(x, (tokens, model.weight), seed)) for x in results)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_frozen_weights():
    model, tokens = Experts(), torch.randn(450, 72)
    fast = compiled(model, freeze=True)
    for sizes in SIZES:
        torch.testing.assert_close(fast(tokens, ends_of(sizes)), model.one_by_one(tokens, sizes))
    with pytest.raises(RuntimeError, match="must not decrease"):
        fast(tokens, torch.tensor([5, 2, 6, 7], dtype=torch.int32))


def test_groups_of_columns_and_of_terms():
    def products(stack, a, b, ends):
        return (
            torch._grouped_mm(stack, b, ends),
            torch._grouped_mm(a, b.T, ends),
            torch._grouped_mm(stack, stack.mT),
        )

    args = torch.randn(3, 12, 8), torch.randn(20, 16), torch.randn(8, 16), ends_of([4, 0, 12])
    torch.testing.assert_close(compiled(products)(*args), products(*args))
