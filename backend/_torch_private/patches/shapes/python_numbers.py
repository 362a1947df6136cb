"""Makes symbolic numbers compute as Python's do, where PyTorch's follow the algebra of real numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import SymBool, SymFloat, SymInt
from torch.fx.experimental.proxy_tensor import get_proxy_mode, handle_sym_dispatch
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import FloorDiv

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.patches.shapes import number_formulas as formulas
from latebind._torch_private.patches.shapes import size_listener
from latebind._torch_private.patches.shapes.late_guards import Stage, current_stage
from latebind._torch_private.symbols import is_late, require

_SYMBOLIC = (SymInt, SymFloat)
_FLOATS = (float, SymFloat)
_EXACT_IN_A_FLOAT = 2**53
# sympy recurses into a formula, so a longer chain of operations goes on from a new symbol.
_DEEPEST_FORMULA = 8


def install() -> None:
    formulas.install()
    binary: dict[str, Callable[[Any, Any], Any]] = {
        "add": functools.partial(on_floats, formulas.FloatAdd),
        "sub": functools.partial(on_floats, formulas.FloatSub),
        "mul": functools.partial(on_floats, formulas.FloatMul),
        "mod": _noting_divisor(functools.partial(on_floats, formulas.FloatMod)),
        "floordiv": _noting_divisor(_floor_divide),
        "truediv": _noting_divisor(_divide),
        "pow": _power,
    }
    for kind in _SYMBOLIC:
        for name, compute in binary.items():
            intercept(kind, f"__{name}__", _method(compute))
            intercept(kind, f"__r{name}__", _method(compute, reflected=True))
        for name in ("lt", "le", "gt", "ge", "eq", "ne"):
            intercept(kind, f"__{name}__", _method(functools.partial(_compare, getattr(operator, name))))
    for name in ("add", "sub", "mul"):
        for method in (f"__{name}__", f"__r{name}__"):
            intercept(SymBool, method, _counting_as_integer(method))
    for name in ("lshift", "rshift"):
        intercept(SymInt, f"__{name}__", _method(_check_shift))
        intercept(SymInt, f"__r{name}__", _method(_check_shift, reflected=True))
    intercept(SymInt, "__round__", _round_integer)
    intercept(SymFloat, "is_integer", lambda _, x: x % 1.0 == 0.0)
    intercept(SymFloat, "__bool__", lambda _, x: bool(x != 0.0))


def _method(compute: Callable[[Any, Any], Any], reflected: bool = False) -> Hook:
    """`compute` returns NotImplemented to leave the operation to PyTorch."""

    def hook(original: Hook, number: Any, other: Any) -> Any:
        if isinstance(other, SymBool) and is_late(other):
            other = torch.sym_ite(other, 1, 0)
        is_ours = isinstance(other, (int, float, *_SYMBOLIC)) and isinstance(number.node, SymNode)
        if not is_ours or current_stage() is Stage.SHAPE_FUNCTION:
            return original(number, other)
        result = compute(other, number) if reflected else compute(number, other)
        return original(number, other) if result is NotImplemented else result

    return hook


def _counting_as_integer(method: str) -> Hook:
    """PyTorch would ask for the value of a bool that is added or multiplied."""

    def hook(original: Hook, flag: SymBool, other: Any) -> Any:
        if not (is_late(flag) and isinstance(other, (int, float, SymBool, *_SYMBOLIC))):
            return original(flag, other)
        return getattr(torch.sym_ite(flag, 1, 0), method)(other)

    return hook


def _noting_divisor(compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def divide(a: Any, b: Any) -> Any:
        if is_late(b):
            size_listener.note_division(b)
        return compute(a, b)

    return divide


def _has_float(a: Any, b: Any) -> bool:
    return isinstance(a, _FLOATS) or isinstance(b, _FLOATS)


def _formula(number: Any) -> Any:
    if isinstance(number, _SYMBOLIC):
        return number.node.expr
    return sympy.Float(number) if isinstance(number, float) else sympy.Integer(int(number))


def _traced(function: Any, a: Any, b: Any, kind: Any, formula: Callable[[Any, Any], Any]) -> Any:
    """The number `function(a, b)`, which tracing knows by `formula` of its operands' formulas."""
    if get_proxy_mode():  # It records the call, and makes it again.
        return handle_sym_dispatch(function, (a, b), {})
    shape_env = (a if isinstance(a, _SYMBOLIC) else b).node.shape_env
    examples = [x.node.hint if isinstance(x, _SYMBOLIC) else x for x in (a, b)]
    example = None if None in examples else function(*examples)
    pytype = {SymBool: bool, SymInt: int, SymFloat: float}[kind]
    return kind(SymNode(formula(_formula(a), _formula(b)), shape_env, pytype, example))


