"""`latebind.load` gives a function that behaves as the model does."""

import collections
import dataclasses
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import latebind
from latebind._package import container
from support import assert_agrees

Extremes = collections.namedtuple("Extremes", "low high")


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.package.Pair")


def nested(batch, pair, count, mode, *, scale):
    x = batch["rows"][0] * scale + pair.first
    return {"pair": Pair(x, pair.second + count), 3: [Extremes(x.min(), x.max()), None, mode], "half": 0.5}


def nested_arguments(n=3, count=5):
    return ({"rows": [torch.randn(n)]}, Pair(torch.randn(n), torch.randn(2 * n + 1)), count, "fast")


@pytest.fixture(scope="module")
def nested_package(folder):
    n = Dim("n", min=2, max=8)
    shapes = {"batch": {"rows": [{0: n}]}, "pair": [{0: n}, {0: 2 * n + 1}], "count": Dim.DYNAMIC}
    shapes |= {"mode": None, "scale": None}
    program = latebind.export(nested, nested_arguments(), {"scale": torch.tensor(2.0)}, shapes)
    return latebind.package(program, folder / "nested.lbp")


def test_keywords_and_nested_structures(nested_package):
    run, scale = latebind.load(nested_package), torch.tensor(3.0)
    batch, pair, count, mode = nested_arguments(8, 11)
    expected = nested(batch, pair, count, mode, scale=scale)
    for result in (
        run(batch, pair, count, mode, scale=scale),
        run(batch, scale=scale, mode=mode, count=count, pair=pair),
    ):
        assert list(result) == list(expected)
        assert (type(result["pair"]), type(result[3][0])) == (Pair, Extremes)
        assert_close((vars(result["pair"]), result[3][0]), (vars(expected["pair"]), expected[3][0]))
        assert (result[3][1:], result["half"]) == ([None, "fast"], 0.5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scale": torch.tensor(1)}, ValueError, "'scale': expected dtype float32, but got int64"),
        ({"scale": torch.ones(1)}, ValueError, "'scale': expected rank 0, but got rank 1"),
        ({"scale": 2.0}, TypeError, "'scale': expected a tensor, but got float"),
        ({"scale": torch.ones((), device="meta")}, ValueError, "'scale': .* got a meta tensor"),
        ({"batch": {"rows": [torch.ones(3).to_sparse()]}}, ValueError, "expected a dense tensor"),
        ({"batch": {"rows": [torch.ones(9)]}}, ValueError, "'batch.rows.0': .* at most 8, but got 9"),
        ({"batch": {"rows": [torch.ones(1)]}}, ValueError, "'batch.rows.0': .* at least 2, but got 1"),
        ({"batch": {"rows": []}}, TypeError, "'batch.rows': expected 1 items, but got 0"),
        ({"batch": {"row": []}}, TypeError, "'batch': expected the keys"),
        (
            {"pair": Pair(torch.ones(3), torch.ones(6))},
            ValueError,
            "'pair.second': expected .* dimension 0 to be 7, to match .* of 'batch.rows.0', but got 6",
        ),
        ({"count": 1.5}, TypeError, "'count': expected an integer"),
        ({"mode": "slow"}, ValueError, "'mode': expected 'fast', which it was exported with"),
        ({"extra": 1}, TypeError, r"takes the arguments \(batch, pair, count, mode, \*, scale\)"),
    ],
)
def test_a_bad_argument_is_named(nested_package, changes, error, message):
    good = dict(
        zip(("batch", "pair", "count", "mode"), nested_arguments(), strict=True), scale=torch.ones(())
    )
    run = latebind.load(nested_package)
    with pytest.raises(error, match=message):
        run(**good | changes)
    run(**good)


def test_loading_needs_no_compiler_class_or_folder(nested_package, tmp_path):
    script = """
import sys, torch, latebind
def forbid(event, arguments):
    assert event not in ("subprocess.Popen", "pickle.find_class"), event
sys.addaudithook(forbid)
run, x = latebind.load(sys.argv[1]), torch.ones(2)
result = run({"rows": [x]}, {"first": x, "second": torch.ones(5)}, 4, "fast", scale=torch.tensor(2.0))
print(result["pair"].first.tolist(), result[3][0].high.item())
"""
    nowhere = dict.fromkeys(("PATH", "HOME", "TMPDIR", "LATEBIND_CACHE_DIR"), str(tmp_path))
    command = [sys.executable, "-c", script, nested_package]
    assert subprocess.check_output(command, env=os.environ | nowhere, cwd=tmp_path) == b"[3.0, 3.0] 3.0\n"
    assert not list(tmp_path.iterdir())


