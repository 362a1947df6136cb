"""Follows docs/mobile.md from its Python to its application, natively and for aarch64."""

import re
import subprocess
import sys
from pathlib import Path

GUIDE = (Path(__file__).parents[2] / "docs" / "mobile.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_guide(platform, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python")[0], {"__name__": "guide"})
    assert blocks("text")[0] in capsys.readouterr().err

    names = ("main.cpp", "CMakeLists.txt", "aarch64.cmake")
    for name, text in zip(names, [*blocks("cpp"), *blocks("cmake")], strict=True):
        Path(name).write_text(text)
    commands = blocks("sh")[platform.target == "aarch64"]
    if platform.target == "aarch64":  # The fixture has fetched the wheel already.
        commands = commands.partition("\n")[2]
        Path("arm").mkdir()
        Path("arm/executorch").symlink_to(platform.executorch)
    commands = commands.replace("$(python ", f"$({sys.executable} ")
    result = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True)
    assert result.stdout.endswith("class 0: 0\nclass 1: 1\nclass 2: 2\n"), result.stdout + result.stderr
