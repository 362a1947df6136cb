"""A seeded part of OpInfo. It has a process of its own, since importing OpInfo changes PyTorch's settings."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_chosen_operators_give_eagers_results(tmp_path):
    journal, tests = tmp_path / "journal", Path(__file__).parents[1]
    command = [sys.executable, "-m", "operators.opinfo", "--choose", "6", "--cap", "1", "--journal", journal]
    path = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    outcomes = [json.loads(line)["outcome"] for line in journal.read_text().splitlines()]
    assert outcomes.count("native") >= 6
