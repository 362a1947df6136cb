"""Writes the flatbuffer of a .pte: each of its methods is one call of our delegate.

Each table's fields are listed in the order of ExecuTorch's `program.fbs`, which only ever appends to them.
ExecuTorch's own writer takes seconds to import, and registers operators and decompositions as it does.
"""

from __future__ import annotations

from collections.abc import Sequence

import flatbuffers

from latebind._mobile import output_planning, pte
from latebind._package.container import Json, methods_of

_BACKENDS = {pte.ONE_PROGRAM: "LatebindBackend", pte.NAMED_METHODS: "LatebindBackend2"}
# The methods that the delegate adds to named ones.
_CONTROLS: list[Json] = [
    {"name": name, "signature": {"inputs": [], "outputs": []}, "delegate": {"outputs": []}}
    for name in ("reset", "cancel")
]
_SCALAR_TYPES = {
    **{"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6, "float64": 7},
    **{"complex64": 9, "complex128": 10, "bool": 11, "bfloat16": 15},
}
# Members of the unions `KernelTypes` and `InstructionArguments`.
_NUMBERS, _TENSOR, _DELEGATE_CALL = {"int64": 2, "bool": 3, "float64": 4}, 5, 2
_INLINE, _IN_SEGMENT = 0, 1
_OFFSET = "UOffsetTRelative"

# A type, as the builder's methods spell it, and a value.
Field = tuple[str, int]


class _Writer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()

    def table(self, **fields: Field | None) -> Field:
        """None leaves a field at its default."""
        self.builder.StartObject(len(fields))
        for slot, field in enumerate(fields.values()):
            if field is not None:
                getattr(self.builder, f"Prepend{field[0]}Slot")(slot, field[1], 0)
        return _OFFSET, self.builder.EndObject()

    def vector(self, kind: str, items: Sequence[int]) -> Field:
        size = {"Uint8": 1, "Int64": 8, "Uint64": 8}.get(kind, 4)
        self.builder.StartVector(size, len(items), size)
        for item in reversed(items):
            getattr(self.builder, f"Prepend{kind}")(item)
        return _OFFSET, self.builder.EndVector()

    def tables(self, *items: Field) -> Field:
        return self.vector(_OFFSET, [offset for _, offset in items])

    def string(self, text: str) -> Field:
        return _OFFSET, self.builder.CreateString(text)

    def value(self, described: Json, sizes: Sequence[int], offset: int | None) -> Field:
        """With no offset, a tensor's memory is the caller's."""
        if described.get("is_number"):
            return self.table(kind=("Uint8", _NUMBERS[described["dtype"]]), val=self.table())
        tensor = self.table(
            scalar_type=("Int8", _SCALAR_TYPES[described["dtype"]]),
            storage_offset=None,
            sizes=self.vector("Int32", sizes),
            dim_order=self.vector("Uint8", range(len(sizes))),
            requires_grad=None,
            data_buffer_idx=None,
            allocation_info=None if offset is None else self.allocation(offset),
            layout=None,
            shape_dynamism=("Int8", not all(isinstance(size, int) for size in described["shape"])),
        )
        return self.table(kind=("Uint8", _TENSOR), val=tensor)

    def allocation(self, offset: int) -> Field:
        high, low = divmod(offset, 1 << 32)
        return self.table(memory_id=("Uint32", 1), offset_low=("Uint32", low), offset_high=("Uint32", high))

    def plan(self, method: Json, version: int) -> Field:
        signature, rooms = method["signature"], method["delegate"]["outputs"]
        given = zip(signature["inputs"], output_planning.input_sizes(signature), strict=True)
        returned = zip(signature["outputs"], rooms, strict=True)
        values = [self.value(each, sizes, None) for each, sizes in given]
        values += [self.value(each, room["sizes"], room["offset"]) for each, room in returned]
        numbers, count = range(len(values)), len(signature["inputs"])
        inputs, outputs = self.vector("Int32", numbers[:count]), self.vector("Int32", numbers[count:])
        call = self.table(delegate_index=None, args=self.vector("Int32", numbers))
        instruction = self.table(kind=("Uint8", _DELEGATE_CALL), instr_args=call)
        payload = self.table(
            location=("Int8", _IN_SEGMENT if version == pte.ONE_PROGRAM else _INLINE), index=None
        )
        return self.table(
            name=self.string(method.get("name", "forward")),
            container_meta_type=self.table(inputs=self.string(""), outputs=self.string("")),
            values=self.tables(*values),
            inputs=inputs,
            outputs=outputs,
            chains=self.tables(
                self.table(inputs=inputs, outputs=outputs, instructions=self.tables(instruction))
            ),
            operators=self.tables(),
            delegates=self.tables(
                self.table(id=self.string(_BACKENDS[version]), processed=payload, specs=self.tables())
            ),
            # The first is reserved, and an empty tensor too must lie inside the second.
            non_const_buffer_sizes=self.vector("Int64", [0, output_planning.planned_bytes(rooms) + 1]),
        )


def program(manifest: Json, payload_size: int) -> bytes:
    """The payload is the file's only segment. Named methods find it as named data, which is read once."""
    writer, version, methods = _Writer(), manifest["delegate"]["version"], methods_of(manifest)
    inline, named = [], None
    if version == pte.NAMED_METHODS:
        methods += _CONTROLS
        inline = [writer.table(data=writer.vector("Uint8", [0]))]
        named = writer.tables(writer.table(key=writer.string("latebind"), segment_index=None))
    _, root = writer.table(
        version=None,
        execution_plan=writer.tables(*(writer.plan(each, version) for each in methods)),
        constant_buffer=writer.tables(),
        backend_delegate_data=writer.tables(*inline),
        segments=writer.tables(writer.table(offset=None, size=("Uint64", payload_size))),
        # One offset, which is a placeholder, means that there are no constants.
        constant_segment=writer.table(segment_index=None, offsets=writer.vector("Uint64", [0])),
        mutable_data_segments=None,
        named_data=named,
    )
    writer.builder.Finish(root, b"ET12")
    return bytes(writer.builder.Output())
