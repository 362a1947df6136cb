"""Export traces some code several times. The traces that it throws away have to be few, short and quiet."""

import logging

import pytest
import torch
from export.outcomes import assert_followed, export

import latebind


def is_small(x):
    if x.abs().sum() < 1:  # noqa: SIM103
        return True
    return False


def test_a_guess_does_not_keep_a_loop_going(capsys):
    def halve(x):
        while not is_small(x):
            print("step")
            x = x / 2
        return x

    export(halve)
    assert capsys.readouterr().out.count("step") < 15
    assert_followed(halve)


def test_an_error_of_a_shape_function_is_not_logged():
    logger, records = logging.getLogger("torch._subclasses.fake_tensor"), []
    logger.addHandler(handler := logging.Handler(logging.ERROR))
    handler.emit = records.append
    try:
        with pytest.raises(latebind.CaptureError, match="at least one tensor"):
            export(lambda x: x if x[0] > 0 else torch.cat([]))
    finally:
        logger.removeHandler(handler)
    assert not records


def nested(rows, count, depth):
    if not depth:
        print("innermost")
        return torch.cat([rows, rows[-1:] + 1])
    for _ in range(count):
        rows = nested(rows, count, depth - 1)
    return rows


def test_nested_loops_cost_the_square_of_their_depth(capsys):
    def traces(depth):
        export(lambda x: nested(x.sum()[None], (x > 2).sum(), depth))
        return capsys.readouterr().out.count("innermost")

    assert traces(6) < 5 * traces(3)  # With three passes for each loop, it would be 27 times.
    assert_followed(lambda x: nested(x.sum()[None], (x > 2).sum(), 4))
