"""`latebind.explain`: what compiling a model made of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only

from latebind._eager import EagerLog
from latebind._options import Options
from latebind._pipeline import CompiledGraph, compile_aten_graph
from latebind._registration import Backend
from latebind._torch_private.isolation import compile_isolated
from latebind.lowering.errors import Location
from latebind.lowering.frontend import fallbacks
from latebind.lowering.tensor_ir import ir, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Reduce, walk
from latebind.lowering.tensor_ir.printer import program_text
from latebind.lowering.tensor_ir.sizes import Symbol


@dataclass(frozen=True)
class Item:
    """One line of an explanation. `location` is the user's `file:line`, or empty, and `module` a path."""

    name: str
    detail: str
    location: str
    module: str = ""

    @property
    def place(self) -> str:
        return f"{self.module} ({self.location})" if self.module else self.location


@dataclass(frozen=True)
class Explanation:
    """Print it for a report. A model that breaks the graph or needs gradients has several graphs."""

    graphs: int
    sizes: list[Item]
    kernels: list[Item]
    fallbacks: list[Item]
    host_reads: list[Item]
    ir: str
    source: str
    graph_breaks: list[Item] = field(default_factory=list)

    def __str__(self) -> str:
        sections = {
            "Run-time sizes": self.sizes,
            "Kernels": self.kernels,
            "Fallbacks to ATen": self.fallbacks,
        }
        if self.graph_breaks:
            sections["Graph breaks"] = self.graph_breaks
        if self.host_reads:
            sections["Host reads"] = self.host_reads
        lines = [f"latebind compiled {_counted(self.graphs, 'graph')}."]
        for title, items in sections.items():
            lines.append(f"{title}:" if items else f"{title}: none")
            name_width = max((len(item.name) for item in items), default=0)
            place_width = max((len(item.place) for item in items), default=0)
            lines += [f"  {i.name:{name_width}}  {i.place:{place_width}}  {i.detail}".rstrip() for i in items]
        return "\n".join(lines)


def explain(
    model: Callable[..., Any] | ExportedProgram,
    *args: Any,
    options: Mapping[str, object] | None = None,
    **kwargs: Any,
) -> Explanation:
    """Compiles `model` for dynamic shapes and calls it once. Arguments and buffers stay as they were.

    An `ExportedProgram` is compiled as for a package, and needs no arguments.
    """
    if isinstance(model, ExportedProgram):
        return _explanation([_planned(model, Options.parse(options))], EagerLog())
    graphs: list[CompiledGraph] = []

    def compiler(*given: Any, **named: Any) -> CompiledGraph:
        graphs.append(compile_aten_graph(*given, **named))
        return graphs[-1]

    backend = Backend(compiler, Options.parse(options))
    compiled = compile_isolated(model, backend)
    args, kwargs = tree_map_only(torch.Tensor, _copied, (args, kwargs))
    buffers = (
        {buffer: buffer.clone() for buffer in model.buffers()} if isinstance(model, torch.nn.Module) else {}
    )
    try:
        with torch.random.fork_rng(devices=[]):
            compiled(*args, **kwargs)
    finally:
        for buffer, before in buffers.items():
            buffer.data.copy_(before)

    return _explanation(graphs, backend.eager_log)


def _planned(exported: ExportedProgram, options: Options) -> CompiledGraph:
    from latebind._package.building import flatten  # A model that is only compiled needs none of export.

    flat = flatten(exported)
    return compile_aten_graph(flat.graph, options, constant_inputs=flat.constant_inputs)


def _explanation(graphs: list[CompiledGraph], eager_log: EagerLog) -> Explanation:
    def gathered(items_of: Callable[[CompiledGraph], Iterator[Item]]) -> list[Item]:
        return [
            replace(item, name=f"graph {number}: {item.name}") if len(graphs) > 1 else item
            for number, graph in enumerate(graphs, 1)
            for item in items_of(graph)
        ]

    in_eager = [
        _item(f"a {part.name} in eager", part.reason, part.location) for part in eager_log.parts.values()
    ]
    return Explanation(
        graphs=len(graphs),
        sizes=gathered(_sizes),
        kernels=gathered(_kernels),
        fallbacks=[*in_eager, *gathered(_fallbacks)],
        host_reads=gathered(_host_reads),
        ir="\n".join(program_text(graph.program) for graph in graphs),
        source="\n".join(graph.source for graph in graphs),
        graph_breaks=[
            _item(f"break {number}", reason, location)
            for number, (location, reason) in enumerate(eager_log.breaks.items(), 1)
        ],
    )


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor) if tensor.is_leaf and not tensor.is_nested else tensor.clone()


def _item(name: str, detail: str, location: Location | None) -> Item:
    return Item(name, detail, str(location or ""), location.module if location else "")


def _sizes(graph: CompiledGraph) -> Iterator[Item]:
    origins = {ir.Filter: "rows kept", ir.Define: "computed", ir.Fallback: "from ATen"}
    described: dict[Symbol, str] = dict.fromkeys(graph.program.fused_sizes, "removed by fusion")
    for op in ir.all_ops(graph.program.body):
        for symbol in op.results:
            if isinstance(symbol, Symbol) and symbol.name.startswith("u"):
                origin = (
                    "only counted"
                    if symbol in described
                    else origins.get(type(op), "from a branch or a loop")
                )
                bound = "no bound" if symbol.upper is None else f"at most {sizes.to_text(symbol.upper)}"
                described[symbol] = f"{origin}, {bound}"
    for symbol in sorted(described, key=lambda symbol: int(symbol.name[1:])):
        yield _item(symbol.name, described[symbol], symbol.location)


def _kernels(graph: CompiledGraph) -> Iterator[Item]:
    for op in ir.all_ops(graph.program.body):
        if isinstance(op, ir.Call):
            shape = ", ".join(map(sizes.to_text, op.result.shape))
            kind = "int8 " if op.result.dtype == torch.int8 else ""
            yield _item(op.routine, f"library routine, giving {kind}[{shape}]", op.location)
        elif op in graph.kernel_names:
            yield _item(graph.kernel_names[op], _loops(op), op.location)


def _loops(op: ir.Op) -> str:
    if not isinstance(op, ir.Kernel):
        return "writes back to an input"
    extents = ", ".join(sizes.to_text(var.extent) for var in op.vars)
    reductions = [expr for expr in walk(op.expressions) if isinstance(expr, Reduce)]
    masked = any(expr.where is not TRUE for expr in reductions)
    if not reductions:
        return f"over [{extents}]"
    return (
        f"over [{extents}], with {_counted(len(reductions), 'masked reduction' if masked else 'reduction')}"
    )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _fallbacks(graph: CompiledGraph) -> Iterator[Item]:
    for op in ir.all_ops(graph.program.body):
        if isinstance(op, ir.Fallback):
            yield _item(fallbacks.name_of(op), op.reason, op.location)
    for name, location in graph.sparse_calls:
        yield _item(name, "it has a sparse tensor", location)


def _host_reads(graph: CompiledGraph) -> Iterator[Item]:
    for number, (reason, location) in enumerate(graph.host_reads, 1):
        yield _item(f"read {number}", reason, location)
