"""Lowering rules, one module for each family of operators. Importing this registers them all."""

from latebind.lowering.rules import (  # noqa: F401
    control,
    creation,
    indexing,
    joining,
    matmul,
    numbers,
    pointwise,
    reductions,
    segments,
    selection,
    sorting,
    views,
)
