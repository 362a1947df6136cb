"""PyTorch's loggers: the one that `TORCH_LOGS=output_code` switches on, and the one of fake tensors."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from torch._logging import getArtifactLogger
from torch._subclasses import fake_tensor

# PyTorch gives handlers only to the loggers that it knows, so this is a child of one.
output_code: logging.Logger = getArtifactLogger("torch._dynamo", "output_code")


@contextlib.contextmanager
def without_shape_errors() -> Iterator[None]:
    """PyTorch logs each error of a shape function as it raises it, even on a path that is only tried."""

    def has_no_error(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    fake_tensor.log.addFilter(has_no_error)
    try:
        yield
    finally:
        fake_tensor.log.removeFilter(has_no_error)
