"""Generated code, the runtime's kernels and the Python host, under AddressSanitizer and UBSan."""

import os
import platform
import subprocess
import sys
from pathlib import Path

SEEDS = int(os.environ.get("LATEBIND_TEST_SANITIZED_PROGRAMS", "4"))
# The sanitizer does not see the masked loads and stores of AVX, so this builds for the baseline.
FLAGS = (
    "-fsanitize=address,undefined -fno-sanitize-recover=all -O0 -Dalways_inline=unused"
    f" -march={'x86-64' if platform.machine() == 'x86_64' else 'armv8-a'}"
)


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def test_programs_run_cleanly_and_an_overflow_is_caught(tmp_path):
    environment = {
        **os.environ,
        "CXX": f"g++ {FLAGS}",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", "fuzz.sanitized", "100", str(SEEDS), tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "programs ran cleanly" in result.stdout, result.stderr[:6000]
    assert "heap-buffer-overflow" in result.stderr and "WRITE of size 4" in result.stderr
