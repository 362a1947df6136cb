"""The state of one stream of calls to a loaded file, whichever host runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

# From the inputs of a signature to its outputs.
Run = Callable[..., list[Any]]


class Context(NamedTuple):
    methods: Sequence[Run]
    reset: Callable[[], None]
    cancel: Callable[[], None]


def by_reopening(open_method: Callable[[], Run], kind: str) -> Context:
    """For a host that knows no contexts: each is a load of its own, of the file as it was read."""
    run = open_method()

    def reset() -> None:
        nonlocal run
        run = open_method()

    def cancel() -> NoReturn:
        raise NotImplementedError(f"a call of {kind} cannot be cancelled")

    return Context([lambda *inputs: run(*inputs)], reset, cancel)
