"""Recognises the frames that Dynamo compiles for our backend. Compiled calls never pass here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch._dynamo import config, convert_frame
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx.experimental import _config as shape_config

from latebind import _progress
from latebind._torch_private.patches.gate import Hook, open_at

_FLAGS = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "allow_rnn": True,
    "trace_autograd_ops": True,
    "record_runtime_overhead": False,  # two profiler calls before each graph, profiling or not
}


@dataclass(frozen=True)
class Frame:
    """One attempt of Dynamo's to compile a function. `compile()` makes it."""

    code: CodeType
    globals: dict[str, Any]
    backend: Any
    # What `torch.compile` will pass to the backend: `options` and `mode`.
    settings: Mapping[str, Any]
    compile: Callable[[], Any]
    # Asked after a failure, since `error_on_graph_break` may be set in the middle of a frame.
    must_be_one_graph: Callable[[], bool]

    @property
    def is_resumed(self) -> bool:
        """Whether it is the rest of a function, which Dynamo wrote after a graph break."""
        return self.code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)


def install(backend_type: type, compile_frame: Callable[[Frame], Any]) -> None:
    signature = inspect.signature(convert_frame._compile)

    def hook_for(*args: Any, **kwargs: Any) -> Hook | None:
        arguments = signature.bind(*args, **kwargs).arguments
        backend, settings = _innermost(arguments["compiler_fn"], {})

        def must_be_one_graph() -> bool:
            box = arguments.get("convert_frame_box")
            return bool(arguments["one_graph"] or (box and box.error_on_graph_break))

        def compile_for_us(attempt: Callable[[], Any]) -> Any:
            # Input sizes that happen to be equal would share a symbol, and compile again when they differ.
            separate_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
            with _progress.stage("tracing"), config.patch(_FLAGS), separate_sizes:
                code, names = arguments["code"], arguments["globals"]
                return compile_frame(Frame(code, names, backend, settings, attempt, must_be_one_graph))

        return compile_for_us if isinstance(backend, backend_type) else None

    open_at(convert_frame, "_compile", hook_for)


def compile_nothing_inside() -> Any:
    """The result of an attempt that leaves the function in eager, and compiles nothing that it calls."""
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.RUN_ONLY))


def compile_only_calls() -> Any:
    """The same, but what the function calls is compiled."""
    return ConvertFrameReturn()


def has_code(result: Any) -> bool:
    return result.guarded_code is not None


def is_graph_break(error: BaseException) -> bool:
    """Whether the frame ended at an ordinary graph break from which Dynamo cannot resume."""
    return isinstance(error, Unsupported | UserError)


def raised_by_backend(error: BaseException) -> BaseException | None:
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else None


def _innermost(compiler: object, settings: Mapping[str, Any]) -> tuple[object, Mapping[str, Any]]:
    while inner := getattr(compiler, "_torchdynamo_orig_backend", getattr(compiler, "compiler_fn", None)):
        compiler, settings = inner, getattr(compiler, "kwargs", settings)
    # Under DistributedDataParallel it is a method of DDPOptimizer, which cuts the graph at each bucket.
    behind = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None)
    return (compiler, settings) if behind is None else _innermost(behind, settings)
