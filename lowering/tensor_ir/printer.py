"""The IR as text. Tensors are numbered in the order that they are defined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from latebind.lowering.tensor_ir import dtypes, ir, positions, sizes
from latebind.lowering.tensor_ir.expr import (
    ORIGIN,
    TRUE,
    Affine,
    Apply,
    Const,
    Convert,
    Division,
    Expr,
    Guard,
    Index,
    Load,
    Reduce,
    Require,
    Var,
    walk,
)
from latebind.lowering.tensor_ir.sizes import Symbol
from latebind.lowering.tensor_ir.values import Value, dense_strides, same_strides
from latebind.lowering.torch_private import OperatorBase

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}


def program_text(program: ir.Program, locations: bool = True) -> str:
    printer = _Printer(tensor_names(program), locations)
    printer.lines.append(f"func({printer.definitions(program.body.params)}):")
    printer.block(program.body, "  ")
    return "\n".join(printer.lines) + "\n"


def tensor_names(program: ir.Program) -> dict[Value, str]:
    names = {param: f"x{n}" for n, param in enumerate(p for p in program.body.params if isinstance(p, Value))}
    inputs = len(names)
    for op in ir.all_ops(program.body):
        for value in (*op.tensors, *(param for block in op.blocks for param in block.params)):
            if isinstance(value, Value):
                names[value] = f"t{len(names) - inputs}"
    return names


def affine_text(terms: Sequence[tuple[str, str]], constant: str) -> str:
    """A sum of atoms times coefficients, from their texts."""
    parts = [_term_text(atom, scale) for atom, scale in terms]
    if constant != "0" or not parts:
        parts.append(constant)
    return " + ".join(parts).replace("+ -", "- ")


def _term_text(atom: str, scale: str) -> str:
    if scale == "1":
        return atom
    if scale == "-1":
        return f"-{atom}"
    return f"{atom} * {bracketed(scale, '+-')}"


def bracketed(text: str, operators: str = "") -> str:
    """`text` in brackets if a binary operator, or one of those given, is outside all of its own."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if depth == 0 and character == " " and (not operators or text[position + 1] in operators):
            return f"({text})"
    return text


