"""Compiles and launches kernels.

Every integer is a 64-bit argument that the compiler knows nothing of, so no size causes a compilation.
"""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from latebind.runtime_ext.gpu.call import Call, Parts

Grid = tuple[int, int, int]

_ELEMENTS = {
    torch.bool: ("i1", tl.int1),
    torch.uint8: ("u8", tl.uint8),
    torch.int8: ("i8", tl.int8),
    torch.int16: ("i16", tl.int16),
    torch.int32: ("i32", tl.int32),
    torch.int64: ("i64", tl.int64),
    torch.float16: ("fp16", tl.float16),
    torch.bfloat16: ("bf16", tl.bfloat16),
    torch.float32: ("fp32", tl.float32),
    torch.float64: ("fp64", tl.float64),
}
# Eager rounds every operation and keeps denormals, and a predicate must agree with it.
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "enable_reflect_ftz": False}
# Half of what 32 bits hold, which leaves room for the masked lanes beyond a loop's end.
NARROW_REACH = 1 << 30
UNBOUNDED = 1 << 63
# About how many blocks keep a GPU busy, and how many columns are worth a block of their own.
_ENOUGH_BLOCKS, _LEAST_COLUMNS = 256, 1024
# How many launches one can stand for. It has the parameters of them all.
_SIDE_BY_SIDE = 8


