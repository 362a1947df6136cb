"""The names that converted code calls."""

from latebind._control_flow.merge.growing_list import as_index, repeated
from latebind._control_flow.runtime.builtin_functions import callee, list_, tuple_
from latebind._control_flow.runtime.call_frame import Frame
from latebind._control_flow.runtime.callers import accepting
from latebind._control_flow.runtime.formatting import concatenated, formatted, message, modulo
from latebind._control_flow.runtime.lookups import subscripted
from latebind._control_flow.runtime.sequences import may_have_items
from latebind._control_flow.runtime.variables import (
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
    "concatenated",
    "contains",
    "eq",
    "formatted",
    "is_",
    "is_none",
    "is_not",
    "lacks",
    "list_",
    "may_have_items",
    "message",
    "modulo",
    "ne",
    "negation",
    "operand",
    "read",
    "repeated",
    "shown",
    "subscripted",
    "truth",
    "tuple_",
]
