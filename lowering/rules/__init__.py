"""Lowering rules, one module for each family of operators. Importing this registers them all."""

from latebind.lowering.rules import (  # noqa: F401
    complex,
    control,
    convolution,
    creation,
    fourier,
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
