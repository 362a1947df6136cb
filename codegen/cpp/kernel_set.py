"""The kernel functions of one program. Operations that print alike share a function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from latebind.codegen.cpp import kernels, syntax
from latebind.codegen.cpp.shaping import cpu_nest
from latebind.codegen.nests import Nest
from latebind.lowering import ir
from latebind.lowering.expr import indices_of
from latebind.lowering.values import Value

# With more readers than this, listing a filter's rows once beats each reader listing them.
_MOST_LISTINGS = 3


@dataclass
class KernelFunction:
    name: str
    parameters: tuple[str, ...]
    body: tuple[str, ...]
    locations: list[str] = field(default_factory=list)

    @property
    def signature(self) -> str:
        return "\n".join(
            syntax.wrapped_call(f"__attribute__((noinline)) void {self.name}", self.parameters, "")
        )

    def definition(self) -> list[str]:
        body = (f"  {line}" for line in _reindented(self.body))
        return [*map(syntax.comment, self.locations), f"{self.signature} {{", *body, "}"]


class KernelSet:
    def __init__(self, ops: Sequence[ir.Op]) -> None:
        self.ops = ops
        self.nests: dict[ir.Op, Nest] = {op: cpu_nest(op) for op in ops if isinstance(op, ir.Kernel)}
        self.unlisted = self._unlisted_filters()
        self.names: dict[ir.Op, str] = {}
        self._functions: dict[tuple[tuple[str, ...], ...], KernelFunction] = {}  # by parameters and body

    def _unlisted_filters(self) -> dict[ir.Op, Value]:
        """The kernels that get a filter's rows a block at a time. If one of its readers does, all do."""
        found: dict[ir.Op, Value] = {}
        readers: dict[Value, list[ir.Op]] = {op.result: [] for op in self.ops if isinstance(op, ir.Filter)}
        for op in self.ops:
            for value in ir.own_tensors_read(op):
                readers.get(value, []).append(op)
        for rows, ops in readers.items():
            if len(ops) <= _MOST_LISTINGS and all(
                op in self.nests and kernels.loops_over_rows(self.nests[op], rows) for op in ops
            ):
                found.update(dict.fromkeys(ops, rows))
        return found

    def function_for(self, op: ir.Op) -> tuple[str, kernels.Parameters] | None:
        """The function that runs a kernel or a store, unless it has nothing to do."""
        if isinstance(op, ir.Store):
            nest = cpu_nest(ir.Map([op.target], [op.source[indices_of(op.source.shape)]]))
        else:
            nest = self.nests[op]
        if not nest.writes or (not isinstance(op, ir.Filter) and any(var.extent == 0 for var in nest.vars)):
            return None
        parameters, body = kernels.print_kernel(nest, self.unlisted.get(op))
        text = tuple(parameters.declarations()), tuple(body)
        new_name = f"{type(op).__name__.lower()}_{len(self._functions)}"
        function = self._functions.setdefault(text, KernelFunction(new_name, *text))
        self.names[op] = function.name
        if op.location and str(op.location) not in function.locations:
            function.locations.append(str(op.location))
        return function.name, parameters

    def functions(self) -> list[KernelFunction]:
        return list(self._functions.values())


def _reindented(lines: Sequence[str]) -> list[str]:
    """Splits the statements that continue on a second line, keeping their indentation."""
    return [
        part if number == 0 else line[: len(line) - len(line.lstrip())] + part
        for line in lines
        for number, part in enumerate(line.split("\n"))
    ]
