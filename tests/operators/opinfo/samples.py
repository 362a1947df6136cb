"""OpInfo's samples, as calls that can be repeated."""

import contextlib
import copy
import random
import sys
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}
# Their samples say how to take from the results what does not depend on the vectors' signs.
_SIGNS_ARE_FREE = ("svd", "linalg.svd", "linalg.eigh")


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@contextlib.contextmanager
def seeded_from_outside():
    """OpInfo seeds a random operator inside its call, which cannot be traced. `Sample.observe` seeds it."""

    def plain_call(op, *args, **kwargs):
        return op(*args, **kwargs)

    operators()
    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(module):
                patches.enter_context(mock.patch.object(module, "wrapper_set_seed", plain_call))
        yield


@dataclass(eq=False)
class Sample:
    op: object
    dtype: str
    number: int  # its place among OpInfo's samples
    given: object

    def __post_init__(self):
        self.leaves, self.structure = tree_flatten((self.given.input, self.given.args, self.given.kwargs))
        self.places = [place for place, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    @property
    def key(self):
        return f"{self.op.full_name} {self.dtype} {self.number}"

    @property
    def is_trivial(self):
        return any(self.leaves[place].numel() <= 1 for place in self.places[:1])

    def tensors(self):
        """New copies of its tensors, with their strides and the memory around them."""
        originals = [self.leaves[place] for place in self.places]
        if any(x.layout != torch.strided for x in originals):
            copies = [x.detach().clone() for x in originals]
        else:
            copies = copy.deepcopy([x.detach() for x in originals])
        return [x.requires_grad_(old.requires_grad) for x, old in zip(copies, originals, strict=True)]

    def call(self, function, tensors):
        """The results, the gradients and then the arguments, which the call may have changed."""
        given = dict(zip(self.places, tensors, strict=True))
        first, args, kwargs = self.structure.unflatten(given.get(*pair) for pair in enumerate(self.leaves))
        results = function(first, *args, **kwargs)
        if self.op.name in _SIGNS_ARE_FREE:
            results = self.given.output_process_fn_grad(results)
        results = tree_leaves(results)
        results = [x for x in results if isinstance(x, torch.Tensor | bool | int | float | complex)]
        outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
        inputs = [x for x in tensors if x.requires_grad]
        if outputs and inputs:
            seeds = [_ramp(x) for x in outputs]
            results += torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True)
        return [*results, *tensors]

    def observe(self, run, tensors=None):
        """What `run(tensors)` gives from a fixed seed, as tensors."""
        tensors = self.tensors() if tensors is None else tensors
        torch.default_generator.manual_seed(0)
        return [torch.as_tensor(x).detach() for x in run(tensors)]

    def eager(self, tensors=None):
        return self.observe(lambda tensors: self.call(self.op.op, tensors), tensors)


def _ramp(like):
    """A gradient that differs from element to element."""
    return (torch.arange(like.numel()) % 5 - 1.5).view(like.shape).to(like.dtype)


def samples_of(op, dtype, with_gradients):
    """In a seeded order, so that a larger cap extends a smaller one. Empty and 0-d inputs come last."""
    if not op.supports_dtype(DTYPES[dtype], "cpu"):
        return []
    differentiable = with_gradients and DTYPES[dtype] in op.supported_backward_dtypes("cpu")
    torch.default_generator.manual_seed(0)
    random.seed(0)
    every = op.sample_inputs_func(op, "cpu", DTYPES[dtype], differentiable)
    samples = [Sample(op, dtype, number, given) for number, given in enumerate(every)]
    random.Random(f"{op.full_name} {dtype}").shuffle(samples)
    return sorted(samples, key=lambda sample: sample.is_trivial)
