"""A costly reduction under a mask computes only the terms that it keeps."""

import platform

import pytest
import torch

from support import assert_agrees

# Without these instructions, each of the other ways to compress a vector runs.
WITHOUT = ["", "-mno-avx512f", "-mno-avx2"] if platform.machine() == "x86_64" else [""]


def reductions(x, y, scale):
    kept = x > 0
    error = x[kept].log() - y[kept].log()
    weights = (x - x.amax(1, keepdim=True)).exp()
    shares = weights / weights.sum(1, keepdim=True)
    chosen = x.sigmoid() > 0.6
    return (
        error.square().mean(),
        error.sum(),
        (shares[kept].log() * scale).sin().sum(),
        x.sigmoid()[chosen].log().sum(),
        y.half()[y > 0.99].float().exp().prod(),
    )


def inputs(rows, columns, share):
    kept = torch.rand(rows, columns) < share
    x = torch.where(kept, torch.rand(rows, columns) + 0.1, -torch.rand(rows, columns))
    return x, torch.where(kept, torch.rand(rows, columns) * 0.9 + 0.0901, -1), torch.rand(())


@pytest.mark.parametrize("flag", WITHOUT)
def test_any_share_of_the_terms_may_be_kept(flag, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", f"g++ {flag}")
    monkeypatch.setenv("LATEBIND_DUMP", str(tmp_path))
    shapes = (5, 7), (0, 4), (2, 512), (3, 1025), (40, 999)
    calls = [inputs(*shape, share) for shape in shapes for share in (0.5, 0, 0.02, 1)] + [inputs(1, 1, 1)]
    fast = torch.compile(reductions, backend="latebind", fullgraph=True, dynamic=True)
    assert_agrees(fast, reductions, calls, rtol=1e-4, atol=1e-3)
    assert min(tmp_path.glob("*/*source.cpp")).read_text().count("store_compressed") >= 5
