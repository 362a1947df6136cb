"""A failure while compiling makes a part run in eager, with one warning, unless the user forbade that."""

import contextlib

import pytest
import torch
from capture.harness import run_in_eager
from torch._dynamo import exc, guards
from torch.testing import assert_close

import latebind
from latebind import _pipeline
from latebind._capture import dynamo, table
from latebind._registration import Backend
from latebind.lowering.errors import SetupError
from support import eager_warnings

CALLS = [torch.tensor([1.0, -2, 3]), -torch.ones(3), torch.tensor([-1.0, 2, -3])]


def inner(x):
    return x[x > 0].sinh()


def program(x):
    return inner(x * 2).sum() + 1


def fail(*args, **kwargs):
    raise KeyError("an internal error")


FAULTS = {
    "line": lambda patch: patch.setitem(table.CALL_FORMS, torch.Tensor.sinh, [fail]),
    "graph": lambda patch: patch.setattr(_pipeline, "lower_graph", fail),
    "function": lambda patch: patch.setattr(guards.GuardBuilder, "SHAPE_ENV", fail),
}


@pytest.mark.parametrize("part", ["line", "graph"])
def test_an_internal_error_warns_once_and_explain_lists_it(part, monkeypatch):
    FAULTS[part](monkeypatch)
    fast = torch.compile(program, backend="latebind")
    with eager_warnings() as messages:
        assert_close([fast(x) for x in CALLS], [program(x) for x in CALLS])
    (message,) = messages
    assert f"a {part} runs in eager" in message and "KeyError" in message and "test_recovery.py" in message
    with eager_warnings():
        (item,) = latebind.explain(program, CALLS[0]).fallbacks
    assert item.name == f"a {part} in eager" and item.location.startswith("test_recovery.py")


def test_an_error_while_guards_are_built_leaves_the_function_in_eager(monkeypatch):
    FAULTS["function"](monkeypatch)
    fast = torch.compile(inner, backend=Backend(run_in_eager))
    with eager_warnings() as messages:
        assert_close([fast(x) for x in CALLS], [inner(x) for x in CALLS])
    assert len(messages) == 1 and "a function runs in eager" in messages[0]


@pytest.mark.parametrize("settings", [{"fullgraph": True}, {"options": {"fallback": "error"}}])
@pytest.mark.parametrize("part", FAULTS)
def test_strict_settings_still_raise(part, settings, monkeypatch):
    FAULTS[part](monkeypatch)
    backend = "latebind" if part == "graph" else Backend(run_in_eager)
    with pytest.raises(Exception, match="an internal error"):
        torch.compile(program, backend=backend, **settings)(CALLS[0])


def test_a_question_after_dynamo_has_finished(monkeypatch):
    def ask(joint, *args, **kwargs):
        sizes = (size for node in joint.graph.nodes for size in getattr(node.meta.get("val"), "shape", ()))
        bool(next(size for size in sizes if isinstance(size, torch.SymInt)) > 1)

    monkeypatch.setattr(dynamo, "partition", ask)
    x = CALLS[0].clone().requires_grad_()
    with eager_warnings() as messages:
        ours = torch.autograd.grad(torch.compile(program, backend="latebind")(x), x)
    assert_close(ours, torch.autograd.grad(program(x), x))
    assert len(messages) == 1 and "GuardOnDataDependent" in messages[0]


def test_only_backward_runs_in_eager_if_only_it_fails():
    compiled = []

    def compiler(graph, options, constant_inputs=()):
        if any("tangents" in node.name for node in graph.graph.nodes):
            fail()
        compiled.append(graph)
        return run_in_eager(graph, options)

    x = CALLS[0].clone().requires_grad_()
    with eager_warnings() as messages:
        ours = torch.autograd.grad(torch.compile(program, backend=Backend(compiler))(x), x)
    assert_close(ours, torch.autograd.grad(program(x), x))
    assert len(compiled) == len(messages) == 1 and "a backward graph" in messages[0]
    torch.compiler.reset()
    with pytest.raises(exc.BackendCompilerFailed, match="an internal error"):
        torch.compile(program, backend=Backend(compiler), fullgraph=True)(x)


