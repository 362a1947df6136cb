"""Decompositions for the operators that have no rule of their own."""

from __future__ import annotations

import functools
from typing import Any

import torch

from latebind._capture.amended_decompositions import amended, explicit_promotions
from latebind._capture.linalg_decompositions import linalg_decompositions
from latebind._capture.table import Function
from latebind._torch_private.decompositions import OpOverload, pytorch_decompositions
from latebind._torch_private.patches.shapes.late_guards import Stage, inside
from latebind._torch_private.symbols import UndecidedGuard, is_late

_BEYOND_CORE = """
    _adaptive_avg_pool2d_backward _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _euclidean_dist _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax addmv
    batch_norm_backward bucketize dist elu embedding_dense_backward gelu grid_sampler_2d hardtanh leaky_relu
    linalg_vector_norm native_batch_norm native_batch_norm_backward native_dropout native_group_norm
    native_layer_norm nll_loss2d_backward nll_loss2d_forward tril_indices triu_indices
    upsample_nearest2d_backward
"""
# These decompositions take an operand of late size to be non-empty.
_ASSUME_ELEMENTS = ("isin",)


@functools.cache
def decomposition_table(native_operators: frozenset[OpOverload]) -> dict[OpOverload, Function]:
    table = pytorch_decompositions(getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split())
    needed = {
        op: rule
        for op, rule in (amended(table) | linalg_decompositions()).items()
        if op not in native_operators
    }
    decompositions = {op: _unless_it_asks(op, rule) for op, rule in needed.items()}
    promotions = {op: rule for op, rule in explicit_promotions().items() if op in native_operators}
    return {**decompositions, **promotions}


def _unless_it_asks(op: OpOverload, decomposition: Function) -> Function:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        if op.overloadpacket.__name__ in _ASSUME_ELEMENTS and is_late(args):
            return NotImplemented
        try:
            with inside(Stage.DECOMPOSITION):
                return decomposition(*args, **kwargs)
        except UndecidedGuard:
            return NotImplemented

    return decompose
