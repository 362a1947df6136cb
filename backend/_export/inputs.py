"""Fake arguments with the declared dynamic sizes, and their placeholders."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.jagged import Jagged, is_jagged, stored_values
from latebind._torch_private.programs import Declared, declared_size
from latebind._torch_private.symbols import Size, require_all
from latebind._tracer import arithmetic
from latebind._tracer.admission import objection
from latebind._tracer.operators import JAGGED_PARTS, REQUIRE
from latebind._tracer.recorder import Recorder
from latebind.lowering.errors import CaptureError

DIM_NAMES = "latebind_dim_names"


@dataclasses.dataclass(frozen=True)
class InputSymbol:
    declared: Declared
    example: int
    description: str


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of the example's arguments."""

    name: str
    example: Any
    # For a tensor, one entry for each dimension. For an int, one entry. None stands for a static size.
    sizes: list[Declared | None]


def describe_leaf(name: str, example: Any, spec: Any) -> Leaf:
    if is_jagged(example):
        return Leaf(name, example, [])
    if not isinstance(example, Tensor):
        return Leaf(name, example, [declared_size(spec)] if type(example) is int else [])
    if (found := objection(example)) is not None:
        raise CaptureError(f"cannot export a model whose argument `{name}` is {found[0]}.", advice=found[1])
    by_dim = spec if isinstance(spec, dict) else dict(enumerate(spec or ()))
    if any(dim not in range(-example.dim(), example.dim()) for dim in by_dim):
        raise ValueError(f"dynamic_shapes gives {spec} for `{name}`, which has {example.dim()} dimensions")
    specs = [by_dim.get(dim, by_dim.get(dim - example.dim())) for dim in range(example.dim())]
    return Leaf(name, example, list(map(declared_size, specs)))


