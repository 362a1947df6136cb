"""Records each ATen call on fake tensors as a node of a functional, decomposed graph."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

import latebind.lowering.rules  # noqa: F401 (registers them)
from latebind._capture.decompositions import decomposition_table
from latebind._torch_private import fake_tensors, schemas, tensor_kinds
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeEnv, FakeTensor, TorchDispatchMode, formula
from latebind._torch_private.jagged import Jagged, is_jagged, stored_values
from latebind._torch_private.schemas import OpOverload
from latebind._torch_private.symbols import known, tree_leaves, tree_map
from latebind._torch_private.tensor_kinds import is_wrapper_class, wrapped_tensors
from latebind._tracer.admission import objection
from latebind._tracer.graphs import CallCheck, Graphs, Region
from latebind._tracer.interface import Memory
from latebind._tracer.interruptions import Refusal, current_location
from latebind._tracer.operators import REQUIRE
from latebind._tracer.seeding import Seeds
from latebind._tracer.strides import Strides
from latebind._tracer.view_tracking import Memories, View
from latebind.lowering.errors import Location
from latebind.lowering.frontend.registry import native_operators

aten = torch.ops.aten
# The program may be run on other strides than were traced, for which `view` could fail.
_RECORDED_AS = dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default)


def is_alike(old: Tensor, new: Any) -> bool:
    is_same_kind = isinstance(new, Tensor) and (new.dtype, new.dim()) == (old.dtype, old.dim())
    return is_same_kind and all(known(a == b) for a, b in zip(new.shape, old.shape, strict=True))


class Recorder(TorchDispatchMode):
    def __init__(self, check_call: CallCheck) -> None:
        super().__init__()
        self.fake_env = FakeEnv()
        self.graphs = Graphs(self.fake_env, check_call)
        self.memories = Memories(self.graphs)
        self.strides = Strides()
        self.seeds = Seeds()
        self._outer_transforms = tensor_kinds.open_transforms()
        self.native = native_operators()
        self._decompositions = decomposition_table(self.native)
        # Both are keyed by identity, and keep their key's tensor alive.
        self._views: dict[int, tuple[Tensor, View]] = {}
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        # The real tensors that the model holds, by placeholder.
        self.held: dict[fx.Node, Tensor] = {}
        self.inputs: dict[fx.Node, Memory] = {}
        # For an input whose `.data` was assigned: its memory before that, by its fake tensor's identity.
        self.rebound: dict[int, tuple[Memory, Tensor]] = {}
        # Each real tensor made from a NumPy array, a copy of it from that moment, its memory and its line.
        self.from_arrays: list[tuple[Tensor, Tensor, Memory, Location | None]] = []

    # Tensors and their nodes

    def track(self, tensor: Tensor, node: fx.Node, region: Region | None = None) -> Tensor:
        """Makes the tensor the only view of new memory that holds `node`."""
        region = region or self.graphs.region
        self._views[id(tensor)] = tensor, View(Memory(node, tensor, region), region, tensor)
        return tensor

    def track_input(self, tensor: Tensor, node: fx.Node) -> Tensor:
        self.inputs[node] = self.view_of(self.track(tensor, node, self.graphs.root)).memory
        is_contiguous = self.held[node].is_contiguous() if node in self.held else tensor.dim() == 0
        self.strides.add_input(node, self.inputs[node], is_contiguous)
        return tensor

    def fake(self, tensor: Any, name: str | None = None, shape: Sequence[Any] | None = None) -> Any:
        """The stand-in for a real tensor, which becomes an input of the program when first met."""
        if not isinstance(tensor, Tensor) or isinstance(tensor, FakeTensor) or is_jagged(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            if tensor_kinds.is_wrapped_after(tensor, self._outer_transforms):
                return tensor  # The transform takes it apart before an operator is recorded.
            if is_wrapper_class(type(tensor)):  # Its operators are traced, and meet the tensors inside.
                return tensor
            with self.fake_env.unrecorded():
                if (found := objection(tensor)) is not None:
                    what = f"a model whose `{name}` is {found[0]}" if name else found[0]
                    raise Refusal(f"cannot export {what}.", found[1])
                fake = self._like_input(tensor, shape or tensor.shape)
                node = self.graphs.root.placeholder("held", fake)
                self.held[node] = tensor
                self.stand_in_for(tensor, self.track_input(fake, node))
        return self._fakes[id(tensor)][1]

    def _like_input(self, real: Tensor, shape: Sequence[Any]) -> Tensor:
        return self.fake_env.tensor(shape, real.dtype, real.device)

    def stand_in_for(self, real: Tensor, fake: Tensor) -> None:
        self._fakes[id(real)] = real, fake

    def pick(self, vector: Tensor, positions: Tensor) -> Tensor:
        """`vector[positions]`, as a view."""
        parent, like = (
            self.view_of(vector),
            self.fake_env.tensor(positions.shape, vector.dtype, vector.device),
        )
        view = View(
            parent.memory, self.graphs.region, like, parent, aten.index.Tensor, ([self.node_of(positions)],)
        )
        self._views[id(like)] = like, view
        return like

    def twin(self, tensor: Tensor) -> Tensor:
        """Another tensor for the same elements, with a `View` of its own."""
        twin = aten.alias.default(tensor)
        self._views[id(twin)] = twin, copy.copy(self.view_of(tensor))
        return twin

    def rebind(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value`: the tensor moves to the value's memory. Its views keep the old one."""
        old, new = self.view_of(tensor), self.view_of(value)
        if new is old:  # as after `tensor.data += 1`
            return
        advice = "Write `tensor.copy_(value)`, or assign the new tensor to the variable or attribute."
        if self.graphs.region.parent is not None:
            raise Refusal("cannot export an assignment to `.data` in a branch or a loop on data.", advice)
        if not is_alike(tensor, value):
            raise Refusal("cannot export an assignment to `.data` that changes a shape or a dtype.", advice)
        if (
            any(old.memory is memory and old.like is tensor for memory in self.inputs.values())
            and not old.parent
        ):
            self.rebound.setdefault(id(tensor), (old.memory, tensor))
        elif id(tensor) not in self.rebound and any(fake is tensor for _, fake in self._fakes.values()):
            raise Refusal("cannot export an assignment to `.data` of a tensor that shares memory.", advice)
        self._views[id(tensor)] = tensor, new
        fake_tensors.forget_value(tensor)

    def has_met(self, tensor: Tensor) -> bool:
        return id(tensor) in self._fakes

    def view_of(self, tensor: Tensor) -> View:
        fake = self.fake(tensor)
        if id(fake) not in self._views:
            if tensor_kinds.is_transformed(fake):
                raise Refusal(
                    "cannot export a branch or a loop on data inside a torch.func transform.",
                    "Choose with torch.where, or decide before the transform.",
                )
            if is_wrapper_class(type(fake)):
                problem = f"cannot export this use of a {type(fake).__name__}, a tensor subclass."
                raise Refusal(problem, "It can be a weight, but not a result, state or a choice of data.")
            raise Refusal(
                "cannot export a tensor that was made outside PyTorch's operators, or by an earlier trace.",
                "Build it with PyTorch's operators inside the call, or register it as a buffer.",
            )
        return self._views[id(fake)][1]

    def node_of(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        view = self.view_of(tensor)
        self.strides.read(view.memory, view.made_by)
        return self.memories.read(view)

    def is_in_scope(self, value: Any) -> bool:
        """Whether a tensor or a number exists in the current region."""
        if is_jagged(value):
            return all(map(self.is_in_scope, (stored_values(value), Jagged.of(value).offsets)))
        if inner := wrapped_tensors(value):
            return all(map(self.is_in_scope, inner.values()))
        if isinstance(value, Tensor):
            return self.view_of(value).region.is_open
        return not isinstance(value, SYMBOLIC) or self.graphs.knows(formula(value))

    # Calls

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(is_jagged(x) or is_wrapper_class(type(x)) for x in tree_leaves((args, kwargs))):
            return NotImplemented  # It comes back as calls on the dense parts.
        if op.namespace == "prim" or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        if op in (aten._assert_scalar.default, REQUIRE):
            self.graphs.region.facts.append(formula(args[0]))
            return self.graphs.require(formula(args[0]), args[1])
        if op is aten._assert_tensor_metadata.default:
            return None
        if schemas.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if schemas.is_mutating(op):
            return self._mutate(op, args, kwargs)
        args, kwargs = tree_map(self._operand, (args, kwargs))
        if op is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            with self:  # Regions pass each other integers, but not bools.
                return op(aten._to_copy.default(args[0], dtype=torch.int64)) != 0
        return self._apply(op, args, kwargs)

    def _apply(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For an operator that writes to nothing."""
        if op in (aten.alias.default, aten.detach.default):
            twin = op(*args)
            self._views[id(twin)] = twin, self.view_of(args[0])
            return twin
        if op in self._decompositions:
            with self:
                result = self._decompositions[op](*args, **kwargs)
            if result is not NotImplemented:
                return result if op.is_view else tree_map(self._in_own_memory, result)
        return self._record(op, args, kwargs)

    def _literal(self, real: Tensor) -> Tensor:
        with tensor_kinds.real_tensors():
            # The memory of `torch.from_numpy` is the array's, which the model may go on to change.
            constant = real if real.untyped_storage().resizable() else real.clone()
        literal = aten.lift_fresh.default(constant)  # which remembers a small tensor's value
        self.track(literal, self.graphs.call(aten.clone.default, [self.node_of(constant)], literal))
        self.strides.add_result(self.view_of(literal), [self.view_of(constant)])
        if constant is not real:
            self.from_arrays.append((real, constant, self.view_of(literal).memory, current_location()))
        return literal

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = self.fake(value)
        if self.view_of(value).memory.was_written:
            self._forget_if_changed(value)
        if not all(map(self.is_in_scope, fake_tensors.remembered_counts(value))):
            fake_tensors.forget_counts(value)
        return value

    def _forget_if_changed(self, tensor: Any) -> None:
        contents = self.view_of(tensor).memory.contents
        if getattr(tensor, "last_seen", None) is not contents:
            fake_tensors.forget_value(tensor)
            tensor.last_seen = contents

    def _in_own_memory(self, result: Any) -> Any:
        """A decomposition may return an operand or a view of one, where its operator makes a copy."""
        if not isinstance(result, Tensor):
            return result
        own = self.track(aten.alias.default(result), self.node_of(result))
        self.strides.add_result(self.view_of(own), [self.view_of(result)])
        return own

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        nodes, named_nodes = tree_map(self.node_of, (tuple(args), kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags and schemas.may_draw(op, args, kwargs):
            self.seeds.draw(schemas.by_name(op, args, kwargs).get("generator"))
        result = op(*args, **kwargs)
        leaves = tree_leaves(result)
        if not (schemas.returns_nothing(op) or not all(map(self._is_known_number, leaves))):
            return result
        if any(result is operand for operand in args if isinstance(operand, Tensor)):
            result = aten.alias.default(result)
        target = _RECORDED_AS.get(op, op)
        node = self.graphs.call(target, nodes, result, named_nodes)
        is_sequence = isinstance(result, list | tuple)
        for index, value in enumerate(result if is_sequence else [result]):
            if value is None:
                continue
            part = self.graphs.item(node, index) if is_sequence else node
            self.graphs.define_from(part)
            if isinstance(value, Tensor) and op.is_view:
                parent = self.view_of(args[0])
                view = View(parent.memory, self.graphs.region, value, parent, target, nodes[1:], named_nodes)
                view.index, view.taken = index if is_sequence else None, (part, parent.memory.contents)
                view.made_by = parent.made_by
                self._views[id(value)] = value, view
            elif isinstance(value, Tensor):
                operands = (self.view_of(x) for x in tree_leaves(args) if isinstance(x, Tensor))
                self.strides.add_result(self.view_of(self.track(value, part)), operands, op, kwargs)
        return result

    def _is_known_number(self, value: Any) -> bool:
        return not isinstance(value, Tensor) and self.is_in_scope(value)

    def _mutate(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        pure, arguments = schemas.functional_variant(op), schemas.by_name(op, args, kwargs)
        if pure is None or op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
            raise Refusal(
                f"cannot export {op}, which works in place.", "Use an operator that returns a new tensor."
            )
        if torch.Tag.inplace_view in op.tags:
            return self._change_layout(op, pure, args, kwargs)
        targets = [arguments.get(name) for name in schemas.written_names(op)]
        with self:
            options = {name: x for name, x in kwargs.items() if name not in schemas.out_names(op)}
            results = pure(*schemas.with_defaults(op, args), **options)
            results = list(results) if isinstance(results, tuple) else [results]
            for target, new in zip(tree_leaves(targets), tree_leaves(results[-len(targets) :]), strict=True):
                if target is not None:
                    self.overwrite(target, new)
        returned = targets if schemas.returns_what_it_writes(op) else results
        count = schemas.result_count(op)
        return None if count == 0 else returned[0] if count == 1 else tuple(returned[:count])

    def overwrite(self, target: Tensor, new: Tensor) -> None:
        if target.dim() != new.dim() or any(
            known(a != b) for a, b in zip(target.shape, new.shape, strict=True)
        ):
            raise RuntimeError(f"cannot write a result of shape {[*new.shape]} to one of {[*target.shape]}")
        if not torch.can_cast(new.dtype, target.dtype):
            raise RuntimeError(f"result type {new.dtype} can't be cast to the output type {target.dtype}")
        if new.dtype != target.dtype:
            new = aten._to_copy.default(new, dtype=target.dtype)
        for a, b in zip(target.shape, new.shape, strict=True):
            torch._check(a == b)
        self.memories.write(self.view_of(target), self.node_of(new))
        self.strides.write(self.view_of(target))

    def _change_layout(self, op: OpOverload, pure: OpOverload, args: Sequence[Any], kwargs: Any) -> Tensor:
        """For `unsqueeze_` and the like: the tensor becomes a view of what it was."""
        tensor = args[0]
        view = self.view_of(tensor)
        if view.region is not self.graphs.region or (
            view.parent is None and view.memory in self.inputs.values()
        ):
            raise Refusal(
                f"cannot export {op}, which reshapes an input, or a tensor from outside a branch.",
                f"Assign the result of `{pure.overloadpacket.__name__}` instead.",
            )
        with self:
            changed = self.view_of(pure(*args, **kwargs))
        before = aten.alias.default(tensor)
        for node in self.graphs.region.graph.nodes:
            if isinstance(node.meta.get("val"), Tensor | list | tuple):
                node.meta["val"] = tree_map(lambda x: before if x is tensor else x, node.meta["val"])
        view.like = before
        if view.parent is None:
            view.memory.like = before
        self._views[id(tensor)] = tensor, copy.copy(changed)
        return op(*args, **kwargs)
