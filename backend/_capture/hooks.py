"""Connects the table of forms to PyTorch's tracing, once for the process."""

from __future__ import annotations

import functools

from latebind._capture import forms  # noqa: F401 (importing it fills the table)
from latebind._capture.table import SHAPE_RULES
from latebind._torch_private.patches.cond import branch_merge, branch_results, branch_scope
from latebind._torch_private.patches.jagged import ragged_size_guards, row_lengths
from latebind._torch_private.patches.shapes import fake_dispatch, late_guards, python_numbers, size_listener


@functools.cache
def install() -> None:
    fake_dispatch.install(SHAPE_RULES)
    branch_results.install()
    branch_merge.install()
    branch_scope.install()
    row_lengths.install()
    late_guards.install()
    ragged_size_guards.install()
    python_numbers.install()
    size_listener.install()
