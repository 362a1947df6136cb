"""The `latebind` entry point of torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from latebind import _pipeline
from latebind._capture import dynamo
from latebind._eager import EagerLog, EagerPolicy
from latebind._options import Options
from latebind._torch_private.isolation import compile_isolated
from latebind._torch_private.patches.dynamo.frames import Frame
from latebind._whole_frame.takeover import Records, Takeover

# Called as `_pipeline.compile_aten_graph` is.
AtenCompiler = Callable[..., Any]


class Backend:
    """A Dynamo backend. Capture's hooks act on the frames compiled for an instance, and on no others."""

    def __init__(self, compiler: AtenCompiler | None = None, options: Options | None = None) -> None:
        self.__name__ = "latebind"
        self._compiler = compiler
        self._options = options
        self.eager_log = EagerLog()
        self._records = Records()

    def __call__(
        self,
        graph: GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, object] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        compile_graph, eager = self._graph_compiler(options, mode), self.eager_policy(options=options)
        return dynamo.compile_dynamo_graph(
            graph, example_inputs, compile_graph, _pipeline.native_operators(), eager
        )

    def takeover(self, frame: Frame) -> Takeover:
        """What compiles the frame if it decides on data."""
        policy = self.eager_policy(**frame.settings)

        def compile_graph(graph: GraphModule, weights: Sequence[int], is_backward: bool) -> Any:
            compiler = self._graph_compiler(**frame.settings)
            return dynamo.compile_with_checks(compiler, policy, graph, weights, is_backward)

        return Takeover(frame, self._records, compile_graph, policy)

    def _graph_compiler(
        self, options: Mapping[str, object] | None = None, mode: str | None = None
    ) -> dynamo.CompileGraph:
        chosen = self._options or Options.parse(options, mode)
        compiler = self._compiler or _pipeline.compile_aten_graph

        def compile_graph(aten_graph: GraphModule, weights: Sequence[int]) -> Any:
            return compiler(aten_graph, chosen, constant_inputs=tuple(weights) if chosen.freeze else ())

        return compile_graph

    def eager_policy(
        self, options: Mapping[str, object] | None = None, mode: str | None = None
    ) -> EagerPolicy:
        fallback = self._options.fallback if self._options else (options or {}).get("fallback")
        return EagerPolicy(self.eager_log, is_allowed=fallback != "error")

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        self.eager_log.clear()
        self._records = Records()


def compile_afresh(model: Callable[..., Any], options: Options, compiler: AtenCompiler) -> Callable[..., Any]:
    """Compile with dynamic shapes through `compiler`, apart from the user's own compilations."""
    return compile_isolated(model, Backend(compiler, options))


backend = Backend()
dynamo.install(Backend)
