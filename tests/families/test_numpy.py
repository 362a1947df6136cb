"""NumPy's functions, called on arrays that come from a model's tensors."""

import numpy as np
import pytest
import torch
from families.routes import check

import latebind

TABLE = np.arange(3.0) * 2


def filled_in(x, keep):
    rows = x.numpy()[keep.numpy()]
    result = np.zeros((len(rows), 2))
    result[:, 0], result[:, 1] = np.sqrt(np.abs(rows)).sum(axis=1), TABLE[np.argmax(rows, 1)]
    if isinstance(rows, np.ndarray) and rows.sum() > 0:
        result = result * np.float32(2)
    return as_tensor(result), torch.tensor(np.cumsum(rows, 0))


def as_tensor(array):
    return torch.from_numpy(array)


def grouped(x, keep):
    labels = np.asarray((x[keep] * 3).long())
    names, counts = np.unique(labels, return_counts=True)
    return torch.as_tensor(np.stack([names, counts]).astype(np.float32) / (1 + np.arange(len(names))))


def suppressed(x, keep):
    boxes = x.numpy()
    order, kept = boxes[:, 0].argsort()[::-1], []
    while order.size > 0:
        kept.append(torch.as_tensor(order[0]))
        order = order[1:][np.abs(boxes[order[1:], 1] - boxes[order[0], 1]) > 0.3]
    return torch.stack(kept)


def writes_through(x, keep):
    doubled = x * 2
    doubled.numpy()[keep.numpy()] += 1
    return doubled


@pytest.mark.parametrize("function", [filled_in, grouped, suppressed, writes_through])
def test_numpy_exports(function):
    check(function, "export")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.from_numpy(np.polyfit(x.numpy(), x.numpy(), 1)), "`numpy.polyfit`"),
        (lambda x: torch.tensor(np.ma.masked_less(x.numpy(), 0).sum()), "needs its elements"),
        (lambda x: x.numpy() + 1, "returns a"),
    ],
)
def test_what_needs_the_elements_is_refused(function, message):
    with pytest.raises(latebind.CaptureError, match=message):
        latebind.export(function, (torch.randn(5),))