def on_floats(operation: type[formulas.Operation], a: Any, b: Any) -> Any:
    if not _has_float(a, b):
        return NotImplemented
    result = _traced(operation.python, torch.sym_float(a), torch.sym_float(b), SymFloat, operation)
    if formulas.depth(result.node.expr) > _DEEPEST_FORMULA and is_late(result):
        return size_listener.renamed_float(result)
    return result


def _floor_divide(a: Any, b: Any) -> Any:
    if _has_float(a, b):
        return on_floats(formulas.FloatFloorDiv, a, b)
    if not (isinstance(a, SymInt) and isinstance(a.node, SymNode) and a.node.expr.has(FloorDiv)):
        return NotImplemented
    shape_env: Any = a.node.shape_env
    if shape_env.bound_sympy(_formula(b)).lower >= 0:
        return NotImplemented
    return _traced(operator.floordiv, a, b, SymInt, formulas.SignedFloorDiv)


def _divide(_: Any, divisor: Any) -> Any:
    """A float argument is divided by as a tensor, which cannot raise, so a guard keeps zero out."""
    if isinstance(divisor, SymFloat) and not is_late(divisor) and _may_be_nan(divisor) and divisor == 0.0:
        raise ZeroDivisionError("float division by zero")
    return NotImplemented


def _power(base: Any, exponent: Any) -> Any:
    """PyTorch would assert that the base is not negative, even for a square."""
    if not (_has_float(base, exponent) and is_late(base)):
        return NotImplemented
    return torch.sym_float(base).__float_pow__(exponent)


def _check_shift(_: Any, count: Any) -> Any:
    """Export writes a shift as a power of two, which would take a negative count."""
    if is_late(count) and size_listener.is_listening():
        require(count >= 0, "negative shift count", ValueError)
    return NotImplemented


def _round_integer(original: Hook, number: SymInt, digits: int | None = None) -> Any:
    if digits is None or digits >= 0:
        return original(number, digits)
    unit = 10**-digits
    below = number // unit
    # Adding 1 for an odd quotient sends a tie to the even neighbour.
    return (below + (2 * (number % unit) + below % 2 + unit - 1) // (2 * unit)) * unit


def _may_be_nan(number: Any) -> bool:
    if isinstance(number, float):
        return math.isnan(number)
    if not isinstance(number, SymFloat):
        return False
    node: Any = number.node
    if node.expr.is_Symbol and is_late(number):  # Only one that is never NaN is given a finite range.
        bounds = node.shape_env.bound_sympy(node.expr)
        return not (bounds.lower.is_finite and bounds.upper.is_finite)
    return not all(x.is_integer for x in node.expr.free_symbols)


def _is_plain_argument(number: Any) -> bool:
    """Dynamo guards that a float argument is not NaN."""
    return isinstance(number, SymFloat) and number.node.expr.is_Symbol and not is_late(number)


def _compare(compare: Any, a: Any, b: Any) -> Any:
    if not _has_float(a, b):
        return NotImplemented
    # The program's own calls run under a mode. Outside one, PyTorch is asking if two values are the same.
    if a is b and not torch._C._is_torch_function_mode_enabled():
        return NotImplemented
    may_be_unordered = any(_may_be_nan(x) and not _is_plain_argument(x) for x in (a, b))
    would_round = any(isinstance(x, int | float) and _EXACT_IN_A_FLOAT <= abs(x) < math.inf for x in (a, b))
    if not (may_be_unordered or would_round):
        return NotImplemented
    return _traced(compare, a, b, SymBool, _COMPARISONS[compare])


_COMPARISONS: dict[Any, Callable[[Any, Any], Any]] = {
    operator.lt: lambda a, b: sympy.Eq(formulas.IsLess(a, b), 1),
    operator.le: lambda a, b: sympy.Eq(formulas.IsAtMost(a, b), 1),
    operator.gt: lambda a, b: sympy.Eq(formulas.IsLess(b, a), 1),
    operator.ge: lambda a, b: sympy.Eq(formulas.IsAtMost(b, a), 1),
    operator.eq: lambda a, b: sympy.Eq(formulas.IsEqual(a, b), 1),
    operator.ne: lambda a, b: sympy.Ne(formulas.IsEqual(a, b), 1),
}


def extreme(operation: type[formulas.Operation], a: Any, b: Any) -> Any:
    """Python's `min` and `max` keep their first operand if either is NaN, and PyTorch's may swap them."""
    is_symbolic = isinstance(a, _SYMBOLIC) or isinstance(b, _SYMBOLIC)
    is_at_risk = is_symbolic and (_may_be_nan(a) or _may_be_nan(b))
    return on_floats(operation, a, b) if is_at_risk else NotImplemented
