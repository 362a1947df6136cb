"""Keeps a call whole when tracing through it would need a guard on a late size.

The shapes of its results are found by running it on small tensors of several sizes. A result's size that
follows no operand's is decided at run time; the others are checked at run time like any traced shape.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators import eager_call
from latebind._capture.table import Function
from latebind._capture.whole_call import device_of, is_repeatable, take_apart
from latebind._torch_private.probing import outside_tracing, was_written
from latebind._torch_private.symbols import (
    Size,
    new_size,
    sample,
    tree_flatten,
    tree_leaves,
)
from latebind._torch_private.tensor_kinds import open_transforms

Choice = Callable[[str, bool], int | None]


def _all_late(value: int) -> Choice:
    return lambda _, is_late: value if is_late else None


def _scattered(salt: int, vary_inputs: bool) -> Choice:
    return lambda name, is_late: (
        3 + zlib.crc32(f"{name}{salt}".encode()) % 29 if is_late or vary_inputs else None
    )


_CHOICES = [
    *map(_all_late, (0, 1, 2, 3, 4, 12, 67)),
    *(_scattered(salt, vary_inputs) for salt in range(3) for vary_inputs in (False, True)),
]


@dataclass(frozen=True)
class _Trial:
    operand_sizes: list[int]
    results: Any
    follows_values: bool


def _operand_sizes(tensors: Sequence[Tensor], sizes: Sequence[Size]) -> list[Size]:
    return [*(size for x in tensors for size in x.shape), *sizes]


def call_whole(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The call's results, or NotImplemented unless it is a pure function with results of one fixed rank."""
    if open_transforms() or not is_repeatable(args, kwargs):
        return NotImplemented
    run, tensors, sizes = take_apart(function, args, kwargs)
    trials = _run_trials(run, tensors, sizes)
    if not trials:
        return NotImplemented
    key = eager_call.register(function.__name__, eager_call.Call(run, _describer(trials)))
    return tree_flatten(trials[0].results)[1].unflatten(eager_call.eager_call(key, tensors, sizes))


def _run_trials(run: Function, tensors: list[Tensor], sizes: list[Size]) -> list[_Trial]:
    """The trials that the function accepts; none if it cannot be kept whole."""
    real = device_of(tensors)
    # Meta tensors have no values to be rejected for, but autocast and some operators do not take them.
    devices = [real] if torch.is_autocast_enabled(real.type) else [torch.device("meta"), real]
    trials = []
    for choice in _CHOICES:
        shapes = [[sample(size, choice) for size in x.shape] for x in tensors]
        numbers = [sample(size, choice) for size in sizes]
        for device in devices:
            with outside_tracing() as observer, warnings.catch_warnings(action="ignore"):
                try:
                    operands = [
                        torch.ones(s, dtype=x.dtype, device=device)
                        for s, x in zip(shapes, tensors, strict=True)
                    ]
                    results = run(operands, numbers)
                except (RuntimeError, ValueError, IndexError):
                    continue
                if torch.Tag.nondeterministic_seeded in observer.tags or not _is_pure(operands, results):
                    return []
                follows_values = torch.Tag.dynamic_output_shape in observer.tags
                trials.append(_Trial(_operand_sizes(operands, numbers), results, follows_values))
                break
    kinds = {tuple((x.dim(), x.dtype) for x in tree_leaves(trial.results)) for trial in trials}
    return trials if len(kinds) == 1 else []


def _is_pure(operands: list[Tensor], results: Any) -> bool:
    """Whether the call only made new tensors."""
    leaves = tree_leaves(results)
    if any(map(was_written, operands)) or not all(isinstance(x, Tensor) for x in leaves):
        return False
    return not any(
        x.numel() > 1 and x.untyped_storage() is y.untyped_storage() for x in leaves for y in operands
    )


def _describer(trials: list[_Trial]) -> Function:
    operand_columns = list(zip(*(trial.operand_sizes for trial in trials), strict=True))
    by_result = list(zip(*(tree_leaves(trial.results) for trial in trials), strict=True))
    columns = [list(zip(*(x.shape for x in seen), strict=True)) for seen in by_result]
    kinds = [(seen[0].dtype, seen[0].device) for seen in by_result]
    follows_values = any(trial.follows_values for trial in trials)

    def describe(tensors: Sequence[Tensor], sizes: Sequence[Size]) -> list[Tensor]:
        by_column = dict(zip(operand_columns, _operand_sizes(tensors, sizes), strict=True))

        def size_of(column: tuple[int, ...]) -> Size:
            if follows_values:
                return new_size()
            if column not in by_column:
                by_column[column] = column[0] if len(set(column)) == 1 else new_size()
            return by_column[column]

        return [
            torch.empty(
                [size_of(column) for column in shape],
                dtype=dtype,
                device=device_of(tensors) if device.type == "meta" else device,
            )
            for shape, (dtype, device) in zip(columns, kinds, strict=True)
        ]

    return describe
