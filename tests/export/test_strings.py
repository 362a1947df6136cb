"""A string made from data can be shown, or be a key. Its text is never read as a symbol's name."""

import json
import logging
import re
import warnings

import pytest
import torch
from export.outcomes import assert_followed, assert_refused

LOG = logging.getLogger(__name__)
SCALES = {f"k{n}": n + 0.5 for n in range(6)}


def count(x):
    return (x > 0).sum().item()


def label(n):
    return f"k{n}"


def logs(x):
    n = count(x)
    print("found", n, f"of {len(x)}, with a sum of {x.sum():.2f}", x.shape)
    LOG.warning("%s found in %s", n, x.shape)
    message = f"{n} found"
    message += " so far: " + label(n)
    LOG.warning(message)
    with torch.profiler.record_function(f"step {n}"):
        return x + n


def logs_in_a_branch(x):
    if (n := count(x)) > 1:
        with warnings.catch_warnings(action="ignore"):
            warnings.warn(f"{n} found, {x.mean().item():.3f} on average, in " + str(x.shape), stacklevel=1)
        LOG.warning("%d found" % n)  # noqa: UP031
        x = x * 2
    return x


def raises(x):
    if (n := count(x)) == 1:
        message = "only {} found".format(n)  # noqa: UP032
        raise ValueError(message)
    return x


@pytest.mark.parametrize("function", [logs, logs_in_a_branch, raises])
def test_it_can_be_shown(function):
    assert_followed(function)


KEYS = [
    lambda x: x * SCALES["k{}".format(count(x))],  # noqa: UP032
    lambda x: x * SCALES["k%d" % count(x)],  # noqa: UP031
    lambda x: x * SCALES["k" + str(count(x))],
    lambda x: x * SCALES["".join(["k", repr(count(x))])],
    lambda x: x * SCALES[label(count(x))],
]


@pytest.mark.parametrize("function", KEYS)
def test_it_can_be_a_key(function):
    assert_followed(function)


USES = [
    lambda x: x * len(str(count(x))),
    lambda x: x * len(f"{x.sum():.1f}"),
    lambda x: x * len(str(x.shape)),
    lambda x: x * len(repr(x)),
    lambda x: x * len(str(x.tolist())),
    lambda x: x * len(json.dumps({"n": f"{count(x)}"})),
    lambda x: x * len("%5.1f" % x.sum().item()),  # noqa: UP031
    lambda x: x * len(",".join(map(str, x.shape))),
    lambda x: x * (str(count(x) > 1) == "True"),
    lambda x: x * (hash(label(count(x))) == hash("k3")),
    lambda x: x * (label(count(x)) in "k3 k4"),
    lambda x: x * (label(count(x)) < "k3"),
    lambda x: x * label(count(x)).endswith("3"),
    lambda x: x * bool(re.match("k3", label(count(x)))),
    lambda x: x * int(str(count(x))[0]),
    lambda x: x * SCALES.get(label(count(x)), 1.0),
    lambda x: (x, label(count(x))),
    lambda x: {label(count(x)): x},
]


@pytest.mark.parametrize("function", USES)
def test_any_other_use_is_refused(function):
    assert_refused(function, "string that depends on data|StringFromData")
