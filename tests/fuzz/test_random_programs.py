import pytest

from fuzz import __main__ as command
from fuzz.legs import ExportTrial, run_batch
from fuzz.python_programs import PythonProgram

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "legs", "seeds"),
    [
        ("tensors", ("interpreter", "cpu", "triton"), range(4)),
        ("gradients", ("interpreter", "cpu"), range(3)),
        ("python", ("module", "interpreter", "cpu"), range(8)),
        ("compiled", ("interpreter",), range(4)),
        ("rows", ("interpreter",), range(6)),
        pytest.param("rows", ("interpreter", "cpu", "triton"), range(6, 14), marks=slow),
        pytest.param("row_gradients", ("interpreter", "cpu"), range(4), marks=slow),
        pytest.param("compiled", ("interpreter", "cpu"), range(4, 12), marks=slow),
        pytest.param("tensors", ("interpreter", "cpu", "triton"), range(4, 20), marks=slow),
        pytest.param("tensors", ("torch.compile",), [11], marks=slow),
        pytest.param("gradients", ("interpreter", "cpu"), range(9, 20), marks=slow),
        pytest.param("python", ("module", "interpreter", "cpu"), range(8, 16), marks=slow),
    ],
    ids=str,
)
def test_random_programs_agree_with_eager(kind, legs, seeds, tmp_path):
    programs = [command.program_for(seed, 3, kind) for seed in seeds]
    outcomes = list(run_batch(programs, tmp_path, legs))
    for program, outcome in zip(programs, outcomes, strict=True):
        assert not outcome.faults, "\n".join([str(program), *outcome.faults])
    right = [outcome for outcome in outcomes if outcome.verdict == "right"]
    assert all(set(outcome.calls) == set(legs) for outcome in right)
    # Export may refuse a Python program, but refusing them all would test nothing.
    assert len(right) >= len(programs) * (0.5 if kind in ("python", "compiled") else 1)


def model(line):
    return PythonProgram(0, f"class Model(Stateful):\n    def forward(self, x, y):\n        {line}")


def test_a_refusal_is_no_fault(tmp_path):
    [outcome] = run_batch([model("return {int(x.sum()): x}")], tmp_path, ["interpreter"])
    assert outcome.verdict == "refused"


@pytest.mark.parametrize(("run", "verdict"), [(lambda x, y: x + 2, "wrong"), (lambda x, y: x[99], "crashed")])
def test_a_difference_from_eager_is_a_fault(run, verdict, tmp_path):
    trial = ExportTrial(model("return x + 1"), tmp_path)
    trial.compare("interpreter", run, ["ordinary"])
    assert trial.outcome.verdict == verdict
