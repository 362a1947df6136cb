"""Sees each call of PyTorch's API first, and does what Dynamo does before it consults the forms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from latebind._capture.table import forms_of
from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.objects import watching
from latebind._control_flow.runtime import arrays, scans, structured_operators
from latebind._export import custom_operators, sparse
from latebind._export.ambient import unpredictable
from latebind._export.guard_resolver import GuardResolver
from latebind._torch_private import builtins, schemas
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.region_operator import is_region_operator
from latebind._torch_private.symbols import UndecidedGuard, require, tree_leaves, tree_map
from latebind._torch_private.tensor_kinds import is_transformed, wrapper_to_ask
from latebind._tracer.interruptions import Refusal, current_location

Function = Callable[..., Any]
_REGION_OPERATORS = structured_operators.OPERATORS | scans.OPERATORS
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
_SIZED_METHODS = "expand narrow new_empty new_ones new_zeros repeat reshape roll select tile topk view"
# Functions whose integers may be given as tensors, by the position of the first such argument.
_TAKE_SIZES: dict[Any, int] = {
    **dict.fromkeys(
        (torch.empty, torch.eye, torch.ones, torch.rand, torch.randn, torch.randperm, torch.zeros), 0
    ),
    **{
        getattr(owner, name): 1
        for name in _SIZED_METHODS.split()
        for owner in (torch, Tensor)
        if hasattr(owner, name)
    },
}

# Functions that return a view for some strides, and a copy for others.
_RESHAPES = (
    torch.flatten,
    torch.ravel,
    torch.reshape,
    Tensor.flatten,
    Tensor.ravel,
    Tensor.reshape,
    Tensor.reshape_as,
)
_READ_STRIDES = (torch.as_strided, Tensor.as_strided, Tensor.as_strided_)
_SET_DATA = vars(torch.Tensor.__base__)["data"].__set__


class ExportMode(TorchFunctionMode):
    def __init__(self, resolver: GuardResolver) -> None:
        super().__init__()
        self.resolver, self.recorder = resolver, resolver.inputs.recorder

    def __torch_function__(
        self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = (
            self._with_fakes(args),
            {name: self._with_fakes(x) for name, x in (kwargs or {}).items()},
        )
        unpredictable.refuse_if_among([*args, *kwargs.values()])
        if kwargs.get("generator") is torch.default_generator:
            kwargs["generator"] = None
        with self:
            if kind := wrapper_to_ask(kinds):
                return kind.__torch_function__(func, kinds, args, kwargs)  # so that its calls get their forms
            if (result := self._trace_ourselves(func, args, kwargs)) is not NotImplemented:
                return result
        resolved = set()
        with self._inside_pytorch(), watching.paused_for(func):
            while True:
                try:
                    return self._note_strides(func, args, kwargs, _call(func, args, kwargs))
                except UndecidedGuard as error:  # from a shape function, whose guards are not resolved
                    if error.cond in resolved or self.resolver.resolve(error.cond) is None:
                        raise self.resolver.refusal(error.cond) from None
                    resolved.add(error.cond)

    def _note_strides(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        lays_out = func is Tensor.contiguous or (
            func is Tensor.to and kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format
        )
        if not (lays_out or func in _RESHAPES or func in _READ_STRIDES):
            return result
        recorder, source = self.recorder, args[0] if args else kwargs["input"]
        if is_jagged(source) or is_transformed(source):
            return result
        if not (inputs := recorder.strides.deciding(recorder.view_of(source))):
            return result
        if func in _READ_STRIDES:
            recorder.strides.need(inputs, current_location())
        elif source.dtype == result.dtype and (lays_out or source.dim() > 1):
            result = recorder.twin(result)
            recorder.strides.add_call(recorder.view_of(source), recorder.view_of(result))
            recorder.view_of(result).is_made_contiguous = func is Tensor.contiguous
        return result

    def _with_fakes(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._with_fakes, value))
        return self.recorder.fake(arrays.tensor_of(value))

    @contextlib.contextmanager
    def _inside_pytorch(self) -> Iterator[None]:
        before, self.resolver.inside_pytorch = self.resolver.inside_pytorch, True
        try:
            yield
        finally:
            self.resolver.inside_pytorch = before

    def _call_operator(self, op: schemas.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return custom_operators.trace_through(self.resolver.inputs, op, args, kwargs)

    def _trace_ourselves(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_region_operator(func):
            if func.name() not in _REGION_OPERATORS:
                raise Refusal(
                    f"cannot export the operator `{func.name()}`.", "Write it as a Python loop or branch."
                )
            return _REGION_OPERATORS[func.name()](*args, **kwargs)
        if isinstance(func, schemas.OpOverloadPacket) and not str(func).startswith("aten."):
            for form in forms_of(func):  # which may take numbers that no overload does
                if (result := form(*args, **kwargs)) is not NotImplemented:
                    return result
            func = schemas.resolve_overload(func, args, kwargs)
        if isinstance(func, schemas.OpOverload):
            return self._call_operator(func, args, kwargs)
        if any(isinstance(x, GrowingList) for x in (*args, *kwargs.values())):
            return _with_growing_list(func, *args, **kwargs)
        if func in sparse.CONSTRUCTORS:
            return sparse.CONSTRUCTORS[func](*args, **kwargs)
        if func is Tensor.numpy:
            return arrays.Array(args[0].detach().cpu())
        if func is Tensor.__array__:
            arrays.needs_data()
        if func is Tensor.tolist:  # It was called on a real tensor, and a fake one has its own.
            return args[0].tolist()
        if func == _SET_DATA:
            return self.recorder.rebind(*args)
        if func is Tensor.__format__ and _is_integer(args[0]):  # The string may be a key.
            self.resolver.convert_caller()
        if func in (torch.equal, Tensor.equal):
            return _equal(*args, **kwargs)
        if func in (torch.allclose, Tensor.allclose):
            return torch.isclose(*args, **kwargs).all().item()
        if func in (torch.is_nonzero, Tensor.is_nonzero):
            return (args[0] != 0).item()
        return NotImplemented


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if func is Tensor.__getitem__ and any(map(_is_transformed_integer, tree_leaves(args[1]))):
        return _at_transformed_integers(*args)
    if func in (Tensor.__getitem__, Tensor.__setitem__):
        args = (args[0], _subscript(args[1]), *args[2:])
    elif func in _TAKE_SIZES:
        first = _TAKE_SIZES[func]
        args, kwargs = (*args[:first], *tree_map(_as_size, tuple(args[first:]))), tree_map(_as_size, kwargs)
    elif func is torch.nn.functional.pad:
        args = (args[0], *tree_map(_as_size, tuple(args[1:2])), *args[2:])
    elif func is torch.arange:
        args = [x.item() if isinstance(x, Tensor) else x for x in args]
    elif func is torch.tensor and any(isinstance(x, (*SYMBOLIC, Tensor)) for x in tree_leaves(args[0])):
        return (
            args[0].to(**kwargs).clone() if isinstance(args[0], Tensor) else builtins.tensor(*args, **kwargs)
        )
    return func(*args, **kwargs)


def _is_integer(value: Any) -> bool:
    is_real = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
    return is_real and value.dim() == 0 and value.dtype not in (torch.bool, torch.uint8)


def _is_transformed_integer(value: Any) -> bool:
    return _is_integer(value) and is_transformed(value)


def _at_transformed_integers(x: Tensor, index: Any) -> Tensor:
    """Under `vmap` such an integer differs between the items, so it has no Python value."""
    items = list(index) if isinstance(index, tuple) else [index]
    kept = [slice(None) if _is_transformed_integer(each) else each for each in items]
    if any(each is None or each is ... or isinstance(each, Tensor | list) for each in kept):
        return x[index]
    remaining = (each for each, item in zip(items, kept, strict=True) if isinstance(item, slice))
    picks = [each if isinstance(each, Tensor) else None for each in remaining]
    return torch.ops.aten.index.Tensor(x[tuple(kept)], picks)


def _as_size(value: Any) -> Any:
    return value.item() if _is_integer(value) else value


def _subscript(index: Any) -> Any:
    """PyTorch would read an integer tensor in a subscript as a Python int."""
    if isinstance(index, tuple):
        return tuple(map(_subscript, index))
    if isinstance(index, slice):
        return slice(
            *(x.item() if isinstance(x, Tensor) else x for x in (index.start, index.stop, index.step))
        )
    if (
        isinstance(index, list)
        and index
        and all(_is_integer(x) or isinstance(x, int | torch.SymInt) for x in index)
    ):
        return (
            index if all(isinstance(x, int) for x in index) else builtins.tensor(list(map(_as_size, index)))
        )
    return _as_size(index)


def _equal(input: Tensor, other: Tensor) -> Any:
    if input.dim() != other.dim():
        return False
    same_shape: Any = True
    for a, b in zip(input.shape, other.shape, strict=True):
        same_shape &= a == b
    return structured_operators.cond(same_shape, lambda: (input == other).all().item(), lambda: False)


def _with_growing_list(func: Any, *args: Any, **kwargs: Any) -> Any:
    items = args[0] if args else kwargs.pop("tensors", None)
    if isinstance(items, GrowingList):
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        if func in (*_CONCATENATIONS, torch.stack, torch.vstack, torch.hstack):
            require(items.size() > 0, f"torch.{func.__name__} expects a non-empty list of tensors")
            if func in (torch.vstack, torch.hstack):
                return _stacked_by_rank(items, func is torch.vstack)
            return items.stacked().movedim(0, dim).contiguous() if func is torch.stack else items.joined(dim)
        if func in (torch.tensor, torch.as_tensor):
            stacked = items.stacked()
            is_float = items.of_numbers and stacked.is_floating_point()
            dtype = kwargs.get("dtype") or (torch.get_default_dtype() if is_float else stacked.dtype)
            return stacked.to(kwargs.get("device") or stacked.device, dtype, copy=True)
    if func is Tensor.new_tensor:
        return (
            args[1]
            .stacked()
            .to(kwargs.get("device") or items.device, kwargs.get("dtype") or items.dtype, copy=True)
        )
    return next(x for x in (*args, *kwargs.values()) if isinstance(x, GrowingList)).refuse()


def _stacked_by_rank(items: GrowingList, vertically: bool) -> Tensor:
    rank = items.head.dim() - (items.axis is None)
    if vertically:
        return items.joined(0) if rank > 1 else items.stacked() if rank else items.stacked()[:, None]
    return items.joined(min(rank - 1, 1)) if rank else items.stacked()
