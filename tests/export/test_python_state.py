"""A write to Python state under a decision on data is followed or refused, whatever holds the state."""

import array
import collections
import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import io
import logging
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from export.outcomes import assert_followed, assert_refused, export

import latebind


class Settings:
    scale = 1.0
    table = {"scale": 1.0}  # noqa: RUF012

    @classmethod
    def set(cls, value):
        cls.table["scale"] = value


class Slotted:
    __slots__ = ("scale",)


@dataclasses.dataclass
class Track:
    hits: int = 0


SETTINGS, SLOTTED, SCALE, LOCAL = Settings(), Slotted(), 1.0, threading.local()
NESTED, QUEUE, ARRAY = {"a": [types.SimpleNamespace(scale=1.0)]}, collections.deque([1.0]), np.ones(1)
OBJECTS, TENSOR, REFERENCE = np.array([1.0], dtype=object), torch.ones(1), weakref.ref(SETTINGS)
OTHER = types.ModuleType("other_settings")
exec("scale = 1.0\nbox = [1.0]\ndef put(value):\n global scale\n scale = value", vars(OTHER))
VARIABLE, HASH, TEXT = contextvars.ContextVar("scale", default=1.0), hashlib.md5(), io.StringIO()
BYTES, NUMBERS, SEEN, LISTED = bytearray(1), array.array("d", [1.0]), set(), []


def set_global(value):
    global SCALE
    SCALE = value


def make_closure():
    scale = 1.0

    def put(value):
        nonlocal scale
        scale = value

    return put, lambda: scale


def remembers(value=None, box=[1.0]):  # noqa: B006
    box[0] = box[0] if value is None else value
    return box[0]


@functools.cache
def singleton():
    return Track()


def scaled_by(put, get):
    def model(x):
        put(1.0)
        if x.sum() > 0:
            put(2.0)
        return x * get()

    return model


def counted_by(put, get):
    def model(x):
        put(1.0)
        for _ in x[x > 0]:
            put(get() + 1)
        return x * get()

    return model


def attribute(owner):
    return lambda value: setattr(owner(), "scale", value), lambda: owner().scale


def item(owner):
    return lambda value: owner().__setitem__(0, value), lambda: owner()[0]


FOLLOWED = {
    "global": (set_global, lambda: SCALE),
    "globals()": (lambda value: globals().update(SCALE=value), lambda: SCALE),
    "global object": attribute(lambda: SETTINGS),
    "class": attribute(lambda: Settings),
    "class of an object": attribute(lambda: type(SETTINGS)),
    "class's dict": (SETTINGS.set, lambda: Settings.table["scale"]),
    "slot": attribute(lambda: SLOTTED),
    "nested": attribute(lambda: NESTED["a"][0]),
    "function attribute": attribute(lambda: set_global),
    "tensor attribute": attribute(lambda: TENSOR),
    "thread-local": attribute(lambda: LOCAL),
    "weak reference": attribute(lambda: REFERENCE()),
    "cached singleton": attribute(lambda: singleton()),
    "module attribute": attribute(lambda: OTHER),
    "module's function": (lambda value: OTHER.put(value), lambda: OTHER.scale),
    "module's list": item(lambda: OTHER.box),
    "sys.modules": attribute(lambda: sys.modules[__name__]),
    "deque": item(lambda: QUEUE),
    "array of objects": item(lambda: OBJECTS),
    "closure": make_closure(),
    "default argument": (remembers, remembers),
    "partial": (functools.partial(setattr, SETTINGS, "scale"), lambda: SETTINGS.scale),
}


@pytest.mark.parametrize("holder", FOLLOWED)
def test_a_write_in_a_branch_is_followed(holder):
    assert_followed(scaled_by(*FOLLOWED[holder]))


@pytest.mark.parametrize("holder", ["global", "class", "slot", "module's list"])
def test_a_write_in_a_loop_is_followed(holder):
    assert_followed(counted_by(*FOLLOWED[holder]))


