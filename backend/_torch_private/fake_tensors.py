"""The fake tensors and symbolic numbers that export traces with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nested._internal.nested_tensor import _nt_view_dummy
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges
from torch.utils._traceback import CapturedTraceback

from latebind._torch_private.logs import without_shape_errors
from latebind._torch_private.patches.gate import hooks_enabled
from latebind._torch_private.symbols import Size
from latebind.lowering.torch_private import SYMBOLIC, formula

__all__ = ["SYMBOLIC", "FakeTensor", "TorchDispatchMode", "formula"]

_KINDS: dict[type, type] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
_FAKE_ATTRIBUTES = (
    "constant",
    "dispatch_keys",
    "fake_device",
    "fake_mode",
    "last_seen",
    "pytype",
    "real_tensor",
)


def example_of(size: Size) -> int:
    return size if isinstance(size, int) else size.node.hint


def symbols_in(value: Any) -> set[sympy.Symbol]:
    """Those of a node's value: a number, a tensor's layout or a sequence of them."""
    if isinstance(value, torch.Tensor):
        value = (*value.shape, *value.stride(), value.storage_offset())
    if isinstance(value, list | tuple):
        return set().union(*map(symbols_in, value))
    return formula(value).free_symbols if isinstance(value, SYMBOLIC) else set()


def value_range(low: int, high: int | None) -> Any:
    return ValueRanges(low, int_oo if high is None else high)


class FakeEnv:
    """Every symbol here is without an example value, so PyTorch can neither guard on it nor fix it."""

    def __init__(self) -> None:
        self.shape_env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self.mode.cache_enabled = (
            False  # With sizes that have no example, filling it costs more than it saves.
        )

    @contextlib.contextmanager
    def entered(self, is_export: bool = True) -> Iterator[None]:
        """For `torch.compile`, grad mode stays as it is and `torch.compiler.is_exporting()` is false."""
        has_gradients = torch.is_grad_enabled() and not is_export
        _nt_view_dummy()  # PyTorch keeps the first one that it makes, so that must not be a fake.
        with (
            hooks_enabled(),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            tracing(TracingContext(self.mode)),
            _compiling_state_context() if is_export else contextlib.nullcontext(),
            enable_python_dispatcher(),
            without_shape_errors(),
            self.mode,
        ):
            yield
        # PyTorch's next trace with this mode would look for the nodes that define them.
        self.shape_env.pending_fresh_unbacked_symbols.clear()

    def size(self, low: int = 0, high: int | None = None) -> Size:
        size = self.shape_env.create_unbacked_symint()
        self.shape_env.var_to_range[size.node.expr] = value_range(low, high)
        if hasattr(self.shape_env, "size_like"):  # until torch 2.15
            self.shape_env.size_like.add(size.node.expr)
        return size

    def symbol_like(self, expr: Any) -> Size:
        """A new integer with the range of this one."""
        symbol, bounds = self.shape_env.create_unbacked_symint(), self.shape_env.bound_sympy(expr)
        if bounds.is_int:
            self.shape_env.var_to_range[symbol.node.expr] = bounds
        return symbol

    def number(self, expr: Any, kind: type | None = None, example: Any = None) -> Any:
        is_condition = not isinstance(expr, sympy.Expr)
        kind = kind or (bool if is_condition else int if expr.is_integer else float)
        if not expr.free_symbols:
            return kind(expr)
        return _KINDS[kind](SymNode(expr, self.shape_env, kind, example))

    def tensor(self, shape: Sequence[Size], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with self.unrecorded():
            return torch.empty(shape, dtype=dtype, device=device)

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            self.mode,
        ):
            yield

    def decide(self, condition: Any, facts: Sequence[Any] = ()) -> bool | None:
        """The condition's value, if it is the same for all data that satisfy the facts."""
        env = self.shape_env
        answer = env._maybe_evaluate_static(condition)
        facts = [fact for fact in facts if fact.free_symbols & condition.free_symbols]
        if answer is None and facts:
            implied = {part: value for fact in facts for part, value in env.get_implications(fact)}
            condition = torch.fx.experimental.symbolic_shapes.canonicalize_bool_expr(condition)
            for fact in facts:
                if isinstance(fact, sympy.Eq) and fact.lhs.is_Symbol:
                    implied[fact.lhs] = fact.rhs
            condition = env.simplify(condition.xreplace(implied))  # which may bring in other symbols
            ranges = tuple((x, _narrowed(x, self.bounds(x), facts)) for x in condition.free_symbols)
            answer = env._maybe_evaluate_static(condition, var_to_range=ranges)
        return None if answer is None else bool(answer)

    def identify(self, symbol: sympy.Symbol, value: Any) -> None:
        """From here on, write `value` for `symbol`."""
        self.shape_env._set_replacement(symbol, value, "an assertion")

    def bounds(self, symbol: sympy.Symbol) -> Any:
        return self.shape_env.var_to_range[symbol]

    def bound(self, symbol: sympy.Symbol, low: float, high: float) -> None:
        """For a float that is never NaN. Both ends are included."""
        self.shape_env.var_to_range[symbol] = ValueRanges(sympy.Float(low), sympy.Float(high))

    def adopt(self, symbol: sympy.Symbol, bounds: Any = None) -> None:
        unknown = ValueRanges.unknown_int() if symbol.is_integer else ValueRanges.unknown()
        self.shape_env.var_to_range[symbol] = bounds or unknown
        self.shape_env.var_to_stack[symbol] = CapturedTraceback.extract()

    def stand_in(
        self, sizes: Any, strides: Any, start: Size, dtype: torch.dtype, device: Any
    ) -> torch.Tensor:
        """A fake tensor with this layout, whose making teaches nothing about any size."""
        with hooks_enabled(), self.unrecorded(), self.shape_env.suppress_guards():
            fake = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
            return fake if isinstance(start, int) and start == 0 else fake.as_strided(sizes, strides, start)


