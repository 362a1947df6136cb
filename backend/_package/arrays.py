"""Runs a package on NumPy files, for the command line."""

from __future__ import annotations

import io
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
from latebind._package.summary import printable

_NUMBERED = re.compile(r"arr_(0|[1-9][0-9]*)")


def run(package: Package, paths: Sequence[Path]) -> dict[str, np.ndarray]:
    """The outputs by name, and then the inputs that the model wrote to."""
    described = package.signature["inputs"]
    arrays = _read(paths, _distinct_names(described))
    inputs = [_to_input(array, each) for array, each in zip(arrays, described, strict=True)]
    if package.level.startswith(("sm_", "compute_")):
        inputs = [each.cuda() if isinstance(each, torch.Tensor) else each for each in inputs]
    outputs = zip(package.signature["outputs"], package.run_flat(*inputs), strict=True)
    mutated = [(each, value) for each, value in zip(described, inputs, strict=True) if each["mutated"]]
    results = [*outputs, *mutated]
    names = _distinct_names([each for each, _ in results])
    return {name: _to_array(value) for name, (_, value) in zip(names, results, strict=True)}


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # `numpy.savez` takes names as keywords, among its own.
    with container.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _distinct_names(described: Sequence[Json]) -> list[str]:
    """Keys such as "a.b" and {"a": {"b": ...}} flatten to one name. The second becomes "a.b#2"."""
    wanted = [printable(each["name"]) for each in described]
    members = {f"{name}.npy" for name in wanted}  # NumPy takes the key "x.npy" for the array "x".
    names: list[str] = []
    for plain in wanted:
        name, count = plain, 1
        while name in names or name in members or (count > 1 and name in wanted):
            count += 1
            name = f"{plain}#{count}"
        names.append(name)
    return names


def _read(paths: Sequence[Path], names: Sequence[str]) -> list[np.ndarray]:
    """Arrays without a name of their own fill, in order, the inputs that the others leave."""
    named: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    for path in paths:
        loaded = _load(path)
        if isinstance(loaded, np.ndarray):
            unnamed.append(loaded)
            continue
        numbers = {
            key: int(match[1]) for key in loaded if key not in names and (match := _NUMBERED.fullmatch(key))
        }
        # `numpy.savez` counts from 0. With a gap, the numbers can only be the inputs' own positions.
        if sorted(numbers.values()) == list(range(len(numbers))):
            unnamed += [loaded.pop(key) for key in sorted(numbers, key=numbers.__getitem__)]
        for key, array in loaded.items():
            name = names[numbers[key]] if numbers.get(key, len(names)) < len(names) else key
            if name not in names or name in named:
                raise ValueError(f"{path} holds an extra array {key!r}; the inputs are {', '.join(names)}")
            named[name] = array
    if (count := len(named) + len(unnamed)) != len(names):
        raise ValueError(f"expected {len(names)} inputs ({', '.join(names)}), but got {count}")
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def _load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    refusal = f"{path} is not an .npy or .npz file of numbers"
    with path.open("rb") as file:
        try:
            # NumPy seeks, which a pipe cannot.
            loaded = np.load(file if file.seekable() else io.BytesIO(file.read()), allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = dict(loaded)
        except MemoryError:
            raise ValueError(f"{path} is damaged, or holds an array that does not fit in memory") from None
        except Exception:  # NumPy, zipfile and each decompressor have errors of their own.
            raise ValueError(refusal) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(refusal)
    if len(arrays) < len(loaded.zip.namelist()):
        raise ValueError(f"{path} holds two arrays with one name")
    return arrays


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
