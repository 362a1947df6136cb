"""Runs products of dequantised tensors on their integers, and keeps tensors in int8 between them."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from latebind.lowering.analysis.quantisation import BYTES, Definitions, Quantised, clamped, quantised
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.passes.dead_code import remove_dead_code
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Apply, Const, Expr, Guard, Load, Reduce, Var, indices_of, loads
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value, dense_strides, same_strides

_CHANNELS_LAST = (0, 2, 3, 4, 1)
_MOST_TERMS = 1 << 16  # of a sum of products of bytes that int32 always holds
_MOST_CONSTANTS = 8  # as in int8.h

Readers = dict[Value, list[ir.Op]]


def use_int8_kernels(program: ir.Program) -> None:
    ops = list(ir.all_ops(program.body))
    if not any(value.dtype in BYTES for op in ops for value in ir.own_tensors_read(op)):
        return
    definitions = Definitions(program)
    for each in definitions.maps.values():
        if each.result.dtype in BYTES:
            each.bodies[0] = definitions.whole_quantiser(each)
            _stay_in_integers(each, definitions)
    remove_dead_code(program)
    readers = _readers(program)
    for block in list(ir.all_blocks(program.body)):
        replaced: list[ir.Op] = []
        for op in block.ops:
            replaced += _on_integers(op, definitions, readers) or [op]
        block.ops = replaced
    remove_dead_code(program)
    readers = _readers(program)
    for call in ir.all_ops(program.body):
        if isinstance(call, ir.Call) and call.routine in ("int8_linear", "int8_convolution"):
            _absorb_followers(call, readers)


def _readers(program: ir.Program) -> Readers:
    readers: Readers = defaultdict(list)
    for op in ir.all_ops(program.body):
        for value in ir.own_tensors_read(op):
            readers[value].append(op)
    return readers


def _stay_in_integers(op: ir.Map, definitions: Definitions) -> None:
    """Quantising is monotonic, so it passes through clamps and max pooling, and undoes dequantising."""
    target, count = quantised(op.bodies[0]), op.result.numel
    if target is None:
        return
    done: dict[Expr, Expr | None] = {}

    def integers(element: Expr) -> Expr | None:
        if element not in done:
            done[element] = translated(definitions.expanded(element, count))
        return done[element]

    def translated(element: Expr) -> Expr | None:
        match element:
            case Const(value) if not math.isnan(value):
                return scalar.const(target.of(value), torch.int32)
            case Apply("minimum" | "maximum"):
                kept = 0
            case Apply("where") | Guard():
                kept = 1
            case Reduce("minimum" | "maximum"):
                kept = 3
            case _:
                source = definitions.dequantised(element, count)
                return source.integer if source and target.undoes(source) else None
        children: list[Any] = [*element.children[:kept], *map(integers, element.children[kept:])]
        return None if None in children else scalar.rebuild(element, children)

    body = integers(target.operand)
    if isinstance(body, Load) and body.value.dtype == op.result.dtype and target.high - target.low == 255:
        op.bodies[0] = body
    elif body is not None:
        op.bodies[0] = scalar.cast(
            scalar.minimum(scalar.maximum(body, target.low), target.high), op.result.dtype
        )


# The operands


def _on_integers(op: ir.Op, definitions: Definitions, readers: Readers) -> list[ir.Op] | None:
    """The operations that replace a float product, if there are any."""
    if not isinstance(op, ir.Call) or op.result.dtype != torch.float32:
        return None
    given, result, b = op.arguments, op.result, Builder()
    b.location = op.location
    if op.routine == "matmul":
        operands = _operands(b, definitions, given["left"], given["right"], given["bias"], 2, 2, (0, 1, 2))
        routine, order, geometry = "int8_linear", None, {}
    elif op.routine == "convolution" and _is_planar(given):
        operands = _operands(
            b, definitions, given["images"], given["weight"], given["bias"], 1, 0, _CHANNELS_LAST
        )
        routine, order = "int8_convolution", _CHANNELS_LAST
        geometry = {name: given[name] for name in ("stride", "padding", "dilation", "groups")}
    else:
        return None
    strides = dense_strides(result.shape, order)
    if operands is None or not same_strides(result.shape, result.strides or (), strides):
        return None
    if geometry and given["weight"].shape[1] == 1 and given["groups"].value > 1:
        # XNNPACK's one depthwise kernel is from static int8 to int8. Floats beat its general kernel.
        is_static = all(isinstance(operands[name], Const) for name in ("input_scale", "input_zero"))
        if not (is_static and any(quantised(each.bodies[0]) for each in _followers(result, readers))):
            return None
    output = {"inverse_scale": None, "output_zero": None, "low": -math.inf, "high": math.inf}
    b.add(ir.Call([result], routine, {**operands, **geometry, **output, "frozen": True}))
    return b.block.ops


def _is_planar(given: dict[str, Any]) -> bool:
    """Whether it is an ordinary convolution in one or two dimensions, with a fixed geometry."""
    settings = [*given["stride"], *given["padding"], *given["dilation"], given["groups"]]
    if given["transposed"] or not all(isinstance(setting, Const) for setting in settings):
        return False
    return given["images"].shape[2] == 1 and given["padding"][0].value == 0


def _operands(
    b: Builder,
    definitions: Definitions,
    x: Value,
    weight: Value,
    bias: Value | None,
    sample_dims: int,
    channel_dim: int,
    order: Sequence[int],
) -> dict[str, Any] | None:
    """Scales and zero points must not vary along what is summed: only by sample, and by output channel."""
    data, kernel = (definitions.dequantised(each[indices_of(each.shape)], each.numel) for each in (x, weight))
    if data is None or kernel is None:
        return None
    (integer, zero), (weight_integer, weight_zero) = data.signed(), kernel.signed()
    samples, at = x.shape[:sample_dims], indices_of(weight.shape)
    channels, shape = weight.shape[channel_dim], weight.shape
    if channel_dim:  # A batch of matrices must repeat one.
        if at[0] in weight_integer.free:
            return None
        shape = shape[1:]
    if (
        not all(extent.is_Integer and extent > 0 for extent in shape)
        or math.prod(shape) > channels * _MOST_TERMS
    ):
        return None
    if not (zero.free | data.scale.free) <= set(indices_of(samples)):
        return None
    if not (weight_zero.free | kernel.scale.free) <= {at[channel_dim]}:
        return None
    if isinstance(weight_zero, Const) and weight_zero.value != 0:
        return None
    shift = [] if bias is None else [bias[indices_of(bias.shape)]]
    constants = definitions.constants([weight_integer, weight_zero, kernel.scale, *shift])
    if constants is None or len(constants) > _MOST_CONSTANTS:
        return None

    def per_channel(element: Expr) -> Expr | Value:
        channel = at[channel_dim]
        moved = (
            scalar.substitute(element, {channel: Var(0, channels)}) if isinstance(channel, Var) else element
        )
        return _number_or_tensor(b, moved, [channels])

    def weight_element(i: Sequence[Expr]) -> Expr:
        return scalar.element(
            weight_integer, weight.shape, [scalar.lift(0), i[1], i[0]] if channel_dim else i
        )

    return {
        "input": b.dense(b.map(x.shape, torch.int8, lambda _: integer), order),
        "input_scale": _number_or_tensor(b, data.scale, samples),
        "input_zero": _number_or_tensor(b, zero, samples),
        "weight": b.map(shape[::-1] if channel_dim else shape, torch.int8, weight_element),
        "weight_scale": per_channel(kernel.scale),
        "weight_zero": per_channel(weight_zero),
        "bias": bias,
        "constants": constants,
    }


def _number_or_tensor(b: Builder, element: Expr, shape: Sequence[Size]) -> Expr | Value:
    if not element.free:
        return element
    return b.dense(b.map(shape, element.dtype, lambda _: element))


# The result


def _followers(value: Value, readers: Readers) -> list[ir.Map]:
    """The maps that, one after another, are alone in reading `value`, and only move, clamp or quantise it."""
    chain = []
    while len(readers[value]) == 1 and isinstance(op := readers[value][0], ir.Map):
        target = quantised(op.bodies[0]) if value.dtype == torch.float32 else None
        source = clamped(target.operand if target else op.bodies[0]).operand
        if not (isinstance(source, Load) and source.value is value):
            break
        if any(load.value is value for load in loads(source.indices)):
            break
        if target is None and op.result.dtype != value.dtype:
            break
        if target and op.result.dtype != torch.int8:
            break
        chain.append(op)
        value = op.result
    return chain


def _absorb_followers(call: ir.Call, readers: Readers) -> None:
    """Has the routine clamp and quantise, which leaves its followers only moving data."""
    given, chain = call.arguments, _followers(call.result, readers)
    floats: list[ir.Op] = [call]
    for op in chain:
        target = quantised(op.bodies[0])
        bounds = clamped(target.operand if target else op.bodies[0])
        given["low"], given["high"] = bounds.limit(given["low"]), bounds.limit(given["high"])
        op.bodies[0] = bounds.operand
        if target:
            _quantise_in(call, target)
            _retype([*floats, op])
        floats.append(op)


def _quantise_in(call: ir.Call, target: Quantised) -> None:
    given = call.arguments
    given["inverse_scale"], given["output_zero"] = target.inverse_scale, target.zero
    given["low"], given["high"] = target.of(given["low"]), target.of(given["high"])


def _retype(chain: Sequence[Any]) -> None:
    """Makes int8 every tensor that passes along a chain of moves."""
    for writer, reader in itertools.pairwise(chain):
        writer.results[0] = replace(writer.result, dtype=torch.int8, formula=None)
        reader.bodies[0] = Load(writer.result, reader.bodies[0].indices)
