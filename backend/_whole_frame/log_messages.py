"""Counts how often a compiled call passes each call of a logger, and writes that many records afterwards."""

from __future__ import annotations

import contextlib
import logging
import re
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latebind._control_flow.objects import messages, watching
from latebind._control_flow.redirection import redirected
from latebind._tracer.interruptions import Refusal, program_frames
from latebind._whole_frame.effects import refusal
from latebind._whole_frame.reads import is_programs, may_read_state
from latebind._whole_frame.rebuilding import Make, Scope

_MOST_MESSAGES = 32
_ON_THE_WAY = ("latebind", "logging")
# How a symbol or a fake tensor looks in text.
_TRACED_VALUE = re.compile(r"(u|zuf)\d|FakeTensor|<tensor>")
_PLAIN = (bool, int, float, str, type(None))


class _Message(NamedTuple):
    logger: logging.Logger
    level: int
    text: str
    args: tuple[Any, ...]
    file: str
    line: int
    function: str


class LogMessages:
    """For one trace. It is made before any region is."""

    def __init__(self) -> None:
        # A tensor, so that branches and loops carry it as they do any other that is written to.
        self._counts: Tensor = torch.zeros(_MOST_MESSAGES, dtype=torch.int64, device="cpu")
        self._messages: dict[_Message, int] = {}
        self._has_formatted_symbol = False

    @contextlib.contextmanager
    def intercepted(self) -> Iterator[None]:
        def log(logger: logging.Logger, level: int, text: Any, args: Any, **options: Any) -> None:
            frames = (each for each, _ in traceback.walk_stack(None))
            frame = next(
                each
                for each in frames
                if str(each.f_globals.get("__name__")).partition(".")[0] not in _ON_THE_WAY
            )
            # `warning_once` and its like remember that they have been called, even by a trace.
            if not is_programs(frame) or any(
                each.f_code.co_name.endswith("_once") for each in program_frames()
            ):
                return logger._log(level, text, args, **options)
            if any(type(each) not in _PLAIN for each in (text, *args)) or options.keys() - {"stacklevel"}:
                raise refusal("logs a message that is not plain text", Refusal)
            code = frame.f_code
            with watching.paused():
                self._count(
                    _Message(logger, level, text, args, code.co_filename, frame.f_lineno, code.co_name)
                )

        with redirected({logging.Logger._log: log}):
            yield

    def _count(self, message: _Message) -> None:
        position = self._messages.setdefault(message, len(self._messages))
        if position == _MOST_MESSAGES:
            raise refusal(f"logs more than {_MOST_MESSAGES} different messages")
        self._counts[position].add_(1)

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_back is not None:
            is_formatting = messages.formats_symbols(frame.f_code) and may_read_state(frame.f_back)
            self._has_formatted_symbol |= is_formatting or frame.f_code is messages.is_only_shown.__code__

    def writes(self, output: Callable[[Any], Make]) -> list[Make]:
        if not self._messages:
            return []
        texts = (str(part) for each in self._messages for part in (each.text, *each.args))
        if self._has_formatted_symbol and any(map(_TRACED_VALUE.search, texts)):
            raise refusal("logs a message that is not plain text", Refusal)
        counts, logged = output(self._counts), list(self._messages)

        def write(scope: Scope) -> None:
            for each, count in zip(logged, counts(scope).tolist(), strict=False):
                for _ in range(count if each.logger.isEnabledFor(each.level) else 0):
                    place = each.logger.name, each.level, each.file, each.line
                    each.logger.handle(
                        each.logger.makeRecord(*place, each.text, each.args, None, each.function)
                    )

        return [write]
