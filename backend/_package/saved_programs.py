"""Reads a .pt2 for the command line."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram


def load_program(path: Path) -> ExportedProgram:
    """Raises one `ValueError` for a bad file, where PyTorch logs a traceback."""
    logged: list[BaseException] = []

    def hold_back(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            logged.append(record.exc_info[1])
        return False

    logger = logging.getLogger("torch.export")
    with path.open("rb") as file:
        logger.addFilter(hold_back)
        try:
            if zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:  # PyTorch's reader does not verify the checksums.
                    if damaged := archive.testzip():
                        raise zipfile.BadZipFile(f"the checksum of {damaged!r} does not match")
                file.seek(0)
                return torch.export.load(file)
        except Exception as error:
            cause = [*logged, error][0]
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise ValueError(
                f"{path} is damaged, or not a program saved by torch.export.save: {reason}"
            ) from None
        finally:
            logger.removeFilter(hold_back)
    raise ValueError(f"{path} is not a program saved by torch.export.save")
