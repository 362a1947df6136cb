import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_agrees_with_eager(seed):
    runpy.run_path(str(Path(__file__).with_name("fuzz.py")))["check_program"](seed)
