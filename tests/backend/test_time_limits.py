"""A program's own time limit never counts the time that compiling takes."""

import datetime
import time
import timeit
from time import perf_counter

import pytest
import torch
from capture.harness import run_in_eager
from torch.testing import assert_close

import latebind
from latebind._registration import Backend
from support import eager_warnings

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
ROWS = torch.tensor([[1.0, -2], [3, 4], [-5, -6]])
HOUR = 3600


def step(row):
    return row[row > 0].sum()


def announce():
    """A function that calls this cannot be one graph."""
    print("starting")


def compares_directly(rows):
    announce()
    total, start = 0, time.time()
    for row in rows:
        total = total + step(row)
        if time.time() - start > HOUR:
            break
    return total


def compares_a_variable(rows):
    announce()
    total = 0
    start = perf_counter()
    for row in rows:
        total = total + step(row)
        elapsed = perf_counter() - start
        left = HOUR - elapsed
        if left <= 0:
            break
    return total


def imports_its_clock(rows):
    from time import monotonic

    announce()
    deadline = monotonic() + HOUR
    total = step(rows[0])
    return total + step(rows[1]) if monotonic() < deadline else total


def reads_the_calendar(rows):
    deadline = datetime.datetime.now() + datetime.timedelta(seconds=HOUR)
    total = step(rows[0])
    return total + step(rows[1]) if datetime.datetime.now() < deadline else total


def only_measures(rows):
    start = timeit.default_timer()
    total = step(rows[rows.sum(1) > 0])
    only_measures.seconds = timeit.default_timer() - start
    return total


def counting_backend(graphs):
    def compile_graph(graph, *args, **kwargs):
        graphs.append(graph)
        return run_in_eager(graph, *args, **kwargs)

    return Backend(compile_graph)


@pytest.mark.parametrize(
    "function", [compares_directly, compares_a_variable, imports_its_clock, reads_the_calendar]
)
def test_nothing_is_compiled_under_a_time_limit(function):
    graphs = []
    fast = torch.compile(function, backend=counting_backend(graphs))
    with eager_warnings() as messages:
        assert_close([fast(ROWS), fast(-ROWS)], [function(ROWS), function(-ROWS)])
    (message,) = messages
    assert not graphs and "keeps a time limit" in message and function.__name__ in message


def test_the_caller_is_compiled_and_explain_lists_the_function():
    with eager_warnings():
        report = latebind.explain(lambda rows: compares_directly(rows.sin()), ROWS)
    (item,) = report.fallbacks
    assert item.name == "a function in eager" and report.graphs == 1


def test_a_step_that_is_compiled_by_itself_stays_compiled(monkeypatch):
    graphs, expected = [], compares_directly(ROWS)
    monkeypatch.setitem(globals(), "step", torch.compile(step, backend=counting_backend(graphs)))
    with eager_warnings():
        assert_close(torch.compile(compares_directly, backend=Backend(run_in_eager))(ROWS), expected)
    assert len(graphs) == 1


def test_a_function_that_only_measures_time_is_compiled():
    graphs = []
    assert_close(torch.compile(only_measures, backend=counting_backend(graphs))(ROWS), only_measures(ROWS))
    assert graphs


def sums_until(rows, seconds):
    total, start = torch.zeros(()), time.monotonic()
    for row in rows:
        total = total + step(row)
        if time.monotonic() - start > seconds:
            break
    return total


def test_a_function_that_can_be_one_graph_reads_its_clock_when_it_runs():
    fast = torch.compile(sums_until, backend="latebind", dynamic=False)
    assert [fast(ROWS, seconds).item() for seconds in (0.9, -1.0)] == [8, 1]
