"""Lets Dynamo trace into the packing and unpacking of sequences, which it otherwise skips."""

from __future__ import annotations

from typing import Any

from torch._dynamo import trace_rules
from torch._dynamo.variables import UserFunctionVariable
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(trace_rules, "lookup_inner", _lookup)


def _lookup(original: Hook, function: object, *args: Any, **kwargs: Any) -> Any:
    rule = original(function, *args, **kwargs)
    return (
        UserFunctionVariable if function is pack_padded_sequence or function is pad_packed_sequence else rule
    )
