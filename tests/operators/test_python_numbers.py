"""Arithmetic on numbers from `.item()` gives Python's results and Python's exceptions."""

import io
import itertools
import math

import pytest
import torch

import latebind
from latebind._export.flatten import flatten_program
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir.interpreter import interpret
from support import Interpreted

NAN, INF, LOWEST, HIGHEST = math.nan, math.inf, -(2**63), 2**63 - 1
FLOATS = [1.0, 0.1, -2.5, 0.0, -0.0, 1e17, 1e308, INF, -INF, NAN]
FLOAT_PAIRS = list(itertools.product(FLOATS, repeat=2))
INTEGERS = [7, -3, 0, -1, 2, 64, 2**40 + 1, -(2**53) - 1, LOWEST, HIGHEST]
INTEGER_PAIRS = list(itertools.product(INTEGERS, repeat=2))
DECIMALS = [(x, 0.0) for x in (0.15, 2.675, 0.125, -0.375, 1.005, 25.0, 35.0, -149.99, 1e300, INF, NAN)]
NEAR_TWO_TO_53 = [(2**53 + step, 0) for step in (-1, 0, 1, 2)] + [(HIGHEST, 0), (LOWEST, 0)]


def chain(a, b):
    for _ in range(30):
        a = (a + b) * 0.75
    return [a]


def polynomial_hash(a, b):
    state = 1
    for _ in range(16):
        state = (state * 31 + a % 1000) % 1000003
    return [state]


ON_FLOATS = {
    "cancelling": lambda a, b: [(a + b) - b, a - a, a * 0, a * 0.1 * 3, a + 1e16 - 1e16, -a, abs(a), 2 - a],
    "comparing": lambda a, b: [a < b, a <= b, a > 0, a >= 0.0, a == a, a != a, a * a >= 0, abs(a) < INF],
    "negated": lambda a, b: [
        torch.sym_not(a < b),
        torch.sym_not(a >= 1),
        torch.sym_not(a == b),
        a.is_integer(),
    ],
    "extremes": lambda a, b: [min(a, b), max(a, b), max(0.0, a), max(a, 0.0), min(1.0, max(-1.0, a))],
    "dividing": lambda a, b: [a / b, a * b / b, b / b],
    "flooring": lambda a, b: [a // b, a % b, a // 0.1, a % -0.25, 7 // b, 7 % b],
    "square": lambda a, b: [a**2],
    "power": lambda a, b: [abs(a) ** b],
    "to_integer": lambda a, b: [int(a)],
    "rounding": lambda a, b: [math.floor(a), math.ceil(a), round(a)],
    "sqrt": lambda a, b: [math.sqrt(a)],
    "acos": lambda a, b: [math.acos(a) > 1],
    "log2": lambda a, b: [math.log2(a) > 1],
    "sin": lambda a, b: [math.sin(a) <= 1],
    "cosh": lambda a, b: [math.cosh(a) > 2],
    "chain": chain,
}
ON_INTEGERS = {
    "add": lambda a, b: [a + b],
    "subtract": lambda a, b: [a - b],
    "multiply": lambda a, b: [a * b],
    "hash": lambda a, b: [a * a % 1000003],
    "long_hash": polynomial_hash,
    "huge_factors": lambda a, b: [a * 2**40 * 2**40],
    "negate": lambda a, b: [-a],
    "absolute": lambda a, b: [abs(a)],
    "floor_division": lambda a, b: [a // b, a % b],
    "nested_division": lambda a, b: [a // 3 // -2, a // 2 // b, a % -5],
    "cancelled_division": lambda a, b: [a // a + b % 7],
    "cube": lambda a, b: [a**3],
    "high_power": lambda a, b: [a**11],
    "shift_left": lambda a, b: [a << b % 70 - 1],
    "shift_right": lambda a, b: [a >> b % 60 - 1],
    "round": lambda a, b: [round(a % 1000 - 500, -1), round(a % 9 * 50, -2), round(a, 2)],
    "bits": lambda a, b: [a & b, a | b, a ^ b, a < 2**70, a == 2**64],
}
CASES = {
    **{name: (function, FLOAT_PAIRS) for name, function in ON_FLOATS.items()},
    **{name: (function, INTEGER_PAIRS) for name, function in ON_INTEGERS.items()},
    "digits": (lambda a, b: [round(a, 1), round(a, 2), round(a, -1), round(a, 0)], DECIMALS),
    "mixed_comparison": (lambda a, b: [a > 2.0**53, a == 2.0**53, a < 2.0**63, a <= 2.0**53], NEAR_TWO_TO_53),
}
INTERMEDIATE = {
    "hash": lambda a, b: a * a,
    "huge_factors": lambda a, b: 2**80,
    "shift_left": lambda a, b: 1 << b % 70 - 1,
    "subtract": lambda a, b: -b,
}


def as_model(function):
    return lambda x: function(x[0].item(), x[1].item())


def outcome(run, *arguments):
    """Numbers as text, which tells -0.0 from 0.0 and makes NaN equal itself; or the exception's type."""
    try:
        return [repr(x) for x in run(*arguments)]
    except (ArithmeticError, ValueError) as error:
        kinds = (OverflowError, ZeroDivisionError, ValueError)
        return next(kind for kind in kinds if isinstance(error, kind))


def is_beyond_int64(name, pair):
    """Python has no bound on an integer, and a compiled program raises OverflowError at its own."""
    try:
        numbers = [*CASES[name][0](*pair), INTERMEDIATE.get(name, lambda *_: 0)(*pair)]
    except (ArithmeticError, ValueError):
        return False
    return any(isinstance(x, int) and not LOWEST <= x <= HIGHEST for x in numbers)


def tensor_of(pair):
    return torch.tensor(pair, dtype=torch.float64 if isinstance(pair[0], float) else torch.int64)


def assert_as_python(name, run):
    function, pairs = CASES[name]
    for pair in pairs:
        actual = outcome(run, tensor_of(pair))
        if actual is not OverflowError or not is_beyond_int64(name, pair):
            assert actual == outcome(function, *pair), pair


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    compiled = Interpreted(as_model(CASES[name][0]), optimise)
    assert_as_python(name, compiled)
    assert len(compiled.programs) == 1
    assert not compiled.fallbacks


@pytest.mark.parametrize("name", CASES)
def test_exported(name):
    function, pairs = CASES[name]
    program, file = latebind.export(as_model(function), (tensor_of(pairs[0]),)), io.BytesIO()
    assert_as_python(name, program.module())
    torch.export.save(program, file)
    file.seek(0)
    lowered = lower_graph(flatten_program(torch.export.load(file)).graph)
    optimise(lowered)
    assert_as_python(name, lambda x: interpret(lowered, [x]))
