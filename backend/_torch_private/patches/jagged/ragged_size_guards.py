"""Drops guards on the ragged size of a jagged tensor that the graph itself builds.

That size is a name, not a number, and no input holds it, so Dynamo fails when it prints such a guard.
"""

from __future__ import annotations

from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.singleton_int import SingletonInt

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(ShapeEnv, "produce_guards_verbose", _produce_guards)


def _produce_guards(original: Hook, shape_env: ShapeEnv, *args: Any, **kwargs: Any) -> Any:
    built = {
        symbol
        for symbol, value in shape_env.backed_var_to_val.items()
        if isinstance(value, SingletonInt)
        and all(source.is_ephemeral() for source in shape_env.var_to_sources.get(symbol, ()))
    }
    shape_env.guards[:] = [guard for guard in shape_env.guards if not guard.expr.free_symbols & built]
    return original(shape_env, *args, **kwargs)
