"""Where PyTorch's decompositions differ from eager: in the data that they reject, and how."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.table import Function
from latebind._torch_private.decompositions import OpOverload
from latebind._torch_private.symbols import require_all

aten = torch.ops.aten
_NO_REDUCTION, _MEAN = 0, 1


def amended(table: Mapping[OpOverload, Function]) -> dict[OpOverload, Function]:
    checks: dict[OpOverload, Function] = {
        aten.binary_cross_entropy.default: _check_probabilities,
        aten.max_unpool2d.default: _check_unpooled_positions,
        aten.max_unpool3d.default: _check_unpooled_positions,
    }
    checked = {
        op: functools.partial(_checked, check, table[op]) for op, check in checks.items() if op in table
    }
    losses = dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _nll_loss)
    return {**table, **checked, **losses}


def _checked(check: Function, decomposition: Function, *args: Any, **kwargs: Any) -> Any:
    check(*args)
    return decomposition(*args, **kwargs)


def _check_probabilities(input: Tensor, target: Tensor, *_: Any) -> None:
    for name, values in (("input", input), ("target", target)):
        require_all((values >= 0) & (values <= 1), f"all elements of {name} should be between 0 and 1")


def _check_unpooled_positions(_x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> None:
    require_all((indices >= 0) & (indices < math.prod(size)), "Found an invalid max index")


def _nll_loss(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """It picks by indexing, which raises eager's IndexError for a bad target, where `gather` would not."""
    if scores.dim() == 1:
        loss, total = _nll_loss(scores[None], target.reshape(1), weight, reduction, ignore_index)
        return loss.reshape(()), total
    torch._check(scores.shape[0] == target.shape[0], lambda: "input and target must have one batch size")
    counts, labels = target != ignore_index, target.long()
    # A negative target must not count from the end.
    labels = torch.where(counts, torch.where(labels < 0, scores.shape[1], labels), 0)
    places = [
        torch.arange(extent, device=target.device).view(extent, *[1] * (target.dim() - dim - 1))
        for dim, extent in enumerate(target.shape)
    ]
    losses = -aten.index.Tensor(scores, [places[0], labels, *places[1:]])
    if weight is None:
        total = counts.sum().to(scores.dtype)
    else:
        weights = aten.index.Tensor(weight, [labels])
        losses, total = losses * weights, torch.where(counts, weights, 0).sum()
    losses = torch.where(counts, losses, 0)
    if reduction == _NO_REDUCTION:
        return losses, scores.new_zeros(())
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


def _in_default_dtype(op: OpOverload, first: Any, second: Any, **options: Any) -> Any:
    if not any(isinstance(x, float | torch.SymFloat) for x in (first, second)):
        return NotImplemented
    tensor = first if isinstance(first, Tensor) else second
    if not isinstance(tensor, Tensor) or tensor.is_floating_point() or tensor.is_complex():
        return NotImplemented
    promoted = tensor.to(torch.get_default_dtype())
    return op(*(promoted if x is tensor else x for x in (first, second)), **options)


def explicit_promotions() -> dict[OpOverload, Function]:
    """Integers are compared with a float in the default dtype, which the graph would not otherwise record."""
    comparisons = (getattr(aten, name).Scalar for name in ("eq", "ne", "lt", "le", "gt", "ge"))
    searches = (aten.searchsorted.Scalar, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
    return {op: functools.partial(_in_default_dtype, op) for op in (*comparisons, *searches)}
