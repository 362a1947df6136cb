"""For training: selects rows before the layers that work row by row, not after them.

The pass `compute_demanded_rows` does this for inference. It cannot for training, since forward then returns
every row for backward to use. So here Dynamo's graph is rewritten before it is differentiated, and backward
never sees a row whose gradient is zero.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from latebind._capture import row_wise
from latebind._capture.row_wise import Kind, traced
from latebind._torch_private.symbols import estimate
from latebind._torch_private.tensor_kinds import was_written

# A slice that keeps more than this share of the rows does not repay copying them.
_LARGEST_SLICE = 0.75
_MOST_CALLS = 200  # Each is a level of recursion.


def select_rows_early(module: GraphModule) -> None:
    rewritten = False
    for node in reversed(list(module.graph.nodes)):
        result = traced(node)
        if not (isinstance(result, Tensor) and result.requires_grad and node.users):
            continue
        if node.target in (F.cross_entropy, F.nll_loss):
            rewritten |= _skip_ignored_rows(node)
        elif node.target is operator.getitem:
            rewritten |= _skip_dropped_rows(node)
    if rewritten:
        module.recompile()


def _skip_ignored_rows(loss: Node) -> bool:
    assert callable(loss.target)
    given = inspect.signature(loss.target).bind(*loss.args, **loss.kwargs)
    given.apply_defaults()
    options = given.arguments
    scores, labels = options.pop("input"), options.pop("target")
    is_plain = options["size_average"] is None and options["reduce"] is None
    # On a GPU the host would wait for the count.
    if not (is_plain and traced(scores).is_cpu and traced(scores).dim() == 2 and traced(labels).dim() == 1):
        return False
    if not (layers := _Layers(loss, scores)).has_product:
        return False
    rows = layers.call(_labelled_rows, labels, options["ignore_index"])
    kept = layers.call(
        loss.target, layers.select(scores, rows), layers.call(operator.getitem, labels, rows), **options
    )
    if options["reduction"] == "none":
        kept = layers.call(_among_zeros, kept, rows, labels)
    loss.replace_all_uses_with(kept)
    loss.graph.erase_node(loss)
    layers.erase()
    return True


def _skip_dropped_rows(node: Node) -> bool:
    if row_wise.kind_of(node) is not Kind.INDEXING:
        return False
    source, index = node.args
    assert isinstance(source, Node)
    result = traced(node)
    if not row_wise.has_mask(index):
        # The result of a slice is a view, whose strides a copy would not have.
        shows_strides = any(user.op == "output" or row_wise.is_view(user) for user in node.users)
        keeps_most = estimate(result.numel()) > _LARGEST_SLICE * estimate(traced(source).numel())
        if shows_strides or keeps_most or was_written(result):
            return False
    if not (layers := _Layers(node, source)).has_product:
        return False
    numbers = layers.rows_read_by(node)
    # The node stays, since it defines the symbol for the number of rows.
    node.target, node.args = _arranged, (layers.select(source, layers.call(torch.flatten, numbers)), numbers)
    layers.erase()
    return True


class _Layers:
    """The row-wise calls that only `reader` depends on. They are made again just before it, for some rows."""

    def __init__(self, reader: Node, last: Node) -> None:
        self.reader, self.kinds = reader, _private_layers(reader, last)
        self._selected: dict[tuple[Node, Node], Node] = {}

    @property
    def has_product(self) -> bool:
        return Kind.PRODUCT in self.kinds.values()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        graph = self.reader.graph
        with graph.inserting_before(self.reader):
            node = graph.call_function(function, args, kwargs)
        node.meta = _origin_of(self.reader)
        return node

    def select(self, node: Node, rows: Node) -> Node:
        """These rows of `node` as a matrix, which has its last dimension as its columns."""
        if (node, rows) not in self._selected:
            self._selected[node, rows] = self._compute(node, rows)
        return self._selected[node, rows]

    def _compute(self, node: Node, rows: Node) -> Node:
        kind = self.kinds.get(node)
        if kind is None:
            return self.call(_take_rows, node, rows)
        operands = row_wise.row_operands(node, kind)
        if kind is Kind.INDEXING:
            rows = self.call(operator.getitem, self.call(torch.flatten, self.rows_read_by(node)), rows)
        if kind in (Kind.INDEXING, Kind.RESHAPE):
            return self.select(operands[0], rows)
        selected = {operand: self.select(operand, rows) for operand in operands}
        args: Any = map_arg(node.args, lambda each: selected.get(each, each))
        kwargs: Any = map_arg(node.kwargs, lambda each: selected.get(each, each))
        with node.graph.inserting_before(self.reader):
            copy = node.graph.create_node(node.op, node.target, args, kwargs)
        copy.meta = _origin_of(node)
        return copy

    def rows_read_by(self, indexing: Node) -> Node:
        """Shaped as its result with one column: the number that each row has in the indexed tensor."""
        source, index = indexing.args
        return self.call(operator.getitem, self.call(_row_numbers, source), index)

    def erase(self) -> None:
        """A call stays if its size is read. Its elements are then dead code."""
        for node in self.kinds:
            if not node.users:
                node.graph.erase_node(node)


def _private_layers(reader: Node, last: Node) -> dict[Node, Kind]:
    """Those that lead to `last`, the latest first."""
    found: dict[Node, Kind] = {}
    wanted, node = {last}, reader.prev
    while wanted and len(found) < _MOST_CALLS and not row_wise.may_have_effects(node):
        if node in wanted:
            wanted.remove(node)
            kind = row_wise.kind_of(node)
            is_private = all(
                user is reader or user in found or row_wise.reads_only_sizes(user) for user in node.users
            )
            is_selection = kind is Kind.INDEXING and row_wise.has_mask(node.args[1])
            if kind is not None and is_private and not is_selection:
                found[node] = kind
                wanted.update(row_wise.row_operands(node, kind))
        node = node.prev
    return found


def _origin_of(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}


def _labelled_rows(labels: Tensor, ignored: int) -> Tensor:
    return (labels != ignored).nonzero()[:, 0]


def _among_zeros(losses: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    return losses.new_zeros(labels.shape).index_copy(0, rows, losses)


def _take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.flatten(0, -2).index_select(0, rows)


def _row_numbers(x: Tensor) -> Tensor:
    return torch.arange(math.prod(x.shape[:-1]), device=x.device).view(*x.shape[:-1], 1)


def _arranged(rows: Tensor, numbers: Tensor) -> Tensor:
    return rows.reshape(*numbers.shape[:-1], rows.shape[-1])
