"""A higher-order operator whose subgraphs are already functional ATen graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from latebind._torch_private.tensor_kinds import has_own_operators

Rule = Callable[..., tuple[Tensor, ...]]


class RegionOperator(HigherOrderOperator):
    """`run` is what it means, and `fake` gives its results' shapes. Both take the operator's arguments."""

    def __init__(self, name: str, run: Rule, fake: Rule) -> None:
        super().__init__(name)
        self._run, self._fake = run, fake
        self.py_impl(DispatchKey.CompositeExplicitAutograd)(run)
        self.py_impl(DispatchKey.Autograd)(self._under_autograd)
        self.py_impl(FakeTensorMode)(self._on_fake_tensors)
        self.py_impl(proxy_tensor.ProxyTorchDispatchMode)(self._recorded)
        self.py_functionalize_impl(self._functionalized)

    def __call__(self, /, *args: Any) -> Any:
        if _needs_each_call(args) and not torch.overrides.has_torch_function(args):
            return self._run(*args)
        return super().__call__(*args)

    def _under_autograd(self, *args: Any) -> Any:
        """Autograd follows the calls of the path that runs."""
        needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        if needs_gradient and torch.is_grad_enabled():
            return self._run(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self(*args)

    def _on_fake_tensors(self, mode: FakeTensorMode, *args: Any) -> Any:
        with mode:
            return self._fake(*args)

    def _functionalized(self, context: Any, *args: Any) -> Any:
        with context.redispatch_to_next():
            return context.wrap_tensors(self(*context.unwrap_tensors(args)))

    def _recorded(self, mode: Any, *args: Any) -> Any:
        tracer = mode.tracer
        for subgraph in (x for x in args if isinstance(x, fx.GraphModule)):
            tracer.root.register_module(tracer.get_fresh_qualname("region"), subgraph)
        proxy = tracer.create_proxy("call_function", self, tuple(map(tracer.unwrap_proxy, args)), {})
        results = proxy_tensor.track_tensor_tree(self(*args), proxy, constant=None, tracer=tracer)
        with mode:  # A result's strides and aliases depend on the path, and the rest of the trace must not.
            return tuple(x.clone(memory_format=torch.contiguous_format) for x in results)


def _needs_each_call(args: Sequence[Any]) -> bool:
    """A user's dispatch mode, a tensor subclass and `torch.func` have no rule for the operator as a whole."""
    mode = _get_current_dispatch_mode()
    if (mode is not None and not mode.is_infra_mode()) or torch._C._are_functorch_transforms_active():
        return True
    tensors = (x for x in args if isinstance(x, Tensor) and not isinstance(x, FakeTensor | FunctionalTensor))
    return any(map(has_own_operators, tensors)) or torch.autograd.forward_ad._current_level >= 0


def is_region_operator(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)
