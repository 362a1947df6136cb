"""NumPy arrays that come from traced tensors. What is done to them is traced as PyTorch's operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from latebind._control_flow.objects import watching
from latebind._control_flow.runtime.formatting import is_asked_by_us
from latebind._control_flow.source.usage import can_convert
from latebind._torch_private import numpy_functions
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._tracer.interruptions import NeedsConversion, Refusal, asking_frame

Function = Callable[..., Any]
# A program fills these in afterwards, perhaps from data.
_CONSTRUCTORS = (np.empty, np.full, np.ones, np.zeros)
_BINARY = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_OTHERS = "abs eq ge getitem gt invert le lt ne neg pos setitem"


class Array:
    """Stands in for an `ndarray` or one of NumPy's scalars. It shares its tensor's memory."""

    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        watching.watcher_now().has_arrays = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the program's `isinstance(x, np.ndarray)` holds."""
        return Array if is_asked_by_us() else np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if not hasattr(numpy_functions.ndarray, name):
            _refuse(f"ndarray.{name}")
        if name in ("item", "tolist"):
            return getattr(self.tensor, name)
        found = getattr(numpy_functions.ndarray(self.tensor), name)
        return functools.partial(_call, found) if callable(found) else _as_arrays(found)

    def __array_function__(self, function: Function, _: Any, args: Any, kwargs: Any) -> Any:
        return _traced(function)(*args, **kwargs)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            _refuse(f"numpy.{function.__name__}.{method}")
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
            if type(kwargs["out"]) is not Array:
                needs_data()
        return _traced(function)(*args, **kwargs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        needs_data()

    def __iter__(self) -> Iterator[Array]:
        return map(Array, self.tensor)

    def __repr__(self) -> str:
        return repr(self.tensor)


def _forward_to_tensor(name: str, convert: Function) -> None:
    setattr(Array, f"__{name}__", lambda self: convert(self.tensor))


def _forward_to_numpy(name: str) -> None:
    method = getattr(numpy_functions.ndarray, f"__{name}__")
    setattr(Array, f"__{name}__", lambda *args: _call(method, *args))


for _convert in (bool, float, int, len, operator.index):
    _forward_to_tensor(_convert.__name__, _convert)
for _name in (*_OTHERS.split(), *(side + name for name in _BINARY.split() for side in ("", "r", "i"))):
    _forward_to_numpy(_name)


def tensor_of(value: Any) -> Any:
    return value.tensor if type(value) is Array else value


def needs_data() -> NoReturn:
    """NumPy wants elements. In a converted function it is not called, so that one gets a second try."""
    watching.watcher_now().has_arrays = True
    if (frame := asking_frame()) is not None and can_convert(frame):
        raise NeedsConversion(frame)
    raise Refusal(
        "cannot export this use of an array that depends on data, because the code needs its elements.",
        "NumPy's own functions can be traced, but no other library's. Use those, or PyTorch's.",
    )


def _refuse(name: str) -> NoReturn:
    raise Refusal(
        f"cannot export `{name}` of an array that depends on data.", "Use PyTorch's operators for this."
    )


def _mapped(convert: Function, value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(convert, (value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        items = [_mapped(convert, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return convert(value)


def _as_operand(value: Any) -> Any:
    if type(value) is Array:
        return numpy_functions.ndarray(value.tensor)
    if isinstance(value, np.ndarray | np.generic):
        return numpy_functions.ndarray(torch.from_numpy(np.array(value)))
    is_dtype = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    return np.dtype(value).name if is_dtype else value


def _as_arrays(result: Any) -> Any:
    return _mapped(lambda x: Array(x.tensor) if isinstance(x, numpy_functions.ndarray) else x, result)


def _call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    options = {name: _mapped(_as_operand, value) for name, value in kwargs.items()}
    return _as_arrays(function(*_mapped(_as_operand, args), **options))


def _traced(function: Any) -> Function:
    if isinstance(function, type):  # such as np.float32
        return lambda value: _traced(np.array)(value, dtype=function)
    if (counterpart := numpy_functions.counterpart(function)) is None:
        _refuse(f"numpy.{function.__name__}")
    return functools.partial(_call, counterpart)


def substitute_for(function: Any) -> Function | None:
    """For converted code: what to call in place of a function that makes arrays or takes them."""
    if function is torch.from_numpy:
        return lambda array: array.tensor.detach() if type(array) is Array else function(array)
    is_function = isinstance(function, np.ufunc) or (
        getattr(function, "__module__", None) == "numpy"
        and (not isinstance(function, type) or issubclass(function, np.generic))
    )
    if not is_function:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        _mapped(leaves.append, (*args, *kwargs.values()))
        has_arrays = watching.watcher_now().has_arrays
        is_traced = any(
            isinstance(x, Array | Tensor) or (has_arrays and isinstance(x, SYMBOLIC)) for x in leaves
        )
        return (_traced(function) if is_traced or (has_arrays and function in _CONSTRUCTORS) else function)(
            *args, **kwargs
        )

    return call


class Table:
    """A real array in converted code, which a traced one may index."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Any:
        is_traced = any(type(each) is Array for each in (index if type(index) is tuple else [index]))
        return _call(operator.getitem, self._array, index) if is_traced else self._array[index]
