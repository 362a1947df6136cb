"""Losses whose traced formulas fail otherwise than eager does."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.table import dense, form, shape_rule
from latebind._torch_private import builtins
from latebind._torch_private.symbols import new_size, require

MEAN, SUM = 1, 2  # as ATen numbers a loss's reductions


@form(F.cross_entropy)
def cross_entropy(input: Tensor, *_: Any, label_smoothing: float = 0.0, **__: Any) -> Any:
    """Smoothing divides by the number of classes, which would fail before the targets are checked."""
    if label_smoothing and input.dim():
        require(input.shape[min(input.dim() - 1, 1)] > 0, "there are no classes to smooth over", IndexError)
    return NotImplemented


@form(builtins.cross_entropy_loss)
def cross_entropy_of_probabilities(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, smoothing: float
) -> Any:
    """PyTorch's asks for the number of elements."""
    if not (target.is_floating_point() and target.dim() == input.dim() > 1 and ignore_index < 0):
        return NotImplemented
    for size, other in zip(input.shape, target.shape, strict=True):
        torch._check(size == other, lambda: "the input and the probabilities must have one shape")
    target = target * (1 - smoothing) + smoothing / input.shape[1] if smoothing else target
    terms = (input.log_softmax(1) * target).movedim(1, -1)
    terms = -(terms if weight is None else terms * weight)
    if reduction == MEAN:  # As in eager, it is NaN without classes too.
        return terms.mean() * terms.shape[-1]
    return terms.sum() if reduction == SUM else terms.sum(-1)


@form(torch.ctc_loss, when=dense)
def ctc_loss_of_lists(log_probs: Tensor, targets: Tensor, durations: Any, counts: Any, *rest: Any) -> Any:
    """PyTorch can trace its lengths only as tensors."""
    if isinstance(durations, Tensor):
        return NotImplemented
    return torch.ctc_loss(log_probs, targets, torch.tensor(durations), torch.tensor(counts), *rest)


@shape_rule("aten::_ctc_loss.Tensor", when=dense)
def ctc_loss(log_probs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The second result has a state for each label and blank of the longest target."""
    steps, batch, _classes = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, new_size())


@shape_rule("aten::_ctc_loss_backward.Tensor", when=dense)
def ctc_loss_backward(_grad: Tensor, log_probs: Tensor, *_: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape)
