"""Captures and prints a function for CUDA tensors that do not exist, and lists what a call would launch."""

import copy
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from latebind import _triton
from latebind._options import Options
from latebind._pipeline import plan
from latebind._registration import Backend
from latebind.codegen.triton import print_program
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value
from latebind.runtime_ext.gpu.call import Call, Setting

CUDA, META = torch.device("cuda:0"), torch.device("meta")


class _Compiled(BaseException):
    """Ends the call before anything runs."""


@dataclass
class Captured:
    program: ir.Program
    code: object
    arguments: list

    def ops(self, kind):
        return [op for op in ir.all_ops(self.program.body) if isinstance(op, kind)]

    def kernels(self):
        return list(dict.fromkeys(_triton.execute(self.code.source)["KERNELS"]))

    def dry_run(self):
        """Runs the host program on tensors with no memory. It fails if that reads a size."""
        call = _DryCall(self.code)
        _triton.execute(self.code.source)["run"](call, [*self.arguments, *self.program.constants])
        return call


class _DryCall(Call):
    def __init__(self, code):
        def window(x, sizes, strides, offset):
            return x.as_strided(sizes, strides, offset)

        queue = SimpleNamespace(launch=None, run=self._library_call, flush=lambda: None)
        super().__init__(Setting(META, code.board_length, code.failures, (), window), queue)
        self.launches, self.grids, self.largest_bytes = [], [], 0

    def _library_call(self, function, *_):
        self.launches.append(function.__name__)

    def launched(self, kernel, grid):
        self.launches.append(kernel.function.__name__)
        self.grids.append(grid)

    def scratch(self, *arguments):
        return self._noted(super().scratch(*arguments))

    def tensor(self, *arguments):
        return self._noted(super().tensor(*arguments))

    def _noted(self, tensor):
        self.largest_bytes = max(self.largest_bytes, tensor.nbytes)
        return tensor

    def settle(self):
        pass

    def read(self):
        raise AssertionError("the host reads a size")


def noting_launches(launch):
    """In place of `Kernel.launch`."""

    def noted(kernel, call, grid, *rest):
        if isinstance(call, _DryCall) and call.collected is None:
            return call.launched(kernel, grid)
        return launch(kernel, call, grid, *rest)

    return noted


def capture(function, *args, dynamic=True):
    """For inference. A module, and a tensor on any device, is moved to the GPU."""
    mode, found = FakeTensorMode(allow_non_fake_inputs=True), []

    def moved(x):
        with mode:
            fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
        return torch.nn.Parameter(fake, False) if isinstance(x, torch.nn.Parameter) else fake

    def compiler(graph, options, constant_inputs=()):
        program = plan(graph, constant_inputs, _triton.target_for(CUDA))
        examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        found.append(Captured(program, print_program(program, CUDA), list(map(_hinted, examples))))
        return lambda arguments: None

    class Stopping(Backend):
        def __call__(self, *args, **kwargs):
            super().__call__(*args, **kwargs)
            raise _Compiled

    if isinstance(function, torch.nn.Module):
        tensors = [*function.parameters(), *function.buffers()]
        function = copy.deepcopy(function, {id(x): moved(x) for x in tensors})
    args = tree_map_only(torch.Tensor, moved, args)
    torch._dynamo.reset()
    try:
        with mode, torch.no_grad():
            torch.compile(function, backend=Stopping(compiler, Options()), dynamic=dynamic, fullgraph=True)(
                *args
            )
    except _Compiled:
        pass
    (captured,) = found
    return captured


def _hinted(example):
    def number(size):
        return size.node.hint if isinstance(size, torch.SymInt) else size

    if not isinstance(example, torch.Tensor):
        return number(example)
    layout = [[*map(number, sizes)] for sizes in (example.shape, example.stride())]
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return torch.empty_strided(*layout, dtype=example.dtype, device=META)


def dtypes_of(op):
    return {x.dtype for x in (*op.tensors, *op.operands) if isinstance(x, Value)}


@dataclass
class Binary:
    """A kernel as it is compiled for a GPU."""

    ptx: str
    instructions: int
    spilled_bytes: int
    shared_bytes: int

    @staticmethod
    def of(kernel, architecture=90):
        compiled = kernel.compile(GPUTarget("cuda", architecture, 32))
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-elf", file.name]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        code_bytes = int(re.search(r"^ +\w+ +\w+ +(\w+) .* PROGBITS .*\.text\.", text, re.MULTILINE)[1], 16)
        stack = int(re.search(r"STACK:(\d+)", text)[1])
        # libdevice's sine has an array of its own there, for huge arguments.
        arrays = sum(
            -(-int(n) // 8) * 8 for n in re.findall(r"__local_depot\d+\[(\d+)\]", compiled.asm["ptx"])
        )
        return Binary(compiled.asm["ptx"], code_bytes // 16, max(stack - arrays, 0), compiled.metadata.shared)
