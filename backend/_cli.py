"""The `latebind` command. Each subcommand imports what it needs, so that it starts sooner."""

from __future__ import annotations

import argparse
import json
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import latebind
from latebind._package import container, files, summary


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.command(options)
    except (OSError, RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        print(f"latebind: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latebind", description="Builds, describes and runs packages.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("compile", help="compile a program saved by torch.export.save")
    command.add_argument("program", type=Path, help="a .pt2 file")
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        help="an .lbp, or a .pte for ExecuTorch; default: the program's name, with .lbp",
    )
    command.add_argument("--target", default="cpu", help="cpu (the default), aarch64 or cuda")
    command.add_argument(
        "--capacity",
        action="append",
        type=_capacity,
        metavar="[OUTPUT=]ROWS",
        help="in a .pte, the room for that output, or for each that has no proven bound",
    )
    command.set_defaults(command=_compile)

    command = commands.add_parser("inspect", help="check and describe a package, running none of its code")
    command.add_argument("package", type=Path)
    command.add_argument("--json", action="store_true", help="print the whole manifest")
    command.set_defaults(command=_inspect)

    command = commands.add_parser("run", help="run a package, which is native code, on NumPy files")
    command.add_argument("package", type=Path)
    command.add_argument("inputs", nargs="*", type=Path, help=".npy files in order, or .npz files by name")
    command.add_argument(
        "-o", "--output", type=Path, help="an .npz file for the outputs; default: print them"
    )
    command.set_defaults(command=_run)

    command = commands.add_parser("runtime", help="write the C header and library that run packages")
    command.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    command.add_argument("--target", default="cpu", choices=["cpu", "aarch64"])
    command.set_defaults(command=_runtime)
    return parser


def _capacity(text: str) -> tuple[str | None, int]:
    name, _, rows = text.rpartition("=")
    if not rows.isdecimal():
        raise argparse.ArgumentTypeError(f"expected ROWS or OUTPUT=ROWS, but got {text!r}")
    return name or None, int(rows)


def _compile(options: argparse.Namespace) -> None:
    import torch

    # First, since this registers the operators that the program may hold.
    from latebind._package.building import package

    output = options.output or options.program.with_suffix(".lbp")
    if options.capacity and output.suffix != ".pte":
        raise ValueError("--capacity is for a .pte; the outputs of a package need none")
    with options.program.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{options.program} is not a program saved by torch.export.save")
    program = torch.export.load(options.program)
    if output.suffix == ".pte":
        print(latebind.to_executorch(program, output, options.target, capacity=dict(options.capacity or ())))
    else:
        print(package(program, output, options.target))


def _inspect(options: argparse.Namespace) -> None:
    file = files.read(options.package)
    with container.reading(options.package):
        text = json.dumps(file.manifest, indent=2) if options.json else summary.summarise(file)
    print(text)


def _run(options: argparse.Namespace) -> None:
    from latebind._package import arrays

    package = latebind.load(options.package)
    results = arrays.run(package, options.inputs)
    if options.output:
        arrays.save(options.output, results)
    for name, array in results.items():
        print(f"{name}: {array.dtype}{list(array.shape)}", *([] if options.output else [array]), sep="\n")


def _runtime(options: argparse.Namespace) -> None:
    from latebind import runtime_ext
    from latebind._package import cpu_code, machines

    library = cpu_code.c_library(machines.for_target(options.target))
    sources = {"include/latebind/package.h": runtime_ext.C_PACKAGE_HEADER, "lib/liblatebind.so": library}
    for name, source in sources.items():
        path = options.output / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with container.replacing(path) as file:
            file.write(source.read_bytes())
        print(path)
