"""What an operator's schema says about the tensors that it writes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["OpOverload", "OpOverloadPacket"]


def is_composite(op: OpOverload) -> bool:
    return op.namespace != "prim" and op._can_decompose()


def returns_nothing(op: object) -> bool:
    return isinstance(op, OpOverload) and not op._schema.returns


def is_mutating(op: OpOverload) -> bool:
    return op._schema.is_mutable


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}


def with_defaults(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """The dispatcher leaves out the last positional arguments, if they have their default values."""
    positional = [each for each in op._schema.arguments if not each.kwarg_only]
    return [*args, *(each.default_value for each in positional[len(args) :])]


def may_draw(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """For an operator that is tagged as random. Attention and recurrent layers draw only for dropout."""
    given = {each.name: each.default_value for each in op._schema.arguments} | by_name(op, args, kwargs)
    is_off = given.get("train") is False or given.get("training") is False
    rate = given.get("dropout_p", given.get("dropout"))
    return not (is_off or (isinstance(rate, int | float) and rate == 0))


def written_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if _is_written(argument)]


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def returns_what_it_writes(op: OpOverload) -> bool:
    return all(map(_is_written, op._schema.returns))


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same operands and returns what `op` would write."""

    def operands(each: OpOverload) -> list[str]:
        return [str(argument.type) for argument in each._schema.arguments if not argument.is_out]

    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    library = getattr(torch.ops, op.namespace)
    packets = [getattr(library, each, None) for each in (f"{name}_functional", name)]
    overloads = [getattr(packet, each) for packet in packets if packet for each in packet.overloads()]
    pure = [each for each in overloads if not is_mutating(each)]
    exact = [each for each in pure if operands(each) == operands(op)]
    longer = [each for each in pure if operands(each)[: len(operands(op))] == operands(op)]
    return next(iter(exact or longer), None)


def resolve_overload(packet: OpOverloadPacket, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpOverload:
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def nn_function(name: str) -> Any:
    return getattr(torch._C._nn, name, None)


def operator_name(function: object) -> str | None:
    """Such as "aten::add", for an operator or any of its overloads."""
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return packet._qualified_op_name if isinstance(packet, OpOverloadPacket) else None
