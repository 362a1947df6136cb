"""The logger that `TORCH_LOGS=output_code` switches on."""

from __future__ import annotations

import logging

from torch._logging import getArtifactLogger

# PyTorch gives handlers only to the loggers that it knows, so this is a child of one.
output_code: logging.Logger = getArtifactLogger("torch._dynamo", "output_code")
