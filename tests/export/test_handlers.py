"""An error that depends on data, and that the model would catch, is refused: a program has no handlers."""

import contextlib

import pytest
import torch
from export.outcomes import assert_followed, assert_refused


def raises(x):
    if x.sum() < 0:
        raise ValueError("negative")
    return x * 2


@contextlib.contextmanager
def swallowing():
    try:  # noqa: SIM105
        yield
    except Exception:
        pass


@contextlib.contextmanager
def tidying():
    try:
        yield
    finally:
        pass


class Swallows:
    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        return kind is not None


class Tidies(Swallows):
    def __exit__(self, *_):
        return False


def in_try(step, caught=Exception):
    def model(x):
        try:
            return step(x)
        except caught:
            return x

    return model


def in_with(step, manager):
    def model(x):
        with manager():
            x = step(x)
        return x

    return model


def in_exit_stack(x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(ValueError))
        x = raises(x)
    return x


def returns_in_finally(x):
    try:
        x = raises(x)
    finally:
        return x  # noqa: B012


def translates(x):
    try:
        return raises(x)
    except ValueError as error:
        raise KeyError("negative") from error


def reraises(x):
    try:
        return raises(x)
    except ValueError:
        raise


def checks(x):
    torch._check(x.sum().item() > 0)
    return x


CAUGHT = {
    "max of nothing": in_try(lambda x: x[x > 0].max(), RuntimeError),
    "first of nothing": in_try(lambda x: x[x > 0][0], IndexError),
    "index": in_try(lambda x: x[x.long()], IndexError),
    "list index": in_try(lambda x: x * [1, 2][int(x.sum())], LookupError),
    "key": in_try(lambda x: x * {6: 2}[int(x.sum())], KeyError),
    "integer division": in_try(lambda x: x.long() // x.long().sum()),
    "division of numbers": in_try(lambda x: x * (1 / (x > 0).sum().item()), ZeroDivisionError),
    "stack of nothing": in_try(lambda x: torch.stack([v for v in x if v > 0])),
    "next of nothing": in_try(lambda x: next(v for v in x if v > 0), StopIteration),
    "cholesky": in_try(lambda x: torch.linalg.cholesky(x.diag()), torch.linalg.LinAlgError),
    "check": in_try(checks),
    "translated": in_try(translates, KeyError),
    "suppress": in_with(raises, lambda: contextlib.suppress(ValueError)),
    "suppressed operator": in_with(lambda x: x[x > 0].min(), lambda: contextlib.suppress(RuntimeError)),
    "generator": in_with(raises, swallowing),
    "class": in_with(raises, Swallows),
    "decorator": swallowing()(raises),
    "exit stack": in_exit_stack,
    "finally": returns_in_finally,
}
NOT_CAUGHT = {
    "nothing can fail": in_try(lambda x: x[x > 0].sum() + x.softmax(0)),
    "another type": in_try(raises, KeyError),
    "reraised": reraises,
    "suppresses another type": in_with(raises, lambda: contextlib.suppress(KeyError)),
    "generator": in_with(raises, tidying),
    "class": in_with(raises, Tidies),
    "no_grad": in_with(raises, torch.no_grad),
    "after the block": lambda x: raises(in_with(torch.neg, Swallows)(x)),
}


@pytest.mark.parametrize("case", CAUGHT)
def test_a_caught_error_is_refused(case):
    assert_refused(CAUGHT[case], "is then caught")


@pytest.mark.parametrize("case", NOT_CAUGHT)
def test_an_error_that_is_not_caught_is_raised_by_the_program(case):
    assert_followed(NOT_CAUGHT[case])
