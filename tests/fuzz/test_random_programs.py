import pytest
from fuzz.compare import check_program


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_agrees_with_eager(seed):
    check_program(seed)
