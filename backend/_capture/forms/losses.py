"""Losses that ask about their sizes or values, or whose traced formulas fail otherwise than eager does."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.table import Function, dense, form, shape_rule
from latebind._torch_private import builtins
from latebind._torch_private.symbols import equal_sizes, match_sizes, new_size, require, require_all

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
    match_sizes(input.shape, target.shape, "the input and the probabilities must have one shape")
    target = target * (1 - smoothing) + smoothing / input.shape[1] if smoothing else target
    terms = (input.log_softmax(1) * target).movedim(1, -1)
    terms = -(terms if weight is None else terms * weight)
    if reduction == MEAN:  # As in eager, it is NaN without classes too.
        return terms.mean() * terms.shape[-1]
    return terms.sum() if reduction == SUM else terms.sum(-1)


def _register_as_image(loss: Function) -> None:
    @form(loss)
    def as_image(input: Tensor, target: Tensor, *rest: Any) -> Any:
        """PyTorch also makes an image of a sequence or a volume, but asks first whether it is empty."""
        if input.dim() in (1, 2, 4) or target.dim() != input.dim() - 1:
            return NotImplemented
        match_sizes((input.shape[0], *input.shape[2:]), target.shape, "each position needs one target")
        result = loss(input.flatten(2).unsqueeze(2), target.flatten(1).unsqueeze(1), *rest)
        return result.reshape(target.shape) if result.dim() else result


_register_as_image(builtins.cross_entropy_loss)
_register_as_image(builtins.nll_loss_nd)


@form(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.multilabel_margin_loss)
def loss_of_one_shape(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    if input.dim() == target.dim():
        match_sizes(input.shape, target.shape, "the input and the target must have one shape")
    return NotImplemented


@form(F.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Any:
    """PyTorch's branches on whether a variance is negative."""
    if not isinstance(var, Tensor) or reduction not in ("none", "mean", "sum"):
        return NotImplemented
    message = "the variances do not fit the input's shape"
    if var.dim() == input.dim() - 1:
        match_sizes(var.shape, input.shape[:-1], message)
        var = var.unsqueeze(-1)
    elif var.dim() == input.dim():  # It may be shared along one dimension.
        pairs = zip(var.shape, input.shape, strict=True)
        shared = sum(size * torch.sym_min(abs(size - other), 1) for size, other in pairs)
        require(equal_sizes(var.shape, input.shape) | (shared == 1), message, ValueError)
    else:
        return NotImplemented
    require_all(~(var < 0), "a variance is negative", ValueError)
    # The floor does not stop the gradient.
    var = torch.where(var < eps, var - var.detach() + eps, var)
    terms = (var.log() + (input - target).square() / var + (math.log(2 * math.pi) if full else 0)) / 2
    return terms if reduction == "none" else terms.mean() if reduction == "mean" else terms.sum()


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
