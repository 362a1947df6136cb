"""What rules build the IR with. Equal operations are built once, so one mask has one count."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import bounds, dtypes, expr, ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import (
    TRUE,
    Const,
    Expr,
    ExprLike,
    Failure,
    Load,
    Var,
    indices_of,
    is_plain_load,
    vars_of,
)
from latebind.lowering.tensor_ir.sizes import Size, SizeLike, Symbol
from latebind.lowering.tensor_ir.values import CPU, Value, dense_strides, same_strides

Indices = tuple[Expr, ...]
T = TypeVar("T")


class Builder:
    def __init__(self, missing_routines: Collection[str] = (), is_gpu: bool = False) -> None:
        # Those that the target lacks, for rules that can do without them.
        self.missing_routines, self.is_gpu = missing_routines, is_gpu
        self.block = ir.Block()
        # These three describe the ATen operator being lowered.
        self.location: Location | None = None
        self.device = CPU
        self.traced: Any = None  # its result while tracing: a fake tensor, a number or a tuple of them
        # Inputs that are integers. Unlike a tensor's sizes, they may be of any magnitude.
        self.integer_arguments: set[Symbol] = set()
        self._built: ChainMap[Hashable, Any] = ChainMap()
        self._counters = {"s": itertools.count(), "u": itertools.count()}

    @staticmethod
    def continuing(program: ir.Program) -> Builder:
        """A builder for a pass, whose symbols are numbered after those of `program`."""
        numbers = [int(each.name[1:]) for each in ir.defined_symbols(program) if each.name.startswith("u")]
        b = Builder()
        b._counters["u"] = itertools.count(max(numbers, default=-1) + 1)
        return b

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the operator's first result or, if that is complex, of its planes."""
        return next(leaf for leaf in ir.leaves(self.traced) if isinstance(leaf, torch.Tensor)).dtype.to_real()

    def library_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """In which products and convolutions take tensors of this dtype. A GPU's take half precision."""
        return dtype if self.is_gpu and dtype.is_floating_point else dtypes.computed(dtype)

    # Structure

    def add(self, op: ir.Op) -> ir.Op:
        op.location = self.location
        self.block.ops.append(op)
        return op

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    @contextlib.contextmanager
    def region(self, params: Sequence[ir.Definition] = ()) -> Iterator[ir.Block]:
        """Builds into a new block, which the caller ends with a `Yield` and puts in an operation."""
        outer = self.block, self._built
        self.block, self._built = ir.Block(list(params)), self._built.new_child()
        try:
            yield self.block
        finally:
            self.block, self._built = outer

    def loop(
        self,
        condition: Expr,
        initial: Sequence[ir.Operand],
        params: Sequence[ir.Definition],
        step: Callable[[], tuple[Sequence[ir.Operand], Expr]],
    ) -> list[Any]:
        """The last values of `params`, in a loop that starts them at `initial` if `condition` holds.

        `step` builds the body. It returns their next values, and whether the loop goes on. The tensors
        that are handed over must be copies, since the loop consumes them.
        """
        with self.region(params) as body:
            following, again = step()
            self.add(ir.Yield([], [*following, again]))
        final = {param: self.symbol(param.lower) for param in params if isinstance(param, Symbol)}

        def result_for(param: ir.Definition) -> ir.Definition:
            if isinstance(param, Symbol):
                return final[param]
            shape = tuple(final.get(extent, extent) for extent in param.shape)
            return Value(param.dtype, shape, param.device, dense_strides(shape))

        return self.add(
            ir.Loop([result_for(param) for param in params], condition, list(initial), body)
        ).results

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Undoes what was built inside if it raises."""
        length, known = len(self.block.ops), len(self._built.maps[0])
        try:
            yield
        except Exception:
            del self.block.ops[length:]
            for key in list(self._built.maps[0])[known:]:
                del self._built[key]
            raise

    def value(
        self, shape: Sequence[SizeLike], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Value:
        """A tensor for an operation to define, dense with its dimensions in `order`."""
        extents = tuple(map(sizes.size, shape))
        return Value(dtype, extents, self.device, dense_strides(extents, order))

    # Sizes

    def symbol(self, lower: int | None = 0, upper: Size | None = None, prefix: str = "u") -> Symbol:
        return Symbol.create(f"{prefix}{next(self._counters[prefix])}", lower, upper, self.location)

    def define(self, value: ExprLike, lower: int | None = None, upper: Size | None = None) -> Size:
        """An integer expression as a size. The caller has proven the bounds that it gives.

        It gives a lower bound only for a number of elements, which is taken to be far from overflowing.
        """
        number = scalar.cast(value, torch.int64)
        known = positions.as_size(number)
        if known is not None and (lower is None or sizes.at_most(lower, known)):
            return known
        low, high = bounds.of(number)
        is_size = lower is not None
        if lower is None and low is not None and sizes.is_nonnegative(low):
            lower = 0

        def build() -> Size:
            symbol = self.symbol(lower, high if upper is None else upper)
            symbol.magnitude = None if is_size else bounds.magnitude(number)
            return self.add(ir.Define([symbol], number)).results[0]

        return self.once(("define", number, lower), build)

    def extent(self, size: SizeLike) -> Size:
        """`size` for use as a dimension: checked, and from here on known, not to be negative."""
        given = sizes.size(size)

        def build() -> Size:
            known = {
                s: self._built[("extent", s)] for s in given.free_symbols if ("extent", s) in self._built
            }
            checked = sizes.size(given.xreplace(known)) if known else given
            if sizes.is_nonnegative(checked):
                return checked
            self.check(scalar.lift(checked) >= 0, "a size cannot be negative, but got {}", checked)
            return sizes.ZERO if checked.is_Integer else self.define(checked, lower=0)

        return given if sizes.is_nonnegative(given) else self.once(("extent", given), build)

    def failure(self, message: str, error: type[Exception] = RuntimeError) -> Failure:
        return Failure(error, message, self.location)

    def check(
        self, condition: ExprLike, message: str, *shown: ExprLike, error: type[Exception] = RuntimeError
    ) -> None:
        """Raises at run time unless `condition` holds. Each `{}` in the message shows an integer."""
        test = scalar.lift(condition)
        if test is not TRUE:
            numbers = tuple(scalar.cast(number, torch.int64) for number in shown)
            self.once(
                ("check", test), lambda: self.add(ir.Check([], test, self.failure(message, error), numbers))
            )

    def check_equal(
        self, a: SizeLike, b: SizeLike, message: str = "sizes {} and {} must match", **options: Any
    ) -> None:
        self.check(scalar.eq(self.extent(a), self.extent(b)), message, a, b, **options)

    def index(
        self, position: Expr, size: Size, wrap_negative: bool = True, error: type[Exception] = IndexError
    ) -> Expr:
        """A position that came from data, checked before it is used."""
        failure = self.failure("index {} is out of bounds for a dimension of size {}", error)
        return scalar.checked_index(position, size, wrap_negative, failure)

    # Tensors

    def map(
        self, shape: Sequence[SizeLike], dtype: torch.dtype, body: Callable[[Indices], ExprLike]
    ) -> Value:
        """The tensor whose element at `indices` is `body(indices)`, converted to `dtype`."""
        extents = tuple(map(sizes.size, shape))
        indices = indices_of(extents)
        element = scalar.cast(body(indices), dtype)
        if isinstance(element, Load) and element.indices == indices:
            source = element.value
            if (source.shape, source.dtype, source.device) == (extents, dtype, self.device):
                return source
        if 0 in extents and not expr.can_fail(element):  # What it reads may not exist, and could be hoisted.
            element = scalar.cast(0, dtype)

        def build() -> Value:
            result = Value(dtype, extents, self.device)
            if isinstance(element, Const) or (is_plain_load(element) and element.value.device == self.device):
                result.formula = element
            return self.add(ir.Map([result], [element])).result

        return self.once(("map", extents, dtype, self.device, element), build)

    def full(self, shape: Sequence[SizeLike], dtype: torch.dtype, fill: ExprLike) -> Value:
        return self.map(shape, dtype, lambda _: fill)

    def empty(self, shape: Sequence[SizeLike], dtype: torch.dtype) -> Value:
        return self.add(ir.Empty([Value(dtype, tuple(map(sizes.size, shape)), self.device)])).result

    def copy(self, x: Value, order: Sequence[int] | None = None, fixed: bool = True) -> Value:
        """A tensor that shares no memory with another. A later pass drops the copy where it can."""
        result = Value(x.dtype, x.shape, x.device, dense_strides(x.shape, order) if fixed else None, x.limit)
        return self.add(ir.Map([result], [x[indices_of(x.shape)]])).result

    def dense(self, x: Value, order: Sequence[int] | None = None) -> Value:
        """`x` with no gaps in memory and its dimensions in `order`, as a library may need it."""
        strides = dense_strides(x.shape, order)
        if x.strides is not None and same_strides(x.shape, x.strides, strides):
            return x
        return self.once(("dense", x, strides), lambda: self.copy(x, order))

    def scan(
        self,
        combine: str,
        shape: Sequence[Size],
        dtype: torch.dtype,
        dim: int,
        body: Callable[[Indices], Expr],
    ) -> Value:
        """The running combination of `body` along `dim`. It accumulates in the dtype of `body`."""
        indices = indices_of(shape)
        along, element = indices[dim], body(indices)
        if not isinstance(along, Var):
            return self.map(shape, dtype, body)

        def build() -> Value:
            return self.add(
                ir.Scan([Value(dtype, tuple(shape), self.device)], combine, along, element)
            ).result

        return self.once(("scan", combine, tuple(shape), dtype, along, element), build)

    def scatter(
        self,
        base: Value,
        domain: Sequence[SizeLike],
        write: Callable[[Indices], tuple[Sequence[ExprLike], ExprLike]],
        combine: str | None = None,
        unique: bool = False,
        only: Callable[[Indices], Expr] | None = None,
    ) -> Value:
        """`base` after, for each point of `domain` in order, `write(point)` gives indices and an update."""
        extents = tuple(map(sizes.size, domain))
        point = indices_of(extents)
        indices, update = write(point)
        op = ir.Scatter(
            [Value(base.dtype, base.shape, base.device)],
            self.copy(base, fixed=False),
            vars_of(extents),
            tuple(map(scalar.lift, indices)),
            scalar.cast(update, base.dtype),
            only(point) if only else TRUE,
            combine,
            unique,
        )
        return self.add(op).result

    def filter(self, extent: SizeLike, predicate: Callable[[Expr], Expr]) -> Value:
        """The positions in [0, extent) that satisfy `predicate`. Its length is their count."""
        var = Var(0, sizes.size(extent))
        test = predicate(var)

        def build() -> Value:
            count = self.symbol(upper=var.extent)
            rows = Value(torch.int64, (count,), self.device, (sizes.ONE,), limit=var.extent)
            return self.add(ir.Filter([rows, count], var, test)).result

        return self.once(("filter", var, self.device, test), build)

    def call(self, routine: str, results: Sequence[Value], **arguments: Any) -> list[Value]:
        """A routine of `library.ROUTINES`. Sizes among the arguments must be lifted to expressions."""
        signature = tuple((result.dtype, result.shape, result.strides) for result in results)
        key = ("call", routine, signature, tuple(arguments), tuple(ir.leaves(arguments)))
        return self.once(key, lambda: self.add(ir.Call(list(results), routine, arguments)).results)

    def view(self, source: Value, shape: Sequence[Size], strides: Sequence[Size], start: Size) -> Value:
        """The memory of `source`, which has fixed strides, seen in another way."""
        result = Value(source.dtype, tuple(shape), source.device, tuple(strides))
        return self.add(ir.View([result], source, start)).result
