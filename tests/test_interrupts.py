"""Ctrl-C stops a compiled loop that would never end, on every route that runs one from Python."""

import signal
import threading

import pytest
import torch

import latebind


def count_down(n):
    # It ends only for a number that is even and not negative.
    return torch.while_loop(lambda n: (n != 0).all(), lambda n: (n - 2,), (n,))[0]


def compiled(tmp_path):
    return torch.compile(count_down, backend="latebind", fullgraph=True)


def packaged(tmp_path):
    return latebind.load(
        latebind.package(latebind.export(count_down, (torch.tensor([4]),)), tmp_path / "m.lbp")
    )


def mobile(tmp_path):
    program = latebind.export(count_down, (torch.tensor([4]),))
    return latebind.load(latebind.to_executorch(program, tmp_path / "m.pte"))


@pytest.mark.parametrize("route", [compiled, packaged, mobile])
def test_ctrl_c_stops_a_loop_and_the_next_call_works(route, tmp_path):
    run = route(tmp_path)
    assert run(torch.tensor([6])).item() == 0
    # A timer of the system's, since a loop need not let another Python thread run.
    assert threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            run(torch.tensor([2**33]))  # It takes seconds at least, so a failure does not hang the tests.
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert run(torch.tensor([6])).item() == 0
