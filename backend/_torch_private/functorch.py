"""The insides of `torch.vmap` and `torch.func.jvp`, which the other transforms call too."""

from __future__ import annotations

from torch._functorch.eager_transforms import _jvp_with_argnums as jvp_impl
from torch._functorch.vmap import vmap_impl
from torch.utils._pytree import _broadcast_to_and_flatten as dims_by_leaf

__all__ = ["dims_by_leaf", "jvp_impl", "vmap_impl"]
