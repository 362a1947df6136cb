"""Runs a package on NumPy files, for the command line."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latebind._package import container
from latebind._package.container import Json
from latebind._package.loading import Package


def run(package: Package, paths: Sequence[Path]) -> dict[str, np.ndarray]:
    """The outputs by name, and then the inputs that the model wrote to."""
    described = package.signature["inputs"]
    arrays = _read(paths, [each["name"] for each in described])
    inputs = [_to_input(array, each) for array, each in zip(arrays, described, strict=True)]
    if package.level.startswith(("sm_", "compute_")):
        inputs = [each.cuda() if isinstance(each, torch.Tensor) else each for each in inputs]
    outputs = zip(package.signature["outputs"], package.run_flat(*inputs), strict=True)
    mutated = [(each, value) for each, value in zip(described, inputs, strict=True) if each["mutated"]]
    return {each["name"]: _to_array(value) for each, value in (*outputs, *mutated)}


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # `numpy.savez` takes names as keywords, among its own.
    with container.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _read(paths: Sequence[Path], names: Sequence[str]) -> list[np.ndarray]:
    """Arrays without a name of their own fill, in order, the inputs that the others leave."""
    named: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    for path in paths:
        for name, array in _arrays_in(path).items():
            if name in names and name not in named:
                named[name] = array
            elif re.fullmatch(r"|arr_\d+", name):
                unnamed.append(array)
            else:
                raise ValueError(f"{path} holds an extra array {name!r}; the inputs are {', '.join(names)}")
    if (count := len(named) + len(unnamed)) != len(names):
        raise ValueError(f"expected {len(names)} inputs ({', '.join(names)}), but got {count}")
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{path} is not an .npy or .npz file of numbers") from None


def _to_input(array: np.ndarray, described: Json) -> Any:
    if array.dtype.kind not in "biufc":
        raise ValueError(f"argument {described['name']!r}: expected numbers, but got dtype {array.dtype}")
    if described["value"] is not None and array.ndim == 0:
        return array.item()
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    # NumPy has no bfloat16, so it travels as float32.
    return tensor.bfloat16() if (described["dtype"], tensor.dtype) == ("bfloat16", torch.float32) else tensor


def _to_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
