"""Each kind of Python state that a compiled frame reads is guarded, and what it writes is written again."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import os
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from whole_frame.harness import Compiled

SCALE = 2.0
TABLE = {"scale": 2.0}
FLAVOUR = contextvars.ContextVar("flavour", default=2.0)
STEPS = 0
INPUTS = (torch.ones(3), -torch.ones(3))


def helper(x, factor=2.0, *, shift=0.0):
    return x * factor + shift


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


class Base(nn.Module):
    shared = 2.0

    def method(self, x):
        return x * 2


class Model(Base):
    def __init__(self, read):
        super().__init__()
        self.read = read
        self.scale, self.mode, self.flag, self.kind = 2.0, "plain", False, "scale"
        self.factors, self.options, self.seen = [2.0, 3.0], {"scale": 2.0}, {1}
        self.long = [2.0] * 40
        self.settings, self.slotted = (
            types.SimpleNamespace(inner=types.SimpleNamespace(scale=2.0)),
            Slotted(2.0),
        )
        self.layer, self.dropout, self.stack = nn.Linear(3, 3), nn.Dropout(1.0), nn.Sequential(nn.Tanh())
        self.array, self.partial = np.full(3, 2.0, dtype=np.float32), functools.partial(helper, factor=3.0)
        self.level_1, self.plain = 2.0, torch.full((3,), 2.0)
        self.register_buffer("offset", torch.ones(3))

    def forward(self, x):
        return self.read(self, x) if x.sum() > 0 else -self.read(self, -x)


def closure():
    scale = 2.0

    def change(model, patch):
        nonlocal scale
        scale = 5.0

    return lambda self, x: x * scale, change


def setting(name, value):
    return lambda model, patch: setattr(model, name, value)


THIS = sys.modules[__name__]
# What the branch reads, and a change to it.
STATE = {
    "attribute": (lambda self, x: x * self.scale, setting("scale", 5.0)),
    "float that becomes an int": (lambda self, x: x.long() * self.scale, setting("scale", 2)),
    "sign of zero": (lambda self, x: x / (self.scale * 0), setting("scale", -2.0)),
    "string": (lambda self, x: x + len(self.mode), setting("mode", "other one")),
    "flag": (lambda self, x: x.sin() if self.flag else x, setting("flag", True)),
    "new attribute": (lambda self, x: x * getattr(self, "extra", 1), setting("extra", 5)),
    "attribute by a stored name": (lambda self, x: x * getattr(self, self.kind), setting("scale", 5.0)),
    "attribute by a computed name": (
        lambda self, x: x * getattr(self, f"level_{len(x) - 2}"),
        setting("level_1", 5.0),
    ),
    "attribute through vars": (
        lambda self, x: x * vars(self)["_".join(["level", "1"])],
        setting("level_1", 5.0),
    ),
    "attribute of a copy": (
        lambda self, x: x * sum(copy.copy(self.settings.inner).__dict__.values()),
        lambda model, patch: setattr(model.settings.inner, "other", 5.0),
    ),
    "nested attribute": (
        lambda self, x: x * self.settings.inner.scale,
        lambda model, patch: setattr(model.settings.inner, "scale", 5.0),
    ),
    "slot": (
        lambda self, x: x * self.slotted.scale,
        lambda model, patch: setattr(model.slotted, "scale", 5.0),
    ),
    "class attribute": (
        lambda self, x: x * self.shared,
        lambda model, patch: patch.setattr(Base, "shared", 5.0),
    ),
    "shadowed class attribute": (lambda self, x: x * self.shared, setting("shared", 5.0)),
    "method": (
        lambda self, x: self.method(x),
        lambda model, patch: patch.setattr(Base, "method", lambda _, x: x * 5),
    ),
    "overridden method": (
        lambda self, x: self.method(x),
        lambda model, patch: patch.setattr(Model, "method", lambda _, x: x * 5),
    ),
    "global": (lambda self, x: x * SCALE, lambda model, patch: patch.setattr(THIS, "SCALE", 5.0)),
    "item of a global": (
        lambda self, x: x * TABLE["scale"],
        lambda model, patch: patch.setitem(TABLE, "scale", 5.0),
    ),
    "function": (lambda self, x: helper(x), lambda model, patch: patch.setattr(THIS, "helper", torch.sin)),
    "default": (
        lambda self, x: helper(x),
        lambda model, patch: patch.setattr(helper, "__defaults__", (5.0,)),
    ),
    "keyword default": (
        lambda self, x: helper(x),
        lambda model, patch: patch.setitem(helper.__kwdefaults__, "shift", 5.0),
    ),
    "partial": (
        lambda self, x: self.partial(x),
        lambda model, patch: model.partial.keywords.update(factor=5.0),
    ),
    "closure": closure(),
    "context variable": (lambda self, x: x * FLAVOUR.get(), lambda model, patch: FLAVOUR.set(5.0)),
    "environment": (
        lambda self, x: x * int(os.environ.get("LATEBIND_TEST_SCALE", 2)),
        lambda model, patch: patch.setenv("LATEBIND_TEST_SCALE", "5"),
    ),
    "item of a list": (lambda self, x: x * self.factors[1], lambda model, patch: model.factors.reverse()),
    "item of a long list": (
        lambda self, x: x * self.long[-1],
        lambda model, patch: model.long.__setitem__(-1, 5.0),
    ),
    "length of a list": (
        lambda self, x: x * sum(self.factors),
        lambda model, patch: model.factors.append(5.0),
    ),
    "item of a dict": (
        lambda self, x: x * self.options["scale"],
        lambda model, patch: model.options.update(scale=5),
    ),
    "key of a dict": (
        lambda self, x: x * self.options.get("new", 1),
        lambda model, patch: model.options.update(new=5),
    ),
    "set": (lambda self, x: x * len(self.seen), lambda model, patch: model.seen.add(2)),
    "array": (lambda self, x: x * torch.from_numpy(self.array), lambda model, patch: model.array.fill(5)),
    "training": (lambda self, x: self.dropout(x), lambda model, patch: model.eval()),
    "setting of a layer": (
        lambda self, x: self.dropout(x),
        lambda model, patch: setattr(model.dropout, "p", 0.0),
    ),
    "layer": (lambda self, x: self.layer(x), setting("layer", nn.Sigmoid())),
    "added layer": (lambda self, x: self.stack(x), lambda model, patch: model.stack.append(nn.Sigmoid())),
    "removed bias": (lambda self, x: self.layer(x), lambda model, patch: setattr(model.layer, "bias", None)),
    "forward hook": (
        lambda self, x: self.layer(x),
        lambda model, patch: model.layer.register_forward_hook(lambda module, args, result: result * 5),
    ),
    "forward pre-hook": (
        lambda self, x: self.layer(x),
        lambda model, patch: model.layer.register_forward_pre_hook(lambda module, args: args[0] * 5),
    ),
    "forward of one layer": (
        lambda self, x: self.layer(x),
        lambda model, patch: setattr(model.layer, "forward", torch.sin),
    ),
    "shape of a buffer": (lambda self, x: x * self.offset, setting("offset", torch.ones(2, 3))),
    "dtype of a buffer": (lambda self, x: x * self.offset, lambda model, patch: model.double()),
}
# These need no second graph.
LIVE = {
    "updated weight": (lambda self, x: self.layer(x), lambda model, patch: model.layer.weight.data.add_(1)),
    "new weight": (
        lambda self, x: self.layer(x),
        lambda model, patch: setattr(model.layer, "weight", nn.Parameter(torch.ones(3, 3))),
    ),
    "new buffer": (lambda self, x: x * self.offset, setting("offset", torch.full((3,), 5.0))),
    "new tensor attribute": (lambda self, x: x * self.plain, setting("plain", torch.full((3,), 5.0))),
}


@pytest.mark.parametrize("name", STATE | LIVE)
def test_a_change_between_calls_gives_eagers_new_result(name, monkeypatch):
    def scenario():
        read, change = (STATE | LIVE)[name]
        model = Model(read)
        compiled, x = Compiled(model), INPUTS[0]
        before = model(x)
        torch.testing.assert_close([compiled(x), compiled(x)], [before, before])
        change(model, monkeypatch)
        after = model(x)
        assert after.dtype != before.dtype or not torch.equal(after, before)
        torch.testing.assert_close(compiled(x), after)
        assert compiled.graphs == (1 if name in LIVE else 2)

    contextvars.copy_context().run(scenario)


def test_a_hook_on_every_module_is_seen():
    model = Model(lambda self, x: self.layer(x))
    compiled = Compiled(model.forward)
    compiled(INPUTS[0])
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result * 5):
        torch.testing.assert_close(compiled(INPUTS[0]), model.forward(INPUTS[0]))


class Sized:
    def __init__(self, size):
        self.size = size


@functools.cache
def cached_size(sized):
    return sized.size


FIRST, SECOND = Sized(2), Sized(5)
BY_OBJECT, BY_ID, CHOSEN = {FIRST: 2, SECOND: 5}, {id(FIRST): 2, id(SECOND): 5}, {FIRST}
LOOKUPS = {
    "is": lambda key: 2 if key is FIRST else 5,
    "key": lambda key: BY_OBJECT[key],
    "id": lambda key: BY_ID[id(key)],
    "member": lambda key: 2 if key in CHOSEN else 5,
    "cache": cached_size,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_objects_that_look_alike_are_told_apart_where_the_program_does(name):
    lookup = LOOKUPS[name]

    def scaled(x, key):
        return x * lookup(key) if x.sum() > 0 else x

    keys = (SECOND, FIRST, SECOND)
    expected, compiled = [scaled(INPUTS[0], key) for key in keys], Compiled(scaled)
    torch.testing.assert_close([compiled(INPUTS[0], key) for key in keys], expected)


def test_state_that_nothing_reads_needs_no_second_graph():
    model = Model(lambda self, x: self.layer(x) * self.settings.inner.scale)
    compiled = Compiled(model)
    for step in range(3):
        model.global_step, model.settings.history = step, [None] * step
        torch.testing.assert_close(compiled(INPUTS[0]), model(INPUTS[0]))
    assert compiled.graphs == 1


def test_models_of_one_kind_share_a_graph_and_none_is_kept_alive():
    def read(self, x):
        return self.layer(x)

    compiled, weights = Compiled(lambda model, x: model(x)), []
    for _ in range(3):
        model = Model(read)
        torch.testing.assert_close(compiled(model, INPUTS[0]), model(INPUTS[0]))
        weights.append(weakref.ref(model.layer.weight))
    del model
    gc.collect()
    assert compiled.graphs == 1
    assert [each() for each in weights] == [None] * 3


@pytest.mark.parametrize("values", [[0.5, 1.5, 2.5, -3.5, float("nan")], [2, 3, 4, 0, 1, 7]], ids=str)
def test_a_number_that_keeps_changing_becomes_an_input(values):
    def scaled(x, factor):
        return x * factor if x.sum() > factor else x - factor

    compiled = Compiled(scaled)
    for factor in values:
        torch.testing.assert_close(compiled(INPUTS[0], factor), scaled(INPUTS[0], factor), equal_nan=True)
    assert compiled.graphs == 2


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 4), (True, 3), (False, 5)])
def test_sizes_become_dynamic_as_they_do_for_dynamo(dynamic, graphs):
    def centred(x):
        return x - x.mean() if (x > 0).any() else x

    compiled = Compiled(centred, dynamic=dynamic)
    for x in map(torch.randn, (4, 6, 9, 1, 0)):
        torch.testing.assert_close(compiled(x), centred(x))
    assert compiled.graphs == graphs


@pytest.mark.parametrize("dynamic", [None, True])
def test_so_does_a_number_in_the_functions_own_closure(dynamic):
    def scaled(x):
        return x * factor if x.sum() > 0 else x

    compiled, results = Compiled(scaled, dynamic=dynamic), []
    for factor in (2, 3, 4, 5):  # noqa: B007
        results.append(compiled(INPUTS[0])[0].item())
    assert results == [2, 3, 4, 5]
    assert compiled.graphs == (1 if dynamic else 2)


def test_results_have_eagers_strides_and_an_input_may_have_any():
    def shifted(x):
        return x + (1 if x.sum() > 0 else 2)

    compiled, x = Compiled(shifted), torch.randn(4, 6)
    for each in (x, x.T, x[:, ::2], x[:1].expand(4, 6)):
        torch.testing.assert_close(compiled(each), shifted(each), check_stride=True)


def test_inference_mode_and_a_default_device():
    def shifted(x):
        if x.sum() > 0:
            x.add_(torch.ones(3))
        return x * 2

    compiled = Compiled(shifted)
    for mode in (torch.inference_mode, torch.no_grad, lambda: torch.device("cpu")):
        with mode():
            x = torch.ones(3)
            assert (compiled(x).tolist(), x.tolist()) == ([4, 4, 4], [2, 2, 2])


def test_a_traced_value_has_eagers_type():
    def kinds(x):
        return (type(x * 2) is torch.Tensor) + 2 * (type(len(x[x > 0])) is int)

    def program(x):
        return x + kinds(x) if x.sum() > 0 else x

    assert Compiled(program)(INPUTS[0]).tolist() == [4, 4, 4]


# Writes

Result = collections.namedtuple("Result", "value count")


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.positives, self.last, self.slotted = 0, 0, torch.zeros(3), Slotted(0.0)
        self.counts, self.unrelated = {"low": 0, "high": 0}, None
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        global STEPS
        STEPS += 1
        self.calls += 1
        self.slotted.scale = 1.0
        if x.sum() > 0:
            self.positives += 1
            self.last = self.last + x
            self.counts["high"] += 2
            self.total += x
        else:
            self.counts["low"] += 1
        self.result = Result(x * self.calls + self.last, 1)
        return self.result, {"same": self.result, "owner": self, "argument": x}

    def state(self):
        return [
            self.calls,
            self.positives,
            self.last,
            self.slotted.scale,
            self.counts,
            self.total,
            self.result,
        ]


def test_writes_to_pythons_objects_are_repeated_in_each_call(monkeypatch):
    monkeypatch.setattr(THIS, "STEPS", 0)
    model, reference = Recorder(), Recorder()
    compiled = Compiled(model)
    for step, x in enumerate([*INPUTS, *INPUTS, INPUTS[0]] * 2, 1):
        model.unrelated = step
        result, more = compiled(x)
        assert 2 * step - 1 == STEPS
        torch.testing.assert_close(result, reference(x)[0])
        torch.testing.assert_close(model.state(), reference.state())
        assert type(result) is Result
        assert (more["same"] is result is model.result) and more["owner"] is model and more["argument"] is x
        assert model.unrelated == step
    assert compiled.graphs <= 3


def test_an_object_that_becomes_a_key_is_this_calls():
    def by_layer(layer, x):
        return {layer: layer(x) if x.sum() > 0 else x}

    compiled = Compiled(by_layer)
    for layer in (nn.Tanh(), nn.Tanh()):
        assert [*compiled(layer, INPUTS[0])] == [layer]


def test_a_write_to_the_functions_own_closure():
    def make():
        total = torch.zeros(3)

        def add(x):
            nonlocal total
            if x.sum() > 0:
                total = total + x
            return total * 2

        return add

    compiled, reference, other = Compiled(make()), make(), make()
    for x in INPUTS * 2:
        torch.testing.assert_close(compiled(x), reference(x))
    assert torch.compile(other, backend=compiled.backend, fullgraph=True)(INPUTS[0]).tolist() == [2, 2, 2]
    assert compiled.graphs == 1


def test_arguments_that_become_one_object_are_noticed():
    def update(first, second, x):
        if x.sum() > 0:
            first["value"] = first["value"] + 1
            first["memory"].add_(1)
        return second["value"] + second["memory"]

    def table():
        return {"value": torch.zeros(3), "memory": torch.zeros(3)}

    compiled = Compiled(update, fullgraph=False)
    memory = torch.zeros(4)
    for make in (
        lambda: (table(), table()),
        lambda: (one := table(), one),
        lambda: (table() | {"memory": (own := memory.clone())[:3]}, table() | {"memory": own[1:]}),
    ):
        torch.testing.assert_close(compiled(*make(), INPUTS[0]), update(*make(), INPUTS[0]))


def test_a_list_whose_length_depends_on_data_may_be_returned():
    def rows_and_numbers(x):
        kept = x[x[:, 0] > 0]
        return [row * 2 for row in kept], kept[:, 0].long().tolist()

    compiled = Compiled(rows_and_numbers)
    for x in (torch.randn(5, 2) * 4, torch.ones(5, 2), -torch.ones(5, 2)):
        torch.testing.assert_close(compiled(x), rows_and_numbers(x))
    assert compiled.graphs == 1


def test_results_share_memory_where_eagers_do():
    def program(x):
        y = x * (2 if x.sum() > 0 else 3)
        rows = [value * 2 for value in x[x > 0]]
        return y, y[1:], x[1:], torch.stack(rows), torch.stack(rows)

    def after_writes(function):
        x = torch.ones(3)
        results = function(x)
        for number, result in enumerate(results):
            result += 10**number
        return x, results

    torch.testing.assert_close(after_writes(Compiled(program)), after_writes(program))


def chosen_by_branches(x, y):
    kept = x if x[0] > 0 else y * 2
    if x[1] > 0:
        kept = y if x[2] > 0 else kept
    return kept, kept[1:]


def chosen_by_a_loop(x, y):
    for value in x[x > 0]:
        x, y = (y, x) if value < 2 else (x + 1, y)
    return x, y


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("program", [chosen_by_branches, chosen_by_a_loop])
def test_an_input_that_a_path_returns_is_not_copied(program, has_gradients):
    compiled, y = Compiled(program), torch.ones(3, requires_grad=has_gradients)
    for values in itertools.product([-1.0, 1.0, 3.0], repeat=3):
        x = torch.tensor(values)
        actual, expected = (
            [
                (result.tolist(), result is x, result is y, result._base is x, result._base is y)
                for result in run(x, y)
            ]
            for run in (compiled, program)
        )
        assert actual == expected


def test_a_weight_that_one_path_replaces_stays_itself_on_the_other():
    def replaced(holder, x):
        if x.sum() > 0:
            holder.weight = x * 2
        return holder.weight * x

    holder = types.SimpleNamespace(weight=(weight := nn.Parameter(torch.ones(3))))
    Compiled(replaced)(holder, INPUTS[1]).sum().backward()
    assert holder.weight is weight
    assert weight.grad.tolist() == [-1, -1, -1]


class Anchored(nn.Module):
    """Like a detector's head, it keeps a grid for the latest size."""

    def __init__(self):
        super().__init__()
        self.shape, self.grid = None, torch.empty(0)

    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.grid = x.shape, torch.arange(x.numel()).view(x.shape[::-1]).T
        return x + self.grid


