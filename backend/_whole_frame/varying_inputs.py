"""Gives one trace a symbol for each size and number that varies."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from latebind._export.inputs import Inputs, Leaf
from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.programs import Declared
from latebind._torch_private.tensor_kinds import real_tensors
from latebind._whole_frame.guards import NumberInput, TensorInput
from latebind._whole_frame.mode import FrameRecorder
from latebind._whole_frame.paths import Place
from latebind._whole_frame.varying import Varying

_LOWEST_INTEGER = -(2**63)
_HIGHEST_INTEGER = 2**63 - 1


class VaryingInputs:
    """The symbols take the numbers' places in the program's objects, until `undo` closes."""

    def __init__(
        self, varying: Varying, inputs: Inputs, put: Callable[[Place, Any], None], undo: contextlib.ExitStack
    ) -> None:
        assert isinstance(inputs.recorder, FrameRecorder)
        self._inputs, self._recorder = inputs, inputs.recorder
        for tensor, path, dims in varying.tensors.values():
            inputs.add_guarded(tensor, path, tensor.shape, dims)
        # Taken now, since a guard may come to replace a symbol.
        self._sizes = {
            node: [None if isinstance(size, int) else formula(size) for size in node.meta["val"].shape]
            for node in self._recorder.held
        }
        self._numbers: dict[fx.Node, tuple[Any, int | None, Any]] = {}
        for key, place in varying.numbers.items():
            undo.callback(put, place, place.value)
            if isinstance(place.value, tuple):
                symbols = [self._add_number(key, n, x) for n, x in enumerate(place.value)]
                put(place, type(place.value)(symbols))
            else:
                put(place, self._add_number(key, None, place.value))

    def _add_number(self, key: tuple[int, Any], index: int | None, value: float) -> Any:
        name = f"number_{len(self._numbers)}"
        if type(value) is int:
            symbol = self._inputs.add(Leaf(name, value, [Declared(low=0 if value >= 0 else _LOWEST_INTEGER)]))
        else:
            with real_tensors():
                example = torch.zeros((), dtype=torch.float64, device="cpu")
            symbol = self._inputs.add(Leaf(name, example, [])).item()
        self._numbers[self._inputs.placeholders[-1]] = (
            key,
            index,
            formula(symbol) if type(value) is int else None,
        )
        return symbol

    def describe(self, node: fx.Node, is_read: bool) -> TensorInput | NumberInput:
        if node in self._numbers:
            return NumberInput(*self._numbers[node], is_read)
        tensor = self._recorder.held[node]
        sizes = self._sizes.get(node, [None] * tensor.dim())
        return TensorInput(
            tensor, sizes, self._recorder.orders[id(tensor)], is_read, self._recorder.inputs[node].was_written
        )

    def conditions(self) -> list[Any]:
        """What the trace took for granted of the symbols."""
        symbols, now = self._inputs.symbols, self._recorder.fake_env.shape_env.replace
        numbers = [symbol for _, _, symbol in self._numbers.values() if symbol is not None]
        return [
            *(sympy.Ge(symbol, each.declared.low, evaluate=False) for symbol, each in symbols.items()),
            *(sympy.Le(symbol, _HIGHEST_INTEGER, evaluate=False) for symbol in numbers),
            *(sympy.Eq(symbol, now(symbol), evaluate=False) for symbol in symbols if now(symbol) != symbol),
        ]
