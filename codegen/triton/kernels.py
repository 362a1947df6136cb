"""Prints a kernel as a Triton function, over the device functions of `runtime_ext/gpu/functions.py`."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from latebind.codegen.loops import host, statements, terms
from latebind.codegen.loops.statements import BLOCK, BOARD, STAMP, Kernel, Statement
from latebind.codegen.loops.terms import Buffer, Call, Intrinsic, Local, Operation, Term
from latebind.codegen.loops.writer import Writer
from latebind.codegen.triton import syntax
from latebind.lowering.tensor_ir import dtypes
from latebind.lowering.tensor_ir.expr import Failure
from latebind.lowering.tensor_ir.printer import INFIX

_OPERATORS = {**INFIX, "quotient": "//", "modulo": "%"}
_OURS = "minimum maximum copysign signbit shift_left shift_right floor_div trunc_div remainder"
# Other functions are libdevice's, under their own names.
_FUNCTIONS = {
    **{name: name for name in _OURS.split()},
    **{name: f"tl.{name}" for name in ("abs", "floor", "ceil", "where")},
    "lesser": "tl.minimum",
    "round": "libdevice.rint",
    "sqrt": "libdevice.sqrt_rn",
}
_ON_INTEGERS = {"fmod": "fmod", "pow": "integer_pow"}
_FOLDS = {"add": "tl.sum({}, 0)", "mul": "product({})", "maximum": "greatest({})", "minimum": "least({})"}
_SCANS = {"add": "tl.cumsum({}, 0)", "mul": "tl.cumprod({}, 0)"}
_CALLED = {
    Operation.BLOCK_NUMBER: "tl.program_id",
    Operation.BLOCK_COUNT: "tl.num_programs",
    Operation.LONGEST: "longest",
}


@dataclass(frozen=True)
class KernelText:
    """Equal for kernels that can share a function."""

    settings: tuple[str, ...]
    parameters: tuple[str, ...]
    body: tuple[str, ...]

    def definition(self, name: str) -> list[str]:
        return [
            *syntax.wrapped("@kernel(", self.settings),
            *syntax.wrapped(f"def {name}(", self.parameters, "):"),
            *syntax.indented(self.body),
        ]


def print_kernel(kernel: Kernel) -> KernelText:
    writer = _KernelWriter(kernel.failures)
    parameters = [*map(writer.define, kernel.parameters), f"{writer.define(BLOCK)}: tl.constexpr"]
    for parameter in kernel.parameters:
        if isinstance(parameter, Local) and parameter.dtype == torch.int64:
            # The interpreter gives an integer the narrowest type that holds it.
            writer.line(f"{writer.names[parameter]} = {writer.names[parameter]}.to(tl.int64)")
    writer.block(kernel.body)
    elements = (str(parameter.dtype) for parameter in kernel.parameters if isinstance(parameter, Buffer))
    settings = (*elements, f"block={kernel.block}")
    return KernelText(settings, (*parameters, "INDEX: tl.constexpr"), tuple(writer.lines))


class _KernelWriter(Writer):
    indent, longest_inline = "    ", 40
    size_functions = ("size_div", "tl.minimum", "tl.maximum")

    def __init__(self, failures: list[Failure]) -> None:
        super().__init__()
        self.failures = failures

    # Terms

    def term(self, term: Term) -> str:
        match term:
            case Local():
                return self.names[term]
            case terms.Extent():
                return self.extent(term)
            case terms.Linear():
                return self.linear(term)
            case terms.Literal(value, dtype, is_weak):
                return syntax.bare_constant(value, dtype) if is_weak else syntax.constant(value, dtype)
            case Call():
                return self._call(term)
            case terms.Cast(operand, target):
                return self._cast(operand, target)
            case terms.Read(buffer, position, None):
                return f"tl.load({self.address(buffer, position)})"
            case terms.Read(buffer, position, Term() as mask):
                return f"load({self.address(buffer, position)}, {self.term(mask)})"
            case terms.Total(accumulator):
                return self.names[accumulator]
            case terms.Fold(combine, operand) if operand.dtype == torch.bool:
                return f"{'any_of' if terms.acts_as_or(combine) else 'all_of'}({self.term(operand)})"
            case terms.Fold(combine, operand):
                return _FOLDS[combine].format(self.term(operand))
            case terms.Prefix(combine, operand):
                return self._prefix(combine, operand)
            case terms.LaneNumber(lanes, outer_axes, dtype):
                text = f"tl.arange(0, {self.term(lanes)}){'.to(INDEX)' if dtype is terms.INDEX else ''}"
                return f"{text}[:{', None' * outer_axes}]" if outer_axes else text
            case Intrinsic(Operation.BITCAST, [operand], torch.dtype() as target):
                return f"{self._receiver(operand)}.to({syntax.triton_type(target)}, bitcast=True)"
            case Intrinsic(Operation.AS_INDEX, [operand]):
                return f"tl.cast({self.term(operand)}, INDEX)"
            case Intrinsic(Operation.FAILED_BEFORE):
                return f"failed_before({self.names[BOARD]}, {self.names[STAMP]})"
            case Intrinsic(operation, arguments) if operation in _CALLED:
                return f"{_CALLED[operation]}({self.listed(arguments)})"
        raise TypeError(f"Triton has no {term}")

    def _receiver(self, term: Term) -> str:
        """`term` before a method, which binds more tightly than `~`."""
        text = self.tight(term)
        return f"({text})" if text.startswith("~") else text

    def _call(self, call: Call) -> str:
        function, arguments, dtype = call.function, call.arguments, call.arguments[-1].dtype
        is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
        if function == "div" and dtype == torch.float32:  # Triton's `/` is approximate.
            return f"tl.div_rn({self.listed(arguments)})"
        if function in _OPERATORS:
            return f" {_OPERATORS[function]} ".join(map(self.tight, arguments))
        if function == "neg":  # Older Tritons subtract from 0, which loses the sign of a zero.
            return f"{self.tight(arguments[0])} * {-1.0 if is_float else -1}"
        if function == "not":
            return f"~{self.tight(arguments[0])}"
        if function == "sigmoid":
            return f"1 / (1 + libdevice.exp(-{self.tight(arguments[0])}))"
        if function in _ON_INTEGERS and not is_float:
            return f"{_ON_INTEGERS[function]}({self.listed(arguments)})"
        return f"{_FUNCTIONS.get(function, f'libdevice.{function}')}({self.listed(arguments)})"

    def _cast(self, operand: Term, target: terms.DType) -> str:
        if isinstance(target, terms.IndexType):
            return f"{self._receiver(operand)}.to(INDEX)"
        if target == torch.bool:
            return f"{self.tight(operand)} != 0"
        if target == torch.bfloat16:
            return f"round_to_bfloat16({self.term(operand)})"
        steps = dict.fromkeys((target, dtypes.computed(target)))
        return self._receiver(operand) + "".join(f".to({syntax.triton_type(dtype)})" for dtype in steps)

    def _prefix(self, combine: str, operand: Term) -> str:
        if operand.dtype != torch.bool:
            return _SCANS.get(combine, f"tl.associative_scan({{}}, 0, {combine})").format(self.term(operand))
        if terms.acts_as_or(combine):
            return f"tl.cumsum({self._receiver(operand)}.to(tl.int32), 0) != 0"
        return f"tl.cumsum((~{self.tight(operand)}).to(tl.int32), 0) == 0"

    # Statements

    def statement(self, statement: Statement) -> None:
        match statement:
            case statements.TileLoop(body, _, Local() as first, tuple() as steps):
                self.nested(f"for {self.define(first)} in range({self.listed(steps)}):", body)
            case statements.TileLoop(body):
                self.block(body)
            case statements.Store(buffer, position, value, mask, None, atomic):
                function = f"atomic_{atomic}" if atomic else "store" if mask else "tl.store"
                operands = map(self.term, [value, mask] if mask else [value])
                self.line(*syntax.wrapped(f"{function}(", [self.address(buffer, position), *operands]))
            case statements.Start(accumulator, None):
                shape = [self.term(lanes) for lanes in accumulator.tile]
                identity = syntax.constant(accumulator.identity.value, accumulator.dtype, shape)
                self.line(f"{self.define(accumulator)} = {identity}")
            case statements.Start(accumulator, Term() as initial):
                self.line(f"{self.define(accumulator)} = {self.term(initial)}")
            case statements.Accumulate(accumulator, value, mask):
                total = terms.Total(accumulator)
                updated = terms.combined(accumulator.combine, total, value)
                text = self.term(terms.select(mask, updated, total) if mask else updated)
                self.line(f"{self.names[accumulator]} = {text}")
            case statements.Fail():
                self._report(statement)
            case statements.CheckIndex(
                local, position, size, wraps, failure, Term() as mask, Local() as valid
            ):
                arguments = [self.term(position), self.term(size), str(wraps), self.term(mask)]
                opening = f"{self.define(local)}, {self.define(valid)} = checked_index("
                self.line(*syntax.wrapped(opening, [*arguments, self.names[BOARD], self._stamp(failure)]))
            case statements.If(condition, body, list() as otherwise):
                self.nested(f"if {self.term(condition)}:", body)
                self.nested("else:", otherwise)
            case statements.ReturnIf(conditions):
                for condition in conditions:
                    self.line(f"if {self.term(condition)}:", f"{self.indent}return")
            case _:
                raise TypeError(f"Triton has no {type(statement).__name__}")

    def _stamp(self, failure: Failure) -> str:
        return f"{self.names[STAMP]} + {self.failures.index(failure)}".removesuffix(" + 0")

    def _report(self, fail: statements.Fail) -> None:
        """The first lane to fail leaves the integers that the message shows."""
        board = self.names[BOARD]
        report = f"report({board}, {self._stamp(fail.failure)}, {self.term(fail.when)})"
        if not fail.shown:
            self.line(report)
            return
        first = self.fresh("first")
        self.line(f"{first} = {report}")
        for slot, number in enumerate(fail.shown, host.FIRST_SHOWN):
            self.line(f"store({board} + {slot}, {self.term(number)}, {first})")
