"""From a line of a GraphModule's generated code, such as a quantised model's, to the user's."""

from __future__ import annotations

import itertools
import types

from torch import fx


def original_trace(frame: types.FrameType) -> str | None:
    """Where the node that `frame` is running was traced, if the frame is a GraphModule's."""
    code = frame.f_code
    module = frame.f_locals.get("self") if code.co_filename.startswith("<eval_with_key>") else None
    if not isinstance(module, fx.GraphModule):
        return None
    index = (module._lineno_map or {}).get(frame.f_lineno - code.co_firstlineno)
    node = None if index is None else next(itertools.islice(module.graph.nodes, index, None), None)
    return node and node.meta.get("stack_trace")
