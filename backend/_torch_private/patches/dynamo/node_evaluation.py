"""Lets us decide how Dynamo evaluates each call of its graph on fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo import utils
from torch._guards import TracingContext
from torch.fx import Node

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.symbols import tree_leaves


def install(evaluate: Callable[[Node, list[Any], Callable[[], Any]], Any]) -> None:
    """`evaluate(node, operands, run)` gives the node's value; `run()` computes it as Dynamo would."""

    def run_node(original: Hook, tracer: object, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
        shape_env = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
        assert shape_env is not None
        value = evaluate(
            node, tree_leaves((args, kwargs)), lambda: original(tracer, node, args, kwargs, *rest)
        )
        # A form may read sizes that its result does not show. The ATen graph binds those.
        shape_env.ignorable_fresh_unbacked_symbols.extend(shape_env.pending_fresh_unbacked_symbols)
        return value

    intercept(utils, "run_node", run_node)
