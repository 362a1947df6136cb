"""The device functions that kernels call. Each takes tiles or scalars, and broadcasts them."""

import triton.language as tl
from triton import JITFunction

from latebind.runtime_ext.gpu.call import FAILURE_BITS

_FAILURE_BITS = tl.constexpr(FAILURE_BITS)

# `triton.jit` would choose between compiling and interpreting on import. The launcher chooses instead.
device_function = JITFunction

# Memory


@device_function
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements in the dtype that they are computed in, and 0 where the mask is false."""
    pointer, mask = tl.broadcast(pointer, mask)
    stored: tl.constexpr = pointer.dtype.element_ty
    if stored == tl.bfloat16:
        bits = tl.load(pointer.to(tl.pointer_type(tl.uint16)), mask, 0)
        value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif stored == tl.float16:
        value = tl.load(pointer, mask, 0).to(tl.float32)
    elif stored == tl.int1:
        value = tl.load(pointer, mask, 0) != 0
    elif stored.primitive_bitwidth < 32:
        value = tl.load(pointer, mask, 0).to(tl.int32)
    else:
        value = tl.load(pointer, mask, 0)
    return value


@device_function
def _broadcast(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer, mask = tl.broadcast(pointer, mask)
    pointer, value = tl.broadcast(pointer, value)
    pointer, mask = tl.broadcast(pointer, mask)
    return pointer, value, mask


@device_function
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    pointer, value, mask = _broadcast(pointer, value, mask)
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = round_to_bfloat16(value).to(tl.uint32, bitcast=True) >> 16
        tl.store(pointer.to(tl.pointer_type(tl.uint16)), bits.to(tl.uint16), mask)
    else:
        tl.store(pointer, value.to(pointer.dtype.element_ty), mask)


@device_function
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """To the nearest, ties to even. Triton's interpreter would truncate."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return tl.where(x != x, 0x7FC00000, rounded).to(tl.float32, bitcast=True)


@device_function
def atomic_add(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    pointer, value, mask = _broadcast(pointer, value, mask)
    tl.atomic_add(pointer, value, mask, sem="relaxed")


@device_function
def atomic_maximum(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    pointer, value, mask = _broadcast(pointer, value, mask)
    old = tl.atomic_max(pointer, value, mask, sem="relaxed")
    if value.dtype.is_floating():  # Floats are compared as integers, so only a positive NaN always wins.
        nan = copysign(tl.full(value.shape, float("nan"), value.dtype), tl.full((), 1, value.dtype))
        tl.atomic_max(pointer, nan, mask & ((old != old) | (value != value)), sem="relaxed")


@device_function
def atomic_minimum(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    pointer, value, mask = _broadcast(pointer, value, mask)
    old = tl.atomic_min(pointer, value, mask, sem="relaxed")
    if value.dtype.is_floating():
        nan = copysign(tl.full(value.shape, float("nan"), value.dtype), tl.full((), -1, value.dtype))
        tl.atomic_min(pointer, nan, mask & ((old != old) | (value != value)), sem="relaxed")


# Failures. `call.py` describes the board.


@device_function
def failed_before(board: tl.tensor, stamp: tl.tensor) -> tl.tensor:
    """Whether an earlier launch failed. All threads agree, even while this one is failing."""
    status = tl.load(board)
    return (status != 0) & (status >> _FAILURE_BITS < stamp >> _FAILURE_BITS)


@device_function
def report(board: tl.tensor, stamp: tl.tensor, failing: tl.tensor) -> tl.tensor:
    """Records a failure. Gives true in the one lane that was first, which may then add its numbers."""
    status, stamp, failing = _broadcast(board, stamp, failing)
    first = failing & (tl.atomic_xchg(status, stamp, failing, sem="relaxed") == 0)
    tl.store(status + 1, stamp, first)
    return first


@device_function
def checked_index(
    given: tl.tensor,
    size: tl.tensor,
    wraps: tl.constexpr,
    mask: tl.tensor,
    board: tl.tensor,
    stamp: tl.tensor,
) -> tl.tensor:
    """The position, and where it is not a reported failure."""
    position = tl.where(given < 0, given + size, given) if wraps else given
    failing = mask & ((position < 0) | (position >= size))
    first = report(board, stamp, failing)
    store(board + 2, given, first)
    store(board + 3, size, first)
    return tl.where(failing, 0, position), ~failing


# Arithmetic


@device_function
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """`total + a @ b`. "tf32x3" is about as precise as float32."""
    if a.dtype == tl.float64:
        result = total + tl.sum(a[:, :, None] * b[None, :, :], 1)
    elif a.dtype == tl.float32:
        result = tl.dot(a, b, total, input_precision=precision)
    else:
        result = tl.dot(a, b, total)
    return result


@device_function
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@device_function
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@device_function
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@device_function
def signbit(x: tl.tensor) -> tl.tensor:
    return (_bits(x) if x.dtype.is_floating() else x) < 0


@device_function
def copysign(x: tl.tensor, sign: tl.tensor) -> tl.tensor:
    top: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return (_bits(tl.abs(x)) | (_bits(sign) >> top << top)).to(x.dtype, bitcast=True)


@device_function
def _safe_divisor(b: tl.tensor) -> tl.tensor:
    return tl.where((b == 0) | (b == -1), 1, b)


@device_function
def trunc_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((b == 0) | (b == -1), a * b, a // _safe_divisor(b))


@device_function
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a % _safe_divisor(b)


@device_function
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    return trunc_div(a, b) - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)


@device_function
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@device_function
def size_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return floor_div(tl.cast(a, tl.int64), tl.cast(b, tl.int64))


@device_function
def shift_left(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b < 0) | (b > last), 0, a << (b & last))


@device_function
def shift_right(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((b < 0) | (b > last), last, b)


@device_function
def integer_pow(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    base, exponent = tl.broadcast(base, exponent)
    vanishes = (exponent < 0) & (base != 1) & (base != -1)
    result = tl.full(base.shape, 1, base.dtype)
    for _ in range(base.dtype.primitive_bitwidth - 1):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return tl.where(vanishes, 0, result)


# Reductions and scans, along the first axis


@device_function
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@device_function
def product(x: tl.tensor) -> tl.tensor:
    return tl.reduce(x, 0, _multiply)


@device_function
def any_of(x: tl.tensor) -> tl.tensor:
    return tl.max(x.to(tl.int32), 0) != 0


@device_function
def all_of(x: tl.tensor) -> tl.tensor:
    return tl.min(x.to(tl.int32), 0) != 0


@device_function
def _unless_nan(result: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Triton's reductions pass over a NaN."""
    if x.dtype.is_floating():
        result = tl.where(any_of(x != x), float("nan"), result)
    return result


@device_function
def greatest(x: tl.tensor) -> tl.tensor:
    return _unless_nan(tl.max(x, 0), x)


@device_function
def least(x: tl.tensor) -> tl.tensor:
    return _unless_nan(tl.min(x, 0), x)


@device_function
def longest(lengths: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """How many steps the lanes of a ragged loop need."""
    lengths = tl.where(mask, lengths, 0)
    return tl.max(lengths) if len(lengths.shape) > 0 else lengths
