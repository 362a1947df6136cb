"""Tries the hooks on a release of PyTorch that latebind has not been tested with. It needs no compiler."""

from __future__ import annotations

import contextlib
import importlib.metadata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Importing these finds the private names that are gone.
from latebind._export.api import export
from latebind._options import Options
from latebind._registration import Backend
from latebind._torch_private.patches import self_checks
from latebind._torch_release import HookError
from latebind.codegen import cache


def run_once() -> None:
    """The checks take seconds, so the cache remembers that this installation passed them."""
    key = cache.key_of(torch.__version__, torch.__file__, importlib.metadata.version("latebind"))

    def record(path: Path) -> None:
        run()
        path.touch()

    cache.cached(f"self-check-{key}", record)


def run() -> None:
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for program, needs_gradient, targets in self_checks.CHECKS:
            _check_compiling(program, needs_gradient, targets)
        _check_exporting()


def _check_compiling(
    program: self_checks.Program, needs_gradient: bool, targets: self_checks.Targets
) -> None:
    x = torch.linspace(-1, 2, 5, device="cpu", requires_grad=needs_gradient)
    offsets = torch.tensor([0, 2, 2, 5], device="cpu")
    graphs = []

    def interpret(graph: torch.fx.GraphModule, options: Options, **_: Any) -> Callable[..., Any]:
        graphs.append(graph)
        return lambda arguments: graph(*arguments)

    compiled = torch.compile(program, backend=Backend(interpret), fullgraph=True, dynamic=True)
    with self_checks.watching(targets) as uncalled, _blaming(list(targets)):
        torch.testing.assert_close(compiled(x, offsets), program(x, offsets))
    if uncalled and graphs:  # With no graph, compiling is switched off.
        raise HookError(uncalled, "PyTorch no longer calls the function that it replaces")


def _check_exporting() -> None:
    def model(x: Tensor) -> Tensor:
        kept = x[x > 0]
        return torch.cat([kept, kept[1:]]) * kept.shape[0]

    with _blaming(["the tracer of latebind.export"]):
        x = torch.linspace(-1, 2, 5, device="cpu")
        exported = export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)).module()
        for size in (0, 3, 5):
            torch.testing.assert_close(exported(x[:size]), model(x[:size]))


@contextlib.contextmanager
def _blaming(hooks: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HookError(hooks, f"{type(error).__name__}: {error}") from error
