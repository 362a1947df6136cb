"""The names that converted code calls."""

from latebind._export.callers import accepting
from latebind._export.frames import Frame
from latebind._export.substitutes import callee, subscripted
from latebind._export.variables import contains, eq, is_none, lacks, ne, negation, operand, read, shown, truth

__all__ = [
    "Frame",
    "accepting",
    "callee",
    "contains",
    "eq",
    "is_none",
    "lacks",
    "ne",
    "negation",
    "operand",
    "read",
    "shown",
    "subscripted",
    "truth",
]
