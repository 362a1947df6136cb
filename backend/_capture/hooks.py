"""Connects the table of forms to PyTorch's tracing, once for the process."""

from __future__ import annotations

import functools

from latebind._capture import forms  # noqa: F401 (importing it fills the table)
from latebind._capture.table import SHAPE_RULES
from latebind._torch_private import (
    branch_merge,
    branch_results,
    branch_scope,
    fake_dispatch,
    python_numbers,
    questions,
    ragged_size_guards,
    row_lengths,
    tensorified_floats,
)


@functools.cache
def install() -> None:
    fake_dispatch.install(SHAPE_RULES)
    branch_results.install()
    branch_merge.install()
    branch_scope.install()
    row_lengths.install()
    questions.install()
    ragged_size_guards.install()
    python_numbers.install()
    tensorified_floats.install()
