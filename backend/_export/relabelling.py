"""Rewrites a program's metadata as lowering expects it: input sizes told apart, with their declared ranges.

In the program itself they are unbacked symbols, so that loading it cannot guard on them.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from latebind._capture import hooks
from latebind._torch_private.fake_tensors import FakeEnv, formula, value_range

_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Relabelling:
    def __init__(self, input_ranges: Mapping[Any, tuple[int, int | None]]) -> None:
        hooks.install()
        self._world = FakeEnv()
        self._names: dict[Any, Any] = {}
        self._examples: dict[Any, Any] = {}
        self.ranges: dict[str, tuple[int, int | None]] = {}
        self._tensor = functools.cache(self._make_tensor)
        for number, (old, (low, high)) in enumerate(input_ranges.items()):
            self._names[old] = new = sympy.Symbol(f"s{number}", integer=True)
            self._examples[new], self.ranges[new.name] = low, (low, high)
            self._world.adopt(new, value_range(low, high))

    def module(self, module: fx.GraphModule) -> fx.GraphModule:
        """A program reshapes, since it may be given any strides. To lowering, every reshape is a view."""
        graph = copy.deepcopy(module.graph)
        for node in graph.nodes:
            if "val" in node.meta:
                node.meta["val"] = self.value(node.meta["val"])
            if node.target is torch.ops.aten.reshape.default:
                node.target = torch.ops.aten.view.default
        names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
        return fx.GraphModule({name: self.module(getattr(module, name)) for name in names}, graph)

    def value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if isinstance(value, Tensor):
            layout = (value.shape, value.stride(), [value.storage_offset()])
            return self._tensor(value.dtype, value.device, *(tuple(map(formula, x)) for x in layout))
        return self._number(formula(value), _KINDS[type(value)]) if type(value) in _KINDS else value

    def _make_tensor(self, dtype: torch.dtype, device: torch.device, *layout: Any) -> Tensor:
        sizes, strides, (start,) = ([self._number(expr, int) for expr in part] for part in layout)
        return self._world.stand_in(sizes, strides, start, dtype, device)

    def _number(self, expr: Any, kind: type) -> Any:
        for symbol in expr.free_symbols - self._names.keys():
            self._names[symbol] = symbol
            self._world.adopt(symbol)
        renamed = expr.xreplace(self._names)
        # An example marks a size as an input's. The shape environment has none, so it cannot guard.
        return self._world.number(renamed, kind, self._examples.get(renamed))
