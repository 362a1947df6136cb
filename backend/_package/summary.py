"""What `latebind inspect` prints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from latebind._package.container import Container, Json, methods_of


def summarise(file: Container) -> str:
    manifest = file.manifest
    methods = methods_of(manifest)
    weights = [each for method in methods for each in method["weights"]]
    stored = {each["data"]["offset"]: each["data"]["size"] for each in weights if not each["state"]}
    sections: dict[str, Iterable[str]] = {
        "format": [f"version {file.version}, written by latebind {manifest['latebind']}"],
        "target": [", ".join(dict.fromkeys([manifest["target"], manifest["architecture"]]))],
        **_interface(manifest),
        "weights": [
            f"{len({x['name'] for x in weights if not x['state']})} tensors, {sum(stored.values()):,} bytes"
        ],
    }
    if delegate := manifest.get("delegate"):
        sections["code"] = [f"model {delegate['model']}, in {delegate['library']}, for {delegate['level']}"]
        others = (_interface(each) | _memory(each) for each in methods[1:])
        return "\n\n".join(map(_table, [sections | _memory(manifest), *others]))
    sections["code"] = [", ".join(each["level"] for each in manifest["code"])]
    sections["libraries"] = (
        f"{each['name']}, {each['data']['size']:,} bytes" for each in manifest["libraries"]
    )
    return "\n\n".join(map(_table, [sections, *map(_interface, methods[1:])]))


def _interface(method: Json) -> dict[str, Iterable[str]]:
    signature = method["signature"]
    return {
        "method": [method["name"]] if "name" in method else [],
        "inputs": map(_tensor, signature["inputs"]),
        "where": (_range(number, bounds) for number, bounds in enumerate(signature["dimensions"])),
        "outputs": map(_tensor, signature["outputs"]),
        "state": (_tensor(each) for each in method["weights"] if each["state"]),
    }


def conversion_report(path: Path, manifest: Json) -> str:
    delegate = manifest["delegate"]
    library = [delegate["library"]] if "library_fingerprint" in delegate else []
    wrote = _table({"wrote": [", ".join([str(path), *library, f"{delegate['sources']}/"])]})
    methods = ({"method": _interface(each)["method"]} | _memory(each) for each in methods_of(manifest))
    return "\n".join([wrote, *map(_table, methods)])


def _memory(manifest: Json) -> dict[str, Iterable[str]]:
    """What a .pte sets aside for each output, and why."""
    delegate = manifest["delegate"]

    def line(output: Json, room: Json) -> str:
        limit = {
            "fixed": "a fixed size",
            "proven": f"proven at most {room['sizes']}",
            "set": f"capacity {room['capacity']:,}, as set",
            "default": f"capacity {room['capacity']:,}, by default, as no bound is proven",
            "too large": f"capacity {room['capacity']:,}, by default, as its proven bound is too large",
        }[room["basis"]]
        return f"{_tensor(output)}, {limit}, {room['bytes']:,} bytes"

    return {
        "outputs": map(line, manifest["signature"]["outputs"], delegate["outputs"]),
        "planned": [f"{delegate['planned_bytes']:,} bytes; intermediate values take what each call needs"],
    }


def _table(sections: Mapping[str, Iterable[str]]) -> str:
    return "\n".join(
        f"{'' if number else heading:10} {printable(line)}"
        for heading, lines in sections.items()
        for number, line in enumerate(lines)
    )


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _tensor(described: Json) -> str:
    if described.get("value") is not None:
        return f"{described['name']}: the integer {_extent(described['value'])}"
    sizes = (
        None if dim in described.get("varying_dims", ()) else size
        for dim, size in enumerate(described["shape"])
    )
    shape = "" if described.get("is_number") else f"[{', '.join(map(_extent, sizes))}]"
    return f"{described['name']}: {described['dtype']}{shape}" + ", mutated" * described.get("mutated", False)


def _extent(size: int | Json | None) -> str:
    if not isinstance(size, dict):
        return "?" if size is None else str(size)
    scale, offset = size["scale"], size["offset"]
    return f"{scale}*" * (scale != 1) + f"n{size['dimension']}" + f"{offset:+}" * (offset != 0)


def _range(number: int, bounds: Json) -> str:
    return " <= ".join(str(part) for part in (bounds["min"], f"n{number}", bounds["max"]) if part is not None)
