"""The names that converted code calls."""

from latebind._export.callers import accepting
from latebind._export.frames import Frame
from latebind._export.lookups import subscripted
from latebind._export.spelling import spelled
from latebind._export.substitutes import callee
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
    "spelled",
    "subscripted",
    "truth",
]
