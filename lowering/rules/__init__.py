"""Lowering rules, one module for each family of operators. Importing this registers them all."""

from latebind.lowering.rules import (  # noqa: F401
    control,
    convolution,
    creation,
    indexing,
    joining,
    matmul,
    normalization,
    numbers,
    padding,
    pointwise,
    pooling,
    recurrent,
    reductions,
    segments,
    selection,
    sorting,
    views,
)
