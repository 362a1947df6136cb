"""The options of `torch.compile(..., backend="latebind", options=...)`."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from latebind.lowering.errors import SetupError

_CHOICES: dict[str, tuple[object, ...]] = {
    "target": (None, "cpu", "triton"),
    "freeze": (False, True),
    "fallback": ("allow", "error"),
}
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    target: str | None = None
    freeze: bool = False
    fallback: str = "allow"
    mode: str | None = None

    @staticmethod
    def parse(options: Mapping[str, object] | None = None, mode: str | None = None) -> Options:
        if mode not in _MODES:
            raise SetupError(f"latebind has no mode {mode!r}.", advice=f"Use one of {_listing(_MODES)}.")
        for name, value in (options or {}).items():
            if name not in _CHOICES:
                close = difflib.get_close_matches(str(name), _CHOICES, n=1)
                guess = f"Did you mean {close[0]!r}? " if close else ""
                advice = f"{guess}The options are {_listing(tuple(_CHOICES))}."
                raise SetupError(f"latebind has no option {name!r}.", advice=advice)
            if value not in _CHOICES[name]:
                advice = f"Use one of {_listing(_CHOICES[name])}."
                raise SetupError(f"latebind's option {name!r} cannot be {value!r}.", advice=advice)
        return Options(mode=mode, **(options or {}))  # type: ignore[arg-type]


def _listing(choices: tuple[object, ...]) -> str:
    return ", ".join(repr(choice) for choice in choices if choice is not None)
