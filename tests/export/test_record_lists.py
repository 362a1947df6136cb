"""Lists of dicts, tuples and objects, whose length depends on data."""

import collections
from dataclasses import dataclass

import pytest
import torch
from export.outcomes import assert_followed, assert_refused

Span = collections.namedtuple("Span", "start values")


@dataclass
class Peak:
    height: torch.Tensor
    place: int


def dicts_of_slices(x):
    segments, start = [], 0
    for end in (x > 0).nonzero()[:, 0].tolist():
        segments.append({"start": start, "values": x[start : end + 1], "kind": "rise"})
        start = end + 1
    return torch.cat([x[:0], *[each["values"] + each["start"] for each in segments]])


def named_tuples_from_a_branch(x):
    spans = [Span(0, x)]
    if x.sum() > 0:
        spans.append(Span(1, x[x > 1]))
    return spans[-1].values * len(spans), spans[0].start


def objects_in_reverse(x):
    peaks, total = [Peak(value * 2, n) for n, value in enumerate(x) if value > 0], x.new_zeros(())
    for peak in peaks[::-1]:
        total = total * 3 + peak.height + peak.place
    return total


def joins_two_lists(x):
    pairs = [(x.sum(), 0)]
    pairs = pairs + [(value, 1) for value in x if value > 0]
    pairs.extend([(-value, 2) for value in x if value < 0])
    return torch.stack([value * kind for value, kind in pairs[1:]] + [pairs[0][0]])


def indexes_past_the_end(x):
    return [{"value": value} for value in x if value > 0][1]["value"]


def fields_of_two_varying_sizes(x):
    blocks, total = [], x.new_zeros(())
    for value in x:
        blocks.append({"block": x[x > value, None] - x[x <= value]})
    for each in blocks:
        total = total * 2 + each["block"].sum(1).square().sum()
    return total


@pytest.mark.parametrize(
    "function",
    [
        dicts_of_slices,
        named_tuples_from_a_branch,
        objects_in_reverse,
        joins_two_lists,
        indexes_past_the_end,
        fields_of_two_varying_sizes,
    ],
)
def test_records_are_followed(function):
    assert_followed(function)


def writes_to_an_item(x):
    records = [{"value": value} for value in x]
    records[0]["value"] = x.sum()
    return records[0]["value"]


def writes_to_what_it_appended(x):
    first = {"value": x.sum()}
    records = [first]
    if x.sum() > 0:
        records.append({"value": x.prod()})
    first["value"] = x.mean()
    return records[0]["value"]


def writes_to_each_item(x):
    peaks = [Peak(value, 0) for value in x]
    for peak in peaks:
        peak.place += 1
    return torch.tensor([peak.place for peak in peaks])


def updates_a_field_in_place(x):
    records = [{"value": value * 2} for value in x]
    records[0]["value"].add_(1)
    return records[0]["value"]


def has_other_fields(x):
    records = [{"a": x.sum()}]
    for value in x:
        records.append({"b": value})
    return x * len(records)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (writes_to_an_item, "in a list whose length depends on data"),
        (writes_to_what_it_appended, "in a list whose length depends on data"),
        (writes_to_each_item, "in a list whose length depends on data"),
        (updates_a_field_in_place, "in-place update"),
        (has_other_fields, "same fields"),
    ],
)
def test_what_the_copies_would_miss_is_refused(function, words):
    assert_refused(function, words)
