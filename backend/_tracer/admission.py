"""Refuses the examples and weights that a dense fake tensor cannot stand for."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind._boundary import dense
from latebind._torch_private import tensor_kinds
from latebind._torch_private.fake_tensors import FakeTensor


def objection(tensor: Tensor) -> tuple[str, str] | None:
    """What the tensor is, and what to do about that. None if export takes it."""
    kind = type(tensor)
    if isinstance(tensor, FakeTensor) and tensor.layout == torch.strided:
        return None
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized tensor of a lazy module", "Call the model once before exporting it."
    if tensor.layout != torch.strided:
        return f"a {tensor.layout} tensor", "Use a dense one, from `to_dense()`."
    if tensor.is_nested:
        return "a nested tensor that is not jagged", "Make it with `layout=torch.jagged`."
    if tensor.is_quantized:
        return f"a {tensor.dtype} tensor", "Dequantize it, or quantize the model as the int8 guide shows."
    # torchvision's images and boxes only decide the class of their results.
    is_label = kind.__module__.startswith("torchvision.tv_tensors")
    if tensor_kinds.has_own_operators(tensor) or (tensor_kinds.has_own_functions(tensor) and not is_label):
        return f"a {kind.__name__}, a tensor subclass that redefines operators", "Use a plain torch.Tensor."
    if not tensor.is_meta and (obstacle := dense.obstacle(tensor)):
        return obstacle, "Use a tensor that holds its own values, from outside torch.func's transforms."
    return None