def test_state_belongs_to_each_load_and_mutations_reach_the_caller(ledger, eager_ledger):
    run, other = latebind.load(ledger), latebind.load(ledger)
    calls = [(torch.randn(n, 3), torch.randint(10, (n,))) for n in (0, 1, 50)]
    strided = [
        (torch.randn(3, 6).t(), torch.tensor([7]).expand(6)),
        (torch.randn(4, 6)[:, ::2], torch.arange(4)),
    ]
    assert_agrees(run, eager_ledger, calls + strided)
    assert other(*calls[0])[0] == 1


def test_outputs_alias_inputs_but_not_weights(ledger):
    run, totals, index = latebind.load(ledger), torch.zeros(2, 3), torch.tensor([1, 9])
    calls, _, table, count, view = run(totals, index)[:5]
    assert (view.data_ptr(), totals._version, count, type(count)) == (index.data_ptr(), 1, 1, int)
    calls += 100
    table += 100
    assert_close(run(totals, index)[:3:2], (torch.tensor(2), torch.tensor([2.0, 3, 4])))


def test_a_failed_call_changes_nothing(ledger):
    run, totals = latebind.load(ledger), torch.zeros(2, 3)
    with pytest.raises(IndexError):
        run(totals, torch.tensor([1, 10]))
    with pytest.raises(ValueError, match="'totals': expected the size of dimension 1 to be 3, but got 4"):
        run(torch.zeros(2, 4), torch.tensor([1, 2]))
    with pytest.raises(ValueError, match=r"'totals': expected memory of its own.*expanded"):
        run(totals[:1].expand(2, 3), torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="overlaps 'index'"):
        run(totals, totals.view(-1)[2:].view(torch.int64))
    assert not totals.any()
    assert run(totals, torch.tensor([1, 2]))[0] == 1


def test_threads_share_a_package_and_a_fork_keeps_it(ledger):
    run, index = latebind.load(ledger), torch.ones(90_000, dtype=torch.int64)

    def count(_=None):
        return int(run(torch.empty(len(index), 3), index)[0])

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(count, range(40))) == list(range(1, 41))
    count()
    if not (child := os.fork()):
        os._exit(count())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42


def test_a_loaded_package_outlives_its_file_and_is_not_taken_for_the_next(ledger, detector, tmp_path):
    path = tmp_path / "model.lbp"
    for _ in range(2):
        first = latebind.load(shutil.copy(ledger, path))
        second = latebind.load(shutil.copy(detector, path))
        path.unlink()
        assert first(torch.zeros(1, 3), torch.tensor([5]))[3] == 1
        assert len(second(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1, 3))["boxes"]) == 1
        del first, second


def test_jagged_tensors_cross_as_values_and_offsets(tmp_path):
    def centre(items):
        return items * 2, items.sum(dim=1)

    def batch(*lengths):
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        return (torch.nested.nested_tensor_from_jagged(torch.randn(sum(lengths), 2), offsets),)

    run = latebind.load(latebind.package(latebind.export(centre, batch(2, 3, 1)), tmp_path / "jagged.lbp"))
    assert [each["name"] for each in run.signature["inputs"]] == ["items.values", "items.offsets"]
    assert_agrees(run, centre, [batch(1), batch(4, 0, 9, 1)])
    items = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], layout=torch.jagged)
    assert run(items)[0].shape == items.shape
    assert_close(run(items)[0].to_padded_tensor(0), centre(items)[0].to_padded_tensor(0))
    with pytest.raises(TypeError, match="'items': expected a jagged nested tensor"):
        run(torch.ones(2, 2, 2))


def test_xnnpack_is_bundled_only_where_it_is_used(ledger):
    assert container.read(ledger).manifest["libraries"] == []