REFUSED = {
    "ndarray": item(lambda: ARRAY),
    "view of an ndarray": item(lambda: ARRAY[:]),
    "array": item(lambda: NUMBERS),
    "bytearray": (lambda value: BYTES.append(int(value)), lambda: BYTES[-1]),
    "set": (lambda value: SEEN.add(value), lambda: len(SEEN)),
    "list": (lambda value: LISTED.append(value), lambda: LISTED[-1]),
    "ContextVar": (lambda value: VARIABLE.set(value), lambda: VARIABLE.get()),
    "StringIO": (lambda value: TEXT.write(str(value)), lambda: len(TEXT.getvalue())),
    "HASH": (lambda value: HASH.update(b"1"), lambda: HASH.digest()[0]),
}


@pytest.mark.parametrize("holder", REFUSED)
def test_a_write_that_cannot_be_followed_is_refused(holder):
    assert_refused(scaled_by(*REFUSED[holder]), "in a branch or a loop on data|entries depend on data")
    assert (ARRAY[0], NUMBERS[0], BYTES, SEEN, LISTED) == (1, 1, b"\0", set(), [])


# Objects that data chose


def reads_chosen(x):
    tracks = [Track(1), Track(2)]
    best = tracks[int((x > 2).any())]
    return x * best.hits


def replaces_then_writes(x):
    state = {"total": x.sum()}
    if x.sum() > 0:
        state = {"total": x.sum() * 2}
    state["total"] = state["total"] + 1
    return state["total"]


def two_names_on_every_path(x):
    if x.sum() > 0:
        first = second = Track(1)
    else:
        first = second = Track(2)
    first.hits += 1
    return x * second.hits


def identity_of_tensors(x):
    y = z = x
    if x.sum() > 0:
        y = x * 2
    if x.sum() > 2:
        z = y
    return x + (1 if y is x else 0) + (2 if z is not y else 0)


def doubled_if_positive(x):
    return x * 2 if x.sum() > 0 else x


def identity_in_a_caller(x):
    return x + (doubled_if_positive(x) is x)


def writes_or_replaces(x):
    track = Track(1)
    if x.sum() > 0:
        track.hits += 1
    else:
        track = Track(7)
    return x * track.hits


def writes_inside_what_is_chosen(x):
    inner = {"total": x.sum()}
    if x.sum() > 0:
        inner["total"] = x.sum() * 2
        outer = (inner,)
    else:
        outer = ({"total": x.sum() + 1},)
    return outer[0]["total"]


def adds_a_key_then_chooses(x):
    state = {}
    if x.sum() > 0:
        state["total"] = x.sum() * 2
        chosen = state
    else:
        state["total"] = x.sum() * 3
        chosen = {"total": x.sum() + 1}
    return chosen["total"] + state["total"]


def writes_then_chooses_a_longer_list(x):
    shared = other_name = [1]
    if x.sum() > 0:
        shared[0] = 4
        chosen = shared
    else:
        chosen = [2, 3]
    return x * sum(chosen) + other_name[0]


@pytest.mark.parametrize(
    "function",
    [
        *(reads_chosen, replaces_then_writes, two_names_on_every_path, identity_of_tensors),
        *(identity_in_a_caller, writes_or_replaces, writes_inside_what_is_chosen, adds_a_key_then_chooses),
        writes_then_chooses_a_longer_list,
    ],
)
def test_a_chosen_object_is_followed(function):
    assert_followed(function)


def writes_chosen(x):
    tracks = [Track(), Track()]
    tracks[int((x > 2).any())].hits += 1
    return x * tracks[0].hits


def writes_original(x):
    first, second = [1], [2]
    chosen = first if x.sum() > 0 else second
    first[0] = 5
    return x * chosen[0]


def writes_the_best(x):
    best = tracks = [Track(1), Track(2)]
    best = tracks[0]
    for _ in x[x > 2]:
        best = tracks[1]
    best.hits = 0
    return x * tracks[0].hits


