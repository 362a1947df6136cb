"""Notices a model that seeds or rewinds PyTorch's default generators, which a program only draws from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from latebind._tracer.interruptions import Refusal
from latebind.lowering.errors import Location

_ADVICE = "Call torch.manual_seed before calling the program, which draws from the default generator."


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


class Seeds:
    """A trace draws nothing. Each recorded draw sets a new seed, so any other seed is the model's doing."""

    def __init__(self) -> None:
        self._generators = default_generators()
        self._seed = hash((torch.initial_seed(), id(self))) % 2**62
        self._has_drawn = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        states = [generator.get_state() for generator in self._generators]
        try:
            self._advance()
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def _advance(self) -> None:
        self._seed += 1
        for generator in self._generators:
            generator.manual_seed(self._seed)

    def were_set(self) -> bool:
        return any(generator.initial_seed() != self._seed for generator in self._generators)

    def draw(self, generator: Any) -> None:
        if generator is not None:
            raise Refusal("cannot export a draw from a torch.Generator.", f"Leave out `generator`. {_ADVICE}")
        self._has_drawn = True
        self.refuse_if_set()
        self._advance()

    def refuse_if_set(self, location: Location | None = None) -> None:
        if self._has_drawn and self.were_set():
            problem = "cannot export a model that seeds or rewinds PyTorch's generator, and draws from it."
            raise Refusal(problem, _ADVICE, location)
