"""Recognises the frames that Dynamo compiles for our backend. Compiled calls never pass here."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from torch._dynamo import config, convert_frame
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch.fx.experimental import _config as shape_config

from latebind import _progress
from latebind._torch_private.gate import hooks_enabled
from latebind._torch_private.symbols import UnansweredQuestion

_FLAGS = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "allow_rnn": True,
    "record_runtime_overhead": False,  # two profiler calls before each graph, profiling or not
}


def install(backend_type: type, refusal: Callable[[UnansweredQuestion, str], Exception]) -> None:
    """`refusal(question, stack_trace)` words the error for a frame that had to be one graph."""
    original = convert_frame._compile
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if not isinstance(_innermost(arguments["compiler_fn"]), backend_type):
            return original(*args, **kwargs)
        # Input sizes that merely happen to be equal would share a symbol, and compile again when they differ.
        separate_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with _progress.stage("tracing"), hooks_enabled(), config.patch(_FLAGS), separate_sizes:
            try:
                return original(*args, **kwargs)
            except TorchDynamoException as error:
                question = _question_behind(error)
                if question is None or not arguments["one_graph"] or isinstance(error, BackendCompilerFailed):
                    raise
                stack_trace = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
                raise refusal(question, stack_trace) from None

    convert_frame._compile = compile_frame


def _innermost(compiler: object) -> object:
    while inner := getattr(compiler, "_torchdynamo_orig_backend", getattr(compiler, "compiler_fn", None)):
        compiler = inner
    # Under DistributedDataParallel it is a method of DDPOptimizer, which cuts the graph at each bucket.
    behind = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None)
    return compiler if behind is None else _innermost(behind)


def _question_behind(error: BaseException | None) -> UnansweredQuestion | None:
    while error is not None and not isinstance(error, UnansweredQuestion):
        error = error.__cause__ or error.__context__
    return error