def test_a_shape_that_a_module_remembers_needs_two_graphs_for_all_sizes():
    model, reference = Anchored(), Anchored()
    compiled = Compiled(model, fullgraph=False)
    for shape in [(2, 3), (2, 3), (4, 3), (4, 5), (4, 5), (6, 6), (7, 2), (2, 3)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), reference(x))
        assert model.shape == shape
    assert compiled.graphs == 2


class Lazy(nn.Module):
    def __init__(self, first_call_differs):
        super().__init__()
        self.width, self.first_call_differs = None, first_call_differs

    def forward(self, x):
        if self.width is None:
            self.width = x.shape[0]
            x = x * 2 if self.first_call_differs else x
        return x * self.width if x.sum() > 0 else x


@pytest.mark.parametrize(("first_call_differs", "graphs"), [(False, 1), (True, 2)])
@torch.no_grad()
def test_a_setting_that_the_first_call_works_out(first_call_differs, graphs):
    compiled, reference = Compiled(Lazy(first_call_differs), dynamic=True), Lazy(first_call_differs)
    for x in map(torch.ones, (3, 5, 4)):
        torch.testing.assert_close(compiled(x), reference(x))
    assert compiled.graphs == graphs


def test_the_value_of_an_input_of_no_dimensions_is_not_guarded():
    def prefix(x, length):
        return x[: length.item()].sum(0) + torch.ones(length.item(), 3).tril().sum()

    compiled, x = Compiled(prefix), torch.randn(5, 3)
    for length in map(torch.tensor, (3, 0, 1, 5)):
        torch.testing.assert_close(compiled(x, length), prefix(x, length))
    assert compiled.graphs == 1
