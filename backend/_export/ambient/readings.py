"""What a traced model gets when it reads a clock or draws from one of Python's or NumPy's generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch

from latebind._export.ambient import interception, unpredictable
from latebind._export.ambient.interception import GeneratorStates, Reading
from latebind._export.ambient.unpredictable import Opaque, Origin
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeTensor
from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.interruptions import current_location
from latebind._tracer.operators import READ_CLOCK
from latebind._tracer.recorder import Recorder

# The clocks that a program can read, and whether each is monotonic.
_FOLLOWED = {"time.time": False, "time.monotonic": True, "time.perf_counter": True}
# These read the clock only if they are given no time, which is the argument at this position.
_TIME_ARGUMENT = {
    "time.asctime": 0,
    "time.ctime": 0,
    "time.gmtime": 0,
    "time.localtime": 0,
    "time.strftime": 1,
}
_UNIT_DRAWS = ("rand", "random", "random_sample")
_CLOCK_ADVICE = "Use time.time, time.monotonic or time.perf_counter, which a program reads when it runs."
_DRAW_ADVICE = "Draw with torch.rand or another of PyTorch's functions, or pass the value in as a tensor."


class SimulatedClock:
    """Plain numbers: the real time plus an offset, which grows by a step at each read."""

    def __init__(self, offset_ns: int, step_ns: int) -> None:
        self._offset, self._step = offset_ns, step_ns

    def read(self, reading: Reading) -> int | float:
        self._offset += self._step
        return reading.run() + (self._offset if reading.name.endswith("_ns") else self._offset / 1e9)


class Readings:
    """Lasts for all the traces of one export."""

    def __init__(self, simulated: SimulatedClock | None = None) -> None:
        self._simulated = simulated
        self.has_read_clock = False
        self.last_opaque: Origin | None = None
        # NumPy's generators in earlier traces. One that is met again outlives a call, so no call makes it.
        self._met_before: dict[int, Any] = {}
        self._start()

    def _start(self) -> None:
        self._states = GeneratorStates()
        self._met: dict[int, Any] = {}
        self._is_seeded: dict[int, bool] = {}  # whether every call draws the same from here on
        self._took_entropy = False

    @contextlib.contextmanager
    def traced(self, recorder: Recorder) -> Iterator[None]:
        self._recorder = recorder
        self._start()
        try:
            with interception.handled_by(self._handle):
                yield
        finally:
            self._states.restore()

    def review(self) -> bool:
        """True if only another trace can tell whether the model makes and seeds its generators."""
        is_first = bool(self._met) and not self._met_before
        self._met_before |= self._met
        return is_first

    def _handle(self, reading: Reading) -> Any:
        if not reading.is_the_programs():
            return reading.run()
        if reading.name == interception.NUMPY_ENTROPY:
            self._took_entropy = True
            return reading.run()
        if reading.name.removesuffix("_ns") in _FOLLOWED:
            return self._clock(reading)
        if reading.name.startswith(("time.", "datetime.", "os.times")):
            position = _TIME_ARGUMENT.get(reading.name)
            is_given = position is not None and any(x is not None for x in reading.args[position:])
            if is_given and _is_concrete(reading):
                return reading.run()
            return self._unpredictable(reading, _CLOCK_ADVICE)
        self._states.save(reading.generator)
        if reading.generator is not None and not isinstance(reading.generator, random.SystemRandom):
            if reading.method in ("seed", "set_state", "setstate"):
                return self._seed(reading)
            if self._repeats(reading):
                return reading.run()
        return self._unpredictable(reading, _DRAW_ADVICE)

    def _clock(self, reading: Reading) -> Any:
        self.has_read_clock = True
        if self._simulated is not None:
            return self._simulated.read(reading)
        nanoseconds = READ_CLOCK(_FOLLOWED[reading.name.removesuffix("_ns")])
        return nanoseconds.item() if reading.name.endswith("_ns") else (nanoseconds.double() / 1e9).item()

    def _seed(self, reading: Reading) -> None:
        has_seed = any(x is not None for x in (*reading.args, *reading.kwargs.values()))
        is_fixed = reading.method == "seed" and has_seed and _is_concrete(reading) and self._runs_once()
        self._is_seeded[self._key(reading.generator)] = is_fixed
        if is_fixed:
            reading.run()

    def _repeats(self, reading: Reading) -> bool:
        """Whether every call draws this same value, because it has seeded the generator."""
        key = self._key(reading.generator)
        if key not in self._is_seeded:
            is_new = not isinstance(reading.generator, random.Random) and key not in self._met_before
            self._is_seeded[key] = is_new and not self._took_entropy
        if not (self._runs_once() and _is_concrete(reading)):
            self._is_seeded[key] = False  # How far the generator gets depends on data.
        return self._is_seeded[key]

    def _runs_once(self) -> bool:
        return self._recorder.graphs.region.parent is None

    def _key(self, generator: Any) -> int:
        if isinstance(generator, random.Random):
            return id(generator)
        source = getattr(generator, "_bit_generator", generator)
        self._met[id(source)] = source
        return id(source)

    def _unpredictable(self, reading: Reading, advice: str) -> Any:
        origin = Origin(reading.name, advice, current_location())
        if reading.method == "shuffle":
            items = reading.args[0] if reading.args else None
            if not isinstance(items, list):
                raise origin.refusal()
            items[:] = items if len(items) < 2 else [Opaque(origin)] * len(items)
            return None
        if reading.kwargs.get("out") is not None:
            raise origin.refusal()
        sample = reading.run() if _is_concrete(reading) else None
        if isinstance(sample, float):
            return unpredictable.number(self._recorder, origin, float, _bounds(reading))
        if type(sample) is int:
            return unpredictable.number(self._recorder, origin, int)
        self.last_opaque = origin
        return Opaque(origin)


def _is_concrete(reading: Reading) -> bool:
    leaves = tree_leaves((reading.args, reading.kwargs))
    return not any(isinstance(leaf, (Opaque, FakeTensor, *SYMBOLIC)) for leaf in leaves)


def _bounds(reading: Reading) -> tuple[float, float] | None:
    """With these, a comparison with a probability of 0 is decided."""
    if reading.method == "uniform" and len(reading.args) == 2:
        return float(min(reading.args)), float(max(reading.args))
    if reading.method in _UNIT_DRAWS or (
        reading.method == "uniform" and not (reading.args or reading.kwargs)
    ):
        return 0.0, 1 - torch.finfo(torch.float64).eps / 2
    return None
