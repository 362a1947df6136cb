"""Says which calls in Dynamo's graph treat each row alike. A row runs along the last dimension."""

from __future__ import annotations

import enum
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from latebind._torch_private.symbols import is_late, known
from latebind._torch_private.tensor_kinds import is_placeholder, was_written

_MODULES = {"torch", "torch._C._nn", "torch.nn.functional", operator.add.__module__}
_CASTS = {"bfloat16", "contiguous", "double", "float", "half", "to", "truediv", "type_as"}
_RESHAPES = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
_IN_PLACE = {
    "iadd",
    "iand",
    "ifloordiv",
    "imod",
    "imul",
    "ior",
    "ipow",
    "isub",
    "itruediv",
    "ixor",
    "setitem",
}


class Kind(enum.Enum):
    PRODUCT = enum.auto()  # of its first argument with a matrix
    POINTWISE = enum.auto()
    ALONG_ROWS = enum.auto()  # a norm, a softmax or a reduction of each row of its first argument
    RESHAPE = enum.auto()  # that leaves rows whole
    INDEXING = enum.auto()  # that leaves rows whole, and takes none twice


def traced(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def kind_of(node: Node) -> Kind | None:
    """None too if the call could not be made later with the same result."""
    result, name = traced(node), _name_of(node)
    if not (name and node.args and _is_matrix_or_more(result) and _is_constant(result)):
        return None
    operands = [traced(each) for each in node.all_input_nodes if isinstance(traced(each), Tensor)]
    if not all(_is_constant(each) and each.device == result.device for each in operands):
        return None
    if name in _CASTS or _is_pointwise(name) or (name == "dropout" and not _drops(node)):
        return Kind.POINTWISE if all(x.dim() <= 1 or _same_rows(x, result) for x in operands) else None
    first = traced(node.args[0])
    if not _is_matrix_or_more(first) or sum(each is node.args[0] for each in node.args) > 1:
        return None
    if name in _RESHAPES:
        is_whole = first.dtype == result.dtype and known(first.shape[-1] == result.shape[-1])
        return Kind.RESHAPE if is_whole else None
    if name == "getitem":
        return Kind.INDEXING if _picks_rows(first, node.args[1]) else None
    if name in ("linear", "matmul", "mm"):
        others = [each for each in operands if each is not first]
        is_layer = len(node.args) > 1 and traced(node.args[1]).dim() == 2
        return Kind.PRODUCT if is_layer and sum(each.dim() > 1 for each in others) == 1 else None
    return Kind.ALONG_ROWS if _is_along_rows(name, node) and _same_rows(first, result) else None


def row_operands(node: Node, kind: Kind) -> list[Node]:
    if kind is Kind.POINTWISE:
        return [each for each in node.all_input_nodes if _is_matrix_or_more(traced(each))]
    assert isinstance(node.args[0], Node)
    return [node.args[0]]


def has_mask(index: Any) -> bool:
    return any(isinstance(traced(each), Tensor) for each in _items(index))


def is_view(node: Node) -> bool:
    return _name_of(node) in _RESHAPES | _CASTS or getattr(traced(node), "_base", None) is not None


def reads_only_sizes(node: Node) -> bool:
    return _name_of(node) in ("size", "numel", "dim")


def may_have_effects(node: Node) -> bool:
    """On tensors that were made before it, or on grad mode or autocast."""
    name = _name_of(node)
    is_check = node.target in (torch._check, torch.ops.aten._assert_scalar.default)
    is_value = node.op in ("placeholder", "get_attr") or name is not None or is_check
    writes = name is not None and (name in _IN_PLACE or (name.endswith("_") and name not in ("and_", "or_")))
    is_switch = name is not None and name.startswith("_")
    return not is_value or writes or is_switch


def _name_of(node: Node) -> str | None:
    if isinstance(node.target, str):
        return node.target if node.op == "call_method" else None
    return node.target.__name__ if getattr(node.target, "__module__", None) in _MODULES else None


def _is_matrix_or_more(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() >= 2


def _is_constant(tensor: Tensor) -> bool:
    is_dense = is_placeholder(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not was_written(tensor)


def _same_rows(first: Tensor, second: Tensor) -> bool:
    pairs = zip(first.shape[:-1], second.shape[:-1], strict=False)
    return first.dim() == second.dim() and all(known(a == b) for a, b in pairs)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    tags = {tag for each in (packet.overloads() if packet else ()) for tag in getattr(packet, each).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _drops(node: Node) -> bool:
    return node.target is not F.dropout or bool(
        _argument(node, 1, "p", 0.5) and _argument(node, 2, "training", True)
    )


def _is_along_rows(name: str, node: Node) -> bool:
    if name in ("layer_norm", "rms_norm"):
        shape = _argument(node, 1, "normalized_shape")
        return isinstance(shape, list | tuple) and len(shape) == 1
    reduces = name in ("softmax", "log_softmax", "mean", "sum", "amax", "logsumexp")
    return reduces and _argument(node, 1, "dim") == -1


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _picks_rows(source: Tensor, index: Any) -> bool:
    """Whether the index is one mask or some slices and integers, and stops short of the columns."""
    items = [traced(each) for each in _items(index)]
    masks = [each for each in items if isinstance(each, Tensor)]
    is_basic = all(isinstance(each, Tensor | slice | int | torch.SymInt) or each is ... for each in items)
    if not is_basic or len(masks) > 1 or any(each.dtype != torch.bool or not each.dim() for each in masks):
        return False
    if any(isinstance(each, bool) or is_late(each) for each in items if not isinstance(each, Tensor)):
        return False
    if any(
        is_late(traced(end)) for each in items if isinstance(each, slice) for end in (each.start, each.stop)
    ):
        return False
    covered = sum(each.dim() if isinstance(each, Tensor) else each is not ... for each in items)
    takes_all_columns = isinstance(items[-1], slice) and items[-1] == slice(None)
    return takes_all_columns or (covered < source.dim() and not any(each is ... for each in items[:-1]))
