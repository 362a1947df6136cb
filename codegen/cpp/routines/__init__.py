"""How each routine of `lowering.library` is called from C++, in a module of the same name."""

from latebind.codegen.cpp.routines.registry import CALLS
from latebind.lowering.discovery import import_modules_of

__all__ = ["CALLS"]

import_modules_of(__name__)
