"""What only a GPU's launches do: wide positions, replay, and tensors on two devices.

Without a GPU, a stand-in for the driver takes addresses, as the real one does, and interprets.
"""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget

from latebind import _triton
from latebind._pipeline import plan
from latebind.codegen.triton import print_program
from latebind.runtime_ext.gpu import call as call_module
from latebind.runtime_ext.gpu import graphs as graphs_module
from latebind.runtime_ext.gpu import kernel as kernel_module
from latebind.runtime_ext.gpu import queues
from latebind.runtime_ext.gpu.interpreter import interpret
from latebind.runtime_ext.gpu.replay import Replayer


def running_sums(x, weight):
    return (x[x[:, 0] > 0].cumsum(0) @ weight).softmax(1)


def calls(*counts):
    return [(torch.randn(count, 4), torch.randn(4, 3)) for count in counts]


def test_wide_positions_give_the_same_results(target, monkeypatch):
    monkeypatch.setattr(kernel_module, "NARROW_REACH", 0)
    target.check(running_sums, calls(40, 7))
    for kernel in target.kernels(target.graphs[0].source):
        assert kernel.compile(GPUTarget("cuda", 90, 32), wide=True, aligned=False).asm["cubin"]


def test_a_large_stride_selects_wide_positions(interpreter):
    try:
        memory = torch.empty((1 << 31) + 2, dtype=torch.uint8)  # Only the pages that are touched exist.
    except RuntimeError:
        pytest.skip("no room for 2 GiB of addresses")
    x = memory[:: 1 << 30].copy_(torch.tensor([1, 2, 3]))
    assert interpreter.compile(lambda x: x * 2)(x).tolist() == [2, 4, 6]


def test_a_bound_that_could_waste_much_is_replaced_by_the_size(target, monkeypatch):
    monkeypatch.setattr(call_module, "MOST_SPARE", 100)
    target.check(lambda x, _: x[x[:, 0] > 0].cumsum(0).sum(0), calls(10, 200))
    assert target.size_reads > 0


def _tensor_at(address, dtype):
    """The interpreter needs only a tensor's address and dtype."""
    if not address:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


@pytest.fixture
def replays(monkeypatch):
    """Stands in for CUDA's graphs, and lists each replay."""
    replayed = []

    def run_and_capture(issue):
        issue(0)
        return SimpleNamespace(replay=lambda: (replayed.append(issue), issue(0)))

    recorder = SimpleNamespace(run_and_capture=run_and_capture)
    monkeypatch.setattr(graphs_module, "recorder_for", lambda *_: recorder)
    return replayed


