"""`latebind.export`: reads the example and the declared sizes, and traces."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from latebind import _progress
from latebind._export.assembly import Convention, held_tensors
from latebind._export.check.checking import check_example, compare_with_eager
from latebind._export.check.eager_run import Eager
from latebind._export.inputs import describe_leaf
from latebind._export.state import dropped_state
from latebind._export.tracing import exporting, trace
from latebind._torch_private.programs import specs_by_leaf, tree_flatten_with_path


@_progress.stage("tracing")
def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    check: bool = True,
) -> ExportedProgram:
    """Exports a model as it is, with its data-dependent sizes and its Python control flow.

    The arguments are those of `torch.export.export`. The program gives eager's results for every input
    in the declared ranges, sizes 0 and 1 included. What cannot be captured raises `CaptureError`.

    With `check`, the program and the model are both run on the example, and a difference raises
    `CaptureError` too. The model, the example and the random generators are left as they were.
    """
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of the example's arguments, but is a {type(args).__name__}")
    kwargs = dict(kwargs or {})
    if isinstance(dynamic_shapes, AdditionalInputs | ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    signature = inspect.signature(getattr(model, "forward", model))
    names = [*_positional_names(signature, args, kwargs), *kwargs]
    paths, in_spec = tree_flatten_with_path((args, kwargs))
    leaves = [
        describe_leaf(_leaf_name(names, path), example, spec)
        for (path, example), spec in zip(
            paths, specs_by_leaf(signature, in_spec, dynamic_shapes), strict=True
        )
    ]
    with exporting(model) as references:
        eager = Eager(model, (args, kwargs))
        traced = trace(
            model, leaves, held_tensors(model), Convention((args, kwargs), in_spec, names), references
        )
        check_example(traced, leaves)
        notices = [*traced.notices, *dropped_state.notices(traced.dropped, eager)]
        if check:
            notices += compare_with_eager(traced, leaves, eager)
    for notice in notices:
        warnings.warn(f"latebind.export: {notice}", stacklevel=3)
    return traced.program


def _positional_names(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str]:
    names = []
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{n}" for n in range(len(value))] if is_rest else [name]
    return names[: len(args)]


def _leaf_name(names: list[str], path: Any) -> str:
    steps = [re.sub(r"\W+", "_", str(step)).strip("_") for step in path[1:]]
    return "_".join([names[path[1].idx] if path[0].idx == 0 else steps[0], *steps[1:]])
