import pytest

from fuzz.legs import LEGS, run_batch
from fuzz.random_programs import Program


@pytest.mark.parametrize(("legs", "seeds"), [(LEGS, range(10)), (("torch.compile",), [11])])
def test_random_programs_agree_with_eager(legs, seeds, tmp_path):
    programs = [Program.from_seed(seed, most_steps=3) for seed in seeds]
    for program, outcome in zip(programs, run_batch(programs, tmp_path, legs), strict=True):
        assert not outcome.faults, "\n".join([str(program), *outcome.faults])
        assert set(outcome.calls) == set(legs)
