"""The line that a slow compilation shows."""

import io
import sys
import threading
import time

import pytest
import torch

from latebind import _cpu, _progress


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


def test_a_slow_compilation_shows_its_stage_and_then_erases_it(monkeypatch):
    terminal, load = Terminal(), _cpu.load
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_progress, "_REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(
        _cpu, "load", lambda *args: terminal.wait_for("latebind: building C++") or load(*args)
    )
    monkeypatch.setattr(sys, "stderr", terminal)
    assert torch.compile(lambda x: x[x > 0].sum(), backend="latebind")(torch.ones(3)) == 3
    assert terminal.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(("stream", "quiet_seconds"), [(Terminal, 60), (io.StringIO, 0)])
def test_nothing_is_shown_when_it_is_quick_or_not_on_a_terminal(stream, quiet_seconds, monkeypatch):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", stream())
    with pytest.raises(KeyError), _progress.stage("tracing"):
        time.sleep(0.05)
        raise KeyError
    assert sys.stderr.getvalue() == ""
    assert "latebind progress" not in [thread.name for thread in threading.enumerate()]
