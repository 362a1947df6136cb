"""Two processes that talk through gloo over the loopback interface."""

import subprocess
import sys
from pathlib import Path


def test_compiled_ranks_agree_with_eager_ones(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path / "store"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("passed") == 8
