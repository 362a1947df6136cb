"""The reference interpreter: the meaning of the IR, before or after any pass.

After memory planning it shares and frees memory as planned, so a wrong plan gives wrong results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind.lowering.tensor_ir import ir, sizes
from latebind.lowering.tensor_ir.evaluator import Evaluator, raise_failure
from latebind.lowering.tensor_ir.expr import Expr, vars_of
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value, dense_strides

_SCANS = {
    "add": lambda x, dim: x.cumsum(dim),
    "mul": lambda x, dim: x.cumprod(dim),
    "maximum": lambda x, dim: x.cummax(dim).values,
    "minimum": lambda x, dim: x.cummin(dim).values,
}
_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


@torch.no_grad()
def interpret(program: ir.Program, arguments: Sequence[Any]) -> list[Any]:
    machine, given = _Machine(), [*arguments, *program.constants]
    machine.read_symbols(ir.input_symbols(program), given)
    with torch.autocast("cpu", enabled=False):
        return machine.run_block(program.body, given)


class _Machine:
    def __init__(self) -> None:
        self.tensors: dict[Value, Tensor] = {}
        self.symbols: dict[Symbol, int] = {}
        self.memory: dict[Storage, Tensor] = {}

    def ints(self, extents: Sequence[Size]) -> list[int]:
        return [sizes.evaluate(extent, self.symbols) for extent in extents]

    def evaluator(self) -> Evaluator:
        return Evaluator(self.tensors, self.symbols)

    def read(self, tree: Any) -> Any:
        def leaf_value(leaf: Any) -> Any:
            if isinstance(leaf, Expr):
                return self.evaluator()(leaf).item()
            return self.tensors[leaf] if isinstance(leaf, Value) else leaf

        return ir.map_leaves(leaf_value, tree)

    def read_symbols(self, places: dict[Symbol, ir.Place], tensors: Sequence[Any]) -> None:
        for symbol, (position, kind, dim) in places.items():
            tensor = tensors[position]
            self.symbols[symbol] = tensor.size(dim) if kind == "sizes" else tensor.stride(dim)

    def adopt(self, definitions: Sequence[Any], given: Sequence[Any]) -> None:
        """Binds definitions to tensors and numbers that already exist."""
        for definition, item in zip(definitions, given, strict=True):
            if isinstance(definition, Symbol):
                self.symbols[definition] = int(item)
            elif isinstance(definition, Value):
                self.tensors[definition] = torch.as_tensor(item, dtype=definition.dtype)
                if definition.storage is not None:
                    self.memory[definition.storage] = self.tensors[definition]

    def garbage(self, value: Value) -> Tensor:
        shape, strides = self.ints(value.shape), self.ints(value.strides or dense_strides(value.shape))
        return _spoil(torch.empty_strided(shape, strides, dtype=value.dtype))

    def define(self, value: Value, contents: Tensor | None) -> None:
        if value.storage is None:
            tensor = self.garbage(value)
        else:
            tensor = self.window(self.memory[value.storage], value, value.offset)
        self.tensors[value] = tensor if contents is None else tensor.copy_(contents.reshape(tensor.shape))

    def window(self, memory: Tensor, value: Value, start: Size) -> Tensor:
        whole = torch.empty(0, dtype=value.dtype).set_(memory.untyped_storage())
        offset = (
            memory.storage_offset() * memory.element_size() // whole.element_size() + self.ints([start])[0]
        )
        shape = self.ints(value.shape)
        return whole.as_strided(shape, self.ints(value.strides or ()), 0 if 0 in shape else offset)

    def run_block(self, block: ir.Block, arguments: Sequence[Any]) -> list[Any]:
        self.adopt(block.params, arguments)
        for op in block.ops[:-1]:
            self.run(op)
        return self.read(block.yielded)

    def run(self, op: ir.Op) -> None:
        match op:
            case ir.Map():
                grids = [self.evaluator().over(vars_of(result.shape)) for result in op.results]
                contents = [
                    grid.everywhere(body).clone() for grid, body in zip(grids, op.bodies, strict=True)
                ]
                for result, content in zip(op.results, contents, strict=True):
                    self.define(result, content)
            case ir.Scan():
                terms = self.evaluator().over(op.vars).everywhere(op.body)
                self.define(op.result, _SCANS[op.combine](terms, op.vars.index(op.along)))
            case ir.Scatter():
                self.define(op.result, self.scattered(op))
            case ir.Filter():
                rows = self.evaluator().over(op.vars).everywhere(op.predicate).nonzero()[:, 0]
                self.symbols[op.count] = len(rows)
                self.adopt([op.result], [rows])
            case ir.Empty():
                self.define(op.result, None)
            case ir.Extend():
                extended, base = self.garbage(op.result), self.tensors[op.base]
                extended[tuple(map(slice, base.shape))] = base
                self.adopt(op.results, [extended])
                if op.base.storage is not None:
                    _spoil(base)
            case ir.View():
                self.tensors[op.result] = self.window(self.tensors[op.source], op.result, op.start)
            case ir.Call():
                shapes = [self.ints(result.shape) for result in op.results]
                for result, content in zip(
                    op.results, op.description.reference(shapes, **self.read(op.arguments)), strict=True
                ):
                    self.define(result, content)
            case ir.Fallback():
                self.run_fallback(op)
            case ir.Define():
                self.adopt(op.results, [self.read(op.value)])
            case ir.Check():
                if not self.read(op.condition):
                    raise_failure(op.failure, self.read(op.shown))
            case ir.Store():
                self.tensors[op.target].copy_(self.tensors[op.source])
            case ir.If():
                self.adopt(
                    op.results, self.run_block(op.then if self.read(op.condition) else op.otherwise, [])
                )
            case ir.Loop():
                state, again = self.read(op.initial), self.read(op.condition)
                while again:
                    *state, again = self.run_block(op.body, state)
                self.adopt(op.results, state)
            case ir.Allocate():
                self.memory[op.storage] = self.garbage(op.storage.first)
            case ir.Free():
                freed = self.memory.pop(op.storage)
                if not op.storage.escapes:
                    _spoil(freed)

    def scattered(self, op: ir.Scatter) -> Tensor:
        grid = self.evaluator().over(op.vars)
        grid = grid.only(grid(op.where))
        base, position = self.tensors[op.base], torch.zeros(grid.active.shape, dtype=torch.int64)
        for index, extent in zip(map(grid.everywhere, op.indices), base.shape, strict=True):
            if (grid.active & ((index < 0) | (index >= extent))).any():
                raise AssertionError("the program stores out of range")
            position = position * extent + index
        position, updates = position[grid.active], grid.everywhere(op.update)[grid.active].to(base.dtype)
        if op.unique and len(position.unique()) < len(position):
            raise AssertionError("a scatter that claims to be unique writes an element twice")
        flat = base.flatten().clone()
        if op.combine is None:
            return flat.scatter_(0, position, updates)
        return flat.scatter_reduce_(0, position, updates, _SCATTER_REDUCTIONS[op.combine])

    def run_fallback(self, op: ir.Fallback) -> None:
        returned = op.target(*self.read(op.args), **self.read(op.kwargs))
        if not op.tensors:  # It ran for its effect, as a copy into an input does.
            return
        contents = [
            torch.as_tensor(x, dtype=value.dtype).resolve_conj().resolve_neg()
            for x, value in zip(results_of(returned), op.tensors, strict=True)
        ]
        self.read_symbols(ir.fallback_symbols(op), contents)
        for value, content in zip(op.tensors, contents, strict=True):
            as_expected = list(content.stride()) == self.ints(value.strides or ())
            self.adopt([value], [content if as_expected else self.garbage(value).copy_(content)])


def results_of(returned: Any) -> list[Any]:
    """The tensors and numbers that a fallback returned, in the order of its results."""
    return [leaf for leaf in ir.leaves(returned) if isinstance(leaf, Tensor | bool | int | float)]


def _spoil(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 99)
