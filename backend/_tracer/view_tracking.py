"""Follows views and writes, so that the recorded graph is functional.

A block of memory holds the node of its latest contents. A view is taken again from those when they
change, and a write to a view is scattered back into them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private.schemas import by_name
from latebind._tracer.graphs import Graphs, Region, escaped
from latebind._tracer.interface import Memory, Uncertain
from latebind._tracer.interruptions import current_location

aten = torch.ops.aten
_RESHAPES = ("alias", "detach", "reshape", "squeeze", "unsqueeze", "view")
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


@dataclass(eq=False)
class View:
    """A tensor: all of its memory, or `op(parent, *args)`, or item `index` of that."""

    memory: Memory
    region: Region
    like: Tensor
    parent: View | None = None
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    index: int | None = None
    # Its node, and the contents that this was taken from.
    taken: tuple[fx.Node, Any] | None = None
    # For `strides.py`: the calls on the way to it that copy for some strides, and whether the last of
    # them was `contiguous()`.
    made_by: tuple[Any, ...] = ()
    is_made_contiguous: bool = False


class Memories:
    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs

    def read(self, view: View) -> fx.Node:
        contents = view.memory.contents
        if not view.region.is_open:
            raise escaped()
        if isinstance(contents, Uncertain):
            raise contents.refusal()
        if view.parent is None:
            return contents
        if view.taken and view.taken[1] is contents:
            return view.taken[0]
        node = self._apply(view, self.read(view.parent), view.like)
        if self.graphs.region is view.region:
            view.taken = node, contents
        return node

    def _apply(self, view: View, source: fx.Node, like: Tensor) -> fx.Node:
        if view.index is None:
            return self.graphs.call(view.op, (source, *view.args), like, view.kwargs)
        assert view.taken is not None
        pieces: Any = view.taken[0].args[0]
        likes = [self._like(piece, like.dtype) for piece in pieces.meta["val"]]
        return self.graphs.item(
            self.graphs.call(view.op, (source, *view.args), likes, view.kwargs), view.index
        )

    def write(self, view: View, node: fx.Node) -> None:
        while view.parent is not None:
            node = self._scatter(view, view.parent, node)
            view = view.parent
        self.replace(view.memory, node)
        for twin in view.memory.may_alias:
            if twin.region.is_open:
                self.replace(twin, Uncertain(current_location()))

    def replace(self, memory: Memory, contents: fx.Node | Uncertain) -> None:
        if memory.region is not self.graphs.region:
            self.graphs.region.overwritten.setdefault(memory, memory.contents)
        memory.contents, memory.was_written = contents, True

    def undo(self, region: Region) -> dict[Memory, fx.Node | Uncertain]:
        """Takes back a region's writes to outer memory, and returns them."""
        written = {memory: memory.contents for memory in region.overwritten}
        for memory, before in region.overwritten.items():
            memory.contents = before
        return written

    def _like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.graphs.fake_env.tensor(tensor.shape, dtype or tensor.dtype, tensor.device)

    def _scatter(self, view: View, parent: View, node: fx.Node) -> fx.Node:
        """The parent's contents once the view holds `node`."""
        call, name, like = self.graphs.call, view.op.overloadpacket.__name__, self._like(parent.like)
        if view.op in _SCATTERS:
            return call(_SCATTERS[view.op], (self.read(parent), node, *view.args), like, view.kwargs)
        if view.op is aten.view_as_real.default:
            return call(aten.view_as_complex.default, (node,), like)
        if view.op is aten.view_as_complex.default:
            return call(aten.view_as_real.default, (node,), like)
        if view.like.dtype != like.dtype:
            return call(aten.view.dtype, (node, like.dtype), like)
        if name in _RESHAPES:
            return call(aten.reshape.default, (node, list(like.shape)), like)
        if name in ("t", "transpose"):
            return call(view.op, (node, *view.args), like)
        if name == "permute":
            order = [dim % like.dim() for dim in by_name(view.op, (None, *view.args), view.kwargs)["dims"]]
            return call(view.op, (node, [order.index(dim) for dim in range(like.dim())]), like)
        return self._scatter_by_position(view, parent, node)

    def _scatter_by_position(self, view: View, parent: View, node: fx.Node) -> fx.Node:
        """For any view: the same view of the parent's positions says where each element goes."""
        call, like = self.graphs.call, self._like(parent.like)
        if view.op is aten.as_strided.default:
            return call(aten.as_strided_scatter.default, (self.read(parent), node, *view.args), like)
        flat = self.graphs.fake_env.tensor([like.numel()], like.dtype, like.device)
        places = call(
            aten.arange.start_step, (0, like.numel()), self._like(flat, torch.int64), {"device": like.device}
        )
        places = call(aten.reshape.default, (places, list(like.shape)), self._like(like, torch.int64))
        places = self._apply(view, places, self._like(view.like, torch.int64))
        before = call(aten.reshape.default, (self.read(parent), [like.numel()]), flat)
        after = call(aten.index_put.default, (before, [places], node), flat)
        return call(aten.reshape.default, (after, list(like.shape)), like)
