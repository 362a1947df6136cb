"""The routines that a target supplies whole, each defined by its reference implementation.

A reference takes the shapes of the results and then the call's arguments, and returns the results.
"""

from latebind.lowering.discovery import import_modules_of
from latebind.lowering.library.registry import ROUTINES

__all__ = ["ROUTINES"]

import_modules_of(__name__)
