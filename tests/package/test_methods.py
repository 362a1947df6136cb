"""Several methods on one model's weights and state, in any number of contexts."""

import copy
import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from export.harness import reloaded
from export.test_resized_state import Leftover
from torch.export import Dim
from torch.testing import assert_close

import latebind
from latebind._cli import main
from latebind._package.files import read
from support import assert_agrees

ROWS = ({0: Dim("rows", max=50)},)


class Listener(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([2.0, 3.0]), requires_grad=False)
        self.register_buffer("calls", torch.zeros(()))
        self.heard, self.last = torch.zeros(0, 2), torch.zeros(2)

    def count(self, x):
        return self.calls * 100 + len(self.heard), self.heard, self.last * self.scale

    def listen(self, x):
        self.calls += 1
        self.heard = torch.cat([self.heard, x * self.scale])
        self.last = x[0]  # It fails for no rows, after the other changes.
        return self.calls

    def forget(self, x):
        self.heard = torch.zeros(0, 2)

    def draw(self, x):
        return torch.rand(())

    def spin(self, x):
        self.calls += 1
        self.heard = torch.cat([self.heard, x])
        steps = torch.zeros(())
        while x.sum() > 0 or steps < 2:
            steps = steps + 1
        return steps


def programs_of(model, *names):
    example = (-torch.ones(3, 2),)
    return {name: latebind.export(getattr(model, name), example, dynamic_shapes=ROWS) for name in names}


@pytest.fixture(scope="module")
def programs():
    programs = programs_of(Listener(), "count", "listen", "forget", "draw", "spin")
    return programs | {"listen": reloaded(programs["listen"])}


@pytest.fixture(scope="module")
def listener(programs, folder):
    return latebind.package(programs, folder / "listener.lbp")


@pytest.fixture(scope="module", params=["package", "pte"])
def either(request, programs, listener, folder):
    return (
        listener if request.param == "package" else latebind.to_executorch(programs, folder / "listener.pte")
    )


def test_methods_see_each_others_changes(either):
    run, model = latebind.load(either), Listener()
    for name, rows in [("listen", 3), ("listen", 1), ("forget", 0), ("listen", 40), ("listen", 2)]:
        x = torch.randn(rows, 2)
        assert_close(getattr(run, name)(x), getattr(model, name)(x))
        assert_close(run.count(x), model.count(x))
    assert_close(run(x), model.count(x))


def test_a_failed_call_leaves_resized_state_as_it_was(either):
    run, x = latebind.load(either), torch.randn(2, 2)
    run.listen(x)
    before = run.count(x)
    with pytest.raises(RuntimeError, match="last = x"):
        run.listen(x[:0])
    assert_close(run.count(x), before)


def test_contexts_have_state_of_their_own_and_outlive_the_load(either):
    run, x = latebind.load(either), torch.ones(2, 2)
    run.listen(x)
    first, second = run.context(), run.context().context()
    first.listen(x), first.listen(x)
    assert [each(x)[0].item() for each in (run, first, second)] == [102, 204, 0]
    first.reset()
    assert_close(first(x), Listener().count(x))
    assert run(x)[0] == 102
    with pytest.raises(TypeError, match="has state"):
        copy.copy(first)
    listen = second.listen
    del run, first, second
    gc.collect()
    assert listen(x) == 1


def test_another_thread_cancels_a_call(either):
    run, x = latebind.load(either), torch.ones(1, 2)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run.spin, x)
        while wait([call], timeout=0.01).not_done:
            run.cancel()
    with pytest.raises(RuntimeError, match="the call was interrupted"):
        call.result()
    run.cancel()
    assert run(x)[0] == 0
    assert run.spin(-x) == 2


def test_methods_and_contexts_from_c(listener, build_c):
    program = build_c(Path(__file__).with_name("check_contexts.c"))
    assert subprocess.run([program, listener], timeout=60).returncode == 0


def test_a_weight_is_stored_once_and_inspect_lists_each_method(either, capsys):
    file = read(either)
    weights = [*file.manifest["weights"], *file.manifest["methods"][0]["weights"]]
    first, second = (each["data"] for each in weights if each["name"] == "scale")
    assert first == second
    assert main(["inspect", str(either)]) == 0
    printed = capsys.readouterr().out
    assert "method     listen\n" in printed
    assert ": float32[?, 2]" in printed


def test_only_resized_state_needs_format_version_2(listener, ledger):
    assert (read(listener).version, read(ledger).version) == (2, 1)


def test_resized_state_and_contexts_in_a_pte(folder):
    calls = [(torch.randn(n),) for n in (5, 0, 1, 40, 2)]
    program = latebind.export(Leftover(), calls[0], dynamic_shapes=ROWS)
    run = latebind.load(latebind.to_executorch(program, folder / "leftover.pte"))
    assert_agrees(run, Leftover(), [*calls, (torch.ones(1),), (torch.ones(3),)])
    assert_agrees(run.context(), Leftover(), calls)
    run.reset()
    assert_agrees(run, Leftover(), calls)
    with pytest.raises(NotImplementedError, match="cannot be cancelled"):
        run.cancel()


class Tangled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.rows, self.note = torch.zeros(4), torch.ones(1, 2), torch.zeros(2)
        self.part = self.whole[:2]
        self.first = self.second = torch.zeros(2)

    def forward(self, x):
        self.note = x.sum(0)

    def write(self, x):
        self.whole += 1
        self.first += 1
        self.rows = torch.cat([self.rows, x])

    def read_part(self, x):
        return self.part + 1

    def read_second(self, x):
        return self.second + 1

    def read_rows(self, x):
        return self.rows + 1

    def read_note(self, x):
        return self.note + 1


@pytest.mark.parametrize(
    ("reader", "words"),
    [
        ("read_part", "reads `self.part`, and would not see the change that 'write' makes"),
        ("read_second", "is at both `self.first` and `self.second`"),
    ],
)
def test_state_under_another_name_is_refused(reader, words, tmp_path):
    with pytest.raises(latebind.CompileError, match=words):
        latebind.package(programs_of(Tangled(), "write", reader), tmp_path / "a.lbp")


def test_a_size_that_only_one_method_leaves_open_is_refused(tmp_path):
    model = Tangled()
    model.second = model.second.clone()
    with pytest.raises(latebind.CompileError, match=r"`self.rows`.*takes as fixed"):
        latebind.package(programs_of(model, "write", "read_rows"), tmp_path / "a.lbp")


def test_a_change_that_one_program_dropped_is_refused(tmp_path):
    model = Tangled()
    with pytest.warns(UserWarning, match="changes `note`"):
        programs = {"forward": latebind.export(model, (torch.ones(1, 2),))}
    with pytest.raises(latebind.CompileError, match=r"reads `self\.note`"):
        latebind.package(programs | programs_of(model, "read_note"), tmp_path / "a.lbp")


def test_programs_with_state_must_be_from_one_unchanged_model(tmp_path):
    model, other, x = Listener(), Listener(), torch.ones(1, 2)
    programs = programs_of(model, "listen")
    for stranger in (programs_of(other, "count"), {"count": latebind.export(lambda x: model.count(x), (x,))}):
        with pytest.raises(latebind.CompileError, match="not exported from the same model"):
            latebind.package(programs | stranger, tmp_path / "a.lbp")
    model.calls += 1
    with pytest.raises(latebind.CompileError, match="other values when each was exported"):
        latebind.package(programs | programs_of(model, "count"), tmp_path / "a.lbp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["reset", "_run", "two words", 3])
def test_a_bad_name_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="cannot name a method"):
        latebind.package({name: None}, tmp_path / "a.lbp")
