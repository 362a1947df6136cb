"""The two right outcomes of exporting a function of one vector: eager's results, or a refusal."""

import warnings

import pytest
import torch
from torch.export import Dim

import latebind
from support import assert_agrees

VALUES = [[1.0, 2.0, 3.0], [-1.0, -2.0, -3.0], [3.0, -1.0, 2.0, 0.5, 4.0], [2.0], []]


def export(function):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "latebind.export: the model")  # of state that later calls would see
        return latebind.export(function, (torch.tensor(VALUES[0]),), dynamic_shapes=({0: Dim("n")},))


def assert_followed(function):
    assert_agrees(export(function).module(), function, [(torch.tensor(values),) for values in VALUES])


def assert_refused(function, words):
    with pytest.raises(latebind.CaptureError, match=words) as refusal:
        export(function)
    assert f"{function.__module__.rpartition('.')[2]}.py:" in str(refusal.value)