class _Printer:
    def __init__(self, names: dict[Value, str], locations: bool) -> None:
        self.names, self.locations = names, locations
        self.lines: list[str] = []
        self.shared: dict[Expr, str] = {}

    def definitions(self, definitions: Sequence[Any]) -> str:
        return ", ".join(self.definition(item) for item in definitions if item is not None)

    def definition(self, item: ir.Definition) -> str:
        if isinstance(item, Symbol):
            return item.name if item.upper is None else f"{item.name} <= {sizes.to_text(item.upper)}"
        text = f"%{self.names[item]}: {dtypes.name(item.dtype)}[{', '.join(map(sizes.to_text, item.shape))}]"
        if item.strides is not None and not same_strides(item.shape, item.strides, dense_strides(item.shape)):
            text += f"{{{', '.join(map(sizes.to_text, item.strides))}}}"
        if item.storage is not None and item.storage.first is not item:
            text += f" in %{self.names.get(item.storage.first, '?')}"
        return text

    def block(self, block: ir.Block, indent: str) -> None:
        for op in block.ops:
            bindings = self.name_shared(op.expressions)
            line = f"{self.definitions(op.results)} = {self.op(op)}" if op.results else self.op(op)
            self.lines.append(
                indent + line + (f"  # {op.location}" if self.locations and op.location else "")
            )
            self.lines += [f"{indent}    with {binding}" for binding in bindings]
            for number, inner in enumerate(op.blocks):
                if number > 0:
                    self.lines.append(f"{indent}else:")
                self.block(inner, indent + "  ")

    def name_shared(self, roots: Sequence[Expr]) -> list[str]:
        """Names the sizeable subexpressions that occur twice, so that the text stays linear."""
        uses = Counter([*roots, *(child for expr in walk(roots) for child in expr.children)])
        self.shared = {}
        bindings: list[str] = []
        for expr in walk(roots):
            if uses[expr] > 1 and expr.depth > 2:
                bindings.append(f"e{len(bindings)} = {self.expr(expr)}")
                self.shared[expr] = f"e{len(self.shared)}"
        return bindings

    def operands(self, items: Any) -> str:
        if isinstance(items, dict):
            return ", ".join(f"{key}={self.operand(item)}" for key, item in items.items())
        return ", ".join(map(self.operand, items))

    def operand(self, item: Any) -> str:
        if isinstance(item, Value):
            return f"%{self.names[item]}"
        if isinstance(item, list | tuple | dict):
            return f"[{self.operands(item)}]"
        return self.expr(item) if isinstance(item, Expr) else " ".join(repr(item).split())

    def op(self, op: ir.Op) -> str:
        match op:
            case ir.Map():
                return f"map {self.operands(op.bodies)}"
            case ir.Scan():
                return f"scan {op.combine} along {self.expr(op.along)}: {self.expr(op.body)}"
            case ir.Scatter():
                domain = ", ".join(map(self.range, op.domain))
                target = f"{self.operand(op.base)}[{self.operands(op.indices)}]"
                update = f"{target} {INFIX.get(op.combine or '', op.combine or '')}= {self.expr(op.update)}"
                return f"scatter({domain}{self.where(op.where)}) {update}"
            case ir.Filter():
                return f"filter({self.range(op.var)}) {self.expr(op.predicate)}"
            case ir.View():
                return f"view {self.operand(op.source)} from {sizes.to_text(op.start)}"
            case ir.Call():
                return f"{op.routine}({self.operands(op.arguments)})"
            case ir.Fallback():
                arguments = ", ".join(filter(None, [self.operands(op.args), self.operands(op.kwargs)]))
                return f"fallback {operator_name(op.target)}({arguments})"
            case ir.Define():
                return self.expr(op.value)
            case ir.Check():
                return f"check {self.expr(op.condition)}"
            case ir.If():
                taken = f" taking {self.operands(op.taken)}" if op.taken else ""
                return f"if {self.expr(op.condition)}{taken}:"
            case ir.Loop():
                state = f"({self.definitions(op.body.params)}) = ({self.operands(op.initial)})"
                return f"loop {state} if {self.expr(op.condition)}:"
            case ir.Yield():
                return f"yield {self.operands(op.values)}".strip()
            case ir.Allocate() | ir.Free():
                return f"{type(op).__name__.lower()} {self.operand(op.storage.first)}"
        return f"{type(op).__name__.lower()} {self.operands(op.operands)}".strip()

    def range(self, var: Var) -> str:
        return f"{self.expr(var)} < {sizes.to_text(var.extent)}"

    def where(self, condition: Expr) -> str:
        return "" if condition is TRUE else f" if {self.expr(condition)}"

    def tight(self, expr: Expr) -> str:
        return bracketed(self.expr(expr))

    def expr(self, expr: Expr) -> str:
        if expr in self.shared:
            return self.shared[expr]
        match expr:
            case Const(value):
                return f"{value:.7g}" if isinstance(value, float) else str(value)
            case Var(level):
                return f"i{level}"
            case Affine(terms, constant):
                parts = [(self.tight(atom), sizes.to_text(scale)) for atom, scale in terms]
                return affine_text(parts, sizes.to_text(constant))
            case Division(position, divisor, remainder):
                return (
                    f"{self.tight(position)} {'%' if remainder else '//'} {bracketed(sizes.to_text(divisor))}"
                )
            case Load(value, indices):
                return f"{self.operand(value)}[{self.operands(indices)}]"
            case Apply(function, arguments) if function in INFIX:
                return f" {INFIX[function]} ".join(map(self.tight, arguments))
            case Apply(function, arguments):
                return f"{function}({self.operands(arguments)})"
            case Convert(operand, target):
                return f"{dtypes.name(target)}({self.expr(operand)})"
            case Guard(condition, then, otherwise):
                return f"{self.tight(then)} if {self.tight(condition)} else {self.tight(otherwise)}"
            case Index(position, size):
                return f"index({self.expr(position)}, {sizes.to_text(size)})"
            case Require(condition, operand):
                return f"require({self.operands([condition, operand])})"
            case Reduce(combine, var, start, stop, only, body):
                whole = start is ORIGIN and positions.as_size(stop) == var.extent
                span = (
                    self.range(var)
                    if whole
                    else f"{self.expr(var)} in {self.tight(start)}..{self.tight(stop)}"
                )
                return f"{REDUCTIONS[combine]}({span}{self.where(only)}: {self.expr(body)})"
        raise TypeError(f"cannot print {type(expr).__name__}")


def operator_name(target: Any) -> str:
    return str(target) if isinstance(target, OperatorBase) else getattr(target, "__name__", "?")