@pytest.fixture
def compilations(interpreter, monkeypatch):
    """Sends a program's work down the path of a GPU's launches, and lists what is compiled."""
    compiled, initialise = [], call_module.Call.__init__

    def compile_kernel(kernel, *how):
        def run(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            given = dict(zip(kernel.function.arg_names, arguments, strict=True))
            constants = {name: given.pop(name) for name in kernel.function.arg_names if name.isupper()}
            pointers = list(map(_tensor_at, given.values(), kernel.elements))
            interpret(
                kernel.function.fn, (x, y, z), [*pointers, *[*given.values()][len(pointers) :]], constants
            )

        compiled.append(kernel)
        return SimpleNamespace(run=run, function=None, packed_metadata=None)

    def as_on_a_device(call, *arguments):
        initialise(call, *arguments)
        call.is_interpreted, call.device_index = False, -1

    monkeypatch.setattr(kernel_module.Kernel, "compile", compile_kernel)
    monkeypatch.setattr(call_module.Call, "__init__", as_on_a_device)
    return compiled


def test_no_size_compiles_a_kernel_again(interpreter, compilations):
    compiled = interpreter.compile(running_sums)
    for kept in (5, 1, 16, 32, 0):
        x, weight = calls(40)[0]
        x[:, 0] = torch.arange(40) < kept
        torch.testing.assert_close(compiled(x, weight), running_sums(x, weight))
    assert 0 < len(compilations) == len(set(compilations))


def test_a_stretch_is_replayed_only_with_the_same_arguments(replays):
    def launcher(stream, grid, arguments):
        pass

    graphs, counts = graphs_module.Graphs(-1), []
    for arguments in ((1,), (1,), (2,), (1,)):
        queue = queues.ReplayingQueue(0, graphs)
        for _ in range(2):
            queue.launch(launcher, (1, 1, 1), arguments, ())
        queue.flush()
        counts.append(len(replays))
    assert counts == [0, 0, 0, 1]


@pytest.fixture
def replaying(interpreter, compilations, replays, monkeypatch):
    """Compiles as `reduce-overhead` does on a GPU, and counts the runs of the host program."""
    memory, runs = {}, []

    def allocating_alike(allocate):
        """As the GPU's allocator does once a workload repeats. The stand-in graphs hold their tensors."""

        def allocated(call, *arguments):
            taken = vars(call).setdefault("taken", [])
            taken.append(arguments)
            return memory.setdefault(tuple(taken), allocate(call, *arguments))

        return allocated

    for name in ("scratch", "tensor"):
        monkeypatch.setattr(call_module.Call, name, allocating_alike(getattr(call_module.Call, name)))
    board = torch.zeros(64, dtype=torch.int64)
    monkeypatch.setattr(call_module.Call.board, "func", lambda call: board.zero_())

    def call(loaded, arguments):
        def counted(*given):
            runs.append(given)
            return loaded._run(*given)

        loaded._replayer = loaded._replayer or Replayer(counted, loaded._setting, -1)
        return loaded._replayer([*arguments, *loaded._constants], 0)

    monkeypatch.setattr(_triton.LoadedProgram, "__call__", call)
    return interpreter.compile, runs


def test_a_call_that_never_waits_is_replayed_without_its_host_program(replaying, replays):
    def gathered(x, weight, index):
        picked = (x @ weight).cumsum(0).sum(0)[index]
        return picked, (x * 2).T[1:], len(x) + 1

    (compile_, runs), (x, weight), index = replaying, calls(9)[0], torch.tensor([2, 0])
    compiled = compile_(gathered)
    for _ in range(6):
        torch.testing.assert_close(compiled(x.normal_(), weight, index), gathered(x, weight, index))
    assert (len(runs), len(replays)) == (3, 3)
    with pytest.raises(IndexError):
        compiled(x, weight, index.fill_(7))
    other = calls(12)[0]
    torch.testing.assert_close(compiled(*other, index.fill_(1)), gathered(*other, index))


def test_work_that_has_a_size_from_data_is_not_captured(replaying, replays):
    (compile_, runs), (x, weight) = replaying, calls(9)[0]
    compiled = compile_(running_sums)
    for _ in range(5):
        torch.testing.assert_close(compiled(x, weight), running_sums(x, weight))
    assert (len(runs), len(replays)) == (5, 2)  # only the filter, before its count is read


def test_inside_a_users_graph_the_host_never_waits(interpreter, monkeypatch):
    queue = queues.Queue(0, is_captured=True)
    monkeypatch.setattr(queues, "Queue", lambda *_: queue)
    take, x = interpreter.compile(lambda x, index: x[index]), torch.arange(3.0)
    assert take(x, torch.tensor([2, 0])).tolist() == [2, 0]
    assert interpreter.status_reads == 0
    with pytest.raises(RuntimeError, match="a check in code that latebind compiled failed"):
        take(x, torch.tensor([3, 0]))
    with pytest.raises(
        RuntimeError, match="cannot be captured in a CUDA graph, because the host has to read"
    ):
        interpreter.compile(lambda x: x[x > 0])(x)


@pytest.mark.gpu
def test_reduce_overhead_replays_and_raises_from_the_same_call(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))

    def gathered(x, weight, index):
        return running_sums(x, weight).sum(0)[index]

    compiled = torch.compile(gathered, backend="latebind", mode="reduce-overhead", fullgraph=True)
    x, weight, index = (t.cuda() for t in (*calls(500)[0], torch.tensor([2, 0])))
    for _ in range(8):
        torch.testing.assert_close(compiled(x, weight.normal_(), index), gathered(x, weight, index))
    assert replays
    with pytest.raises(IndexError):
        compiled(x, weight, index.fill_(7))


def mixed(x, scale, index):
    return x[index] * (scale * 2), index + 1, x.sum().cpu() + scale


def mixed_arguments():
    return torch.empty(6, 3, device="cuda:0"), torch.ones((), dtype=torch.float64), torch.arange(4)


def test_a_graph_on_two_devices_compiles(interpreter):
    def scaled(x, scale, index):
        return torch.ops.aten.mul.Tensor(x, scale * 2), index + 1

    with FakeTensorMode(shape_env=ShapeEnv()):
        graph = make_fx(scaled)(*mixed_arguments())
    device = torch.device("cuda:0")
    code = print_program(plan(graph, (), _triton.target_for(device)), device)
    assert not code.fallbacks and not code.host_reads
    assert len(code.kernel_names) == 2  # The CPU's scalar is an argument of the kernel that uses it.
    interpreter.assert_cubins(code.source)


@pytest.mark.gpu
def test_a_graph_on_two_devices_runs():
    x, *rest = mixed_arguments()
    compiled = torch.compile(mixed, backend="latebind", fullgraph=True)
    torch.testing.assert_close(compiled(x.normal_(), *rest), mixed(x, *rest))
