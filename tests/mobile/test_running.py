"""A .pte under `latebind.load`, against eager."""

import copy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import latebind
from latebind._cli import main


class Ledger(torch.nn.Module):
    """Has state, writes to an input, takes an integer, and returns views, numbers and an unbounded size."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("table", torch.randn(10))
        self.register_buffer("nothing", torch.zeros(0))

    def forward(self, totals, index, *, extra):
        self.calls += 1
        totals += self.table[index][:, None]
        numbers = (index > 4).sum().item(), self.table[0].item(), (index > 8).any().item()
        made = {"calls": self.calls, "totals": totals.t(), "ones": torch.ones(extra, 2), "index": index}
        return made, numbers, self.nothing, None


def export_ledger(model):
    rows = {0: Dim("rows", max=1000)}
    shapes = {"totals": rows, "index": rows, "extra": Dim.DYNAMIC}
    return latebind.export(model, (torch.zeros(4, 3), torch.arange(4)), {"extra": 5}, shapes)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    model, path = Ledger(), tmp_path_factory.mktemp("mobile") / "ledger.pte"
    return model, latebind.to_executorch(export_ledger(model), path, capacity=20_000)


@pytest.fixture
def ledger(converted):
    return copy.deepcopy(converted[0]), latebind.load(converted[1])


def assert_same_call(ledger, totals, index, extra=2):
    (model, run), expected = ledger, totals.clone()
    assert_close(run(totals, index, extra=extra), model(expected, index, extra=extra))
    assert_close(totals, expected)


def test_state_mutation_and_numbers_at_each_size(ledger):
    for rows, extra in ((7, 20_000), (0, 0), (1, 1), (1000, 3)):
        assert_same_call(ledger, torch.randn(rows, 3), torch.randint(10, (rows,)), extra)


def test_inputs_of_any_layout(ledger):
    assert_same_call(ledger, torch.randn(3, 5).t(), torch.tensor([3]).expand(5))
    with torch.no_grad():
        assert_same_call(ledger, torch.nn.Parameter(torch.randn(2, 3)), torch.arange(4)[::2])


def test_results_outlast_the_next_call_and_each_load_has_its_own_state(converted):
    first, second = latebind.load(converted[1]), latebind.load(converted[1])
    index = torch.arange(2)
    results = [run(torch.zeros(2, 3), index, extra=1)[0] for run in (first, first, second)]
    assert [int(each["calls"]) for each in results] == [1, 2, 1]
    assert results[0]["index"] is index


def test_a_model_that_draws_nothing_leaves_the_generator_alone(ledger, monkeypatch):
    monkeypatch.delattr(torch, "get_rng_state")
    assert_same_call(ledger, torch.zeros(1, 3), torch.tensor([1]))


def test_threads_take_turns(ledger):
    def call(rows):
        made = ledger[1](torch.zeros(rows, 3), torch.full((rows,), rows % 10), extra=rows)[0]
        assert_close(made["totals"], ledger[0].table[rows % 10].expand(3, rows))
        return int(made["calls"])

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call, range(100))) == list(range(1, 101))


@pytest.mark.parametrize(
    ("totals", "index", "extra", "error", "message"),
    [
        (torch.zeros(1, 3), torch.tensor([10]), 1, IndexError, r"(?s)index 10 is out .*test_running\.py"),
        (torch.zeros(1, 3), torch.tensor([1]), 20_001, RuntimeError, "ones' needs a capacity of 20001, but"),
        (
            torch.zeros(1001, 3),
            torch.zeros(1001).long(),
            1,
            ValueError,
            "'totals'.* at most 1000, but got 1001",
        ),
        (torch.zeros(2, 3), torch.tensor([1]), 1, ValueError, "'index'.* to be 2, to match"),
        (torch.zeros(1, 3), torch.tensor([1.0]), 1, ValueError, "'index': expected dtype int64"),
        (torch.zeros(1, 3), [1], 1, TypeError, "'index': expected a tensor"),
    ],
)
def test_an_error_leaves_the_next_call_working(ledger, totals, index, extra, error, message):
    model, run = ledger
    with pytest.raises(error, match=message):
        run(totals, index, extra=extra)
    made = run(torch.zeros(1, 3), torch.tensor([4]), extra=3)[0]
    assert_close((made["totals"], made["ones"]), (model.table[4].expand(3, 1), torch.ones(3, 2)))


def test_jagged_tensors_every_dtype_and_random_numbers(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16]
    others = [
        torch.arange(3).to(dtype) for dtype in (*dtypes, torch.float64, torch.complex64, torch.complex128)
    ]

    def model(rows, images, others):
        return rows * 2, rows.sum(1), images + torch.rand(images.shape), [x.flip(0) for x in others]

    def call(*lengths):
        rows = torch.nested.nested_tensor([torch.randn(n, 2) for n in lengths], layout=torch.jagged)
        return rows, torch.randn(2, 3, 2, 2), others

    run = latebind.load(latebind.to_executorch(latebind.export(model, call(2, 3)), tmp_path / "model.pte"))
    for rows, images, _ in (call(1), call(0, 0), call(5, 0, 300)):
        args = rows, images.contiguous(memory_format=torch.channels_last), others
        torch.manual_seed(1)
        expected, following = model(*args), torch.rand(2)
        torch.manual_seed(1)
        actual = run(*args)
        assert_close((actual[1:], torch.rand(2)), (expected[1:], following))
        assert_close((actual[0] - rows).values(), rows.values())


@pytest.fixture(scope="module")
def positives(tmp_path_factory):
    """Through the command line, from plain `torch.export`."""

    class Positives(torch.nn.Module):
        def forward(self, x):
            return x[x > 0]

    folder = tmp_path_factory.mktemp("positives")
    program = torch.export.export(Positives(), (torch.randn(4),), dynamic_shapes=({0: Dim("n", max=50)},))
    torch.export.save(program, folder / "model.pt2")
    assert (
        main(["compile", str(folder / "model.pt2"), "-o", str(folder / "a b.pte"), "--capacity", "output=9"])
        == 0
    )
    return folder / "a b.pte"


def test_sizes_that_executorch_itself_refuses_are_explained(positives, capsys):
    run = latebind.load(positives)
    for x, message in ((torch.ones(51), "at most 50, but got 51"), (torch.ones(2, 2), "expected rank 1")):
        with pytest.raises(ValueError, match=message):
            run(x)
    assert_close(run(torch.arange(-20.0, 10)), torch.arange(1.0, 10))
    assert main(["inspect", str(positives)]) == 0
    assert "output: float32[?], capacity 9, as set, 36 bytes" in capsys.readouterr().out


def test_a_file_needs_its_own_library(converted, positives, tmp_path):
    path = shutil.copy(converted[1], tmp_path / "model.pte")
    with pytest.raises(latebind.PackageError, match=r"libmodel\.so, is missing"):
        latebind.load(path)
    shutil.copy(positives.with_name("liba b.so"), tmp_path / "libmodel.so")
    with pytest.raises(latebind.PackageError, match="paired with the wrong library"):
        latebind.load(path)
    (tmp_path / "libmodel.so").write_bytes(converted[1].with_name("libledger.so").read_bytes()[:9000])
    with pytest.raises(latebind.PackageError, match=r"libmodel\.so, is truncated"):
        latebind.load(path)
    code = converted[1].with_name("libledger.so").read_bytes()
    (tmp_path / "libmodel.so").write_bytes(code[:9000] + bytes([code[9000] ^ 1]) + code[9001:])
    with pytest.raises(latebind.PackageError, match=r"libmodel\.so, is damaged"):
        latebind.load(path)


def test_new_weights_need_no_new_library(converted, tmp_path):
    retrained = Ledger()
    retrained.table += 1
    path = latebind.to_executorch(export_ledger(retrained), tmp_path / "model.pte")
    shutil.copy(converted[1].with_name("libledger.so"), tmp_path / "libmodel.so")
    assert_same_call((retrained, latebind.load(path)), torch.randn(3, 3), torch.arange(3))


def test_executorchs_own_tools_read_and_run_it(converted, positives):
    """In a process that has no latebind, and keeps ExecuTorch's registrations from the other tests."""
    script = """
import ctypes, sys, torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime

path, library, other = sys.argv[1:]
(plan,) = deserialize_pte_binary(open(path, "rb").read()).program.execution_plan
print([each.id for each in plan.delegates], len(plan.chains[0].instructions), plan.operators)
ctypes.CDLL(library)
print(Runtime.get().load_program(path).load_method("forward").execute([torch.tensor([-1.0, 2.0])]))
Runtime.get().load_program(other).load_method("forward")
"""
    command = [sys.executable, "-c", script, positives, positives.with_name("liba b.so"), converted[1]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "['LatebindBackend'] 1 []\n[tensor([2.])]\n", result.stderr
    assert "latebind: this .pte is paired with the wrong library" in result.stderr
