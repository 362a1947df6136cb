"""How a value gets from inside a forward region to the region that computes its gradient.

A branch hands it on as one more result. A loop appends it to a tape, a tensor that grows at each step.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.symbols import Size
from latebind._tracer import region_editing
from latebind._tracer.graphs import Graphs, Region
from latebind._tracer.pruning import subgraphs

aten = torch.ops.aten
_CPU = torch.device("cpu")


class _Store:
    """Adds to a finished branch or loop. What it gives back are nodes of the current region."""

    def __init__(self, graphs: Graphs, node: fx.Node, inside: Region) -> None:
        assert inside.parent is not None
        self._graphs, self._node, self._inside, self._outside = graphs, node, inside, inside.parent

    def restore(self, saved: Sequence[fx.Node]) -> list[fx.Node]:
        return [self._tensor(x) if isinstance(x.meta["val"], Tensor) else self._integer(x) for x in saved]

    def _tensor(self, saved: fx.Node) -> fx.Node:
        raise NotImplementedError

    def _integer(self, saved: fx.Node) -> fx.Node:
        box = self._graphs.fake_env.tensor((), torch.int64, _CPU)
        boxed = self._inside.call(
            aten.scalar_tensor.default, [saved], box, {"dtype": box.dtype, "device": _CPU}
        )
        return self._graphs.call(aten._local_scalar_dense.default, [self._tensor(boxed)], saved.meta["val"])

    def _like(self, shape: Sequence[Size], tensor: Tensor) -> Tensor:
        return self._graphs.fake_env.tensor(shape, tensor.dtype, tensor.device)


class Results(_Store):
    """For one side of a branch. The other side gives an empty tensor."""

    def _tensor(self, saved: fx.Node) -> fx.Node:
        value, new_size = saved.meta["val"], self._graphs.fake_env.size
        empty = [size if dim and isinstance(size, int) else 0 for dim, size in enumerate(value.shape)]
        of_sides = [
            saved
            if graph is saved.graph
            else region_editing.constant_before(graph.output_node(), self._like(empty, value), 0)
            for graph in subgraphs(self._node)
        ]
        merged = self._like([size or new_size() for size in empty], value)
        result = region_editing.add_result(self._node, of_sides, merged)
        return self._graphs.call(aten.alias.default, [result], value)


class Tapes(_Store):
    def __init__(self, graphs: Graphs, node: fx.Node, body: Region) -> None:
        super().__init__(graphs, node, body)
        self.step: Size = None  # the one whose gradient the current region computes
        self._sizes: dict[Any, fx.Node] = {}

    def count_steps(self) -> fx.Node:
        """A node beside the forward loop."""
        like = self._graphs.fake_env.tensor([1], torch.bool, _CPU)
        tape = self._append(region_editing.constant_before(self._inside.graph.output_node(), like, 0))[1]
        return self._outside.call(aten.sym_size.int, (tape, 0), tape.meta["val"].shape[0])

    def _tensor(self, saved: fx.Node) -> fx.Node:
        value, call = saved.meta["val"], self._graphs.call
        if all(isinstance(size, int) for size in value.shape):
            row = self._inside.call(aten.unsqueeze.default, (saved, 0), self._like([1, *value.shape], value))
            return call(aten.select.int, (self._append(row)[1], 0, self.step), value)
        flat = self._like([value.numel()], value)
        before, tape = self._append(elements := self._inside.call(aten.reshape.default, (saved, [-1]), flat))
        shape = [self._size(saved, dim) for dim in range(value.dim())]
        start, count = self._size(before, 0), self._size(elements, 0)
        end = call(operator.add, (start, count), before.meta["val"].shape[0] + value.numel())
        return call(
            aten.reshape.default, (call(aten.slice.Tensor, (tape, 0, start, end), flat), shape), value
        )

    def _size(self, tensor: fx.Node, dim: int) -> Any:
        size = tensor.meta["val"].shape[dim]
        expr = formula(size)
        with self._graphs.around():
            is_same_in_each_step = self._graphs.knows(expr)
        if is_same_in_each_step:
            return size
        if expr not in self._sizes:
            self._sizes[expr] = self._integer(self._inside.call(aten.sym_size.int, (tensor, dim), size))
        return self._sizes[expr]

    def _append(self, rows: fx.Node) -> tuple[fx.Node, fx.Node]:
        """Makes the loop carry a tensor that gets these rows. Returns it before a step, and at the end."""
        value, new_size = rows.meta["val"], self._graphs.fake_env.size
        length = new_size()
        empty, inside, longer, after = (
            self._like([size, *value.shape[1:]], value)
            for size in (0, length, length + value.shape[0], new_size())
        )
        initial = region_editing.constant_before(self._node, empty, 0)
        before, tape = region_editing.add_carried(self._graphs, self._node, initial, inside, after)
        region_editing.hand_on(before, self._inside.call(aten.cat.default, [[before, rows]], longer))
        return before, tape
