"""Plans memory: which tensors share a block, when each block is allocated, reused and freed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from latebind.lowering.tensor_ir import ir, sizes
from latebind.lowering.tensor_ir.expr import Reduce, indices_of, loads, walk
from latebind.lowering.tensor_ir.values import Storage, Value, same_strides, storage_of


def plan_memory(program: ir.Program) -> None:
    _assign_storage(program.body)
    for block in ir.all_blocks(program.body):
        _compute_in_place(block)
    _mark_escapes(program.body)
    _schedule(program.body, [])


def _storages(items: Iterable[Any]) -> list[Storage]:
    return [storage_of(item) for item in items if isinstance(item, Value)]


def _assign_storage(block: ir.Block) -> None:
    for param in block.params:
        if isinstance(param, Value):
            param.storage = Storage(param)
    for op in block.ops:
        for inner in op.blocks:
            _assign_storage(inner)
        if isinstance(op, ir.View):
            source, result = op.source, op.result
            before = sizes.floor_div(source.offset * source.dtype.itemsize, result.dtype.itemsize)
            result.storage, result.offset = source.storage, before + op.start
        elif isinstance(op, ir.Scatter):
            op.result.storage, op.result.offset = op.base.storage, op.base.offset
        else:
            for result in op.tensors:
                result.storage = Storage(result, escapes=isinstance(op, ir.Fallback))


def _can_overwrite(op: ir.Map, old: Value) -> bool:
    """Whether a map may write its result over `old`, having read each element just before."""
    new, parts = op.result, list(walk(op.expressions))
    if len(op.results) > 1 or (new.dtype, new.shape, new.device, 0) != (
        old.dtype,
        old.shape,
        old.device,
        old.offset,
    ):
        return False
    if not same_strides(old.shape, new.strides or (), old.strides or ()):
        return False
    reads = [load for load in loads(parts) if load.value.storage is old.storage]
    in_step = all(load.value is old and load.indices == indices_of(old.shape) for load in reads)
    return in_step and not any(isinstance(part, Reduce) for part in parts)


def _compute_in_place(block: ir.Block) -> None:
    """Lets a map overwrite a tensor that it is the last to read, or the input that it is stored to."""
    last_read: dict[Storage, ir.Op] = {}
    stores = {op.source: op for op in block.ops if isinstance(op, ir.Store)}
    targets = {store.target for store in stores.values()}
    for op in block.ops:
        read = ir.tensors_read(op)
        if isinstance(op, ir.Store | ir.Yield):  # These want an input's new contents, not its old ones.
            read = [value for value in read if value not in targets]
        last_read.update(dict.fromkeys(_storages(read), op))
    nested = list(ir.all_ops(block))
    shown_to_aten = {s for op in nested if isinstance(op, ir.Fallback) for s in _storages(op.operands)}
    members = _members(block)
    owned: set[Storage] = set()
    for position, op in enumerate(block.ops):
        if isinstance(op, ir.Map):
            own, store = storage_of(op.result), stores.get(op.result)
            candidates = [
                value
                for value in ir.own_tensors_read(op)
                if value.storage in owned and value.numel == storage_of(value).first.numel
            ]
            if store is not None and len(members[own]) == 1 and last_read[own] is store:
                reader = last_read.get(storage_of(store.target))
                if reader not in block.ops[position + 1 :] and _can_overwrite(op, store.target):
                    op.result.storage = store.target.storage
                    continue
            old = next(
                (v for v in candidates if last_read[storage_of(v)] is op and _can_overwrite(op, v)), None
            )
            if old is not None and own not in shown_to_aten:
                last_read[storage_of(old)] = last_read.get(own, op)
                for member in members[own]:
                    member.storage = old.storage
        if isinstance(op, ir.Map | ir.Scan | ir.Call | ir.Empty):
            owned.update(s for s in _storages(op.results) if s.first in op.results and s not in shown_to_aten)


def _members(block: ir.Block) -> dict[Storage, list[Value]]:
    members: dict[Storage, list[Value]] = {}
    for value in (value for op in ir.all_ops(block) for value in op.tensors):
        members.setdefault(storage_of(value), []).append(value)
    return members


def _mark_escapes(body: ir.Block) -> None:
    ops = list(ir.all_ops(body))
    for op in ops:
        if isinstance(op, ir.Fallback) or op is body.ops[-1]:
            for storage in _storages(op.operands):
                storage.escapes = True
    # What a region hands on is the memory of its result, so they escape together.
    linked: list[list[Storage]] = []
    for op in ops:
        handed = [op.initial, op.body.params] if isinstance(op, ir.Loop) else []
        if op.blocks:
            linked += map(_storages, zip(op.results, *handed, *(b.yielded for b in op.blocks), strict=False))
    while spreading := [group for group in linked if len({storage.escapes for storage in group}) > 1]:
        for group in spreading:
            for storage in group:
                storage.escapes = True


def _bytes(value: Value) -> sizes.Size:
    return sizes.size(value.numel * value.dtype.itemsize)


def _schedule(block: ir.Block, given: Sequence[Any]) -> None:
    """Adds `Allocate` and `Free`. A block that has just become free serves the next tensor of its size.

    The block owns the memory of the tensors that it is `given`.
    """
    last_use: dict[Storage, ir.Op] = {}
    members = _members(block)
    for op in block.ops:
        last_use.update(dict.fromkeys(_storages([*ir.tensors_read(op), *op.tensors]), op))
    handed_on = set(_storages([*block.yielded, *(x for op in block.ops for x in _consumed_by(op))]))
    extended = set(_storages(op.base for op in block.ops if isinstance(op, ir.Extend)))
    live = [storage for storage in _storages(given) if storage in last_use]
    reusable: set[Storage] = set()
    dead = [storage for storage in _storages(given) if storage not in last_use]
    ops: list[ir.Op] = []
    for op in block.ops:
        needed = [value for value in op.tensors if storage_of(value).first is value]
        allocations: list[ir.Op] = []
        for value in needed:
            storage = storage_of(value)
            is_taken = storage in handed_on or storage in extended
            plain = not (storage.escapes or is_taken or _brings_memory(op))
            spare = next((s for s in dead if plain and s in reusable and _fits(value, s)), None)
            if spare is not None:
                dead.remove(spare)
                last_use[spare] = last_use[storage]
                for member in members[storage]:
                    member.storage = spare
            elif not _brings_memory(op):
                allocations.append(ir.Allocate([], storage, location=op.location))
            live.append(spare or storage)
            if plain:
                reusable.add(storage)
        if allocations or _brings_memory(op) or isinstance(op, ir.Yield):
            ops += [ir.Free([], storage) for storage in dead]
            dead = []
        ops += [*allocations, op]
        ended = [storage for storage in live if last_use.get(storage, op) is op]
        live = [storage for storage in live if storage not in ended]
        dead += [storage for storage in ended if storage not in handed_on]
    block.ops = ops
    for op in ops:
        for inner in op.blocks:
            _schedule(inner, op.taken if isinstance(op, ir.If) else inner.params)


def _consumed_by(op: ir.Op) -> Sequence[Any]:
    return op.initial if isinstance(op, ir.Loop) else op.taken if isinstance(op, ir.If) else ()


def _brings_memory(op: ir.Op) -> bool:
    return bool(op.blocks) or isinstance(op, ir.Filter | ir.Fallback | ir.Extend)


def _fits(value: Value, storage: Storage) -> bool:
    return storage.first.device == value.device and _bytes(storage.first) == _bytes(value)
