"""Python's and NumPy's generators, and seeds that the model sets."""

import os
import random
import secrets
import uuid
from random import random as unit

import numpy as np
import pytest
import torch
from numpy.random import uniform

import latebind

X = torch.ones(3)
PYTHON, NUMPY, LEGACY = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)


def shuffled():
    items = [1, 2, 3]
    random.shuffle(items)
    return items[0]


DRAWS = {
    "random": lambda: random.random(),
    "imported": lambda: unit(),
    "rarely": lambda: 2 if random.random() < 1e-9 else 1,
    "randint": lambda: random.randint(0, 1),
    "choice": lambda: random.choice([X, -X]),
    "shuffle": shuffled,
    "object": lambda: PYTHON.gauss(0, 1),
    "unseeded object": lambda: random.Random().random(),
    "numpy": lambda: np.random.rand(),
    "numpy imported": lambda: uniform(0, 1),
    "numpy array": lambda: torch.from_numpy(np.random.randn(3)),
    "numpy generator": lambda: torch.tensor(NUMPY.normal(size=3)),
    "numpy legacy": lambda: LEGACY.randint(2),
    "numpy unseeded": lambda: np.random.default_rng().random(),
    "urandom": lambda: os.urandom(1)[0],
    "uuid": lambda: uuid.uuid4().int % 2,
    "secrets": lambda: secrets.randbelow(2),
}


def states():
    numpy = [np.random.get_state()[1:3], LEGACY.get_state()[1:3]]
    return repr(
        [random.getstate(), PYTHON.getstate(), NUMPY.bit_generator.state, numpy]
    ), torch.get_rng_state().tolist()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_is_refused_only_if_it_affects_the_result(draw):
    before = states()
    with pytest.raises(latebind.CaptureError, match=r"(?s)test_draws.py.*torch.rand"):
        latebind.export(lambda x: x * draw(), (X,), check=False)
    assert states() == before


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: uniform(0, 1), lambda: NUMPY.random()])
def test_layer_drop_exports_when_it_is_off(draw):
    def model(x, training, rate):
        noise, name = np.random.randn(3) * 0.1, uuid.uuid4().hex
        if draw() < rate and training:
            return x + torch.from_numpy(noise) * len(name)
        return x * 2

    before = states()
    for settings in ((False, 0.5), (True, 0.0)):
        assert torch.equal(latebind.export(model, (X, *settings)).module()(X, *settings), X * 2)
    assert states() == before


def seeded_in_each_call(x):
    order = [0, 1, 2]
    random.Random(1).shuffle(order)
    np.random.seed(2)
    return x.cumsum(0)[order] * np.random.rand() + torch.from_numpy(np.random.default_rng(3).random(3))


def test_draws_that_each_call_seeds_are_constants():
    before = states()
    run = latebind.export(seeded_in_each_call, (X,)).module()
    assert states() == before
    torch.testing.assert_close(run(X), seeded_in_each_call(X))


def test_a_seeded_draw_in_a_loop_on_data_is_refused():
    def model(x):
        generator = random.Random(0)
        while x.sum() < 9:
            x = x + generator.random()
        return x

    with pytest.raises(latebind.CaptureError, match=r"random\.random"):
        latebind.export(model, (X,), check=False)


def seeds(x):
    torch.manual_seed(0)
    return x + torch.rand(3)


def seeds_in_a_fork(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        return x + torch.rand(3)


def draws_in_a_fork(x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.rand(3)


def has_a_generator(x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("model", [seeds, seeds_in_a_fork, draws_in_a_fork, has_a_generator])
def test_a_model_that_controls_pytorchs_generator_is_refused(model):
    before = states()
    with pytest.raises(latebind.CaptureError, match=r"(?i)generator"):
        latebind.export(model, (X,), check=False)
    assert states() == before