def _narrowed(symbol: sympy.Symbol, bounds: Any, facts: Sequence[Any]) -> Any:
    """An integer's bounds, given the facts that compare it with a constant."""
    low, high = bounds.lower, bounds.upper
    for fact in facts:
        if not (symbol.is_integer and fact.is_Relational):
            continue
        fact = fact if fact.lhs == symbol else fact.reversed
        if fact.lhs != symbol or not fact.rhs.is_Integer:
            continue
        if fact.rel_op in (">", ">=") or (fact.rel_op == "!=" and fact.rhs == low):
            low = max(low, fact.rhs + int(fact.rel_op != ">="))
        elif fact.rel_op in ("<", "<="):
            high = min(high, fact.rhs - int(fact.rel_op == "<"))
    return ValueRanges(low, high) if symbol.is_integer and low <= high else bounds


def forget_value(fake: Any) -> None:
    """Drops what PyTorch remembers of a tensor's data, such as its count of true elements."""
    fake.constant = None
    forget_counts(fake)


def forget_counts(fake: Any) -> None:
    fake.nonzero_memo = fake.item_memo = fake.unique_memo = fake.unique_consecutive_memo = None


def own_attributes(fake: Any) -> list[str]:
    """Those that a program may have set."""
    return [name for name in vars(fake) if not name.startswith("_") and name not in _FAKE_ATTRIBUTES]


def share_count(mask: Any, twin: Any) -> None:
    """Selections by the twin get the size that those by the mask got, unless that has been written to."""
    if mask._version == 0 and mask.nonzero_memo is not None:
        twin.nonzero_memo = mask.nonzero_memo


def remembered_counts(fake: Any) -> list[Any]:
    memos = (fake.nonzero_memo, fake.item_memo, fake.unique_memo, fake.unique_consecutive_memo)
    return [memo for memo in memos if isinstance(memo, SYMBOLIC)]
