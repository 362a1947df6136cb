"""A clock is read when the program runs."""

import datetime
import functools
import gc
import logging
import time
import timeit
from time import monotonic

import pytest
import torch
from export.harness import Lowered, count_nodes, reloaded

import latebind
from latebind import _triton
from latebind._export.flatten import flatten_program
from latebind._pipeline import plan
from latebind._tracer.operators import READ_CLOCK
from latebind.lowering.frontend import fallbacks

X = torch.ones(2)


def with_default(clock=time.time):
    return clock()


def with_keyword(*, clock=time.time):
    return clock()


class Timer:
    clock = time.perf_counter

    def __init__(self):
        self.own = time.monotonic


def reader_of(clock):
    return lambda: clock()


READS = {
    "time": lambda: time.time(),
    "time_ns": lambda: time.time_ns(),
    "monotonic_ns": lambda: time.monotonic_ns(),
    "perf_counter_ns": lambda: time.perf_counter_ns(),
    "imported": lambda: monotonic(),
    "timeit": lambda: timeit.default_timer(),
    "default": with_default,
    "keyword": with_keyword,
    "class": lambda: Timer().clock(),
    "attribute": lambda timer=Timer(): timer.own(),  # noqa: B008
    "closure": reader_of(time.time),
    "partial": functools.partial(time.time),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_lies_between_those_around_the_call(read):
    program = latebind.export(lambda x: read(), (X,))
    for run in (program.module(), Lowered(program)):
        assert read() <= run(X) <= read()
    assert (type(monotonic), type(Timer.clock)) == (type(len), type(len))


def test_a_clock_in_a_tuple_is_refused():
    clocks = (time.time,)
    with pytest.raises(latebind.CaptureError, match=r"`time\.time` in a tuple"):
        latebind.export(lambda x: x * clocks[0](), (X,), check=False)


def test_a_callback_of_the_garbage_collector_is_not_traced():
    times, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda *_: times.append(time.perf_counter()))
    gc.set_threshold(100, 10**6, 10**6)
    try:
        latebind.export(lambda x: x[x > 0].sum(), (X,))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert {type(each) for each in times} == {float} and gc.isenabled()


def test_a_gpu_leaves_a_clock_to_aten():
    flat = flatten_program(latebind.export(lambda x: x * time.time(), (X,)))
    (reason,) = fallbacks.listed(plan(flat.graph, (), _triton.target_for(X.device)))
    assert "cannot read a clock" in reason


def waits(x):
    start, steps = time.monotonic(), 0
    while time.monotonic() - start < 0.02:
        steps += 1
    return x * steps, time.monotonic() - start, time.time_ns()


@pytest.mark.parametrize("route", ["pt2", "lbp", pytest.param("pte", marks=pytest.mark.slow)])
def test_a_loop_reads_at_each_step(route, tmp_path):
    program = latebind.export(waits, (X,))
    if route == "pt2":
        run = reloaded(program).module()
    else:
        write = latebind.package if route == "lbp" else latebind.to_executorch
        run = latebind.load(write(program, tmp_path / f"model.{route}"))
    before = time.time_ns()
    _, elapsed, end = run(X)
    assert 0.02 <= elapsed <= (end - before) / 1e9 + 1e-3
    assert end <= time.time_ns()


def test_a_time_that_is_only_shown_is_not_in_the_program():
    def model(x):
        start = time.perf_counter()
        logging.getLogger(__name__).debug("at %s, %s", datetime.datetime.now(), time.strftime("%H"))
        print(f"{time.perf_counter() - start:.3f} s", time.ctime(time.time()))
        return x * 2

    program = latebind.export(model, (X,))
    assert count_nodes(program, READ_CLOCK) == 0
    assert torch.equal(program.module()(X), X * 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda: datetime.datetime.now().timestamp(),
        lambda: datetime.date.today().day,
        lambda: time.process_time(),
        lambda: time.localtime().tm_hour,
        lambda: 1 if datetime.datetime.now().hour < 12 else 2,
        lambda: float(f"{time.time():.1f}"),
    ],
)
def test_a_time_that_cannot_be_followed_is_refused(read):
    with pytest.raises(latebind.CaptureError, match=r"test_clocks\.py"):
        latebind.export(lambda x: x * read(), (X,), check=False)
    assert isinstance(datetime.datetime.now(), datetime.datetime)
