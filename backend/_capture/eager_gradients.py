"""Traces a call forward as usual, but leaves its gradient to eager.

This is the last resort for a gradient formula that asks about a late size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.mode import FormMode
from latebind._capture.operators import eager_call
from latebind._capture.table import Function
from latebind._capture.whole_call import take_apart
from latebind._torch_private.symbols import tree_flatten


def call_with_eager_gradient(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    run, tensors, sizes = take_apart(function, args, kwargs)
    with torch.no_grad(), FormMode():
        results, structure = tree_flatten(run([x.detach() for x in tensors], sizes))
    key = eager_call.register(function.__name__, eager_call.Call(run, describe_results=None))
    return structure.unflatten(_Attach.apply(key, sizes, results, *tensors))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: str, sizes: list[int], results: list[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        eager_call.save_call(ctx, (key, tensors, sizes), results)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *eager_call.call_gradients(ctx, grads)
