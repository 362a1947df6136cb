"""The generator that a program keeps when its host has none."""

import torch
from runtime.harness import Kernels, fenced

SOURCE = r"""
#include "latebind/kernels/random.h"
#define ENTRY(T) \
  extern "C" const char* draw_##T(T* values, i64 count) { RUN(draw_uniform(host, values, count)); }
"""


def test_it_starts_from_seed_zero_and_goes_on_between_calls():
    kernels = Kernels(SOURCE, [torch.float32])
    torch.manual_seed(0)
    for count in (1, 0, 700, 5):
        values = fenced(torch.empty(count))
        kernels.call("draw", torch.float32, values, count)
        assert torch.equal(values, torch.rand(count))
