"""The entries of the table, by family. Importing a family registers it."""

from latebind._capture.forms import (
    attention,
    broadcasting,
    indexing,
    jagged_attention,
    jagged_construction,
    jagged_layout,
    jagged_products,
    jagged_reductions,
    losses,
    normalization,
    pooling,
    products,
    recurrent,
    result_sizes,
    shapes,
    statistics,
)

__all__ = [
    "attention",
    "broadcasting",
    "indexing",
    "jagged_attention",
    "jagged_construction",
    "jagged_layout",
    "jagged_products",
    "jagged_reductions",
    "losses",
    "normalization",
    "pooling",
    "products",
    "recurrent",
    "result_sizes",
    "shapes",
    "statistics",
]
