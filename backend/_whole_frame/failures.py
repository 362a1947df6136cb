"""A graph raises only built-in exceptions, with messages that were written before its values were known.

So a call that fails is made again in eager, if the failed one has left nothing behind.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator

from torch import fx

from latebind._capture.partition import is_random
from latebind._tracer.operators import REQUIRE
from latebind._whole_frame.outputs import Graphs


def can_be_repeated(graphs: Graphs) -> bool:
    return not (graphs.updated or any(map(is_random, _nodes(graphs))))


def own_exception(graphs: Graphs) -> str | None:
    """The name of a class that the program raises for some data, and that is not built in."""
    parts = (str(node.args[1]).partition(": ") for node in _nodes(graphs) if node.target is REQUIRE)
    return next((x for x, colon, _ in parts if colon and x.isidentifier() and not hasattr(builtins, x)), None)


def _nodes(graphs: Graphs) -> Iterator[fx.Node]:
    modules = (each for each in graphs.forward.modules() if isinstance(each, fx.GraphModule))
    return (node for module in modules for node in module.graph.nodes)
