"""Every tensor that a loaded file reads is plain dense memory, is made so, or is refused."""

import copy
import itertools
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim
from torch.testing import assert_close

import latebind


def accumulate(total, x, z):
    return total.add_(x) * 2, z * 2


@pytest.fixture(scope="module", params=[latebind.package, latebind.to_executorch], ids=["lbp", "pte"])
def run(request, folder):
    shape = {0: Dim("rows", max=9), 1: Dim("columns", max=9)}
    program = latebind.export(accumulate, arguments(), dynamic_shapes=(shape, shape, None))
    return latebind.load(request.param(program, folder / f"accumulate.{request.param.__name__}"))


def arguments():
    return torch.randn(2, 3), torch.randn(2, 3), torch.randn(2, dtype=torch.complex64)


def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


class Tagged(torch.Tensor):
    pass


READABLE = {
    "negated": lambda: torch.randn(2, 3)._neg_view(),
    "zero": lambda: torch._efficientzerotensor(2, 3),
    "expanded": lambda: torch.randn(3).expand(2, 3),
    "parameter": lambda: torch.nn.Parameter(torch.randn(2, 3)),
    "subclass": lambda: torch.randn(2, 3).as_subclass(Tagged),
    "offset": lambda: torch.randn(3, 3)[1:],
}
UNREADABLE = {
    "sparse_coo": lambda: torch.ones(2, 3).to_sparse(),
    "sparse_csr": lambda: torch.ones(2, 3).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(3)] * 2),
    "meta": lambda: torch.ones(2, 3, device="meta"),
    "FakeTensor": lambda: FakeTensorMode().from_tensor(torch.ones(2, 3)),
    "to 0 of its 24": lambda: resized(torch.ones(2, 3), 0),
    "to 0 of its 36": lambda: resized(torch.ones(3, 3)[1:], 0),
    "to 20 of its 24": lambda: resized(torch.ones(2, 3), 20),
    "to 40 of its 44": lambda: resized(torch.ones(2, 6)[:, ::2], 40),
}


@pytest.mark.parametrize("kind", READABLE)
def test_a_tensor_that_can_be_made_dense_is_read(run, kind):
    (total, _, z), x = arguments(), READABLE[kind]()
    expected = accumulate(total.clone(), x.detach().as_subclass(torch.Tensor), z.conj())
    assert_close(run(total, x, z.conj()), expected)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_with_no_dense_memory_is_refused(run, kind):
    total, x, z = arguments()
    for name, given in (("total", (UNREADABLE[kind](), x, z)), ("x", (total, UNREADABLE[kind](), z))):
        with pytest.raises(ValueError, match=f"'{name}': expected a dense tensor, but got .*{kind}"):
            run(*given)


def test_tensors_inside_transforms_are_refused(run):
    total, x, z = arguments()
    for transform in (torch.vmap, torch.func.functionalize, torch.func.jacrev):
        with pytest.raises(ValueError, match=r"'x': .*torch\.vmap or another"):
            transform(lambda x: run(total, x[0] if x.dim() > 2 else x, z))(x[None])
    with forward_ad.dual_level():
        run(total, x, z)
        with pytest.raises(ValueError, match=r"'x': .*a dual tensor"):
            run(total, forward_ad.make_dual(x, x), z)


def test_a_write_that_would_be_lost_is_refused(run):
    _, x, z = arguments()
    tracked = torch.ones(2, 3, requires_grad=True) * 2
    for total in (READABLE["negated"](), READABLE["zero"](), tracked):
        with pytest.raises(ValueError, match="'total': expected a tensor that the model can write to"):
            run(total, x, z)
    for total in (READABLE["parameter"](), READABLE["subclass"]()):
        with torch.no_grad():
            expected = total + x
            run(total, x, z)
        assert total.equal(expected)


def test_overlap_is_refused_exactly(run):
    choose, z, outcomes = random.Random(0), arguments()[2], set()

    def addresses(strides, offset):
        return [offset + i * strides[0] + j * strides[1] for i, j in itertools.product(range(2), range(3))]

    for _ in range(400):
        layouts = [((choose.randrange(8), choose.randrange(6)), choose.randrange(8)) for _ in range(2)]
        written, other = (addresses(*layout) for layout in layouts)
        memory = torch.arange(32.0)
        total, x = (memory.as_strided((2, 3), *layout) for layout in layouts)
        problem = "expanded" if len(set(written)) < 6 else "overlaps 'x'" if {*written} & {*other} else None
        outcomes.add(problem)
        if problem:
            with pytest.raises(ValueError, match=problem):
                run(total, x, z)
        else:
            expected = memory.index_add(0, torch.tensor(written), x.flatten())
            run(total, x, z)
            assert_close(memory, expected)
    assert len(outcomes) == 3


def test_a_package_with_no_state_can_be_copied(run):
    total, x, z = arguments()
    assert_close(copy.deepcopy(run)(total.clone(), x, z), accumulate(total, x, z))


@pytest.mark.parametrize("write", [latebind.package, latebind.to_executorch])
@pytest.mark.parametrize("kind", ["meta", "sparse_coo", "to 0 of its 24", "to 40 of its 44"])
def test_a_weight_with_no_dense_memory_is_refused(write, kind, tmp_path):
    program = latebind.export(torch.nn.Linear(3, 2, bias=False), (torch.ones(3),))
    program.state_dict["weight"] = UNREADABLE[kind]()
    with pytest.raises(latebind.CompileError, match=f"'weight', which is .*{kind}"):
        write(program, tmp_path / "model")
    assert not list(tmp_path.iterdir())
