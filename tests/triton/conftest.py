"""Each test that takes `target` runs in Triton's interpreter and, where there is one, on a GPU."""

import copy
import random
import re

import pytest
import torch
import triton.language  # noqa: F401 (before any test sets TRITON_INTERPRET, so that it can still compile)
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import interpreter_builder

from latebind import _triton
from latebind._options import Options
from latebind._pipeline import compile_aten_graph
from latebind._registration import compile_afresh
from latebind.runtime_ext.gpu import call as call_module
from support import assert_agrees

ARCHITECTURES = (80, 90)
_compiled_before = set()


class Target:
    def __init__(self, device):
        self.device, self.graphs, self.size_reads, self.status_reads = device, [], 0, 0

    def compile(self, function, fallback="error", mode=None):
        def compiler(*args, **kwargs):
            self.graphs.append(compile_aten_graph(*args, **kwargs))
            return self.graphs[-1]

        return compile_afresh(function, Options(target="triton", fallback=fallback, mode=mode), compiler)

    def moved(self, tree):
        return tree_map(
            lambda x: x.to(self.device) if isinstance(x, torch.Tensor | torch.nn.Module) else x, tree
        )

    def check(self, function, calls, grad=False, fallback="error", mode=None, **tolerances):
        """Compares with eager on the CPU, where a bad index leaves no context broken."""
        compiled = self.compile(self.moved(copy.deepcopy(function)), fallback, mode)

        def there_and_back(*args):
            given = self.moved(args)
            results = compiled(*given)
            for original, after in zip(args, given, strict=True):
                if isinstance(original, torch.Tensor) and after is not original and not grad:
                    original.copy_(after)
            return tree_map(lambda x: x.cpu() if isinstance(x, torch.Tensor) else x, results)

        assert_agrees(there_and_back, function, calls, grad, **{"rtol": 1e-4, "atol": 1e-4, **tolerances})
        assert 0 < len(self.graphs) <= 1 + grad

    @staticmethod
    def kernels(source):
        return _triton.execute(source)["KERNELS"]

    def assert_cubins(self, source=None):
        """On a GPU, the kernels have been compiled already."""
        sources = [source] if source else [graph.source for graph in self.graphs if self.device == "cpu"]
        for kernel in (kernel for text in sources for kernel in self.kernels(text)):
            alone = kernel.function.fn.__globals__.get("alone", kernel.function)  # of several side by side
            key = re.sub(r"def \w+", "", alone.src), kernel.elements, kernel.block, repr(kernel.constants)
            for architecture in () if key in _compiled_before else ARCHITECTURES:
                assert kernel.compile(GPUTarget("cuda", architecture, 32)).asm["cubin"].startswith(b"\x7fELF")
            _compiled_before.add(key)


def _shuffle_blocks(monkeypatch):
    """The interpreter visits blocks in order, which would hide a kernel that depends on that."""
    set_size, set_index, order = interpreter_builder.set_grid_dim, interpreter_builder.set_grid_idx, []
    shuffler = random.Random(0)

    def start(*grid):
        set_size(*grid)
        order[:] = [(x, y, z) for x in range(grid[0]) for y in range(grid[1]) for z in range(grid[2])]
        shuffler.shuffle(order)

    monkeypatch.setattr(interpreter_builder, "set_grid_dim", start)
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: set_index(*order.pop()))


def _count_reads(monkeypatch, target):
    read, settle = call_module.Call.read, call_module.Call.settle

    def counted_read(call):
        target.size_reads += 1
        return read(call)

    def counted_settle(call):
        before = target.size_reads
        try:
            settle(call)
        finally:
            target.status_reads, target.size_reads = target.status_reads + target.size_reads - before, before

    monkeypatch.setattr(call_module.Call, "read", counted_read)
    monkeypatch.setattr(call_module.Call, "settle", counted_settle)


def _target_on(device, monkeypatch):
    chosen = Target(device)
    _count_reads(monkeypatch, chosen)
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(call_module, "INTERPRETED_BLOCK_SCALE", 1)  # The blocks of a GPU.
        _shuffle_blocks(monkeypatch)
    else:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return chosen


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return _target_on(request.param, monkeypatch)


@pytest.fixture
def interpreter(monkeypatch):
    return _target_on("cpu", monkeypatch)
