"""Plans memory: which tensors share a block, when each block is allocated, reused and freed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from latebind.lowering import ir, sizes
from latebind.lowering.expr import Reduce, indices_of, loads, walk
from latebind.lowering.values import Storage, Value, same_strides


def plan_memory(program: ir.Program) -> None:
    _assign_storage(program.body)
    _compute_into_inputs(program.body)
    _mark_escapes(program.body)
    for block in list(ir.all_blocks(program.body)):
        _schedule(block, owns_params=block is not program.body)


def storage_of(value: Value) -> Storage:
    assert value.storage is not None
    return value.storage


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


def _compute_into_inputs(block: ir.Block) -> None:
    """Lets the map that gives a mutated input its new value write there, if it is the last to read it."""
    maps = {op.result: n for n, op in enumerate(block.ops) if isinstance(op, ir.Map) and len(op.results) == 1}
    for store in (op for op in block.ops if isinstance(op, ir.Store) and op.source in maps):
        target, source, position = store.target, store.source, maps[store.source]
        if not same_strides(target.shape, source.strides or (), target.strides or ()):
            continue
        parts = list(walk(block.ops[position].expressions))
        own_reads = [load for load in loads(parts) if load.value.storage is target.storage]
        if any(load.value is not target or load.indices != indices_of(target.shape) for load in own_reads):
            continue
        later = [op for op in block.ops[position + 1 : -1] if op is not store]
        read_later = any(
            s in (target.storage, source.storage) for op in later for s in _storages(ir.tensors_read(op))
        )
        if not read_later and not any(isinstance(part, Reduce) for part in parts):
            source.storage = target.storage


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


def _schedule(block: ir.Block, owns_params: bool) -> None:
    """Adds `Allocate` and `Free`. A block that has just become free serves the next tensor of its size."""
    last_use: dict[Storage, ir.Op] = {}
    members: dict[Storage, list[Value]] = {}
    for op in block.ops:
        last_use.update(dict.fromkeys(_storages([*ir.tensors_read(op), *op.tensors]), op))
    for value in (value for op in ir.all_ops(block) for value in op.tensors):
        members.setdefault(storage_of(value), []).append(value)
    handed_on = set(
        _storages([*block.yielded, *(x for op in block.ops if isinstance(op, ir.Loop) for x in op.initial)])
    )
    live = _storages(block.params) if owns_params else []
    reusable: set[Storage] = set()
    dead: list[Storage] = []
    ops: list[ir.Op] = []
    for op in block.ops:
        needed = [value for value in op.tensors if storage_of(value).first is value]
        allocations: list[ir.Op] = []
        for value in needed:
            storage = storage_of(value)
            plain = not (storage.escapes or storage in handed_on or op.blocks or isinstance(op, ir.Filter))
            spare = next((s for s in dead if plain and s in reusable and _fits(value, s)), None)
            if spare is not None:
                dead.remove(spare)
                last_use[spare] = last_use[storage]
                for member in members[storage]:
                    member.storage = spare
            elif not (op.blocks or isinstance(op, ir.Filter | ir.Fallback)):  # These bring their own memory.
                allocations.append(ir.Allocate([], storage, location=op.location))
            live.append(spare or storage)
            if plain:
                reusable.add(storage)
        if allocations or op.blocks or isinstance(op, ir.Filter | ir.Fallback | ir.Yield):
            ops += [ir.Free([], storage) for storage in dead]
            dead = []
        ops += [*allocations, op]
        ended = [storage for storage in live if last_use.get(storage, op) is op]
        live = [storage for storage in live if storage not in ended]
        dead += [storage for storage in ended if storage not in handed_on]
    block.ops = ops


def _fits(value: Value, storage: Storage) -> bool:
    return storage.first.device == value.device and _bytes(storage.first) == _bytes(value)
