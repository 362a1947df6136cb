"""What cannot be one graph breaks it, does once what eager does once, and is reported."""

import logging
import random
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from whole_frame.harness import Compiled, check, signed

import latebind
from latebind._whole_frame import compiling
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.printer import program_text

LOG = logging.getLogger("whole_frame")
INPUTS = (torch.ones(3), -torch.ones(3), torch.ones(3))


@pytest.fixture
def logged(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = lambda record: records.append((record.getMessage(), record.levelname, record.lineno))
    monkeypatch.setattr(LOG, "handlers", [handler])
    return records


@torch.compiler.disable
def in_eager(x):
    return x + 1


def doing(effect):
    def program(x):
        if x.sum() > 0:
            x = x * 2
            effect(x)
        return x.sin()

    return program


EFFECTS = {
    "calls `print`": lambda x: print("positive"),
    "logs a message that is not plain text": lambda x: LOG.warning(f"{len(x[x > 0])} are positive"),
    "calls `random.random`": lambda x: random.random(),
    "asks for a graph break": in_eager,
    "seeds PyTorch's generator": lambda x: torch.default_generator.manual_seed(5),
}


@pytest.mark.parametrize("deed", EFFECTS)
def test_an_effect_happens_as_often_as_in_eager(deed, capsys, logged):
    def observed(function):
        random.seed(0)
        torch.manual_seed(0)
        logged.clear()
        results = [function(x).tolist() for x in INPUTS]
        return results, capsys.readouterr().out, logged.copy(), random.random(), torch.initial_seed()

    program = doing(EFFECTS[deed])
    (results, *effects), (expected, *expected_effects) = (
        observed(Compiled(program, fullgraph=False)),
        observed(program),
    )
    torch.testing.assert_close(results, expected)
    assert effects == expected_effects
    torch._dynamo.reset()
    with pytest.raises(latebind.CaptureError, match=deed):
        Compiled(program)(INPUTS[0])


def test_a_fixed_message_is_logged_as_often_as_in_eager(logged):
    def program(x):
        for value in x[x > 0]:
            if value > 2:
                LOG.warning("a value is above %d", 2)
        LOG.error("done")
        if x.sum() > 100:
            message = f"{len(x[x > 0])} values are too many"
            raise ValueError(message)
        return x * 2

    compiled = Compiled(program)
    for x in (torch.tensor([3.0, 1, 5]), -torch.ones(3)):
        program(x)
        expected = logged.copy()
        logged.clear()
        compiled(x)
        assert logged == expected
        logged.clear()


def test_a_write_to_a_file_is_not_repeated(tmp_path):
    with (tmp_path / "log").open("w") as file:
        compiled = Compiled(doing(lambda x: file.write("x")), fullgraph=False)
        for x in INPUTS:
            compiled(x)
    assert (tmp_path / "log").read_text() == "xx"


@pytest.mark.parametrize(
    "save",
    [
        lambda x, path: path.write_text("x"),
        lambda x, path: torch.save(torch.ones(1), path),
        lambda x, path: path.mkdir(),
    ],
)
def test_nor_is_one_that_pythons_library_makes_on_a_path_that_does_not_run(save, tmp_path):
    Compiled(doing(lambda x: save(x, tmp_path / "saved")), fullgraph=False)(INPUTS[1])
    assert not (tmp_path / "saved").exists()


def noisy_experts(x, weights):
    total: torch.Tensor = torch.zeros_like(x)
    seen = []
    for expert in x.argmax(1).unique():
        print("expert")
        scaled = (x @ weights[expert]).tanh()
        total = total + scaled * 2
        seen.append(total)
        if total.sum() > 20:
            break
        if total.sum() < -20:
            return -total, len(seen)
    else:
        total = total.cos()
    return total, len(seen)


def test_the_body_of_a_loop_that_stays_in_python_is_compiled(capsys):
    compiled = Compiled(noisy_experts, fullgraph=False)
    x = torch.eye(3).repeat(2, 1)
    for weights in (torch.randn(3, 3, 3) / 10, torch.ones(3, 3, 3) * 9, torch.ones(3, 3, 3) * -9):
        expected, printed = noisy_experts(x, weights), capsys.readouterr().out
        torch.testing.assert_close(compiled(x, weights), expected)
        assert capsys.readouterr().out == printed
    assert "tanh" in "".join(map(program_text, compiled.programs))
    graphs = compiled.graphs
    compiled(x, torch.randn(3, 3, 3) / 10)
    assert compiled.graphs == graphs


class Scaling(torch.nn.Module):
    def forward(self, x):
        return x * 2


class Chatty(Scaling):
    def forward(self, x, *more, limit=1.0, **options):
        global CALLS
        CALLS = 0
        while x.abs().max() < limit:
            print("again")
            x = super().forward(x) + more[0] + options["shift"]
            CALLS += 1
        return x, CALLS


def test_such_a_loop_keeps_its_functions_arguments_globals_and_super():
    model, x = Chatty(), torch.full((3,), 0.1)
    compiled = Compiled(model, fullgraph=False)
    torch.testing.assert_close(
        compiled(x, 0.5, limit=20.0, shift=0.25), model(x, 0.5, limit=20.0, shift=0.25)
    )
    assert compiled.graphs


def test_a_decision_after_another_break_is_compiled_if_a_function_of_its_own_makes_it():
    def clipped(x):
        return x / x.norm() if x.norm() > 1 else x

    def program(x):
        return clipped(in_eager(x * 2) * 3) + 1

    compiled = Compiled(program, fullgraph=False)
    for x in (torch.ones(3), torch.full((3,), -0.5)):
        torch.testing.assert_close(compiled(x), program(x))
    assert compiled.graphs == 2
    assert compiled.ops(ir.If)


class Rejected(Exception):
    pass


def test_an_error_in_a_path_is_eagers_own_and_follows_its_writes():
    def checked(x, notes):
        notes["last"] = x * 2
        if (x < 0).any():
            raise Rejected(f"the least is {x.min().item()}")
        return x.sqrt()

    compiled, notes = Compiled(checked), {"last": torch.zeros(2)}
    assert compiled(torch.ones(2), notes).tolist() == [1, 1]
    with pytest.raises(Rejected, match=r"^the least is -1\.0$"):
        compiled(-torch.ones(2), notes)
    assert notes["last"].tolist() == [-2, -2]


@pytest.mark.parametrize("kind", [ValueError, Rejected])
def test_an_error_keeps_its_class_in_a_function_that_writes_in_place(kind):
    def checked(x):
        if (x < 0).any():
            raise kind("negative")
        return x.add_(1)

    compiled = Compiled(checked, fullgraph=kind is ValueError)
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(kind, match="negative"):
        compiled(-torch.ones(2))


def test_a_handler_still_catches_its_error():
    def careful(x):
        if x.sum() > 0:
            try:
                return x[x > 5].max()
            except RuntimeError:
                return x.sum()
        return x.min()

    compiled = Compiled(careful, fullgraph=False)
    for x in (torch.ones(3), torch.full((3,), 7.0)):
        torch.testing.assert_close(compiled(x), careful(x))


def test_a_wrapper_and_its_function_are_not_both_traced_in_vain():
    program = doing(EFFECTS["calls `print`"])

    def outer(x):
        return program(x + 1)

    with mock.patch.object(compiling, "trace_frame", wraps=compiling.trace_frame) as trace:
        torch.testing.assert_close(Compiled(outer, fullgraph=False)(INPUTS[0]), outer(INPUTS[0]))
    assert [call.args[0].function.__name__ for call in trace.call_args_list] == ["outer"]


def test_a_long_loop_over_an_input_is_not_unrolled():
    def running(x):
        total = x[0] * 0
        for row in x:
            total = total + row if row.sum() > 0 else total * 0.5
        return total

    compiled = check(running, signed(40, 50), dynamic=None)
    assert len(compiled.ops(ir.Loop)) == 2  # forward and backward


def test_explain_the_counter_and_the_log_show_a_break():
    program, records = doing(EFFECTS["calls `print`"]), []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    counters.clear()
    torch._logging.set_logs(graph_breaks=True)
    logging.getLogger("torch._dynamo").addHandler(handler)
    try:
        explanation = latebind.explain(program, INPUTS[0])
    finally:
        logging.getLogger("torch._dynamo").removeHandler(handler)
        torch._logging.set_logs()
    first = explanation.graph_breaks[0]
    assert first.location == f"test_breaks.py:{program.__code__.co_firstlineno + 1}"
    assert "calls `print`" in first.detail
    assert first.detail in str(explanation)
    assert any("Data-dependent" in reason for reason in counters["graph_break"])
    assert any("calls `print`" in message for message in records)
