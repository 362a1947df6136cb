"""Calls the model on the example with real tensors, and then undoes all that the call did."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._boundary.dense import has_data
from latebind._control_flow.objects import watching
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._export.ambient import interception
from latebind._export.ambient.interception import GeneratorStates, Reading
from latebind._export.state.assignments import held_tensors_by_place
from latebind._torch_private import schemas
from latebind._torch_private.fake_tensors import TorchDispatchMode
from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.symbols import tree_leaves, tree_map
from latebind._torch_private.tensor_kinds import is_placeholder, storage_key
from latebind._tracer.seeding import default_generators

# An example may be made up, and a loop on data need not end for it.
_SECONDS_FOR_A_CALL = 20
_FEWEST_OPERATORS = 100_000  # so that a model which is merely large is not stopped


class TooLong(Exception):
    """The call has not ended."""


class Journal(TorchDispatchMode):
    """Copies a storage that is older than the journal before an operator first writes to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._new: set[int] = set()
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._calls, self._deadline = 0, time.monotonic() + _SECONDS_FOR_A_CALL

    def save(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and has_data(tensor):
            key = storage_key(tensor)
            if key not in self._new and key not in self._saved:
                self._saved[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()

    def saved(self) -> list[Tensor]:
        return [_as_bytes(storage) for storage, _ in self._saved.values()]

    def restore(self) -> None:
        for storage, before in self._saved.values():
            if storage.nbytes() != before.nbytes():
                storage.resize_(before.nbytes())
            if not torch.equal(_as_bytes(storage), _as_bytes(before)):  # It may be mapped read-only.
                storage.copy_(before)

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._calls += 1
        if self._calls > _FEWEST_OPERATORS and time.monotonic() > self._deadline:
            raise TooLong
        if not isinstance(op, schemas.OpOverload):
            return op(*args, **kwargs)
        if schemas.is_mutating(op):
            given = schemas.by_name(op, args, kwargs)
            for tensor in tree_leaves([given.get(name) for name in schemas.written_names(op)]):
                self.save(tensor)
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and not op.is_view and has_data(result):
            operands = (x for x in args if isinstance(x, Tensor) and has_data(x))
            if storage_key(result) not in map(storage_key, operands):
                self._new.add(storage_key(result))
        return result


def _as_bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def copied(values: Any) -> Any:
    """With the same strides, and sharing memory as the originals do."""
    storages: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_jagged(value) or not has_data(value) or value.is_conj() or value.is_neg():
            return value.detach().clone()
        if storage_key(value) not in storages:
            storages[storage_key(value)] = value.untyped_storage().clone()
        layout = value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype, device=value.device).set_(
            storages[storage_key(value)], *layout
        )

    return tree_map(copy, values)


@contextlib.contextmanager
def leaving_generators() -> Iterator[Callable[[], None]]:
    """Puts back PyTorch's, Python's and NumPy's. It gives a function that does so early."""
    torch_states = [(generator, generator.get_state()) for generator in default_generators()]
    python_states = GeneratorStates()

    def save_and_run(reading: Reading) -> Any:
        python_states.save(reading.generator)
        return reading.run()

    def rewind() -> None:
        python_states.restore()
        for generator, state in torch_states:
            generator.set_state(state)

    try:
        with interception.handled_by(save_and_run):
            yield rewind
    finally:
        rewind()


class Eager:
    def __init__(self, model: Callable[..., Any], example: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self.model, self.example = model, example
        self.also_held: Sequence[Tensor] = ()  # tensors that the model's objects may not lead to

    @property
    def has_data(self) -> bool:
        return not any(isinstance(x, Tensor) and is_placeholder(x) for x in tree_leaves(self.example))

    @contextlib.contextmanager
    def undone(self) -> Iterator[Run]:
        snapshot = ObjectSnapshot([self.model])
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # Otherwise `torch.cond`, or a compiled part of the model, would be compiled for this one call.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            run = Run(self, snapshot, stack.enter_context(leaving_generators()))
            stack.callback(snapshot.restore)
            stack.callback(run.rewind_tensors)
            yield run

    def may_raise(self, kind: type[Exception]) -> bool:
        """False if the model is known not to raise this on the example."""
        try:
            if self.has_data:
                with self.undone() as run:
                    run.call()
        except Exception as error:
            return type(error) is kind
        return not self.has_data


class Run:
    def __init__(self, eager: Eager, snapshot: ObjectSnapshot, rewind_generators: Callable[[], None]) -> None:
        self._eager, self._rewind_generators, self._journal = eager, rewind_generators, Journal()
        self._snapshot = snapshot
        self.arguments: list[Any] = []  # the leaves of those of the last call
        found = [*(tensor for _, tensor in held_tensors_by_place(snapshot)), *eager.also_held]
        tensors = [x for x in {id(x): x for x in found}.values() if has_data(x)]
        self._views = [(tensor, tensor.data) for tensor in tensors]
        self._generators = [
            (x, x.get_state()) for x in snapshot.reached.values() if isinstance(x, torch.Generator)
        ]
        for tensor in tensors:
            # Batch norm and NumPy write without saying so. Parameters are too many to copy in advance.
            if not isinstance(tensor, torch.nn.Parameter):
                self._journal.save(tensor)

    def call(self, inside: contextlib.AbstractContextManager[Any] | None = None) -> Any:
        args, kwargs = copied(self._eager.example)
        self.arguments = tree_leaves((args, kwargs))
        with self._journal, inside or contextlib.nullcontext(), watching.following_calls(self._snapshot):
            return self._eager.model(*args, **kwargs)

    def observe(self, result: Any) -> Any:
        """A copy of the result, of the arguments and of the memory that the model may have written."""
        return copied([result, self.arguments, self._journal.saved()])

    def rewind_tensors(self) -> None:
        """And the generators. Python's objects stay as they are."""
        self._journal.restore()
        for tensor, view in self._views:
            if tensor.dtype != view.dtype or not tensor.is_set_to(view):  # after `.data =` or `set_`
                tensor.data = view
        for generator, state in self._generators:
            generator.set_state(state)
        self._rewind_generators()