def test_dynamo_may_restart():
    graphs = []

    def compiler(graph, options, constant_inputs=()):
        graphs.append(graph)
        if len(graphs) == 1:
            raise exc.TensorifyScalarRestartAnalysis
        return run_in_eager(graph, options)

    assert_close(torch.compile(program, backend=Backend(compiler))(CALLS[0]), program(CALLS[0]))
    assert len(graphs) == 2


def test_a_fault_of_the_machine_is_not_hidden():
    def compiler(graph, options, constant_inputs=()):
        raise SetupError("no compiler")

    with pytest.raises(exc.BackendCompilerFailed, match="no compiler"):
        torch.compile(program, backend=Backend(compiler))(CALLS[0])


def test_a_mistake_raises_eagers_error_and_later_calls_are_compiled():
    graphs = []

    def compiler(graph, options, constant_inputs=()):
        graphs.append(graph)
        return run_in_eager(graph, options)

    fast = torch.compile(lambda x, y: torch.add(x.abs(), y), backend=Backend(compiler))
    with eager_warnings(), pytest.raises(RuntimeError, match=r"^The size of tensor a"):
        fast(torch.ones(2), torch.ones(3))
    graphs.clear()
    assert_close(fast(torch.ones(3), torch.ones(3)), torch.full((3,), 2.0))
    assert len(graphs) == 1


def best(x):
    return x[x > 0].max()


def catches(x):
    try:
        return best(x)
    except (KeyError, RuntimeError):
        return x.new_zeros(())


def catches_further_out(x):
    try:
        try:
            with torch.no_grad():
                return best(x)
        except KeyError:
            raise
        finally:
            x = x + 1
    except Exception:
        return x.sum()


def catches_index_error(x):
    index = (x.sum() * 2).long()
    try:
        return x[index[None]].sum()
    except IndexError:
        return x.new_zeros(())


def catches_linalg_error(x):
    try:
        return torch.linalg.cholesky(x.abs().diag() * x.max()).sum()
    except torch.linalg.LinAlgError:
        return x.new_zeros(())


def suppresses(x):
    result = x.sum()
    with contextlib.suppress(RuntimeError):
        result = best(x)
    return result


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


def suppresses_in_a_generator(x):
    result = x.sum()
    with forgiving():
        result = best(x)
    return result


@pytest.mark.parametrize(
    "function",
    [
        catches,
        catches_further_out,
        catches_index_error,
        catches_linalg_error,
        suppresses,
        suppresses_in_a_generator,
    ],
)
def test_a_handler_catches_an_error_that_depends_on_data(function):
    fast = torch.compile(function, backend=Backend(run_in_eager))
    assert_close([fast(x) for x in CALLS], [function(x) for x in CALLS])


def test_explain_lists_a_line_that_a_handler_keeps_out_of_the_graph():
    (item,) = latebind.explain(catches, CALLS[0]).fallbacks
    assert (
        "catches" in item.detail and item.location == f"test_recovery.py:{best.__code__.co_firstlineno + 1}"
    )


class Timer:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.is_done = True


@contextlib.contextmanager
def tidy(log):
    try:
        yield
    finally:
        log.append("done")


def test_a_handler_that_cannot_swallow_the_error_breaks_nothing():
    def careful(x, log):
        try:
            with Timer(), tidy(log), torch.no_grad():
                total = inner(x).sum()
        except (TypeError, torch.OutOfMemoryError):
            return None
        except Exception:
            log.append("failed")
            raise
        try:
            return total.sin()
        except RuntimeError:
            return None

    graphs = []

    def compiler(graph, options, constant_inputs=()):
        graphs.append(graph)
        return run_in_eager(graph, options)

    backend = Backend(compiler)
    assert_close(torch.compile(careful, backend=backend)(CALLS[0], []), careful(CALLS[0], []))
    assert len(graphs) == 1 and not backend.eager_log.parts