def two_names_on_one_path(x):
    if x.sum() > 0:
        first = second = Track(1)
    else:
        first, second = Track(2), Track(3)
    first.hits += 1
    return x * second.hits


def bump(track, x):
    if x.sum() > 0:
        track = Track(5)
    track.hits += 1


def writes_an_argument(x):
    track = Track()
    bump(track, x)
    return x * track.hits


@pytest.mark.parametrize(
    "function", [writes_chosen, writes_original, writes_the_best, two_names_on_one_path, writes_an_argument]
)
def test_a_write_to_a_chosen_object_is_refused(function):
    assert_refused(function, "that data chose")


def identity_after_a_loop(x):
    y = x
    for value in x[x > 0]:
        y = y + value
    return x + (y is x)


def id_of_a_chosen_tensor(x):
    return x + (id(doubled_if_positive(x)) == id(x))


def identity_of_a_chosen_object(x):
    first, second = Track(1), Track(2)
    return x + ((first if x.sum() > 0 else second) is first)


@pytest.mark.parametrize(
    "function", [identity_after_a_loop, id_of_a_chosen_tensor, identity_of_a_chosen_object]
)
def test_an_identity_that_cannot_be_followed_is_refused(function):
    assert_refused(function, "test of identity")


# Caches and logging

WARNED, TABLES, LAZY = set(), {}, None
LOG = logging.getLogger(__name__)


def warn_once(message):
    if message in WARNED:
        return
    WARNED.add(message)
    LOG.debug(message)


def table(size):
    if size not in TABLES:
        TABLES[size] = torch.arange(size)
    return TABLES[size]


def lazy():
    global LAZY
    if LAZY is None:
        LAZY = torch.ones(2)
    return LAZY


@functools.lru_cache
def cached_table(size):
    return torch.arange(size)


def uses_caches(x):
    if x.sum() > 0:
        warn_once("positive")
        x = x + table(3).sum() + lazy().sum() + cached_table(4).sum()
    else:
        warn_once("negative")
    return x + table(3).sum() + cached_table(4).sum()


def test_caches_do_not_stop_an_export_and_keep_nothing_fake():
    assert_followed(uses_caches)
    assert {type(each) for each in (table(3), lazy(), cached_table(4))} == {torch.Tensor}


def count_warnings():
    return len(WARNED)


def reads_a_cache(x):
    if x.sum() > 0:
        warn_once("read later")
    return x * count_warnings()


def test_a_cache_that_another_function_reads_is_state():
    assert_refused(reads_a_cache, "entries depend on data")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("holder", FOLLOWED)
def test_nothing_fake_is_left(holder, fails):
    put, get = FOLLOWED[holder]

    def model(x):
        put(x * 2)
        return x.squeeze() if fails else x + 1

    put(1.0)
    with contextlib.suppress(latebind.CaptureError):
        export(model)
    assert get() == 1.0


def test_a_module_that_a_branch_imports_is_real(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import torch\nOFFSET = torch.ones(())\n")
    monkeypatch.syspath_prepend(tmp_path)

    def model(x):
        if x.sum() > 0:
            import imported_late

            x = x + imported_late.OFFSET
        return x * 2 if x.sum() > 5 else x

    assert_followed(model)
    assert type(sys.modules.pop("imported_late").OFFSET) is torch.Tensor


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda: os.environ.update(LATEBIND_TEST_MODE="other"), "os.environ"),
        (lambda: torch.set_default_dtype(torch.float64), "the default dtype"),
    ],
)
def test_a_setting_of_the_process_cannot_depend_on_data(change, name):
    def model(x):
        if x.sum() > 0:
            change()
        return x * len(os.environ.get("LATEBIND_TEST_MODE", "")) + torch.ones(())

    with pytest.raises(latebind.CaptureError, match=f"a change to {name}"):
        latebind.export(model, (torch.ones(2),), check=False)
    assert "LATEBIND_TEST_MODE" not in os.environ and torch.get_default_dtype() == torch.float32
