"""The tensors that a row of the table can ask for, by naming them as its parameters.

Each has the dtype under test unless it says otherwise. `n` is the size that changes from call to call.
"""

import math

import torch


def _random(dtype, *shape):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 9, shape).sub(4 * dtype.is_signed).to(dtype)


def _cycled(dtype, values, *shape):
    """The values over and over, shuffled."""
    order = torch.randperm(math.prod(shape)) % len(values)
    return torch.tensor(values)[order].view(shape).to(dtype)


def _extreme(dtype, n):
    if dtype.is_floating_point:
        return _cycled(
            dtype, [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 1.0, -3.0, 40.0], n, 5
        )
    if dtype == torch.bool:
        return _random(dtype, n, 5)
    limits = torch.iinfo(dtype)
    return _cycled(dtype, [limits.min + 1, limits.max, 0, 1, 2, limits.max // 2, 100], n, 5)


def _distinct(dtype, n):
    if dtype == torch.bool:
        raise TypeError("there are only two")
    return (torch.randperm(n * 5).view(n, 5) - 50 * dtype.is_signed).to(dtype)


def _offsets(n):
    """Four segments, of which the second is empty."""
    return torch.tensor([0, n // 3, n // 3, n - n // 4, n])


def _boxes(dtype, n):
    corner = torch.rand(n, 2) * 6 - 1
    return torch.cat([corner, corner + torch.rand(n, 2) * 5], 1).to(dtype)


def _of_shape(*shape):
    return lambda dtype, n: _random(dtype, *(n if size == "n" else size for size in shape))


# Name: how to make it from a dtype and `n`.
OPERANDS = {
    "x": _of_shape("n", 5),
    "y": lambda dtype, n: _random(dtype, 5, n).T,
    "gapped": lambda dtype, n: _random(dtype, n, 11)[:, 1::2],
    "wide": _of_shape(3, "n"),
    "cube": _of_shape("n", 3, 4),
    "column": _of_shape("n", 1),
    "vector": _of_shape("n"),
    "row": _of_shape(5),
    "number": _of_shape(),
    "matrix": _of_shape(5, 4),
    "table": _of_shape(40, 5),
    "extreme": _extreme,
    "other_extreme": _extreme,
    "distinct": _distinct,
    "tied": lambda dtype, n: _cycled(dtype, [0, 1, 1, 2, 3], n, 5),
    "positive": lambda dtype, n: (torch.rand(n, 5) * 4 + 1).to(dtype),
    "fraction": lambda dtype, n: (torch.rand(n, 5) * 0.9 + 0.05).to(dtype),
    "divisor": lambda dtype, n: _cycled(dtype, [1, 2, 3, -2, -1] if dtype.is_signed else [1, 2, 3], n, 5),
    "pairs": _of_shape("n", 6, 2),
    "other_pairs": _of_shape("n", 6, 2),
    "signal": _of_shape(2, 4, "n"),
    "images": _of_shape("n", 4, 7, 6),
    "strip": _of_shape(2, 4, 6, "n"),
    "volumes": _of_shape("n", 4, 4, 5, 3),
    "channels": _of_shape(4),
    "taps": _of_shape(4, 4, 3),
    "kernel": _of_shape(4, 4, 3, 2),
    "grid": lambda dtype, n: (torch.rand(n, 3, 2, 3) * 3 - 1.5).to(dtype),
    "boxes": _boxes,
    "steps": _of_shape("n", 2, 5),
    "weights": lambda dtype, n: _random(dtype, 12, 9) / 2,
    # These have one dtype, whichever is under test.
    "mask": lambda _, n: torch.rand(n, 5) > 0.4,
    "keep": lambda _, n: torch.rand(n) > 0.4,
    "ids": lambda _, n: torch.randint(5, (n,)),
    "picks": lambda _, n: torch.randint(5, (n, 3)),
    "shuffled": lambda _, n: torch.randperm(n),
    "offsets": lambda _, n: _offsets(n),
    "count": lambda _, n: torch.tensor(n),
    "int32": lambda _, n: _random(torch.int32, n, 5),
    "float32": lambda _, n: _random(torch.float32, n, 5),
    "float64_number": lambda *_: _random(torch.float64),
}
