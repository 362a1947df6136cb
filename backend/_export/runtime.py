"""The names that converted code calls."""

from latebind._export.callers import accepting
from latebind._export.frames import Frame
from latebind._export.lists import as_index, repeated
from latebind._export.lookups import subscripted
from latebind._export.spelling import formatted, modulo, spelled
from latebind._export.substitutes import callee, list_, tuple_
from latebind._export.variables import (
    contains,
    eq,
    is_,
    is_none,
    is_not,
    lacks,
    ne,
    negation,
    operand,
    read,
    shown,
    truth,
)

__all__ = [
    "Frame",
    "accepting",
    "as_index",
    "callee",
    "contains",
    "eq",
    "formatted",
    "is_",
    "is_none",
    "is_not",
    "lacks",
    "list_",
    "modulo",
    "ne",
    "negation",
    "operand",
    "read",
    "repeated",
    "shown",
    "spelled",
    "subscripted",
    "truth",
    "tuple_",
]
