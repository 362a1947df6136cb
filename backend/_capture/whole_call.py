"""A call of PyTorch's API with its tensors and symbolic sizes taken out, to be repeated on real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from latebind._capture.table import Function
from latebind._torch_private.symbols import tree_flatten, tree_map


def is_repeatable(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    leaves = tree_flatten((args, kwargs))[0]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    has_other_symbols = any(isinstance(leaf, (torch.SymFloat, torch.SymBool)) for leaf in leaves)
    return not has_other_symbols and all(x.layout == torch.strided for x in tensors)


def take_apart(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Function, list[Tensor], list[SymInt]]:
    """A function `run(tensors, sizes)` that makes the call, and this call's tensors and sizes."""
    arguments = tree_map(lambda x: tuple(x) if _is_shape(x) else x, (args, kwargs), is_leaf=_is_shape)
    leaves, structure = tree_flatten(arguments)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, SymInt)]
    template = [Tensor if isinstance(x, Tensor) else SymInt if isinstance(x, SymInt) else x for x in leaves]
    device = device_of(tensors).type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def run(tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        supply: dict[type, Any] = {Tensor: iter(tensors), SymInt: iter(sizes)}
        args, kwargs = structure.unflatten(
            next(supply[x]) if x is Tensor or x is SymInt else x for x in template
        )
        with torch.autocast(device, *autocast):
            return function(*args, **kwargs)

    return run, tensors, sizes


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    return tensors[0].device if tensors else torch.device("cpu")


def _is_shape(value: object) -> bool:
    return isinstance(value, torch.Size)