class Kernel:
    """A Triton function of pointers, integers, `BLOCK`, then `INDEX` (the type of positions) or constants.

    The pointers that it writes through have names that start with `out`.
    """

    def __init__(
        self,
        function: Callable[..., None],
        elements: Sequence[torch.dtype],
        block: int,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        self.function, self.elements, self.block = triton.JITFunction(function), tuple(elements), block
        self.constants, self.is_generated = constants or {}, "INDEX" in self.function.arg_names
        # The others are compiled once, for any alignment.
        self.has_variants = self.is_generated or bool(constants)
        self._launchers: dict[tuple[int, bool, bool], Callable[..., None]] = {}

    def _constants(self, block: int, wide: bool) -> dict[str, Any]:
        index = {"INDEX": tl.int64 if wide else tl.int32} if self.is_generated else {}
        return {"BLOCK": block, **index, **self.constants}

    @functools.cached_property
    def side_by_side(self) -> Kernel:
        """Takes the pointers of several launches and then their integers. The grid's last axis picks one."""
        name, constants = f"{self.function.__name__}_side_by_side", list(self._constants(self.block, False))
        names = [each for each in self.function.arg_names if each not in constants]
        kinds = names[: len(self.elements)], names[len(self.elements) :]
        parameters = [f"{each}_{n}" for kind in kinds for n in range(_SIDE_BY_SIDE) for each in kind]
        lines = [f"def {name}({', '.join([*parameters, *(f'{each}: tl.constexpr' for each in constants)])}):"]
        for n in range(_SIDE_BY_SIDE):
            lines += [f"    if tl.program_id(2) == {n}:"] if n else []
            lines += (f"{'    ' * (1 + bool(n))}{each} = {each}_{n}" for each in names)
        lines.append(f"    alone({', '.join([*names, *constants])})")
        filename = f"<latebind {name} {id(self)}>"  # Triton reads a function's source back.
        linecache.cache[filename] = (0, None, [f"{line}\n" for line in lines], filename)
        namespace: dict[str, Any] = {"__name__": __name__, "tl": tl, "alone": self.function}
        exec(compile("\n".join(lines), filename, "exec", dont_inherit=True), namespace)
        return Kernel(namespace[name], self.elements * _SIDE_BY_SIDE, self.block, self.constants)

    def compile(self, target: Any = None, wide: bool = False, aligned: bool = True) -> Any:
        """For a `GPUTarget`, or for the current device."""
        names, constants = self.function.arg_names, self._constants(self.block, wide)
        signature = {name: "constexpr" if name in constants else "i64" for name in names}
        signature.update(zip(names, (f"*{_ELEMENTS[dtype][0]}" for dtype in self.elements), strict=False))
        pointers = range(len(self.elements) if aligned and self.has_variants else 0)
        hints = {(position,): [["tt.divisibility", 16]] for position in pointers}
        return triton.compile(ASTSource(self.function, signature, constants, hints), target, dict(_OPTIONS))

    def launcher(self, device: int, wide: bool = False, aligned: bool = True) -> Callable[..., None]:
        """A function of the stream, the grid and the arguments, for the current device."""
        key = device, wide and self.is_generated, aligned or not self.has_variants
        if key not in self._launchers:
            binary = self.compile(None, wide, aligned)
            run = binary.run  # This loads it.
            constants = tuple(self._constants(self.block, wide).values())

            def launch(stream: int, grid: Grid, arguments: Sequence[int]) -> None:
                handles = binary.function, binary.packed_metadata
                run(*grid, stream, *handles, None, None, None, *arguments, *constants)

            self._launchers[key] = launch
        return self._launchers[key]

    def use_launchers(self, device: int, usual: Callable[..., None], general: Callable[..., None]) -> None:
        """Takes code that was compiled ahead of time. `general` is for wide positions and any alignment."""
        self._launchers |= {
            (device, wide, aligned): general for wide in (False, True) for aligned in (False, True)
        }
        self._launchers[device, False, True] = usual

    def __call__(
        self,
        call: Call,
        rows: int,
        tensors: Sequence[Tensor],
        numbers: Sequence[int] = (),
        reach: int = 0,
        columns: int = 0,
    ) -> None:
        """Launches a lane for each row. If rows are few, several blocks share their `columns`."""
        if rows > 0:
            block = call.block(rows, self.block)
            blocks = -(-rows // block)
            shares = max(min(columns // _LEAST_COLUMNS, _ENOUGH_BLOCKS // blocks), 1)
            self.launch(call, (blocks, shares, 1), tensors, numbers, reach, block)

    def in_parts(
        self, call: Call, parts: Parts, tensors: Sequence[Tensor], numbers: Sequence[int], reach: int = 0
    ) -> None:
        """Launches a block for each part. The kernel's last integer is their length."""
        count, each = parts
        self.launch(call, (count, 1, 1), tensors, (*numbers, each), reach, call.block(each, self.block))

    def launch(
        self,
        call: Call,
        grid: Grid,
        tensors: Sequence[Tensor],
        numbers: Sequence[int],
        reach: int = 0,
        block: int = 0,
    ) -> None:
        """`reach` bounds every position that the kernel computes."""
        if call.collected is not None:
            return call.collected.setdefault((self, grid, block), []).append((tensors, numbers, reach))
        wide = reach >= NARROW_REACH
        if call.is_interpreted:
            return self._interpret(grid, tensors, numbers, self._constants(block or self.block, wide))
        addresses, low_bits, device = [], 0, call.device_index
        for tensor in tensors:
            if tensor.get_device() != device:
                return self._launch_on_copies(call, grid, tensors, numbers, reach)
            addresses.append(address := tensor.data_ptr())
            low_bits |= address
        call.queue.launch(
            self.launcher(device, wide, low_bits % 16 == 0), grid, (*addresses, *numbers), tensors
        )

    def launch_together(
        self,
        call: Call,
        grid: Grid,
        launches: Sequence[tuple[Sequence[Tensor], Sequence[int], int]],
        block: int,
    ) -> None:
        for start in range(0, len(launches), _SIDE_BY_SIDE):
            some = launches[start : start + _SIDE_BY_SIDE]
            tensors, numbers, reaches = zip(*some, *[some[0]] * (_SIDE_BY_SIDE - len(some)), strict=True)
            flat = [x for each in tensors for x in each], [n for each in numbers for n in each]
            self.side_by_side.launch(call, (*grid[:2], len(some)), *flat, max(reaches), block)

    def _interpret(
        self, grid: Grid, tensors: Sequence[Tensor], numbers: Sequence[int], constants: dict[str, Any]
    ) -> None:
        from latebind.runtime_ext.gpu.interpreter import interpret  # It needs NumPy, which a GPU does not.

        pointers = [
            tensor.detach()
            if tensor.dtype == dtype
            else triton.reinterpret(tensor.detach(), _ELEMENTS[dtype][1])
            for tensor, dtype in zip(tensors, self.elements, strict=True)
        ]
        interpret(self.function.fn, grid, [*pointers, *map(int, numbers)], constants)

    def _launch_on_copies(
        self, call: Call, grid: Grid, tensors: Sequence[Tensor], numbers: Sequence[int], reach: int
    ) -> None:
        """Brings tensors over from other devices, and takes back those that are written."""
        call.queue.flush()
        spans = [_span(tensor) for tensor in tensors]
        copies = [span.to(call.device) for span in spans]
        self.launch(call, grid, copies, numbers, reach)
        call.queue.flush()
        for name, span, copy in zip(self.function.arg_names, spans, copies, strict=False):
            if name.startswith("out") and copy is not span:
                span.copy_(copy)


def _span(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))


def kernel(*elements: torch.dtype, block: int) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a function a kernel whose pointers are to these elements."""
    return lambda function: Kernel(function, elements, block)


Template = Callable[[torch.dtype], Kernel]


def template(*elements: torch.dtype | None, block: int) -> Callable[[Callable[..., None]], Template]:
    """Makes a function a kernel for each dtype, which takes the place of None."""
    return lambda function: functools.cache(
        lambda dtype: Kernel(function, [element or dtype for element in elements], block)
    )
