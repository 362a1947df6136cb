"""Decides whether a sample's results are eager's, in all that PyTorch specifies of them."""

import torch
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

# Which of several equal elements these point at is unspecified. The value: where `dim` is among the
# arguments after the input.
_BREAK_TIES_FREELY = {
    "topk": 1,
    "kthvalue": 1,
    "mode": 0,
    "median": 0,
    "nanmedian": 0,
    "sort": 0,
    "argsort": 0,
}
_FLOAT32_DEFAULTS = (1.3e-6, 1e-5)  # of assert_close


def difference(sample, found, expected):
    """None if they agree. Else "rounding" if they are equally near the truth, or else what differs."""
    if len(found) != len(expected):
        return f"{len(found)} results, not {len(expected)}"
    found, expected = _specified(sample, found), _specified(sample, expected)
    verdict = None
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if _identical(ours, theirs):
            continue
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **_tolerances(sample.op, theirs.dtype))
        except AssertionError as error:
            if not _as_accurate(sample, number, ours, theirs):
                return f"in result {number}: " + " ".join(str(error).split())
            verdict = "rounding"
    return verdict


def _identical(ours, theirs):
    are_plain = ours.layout == theirs.layout == torch.strided and not ours.is_complex()
    return are_plain and ours.dtype == theirs.dtype and ours.equal(theirs)


def _specified(sample, results):
    op, given = sample.op, sample.given
    if op.has_nondeterministic_output:  # Uninitialised memory has a shape and a dtype.
        return [torch.zeros_like(x) for x in results]
    if given.kwargs.get("stable"):
        return results
    if op.name == "argsort":  # It gives no values.
        results = [torch.zeros_like(results[0]), *results]
    if op.name in _BREAK_TIES_FREELY and len(results) > 1 and results[1].dtype == torch.int64:
        values, indices, *rest = results
        if not rest or not given.input.dim():  # The second result is the input.
            return results
        place = _BREAK_TIES_FREELY[op.name]
        dim = given.args[place] if place < len(given.args) else given.kwargs.get("dim", -1)
        if indices.dim() < given.input.dim():
            values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
        pointed_at = given.input.detach().gather(dim, indices)
        repeats = indices.sort(dim).values.diff(dim=dim) == 0
        return [results[0], pointed_at, *rest, repeats]
    return results


def _tolerances(op, dtype):
    """The loosest that OpInfo gives the operator in any test on the CPU."""
    if dtype != torch.float32:
        return {}
    rtol, atol = _FLOAT32_DEFAULTS
    for entry in op.decorators:
        if getattr(entry, "device_type", None) not in (None, "cpu") or not getattr(entry, "active_if", True):
            continue
        for decorator in getattr(entry, "decorators", [entry]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return {"rtol": rtol, "atol": atol}


def _as_accurate(sample, number, ours, theirs):
    """Where terms cancel, eager's own rounding exceeds the tolerance. Then float64 is the judge."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    if ours.dtype not in (torch.float32, torch.complex64):
        return False
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.dtype == torch.float32 else x
        for x in sample.tensors()
    ]
    try:
        truth = sample.eager(wide)[number]
    except (RuntimeError, TypeError):
        return False
    eager_error = (theirs - truth).abs().nan_to_num(0, 0, 0).max().item()
    rtol, atol = _FLOAT32_DEFAULTS
    near_truth = torch.isclose(ours.to(truth.dtype), truth, rtol, atol + 2 * eager_error)
    return bool((near_truth | torch.isclose(ours, theirs, rtol, atol, equal_nan=True)).all())