class Inputs:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.fake_env, self.graphs = recorder, recorder.fake_env, recorder.graphs
        self.symbols: dict[Any, InputSymbol] = {}
        self.placeholders: list[fx.Node] = []
        self._named: dict[str, Size] = {}
        self._derived: list[tuple[fx.Node, int]] = []
        self._rows: dict[int, Jagged] = {}

    def add(self, leaf: Leaf) -> Any:
        """What the model is given for the leaf."""
        example = leaf.example
        if is_jagged(example):
            return self._jagged(leaf.name, example)
        if isinstance(example, Tensor):
            pairs = enumerate(zip(example.shape, leaf.sizes, strict=True))
            shape = [self._size(*pair, f"{leaf.name}.shape[{dim}]") for dim, pair in pairs]
            value: Any = self.fake_env.tensor(shape, example.dtype, example.device)
        elif isinstance(example, bool | int | float | str | None):
            value = self._size(example, leaf.sizes[0], leaf.name) if leaf.sizes else example
        else:
            kind = type(example).__name__
            advice = "Pass dense or jagged tensors, numbers, strings and None, in tuples, lists or dicts."
            raise CaptureError(
                f"cannot export a model whose argument `{leaf.name}` is a {kind}.", advice=advice
            )
        node = self._placeholder(leaf.name, value)
        # Here the names of the user's dimensions outlast saving.
        node.meta["custom"] = {DIM_NAMES: [each and each.name for each in leaf.sizes]}
        self._define(node)
        return self.recorder.track_input(value, node) if isinstance(value, Tensor) else value

    def add_state(self, tensor: Tensor, name: str, dims: Collection[int]) -> None:
        """A tensor of the model's whose sizes in these dimensions differ between calls."""
        shape = list(tensor.shape)
        for dim in dims:
            declared = Declared(f"state {id(tensor)} {dim}", may_narrow=False, may_fix=False)
            shape[dim] = self._size(shape[dim], declared, f"{name}.shape[{dim}]")
        self._add_held(tensor, name, shape)

    def add_guarded(self, tensor: Tensor, name: str, shape: Sequence[int], dims: Collection[int]) -> None:
        """The same for `torch.compile`, which compiles apart for a size of 0 or 1."""
        sizes = [
            self._size(size, Declared(low=2) if dim in dims else None, f"{name}.shape[{dim}]")
            for dim, size in enumerate(shape)
        ]
        self._add_held(tensor, name, sizes)

    def _add_held(self, tensor: Tensor, name: str, shape: Sequence[Size]) -> None:
        self.graphs.define_from(self.recorder.node_of(self.recorder.fake(tensor, name, shape)))

    def check_declarations(self) -> None:
        """`.module()` checks the rest itself, but no derived size and no lower bound of 1 or 2."""
        for symbol, each in self.symbols.items():
            declared = each.declared
            is_derived = (declared.scale, declared.offset) != (1, 0)
            if declared.low in (1, 2) or is_derived:
                bound = declared.low * declared.scale + declared.offset
                self.graphs.require(symbol >= declared.low, f"{each.description} must be at least {bound}")
            if is_derived and declared.high is not None:
                bound = declared.high * declared.scale + declared.offset
                self.graphs.require(symbol <= declared.high, f"{each.description} must be at most {bound}")
        for node, dim in self._derived:
            size = node.meta["val"].shape[dim]
            actual = self.graphs.call(torch.ops.aten.sym_size.int, (node, dim), size)
            expected = arithmetic.compute(self.graphs, formula(size))
            agrees = self.graphs.call(operator.eq, (actual, expected), self.fake_env.size(0, 1) == 1)
            self.graphs.call(
                REQUIRE, (agrees, f"{node.name}.shape[{dim}] breaks its declared relation"), None
            )

    def _placeholder(self, name: str, value: Any) -> fx.Node:
        self.placeholders.append(self.graphs.root.placeholder(name, value))
        return self.placeholders[-1]

    def _size(self, example: Any, declared: Declared | None, description: str) -> Size:
        if declared is None:
            return example
        root, remainder = divmod(example - declared.offset, declared.scale)
        if remainder or root < declared.low or (declared.high is not None and root > declared.high):
            raise ValueError(f"{description} is {example}, which dynamic_shapes does not allow")
        size = self._named.get(declared.name or description)
        if size is None:
            size = self._named[declared.name or description] = self.fake_env.size(declared.low, declared.high)
            self.symbols[formula(size)] = InputSymbol(declared, root, description)
        if (first := self.symbols[formula(size)]).example != root:
            raise ValueError(f"{description} is {example}, which disagrees with {first.description}")
        return size * declared.scale + declared.offset

    def _define(self, node: fx.Node) -> None:
        """A size such as `2 * n + 1` also tells `n`."""
        self.graphs.define_from(node)
        for dim, size in enumerate(map(formula, getattr(node.meta["val"], "shape", ()))):
            if size.args:
                self._derived.append((node, dim))
            for symbol in size.free_symbols:
                self.graphs.define(symbol, functools.partial(self._solve, size, symbol))

    def _solve(self, size: Any, symbol: Any) -> fx.Node:
        root, number = self.graphs.root, self.fake_env.number
        scale, offset = int(size.coeff(symbol)), int(size.subs(symbol, 0))
        shifted = root.call(operator.sub, (root.sources[size](), offset), number(size - offset))
        return root.call(operator.floordiv, (shifted, scale), number(symbol))

    def _jagged(self, name: str, example: Any) -> Tensor:
        real, values = Jagged.of(example), stored_values(example)
        shape = list(values.shape)
        key = f"jagged {id(real.offsets)}"
        edges = self._size(
            real.offsets.shape[0], Declared(f"{key} edges", low=1), f"{name}.offsets().shape[0]"
        )
        ragged = real.ragged_dim - 1
        shape[ragged] = self._size(shape[ragged], Declared(key), f"{name}.values().shape[{ragged}]")
        likes = [(shape, values), ([edges], real.offsets), ([edges - 1], real.lengths)]
        parts = [self.fake_env.tensor(size, x.dtype, x.device) for size, x in likes if x is not None]
        # A saved program can describe only dense tensors. This one is right but for the ragged size.
        shape[ragged] = self._size(2, Declared(), f"{name}.shape[{real.ragged_dim}]")
        whole = self._placeholder(
            name, self.fake_env.tensor([edges - 1, *shape], values.dtype, values.device)
        )
        split = self.graphs.call(JAGGED_PARTS, (whole, real.ragged_dim, real.lengths is not None), parts)
        for index, part in enumerate(parts):
            node = self.graphs.item(split, index)
            self.graphs.define_from(node)
            self.recorder.track_input(part, node)
        rows = Jagged(parts[1], parts[2] if len(parts) > 2 else None, real.ragged_dim, {})
        for extreme in ("max_seqlen", "min_seqlen"):
            if real.is_measured(extreme):
                rows.note_measured(extreme)
        if (first := self._rows.setdefault(id(real.offsets), rows)) is not rows:
            message = f"`{name}` must have the same offsets as an earlier argument, as it has in the example"
            require_all(first.offsets == rows.offsets, message)
            rows = dataclasses.replace(rows, offsets=first.offsets)
        return rows.wrap(parts[0])
