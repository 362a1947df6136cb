"""A call of a PyTorch function that stays whole in the graph and runs in eager.

This is the last resort for a function that asks about a late size and has no form.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latebind._torch_private.autograd_state import autograd_restored
from latebind._torch_private.symbols import Size, tree_leaves


@dataclass(frozen=True)
class Call:
    run: Callable[[Sequence[Tensor], Sequence[int]], Any]
    # None where only the gradient runs in eager.
    describe_results: Callable[[Sequence[Tensor], Sequence[Size]], list[Tensor]] | None


_CALLS: dict[str, Call] = {}


def register(name: str, call: Call) -> str:
    key = f"{name}#{len(_CALLS)}"
    _CALLS[key] = call
    return key


@torch.library.custom_op("latebind::eager_call", mutates_args=())
def eager_call(key: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    return [_fresh(result) for result in tree_leaves(_CALLS[key].run(tensors, sizes))]


@torch.library.custom_op("latebind::eager_call_backward", mutates_args=())
def eager_call_backward(
    key: str, tensors: Sequence[Tensor], sizes: Sequence[int], grads: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    """Runs the call again under autograd. `grads` has one entry for each differentiable result."""
    with autograd_restored():
        leaves = [x.detach().requires_grad_(wants) for x, wants in zip(tensors, wanted, strict=True)]
        random_state = torch.get_rng_state()
        results = filter(_is_differentiable, tree_leaves(_CALLS[key].run(leaves, sizes)))
        if not torch.equal(random_state, torch.get_rng_state()):
            raise RuntimeError(f"latebind cannot differentiate {key}, which draws random numbers")
        pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if result.requires_grad]
        sources = [x for x in leaves if x.requires_grad]
        if not pairs:
            return [x.new_zeros(x.shape) for x in sources]
        outputs, seeds = zip(*pairs, strict=True)
        return [_fresh(grad) for grad in torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)]


def _fresh(x: Tensor) -> Tensor:
    return x.to_dense().clone(memory_format=torch.contiguous_format)


def _is_differentiable(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


@eager_call.register_fake
def _(key: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    describe = _CALLS[key].describe_results
    assert describe is not None
    return describe(tensors, sizes)


@eager_call_backward.register_fake
def _(key: str, tensors: Sequence[Tensor], sizes: Any, grads: Any, wanted: Sequence[bool]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wants in zip(tensors, wanted, strict=True) if wants]


def save_call(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, tensors, ctx.sizes = inputs
    ctx.wanted = [x.requires_grad for x in tensors]
    ctx.differentiable = [_is_differentiable(x) for x in output]
    ctx.save_for_backward(*tensors)


def call_gradients(ctx: Any, grads: Sequence[Tensor]) -> list[Tensor | None]:
    seeds = [grad for grad, counts in zip(grads, ctx.differentiable, strict=True) if counts]
    found = iter(eager_call_backward(ctx.key, ctx.saved_tensors, ctx.sizes, seeds, ctx.wanted))
    return [next(found) if wants else None for wants in ctx.wanted]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    # PyTorch takes an empty list for a list of tensors, and wants its gradient in kind.
    return None, call_gradients(ctx, grads), None if ctx.sizes else []


eager_call.register_autograd(_backward, setup_context=save_call)
