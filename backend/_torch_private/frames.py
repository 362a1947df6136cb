"""Recognises the frames that Dynamo compiles for our backend. Compiled calls never pass here."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch._dynamo import config, convert_frame

from latebind._torch_private.gate import hooks_enabled

_FLAGS = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True, "allow_rnn": True}


def install(backend_type: type) -> None:
    original = convert_frame._compile
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        compiler = signature.bind(*args, **kwargs).arguments["compiler_fn"]
        if not isinstance(_innermost(compiler), backend_type):
            return original(*args, **kwargs)
        with hooks_enabled(), config.patch(_FLAGS):
            return original(*args, **kwargs)

    convert_frame._compile = compile_frame


def _innermost(compiler: object) -> object:
    while inner := getattr(compiler, "_torchdynamo_orig_backend", getattr(compiler, "compiler_fn", None)):
        compiler = inner
    return compiler
