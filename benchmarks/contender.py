"""One rival's side of a measurement: it builds a workload once, and checks it at each point."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rivals import RIVALS, Function, Job
from suites import Point
from timing import Work
from torch.utils._pytree import tree_leaves
from workloads import Workload


class Contender:
    """Nothing is built before `prepare`, which runs in the rival's own process."""

    def __init__(
        self, rival: str, workload: Workload, points: Sequence[Point], folder: Path, caches: Path | None
    ) -> None:
        self._rival, self._workload, self._points = rival, workload, points
        self._folder, self._caches = folder, caches

    def prepare(self, index: int | None) -> Work:
        """The work of a point, or with no point, of building the model and getting its first result."""
        if index is None:
            self._start()
            return Work(lambda: self._function(*self._job.calls[0]))
        point, model = self._points[index], self._job.model
        torch.set_rng_state(self._random_state)
        calls, functions = point.calls(), [self._function, point.reference or model]
        torch.set_grad_enabled(point.suite == "training")
        if point.suite == "training":
            functions = [functools.partial(_gradients, function, model) for function in functions]
        function, reference = functions
        for args in calls:
            found, expected = tree_leaves(function(*args)), tree_leaves(reference(*args))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
        return Work(function, calls)

    def _start(self) -> None:
        if self._caches:
            # Inductor keeps its precompiled headers in the temporary folder, whatever its cache is.
            tempfile.tempdir = str(self._caches)
            for variable in ("LATEBIND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
                os.environ[variable] = str(self._caches / variable)
        torch.set_grad_enabled(False)
        model = self._workload.model()
        self._random_state = torch.get_rng_state()
        self._job = Job(model, self._workload.calls() + self._workload.calls(0.5), self._folder)

    @functools.cached_property
    def _function(self) -> Function:
        return RIVALS[self._rival].build(self._job)


def _gradients(function: Function, model: torch.nn.Module, *args: torch.Tensor) -> Any:
    leaves = [args[0].requires_grad_(), *model.parameters()]
    result = function(*args)
    return torch.autograd.grad(result, leaves, torch.ones_like(result))
