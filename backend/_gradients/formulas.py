"""The gradient of one call. PyTorch's autograd supplies nearly every formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._gradients.recording import Call, GradientRecorder
from latebind._torch_private import schemas
from latebind._torch_private.symbols import tree_map

aten = torch.ops.aten


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The target's gradient is zeros, which is not the same as having none."""
    everywhere = torch.ones((), dtype=torch.bool, device=target.device)
    return source.to(target.device, target.dtype).expand(target.shape).where(everywhere, target)


# The recorder writes these for views and updates. Autograd has formulas only for what they stand for.
_STAND_FOR: dict[Any, Callable[..., Tensor]] = {aten.copy.default: _copy}
_RESHAPES = (aten.reshape.default, aten.alias.default)
_PICKS = (aten.select.int, aten.slice.Tensor)


def of_operator(
    recorder: GradientRecorder,
    call: Call,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[fx.Node],
    value_of: Callable[[Any], Any],
) -> Sequence[Tensor | None]:
    """The gradient of each wanted operand, given those of the results."""
    if call.target in _RESHAPES and incoming[0] is not None:
        return [incoming[0].reshape(wanted[0].meta["val"].shape)]
    leaves = {node: value_of(node).requires_grad_() for node in wanted}
    args, kwargs = tree_map(
        lambda x: leaves[x] if isinstance(x, fx.Node) and x in leaves else value_of(x),
        (call.args, call.kwargs),
    )
    if call.target in _STAND_FOR:
        with torch.enable_grad():
            result = _STAND_FOR[call.target](*args, **kwargs)
    else:
        known = [value_of(each) for each in call.results]
        result = recorder.replay(call.target, args, kwargs, known[0] if call.has_one_result else known)
    results = [result] if call.has_one_result else result
    pairs = [(x, y) for x, y in zip(results, incoming, strict=True) if y is not None and x.requires_grad]
    if not pairs:
        return [None] * len(wanted)
    outputs, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, list(leaves.values()), gradients, allow_unused=True)


def of_function(recorder: GradientRecorder, call: Call, incoming: Sequence[Tensor | None]) -> list[Any]:
    """What the backward of a `torch.autograd.Function` gives for each argument, in that one's shape."""
    context, given = call.target, list(incoming)
    for name, value in vars(context).items():
        vars(context)[name] = tree_map(recorder.load, value)
    for n, result in enumerate(call.results):
        if given[n] is None and isinstance(result, fx.Node):
            given[n] = torch.zeros_like(recorder.tensor_for(result))
    returned = context.apply(*given)
    gradients = returned if isinstance(returned, tuple) else (returned,)
    return [
        None
        if node is None or x is None
        else x.sum_to_size(node.meta["val"].shape).to(node.meta["val"].dtype)
        for node, x in zip(call.args, gradients[: len(call.args)], strict=True)
    ]


def picks_a_part(call: Call) -> bool:
    return call.target in _PICKS


def added_to_part(call: Call, total: Tensor, gradient: Tensor, value_of: Callable[[Any], Any]) -> Tensor:
    """`total` plus the gradient of such a call, with no tensor of zeros for the elements that it left.

    A loop that reads one row in each step would otherwise take quadratic time.
    """
    options = schemas.by_name(call.target, *tree_map(value_of, ((None, *call.args[1:]), call.kwargs)))
    dim = options.pop("dim", 0)
    del options["self"]
    positions = call.target(torch.arange(total.shape[dim], device=total.device), 0, **options)
    if positions.dim() == 0:
        positions, gradient = positions[None], gradient.unsqueeze(dim)
    return total.index_add(dim, positions, gradient)
