"""Keeps a random draw whose result is unused, since it still advances the generator.

PyTorch drops one as dead code unless a setting of Inductor says otherwise.
"""

from __future__ import annotations

from torch.fx import Node

from latebind._torch_private.patches.gate import intercept


def install() -> None:
    intercept(Node, "is_impure", lambda original, node, impure_random=True: original(node, True))
