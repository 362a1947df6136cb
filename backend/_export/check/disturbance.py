"""Runs eager as another correct implementation might, to see which results the example leaves open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from latebind._boundary.dense import has_data
from latebind._torch_private import schemas
from latebind._torch_private.fake_tensors import TorchDispatchMode
from latebind._torch_private.symbols import tree_map

aten = torch.ops.aten
_UNINITIALISED = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_EPSILONS = 4
TRIALS = 4


@contextlib.contextmanager
def disturbed(trial: int) -> Iterator[None]:
    """Other rounding, the other order of ties, and other contents of uninitialised memory.

    Under any function mode, PyTorch's transformer layers also leave their fast path, as they do in a trace.
    """
    with BaseTorchFunctionMode(), _Disturbance(trial):
        yield


class _Disturbance(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._trial, self._generator = trial, torch.Generator().manual_seed(trial)

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, schemas.OpOverload) or op.is_view or op.namespace == "prim":
            return op(*args, **kwargs)
        name, given = op.overloadpacket.__name__, schemas.by_name(op, args, kwargs)
        if name in _UNINITIALISED:
            result = op(*args, **kwargs)
            return result.fill_(self._trial * 41) if has_data(result) else result
        if schemas.is_mutating(op):
            return op(*args, **kwargs)
        first, *rest = tree_map(self._rounded_otherwise, args) if args else [None]
        if op in (aten.sort.default, aten.sort.stable, aten.topk.default) and not given.get("stable"):
            return self._sorted(self._rounded_otherwise(args[0]), given)
        # The later operands of a normalisation may be statistics that it updates without saying so.
        rest = args[1:] if "batch_norm" in name else rest
        return op(*([first, *rest] if args else []), **kwargs)

    def _rounded_otherwise(self, value: Any) -> Any:
        is_dense = isinstance(value, Tensor) and has_data(value)
        if not (is_dense and (value.is_floating_point() or value.is_complex()) and value.element_size() > 1):
            return value
        # A value that lies on a threshold crosses it in one of the first two trials.
        signs: Any = 1 - 2 * self._trial
        if self._trial > 1:
            signs = torch.randint(-1, 2, value.shape, generator=self._generator, device="cpu").to(
                value.device
            )
        step = torch.finfo(value.dtype).eps * (_EPSILONS if value.element_size() > 2 else 1)
        moved = (
            (value * (1 + signs * step)).to(value.dtype) if self._trial <= 1 else value + value * step * signs
        )
        return torch.where(moved.isfinite(), moved, value)

    def _sorted(self, tensor: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        dim, descending = (
            given.get("dim", -1),
            given.get("largest", True) if "k" in given else given.get("descending", False),
        )
        if tensor.dim() == 0:
            return tensor.sort()
        is_reversed = self._trial % 2 == 1
        values, indices = (tensor.flip(dim) if is_reversed else tensor).sort(
            dim=dim, descending=descending, stable=True
        )
        indices = tensor.shape[dim] - 1 - indices if is_reversed else indices
        count = given.get("k", tensor.shape[dim])
        return values.narrow(dim, 0, count).contiguous(), indices.narrow(dim, 0, count).contiguous()
